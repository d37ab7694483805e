"""Read the types in other tools' Parquet files that Spark refuses or misunderstands.

Spark refuses half floats, nanoseconds, times of day and wide decimals, and recognises neither
Arrow's tensors nor Hugging Face's images. Such a column has three types:

- its file type, an Arrow type from `file_schema`;
- its raw type, by which Spark can read the bytes, such as binary for a half float;
- its table type, which the user sees, such as float.

`decode` turns values of the file type or the raw type into values of the table type.
"""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from ndspark.spark_ext import cells, conform, kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import schemas

# The file type of a Hugging Face image. The metadata tells it from any struct with these fields.
_HUB_IMAGE = pa.struct([pa.field("bytes", pa.binary(), True, {"hub": ""}), ("path", pa.string())])
# Arrow types that Spark lacks, and the type as which it reads each from Parquet.
_SPARK_SUBSTITUTES = {
    pa.null(): T.IntegerType(),
    pa.uint8(): T.ShortType(),
    pa.uint16(): T.IntegerType(),
    pa.uint32(): T.LongType(),
    pa.uint64(): T.DecimalType(20, 0),
    pa.string_view(): T.StringType(),
    pa.binary_view(): T.BinaryType(),
}
_MAX_SPARK_PRECISION = 38  # digits of a decimal


def hub_features(footer: pq.FileMetaData) -> Any:
    """Return Hugging Face's description of a file's columns, or None if it has none."""
    try:
        return json.loads((footer.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError, RecursionError):
        return None  # The description is optional, and the values can be read without it.


def file_schema(footer: pq.FileMetaData) -> pa.Schema:
    """Return a file's types, less the details of Arrow's memory layout, such as dictionaries."""
    columns = pa.struct(list(footer.schema.to_arrow_schema()))
    return pa.schema(list(_file_type(columns, iter(footer.schema), hub_features(footer), depth=0)))


def table_type(file_type: pa.DataType) -> Any:
    """Return the Spark type that a column has in the table, in its stored form."""
    if isinstance(file_type, pa.FixedShapeTensorType):
        return kinds.stored(kinds.builtins()["ndarray"]())
    if _is_hub_image(file_type):
        return kinds.stored(kinds.builtins()["image"]())
    if pa.types.is_float16(file_type):
        return T.FloatType()
    if pa.types.is_timestamp(file_type):
        return T.TimestampType() if file_type.tz else T.TimestampNTZType()
    if pa.types.is_time(file_type) or _is_wide_decimal(file_type):
        return T.StringType()
    return spark_type(file_type, table_type)


def raw_type(file_type: pa.DataType) -> Any:
    """Return the Spark type by which Spark's own reader can read a column."""
    if isinstance(file_type, pa.FixedShapeTensorType):
        return T.ArrayType(raw_type(file_type.value_type))
    if pa.types.is_float16(file_type) or _is_wide_decimal(file_type):
        return T.BinaryType()
    if pa.types.is_time32(file_type):
        return T.IntegerType()
    if pa.types.is_time64(file_type) or _is_nanoseconds(file_type):
        return T.LongType()
    return spark_type(file_type, raw_type)


def spark_type(
    file_type: pa.DataType, convert_child: Callable[[pa.DataType], T.DataType]
) -> T.DataType:
    """Return the type that Spark infers, with `convert_child` applied to any nested types."""
    if pa.types.is_struct(file_type):
        return T.StructType(
            [T.StructField(f.name, convert_child(f.type), True, _kind_mark(f)) for f in file_type]
        )
    if pa.types.is_map(file_type):
        return T.MapType(convert_child(file_type.key_type), convert_child(file_type.item_type))
    if pa.types.is_list(file_type):
        return T.ArrayType(convert_child(file_type.value_type))
    if pa.types.is_decimal(file_type):
        return T.DecimalType(file_type.precision, file_type.scale)
    if file_type in _SPARK_SUBSTITUTES:
        return _SPARK_SUBSTITUTES[file_type]
    return from_arrow_type(file_type, prefer_timestamp_ntz=True)


def decode(array: pa.Array, file_type: pa.DataType) -> pa.Array:
    """Turn a column, as Spark or pyarrow read it, into one that casts to its table type."""
    if isinstance(array.type, pa.FixedShapeTensorType) and array.type != file_type:
        raise UserError(f"a column is {array.type}, but {file_type} in the table's first file.")
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(file_type, pa.FixedShapeTensorType):
        return _decode_tensors(array, file_type)
    if pa.types.is_nested(file_type):
        return _decode_nested(array, file_type)
    if pa.types.is_float16(file_type):
        halves = array if array.type == file_type else array.cast(pa.binary(2)).view(file_type)
        return halves.cast(pa.float32())
    if _is_nanoseconds(file_type):
        return pc.floor_temporal(array.cast(file_type), 1, "microsecond")
    if pa.types.is_time(file_type):
        return array.cast(file_type).cast(pa.string())
    if _is_wide_decimal(file_type):
        texts = [_decimal_text(value, file_type.scale) for value in array.to_pylist()]
        return pa.array(texts, pa.string())
    return array


def _file_type(
    arrow_type: pa.DataType, leaves: Iterator[pq.ColumnSchema], feature: Any, depth: int
) -> pa.DataType:
    """Return the file type of a column or a field, taking its Parquet columns from `leaves`.

    `feature` is Hugging Face's description of the same column or field, if there is one.
    """
    schemas.check_depth(depth)
    if (
        isinstance(arrow_type, pa.FixedShapeTensorType)
        and arrow_type.value_type in cells.ARROW_ELEMENT_TYPES
    ):
        next(leaves)
        return arrow_type
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _file_type(arrow_type.storage_type, leaves, None, depth)
    if pa.types.is_dictionary(arrow_type):
        return _file_type(arrow_type.value_type, leaves, None, depth)
    description = feature if isinstance(feature, dict) else {}
    if pa.types.is_struct(arrow_type):
        # Hugging Face stores a sequence of dicts as a struct of lists.
        children = description["feature"] if description.get("_type") == "Sequence" else description
        fields = [
            field.with_type(_file_type(field.type, leaves, children.get(field.name), depth + 1))
            for field in arrow_type
        ]
        is_image = description.get("_type") == "Image" and arrow_type.names == _HUB_IMAGE.names
        return _HUB_IMAGE if is_image else pa.struct(fields)
    if pa.types.is_map(arrow_type):
        key_type = _file_type(arrow_type.key_type, leaves, None, depth + 1)
        return pa.map_(key_type, _file_type(arrow_type.item_type, leaves, None, depth + 1))
    if conform.is_list(arrow_type):
        if feature and isinstance(feature, list):
            item_feature = feature[0]
        else:
            item_feature = description.get("feature", description)
        return pa.list_(_file_type(arrow_type.value_type, leaves, item_feature, depth + 1))
    return _leaf_type(arrow_type, next(leaves))


def _leaf_type(arrow_type: pa.DataType, leaf: pq.ColumnSchema) -> pa.DataType:
    if leaf.physical_type == "INT96":
        return pa.timestamp("us", "UTC")
    if pa.types.is_timestamp(arrow_type):
        unit = "ns" if arrow_type.unit == "ns" else "us"
        return pa.timestamp(unit, "UTC" if arrow_type.tz else None)
    if pa.types.is_duration(arrow_type):  # Parquet stores a duration as a bare integer.
        return pa.int64()
    return pa.string() if leaf.logical_type.type == "ENUM" else arrow_type


def _kind_mark(field: pa.Field) -> dict[str, str]:
    """Return the mark of one of our types, if an Arrow field has one, as Spark's metadata."""
    mark = (field.metadata or {}).get(kinds.MARK_KEY.encode())
    return {kinds.MARK_KEY: mark.decode()} if mark else {}


def _is_hub_image(file_type: pa.DataType) -> bool:
    return bool(file_type.equals(_HUB_IMAGE, check_metadata=True))


def _is_nanoseconds(file_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(file_type) and file_type.unit == "ns")


def _is_wide_decimal(file_type: pa.DataType) -> bool:
    return bool(pa.types.is_decimal(file_type) and file_type.precision > _MAX_SPARK_PRECISION)


def _decimal_text(value: bytes | Decimal | None, scale: int) -> str | None:
    if value is None:
        return None
    if isinstance(value, bytes):
        value = Decimal(f"{int.from_bytes(value, 'big', signed=True)}e{-scale}")
    return f"{value:f}"


def _decode_nested(array: pa.Array, file_type: pa.DataType) -> pa.Array:
    nulls = conform.null_mask(array)
    if pa.types.is_struct(file_type):
        by_name = dict(zip(array.type.names, array.flatten(), strict=True))
        children = [decode(by_name[field.name], field.type) for field in file_type]
        names = ["data", "uri"] if _is_hub_image(file_type) else file_type.names
        return pa.StructArray.from_arrays(children, names, mask=nulls)
    if pa.types.is_map(file_type):
        offsets, keys, items = conform.map_parts(array)
        keys = decode(keys, file_type.key_type)
        return pa.MapArray.from_arrays(
            offsets, keys, decode(items, file_type.item_type), mask=nulls
        )
    offsets = pa.array(conform.list_offsets(array), pa.int32())
    items = decode(array.flatten(), file_type.value_type)
    return pa.ListArray.from_arrays(offsets, items, mask=nulls)


def _decode_tensors(lists: pa.Array, tensor: pa.FixedShapeTensorType) -> pa.Array:
    """Turn Arrow's tensors, each stored as a flat list, into our array cells."""
    values = lists.flatten()
    if values.null_count:
        raise UserError("an Arrow tensor has a null among its numbers, which an array cannot hold.")
    numbers = decode(values, tensor.value_type).cast(tensor.value_type)
    present = cells.from_numpy(cells.from_tensors(numbers, len(lists) - lists.null_count, tensor))
    if not lists.null_count:
        return present
    is_valid = lists.is_valid().to_numpy(zero_copy_only=False)
    return present.take(pa.array(np.cumsum(is_valid) - 1, mask=~is_valid))
