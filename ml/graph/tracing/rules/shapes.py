"""Rules for the functions that rearrange one array's axes. In NumPy, each may give a view.

`expected` is NumPy's own result on the example values: `rules/__init__.py` has a rule's contract.
"""

import operator
from typing import Any

import numpy as np

from ndspark.ml.graph.tracing import kernels
from ndspark.ml.graph.tracing.kernels import ops
from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule
from ndspark.ml.graph.tracing.rules.operands import as_sizes, as_tensor, normalize_axes, size_vector
from ndspark.ml.graph.tracing.value import multiply_sizes


@rule(np.reshape, returns_view=True)
def _reshape(expected: Any, a: Any, /, shape: Any, order: str = "C") -> ShapedExpr:
    if order != "C":
        raise refuse(f"order={order!r}", "Transpose first, and keep the order 'C'.")
    sizes = as_sizes(shape)
    for axis, size in enumerate(sizes):
        if as_tensor(size).example < 0:
            # A traced size may be negative for this input only, so fix the axes that it is from.
            operator.index(size)
            sizes[axis] = _remaining_size(a.shape, sizes[:axis] + sizes[axis + 1 :])
    return ShapedExpr(kernels.reshape(a.expr, size_vector(sizes)), sizes)


def _remaining_size(old_shape: tuple, other_sizes: list[Any]) -> Any:
    """Return the size that -1 stands for: the number of elements over the other new sizes.

    A size that is in both shapes is cancelled. So `x.reshape(len(x), -1).shape[1]` does not depend
    on the batch axis, and Python code may read it.
    """
    factors = list(old_shape)
    divisors = []
    for size in other_sizes:
        position = next((i for i, factor in enumerate(factors) if factor is size), None)
        if position is None:
            divisors.append(size)
        else:
            del factors[position]
    if not divisors:
        return multiply_sizes(factors)
    return multiply_sizes(factors) // multiply_sizes(divisors)


@rule(np.ravel, returns_view=True)
def _ravel(expected: Any, a: Any, order: str = "C") -> Any:
    return a if a.ndim == 1 else _reshape(expected, a, -1, order)


@rule(np.transpose, returns_view=True)
def _transpose(expected: Any, a: Any, axes: Any = None) -> Any:
    order = list(reversed(range(a.ndim))) if axes is None else normalize_axes(axes, a.ndim)
    if order == sorted(order):
        return a
    return ShapedExpr(ops.Transpose(a.expr, perm=order), [a.shape[axis] for axis in order])


@rule(np.swapaxes, returns_view=True)
def _swapaxes(expected: Any, a: Any, axis1: Any, axis2: Any) -> Any:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return a.transpose(order)


@rule(np.matrix_transpose, returns_view=True)
def _matrix_transpose(expected: Any, x: Any, /) -> Any:
    return np.swapaxes(x, -1, -2)


@rule(np.moveaxis, returns_view=True)
def _moveaxis(expected: Any, a: Any, source: Any, destination: Any) -> Any:
    old_axes = normalize_axes(source, a.ndim)
    new_axes = normalize_axes(destination, a.ndim)
    order = [axis for axis in range(a.ndim) if axis not in old_axes]
    for new_axis, old_axis in sorted(zip(new_axes, old_axes, strict=True)):
        order.insert(new_axis, old_axis)
    return a.transpose(order)


@rule(np.expand_dims, returns_view=True)
def _expand_dims(expected: Any, a: Any, axis: Any) -> Any:
    new_axes = sorted(normalize_axes(axis, expected.ndim))
    if not new_axes:
        return a
    shape = list(a.shape)
    for new_axis in new_axes:
        shape.insert(new_axis, 1)
    return ShapedExpr(ops.Unsqueeze(a.expr, axes=new_axes), shape)


@rule(np.squeeze, returns_view=True)
def _squeeze(expected: Any, a: Any, axis: Any = None) -> Any:
    if axis is None:
        use = "np.squeeze with no `axis`, which would drop a batch of one"
        axis = [i for i, size in enumerate(a.shape) if as_tensor(size).concretize(use) == 1]
    axes = sorted(normalize_axes(axis, a.ndim))
    if not axes:
        return a
    shape = [size for i, size in enumerate(a.shape) if i not in axes]
    return ShapedExpr(ops.Squeeze(a.expr, axes=axes), shape)


@rule(np.atleast_1d, np.atleast_2d, returns_view=True)
def _atleast(expected: Any, a: Any, /) -> Any:
    return np.expand_dims(a, tuple(range(expected.ndim - a.ndim)))


@rule(np.broadcast_to, returns_view=True)
def _broadcast_to(expected: Any, array: Any, shape: Any) -> Any:
    sizes = as_sizes(shape)
    if len(sizes) == array.ndim and all(map(operator.is_, sizes, array.shape)):
        return array
    return ShapedExpr(ops.Expand(array.expr, shape=size_vector(sizes)), sizes)


@rule(np.flip, returns_view=True)
def _flip(expected: Any, m: Any, axis: Any = None) -> ShapedExpr:
    expr = m.expr
    for flipped_axis in normalize_axes(axis, m.ndim):
        expr = kernels.flip(expr, flipped_axis)
    return ShapedExpr(expr, m.shape)


@rule(np.fliplr, returns_view=True)
def _fliplr(expected: Any, m: Any) -> Any:
    return np.flip(m, 1)


@rule(np.flipud, returns_view=True)
def _flipud(expected: Any, m: Any) -> Any:
    return np.flip(m, 0)
