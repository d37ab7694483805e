"""Replacements for the CPU kernels of onnxruntime 1.32 that do not give NumPy's answer.

Rules call these in place of the plain operator. Each docstring says what that gets wrong.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ndspark.ml.graph.authoring.expression import Expr, OperatorCall
from ndspark.ml.graph.tracing import kernels
from ndspark.ml.graph.tracing.kernels import cast, ops, where


def reduce_extreme(op_type: str, x: Expr, axes: Sequence[int], keepdims: bool) -> Expr:
    """Apply ReduceMax or ReduceMin, but give NaN if there is one. The kernels skip NaN."""
    result = kernels.reduce(op_type, x, axes, keepdims)
    if x.dtype.kind != "f":
        return result
    return where(kernels.reduce_any(ops.IsNaN(x), axes, keepdims), np.nan, result)


def arg_extreme(op_type: str, x: Expr, axis: int, keepdims: bool) -> Expr:
    """Apply ArgMax or ArgMin, but give the first NaN's index if any. The kernels skip NaN."""
    result = kernels.call(op_type, x, axis=axis, keepdims=int(keepdims))
    if x.dtype.kind != "f":
        return result
    is_nan = ops.IsNaN(x)
    first_nan = ops.ArgMax(is_nan, axis=axis, keepdims=int(keepdims))
    return where(kernels.reduce_any(is_nan, [axis], keepdims), first_nan, result)


def sum_integers(x: Expr, axes: Sequence[int], keepdims: bool) -> Expr:
    """Sum integers exactly, as the last of their running sums. ReduceSum rounds as float64 does."""

    def sum_axis(values: Expr, axis: int) -> Expr:
        # With zeros in front, an empty axis has a last running sum too.
        zeros = ops.Expand(kernels.constant(0), shape=kernels.shape_with_unit_axis(values, axis))
        running_sums = ops.CumSum(ops.Concat(zeros, values, axis=axis), axis=axis)
        return ops.Gather(running_sums, indices=[-1], axis=axis)

    return _reduce_axis_by_axis(sum_axis, x, axes, keepdims)


def multiply_integers(x: Expr, axes: Sequence[int], keepdims: bool) -> Expr:
    """Multiply integers exactly along axes. ReduceProd rounds as float64 does."""

    def multiply_axis(values: Expr, axis: int) -> Expr:
        # Every element is scattered to index 0 of the axis, where the scatter multiplies them.
        ones = ops.Expand(kernels.constant(1), shape=kernels.shape_with_unit_axis(values, axis))
        zeros = ops.Mul(values, 0)
        return ops.ScatterElements(ones, indices=zeros, updates=values, axis=axis, reduction="mul")

    return _reduce_axis_by_axis(multiply_axis, x, axes, keepdims)


def _reduce_axis_by_axis(
    reduce_axis: Callable[[Expr, int], Expr], x: Expr, axes: Sequence[int], keepdims: bool
) -> Expr:
    """Reduce integers in int64, with a function that brings one axis down to the size 1."""
    if not axes:
        return x
    result = cast(x, np.int64)
    for axis in axes:
        result = reduce_axis(result, axis)
    if not keepdims:
        result = ops.Squeeze(result, axes=list(axes))
    return cast(result, x.dtype)


def divide_integers(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return the quotient, rounded toward zero, and its remainder. Both are 0 where `b` is 0.

    The Div kernel traps on a division by 0, and on the smallest integer divided by -1. So it never
    gets those divisors. For both of them, NumPy's quotient is `a * b`.
    """
    is_zero = ops.Equal(b, 0)
    is_minus_one = ops.Equal(b, -1) if b.dtype.kind == "i" else is_zero
    is_unsafe = ops.Or(is_zero, is_minus_one)
    quotient = where(is_unsafe, ops.Mul(a, b), ops.Div(a, where(is_unsafe, 1, b)))
    remainder = where(is_zero, 0, ops.Sub(a, ops.Mul(quotient, b)))
    return quotient, remainder


def argsort(x: Expr, axis: int) -> Expr:
    """Return the indices of a stable sort with NaN last. TopK has no stated order for NaN.

    So floats are sorted twice: by value with infinity in place of NaN, and then by being NaN.
    """

    def ascending_order(keys: Expr) -> Expr:
        keys = cast(keys, kernels.kernel_dtype("TopK", keys.dtype))
        keywords = {"K": ops.Gather(ops.Shape(x), indices=[axis]), "axis": axis, "largest": 0}
        top_k = OperatorCall("TopK", (keys,), keywords, output_count=2)
        return Expr(top_k, np.dtype(np.int64), output_index=1)

    if x.dtype.kind != "f":
        return ascending_order(x)
    is_nan = ops.IsNaN(x)
    by_value = ascending_order(where(is_nan, np.inf, x))
    nan_last = ascending_order(ops.GatherElements(is_nan, indices=by_value, axis=axis))
    return ops.GatherElements(by_value, indices=nan_last, axis=axis)


def sigmoid(x: Expr) -> Expr:
    """Compute 1 / (1 + exp(-x)). The Sigmoid kernel gives 0 below about -18, so its log is -inf."""
    return ops.Reciprocal(ops.Add(ops.Exp(kernels.negative(x)), 1))


def log_softmax(x: Expr, axis: int) -> Expr:
    """Apply LogSoftmax, whose float64 kernel gives finite values for a row that holds NaN."""
    if x.dtype != np.float64:
        return ops.LogSoftmax(x, axis=axis)
    shifted = ops.Sub(x, kernels.reduce("ReduceMax", x, [axis], keepdims=True))
    total = kernels.reduce("ReduceSum", ops.Exp(shifted), [axis], keepdims=True)
    return ops.Sub(shifted, ops.Log(total))


def matmul(a: Expr, b: Expr, rank_a: int, rank_b: int) -> Expr:
    """Apply MatMul to matrices only. The kernel mishandles a vector when an axis is empty."""
    result_rank = max(rank_a, rank_b, 2)
    added_axes = []
    if rank_a == 1:
        a = ops.Unsqueeze(a, axes=[0])
        added_axes.append(result_rank - 2)
    if rank_b == 1:
        b = ops.Unsqueeze(b, axes=[1])
        added_axes.append(result_rank - 1)
    product = ops.MatMul(a, b)
    return ops.Squeeze(product, axes=added_axes) if added_axes else product
