"""Open a folder of Parquet files as a table: its files, partitions and schema."""

import json
import re
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type

from spark_ext import commit, files, kinds
from spark_ext.catalog import DataFile, Table
from spark_ext.errors import UserError
from spark_ext.rikai import layouts

# Footers lack the partition columns, so a partitioned table keeps its whole schema in this file.
SIDECAR = "_ndspark.json"
SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_AS_SPARK_READS = {
    pa.uint8(): T.ShortType(),
    pa.uint16(): T.IntegerType(),
    pa.uint32(): T.LongType(),
    pa.uint64(): T.DecimalType(20, 0),
    pa.float16(): T.FloatType(),
    pa.string_view(): T.StringType(),
    pa.binary_view(): T.BinaryType(),
}


def write_sidecar(folder: str, schema: T.StructType, partition_by: tuple[str, ...]) -> None:
    facts = {"version": 1, "schema": schema.jsonValue(), "partition_by": partition_by}
    files.write_bytes(files.join(folder, SIDECAR), json.dumps(facts).encode())


def is_unfinished(names: set[str]) -> bool:
    """Tell by its contents whether a folder's first write, ours or Spark's own, never ended."""
    return commit.UNFINISHED in names or ("_temporary" in names and "_SUCCESS" not in names)


def open_parquet(uri: str) -> Table:
    table = _open(uri)
    if not table.files:
        return table
    footer = table.files[0].footer
    return layouts.adopted(
        table, lambda: T.StructType([_field(f) for f in footer().schema.to_arrow_schema()])
    )


def _open(uri: str) -> Table:
    if (single := files.info(uri)).is_file:
        file = DataFile(uri, single.size)
        return Table(uri, "parquet", _file_schema(file), (), (file,))
    listing = files.walk(uri)
    if is_unfinished(set(listing)):
        raise UserError(f"the write of {uri} never finished. Write it again with overwrite.")
    strays = commit.uncommitted(uri, listing)
    names = [n for n, item in listing.items() if item.is_file and not commit.is_hidden(n)]
    texts = {name: _partition_texts(uri, name) for name in names if name not in strays}
    if SIDECAR in listing:
        schema, partition_by = _read_sidecar(files.join(uri, SIDECAR))
    elif texts:
        first = next(iter(texts))
        schema = _file_schema(DataFile(files.join(uri, first), listing[first].size))
        partition_by = tuple(texts[first])
        for column in partition_by:
            if column not in schema.names:
                schema.add(column, _infer([row.get(column) for row in texts.values()]))
    else:
        raise UserError(f"{uri} holds no Parquet files.")
    for name, row in texts.items():
        if tuple(row) != partition_by:
            raise UserError(f"{uri}/{name} is partitioned by {tuple(row)}, not {partition_by}.")
    data = tuple(
        DataFile(f"{uri}/{name}", listing[name].size, _typed(row, schema))
        for name, row in texts.items()
    )
    return Table(uri, "parquet", schema, partition_by, data, has_strays=bool(strays))


def _read_sidecar(path: str) -> tuple[T.StructType, tuple[str, ...]]:
    try:
        facts = json.loads(files.read_bytes(path))
        version, schema, partition_by = facts["version"], facts["schema"], facts["partition_by"]
    except (ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if version != 1:
        raise UserError(f"{path} has version {version}, expected 1. Upgrade ndspark.")
    return kinds.from_json(schema), tuple(partition_by)


def _partition_texts(uri: str, name: str) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    for folder in name.split("/")[:-1]:
        column, found, text = folder.partition("=")
        if not found:
            raise UserError(f"{uri} is not a table: its folder {folder!r} is not a partition.")
        values[unquote(column)] = None if text == _NULL_PARTITION else unquote(text)
    return values


def _infer(texts: list[str | None]) -> T.DataType:
    present = [text for text in texts if text is not None]
    if present and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text) for text in present):
        return T.IntegerType() if all(len(text) < 10 for text in present) else T.LongType()
    return T.StringType()


def _typed(texts: dict[str, str | None], schema: T.StructType) -> dict[str, object]:
    def parse(text: str | None, data_type: T.DataType) -> object:
        if isinstance(data_type, T.TimestampType):  # Spark leaves the zone out of a folder's name
            data_type = T.TimestampNTZType()
        return pa.scalar(text, pa.string()).cast(to_arrow_type(data_type)).as_py()

    return {column: parse(text, schema[column].dataType) for column, text in texts.items()}


def _file_schema(file: DataFile) -> T.StructType:
    """Take Spark's record of each column where there is one: only it has the kinds."""
    footer = file.footer()
    recorded = (footer.metadata or {}).get(SPARK_SCHEMA)
    known = {f.name: f for f in kinds.from_json(json.loads(recorded))} if recorded else {}
    return T.StructType([known.get(f.name) or _field(f) for f in footer.schema.to_arrow_schema()])


def _field(field: pa.Field) -> T.StructField:
    mark = (field.metadata or {}).get(kinds.KEY.encode())
    metadata = {kinds.KEY: mark.decode()} if mark else {}
    return T.StructField(field.name, _spark_type(field.type), True, metadata)


def _spark_type(arrow: pa.DataType) -> T.DataType:
    if isinstance(arrow, pa.BaseExtensionType):
        return _spark_type(arrow.storage_type)
    if pa.types.is_dictionary(arrow):
        return _spark_type(arrow.value_type)
    if pa.types.is_struct(arrow):
        return T.StructType([_field(child) for child in arrow])
    if pa.types.is_map(arrow):
        return T.MapType(_spark_type(arrow.key_type), _spark_type(arrow.item_type))
    if hasattr(arrow, "value_type"):  # the several kinds of list
        return T.ArrayType(_spark_type(arrow.value_type))
    return _AS_SPARK_READS.get(arrow) or from_arrow_type(arrow, prefer_timestamp_ntz=True)
