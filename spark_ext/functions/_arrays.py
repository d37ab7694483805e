"""Functions of array columns, and their conversion to and from Spark's arrays and vectors."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import cells
from ndspark.spark_ext.arrays import NDArrayType
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.functions._batch import apply_stacked
from ndspark.spark_ext.functions._kernels import ColumnOrName, argument_structs, batch_kernel
from ndspark.spark_ext.functions._udt_inference import VectorUDT
from ndspark.spark_ext.versions import from_arrow_type, to_arrow_type

_SPARK_DTYPES = ("bool", "int8", "int16", "int32", "int64", "float32", "float64")
_NDARRAY = NDArrayType()
_FIELDS = _NDARRAY.sqlType().names


def shape(array: ColumnOrName) -> Column:
    """Return an array's shape, as `array<int>`."""
    return F.unwrap_udt(array)["shape"].alias("shape")


def dtype(array: ColumnOrName) -> Column:
    """Return the name of an array's dtype."""
    return F.unwrap_udt(array)["dtype"].alias("dtype")


def reshape(array: ColumnOrName, shape: ColumnOrName | int | Sequence[int]) -> Column:
    """Give each array another shape, in which one size may be -1."""
    if isinstance(shape, Sequence) and not isinstance(shape, str):
        shape = F.array(*map(F.lit, shape)).cast("array<int>")
    return _reshape(array, shape)


def astype(array: ColumnOrName, dtype: DTypeLike | Column) -> Column:
    """Cast each array as NumPy does."""
    return _astype(array, _dtype_column(dtype))


def from_spark_array(values: ColumnOrName, dtype: DTypeLike | Column | None = None) -> Column:
    """Make an array from a Spark array of numbers, nested to any depth, keeping their type."""
    if dtype is None:
        return _from_spark_array(values)
    return _from_spark_array(values, _dtype_column(dtype))


def to_spark_array(array: ColumnOrName, dtype: DTypeLike = "float64", ndim: int = 1) -> Column:
    """Return a Spark array nested `ndim` deep. The axes from the `ndim`-th on are flattened."""
    name = np.dtype(dtype).name
    if name not in _SPARK_DTYPES:
        raise unknown("Spark array dtype", name, _SPARK_DTYPES)
    if ndim < 1:
        raise UserError(f"ndim is {ndim}, expected 1 or more.")
    returns = from_arrow_type(pa.from_numpy_dtype(np.dtype(name)))
    for _ in range(ndim):
        returns = T.ArrayType(returns)
    # The registered kernel gives array<double>. This is a copy of it with another return type.
    function = functools.partial(_to_spark_array.function, dtype=name, ndim=ndim)
    return dataclasses.replace(_to_spark_array, function=function, returns=returns)(array)


def to_vector(array: ColumnOrName) -> Column:
    """Flatten each array into a dense MLlib vector."""
    return _to_vector(array)


def from_vector(vector: ColumnOrName) -> Column:
    """Make a float64 array from an MLlib vector, dense or sparse."""
    return _from_vector(vector)


def _dtype_column(dtype: DTypeLike | Column) -> Column:
    return dtype if isinstance(dtype, Column) else F.lit(_dtype_name(dtype))


def _dtype_name(dtype: Any) -> str:
    """Return a dtype's standard name, or refuse one that a table cannot store."""
    try:
        return cells.stored_dtype(np.dtype(dtype).name).name
    except TypeError:
        raise unknown("dtype", str(dtype), cells.DTYPES) from None


def _apply_with_option(
    function: Callable[[np.ndarray, Any], np.ndarray], arrays: pa.Array, options: pa.Array
) -> pa.Array:
    """Apply `function(stacked rows, option)` to arrays, given a column with each row's option.

    The option is usually a literal, and then one call serves all rows of a shape.
    """

    def run(rows: np.ndarray, row_options: Any) -> Any:
        if (np.asarray(row_options) == row_options[0]).all():
            return function(rows, row_options[0])
        pairs = zip(rows, row_options, strict=True)
        return [function(row[None], option)[0] for row, option in pairs]

    arguments = [argument_structs(arrays, _NDARRAY), options]
    return apply_stacked(run, arguments, [_NDARRAY, from_arrow_type(options.type)], _NDARRAY)


def _flatten_to_depth(rows: np.ndarray, dtype: str, ndim: int) -> np.ndarray:
    """Cast stacked rows to `dtype`, and merge each row's last axes so that it has `ndim`."""
    if rows.dtype.kind == "c":
        raise UserError(f"an array is {rows.dtype}, but Spark has no complex numbers.")
    if ndim > max(rows.ndim - 1, 1):
        raise UserError(f"an array of shape {rows.shape[1:]} cannot be nested {ndim} deep.")
    sizes = (*rows.shape[:ndim], int(np.prod(rows.shape[ndim:])))
    return rows.astype(dtype, copy=False).reshape(sizes)


# SQL text cannot unwrap a UDT, so there `shape` and `dtype` need kernels.
@batch_kernel("shape", T.ArrayType(T.IntegerType()))
def _sql_shape(arrays: pa.Array) -> pa.Array:
    return argument_structs(arrays, _NDARRAY).flatten()[_FIELDS.index("shape")]


@batch_kernel("dtype", T.StringType())
def _sql_dtype(arrays: pa.Array) -> pa.Array:
    return argument_structs(arrays, _NDARRAY).flatten()[_FIELDS.index("dtype")]


@batch_kernel("reshape", _NDARRAY)
def _reshape(arrays: pa.Array, shapes: pa.Array) -> pa.Array:
    def reshape_rows(rows: np.ndarray, sizes: Any) -> np.ndarray:
        try:
            return rows.reshape(len(rows), *rows[0].reshape(sizes).shape)
        except (ValueError, TypeError):
            wanted = tuple(np.ravel(sizes).tolist())
            raise UserError(f"cannot reshape an array of {rows.shape[1:]} to {wanted}.") from None

    return _apply_with_option(reshape_rows, arrays, shapes)


@batch_kernel("astype", _NDARRAY)
def _astype(arrays: pa.Array, dtypes: pa.Array) -> pa.Array:
    return _apply_with_option(lambda rows, name: rows.astype(_dtype_name(name)), arrays, dtypes)


@batch_kernel("from_spark_array", _NDARRAY)
def _from_spark_array(values: pa.Array, dtypes: pa.Array | None = None) -> pa.Array:
    def as_numbers(rows: Any) -> np.ndarray:
        if not isinstance(rows, np.ndarray):
            raise UserError("a Spark array is ragged or holds a null, so it is no NumPy array.")
        # Decimals, such as SQL's literal 1.5, arrive as objects.
        return rows.astype(float) if rows.dtype == object else rows

    element_type = values.type
    while pa.types.is_list(element_type):
        element_type = element_type.value_type
    if not isinstance(from_arrow_type(element_type), T.NumericType | T.BooleanType | T.NullType):
        raise UserError(f"an argument is of type {values.type}, expected an array of numbers.")
    arrays = apply_stacked(as_numbers, [values], [from_arrow_type(values.type)], _NDARRAY)
    return arrays if dtypes is None else _astype.function(arrays, dtypes)


@batch_kernel("to_spark_array", T.ArrayType(T.DoubleType()))
def _to_spark_array(arrays: pa.Array, *, dtype: str = "float64", ndim: int = 1) -> pa.Array:
    flatten = functools.partial(_flatten_to_depth, dtype=dtype, ndim=ndim)
    return apply_stacked(flatten, [argument_structs(arrays, _NDARRAY)], [_NDARRAY], returns="array")


@batch_kernel("to_vector", VectorUDT())
def _to_vector(arrays: pa.Array) -> pa.Array:
    """Return MLlib's structs for dense vectors, which have type 1 and no size or indices."""
    struct = to_arrow_type(VectorUDT())
    children = [
        pa.array(np.ones(len(arrays), np.int8)),
        pa.nulls(len(arrays), struct.field("size").type),
        pa.nulls(len(arrays), struct.field("indices").type),
        _to_spark_array.function(arrays).cast(struct.field("values").type),
    ]
    return pa.StructArray.from_arrays(children, fields=list(struct), mask=arrays.is_null())


@batch_kernel("from_vector", _NDARRAY)
def _from_vector(vectors: pa.Array) -> pa.Array:
    """Store each vector as an array. Converting the argument to NumPy has made it dense."""
    udt = VectorUDT()
    return apply_stacked(lambda rows: rows, [argument_structs(vectors, udt)], [udt], _NDARRAY)
