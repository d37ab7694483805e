"""Rules for the basic functions along axes: sums, products, extremes, running sums and sorting.

Most of these write ONNX operators. The rules of `statistics` are written in terms of them.

`expected` is NumPy's own result on the example values: `rules/__init__.py` has a rule's contract.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ndspark.ml.graph.tracing import kernels, workarounds
from ndspark.ml.graph.tracing.kernels import ops
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule
from ndspark.ml.graph.tracing.rules.operands import (
    as_expr,
    flatten_unless_axis,
    index_along,
    normalize_axes,
    normalize_axis,
)


def _reduced_shape(array: Any, axes: list[int], keepdims: Any) -> list[Any]:
    if keepdims:
        return [1 if axis in axes else size for axis, size in enumerate(array.shape)]
    return [size for axis, size in enumerate(array.shape) if axis not in axes]


@rule(np.sum)
def _sum(
    expected: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False
) -> Any:
    axes = normalize_axes(axis, a.ndim)
    keepdims = bool(keepdims)
    if expected.dtype == bool:
        return np.any(a, axis, keepdims=keepdims)
    x = as_expr(a, expected.dtype)
    if expected.dtype.kind == "f":
        total = kernels.reduce("ReduceSum", x, axes, keepdims)
    elif a.dtype.itemsize <= 2:
        # ReduceSum rounds integers past 2**53, which a sum of 16-bit values does not reach.
        total = kernels.reduce("ReduceSum", kernels.cast(x, np.int64), axes, keepdims)
    else:
        total = workarounds.sum_integers(x, axes, keepdims)
    return ShapedExpr(total, _reduced_shape(a, axes, keepdims))


@rule(np.prod)
def _prod(
    expected: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False
) -> Any:
    axes = normalize_axes(axis, a.ndim)
    keepdims = bool(keepdims)
    if expected.dtype == bool:
        return np.all(a, axis, keepdims=keepdims)
    x = as_expr(a, expected.dtype)
    if expected.dtype.kind == "f":
        product = kernels.reduce("ReduceProd", x, axes, keepdims)
    else:
        product = workarounds.multiply_integers(x, axes, keepdims)
    return ShapedExpr(product, _reduced_shape(a, axes, keepdims))


@rule(np.max, np.amax)
def _max(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> ShapedExpr:
    return _extreme("ReduceMax", a, axis, bool(keepdims))


@rule(np.min, np.amin)
def _min(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> ShapedExpr:
    return _extreme("ReduceMin", a, axis, bool(keepdims))


def _extreme(op_type: str, array: Any, axis: Any, keepdims: bool) -> ShapedExpr:
    axes = normalize_axes(axis, array.ndim)
    expr = workarounds.reduce_extreme(op_type, array.expr, axes, keepdims)
    return ShapedExpr(expr, _reduced_shape(array, axes, keepdims))


@rule(np.argmax)
def _argmax(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> ShapedExpr:
    return _index_of_extreme("ArgMax", a, axis, bool(keepdims))


@rule(np.argmin)
def _argmin(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> ShapedExpr:
    return _index_of_extreme("ArgMin", a, axis, bool(keepdims))


def _index_of_extreme(op_type: str, array: Any, axis: Any, keepdims: bool) -> ShapedExpr:
    searched, searched_axis = flatten_unless_axis(array, axis)
    expr = workarounds.arg_extreme(op_type, searched.expr, searched_axis, keepdims)
    if keepdims and searched is not array:
        # The array was flattened, but the result must have all its axes.
        expr = kernels.reshape(expr, kernels.constant([1] * array.ndim))
    return ShapedExpr(expr, _reduced_shape(array, normalize_axes(axis, array.ndim), keepdims))


@rule(np.any)
def _any(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> ShapedExpr:
    axes = normalize_axes(axis, a.ndim)
    expr = kernels.reduce_any(as_expr(a, bool), axes, bool(keepdims))
    return ShapedExpr(expr, _reduced_shape(a, axes, keepdims))


@rule(np.all)
def _all(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return ~np.any(np.logical_not(a), axis, keepdims=keepdims)


@rule(np.count_nonzero)
def _count_nonzero(expected: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return a.astype(bool).sum(axis, keepdims=keepdims)


@rule(np.cumsum)
def _cumsum(expected: Any, a: Any, axis: Any = None, dtype: Any = None) -> ShapedExpr:
    a, axis = flatten_unless_axis(a, axis)
    return ShapedExpr(ops.CumSum(as_expr(a, expected.dtype), axis=axis), a.shape)


@rule(np.diff)
def _diff(expected: Any, a: Any, n: Any = 1, axis: Any = -1) -> Any:
    axis = normalize_axis(axis, a.ndim)
    difference = operator.ne if a.dtype == bool else operator.sub
    for _ in range(n):
        a = difference(index_along(a, axis, slice(1, None)), index_along(a, axis, slice(None, -1)))
    return a


@rule(np.argsort)
def _argsort(
    expected: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None
) -> ShapedExpr:
    """Always sort stably, which is a right answer for every `kind`."""
    a, axis = flatten_unless_axis(a, axis)
    return ShapedExpr(workarounds.argsort(a.expr, axis), a.shape)


@rule(np.sort)
def _sort(
    expected: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None
) -> ShapedExpr:
    a, axis = flatten_unless_axis(a, axis)
    order = workarounds.argsort(a.expr, axis)
    return ShapedExpr(ops.GatherElements(a.expr, indices=order, axis=axis), a.shape)


def _ufunc_reduce(
    reduction: Callable, expected: Any, a: Any, axis: Any = 0, *, keepdims: Any = False
) -> Any:
    """The rule of `np.add.reduce` and its like: `np.sum` and its like, by default on axis 0."""
    return reduction(a, axis, keepdims=keepdims)


rule(np.add.reduce)(functools.partial(_ufunc_reduce, np.sum))
rule(np.multiply.reduce)(functools.partial(_ufunc_reduce, np.prod))
rule(np.maximum.reduce)(functools.partial(_ufunc_reduce, np.max))
rule(np.minimum.reduce)(functools.partial(_ufunc_reduce, np.min))
rule(np.logical_and.reduce)(functools.partial(_ufunc_reduce, np.all))
rule(np.logical_or.reduce)(functools.partial(_ufunc_reduce, np.any))
