"""Open a folder of Parquet files as a table: its files, partitions and schema."""

import dataclasses
import json

from pyspark.sql import types as T

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, blame_table_file
from ndspark.spark_ext.storage import (
    class_names,
    foreign,
    listing,
    partitions,
    rikai_layouts,
    schemas,
)
from ndspark.spark_ext.storage.table import DataFile, Table

# Footers lack the partition columns, so a partitioned table keeps its whole schema in this file.
SIDECAR = "_ndspark.json"
_SUMMARY_FILES = ("_common_metadata", "_metadata")  # Spark takes the schema from these if it can

# The partition values in one file's path, by column, still escaped as the folders' names have them.
_PathValues = dict[str, str | None]


def write_sidecar(folder: str, schema: T.StructType, partition_by: tuple[str, ...]) -> None:
    """Record a partitioned table's schema, and that its folders' timestamps are in UTC."""
    record = {"version": 1, "schema": schema.jsonValue(), "partition_by": partition_by, "utc": True}
    files.write_bytes(files.join(folder, SIDECAR), json.dumps(record).encode())


def open_parquet(uri: str) -> Table:
    """Open a Parquet folder, or a single Parquet file."""
    info = files.info(uri)
    if info.is_file:
        file = DataFile(uri, info.size)
        return dataclasses.replace(_table_from_footer(uri, file), files=(file,))
    sizes = listing.list_committed(uri)
    path_values = {name: partitions.in_path(uri, name) for name in listing.data_files(sizes)}
    for name in path_values:
        if "." in name.rpartition("/")[2] and not name.endswith(".parquet"):
            # Reading the footer refuses a stray file of another format before any job starts.
            DataFile(f"{uri}/{name}", sizes[name]).footer()
    if SIDECAR in sizes:
        table = _table_from_sidecar(uri)
    elif path_values:
        first = next(name for name in (*_SUMMARY_FILES, *path_values) if name in sizes)
        table = _table_from_footer(uri, DataFile(f"{uri}/{first}", sizes[first]))
        table = _add_partition_columns(table, list(path_values.values()))
    else:
        raise UserError(f"{uri} holds no Parquet files.")
    data_files = tuple(
        _data_file(table, name, sizes[name], values) for name, values in path_values.items()
    )
    return dataclasses.replace(
        table,
        files=data_files,
        local_time_partitions=_local_time_partitions(table, list(path_values.values())),
        is_stream_sink=listing.STREAM_LOG in sizes,
    )


def _table_from_footer(uri: str, file: DataFile) -> Table:
    """Return a table that has this file's columns, and no files yet.

    Spark's own record of a column is preferred to Parquet's, since only it knows about UDTs.
    """
    footer = file.footer()
    with blame_table_file(file.uri):
        spark_fields = {}
        if recorded := (footer.metadata or {}).get(schemas.SPARK_SCHEMA):
            spark_fields = {field.name: field for field in schemas.from_json(json.loads(recorded))}
        file_schema = foreign.file_schema(footer)
        fields = []
        foreign_types = {}
        for field in file_schema:
            data_type = foreign.table_type(field.type)
            if data_type.simpleString() != foreign.raw_type(field.type).simpleString():
                foreign_types[field.name] = field.type
                # Spark cannot write such a column, so any record of it is left from an older file.
                spark_fields.pop(field.name, None)
            fields.append(spark_fields.get(field.name, T.StructField(field.name, data_type)))
        schema = class_names.with_hub_names(T.StructType(fields), footer)
        table = Table(uri, "parquet", schema, partition_by=(), files=(), foreign=foreign_types)
        return rikai_layouts.replace_rikai_types(table, file_schema)


def _table_from_sidecar(uri: str) -> Table:
    """Return a table that has the sidecar's columns, and no files yet."""
    path = files.join(uri, SIDECAR)
    with blame_table_file(path):
        record = json.loads(files.read_bytes(path))
        if record["version"] != 1:
            raise UserError(f"{path} has version {record['version']}, expected 1. Upgrade ndspark.")
        schema = schemas.from_json(record["schema"])
        partition_by = tuple(schema[name].name for name in record["partition_by"])
        is_utc = record.get("utc") is True
        return Table(uri, "parquet", schema, partition_by, files=(), utc_folders=is_utc)


def _add_partition_columns(table: Table, paths: list[_PathValues]) -> Table:
    """Add the columns that the folders name. One that the files also hold keeps its type there."""
    schema = T.StructType(list(table.schema))
    partition_by, inferred = [], []
    for column in paths[0]:
        in_files = [name for name in schema.names if name.lower() == column.lower()]
        if in_files:
            partition_by.append(in_files[0])
            continue
        texts = [
            text
            for values in paths
            for name, text in values.items()
            if name.lower() == column.lower()
        ]
        schema.add(column, partitions.infer_type(texts))
        partition_by.append(column)
        inferred.append(column)
    if len(set(partition_by)) < len(partition_by):
        raise UserError(f"{table.uri} is partitioned by one column twice: {partition_by}.")
    return dataclasses.replace(
        table,
        schema=schema,
        partition_by=tuple(partition_by),
        inferred_partitions=tuple(inferred),
        foreign={name: kind for name, kind in table.foreign.items() if name not in partition_by},
    )


def _data_file(table: Table, name: str, size: int, values: _PathValues) -> DataFile:
    path = f"{table.uri}/{name}"
    if [column.lower() for column in values] != [column.lower() for column in table.partition_by]:
        raise UserError(
            f"{path} is partitioned by {tuple(values)}, not {table.partition_by}. "
            "Move it out of the table."
        )
    partition = {}
    for level, column in enumerate(table.partition_by):
        text = _text_at(values, level)
        partition[column] = partitions.parse(
            text, table.schema[column], path, utc=table.utc_folders
        )
    return DataFile(path, size, partition)


def _local_time_partitions(table: Table, paths: list[_PathValues]) -> tuple[str, ...]:
    """Return the timestamp partition columns whose time zone is not recorded."""
    if table.utc_folders:
        return ()
    return tuple(
        column
        for level, column in enumerate(table.partition_by)
        if table.column_type(column) == T.TimestampType()
        and any(
            partitions.lacks_zone(_text_at(path, level), table.schema[column]) for path in paths
        )
    )


def _text_at(values: _PathValues, level: int) -> str | None:
    """Return the unescaped value of the folder at this depth. Its name may be in any case."""
    text = list(values.values())[level]
    return None if text is None else partitions.unescape(text)
