"""The Arrow types in which a loader holds columns, and dates in Spark's old calendar."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.spark_ext import kinds
from ndspark.spark_ext.conform import is_list
from ndspark.spark_ext.versions import to_arrow_type

_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def held_type(stored: pa.DataType, data_type: T.DataType) -> pa.DataType:
    """Return the type in which a loader holds a column: one whose rows Arrow can take and join."""
    if isinstance(stored, pa.FixedShapeTensorType):
        return stored
    if isinstance(stored, pa.BaseExtensionType):
        return held_type(stored.storage_type, data_type)
    if pa.types.is_dictionary(stored):
        return held_type(stored.value_type, data_type)
    if pa.types.is_null(stored):
        return to_arrow_type(data_type)
    if pa.types.is_struct(stored) and isinstance(data_type, T.StructType):
        if kinds.kind_of(data_type) == "image" and stored.names == ["bytes", "path"]:
            return to_arrow_type(data_type)
        if kinds.kind_of(data_type) or stored.names == data_type.names:
            known = {field.name: field.dataType for field in data_type}
            return pa.struct(_held_field(field, known.get(field.name)) for field in stored)
        return to_arrow_type(data_type)
    if pa.types.is_map(stored) and isinstance(data_type, T.MapType):
        key = _held_field(stored.key_field, data_type.keyType)
        return pa.map_(key, _held_field(stored.item_field, data_type.valueType))
    if is_list(stored) and isinstance(data_type, T.ArrayType):
        item = _held_field(stored.value_field, data_type.elementType)
        if pa.types.is_large_list(stored) or pa.types.is_large_list_view(stored):
            return pa.large_list(item)
        return pa.list_(item, getattr(stored, "list_size", -1))
    return _VIEWS.get(stored, stored)


def is_julian(notes: Mapping[bytes, bytes]) -> bool:
    """Tell from a footer's notes that Spark wrote early dates by its old, hybrid calendar."""
    keys = (b"org.apache.spark.legacyDateTime", b"org.apache.spark.legacyINT96")
    version = notes.get(b"org.apache.spark.version", b"")
    return any(key in notes for key in keys) or version.startswith((b"1.", b"2.", b"3.0."))


def has_early_dates(array: pa.Array) -> bool:
    """Tell whether any value lies where the two calendars differ."""
    if pa.types.is_struct(array.type):
        return any(map(has_early_dates, array.flatten()))
    if pa.types.is_map(array.type):
        return has_early_dates(array.values)
    if is_list(array.type):
        return has_early_dates(array.flatten())
    if not (pa.types.is_date(array.type) or pa.types.is_timestamp(array.type)):
        return False
    switch = "1582-10-15" if pa.types.is_date(array.type) else "1900-01-01"
    return bool((array.drop_null().to_numpy(False) < np.datetime64(switch)).any())


def _held_field(field: pa.Field, data_type: T.DataType | None) -> pa.Field:
    return field if data_type is None else field.with_type(held_type(field.type, data_type))
