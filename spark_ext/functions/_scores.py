"""Functions of what a model gives: scores for classes, and embeddings."""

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
from ndspark.spark_ext.functions._kernels import ColumnOrName, Kernel
from ndspark.spark_ext.functions._numbers import lists, of_rank, on_numbers
from ndspark.spark_ext.numeric import vectors as vector_math

Vector = ColumnOrName | Sequence[float] | np.ndarray
_RANKED = T.ArrayType(T.StructType().add("index", T.LongType()).add("score", T.DoubleType()))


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
    """Return an array of `1 / (1 + exp(-x))` for each number."""
    return _sigmoid(array)


def l2_normalize(array: ColumnOrName, axis: int = -1) -> Column:
    """Return an array whose vectors along `axis` have length 1. A vector of zeros stays."""
    return _l2_normalize(array, axis)


def dot(first: Vector, second: Vector) -> Column:
    """Return the dot product of two vectors. Either may be a list or an ndarray, for all rows."""
    return _of_pair(_dot, first, second)


def cosine(first: Vector, second: Vector) -> Column:
    """Return the cosine similarity of two vectors, given as for `dot`. Zeros give 0."""
    return _of_pair(_cosine, first, second)


def _of_pair(kernel: Kernel, *vectors: Vector) -> Column:
    def column(vector: Vector) -> ColumnOrName:
        if isinstance(vector, Column | str):
            return vector
        numbers = of_rank(np.asarray(vector, float)[None], 1, kernel.name)[0].tolist()
        return F.from_json(F.lit(json.dumps(numbers)), "array<double>")  # one call to the JVM

    return kernel(*map(column, vectors))


def _axis(rows: np.ndarray, axis: int, name: str) -> int:
    """Return a cell's axis as one of the stacked rows."""
    rank = rows.ndim - 1
    if not -rank <= axis < rank:
        raise UserError(f"{name} got axis {axis} of an array of shape {rows.shape[1:]}.")
    return axis % rank + 1


def _like(result: np.ndarray, rows: np.ndarray) -> pa.Array:
    """Return cells in the rows' own precision, or in float64 if they were no floats."""
    return cells.from_numpy(result.astype(rows.dtype if rows.dtype.kind == "f" else float))


def _paired(first: np.ndarray, second: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    first, second = (of_rank(rows, 1, name, "Pool or reshape it.") for rows in (first, second))
    if first.shape != second.shape:
        raise UserError(
            f"{name} got vectors of {first.shape[1]} and {second.shape[1]} numbers, "
            "expected one length."
        )
    return first, second


@on_numbers("argmax", T.LongType())
def _argmax(scores: np.ndarray) -> pa.Array:
    rows = of_rank(
        scores, 1, "argmax", "Name an axis: argmax(x, -1), or in SQL argmax_along(x, -1)."
    )
    if not rows.shape[1]:
        return pa.nulls(len(rows), pa.int64())
    return pa.array(rows.argmax(1), mask=np.isnan(rows).any(1))


@on_numbers("argmax_along", NDArrayType(), axis=int)
def _argmax_along(scores: np.ndarray, axis: int) -> pa.Array:
    axis = _axis(scores, axis, "argmax")
    if not scores.shape[axis]:
        return pa.nulls(len(scores), cells.ARROW_TYPE)
    unknown = np.isnan(scores).any(tuple(range(1, scores.ndim)))
    return cells.from_numpy(scores.argmax(axis)).take(pa.array(range(len(scores)), mask=unknown))


@on_numbers("top_k", _RANKED, k=int)
def _top_k(scores: np.ndarray, k: int) -> pa.Array:
    if k < 1:
        raise UserError(f"top_k's k is {k}, expected 1 or more.")
    rows = of_rank(scores, 1, "top_k").astype(float)  # (rows, classes)
    unknown = np.isnan(rows).any(1)
    rows, k = rows[~unknown], min(k, rows.shape[1])
    least = np.partition(rows, -k, 1)[:, -k, None] if k else rows
    above, equal = rows > least, rows == least
    chosen = above | equal & (equal.cumsum(1) <= k - above.sum(1, keepdims=True))
    indices, values = chosen.nonzero()[1].reshape(len(rows), k), rows[chosen].reshape(len(rows), k)
    order = np.argsort(-values, 1, kind="stable")
    fields = [np.take_along_axis(field, order, 1).ravel() for field in (indices, values)]
    return lists(pa.StructArray.from_arrays(fields, ["index", "score"]), k * ~unknown, unknown)


@on_numbers("softmax", NDArrayType(), axis=int)
def _softmax(array: np.ndarray, axis: int = -1) -> pa.Array:
    axis, rows = _axis(array, axis, "softmax"), array.astype(float)
    powers = np.exp(rows - rows.max(axis, keepdims=True, initial=-np.inf))
    return _like(powers / powers.sum(axis, keepdims=True), array)


@on_numbers("sigmoid", NDArrayType())
def _sigmoid(array: np.ndarray) -> pa.Array:
    return _like(1 / (1 + np.exp(-array.astype(float))), array)


@on_numbers("l2_normalize", NDArrayType(), axis=int)
def _l2_normalize(array: np.ndarray, axis: int = -1) -> pa.Array:
    return _like(vector_math.l2_normalize(array, _axis(array, axis, "l2_normalize")), array)


@on_numbers("dot", T.DoubleType())
def _dot(first: np.ndarray, second: np.ndarray) -> pa.Array:
    return pa.array(np.einsum("ij,ij->i", *_paired(first, second, "dot"), dtype=float))


@on_numbers("cosine", T.DoubleType())
def _cosine(first: np.ndarray, second: np.ndarray) -> pa.Array:
    return pa.array(vector_math.cosine(*_paired(first, second, "cosine")))
