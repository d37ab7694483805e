"""Rules for means, variances, medians and norms, written with the functions of `reductions`.

`expected` is NumPy's own result on the example values: `rules/__init__.py` has a rule's contract.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ndspark.ml.graph.tracing.kernels import ops
from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule
from ndspark.ml.graph.tracing.rules.operands import (
    as_tensor,
    flatten_unless_axis,
    index_along,
    normalize_axes,
)
from ndspark.ml.graph.tracing.value import multiply_sizes


def _reduced_count(array: Any, axis: Any) -> Any:
    """Return how many elements go into each result of a reduction over `axis`."""
    return multiply_sizes(array.shape[i] for i in normalize_axes(axis, array.ndim))


@rule(np.mean)
def _mean(
    expected: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False
) -> Any:
    """Divide the sum by the count. ReduceMean gives 0 for no elements, where NumPy gives NaN."""
    sum_dtype = np.float32 if expected.dtype == np.float16 else expected.dtype
    total = np.sum(a, axis, sum_dtype, keepdims=keepdims)
    if axis is None and expected.dtype.kind == "f":
        # One Size node counts all the elements, in place of a node or two for each axis.
        return ShapedExpr(ops.Div(total.expr, ops.Size(a.expr)), total.shape)
    return total / _reduced_count(a, axis)


@rule(np.average)
def _average(
    expected: Any, a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False
) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a = a.astype(expected.dtype)
    weights = as_tensor(weights).astype(expected.dtype)
    if weights.ndim != a.ndim:
        # The weights have only the averaged axes, in the order in which `axis` lists them.
        axes = normalize_axes(axis, a.ndim)
        other_axes = [i for i in range(a.ndim) if i not in axes]
        weights = np.expand_dims(weights.transpose(np.argsort(axes)), other_axes)
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


@rule(np.var)
def _var(expected: Any, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    degrees_of_freedom = _reduced_count(a, axis) - ddof
    sum_of_squares = np.square(a - a.mean(axis, keepdims=True)).sum(axis, keepdims=keepdims)
    return sum_of_squares / np.maximum(degrees_of_freedom, 0)


@rule(np.std)
def _std(expected: Any, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return np.sqrt(np.var(a, axis, ddof=ddof, keepdims=keepdims))


@rule(np.ptp)
def _ptp(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@rule(np.median)
def _median(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if np.ndim(axis):
        raise refuse("np.median over several axes", "Reshape them into one.")
    values, sorted_axis = flatten_unless_axis(a, axis)
    count = values.shape[sorted_axis]
    # This slice has the middle element if the count is odd, and the middle two if it is even.
    middle = slice((count - 1) // 2, count // 2 + 1)
    median = index_along(np.sort(values, sorted_axis), sorted_axis, middle).mean(sorted_axis)
    median = np.where(np.isnan(values).any(sorted_axis), np.nan, median)
    return np.expand_dims(median, normalize_axes(axis, a.ndim)) if keepdims else median


@rule(np.nansum)
def _nansum(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.where(np.isnan(a), a.dtype.type(0), a).sum(axis, keepdims=keepdims)


@rule(np.nanmean)
def _nanmean(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    count = np.sum(~np.isnan(a), axis, keepdims=keepdims)
    floats = a if a.dtype.kind == "f" else a * 1.0  # A sum of integers could wrap around.
    return np.nansum(floats, axis, keepdims=keepdims) / count


@rule(np.nanmax)
def _nanmax(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme_without_nan(np.max, -np.inf, a, axis, keepdims)


@rule(np.nanmin)
def _nanmin(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme_without_nan(np.min, np.inf, a, axis, keepdims)


def _extreme_without_nan(
    extreme: Callable, neutral: float, array: Any, axis: Any, keepdims: Any
) -> Any:
    """Apply np.max or np.min with `neutral` in place of NaN. If all are NaN, so is the result."""
    if array.dtype.kind != "f":
        return extreme(array, axis, keepdims=keepdims)
    result = extreme(np.where(np.isnan(array), neutral, array), axis, keepdims=keepdims)
    return np.where(np.isnan(array).all(axis, keepdims=keepdims), np.nan, result)


@rule(np.linalg.norm)
def _norm(expected: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = x.astype(expected.dtype)
    axes = normalize_axes(axis, x.ndim)
    sum_over_axes = functools.partial(np.sum, axis=tuple(axes), keepdims=keepdims)
    is_vector_norm = len(axes) == 1
    if ord in (None, "fro", "f") or (ord == 2 and is_vector_norm):
        return np.sqrt(sum_over_axes(x * x))
    if not is_vector_norm:
        raise refuse(f"np.linalg.norm of a matrix with ord={ord!r}", "Only 'fro' is supported.")
    if ord in (np.inf, -np.inf):
        extreme = np.max if ord > 0 else np.min
        # An empty vector has the norm 0, but its ReduceMax is minus infinity.
        return np.maximum(extreme(abs(x), axes[0], keepdims=keepdims), 0)
    if ord == 0:
        return sum_over_axes(x != 0)
    if ord == 1:
        return sum_over_axes(abs(x))
    return sum_over_axes(abs(x) ** ord) ** (1 / ord)
