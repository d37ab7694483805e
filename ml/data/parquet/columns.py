"""A table's column as a loader sees it: its names, and the Arrow type that it has in memory."""

from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.spark_ext import columns, kinds, variants, versions
from ndspark.spark_ext.conform import is_list
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.versions import to_arrow_type

_TYPE_FOR_VIEW = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


@dataclass(frozen=True)
class LoaderColumn:
    """One top-level column of a table."""

    name: str
    stored_name: str  # in the files; differs from `name` under Delta's column mapping
    data_type: T.DataType  # as the table stores it
    arrow_type: pa.DataType  # from `in_memory_type`; every file's column is converted to it
    kind: str | None  # such as "image", if it is a UDT
    is_delta: bool
    field_id: int | None = None  # under Delta's mapping mode `id`
    decode_as: T.DataType | None = None  # `data_type` with an `ImageDecoder` for each image

    @property
    def has_array_cells(self) -> bool:
        """Whether it holds our array cells, and not Arrow's tensors, which have the same kind."""
        return self.kind == "ndarray" and pa.types.is_struct(self.arrow_type)

    def to_numpy(self, array: pa.Array) -> columns.Values:
        """Convert some of its rows, and name the column in any error."""
        try:
            return columns.to_numpy(array, self.decode_as or self.data_type)
        except UserError as error:
            raise UserError(f"column {self.name!r}: {error}") from None
        except (MemoryError, pa.ArrowException) as error:
            raise UserError(
                f"column {self.name!r} has a value that cannot be loaded: {error}"
            ) from None


def with_variant_types(data_type: T.DataType) -> T.DataType:
    """Find the shredded variants of a file that lacks Spark's record of its types."""
    if isinstance(data_type, T.StructType) and variants.has_shredded_fields(data_type.names):
        if data_type["metadata"].dataType != T.BinaryType():
            return data_type
        versions.check_spark()  # The loaders otherwise work beside Spark 3.5, which lacks the type.
        return T.VariantType()
    return kinds.map_children(data_type, with_variant_types)


def in_memory_type(stored: pa.DataType, data_type: T.DataType) -> pa.DataType:
    """Return the type to hold a column in, given its Arrow type in a file and its Spark type.

    That is the file's own type as far as possible. But Arrow must be able to take and concatenate
    its rows, so dictionaries, views and most extension types become plain ones.
    """
    if data_type.typeName() == "variant":  # Spark 3.5 has no class for it.
        return variants.WHOLE_TYPE
    if isinstance(stored, pa.FixedShapeTensorType):
        return stored
    if isinstance(stored, pa.BaseExtensionType):
        return in_memory_type(stored.storage_type, data_type)
    if pa.types.is_dictionary(stored):
        return in_memory_type(stored.value_type, data_type)
    if pa.types.is_null(stored):
        return to_arrow_type(data_type)
    if pa.types.is_struct(stored) and isinstance(data_type, T.StructType):
        return _in_memory_struct(stored, data_type)
    if pa.types.is_map(stored) and isinstance(data_type, T.MapType):
        key = _in_memory_field(stored.key_field, data_type.keyType)
        return pa.map_(key, _in_memory_field(stored.item_field, data_type.valueType))
    if is_list(stored) and isinstance(data_type, T.ArrayType):
        item = _in_memory_field(stored.value_field, data_type.elementType)
        if pa.types.is_large_list(stored) or pa.types.is_large_list_view(stored):
            return pa.large_list(item)
        if pa.types.is_fixed_size_list(stored):
            return pa.list_(item, stored.list_size)
        return pa.list_(item)
    return _TYPE_FOR_VIEW.get(stored, stored)


def _in_memory_struct(stored: pa.StructType, data_type: T.StructType) -> pa.DataType:
    kind = kinds.kind_of(data_type)
    is_hugging_face_image = kind == "image" and stored.names == ["bytes", "path"]
    # A UDT's struct may keep Rikai's layout, since the UDT reads that too.
    if is_hugging_face_image or (not kind and stored.names != data_type.names):
        return to_arrow_type(data_type)
    field_types = {field.name: field.dataType for field in data_type}
    return pa.struct(_in_memory_field(field, field_types.get(field.name)) for field in stored)


def _in_memory_field(field: pa.Field, data_type: T.DataType | None) -> pa.Field:
    return field if data_type is None else field.with_type(in_memory_type(field.type, data_type))
