"""Rules for matrix and tensor products. Each comes down to MatMul or to a broadcast Mul.

`expected` is NumPy's own result on the example values: `rules/__init__.py` has a rule's contract.
"""

from typing import Any

import numpy as np

from ndspark.ml.graph.tracing import workarounds
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule
from ndspark.ml.graph.tracing.rules.operands import (
    as_expr,
    as_tensor,
    broadcast_shapes,
    normalize_axes,
)
from ndspark.ml.graph.tracing.value import multiply_sizes


@rule(np.matmul)
def _matmul(expected: Any, a: Any, b: Any, /) -> ShapedExpr:
    b = as_tensor(b)
    shape = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    # A vector gives the result no axis of rows or of columns.
    if a.ndim > 1:
        shape.append(a.shape[-2])
    if b.ndim > 1:
        shape.append(b.shape[-1])
    left = as_expr(a, expected.dtype)
    right = as_expr(b, expected.dtype)
    return ShapedExpr(workarounds.matmul(left, right, a.ndim, b.ndim), shape)


@rule(np.tensordot)
def _tensordot(expected: Any, a: Any, b: Any, axes: Any = 2) -> Any:
    """Make a matrix of each operand, with the summed axes merged into one, and multiply those."""
    b = as_tensor(b)
    if not isinstance(axes, list | tuple):
        # A number n means the last n axes of `a`, and the first n of `b`.
        axes = (list(range(-axes, 0)), list(range(axes)))
    summed_a = normalize_axes(axes[0], a.ndim)
    summed_b = normalize_axes(axes[1], b.ndim)
    kept_a = [i for i in range(a.ndim) if i not in summed_a]
    kept_b = [i for i in range(b.ndim) if i not in summed_b]
    row_sizes = [a.shape[i] for i in kept_a]
    column_sizes = [b.shape[i] for i in kept_b]
    summed_size = multiply_sizes(a.shape[i] for i in summed_a)
    left = a.transpose(kept_a + summed_a).reshape(multiply_sizes(row_sizes), summed_size)
    right = b.transpose(summed_b + kept_b).reshape(summed_size, multiply_sizes(column_sizes))
    return (left @ right).reshape(row_sizes + column_sizes)


@rule(np.dot)
def _dot(expected: Any, a: Any, b: Any) -> Any:
    a = a.astype(expected.dtype)
    b = as_tensor(b).astype(expected.dtype)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    if b.ndim <= 2:
        return a @ b
    return np.tensordot(a, b, (-1, -2))


@rule(np.inner)
def _inner(expected: Any, a: Any, b: Any, /) -> Any:
    b = as_tensor(b)
    if a.ndim == 0 or b.ndim == 0:
        return np.dot(a, b)
    return np.tensordot(a, b, (-1, -1))


@rule(np.outer)
def _outer(expected: Any, a: Any, b: Any) -> Any:
    return a.ravel()[:, None] * as_tensor(b).ravel()
