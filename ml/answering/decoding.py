"""Decode Arrow arrays into the cells that a model is fed."""

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext import ImageType, columns, kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.versions import to_arrow_type

Types = Mapping[str, T.DataType]
"""The type to decode each column as, in the order in which the columns arrive."""

_SCALAR_TYPES = (T.NumericType, T.BooleanType, T.StringType, T.BinaryType)


def decoding_type(name: str, data_type: T.DataType) -> T.DataType:
    """Return the type to decode a column as, or refuse a column that no model can take."""
    if not _can_become_tensor(data_type):
        raise UserError(
            f"column {name!r} is {kinds.describe(data_type)}, which a model cannot take. "
            "Expected arrays, images, numbers, text, or lists of them."
        )
    return kinds.restored(decimals_as_doubles(data_type))


def decode(
    arrays: Sequence[pa.Array], types: Types, pictures: Collection[str] = ()
) -> tuple[dict[str, Rows], np.ndarray | None]:
    """Decode one Arrow array for each column, leaving out every row that has a null.

    Return the cells of each column, and a flag for each row that says whether it was kept. The
    flags are None if all were. Images in the columns `pictures` stay encoded, so that only one at a
    time need be in memory at its full size.
    """
    valid = None
    if any(array.null_count for array in arrays):
        has_no_null = functools.reduce(pc.and_, (array.is_valid() for array in arrays))
        arrays = [array.filter(has_no_null) for array in arrays]
        valid = np.asarray(has_no_null)
    cells: dict[str, Rows] = {}
    for (name, data_type), array in zip(types.items(), arrays, strict=True):
        if name in pictures and isinstance(data_type, ImageType):
            cells[name] = data_type.objects(array)
        else:
            cells[name] = _decode_column(array, data_type, name)
    return cells, valid


def _decode_column(array: pa.Array, data_type: T.DataType, name: str) -> Rows:
    if not kinds.udt_of(data_type) and "decimal" in str(array.type):
        # The arguments of a SQL function arrive with no cast, and in SQL 1.5 is a decimal.
        array = array.cast(to_arrow_type(data_type))
    _check_utf8(array, name)
    if not len(array):
        return []
    values = columns.to_numpy(array, data_type)
    return list(columns.rows(values)) if isinstance(values, dict) else values


def _check_utf8(array: pa.Array, column: str) -> None:
    """Refuse a string that is not UTF-8. Spark lets a string hold any bytes."""
    if pa.types.is_list(array.type):
        # Validating a slice of lists as it is would also check the items of the rows around it.
        _check_utf8(array.flatten(), column)
    elif pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            raise UserError(
                f"column {column!r} holds a text that is not UTF-8. Read its file in the right "
                "encoding, or mend it with Spark's make_valid_utf8."
            ) from None


def _can_become_tensor(data_type: T.DataType) -> bool:
    if isinstance(data_type, T.ArrayType):
        return _can_become_tensor(data_type.elementType)
    return isinstance(data_type, _SCALAR_TYPES) or kinds.udt_of(data_type) is not None


def decimals_as_doubles(data_type: T.DataType) -> T.DataType:
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(decimals_as_doubles(data_type.elementType), data_type.containsNull)
    return T.DoubleType() if isinstance(data_type, T.DecimalType) else data_type
