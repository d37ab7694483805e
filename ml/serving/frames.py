"""Turn the Arrow arrays of new columns into a pandas DataFrame of plain Python and NumPy values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.spark_ext import NDArrayType, cells
from ndspark.spark_ext.kinds import BuiltinType
from ndspark.spark_ext.versions import to_arrow_type


def to_frame(
    chunks: Sequence[Sequence[pa.Array]],
    schema: T.StructType,
    rows: np.ndarray | None,
    index: pd.Index,
) -> pd.DataFrame:
    """Join the chunks. `rows` says which row each value is for, unless they are in order."""
    places = slice(None) if rows is None else np.argsort(rows)
    columns = {}
    for number, field in enumerate(schema.fields):
        arrays = [chunk[number] for chunk in chunks]
        if not arrays:
            arrays = [pa.nulls(0, to_arrow_type(field.dataType))]
        columns[field.name] = _to_numpy(arrays, field.dataType)[places]
    return pd.DataFrame(columns, index, copy=False)


def _to_numpy(arrays: Sequence[pa.Array], data_type: T.DataType) -> np.ndarray:
    """Return one column. A null is NaN among floats, and None among any other values."""
    has_nulls = any(array.null_count for array in arrays)
    is_number = isinstance(data_type, T.NumericType | T.BooleanType)
    if isinstance(data_type, T.FractionalType) or (is_number and not has_nulls):
        return np.concatenate([array.to_numpy(zero_copy_only=False) for array in arrays])
    values = (value for array in arrays for value in _to_list(array, data_type))
    return np.fromiter(values, object)


def _to_list(array: pa.Array, data_type: T.DataType) -> list[Any]:
    """Return each value: a tensor as NumPy's, a struct or a map as a dict, and a box as `Box2d`."""
    if not len(array):
        return []
    if array.null_count:
        present = iter(_to_list(array.drop_null(), data_type))
        return [next(present) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    if isinstance(data_type, NDArrayType):
        return list(cells.to_numpy(array))
    if isinstance(data_type, BuiltinType):
        return data_type.objects(array)
    if isinstance(data_type, T.MapType):
        return [dict(pairs) for pairs in array.to_pylist()]
    if isinstance(data_type, T.StructType):
        children = map(_to_list, array.flatten(), (field.dataType for field in data_type.fields))
        return [dict(zip(data_type.names, row, strict=True)) for row in zip(*children, strict=True)]
    if isinstance(data_type, T.ArrayType):
        items = _to_list(array.flatten(), data_type.elementType)
        ends = np.cumsum(array.value_lengths()).tolist()
        return [items[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return list(array.to_pylist())
