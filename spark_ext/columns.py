"""Convert any Arrow column to NumPy, as loaders, models and batch functions receive it.

Rows of one shape and dtype, none of them null, are stacked in an ndarray. Otherwise they come as
a list, with None for a null. A plain struct comes as a dict with one such column for each field.

A UDT may define `batch_to_numpy(structs: pyarrow.StructArray)` to convert a whole batch at once.
That method never gets nulls. It may get no rows, and can then give an empty array the right shape.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from ndspark.spark_ext import cells, kinds, versions
from ndspark.spark_ext.errors import UserError

Values = np.ndarray | list[Any] | dict[str, Any]

_DENSE = 1  # The field `type` of an MLlib vector is 1 if it is dense, and 0 if it is sparse.


def to_numpy(column: pa.Array | pa.ChunkedArray, data_type: T.DataType) -> Values:
    """Convert a column of `data_type`. Every array in the result is writable.

    The type may hold UDTs, or the marked structs that a table stores in their place.
    """
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if column.null_count:
        return _rows_with_nulls(column, data_type)
    if isinstance(column, pa.FixedShapeTensorArray):
        numbers = column.storage.flatten()
        return np.array(cells.from_tensors(numbers, len(column), column.type), order="C")
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if kinds.kind_of(data_type) == "ndarray":
        return cells.to_numpy(column)
    if kinds.kind_of(data_type) == kinds.VECTOR:
        return _dense_vectors(column)
    if udt := kinds.udt_of(data_type):
        return _udt_values(column, udt)
    if isinstance(data_type, T.StructType):
        return {
            field.name: to_numpy(column.field(field.name), field.dataType) for field in data_type
        }
    if isinstance(data_type, T.ArrayType):
        return _list_values(column, data_type.elementType)
    if isinstance(data_type, T.MapType):
        if pa.types.is_nested(column.type.key_type):
            raise UserError(f"a map's keys are {column.type.key_type}, which no dict can have.")
        return [dict(pairs) for pairs in column.to_pylist()]
    return np.require(column.to_numpy(zero_copy_only=False), requirements="W")


def rows(values: Values) -> Sequence[Any]:
    """Return the rows of a converted column. A struct's rows are dicts."""
    if isinstance(values, dict):
        children = zip(*map(rows, values.values()), strict=True)
        return [dict(zip(values, row, strict=True)) for row in children]
    return list(values)


def stack(values: list[Any]) -> np.ndarray | list[Any]:
    """Stack arrays that are all of one shape and dtype. Return any other list as it is."""
    if not values or not all(isinstance(value, np.ndarray | np.generic) for value in values):
        return values
    return np.stack(values) if len({(v.shape, v.dtype) for v in values}) == 1 else values


def _rows_with_nulls(column: pa.Array, data_type: T.DataType) -> list[Any]:
    """Convert the rows that are not null, and put None in the places of the others."""
    present = column.drop_null()
    if not len(present):
        return [None] * len(column)
    values = iter(rows(to_numpy(present, data_type)))
    return [next(values) if valid else None for valid in column.is_valid().to_pylist()]


def _udt_values(column: pa.Array, udt: T.UserDefinedType) -> Values:
    """Return a UDT's values as arrays if they implement `ToNumpy`, or else as objects."""
    if hasattr(udt, "batch_to_numpy"):
        return udt.batch_to_numpy(column)
    values = [
        np.array(value.to_numpy()) if isinstance(value, kinds.ToNumpy) else value
        for value in versions.to_objects(column, udt)
    ]
    return stack(values)


def _dense_vectors(column: pa.StructArray) -> Values:
    """Return MLlib vectors, dense or sparse, as dense float64 arrays."""
    values = _list_values(column.field("values"), T.DoubleType())
    if pc.all(pc.equal(column.field("type"), _DENSE), min_count=0).as_py():
        return values
    sizes = column.field("size").to_pylist()
    all_indices = column.field("indices").to_pylist()
    vectors = []
    for size, indices, stored_values in zip(sizes, all_indices, values, strict=True):
        if size is None:  # Only a sparse vector stores its size.
            vectors.append(stored_values)
            continue
        _check_sparse(size, indices or [], len(stored_values), len(column))
        dense = np.zeros(size)
        dense[indices] = stored_values
        vectors.append(dense)
    return stack(vectors)


def _check_sparse(size: int, indices: list[int | None], value_count: int, row_count: int) -> None:
    """Refuse a sparse vector that is damaged, or whose batch would be too large when dense."""
    in_range = all(index is not None and 0 <= index < size for index in indices)
    if len(indices) != value_count or size < 0 or not in_range:
        raise UserError(f"a damaged sparse vector: its indices do not fit its size, {size:,}.")
    if row_count * size * np.dtype(np.float64).itemsize > cells.MAX_BYTES:
        raise UserError(
            f"{row_count:,} sparse vectors of size {size:,} take more than the limit of 2 GiB when "
            "made dense. Use a smaller batch, or fewer features."
        )


def _list_values(column: pa.Array, element_type: T.DataType) -> Values:
    """Convert a column of lists: the items of all rows at once, and then split them by row."""
    lengths = pc.list_value_length(column).to_numpy()
    return _split_by_row(to_numpy(column.flatten(), element_type), lengths)


def _split_by_row(items: Values, lengths: np.ndarray) -> Values:
    """Cut the items of all rows into one piece for each row, stacked if the lengths are equal."""
    if isinstance(items, dict):
        return {name: _split_by_row(child, lengths) for name, child in items.items()}
    if isinstance(items, np.ndarray) and len(lengths) and (lengths == lengths[0]).all():
        return items.reshape(len(lengths), lengths[0], *items.shape[1:])
    ends = np.cumsum(lengths)
    pieces = [items[end - length : end] for length, end in zip(lengths, ends, strict=True)]
    return [stack(piece) if isinstance(piece, list) else piece for piece in pieces]
