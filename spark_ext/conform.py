"""Give a column that was read from one file the Arrow type that its table declares.

The files of a table may disagree: in the letter case or the order of a struct's fields, in which
fields they have, in the width of a number, and in how they shred a variant. `conform` reconciles
them as Spark would.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from ndspark.spark_ext import variants

# The keys of a field's metadata under Delta's column mapping.
PHYSICAL_NAME_KEY = "delta.columnMapping.physicalName"
FIELD_ID_KEY = "delta.columnMapping.id"

# Other tools store two of our structs under other field names. Each entry has the fields of one
# layout, and the matching fields of the other.
_EQUIVALENT_LAYOUTS = (
    (("data", "uri"), ("bytes", "path")),  # Hugging Face's images
    (("dtype", "shape", "data"), ("type", "shape", "data")),  # Rikai's arrays
    (("type", "shape", "data"), ("dtype", "shape", "data")),  # ours, in a table that Rikai began
)

_TYPE_FAMILIES = (
    "integer",
    "floating",
    "decimal",
    "boolean",
    "date",
    "timestamp",
    "time",
    "nested",
)
# In a cast between these families, Arrow itself refuses any value that would change.
_CASTS_THAT_ARROW_CHECKS = {
    ("integer", "floating"),
    ("floating", "integer"),
    ("integer", "decimal"),
    ("date", "timestamp"),
}


class SchemaMismatch(ValueError):
    """A file's column cannot take the table's type: values would change, or a name is unclear."""


class FieldLookup:
    """Finds the fields of a file or a struct by Spark's rules."""

    def __init__(self, names: Iterable[str], fields_with_ids: Iterable[pa.Field] = ()) -> None:
        self._by_lower_case: dict[str, list[str]] = {}
        for name in names:
            self._by_lower_case.setdefault(name.lower(), []).append(name)
        self._by_id: dict[int, str] = {}
        for field in fields_with_ids:
            if stored_id := (field.metadata or {}).get(b"PARQUET:field_id"):
                self._by_id[int(stored_id)] = field.name

    def find(self, name: str, field_id: int | None = None) -> str | None:
        """Return the stored name of a field, or None if there is no such field.

        An id decides if both sides have ids. Otherwise the exact name wins, then any letter case.
        """
        if field_id is not None and self._by_id:
            return self._by_id.get(field_id)
        candidates = self._by_lower_case.get(name.lower(), [])
        if candidates.count(name) == 1:
            return name
        if len(candidates) > 1:
            raise SchemaMismatch(f"{name!r} could be any of its fields {candidates}")
        return candidates[0] if candidates else None


def conform(
    array: pa.Array, wanted: pa.DataType, delta_type: Any = None, *, lossless: bool = True
) -> pa.Array:
    """Return `array` as the type `wanted`. A field that it lacks becomes null.

    For a Delta table, `delta_type` is the column's Spark type, whose metadata says how each field
    is named in the files. Without `lossless`, any cast that Arrow calls safe is allowed, such as
    one from float64 to float32.
    """
    # Under Delta's column mapping, structs of equal type may differ in which field is which.
    may_be_mapped = delta_type is not None and pa.types.is_nested(wanted)
    if array.type == wanted and not may_be_mapped:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), wanted)
    if isinstance(array, pa.DictionaryArray):
        return conform(array.dictionary_decode(), wanted, delta_type, lossless=lossless)
    if isinstance(wanted, pa.BaseExtensionType):
        raise SchemaMismatch(f"a column is {array.type}, expected {wanted}")
    if isinstance(array, pa.ExtensionArray):
        return conform(array.storage, wanted, delta_type, lossless=lossless)
    if pa.types.is_struct(array.type) and pa.types.is_struct(wanted):
        return _conform_struct(array, wanted, delta_type, lossless)
    if pa.types.is_map(array.type) and pa.types.is_map(wanted):
        return _conform_map(array, wanted, delta_type, lossless)
    if is_list(array.type) and is_list(wanted):
        return _conform_list(array, wanted, delta_type, lossless)
    if lossless and _is_lossy_cast(array.type, wanted):
        raise SchemaMismatch(f"a column is {array.type}, expected {wanted}")
    return array.cast(wanted)


def match_fields(wanted: Sequence[str], stored: Sequence[str]) -> list[str | None]:
    """Return the stored name of each wanted field of a struct, or None where it is missing."""
    names = list(wanted)
    stored_set = {name.lower() for name in stored}
    for ours, theirs in _EQUIVALENT_LAYOUTS:
        if set(wanted) == set(ours) and stored_set == set(theirs):
            names = [theirs[ours.index(name)] for name in wanted]
    lookup = FieldLookup(stored)
    return [lookup.find(name) for name in names]


def physical_name(field: T.StructField) -> str:
    """Return a field's name in a Delta table's files, which column mapping keeps on a rename."""
    return str((field.metadata or {}).get(PHYSICAL_NAME_KEY, field.name))


def field_id(field: T.StructField) -> int | None:
    """Return the number by which a Delta table in the mapping mode `id` finds a field."""
    return (field.metadata or {}).get(FIELD_ID_KEY)


def is_list(arrow_type: pa.DataType) -> bool:
    """Tell whether a type is any of Arrow's lists: plain, large, fixed-size or a view."""
    return hasattr(arrow_type, "value_field")


def null_mask(array: pa.Array) -> pa.Array | None:
    """Return the `mask` that gives a rebuilt array the nulls of this one."""
    return array.is_null() if array.null_count else None


def list_offsets(lists: pa.Array) -> np.ndarray:
    """Return the offsets of the lists within `lists.flatten()`, in which a null has no items."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def map_parts(maps: pa.Array) -> tuple[pa.Array, pa.Array, pa.Array]:
    """Return the offsets, the keys and the items from which an array of maps can be rebuilt."""
    entry = pa.struct([maps.type.key_field, maps.type.item_field])
    lists = maps.cast(pa.list_(entry))
    keys, items = lists.flatten().flatten()
    return pa.array(list_offsets(lists), pa.int32()), keys, items


def _conform_struct(
    array: pa.Array, wanted: pa.DataType, delta_type: Any, lossless: bool
) -> pa.Array:
    if variants.has_shredded_fields(array.type.names) and "typed_value" not in wanted.names:
        array = variants.unshred(array)
    child_types: list[Any]
    if isinstance(delta_type, T.StructType):
        lookup = FieldLookup(array.type.names, array.type)
        stored_names = [lookup.find(physical_name(field), field_id(field)) for field in delta_type]
        child_types = [field.dataType for field in delta_type]
    else:
        stored_names = match_fields(wanted.names, array.type.names)
        child_types = [None] * len(stored_names)
    children = []
    for field, stored_name, child_type in zip(wanted, stored_names, child_types, strict=True):
        child = pa.nulls(len(array)) if stored_name is None else array.field(stored_name)
        children.append(conform(child, field.type, child_type, lossless=lossless))
    return pa.StructArray.from_arrays(children, fields=list(wanted), mask=null_mask(array))


def _conform_map(array: pa.Array, wanted: pa.DataType, delta_type: Any, lossless: bool) -> pa.Array:
    offsets, keys, items = map_parts(array)
    key_type = getattr(delta_type, "keyType", None)
    item_type = getattr(delta_type, "valueType", None)
    keys = conform(keys, wanted.key_type, key_type, lossless=lossless)
    items = conform(items, wanted.item_type, item_type, lossless=lossless)
    return pa.MapArray.from_arrays(offsets, keys, items, wanted, mask=null_mask(array))


def _conform_list(
    array: pa.Array, wanted: pa.DataType, delta_type: Any, lossless: bool
) -> pa.Array:
    element_type = getattr(delta_type, "elementType", None)
    items = conform(array.flatten(), wanted.value_type, element_type, lossless=lossless)
    lists = pa.LargeListArray.from_arrays(
        list_offsets(array), items, pa.large_list(wanted.value_field), mask=null_mask(array)
    )
    return lists.cast(wanted)


def _family(arrow_type: pa.DataType) -> str:
    for family in _TYPE_FAMILIES:
        if getattr(pa.types, f"is_{family}")(arrow_type):
            return family
    return "bytes"


def _is_lossy_cast(source: pa.DataType, target: pa.DataType) -> bool:
    """Tell whether Arrow would allow a cast that rounds a value or changes what it means."""
    families = _family(source), _family(target)
    if families == ("floating", "floating"):
        return bool(source.bit_width > target.bit_width)
    if "nested" in families:
        return True
    return families[0] != families[1] and families not in _CASTS_THAT_ARROW_CHECKS
