"""Carry out a write whose target has been checked: prepare the rows, and run Spark's writer."""

import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from pyspark.sql import Column, DataFrame, DataFrameWriter, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import convert, files, kinds, versions
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.spark import blobs, failed_writes, named, saving, sessions, ship
from ndspark.spark_ext.spark.overrides import override_settings
from ndspark.spark_ext.storage import class_names, commit, parquet_folder, schemas, targets
from ndspark.spark_ext.storage.partitions import NULL_NAME
from ndspark.spark_ext.storage.table import Table
from ndspark.spark_ext.storage.targets import WriteTarget


def write(
    df: DataFrame, target: WriteTarget, partition_by: Sequence[str], on: Sequence[str]
) -> None:
    """Write `df` in its stored form. The caller holds the table's write lock."""
    spark = df.sparkSession
    sessions.register(spark)
    targets.check_names(df.columns)
    rows = convert.to_structs(df)
    schema = rows.schema
    schemas.check(schema)
    partitions = _partition_columns(schema, target, partition_by)
    if target.mode == "overwrite":
        _check_not_dynamic_overwrite(spark, target, partitions)
    has_timestamp_partition = any(schema[name].dataType == T.TimestampType() for name in partitions)
    if target.format == "delta" and has_timestamp_partition:
        versions.check_delta_zone(spark)
    if table := target.appends_to:
        targets.check_append(schema, table)
        class_names.check_append(schema, table)
        rows = rows.select(*(_column_for_append(table, field) for field in table.schema))
        schema = table.schema
    rows = _checking_partition_values(rows, partitions)

    writer = rows.write.format(target.format)
    if blobs.has_blobs(schema):  # A loader can take uncompressed cells straight from the file.
        writer = writer.option("compression", "uncompressed")
    is_in_catalog = named.is_name(target.uri)
    if not is_in_catalog:
        if partitions:
            writer = writer.partitionBy(*partitions)
        if not files.is_remote(target.uri) and not sessions.is_local(spark):
            ship.check_shared(spark, target.uri)
        if target.format == "parquet":
            _write_parquet_folder(spark, writer, target, schema, partitions)
            spark.catalog.refreshByPath(files.for_spark(target.uri))
            return
    # Delta passes no option of a write on to Parquet, and a catalog would keep it for good. So for
    # those, the settings go on the session.
    with override_settings(spark, blobs.writer_settings(schema)), _cleaning_up(spark, target):
        if target.mode == "merge":
            _merge(rows, target, _atomic_columns(schema, on))
        elif is_in_catalog:
            saving.save(spark, writer, target, schema, partitions)
        else:
            _write_delta_folder(writer, target)


def _cleaning_up(spark: SparkSession, target: WriteTarget) -> AbstractContextManager[None]:
    """Return a context in which a failed write to Delta deletes the files that it made."""
    if target.format != "delta":
        return nullcontext()
    folder = saving.folder_of(spark, target.uri) if named.is_name(target.uri) else target.uri
    version = target.table.version if target.table else None
    return failed_writes.deleting_delta_files(spark, folder, version)


def _checking_partition_values(rows: DataFrame, partitions: tuple[str, ...]) -> DataFrame:
    """Make the write fail at a value that its partition's name would not give back."""
    checked = {}
    for field in (rows.schema[name] for name in partitions):
        if not isinstance(field.dataType, T.StringType | T.BinaryType):
            continue
        value = convert.column(field.name)
        is_lost = value.cast("binary").isin(b"", NULL_NAME.encode()) | ~F.is_valid_utf8(value)
        refusal = convert.failing_column(
            f"the partition column {field.name!r} has a value that Spark cannot keep in a folder's "
            f"name: it is empty, is {NULL_NAME}, or is not UTF-8. Replace such "
            "values, as with nullif(column, '') for empty ones, or partition by another column."
        )
        guarded = F.when(is_lost, refusal.cast(field.dataType)).otherwise(value)
        checked[field.name] = guarded.alias(field.name, metadata=field.metadata)
    if not checked:
        return rows
    return rows.select(*(checked.get(name, convert.column(name)) for name in rows.columns))


def _column_for_append(table: Table, field: T.StructField) -> Column:
    """Return a stored column as the table declares it: with UDTs, if Spark's writer created it."""
    value = convert.column(field.name)
    if table.udt_columns and field.name in table.udt_columns.names:
        return convert.wrap(value, kinds.restored(field.dataType)).alias(field.name)
    if class_names.by_path(T.StructType([field])):  # Any file may become the table's first.
        return value.cast(field.dataType).alias(field.name, metadata=field.metadata)
    return value


def _write_parquet_folder(
    spark: SparkSession,
    writer: DataFrameWriter,
    target: WriteTarget,
    schema: T.StructType,
    partitions: tuple[str, ...],
) -> None:
    existing = target.appends_to
    writer = writer.options(**blobs.writer_settings(schema))
    if not existing or existing.utc_folders:
        # A folder's name has no time zone, and in local time an hour may occur twice.
        writer = writer.option("timeZone", "UTC")
    with targets.parquet_commit(target) as folder:
        with failed_writes.waiting_for_tasks(spark):
            writer.mode("append").save(files.for_spark(folder))
        _check_written(folder, partitions)
        if partitions and not existing:
            parquet_folder.write_sidecar(folder, schema, partitions)


def _write_delta_folder(writer: DataFrameWriter, target: WriteTarget) -> None:
    writer = writer.mode(target.mode).option("overwriteSchema", target.mode == "overwrite")
    writer.option("partitionOverwriteMode", "static").save(files.for_spark(target.uri))


def _check_written(folder: str, partitions: tuple[str, ...]) -> None:
    """Refuse to commit files that we cannot see, or that Spark would skip on reading."""
    names = files.walk(folder).keys() - {commit.UNFINISHED}
    if not names and not partitions:  # Without partitions, Spark writes a file even for no rows.
        raise UserError(
            f"Spark wrote to {folder}, but nothing is there. Point ndspark at Spark's store: for "
            "S3, set AWS_ENDPOINT_URL to what Spark's fs.s3a.endpoint names."
        )
    for name in names:
        if name.endswith(".parquet") and "=" in name.partition("/")[0] and commit.is_hidden(name):
            raise UserError(
                f"Spark would never read the folder {name.rpartition('/')[0]!r}. "
                "Partition by another column, or write Delta."
            )


def _merge(rows: DataFrame, target: WriteTarget, keys: tuple[str, ...]) -> None:
    """Replace the rows of a Delta table that match a new one in `keys`, and insert the rest."""
    if named.is_name(target.uri):
        table = named.sql(named.parse(target.uri))
    else:
        table = f"delta.{convert.quoted(files.for_spark(target.uri))}"
    view = f"ndspark_{uuid.uuid4().hex}"
    condition = " AND ".join(f"t.{key} <=> s.{key}" for key in map(convert.quoted, keys))
    rows.createTempView(view)
    try:
        rows.sparkSession.sql(
            f"MERGE INTO {table} t USING {view} s ON {condition} "
            "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
        )
    finally:
        rows.sparkSession.catalog.dropTempView(view)


def _atomic_columns(schema: T.StructType, requested: Sequence[str]) -> tuple[str, ...]:
    """Return the names of partition or key columns, having checked that each holds plain values."""
    names = (requested,) if isinstance(requested, str) else tuple(requested)
    for name in names:
        if name not in schema.names:
            raise unknown("column", name, schema.names)
        if not isinstance(schema[name].dataType, T.AtomicType):
            found = kinds.describe(schema[name].dataType)
            raise UserError(f"column {name!r} is {found}, but a partition or key must be plain.")
    return names


def _partition_columns(
    schema: T.StructType, target: WriteTarget, requested: Sequence[str]
) -> tuple[str, ...]:
    """Return the columns to partition by: those requested, or else the existing table's."""
    names = _atomic_columns(schema, requested)
    if names and set(names) == set(schema.names):
        raise UserError("partition_by names every column, which leaves nothing to store in files.")
    hidden = [name for name in names if name.startswith(".")]
    if hidden and target.format == "parquet":
        raise UserError(
            f"Spark skips folders that start with a dot, so a partition by {hidden[0]!r} would "
            "hide every row. Rename the column."
        )
    if len(set(names)) < len(names):
        raise UserError(f"partition_by is {list(names)}, expected each column once.")
    if target.table is None:
        return names
    existing = target.table.partition_by
    if target.appends_to and names not in ((), existing):
        raise UserError(f"{target.uri} is partitioned by {list(existing)}, not {list(names)}.")
    if not names and set(existing) <= set(schema.names):
        return existing
    return names


def _check_not_dynamic_overwrite(
    spark: SparkSession, target: WriteTarget, partitions: tuple[str, ...]
) -> None:
    """Refuse to replace a partitioned table if the session asks for dynamic overwrites.

    A user who set that expects the partitions that get no new rows to stay.
    """
    setting = "spark.sql.sources.partitionOverwriteMode"
    if str(spark.conf.get(setting)).lower() != "dynamic":
        return
    table = target.table
    if isinstance(table, named.CatalogTable) and table.format == "parquet" and not table.is_managed:
        # If only the new rows are partitioned, Spark would leave the old files in this folder.
        is_partitioned = bool(table.partition_by or partitions)
    elif table or named.is_name(target.uri):
        is_partitioned = bool(table and table.partition_by)
    else:
        is_partitioned = any("=" in name for name in files.walk(target.uri))
    if is_partitioned:
        raise UserError(
            f"{setting} is dynamic, but an overwrite replaces all of {target.uri}. "
            "Set it to static, or use a Delta table and the mode merge."
        )
