"""Run a NumPy function on whole batches of rows, stacked along the first axis."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from ndspark.spark_ext import cells, columns, kinds
from ndspark.spark_ext.arrays import NDArrayType
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._kernels import Kernel
from ndspark.spark_ext.functions._udt_inference import with_inferred_udts
from ndspark.spark_ext.types.geometry import Box2d, Point
from ndspark.spark_ext.types.image import Image
from ndspark.spark_ext.types.mask import Mask
from ndspark.spark_ext.versions import from_arrow_type, to_arrow_type

# An image or a mask can decode to thousands of times its stored size, so few are decoded at once.
_MAX_DECODED_ROWS = 32
# For each kind of UDT, this builds a value from one row of a batch function's result.
_FROM_TENSOR: dict[str | None, Callable[[np.ndarray], Any]] = {
    "box2d": lambda corners: Box2d(*corners),
    "point": lambda coordinates: Point(*coordinates),
    "image": Image.from_array,
    "mask": Mask,
}


def batch_udf(function: Any = None, returns: T.DataType | str | None = None) -> Any:
    """Turn a function of NumPy arrays, with the rows along the first axis, into a UDF.

    `@batch_udf` makes a column of arrays, and `@batch_udf("double")` or `@batch_udf(Box2dType())`
    one of that type. Rows of different shapes or dtypes come in separate calls. A row with a null
    argument is left out, and gives null.
    """
    if not callable(function):  # It was called with only a return type, so return the decorator.
        return functools.partial(batch_udf, returns=function or returns)
    returns = returns or NDArrayType()
    name = getattr(function, "__name__", "batch_udf")

    def run(*arrays: pa.Array) -> Iterator[pa.Array]:
        types = argument_types(arrays)
        row_count = len(arrays[0])
        step = _MAX_DECODED_ROWS if any(map(_holds_pixels, types)) else max(row_count, 1)
        for start in range(0, row_count, step):
            pieces = [array.slice(start, step) for array in arrays]
            yield apply_stacked(function, pieces, types, returns)

    return Kernel(run, returns, name, streams=True).udf()


def argument_types(arrays: tuple[pa.Array, ...]) -> list[T.DataType]:
    """Return the Spark type of each of a kernel's arguments, with its UDTs recognised."""
    return [with_inferred_udts(from_arrow_type(array.type)) for array in arrays]


def apply_stacked(
    function: Callable[..., Any],
    arrays: list[pa.Array],
    types: list[T.DataType],
    returns: T.DataType | str,
) -> pa.Array:
    """Call `function` on stacked NumPy rows, and return its results in the order of the rows.

    It is called once for each group of rows that agree in shapes and dtypes. A row with a null in
    any of `arrays` is in no group, and gives null.
    """
    row_count = len(arrays[0])
    is_valid = functools.reduce(pc.and_, (array.is_valid() for array in arrays))
    valid_rows = np.flatnonzero(is_valid.to_numpy(zero_copy_only=False))
    if not len(valid_rows):
        arrow_type = pa.null() if isinstance(returns, str) else to_arrow_type(returns)
        return pa.nulls(row_count, arrow_type)
    if len(valid_rows) < row_count:
        arrays = [array.filter(is_valid) for array in arrays]
    arguments = [
        columns.to_numpy(array, data_type) for array, data_type in zip(arrays, types, strict=True)
    ]

    groups = _stackable_groups(arguments, len(valid_rows))
    results = []
    for rows in groups:
        stacked = arguments if len(groups) == 1 else [_take(values, rows) for values in arguments]
        results.append(_to_arrow(function(*stacked), returns, len(rows)))
    if len(groups) == 1 and len(valid_rows) == row_count:
        return results[0]
    return _scatter(results, valid_rows[np.concatenate(groups)], row_count)


def _holds_pixels(data_type: T.DataType) -> bool:
    # The description names nested types too, as in "array<image>".
    description = kinds.describe(data_type)
    return "image" in description or "mask" in description


def _stackable_groups(arguments: list[columns.Values], row_count: int) -> list[np.ndarray]:
    """Return the indices of each group of rows that agree in every shape and dtype."""
    unstacked = [column for values in arguments for column in _unstacked_columns(values)]
    if not unstacked:
        return [np.arange(row_count)]
    groups = defaultdict(list)
    for row, items in enumerate(zip(*unstacked, strict=True)):
        layouts = tuple(
            (item.shape, item.dtype) if isinstance(item, np.ndarray) else None for item in items
        )
        groups[layouts].append(row)
    return [np.array(rows) for rows in groups.values()]


def _unstacked_columns(values: columns.Values) -> list[list[Any]]:
    """Return a column, or those fields of a struct, whose rows came as a list and not an array."""
    if isinstance(values, dict):
        return [column for child in values.values() for column in _unstacked_columns(child)]
    return [values] if isinstance(values, list) else []


def _take(values: columns.Values, rows: np.ndarray) -> Any:
    """Return some rows of a column, stacked if they can be."""
    if isinstance(values, dict):
        return {name: _take(child, rows) for name, child in values.items()}
    if isinstance(values, list):
        return columns.stack([values[row] for row in rows])
    return values[rows]


def _scatter(results: list[pa.Array], rows: np.ndarray, row_count: int) -> pa.Array:
    """Join the results, and put the i-th value at `rows[i]`. All other rows are null."""
    sources = np.full(row_count, -1)
    sources[rows] = np.arange(len(rows))
    # Groups may give different types, such as int and double. Only tables can promote those.
    tables = [pa.table({"result": result}) for result in results]
    joined = pa.concat_tables(tables, promote_options="permissive")["result"].combine_chunks()
    return joined.take(pa.array(sources, mask=sources < 0))


def _to_arrow(result: Any, returns: T.DataType | str | None, row_count: int) -> pa.Array:
    """Convert a function's result for `row_count` rows to Arrow.

    If `returns` is a string or None, Arrow infers the type, and Spark casts it afterwards.
    """
    if isinstance(result, pa.Array) and len(result) == row_count:
        return result
    if isinstance(result, dict):
        return _to_structs(result, returns, row_count)
    if not isinstance(result, list) and np.ndim(result) == 0:
        raise UserError(
            f"a batch function returned {result!r:.40} for {row_count} rows, "
            "expected a value for each. Give reductions an axis."
        )
    if len(result) != row_count:
        raise UserError(f"a batch function returned {len(result)} values for {row_count} rows.")
    if isinstance(returns, NDArrayType):
        return cells.from_numpy(result)
    if isinstance(returns, T.UserDefinedType):
        from_tensor = _FROM_TENSOR.get(kinds.kind_of(returns), lambda row: row)
        objects = [from_tensor(row) if isinstance(row, np.ndarray) else row for row in result]
        return pa.array([returns.toInternal(item) for item in objects], to_arrow_type(returns))
    if isinstance(returns, T.ArrayType):
        return _to_lists(result, returns.elementType)
    if isinstance(result, np.ndarray) and result.ndim > 1:
        return _to_lists(result, None)
    return pa.array(result)


def _to_structs(
    result: dict[str, Any], returns: T.DataType | str | None, row_count: int
) -> pa.StructArray:
    field_types = {}
    if isinstance(returns, T.StructType):
        field_types = {field.name: field.dataType for field in returns}
    children = [
        _to_arrow(child, field_types.get(name), row_count) for name, child in result.items()
    ]
    return pa.StructArray.from_arrays(children, list(result))


def _to_lists(rows: Any, element_type: T.DataType | None) -> pa.Array:
    """Convert rows that are each a sequence or None, by converting all their items at once."""
    if isinstance(rows, np.ndarray) and rows.ndim > 1:
        is_null = None
        lengths = np.full(len(rows), rows.shape[1])
        items: Any = rows.reshape(lengths.sum(), *rows.shape[2:])
    else:
        is_null = np.array([row is None for row in rows], bool)
        lengths = np.array([0 if row is None else len(row) for row in rows], int)
        items = [item for row in rows if row is not None for item in row]
    return list_array(_to_arrow(items, element_type, len(items)), lengths, is_null)


def list_array(items: pa.Array, lengths: np.ndarray, is_null: np.ndarray | None) -> pa.Array:
    """Split the items of all rows into a column of lists with these lengths."""
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    mask = None if is_null is None else pa.array(is_null)
    return pa.ListArray.from_arrays(offsets, items, mask=mask)
