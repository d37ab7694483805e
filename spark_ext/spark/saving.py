"""Write to a table in Spark's catalog, so that a failure leaves the old rows."""

import logging
import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import unquote

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrameWriter, SparkSession
from pyspark.sql import types as T

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import blobs, named, sessions, ship
from ndspark.spark_ext.spark.named import CatalogTable, TableName, sql
from ndspark.spark_ext.storage import targets, write_locks
from ndspark.spark_ext.storage.targets import FORMATS, WriteTarget


def check_target(spark: SparkSession, uri: str, format: str | None, mode: str) -> WriteTarget:
    """Return the write that `write_table` would make to a catalog's table, or refuse it."""
    targets.check_options(format, mode)
    table = named.find(spark, uri)
    if mode == "merge" and (table is None or table.format != "delta"):
        raise UserError(
            f"the mode merge needs a Delta table, and {uri} is none. "
            "Write the first rows to a new table, with format='delta' and no mode."
        )
    if table is None:
        _check_schema_exists(spark, uri)
        return WriteTarget(uri, format or "parquet", mode)
    if table.format == "view":
        raise UserError(f"{table.uri} is a view. Write to a table.")
    if mode == "error":
        raise UserError(f"{table.uri} already exists. Choose the mode append or overwrite.")
    if format not in (None, table.format):
        raise UserError(f"{table.uri} is a {table.format} table, not {format}. Write a new one.")
    if mode == "overwrite":
        _check_replaceable(spark, table)
    return WriteTarget(table.uri, table.format, mode, table)


def folder_of(spark: SparkSession, uri: str) -> str | None:
    """Return where a table's files lie or would lie, or None if this process cannot reach that."""
    *schema, name = named.parse(uri)
    with suppress(AnalysisException, UserError):
        location = None
        if spark.catalog.tableExists(sql([*schema, name])):
            location = named.table_details(spark, (*schema, name)).get("Location")
        else:
            database = spark.catalog.getDatabase(sql(schema or [spark.catalog.currentDatabase()]))
            if database.locationUri:
                location = f"{unquote(database.locationUri)}/{name.lower()}"
        # Under Spark Connect, a `file:` location is on the server's disk.
        if location and not (sessions.is_spark_connect(spark) and location.startswith("file:")):
            return files.normalize(_without_file_scheme(location))
    return None


@contextmanager
def write_lock(spark: SparkSession, uri: str) -> Iterator[None]:
    """Hold the write lock of a catalog table's folder, if this process can reach that.

    Even appends exclude each other here, since Spark's appends to a table share a scratch folder.
    """
    with ExitStack() as stack:
        if folder := folder_of(spark, uri):
            try:
                stack.enter_context(write_locks.write_lock(folder))
            except (UserError, OSError) as error:  # Perhaps only Spark has the store's keys.
                logging.getLogger("ndspark").warning("other writers are not kept out: %s", error)
        yield


def save(
    spark: SparkSession,
    writer: DataFrameWriter,
    target: WriteTarget,
    schema: T.StructType,
    partitions: tuple[str, ...],
) -> None:
    """Write rows that have the table's order of columns, in any mode but merge."""
    name, table = named.parse(target.uri), target.table
    if table is None and named.is_in_memory_catalog(spark, name):
        warnings.warn(
            f"this session has no metastore, so the name {target.uri} will end with it. "
            "To keep it, start with session(hive=True).",
            stacklevel=4,
        )
    if not sessions.is_local(spark):
        folder = folder_of(spark, target.uri)
        if folder and not files.is_remote(folder):
            ship.check_shared(spark, folder)
    with named.catalog_errors(target.uri):
        if target.appends_to and target.format != "delta":
            # `insertInto` writes in the table's own format, whichever one is named here.
            writer.format("parquet").insertInto(sql(name))
            return
        if partitions:
            writer = writer.partitionBy(*partitions)
        if target.format == "parquet":
            options = _parquet_options(schema, partitions)
            if isinstance(table, CatalogTable):
                _replace_parquet(spark, writer, table, partitions, options)
            else:
                _create_parquet(spark, writer.options(**options), name, partitions)
        elif isinstance(table, CatalogTable) and target.mode == "overwrite":
            writer = writer.options(overwriteSchema=True, partitionOverwriteMode="static")
            writer.mode("overwrite").saveAsTable(sql(name))
            if table.cluster_by and not partitions:
                _restore_clustering(spark, table)
        else:
            writer.mode("append" if table else "error").saveAsTable(sql(name))


def _check_schema_exists(spark: SparkSession, uri: str) -> None:
    schema = named.parse(uri)[:-1]
    with named.catalog_errors(uri):
        if schema and not spark.catalog.databaseExists(sql(schema)):
            raise UserError(
                f"the catalog has no schema {'.'.join(schema)}. Make it with CREATE SCHEMA."
            )


def _check_replaceable(spark: SparkSession, table: CatalogTable) -> None:
    if table.format not in FORMATS:
        raise UserError(
            f"{table.uri} is a {table.format} table, and ndspark overwrites only Parquet and "
            "Delta. Append to it, or drop it first."
        )
    if table.format != "parquet":
        return
    if not table.is_managed:  # Spark will empty its folder, which must hold nothing else.
        targets.check_target(_without_file_scheme(table.location or ""), "parquet", "overwrite")
    # The new rows wait in the schema's folder while the table's is emptied.
    schema_folder = unquote(spark.catalog.getDatabase(sql(table.name[:-1])).locationUri or "")
    if table.location and _is_within(schema_folder, table.location):
        raise UserError(
            f"will not overwrite {table.uri}: its folder, {table.location}, is or holds that of "
            "its schema, where the new rows would wait. Write a new table."
        )


def _parquet_options(schema: T.StructType, partitions: tuple[str, ...]) -> dict[str, str]:
    """Return a Parquet table's options, which the catalog keeps for every reader and writer."""
    options = {"compression": "uncompressed"} if blobs.has_blobs(schema) else {}
    if any(schema[name].dataType == T.TimestampType() for name in partitions):
        # A partition's name has no time zone, and in local time an hour may occur twice.
        options["timeZone"] = "UTC"
    return options


def _restore_clustering(spark: SparkSession, table: CatalogTable) -> None:
    """Cluster a Delta table as before. An overwrite by name drops that, and cannot be told it."""
    # A name that is not a column's is the dotted path of a struct's field.
    paths = [[name] if name in table.schema.names else name.split(".") for name in table.cluster_by]
    columns = ", ".join(map(sql, paths))
    try:
        spark.sql(f"ALTER TABLE {sql(table.name)} CLUSTER BY ({columns})")
    except (PySparkException, Py4JJavaError):  # The new rows lack one of those columns.
        warnings.warn(f"{table.uri} is no longer clustered by {columns}.", stacklevel=5)


def _create_parquet(
    spark: SparkSession, writer: DataFrameWriter, name: TableName, partitions: tuple[str, ...]
) -> None:
    """Create a Parquet table, and drop it again if that fails halfway.

    Spark makes the entry before it adds the partitions, so a failure may leave some of the rows.
    """
    try:
        writer.saveAsTable(sql(name))
    except (PySparkException, Py4JJavaError) as error:
        belongs_to_another_writer = "ALREADY_EXISTS" in str(error)
        if partitions and not belongs_to_another_writer:
            with suppress(PySparkException, Py4JJavaError):
                _drop_if_managed_parquet(spark, name)
        raise


def _drop_if_managed_parquet(spark: SparkSession, name: TableName) -> None:
    if spark.catalog.tableExists(sql(name)):
        details = named.table_details(spark, name)
        if details.get("Type") == "MANAGED" and details.get("Provider") == "parquet":
            spark.sql(f"DROP TABLE {sql(name)}")


def _replace_parquet(
    spark: SparkSession,
    writer: DataFrameWriter,
    table: CatalogTable,
    partitions: tuple[str, ...],
    options: dict[str, str],
) -> None:
    """Write the rows to a temporary table, and put that in the old table's place.

    Spark's own overwrite drops a Parquet table before it computes the new rows.
    """
    *schema, short_name = table.name
    temporary = (*schema, f"{short_name[:80]}_new_{uuid.uuid4().hex[:8]}")
    folder = folder_of(spark, named.uri_of(temporary))
    try:
        _create_parquet(spark, writer.options(**options), temporary, partitions)
    except BaseException:
        if folder and not files.is_remote(folder):  # Spark leaves the folder of a failed table.
            files.delete(folder)
        raise
    holder_of_new_rows = temporary
    try:
        if table.is_managed and table.name[0] == named.SESSION_CATALOG:
            # Renaming the old table aside would not do: its partitions may keep their locations,
            # and dropping it later would then delete the new rows.
            spark.sql(f"DROP TABLE {sql(table.name)}")
            spark.sql(f"ALTER TABLE {sql(temporary)} RENAME TO {sql(table.name[1:])}")
            holder_of_new_rows = table.name
            if partitions:
                spark.sql(f"MSCK REPAIR TABLE {sql(table.name)} SYNC PARTITIONS")
        else:
            copier = spark.table(sql(temporary)).write.options(**options)
            if not table.is_managed:
                copier = copier.option("path", table.location)
            copier.saveAsTable(sql(table.name), "parquet", "overwrite", list(partitions) or None)
            spark.sql(f"DROP TABLE {sql(temporary)}")
    except (PySparkException, Py4JJavaError) as error:
        holder = named.uri_of(holder_of_new_rows)
        # Py4J's first line names only the call, and its second has the cause. A stack trace
        # follows.
        cause = " ".join(str(error).splitlines()[:2])[:500]
        raise UserError(
            f"cannot replace {table.uri}. The new rows are in {holder}. {cause}"
        ) from None


def _is_within(inner: str, outer: str) -> bool:
    """Tell whether one of Hadoop's locations is another, or lies inside it."""

    def resolve(location: str) -> str:
        if location.startswith("file:"):
            return os.path.realpath(_without_file_scheme(location)) + "/"
        return location.rstrip("/") + "/"

    return resolve(inner).startswith(resolve(outer))


def _without_file_scheme(location: str) -> str:
    """Turn Hadoop's `file:` location into a path. It is not escaped, so it is not a true URI."""
    return location.removeprefix("file:")
