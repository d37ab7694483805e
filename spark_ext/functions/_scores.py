"""Functions of a model's outputs: scores for classes, and embeddings."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import cells
from ndspark.spark_ext.arrays import NDArrayType
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._batch import list_array
from ndspark.spark_ext.functions._kernels import ColumnOrName
from ndspark.spark_ext.functions._numbers import numeric_kernel, require_rank
from ndspark.spark_ext.numeric import vectors as vector_math

Vector = ColumnOrName | Sequence[float] | np.ndarray
_TOP_K_TYPE = T.ArrayType(T.StructType().add("index", T.LongType()).add("score", T.DoubleType()))


def argmax(scores: ColumnOrName, axis: int | None = None) -> Column:
    """Return the index of a vector's largest score: the first of equals, or null if one is NaN.

    With `axis`, return an array of the indices along that axis, such as a class for each token.
    """
    return _argmax(scores) if axis is None else _argmax_along(scores, axis)


def top_k(scores: ColumnOrName, k: ColumnOrName | int) -> Column:
    """Return a vector's `k` largest scores, the largest first, as `array<struct<index, score>>`."""
    return _top_k(scores, k)


def softmax(array: ColumnOrName, axis: int = -1) -> Column:
    """Return an array of probabilities that sum to 1 along `axis`."""
    return _softmax(array, axis)


def sigmoid(array: ColumnOrName) -> Column:
    """Return an array of `1 / (1 + exp(-x))` for each number of an array."""
    return _sigmoid(array)


def l2_normalize(array: ColumnOrName, axis: int = -1) -> Column:
    """Return an array whose vectors along `axis` have length 1. A vector of zeros stays."""
    return _l2_normalize(array, axis)


def dot(first: Vector, second: Vector) -> Column:
    """Return the dot product of two vectors. Either may be a list or an ndarray, for all rows."""
    return _dot(_vector_column(first, "dot"), _vector_column(second, "dot"))


def cosine(first: Vector, second: Vector) -> Column:
    """Return the cosine similarity of two vectors, given as for `dot`. Zeros give 0."""
    return _cosine(_vector_column(first, "cosine"), _vector_column(second, "cosine"))


def _vector_column(vector: Vector, function_name: str) -> ColumnOrName:
    """Return a column as it is, and a list or an ndarray as a literal `array<double>`."""
    if isinstance(vector, Column | str):
        return vector
    one_row = np.asarray(vector, float)[None]
    numbers = require_rank(one_row, 1, function_name)[0].tolist()
    # As JSON, the vector takes one call to the JVM. `F.lit` of a list takes one for each number.
    return F.from_json(F.lit(json.dumps(numbers)), "array<double>")


def _stacked_axis(rows: np.ndarray, axis: int, name: str) -> int:
    """Turn an axis of one row's array into the same axis of the stacked rows."""
    rank = rows.ndim - 1
    if not -rank <= axis < rank:
        raise UserError(f"{name} got axis {axis} of an array of shape {rows.shape[1:]}.")
    return axis % rank + 1


def _float_cells(result: np.ndarray, rows: np.ndarray) -> pa.Array:
    """Return a result as cells of the input rows' dtype, or of float64 if that is no float."""
    return cells.from_numpy(result.astype(rows.dtype if rows.dtype.kind == "f" else float))


def _same_length_vectors(
    first: np.ndarray, second: np.ndarray, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return two arguments as (rows, length), or refuse them if their lengths differ."""
    advice = "Pool or reshape it."
    first = require_rank(first, 1, name, advice)
    second = require_rank(second, 1, name, advice)
    if first.shape != second.shape:
        raise UserError(
            f"{name} got vectors of {first.shape[1]} and {second.shape[1]} numbers, "
            "expected one length."
        )
    return first, second


@numeric_kernel("argmax", T.LongType())
def _argmax(scores: np.ndarray) -> pa.Array:
    rows = require_rank(
        scores, 1, "argmax", "Name an axis: argmax(x, -1), or in SQL argmax_along(x, -1)."
    )
    if not rows.shape[1]:
        return pa.nulls(len(rows), pa.int64())
    return pa.array(rows.argmax(1), mask=np.isnan(rows).any(1))


@numeric_kernel("argmax_along", NDArrayType(), axis=int)
def _argmax_along(scores: np.ndarray, axis: int) -> pa.Array:
    axis = _stacked_axis(scores, axis, "argmax")
    if not scores.shape[axis]:
        return pa.nulls(len(scores), cells.ARROW_TYPE)
    has_nan = np.isnan(scores).any(tuple(range(1, scores.ndim)))
    # Taking a null index gives a null row.
    return cells.from_numpy(scores.argmax(axis)).take(pa.array(range(len(scores)), mask=has_nan))


@numeric_kernel("top_k", _TOP_K_TYPE, k=int)
def _top_k(scores: np.ndarray, k: int) -> pa.Array:
    if k < 1:
        raise UserError(f"top_k's k is {k}, expected 1 or more.")
    rows = require_rank(scores, 1, "top_k").astype(float)  # (rows, classes)
    has_nan = np.isnan(rows).any(1)
    k = min(k, rows.shape[1])
    indices, values = _largest(rows[~has_nan], k)
    pairs = pa.StructArray.from_arrays([indices.ravel(), values.ravel()], ["index", "score"])
    return list_array(pairs, np.where(has_nan, 0, k), has_nan)


def _largest(rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the values of each row's `k` largest, the largest first.

    Of equal values, the earlier comes first. Only the chosen values are sorted, since a row may
    have a score for every word of a vocabulary.
    """
    if k == 0:
        return np.zeros((len(rows), 0), np.int64), rows
    kth_largest = np.partition(rows, -k, axis=1)[:, -k, None]
    is_above = rows > kth_largest
    is_tied = rows == kth_largest
    places_for_ties = k - is_above.sum(axis=1, keepdims=True)
    is_chosen = is_above | (is_tied & (is_tied.cumsum(axis=1) <= places_for_ties))
    indices = is_chosen.nonzero()[1].reshape(len(rows), k)
    values = rows[is_chosen].reshape(len(rows), k)
    order = np.argsort(-values, axis=1, kind="stable")
    return np.take_along_axis(indices, order, axis=1), np.take_along_axis(values, order, axis=1)


@numeric_kernel("softmax", NDArrayType(), axis=int)
def _softmax(array: np.ndarray, axis: int = -1) -> pa.Array:
    axis = _stacked_axis(array, axis, "softmax")
    rows = array.astype(float)
    powers = np.exp(rows - rows.max(axis, keepdims=True, initial=-np.inf))
    return _float_cells(powers / powers.sum(axis, keepdims=True), array)


@numeric_kernel("sigmoid", NDArrayType())
def _sigmoid(array: np.ndarray) -> pa.Array:
    if array.ndim == 1:
        raise UserError(
            "sigmoid got one number for each row, but gives an array, which would not sort as a "
            "number does. Write 1 / (1 + exp(-x)) with Spark's own exp."
        )
    return _float_cells(1 / (1 + np.exp(-array.astype(float))), array)


@numeric_kernel("l2_normalize", NDArrayType(), axis=int)
def _l2_normalize(array: np.ndarray, axis: int = -1) -> pa.Array:
    return _float_cells(
        vector_math.l2_normalize(array, _stacked_axis(array, axis, "l2_normalize")), array
    )


@numeric_kernel("dot", T.DoubleType())
def _dot(first: np.ndarray, second: np.ndarray) -> pa.Array:
    first, second = _same_length_vectors(first, second, "dot")
    return pa.array(np.einsum("ij,ij->i", first, second, dtype=float))


@numeric_kernel("cosine", T.DoubleType())
def _cosine(first: np.ndarray, second: np.ndarray) -> pa.Array:
    return pa.array(vector_math.cosine(*_same_length_vectors(first, second, "cosine")))
