"""Write a DataFrame as a Parquet or Delta table of plain structs, and read it back with types."""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pyspark.sql import DataFrame, DataFrameWriter, SparkSession
from pyspark.sql import types as T

from spark_ext import blobs, commit, convert, files, kinds, parquet_folder, sessions, ship
from spark_ext.catalog import Table, open_table
from spark_ext.errors import UserError, unknown, unwrapped
from spark_ext.targets import Target, check_append, check_names, check_target


def write_table(
    df: DataFrame,
    uri: files.Location,
    *,
    format: str | None = None,
    mode: str = "error",
    partition_by: Sequence[str] = (),
    on: Sequence[str] = (),
) -> None:
    """Write `df` whole or not at all.

    `format` is "parquet" or "delta": by default an existing table's, or else Parquet. `mode` says
    what to do if the table exists: "error", "append", "overwrite" or, for Delta, "merge". A merge
    replaces the rows that equal a new one in the columns `on`, and adds the other new rows.
    """
    convert.check_frame(df)
    if bool(on) != (mode == "merge"):
        raise UserError("mode='merge' and its key columns, on=[...], go together.")
    target = check_target(uri, format, mode)
    sessions.register(df.sparkSession)
    check_names(df.columns)
    plain = convert.to_structs(df)
    partitions = _partitions(plain.schema, target, partition_by)
    if mode == "overwrite":
        _check_static(df.sparkSession, target)
    if target.appends_to:
        check_append(plain.schema, target.appends_to)
        plain = plain.select(*map(convert.column, target.appends_to.schema.names))
    writer = plain.write.format(target.format)
    if blobs.prepare(df.sparkSession, (target.appends_to or plain).schema):
        writer = writer.option("compression", "uncompressed")  # a loader then need not inflate
    if partitions:
        writer = writer.partitionBy(*partitions)
    with _explained():
        if not files.is_s3(target.uri) and not sessions.is_local(df.sparkSession):
            ship.check_shared(df.sparkSession, target.uri)
        if mode == "merge":
            _merge(plain, target.uri, _key_columns(plain.schema, on))
        elif target.format == "delta":
            writer.mode(mode).option("overwriteSchema", mode == "overwrite")
            writer.option("partitionOverwriteMode", "static").save(files.for_spark(target.uri))
        else:
            _write_parquet(writer, target, plain.schema, partitions)
            df.sparkSession.catalog.refreshByPath(files.for_spark(target.uri))


def read_table(
    spark: SparkSession, uri: files.Location, *, version: int | None = None
) -> DataFrame:
    """Read a Parquet or Delta table with its types. `version` picks a past one of a Delta table."""
    table = open_table(uri, version)
    if table.format == "delta" or table.written_as:
        return convert.to_restored(scan(spark, table))
    return scan(spark, table, kinds.restored(table.schema))


def scan(spark: SparkSession, table: Table, schema: T.StructType | None = None) -> DataFrame:
    """Read a table in its stored form, which spares a job that works on Arrow any conversion."""
    sessions.register(spark)
    root = files.for_spark(table.uri)
    with _explained():
        if table.format == "delta":
            blobs.prepare(spark, table.schema)
            return spark.read.format("delta").option("versionAsOf", table.version).load(root)
        # With a schema given, Spark does not import the classes that a footer names.
        reader = spark.read.schema(table.written_as or schema or table.schema)
        reader = reader.option("__globPaths__", False)
        if table.has_strays:
            paths = [files.for_spark(file.uri) for file in table.files]
            df = reader.option("basePath", root).parquet(*paths)
        else:
            df = reader.parquet(root)
        if table.written_as:
            return df.select(*(convert.column(f.name).cast(f.dataType) for f in table.schema))
        return df.select(*map(convert.column, table.schema.names))  # Spark puts partitions last


def _write_parquet(
    writer: DataFrameWriter, target: Target, schema: T.StructType, partitions: tuple[str, ...]
) -> None:
    if target.appends_to:
        with commit.appending(target.uri) as folder:
            writer.save(files.for_spark(folder))
        return
    with commit.creating(target.uri, replace=target.mode == "overwrite") as folder:
        writer.mode("append").save(files.for_spark(folder))
        if partitions:
            parquet_folder.write_sidecar(folder, schema, partitions)


def _merge(source: DataFrame, uri: str, keys: tuple[str, ...]) -> None:
    view = f"ndspark_{uuid.uuid4().hex}"
    equal = " AND ".join(f"t.{key} <=> s.{key}" for key in map(convert.quoted, keys))
    source.createTempView(view)
    try:
        source.sparkSession.sql(
            f"MERGE INTO delta.{convert.quoted(files.for_spark(uri))} t USING {view} s ON {equal} "
            "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
        )
    finally:
        source.sparkSession.catalog.dropTempView(view)


def _key_columns(schema: T.StructType, asked: Sequence[str]) -> tuple[str, ...]:
    names = (asked,) if isinstance(asked, str) else tuple(asked)
    for name in names:
        if name not in schema.names:
            raise unknown("column", name, schema.names)
        if not isinstance(schema[name].dataType, T.AtomicType):
            found = kinds.describe(schema[name].dataType)
            raise UserError(f"column {name!r} is {found}, but a partition or key must be plain.")
    return names


def _partitions(schema: T.StructType, target: Target, asked: Sequence[str]) -> tuple[str, ...]:
    names = _key_columns(schema, asked)
    if names and set(names) == set(schema.names):
        raise UserError("partition_by names every column, which leaves nothing to store in files.")
    if target.table is None:
        return names
    existing = target.table.partition_by
    if target.appends_to and names not in ((), existing):
        raise UserError(f"{target.uri} is partitioned by {list(existing)}, not {list(names)}.")
    return names or (existing if set(existing) <= set(schema.names) else ())


def _check_static(spark: SparkSession, target: Target) -> None:
    """A user who set this expects the partitions that get no new rows to stay."""
    setting = "spark.sql.sources.partitionOverwriteMode"
    if str(spark.conf.get(setting)).lower() != "dynamic":
        return
    if target.table.partition_by if target.table else any("=" in n for n in files.walk(target.uri)):
        raise UserError(
            f"{setting} is dynamic, but an overwrite replaces all of {target.uri}. "
            "Set it to static, or use a Delta table and the mode merge."
        )


@contextmanager
def _explained() -> Iterator[None]:
    """Turn the JVM's errors that a user can mend, such as a missing jar, into one sentence."""
    try:
        with unwrapped():
            yield
    except UserError:
        raise
    except Exception as error:
        text = str(error)
        if "No space left on device" in text:
            raise UserError("the disk is full. The table is as it was before.") from None
        if "DELTA_MULTIPLE_SOURCE_ROW_MATCHING" in text:
            raise UserError("two new rows have the same key. Drop the duplicates first.") from None
        if found := re.search(r"(?s)DELTA_INVALID_CHARACTERS.*column names: (.*?)\.\n", text):
            raise UserError(
                f"Delta takes no space or any of ,;{{}}()= in a column's name. Rename {found[1]}, "
                "or write Parquet."
            ) from None
        if "S3AFileSystem not found" in text:
            option, package = "s3", sessions.HADOOP_AWS
        elif "find the data source: delta" in text or "Cannot find catalog plugin" in text:
            option, package = "delta", sessions.delta_package()
        else:
            raise
        raise UserError(
            f"this session lacks the {option} jars. Start it with session({option}=True), "
            f"and give spark-submit: --packages {package}"
        ) from None
