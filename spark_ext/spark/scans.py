"""Read an opened table as a DataFrame: exactly the files that were listed, with its types."""

import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import types as T

from ndspark.spark_ext import convert, files, kinds, versions
from ndspark.spark_ext.errors import UserError, blame_table_file
from ndspark.spark_ext.spark import partition_folders, sessions
from ndspark.spark_ext.storage import class_names, foreign
from ndspark.spark_ext.storage.table import DataFile, Table
from ndspark.spark_ext.versions import arrow_udf, to_arrow_type

# With these on, a damaged file, or one that an overwrite has removed, would drop rows in silence.
_STRICT_OPTIONS = {"ignoreCorruptFiles": False, "ignoreMissingFiles": False}


class TableChanged(UserError):
    """Spark does not find the files that the table had when it was opened."""


def scan_delta(spark: SparkSession, table: Table) -> DataFrame:
    """Read the opened version of a Delta table, in stored form."""
    reader = spark.read.format("delta").option("versionAsOf", table.version)
    return to_stored_form(reader.load(files.for_spark(table.uri)), table)


def to_stored_form(df: DataFrame, table: Table) -> DataFrame:
    """Replace any UDTs in Spark's own scan of a Delta or catalog table with marked structs.

    The types come from `table`, since asking for `df.schema` would import the classes it names.
    """
    # Delta takes these only from the session, so we can warn of them but not override them.
    for option in _STRICT_OPTIONS:
        setting = f"spark.sql.files.{option}"
        if str(df.sparkSession.conf.get(setting)).lower() == "true":
            logging.getLogger("ndspark").warning("%s is on, so rows may be left out", setting)
    if table.udt_columns is None:
        return df
    columns = []
    for field in table.schema:
        value = convert.column(field.name)
        if field.name in table.udt_columns.names:
            structs = convert.without_udts(value, table.udt_columns[field.name].dataType)
            value = structs.cast(field.dataType).alias(field.name, metadata=field.metadata)
        columns.append(value)
    return df.select(*columns)


def scan_parquet(spark: SparkSession, table: Table, schema: T.StructType) -> DataFrame:
    """Read a Parquet table as `schema`, which is the table's own, with or without its UDTs."""
    try:
        _check_footers(table)
        unreadable = _name_clashes(table) | _foreign_type_conflicts(table)
        unreadable |= class_names.conflicts(table)
    except UserError as error:
        if all(files.exists(file.uri) for file in table.files):
            raise
        raise TableChanged(error) from None
    if _needs_python_reader(table):
        return spark.read.format("rikai").schema(schema).load(table.uri)
    looked_up = table.partition_by if partition_folders.spark_would_misread(table) else ()
    read_schema = _read_schema(table, schema, omit={*unreadable, *looked_up})
    # With a schema given, Spark does not import the classes that a footer names.
    reader = spark.read.options(**_STRICT_OPTIONS).schema(read_schema)
    reader = reader.option("__globPaths__", False)  # A `*` or `[` in a name is no pattern.
    if table.utc_folders:
        reader = reader.option("timeZone", "UTC")
    if looked_up:
        reader = reader.option("recursiveFileLookup", True)  # This turns partition discovery off.
    if table.files:
        df = _load_listed_files(spark, reader, table)
    else:
        df = spark.createDataFrame([], read_schema)

    def final_column(field: T.StructField) -> Column:
        if field.name in unreadable:
            return convert.failing_column(unreadable[field.name]).alias(field.name)
        value = convert.column(field.name)
        if field.name in looked_up:
            file_path = df.metadataColumn("_metadata")["file_path"]
            value = partition_folders.partition_column(file_path, table, field)
        elif field.name in table.foreign:
            value = _decode_foreign(value, table.foreign[field.name], field.dataType)
        elif table.rikai_schema:
            value = convert.wrap(value.cast(table.column_type(field.name)), field.dataType)
        else:
            return value
        return value.alias(field.name, metadata=field.metadata)

    # Selecting also restores the schema's order, since Spark puts partition columns last.
    return df.select(*map(final_column, schema))


def normalize_input_file(uri: str) -> str:
    """Spell one of a DataFrame's `inputFiles`, which are URL-encoded, as `files` does."""
    return files.normalize(uri if uri.startswith("file:") else unquote(uri))


def _needs_python_reader(table: Table) -> bool:
    """Tell whether this version of Spark's own reader would fail on one of the table's types."""
    if versions.READS_VOID_AND_HALVES:
        return False
    # Searching a type's text also finds a type that is nested in a list or a struct.
    has_halves = any("halffloat" in str(file_type) for file_type in table.foreign.values())
    return has_halves or "NullType()" in repr(table.rikai_schema)


def _read_schema(table: Table, schema: T.StructType, omit: set[str]) -> T.StructType:
    """Return the types by which Spark can read the files' columns."""
    rikai_fields = {field.name: field for field in table.rikai_schema or ()}
    fields = []
    for field in schema:
        if field.name in omit:
            continue
        if field.name in table.foreign:
            fields.append(T.StructField(field.name, foreign.raw_type(table.foreign[field.name])))
        else:
            fields.append(rikai_fields.get(field.name, field))
    return T.StructType(fields)


def _load_listed_files(spark: SparkSession, reader: DataFrameReader, table: Table) -> DataFrame:
    """Load exactly the table's files.

    Spark lists a folder faster than it checks a list of files, so the folder is tried first.
    """
    root = files.for_spark(table.uri)
    listed = {file.uri for file in table.files}

    def reads_listed_files(df: DataFrame) -> bool:
        return set(map(normalize_input_file, df.inputFiles())) == listed

    # Spark Connect would list the folder again for every action, and might then find other files.
    if not sessions.is_spark_connect(spark):
        with suppress(PySparkException, Py4JJavaError):
            df = reader.parquet(root)
            if reads_listed_files(df):
                return df
    if listed != {table.uri}:
        reader = reader.option("basePath", root)
    try:
        df = reader.parquet(*map(files.for_spark, sorted(listed)))
        if reads_listed_files(df):
            return df
    except (PySparkException, Py4JJavaError):
        if all(map(files.exists, listed)):
            raise
    raise TableChanged(
        f"Spark does not find the files of {table.uri}. If it is being overwritten, read it again. "
        "Spark also skips a file whose name starts with `_` or a dot: rename such a one."
    )


def _decode_foreign(value: Column, file_type: pa.DataType, data_type: T.DataType) -> Column:
    arrow_type = to_arrow_type(convert.unmarked(data_type))

    def decode(values: pa.Array) -> pa.Array:
        return foreign.decode(values, file_type).cast(arrow_type)

    return arrow_udf(decode, data_type)(value)


def _check_footers(table: Table) -> None:
    """Refuse a footer on disk with a damaged count of rows, which Spark would believe.

    Remote stores guard their objects with checksums of their own.
    """
    if not files.is_remote(table.uri):
        for file in table.files:
            file.footer()


def _name_clashes(table: Table) -> dict[str, str]:
    """Return an error for each column in which two names differ only in letter case."""
    clashes = {name: name for name in _repeated_names(table.schema)}
    for field in table.schema:
        for name in _nested_repeated_names(field.dataType):
            clashes[field.name] = name
    return {
        column: f"{table.uri} has two fields named {name!r}, letter case aside. Rename one."
        for column, name in clashes.items()
    }


def _foreign_type_conflicts(table: Table) -> dict[str, str]:
    """Return an error for each foreign column whose type differs between files.

    Spark would not notice, since in raw form nanoseconds look like microseconds, and a tensor of
    one shape like a tensor of another.
    """
    if not table.foreign:
        return {}
    errors = {}
    with ThreadPoolExecutor(16) as pool:
        for file, types in zip(table.files, pool.map(_file_types, table.files), strict=True):
            for name, expected in table.foreign.items():
                found = types.get(name.lower(), expected)
                if found != expected:
                    errors[name] = (
                        f"column {name!r} is {found} in {file.uri}, but {expected} "
                        "in the table's first file. Write all files with one schema."
                    )
    return errors


def _file_types(file: DataFile) -> dict[str, pa.DataType]:
    """Return the type of each column of a file, by its name in lower case."""
    with blame_table_file(file.uri):
        return {field.name.lower(): field.type for field in foreign.file_schema(file.footer())}


def _repeated_names(struct: T.StructType) -> list[str]:
    counts = Counter(name.lower() for name in struct.names)
    return [name for name in struct.names if counts[name.lower()] > 1]


def _nested_repeated_names(data_type: T.DataType) -> Iterator[str]:
    """Yield the names that some struct within a type has twice."""
    if isinstance(data_type, T.StructType):
        yield from _repeated_names(data_type)
    for child in kinds.child_types(data_type):
        yield from _nested_repeated_names(child)
