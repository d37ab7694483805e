"""Write a DataFrame as a Parquet or Delta table of plain structs, and read it back with types.

A table is either a folder, or an entry in Spark's catalog. Every function here takes both.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ndspark.spark_ext import convert, files, kinds, versions
from ndspark.spark_ext.errors import UserError, explain_spark_errors
from ndspark.spark_ext.spark import connectors, named, saving, scans, sessions, writing
from ndspark.spark_ext.storage import targets, write_locks
from ndspark.spark_ext.storage.catalog import open_table
from ndspark.spark_ext.storage.table import Table

_READ_RETRIES = 3
UNCHANGED_NOTE = " The table is as it was before."  # A failed write may end its message so.


def write_table(
    df: DataFrame,
    uri: files.Location,
    *,
    format: str | None = None,
    mode: str = "error",
    partition_by: Sequence[str] = (),
    on: Sequence[str] = (),
) -> None:
    """Write `df` whole or not at all, to a folder or to `table:catalog.schema.name`.

    `format` is "parquet" or "delta": by default an existing table's, or else Parquet. `mode` says
    what to do if the table exists: "error", "append", "overwrite" or, for Delta, "merge". A merge
    replaces the rows that equal a new one in the columns `on`, and adds the other new rows.
    Appends may overlap. Any other write waits until it has the table to itself.
    """
    convert.check_frame(df)
    if bool(on) != (mode == "merge"):
        raise UserError("mode='merge' and its key columns, on=[...], go together.")
    spark = df.sparkSession
    if named.is_name(uri):
        with _explain_jvm_errors(), saving.write_lock(spark, uri):
            writing.write(df, saving.check_target(spark, uri, format, mode), partition_by, on)
        return
    if named.looks_like_catalog_name(spark, uri) and not files.exists(uri):
        raise UserError(
            f"{uri} could be a table in the catalog or a folder. "
            f"Write to 'table:{uri}' or to './{uri}'."
        )
    with targets.lock_target(uri, format, mode) as target, _explain_jvm_errors():
        writing.write(df, target, partition_by, on)


def read_table(
    spark: SparkSession, uri: files.Location, *, version: int | None = None
) -> DataFrame:
    """Read a Parquet or Delta table, or `table:catalog.schema.name`, with its types.

    `version` picks a past one of a Delta table.
    """
    if named.looks_like_catalog_name(spark, uri) and not files.exists(uri):
        raise UserError(f"there is no folder ./{uri}. For the catalog's table, read 'table:{uri}'.")

    def read() -> DataFrame:
        table = opened(spark, uri, version)
        if table.format == "delta" or isinstance(table, named.CatalogTable):
            return convert.restore_udts(scan(spark, table))
        return scan(spark, table, kinds.restored(table.schema))

    # Try again if an overwrite lands between our listing of the files and Spark's.
    for _ in range(_READ_RETRIES):
        with suppress(scans.TableChanged):
            return read()
    return read()


def opened(spark: SparkSession | None, uri: files.Location, version: int | None = None) -> Table:
    """Open a table. Only one in the catalog needs the session."""
    if spark is None or not named.is_name(uri):
        return open_table(uri, version)
    with _explain_jvm_errors():
        return named.open_named(spark, uri, version)


def planned(
    spark: SparkSession | None, uri: str, format: str | None, mode: str
) -> targets.WriteTarget:
    """Return the write that `write_table` would make with these options, or refuse it."""
    if spark is None or not named.is_name(uri):
        return targets.check_target(uri, format, mode)
    with _explain_jvm_errors():
        return saving.check_target(spark, uri, format, mode)


def turn(spark: SparkSession | None, uri: str) -> AbstractContextManager[None]:
    """Hold a table's write lock, so that a job can read it and then write with nobody between."""
    if spark is None or not named.is_name(uri):
        return write_locks.write_lock(uri)
    return saving.write_lock(spark, uri)


def scan(spark: SparkSession, table: Table, schema: T.StructType | None = None) -> DataFrame:
    """Read a table in its stored form, which spares a job that works on Arrow any conversion.

    A Parquet folder can instead be read as `schema`, which is the table's own with UDTs in it.
    """
    sessions.register(spark)
    with _explain_jvm_errors():
        if isinstance(table, named.CatalogTable):
            return scans.to_stored_form(table.frame, table)
        if table.format == "delta":
            return scans.scan_delta(spark, table)
        return scans.scan_parquet(spark, table, schema or table.schema)


@contextmanager
def _explain_jvm_errors() -> Iterator[None]:
    """Raise a `UserError` in place of a JVM's error that a user can mend, such as a missing jar."""
    try:
        with explain_spark_errors():
            yield
    except UserError:
        raise
    except Exception as error:
        if explanation := _explanation(str(error)):
            raise UserError(explanation) from None
        raise


def _explanation(error: str) -> str | None:
    if "No space left on device" in error:
        return f"the disk is full.{UNCHANGED_NOTE}"
    # Hadoop writes "Mkdirs failed to create file:/the/folder (exists=false, ...)".
    if match := re.search(r"Mkdirs failed to create (\S{0,200})", error):
        return (
            f"cannot make the folder {match[1]}. Check the permissions, and that partition "
            "values fit in a name of 255 bytes."
        )
    if "DELTA_MULTIPLE_SOURCE_ROW_MATCHING" in error:
        return "two new rows have the same key. Drop the duplicates first."
    # Delta's message lists the names after "column names: ", up to a full stop that ends the line.
    if match := re.search(r"(?s)DELTA_INVALID_CHARACTERS.*column names: (.*?)\.\n", error):
        return (
            f"Delta takes no space or any of ,;{{}}()= in a column's name. Rename {match[1]}, "
            "or write Parquet."
        )
    if keyword := connectors.missing_connector(error):
        return _missing_jars(keyword, connectors.CONNECTORS[keyword].submit_option())
    if "find the data source: delta" in error or "Cannot find catalog plugin" in error:
        return _missing_jars("delta", f"--packages {versions.delta_package()}")
    return None


def _missing_jars(keyword: str, submit_option: str) -> str:
    return (
        f"this session lacks the {keyword} jars, which cannot be added to a running JVM. "
        f"Restart Python and call session({keyword}=True) first, "
        f"and give spark-submit: {submit_option}"
    )
