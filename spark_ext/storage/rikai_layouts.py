"""Recognise Rikai's types in a footer, and the ways in which its files differ from ours.

Rikai is an older library that also stores arrays and images in Parquet, and ndspark reads its
tables. Its Spark writer calls an array's first field `type`. Its pandas writer records the Spark
schema but lets pyarrow infer the columns, so numbers are 64-bit, and fields may be missing or
reordered.
"""

import dataclasses
from typing import Any

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.spark_ext import conform, kinds
from ndspark.spark_ext.storage import foreign
from ndspark.spark_ext.storage.table import Table

_RIKAI_PACKAGES = ("rikai.", "org.apache.spark.sql.rikai.")
_KIND_BY_RIKAI_CLASS = {
    "NDArrayType": "ndarray",
    "ImageType": "image",
    "Box2dType": "box2d",
    "Box3dType": "box3d",
    "PointType": "point",
    "MaskType": "mask",
    "VideoStreamType": "video",
    "SegmentType": "segment",
}


def replace_rikai_types(table: Table, file_schema: pa.Schema) -> Table:
    """Give a table our types in place of Rikai's, and note if its files are laid out otherwise."""
    schema = _with_our_types(table.schema)
    if kinds.describe(schema) == kinds.describe(table.schema):
        return table  # It has none of Rikai's types.
    # `table.foreign` names the columns whose types Spark lacks. Those are decoded separately.
    in_file = pa.struct(field for field in file_schema if field.name not in table.foreign)
    read_schema = _read_type(schema, _to_spark_type(in_file))
    if read_schema.simpleString() == schema.simpleString():
        return dataclasses.replace(table, schema=schema)
    return dataclasses.replace(table, schema=schema, rikai_schema=read_schema)


def _to_spark_type(file_type: pa.DataType) -> T.DataType:
    if pa.types.is_null(file_type):
        return T.NullType()
    return foreign.spark_type(file_type, _to_spark_type)


def _with_our_types(data_type: T.DataType) -> Any:
    # The kind of another library's UDT is the path of its class.
    class_path = kinds.kind_of(data_type) or ""
    class_name = class_path.rpartition(".")[2]
    if class_path.startswith(_RIKAI_PACKAGES) and class_name in _KIND_BY_RIKAI_CLASS:
        our_udt_class = kinds.builtins()[_KIND_BY_RIKAI_CLASS[class_name]]
        return kinds.stored(our_udt_class())
    return kinds.map_children(data_type, _with_our_types)


def _read_type(ours: T.DataType, in_file: T.DataType) -> Any:
    """Return a type by which Spark can read the file, and which it can then cast to `ours`.

    It has our fields in our order, but under the file's names and with the file's numeric types.
    """
    if isinstance(ours, T.StructType) and isinstance(in_file, T.StructType):
        struct = T.StructType()
        for field, name in zip(ours, conform.match_fields(ours.names, in_file.names), strict=True):
            stored = field if name is None else in_file[name]
            struct.add(stored.name, _read_type(field.dataType, stored.dataType))
        return struct
    if isinstance(ours, T.ArrayType) and isinstance(in_file, T.ArrayType):
        return T.ArrayType(_read_type(ours.elementType, in_file.elementType))
    if isinstance(ours, T.MapType) and isinstance(in_file, T.MapType):
        return T.MapType(ours.keyType, _read_type(ours.valueType, in_file.valueType))
    return in_file if isinstance(in_file, T.NumericType | T.NullType) else ours
