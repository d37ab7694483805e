"""Rules for indexing with slices, integers, integer arrays and masks, to read and to assign.

Reading follows NumPy's own steps. The key is first brought to one item for each axis. Slices and
new axes are applied one by one, and then all the integer indices together.

Each rule's `expected` is NumPy's own result on the examples. `rules/__init__.py` has the contract.
"""

import operator
from typing import Any

import numpy as np

from ndspark.ml.graph.authoring.expression import OperatorCall
from ndspark.ml.graph.tracing import kernels
from ndspark.ml.graph.tracing.kernels import END_OF_AXIS, ops
from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule, with_assignment
from ndspark.ml.graph.tracing.rules.operands import (
    as_expr,
    as_tensor,
    broadcast_size,
    index_along,
    normalize_axis,
    size_vector,
)
from ndspark.ml.graph.tracing.tensor import TracedTensor
from ndspark.ml.graph.tracing.value import dependencies_of, is_traced


@rule(operator.getitem, returns_view=True)
def _getitem(expected: Any, a: Any, key: Any) -> Any:
    key_items = _parse_key(key)
    items = _expand_ellipsis(key_items, a.ndim)

    # Most classification losses have `a[np.arange(n), labels]`, which has a faster form in ONNX.
    # The `n` may be the labels' length or the array's. In the second case the labels may broadcast.
    if len(items) == 2 and all(is_traced(item) and item.ndim == 1 for item in items):
        rows, columns = items
        if _is_arange(rows, columns.shape[0]):
            indices = ops.Unsqueeze(as_expr(columns, np.int64), axes=[1])
            picked = ops.GatherElements(a.expr, indices=indices, axis=1)
            return ShapedExpr(ops.Squeeze(picked, axes=[1]), columns.shape)
        if _is_arange(rows, a.shape[0]):
            return np.take_along_axis(a, columns[:, None], 1).squeeze(1)

    # An item's position is its axis from here on, as each None adds an axis before later items.
    x = ShapedExpr(a.expr, a.shape)
    for axis, item in enumerate(items):
        if item is None:
            x = ShapedExpr(
                ops.Unsqueeze(x.expr, axes=[axis]), [*x.shape[:axis], 1, *x.shape[axis:]]
            )
        elif type(item) is slice:
            x = _slice_axis(x, axis, item)
    indices_by_axis = {axis: item for axis, item in enumerate(items) if is_traced(item)}
    return _gather(x, indices_by_axis, adjacent=_indices_are_adjacent(key_items))


def _parse_key(key: Any) -> list[Any]:
    """Return a key's items, each of them None, `...`, a slice or a traced tensor of integers.

    A mask becomes the indices of its true elements, with one item for each axis that it covers.
    """
    if not isinstance(key, tuple):
        key = (key,)
    items: list[Any] = []
    for item in key:
        if item is None or item is ... or type(item) is slice:
            items.append(item)
            continue
        index = as_tensor(item)
        if index.dtype != bool:
            items.append(index)
        elif index.ndim:
            items.extend(np.nonzero(index))
        else:
            raise refuse("indexing with a single True or False", "Use np.where.")
    return items


def _expand_ellipsis(items: list[Any], ndim: int) -> list[Any]:
    """Put a `:` for each axis that the key leaves out, in place of `...` or else at the end."""
    position = next((i for i, item in enumerate(items) if item is ...), len(items))
    indexed_axes = sum(item is not None and item is not ... for item in items)
    full_slices = [slice(None)] * (ndim - indexed_axes)
    return [*items[:position], *full_slices, *items[position + 1 :]]


def _indices_are_adjacent(items: list[Any]) -> bool:
    """Say whether no slice, None or `...` stands between two integer indices of a key."""
    positions = [i for i, item in enumerate(items) if is_traced(item)]
    return not positions or positions[-1] - positions[0] + 1 == len(positions)


def _is_arange(index: TracedTensor, size: Any) -> bool:
    """Say whether the index was made as `np.arange(size)`, for this very traced size."""
    call = index.expr.source  # An expression's source is an operator's call, or a constant's value.
    if not (is_traced(size) and isinstance(call, OperatorCall) and call.op_type == "Range"):
        return False
    start, stop, step = call.operands
    return start.source == 0 and stop is size.expr and step.source == 1


def _slice_axis(x: ShapedExpr, axis: int, item: slice) -> ShapedExpr:
    """Apply a slice, whose start and stop may be traced, to one axis."""
    step = 1 if item.step is None else operator.index(item.step)
    start = _as_bound(item.start)
    stop = _as_bound(item.stop)
    expr = x.expr
    if step < 0:
        # ONNX clamps the start of a backward slice unlike NumPy. So reverse the axis instead, and
        # slice that forward.
        expr = kernels.flip(expr, axis)
        start = _mirror_bound(start)
        stop = _mirror_bound(stop)
        step = -step
    if start is None and stop is None and step == 1:
        return ShapedExpr(expr, x.shape)

    starts = size_vector([0 if start is None else start])
    ends = size_vector([END_OF_AXIS if stop is None else stop])
    expr = ops.Slice(expr, starts=starts, ends=ends, axes=[axis], steps=[step])
    shape = list(x.shape)
    # If the new size varies with the inputs, `ShapedExpr` takes what it depends on in its place.
    dependencies = dependencies_of(shape[axis], start, stop)
    shape[axis] = dependencies if dependencies else len(range(shape[axis])[start:stop:step])
    return ShapedExpr(expr, shape)


def _as_bound(bound: Any) -> Any:
    """Return a slice's start or stop as None, a traced tensor or a Python int."""
    return bound if bound is None or is_traced(bound) else int(bound)


def _mirror_bound(bound: Any) -> Any:
    """Return the index of the same element once the axis is reversed: 0 becomes -1, and so on."""
    if bound is None:
        return None
    if is_traced(bound):
        bound = bound.astype(int)  # It may be unsigned.
    return -1 - bound


def _gather(x: ShapedExpr, indices: dict[int, Any], adjacent: bool) -> ShapedExpr:
    """Apply the integer indices of a key, given by axis. Each is a single integer or an array.

    The indexed axes are replaced by the axes of the broadcast index arrays. NumPy puts those where
    the first index stood if the indices are `adjacent` in the key, and otherwise in front.
    """
    kept_sizes = [size for axis, size in enumerate(x.shape) if axis not in indices]
    array_axes = [axis for axis, index in indices.items() if index.ndim]
    if len(array_axes) <= 1:
        # Gather from the last axis back, since a single integer removes its axis.
        expr = x.expr
        for axis in reversed(indices):
            expr = ops.Gather(expr, indices=as_expr(indices[axis], np.int64), axis=axis)
        if not array_axes:
            return ShapedExpr(expr, kept_sizes)
        (array_axis,) = array_axes
        index_sizes = list(indices[array_axis].shape)
        position = array_axis - sum(axis < array_axis for axis in indices)
    else:
        # GatherND reads one point at a time from the leading axes. Adding zeros broadcasts all the
        # indices to one shape, so that they can be stacked as the points' coordinates.
        zeros = sum(indices[axis].astype(np.int64) * 0 for axis in array_axes)
        points: Any = np.stack([index.astype(np.int64) + zeros for index in indices.values()], -1)
        order = [*indices, *(axis for axis in range(len(x.shape)) if axis not in indices)]
        expr = ops.GatherND(ops.Transpose(x.expr, perm=order), indices=points.expr)
        index_sizes = list(points.shape[:-1])
        position = 0

    target = min(indices) if adjacent else 0
    if position != target:
        index_axes = list(range(position, position + len(index_sizes)))
        rank = len(index_sizes) + len(kept_sizes)
        kept_axes = [axis for axis in range(rank) if axis not in index_axes]
        expr = ops.Transpose(expr, perm=kept_axes[:target] + index_axes + kept_axes[target:])
    return ShapedExpr(expr, kept_sizes[:target] + index_sizes + kept_sizes[target:])


@rule(with_assignment)
def _with_assignment(expected: Any, a: Any, key: Any, value: Any) -> Any:
    """Return what `a` holds after `a[key] = value`."""
    value = as_tensor(value).astype(a.dtype)
    # A traced tensor passes for an `np.ndarray`, so this serves traced and constant masks.
    if isinstance(key, np.ndarray) and key.dtype == bool and value.ndim == 0:
        mask = np.expand_dims(as_tensor(key), tuple(range(key.ndim, a.ndim)))
        return ShapedExpr(np.where(mask, value, a).expr, a.shape)
    if key is ...:
        return _broadcast_assigned(value, a)

    # Number the elements of `a`, and index those numbers with the key. Whatever kind of key it is,
    # that gives the positions in the flattened array to which the values go.
    positions = np.arange(a.size, like=a).reshape(a.shape)[key]
    value = _broadcast_assigned(value, positions)
    flat = ops.ScatterElements(
        a.ravel().expr, indices=positions.ravel().expr, updates=value.ravel().expr
    )
    return ShapedExpr(kernels.reshape(flat, size_vector(a.shape)), a.shape)


def _broadcast_assigned(value: Any, target: Any) -> Any:
    """Broadcast to the target's shape as an assignment does, which drops extra leading axes."""
    value = np.squeeze(value, tuple(range(value.ndim - target.ndim)))
    return np.broadcast_to(value, target.shape)


@rule(np.take)
def _take(expected: Any, a: Any, indices: Any, axis: Any = None) -> Any:
    if axis is None:
        a = a.ravel()
    return index_along(a, normalize_axis(axis, a.ndim), as_tensor(indices).astype(np.int64))


@rule(np.take_along_axis)
def _take_along_axis(expected: Any, arr: Any, indices: Any, axis: Any = -1) -> Any:
    if axis is None:
        arr = arr.ravel()
    indices = as_tensor(indices).astype(np.int64)
    axis = normalize_axis(axis, arr.ndim)
    other_axes = [i for i in range(arr.ndim) if i != axis]
    shape = list(indices.shape)
    for i in other_axes:
        shape[i] = broadcast_size([arr.shape[i], indices.shape[i]])

    data_expr = arr.expr
    index_expr = indices.expr
    # NumPy broadcasts the two on the other axes, and GatherElements does not. Sizes are compared
    # with `is`, since `==` on traced sizes would fix the graph to the example's.
    if any(arr.shape[i] is not indices.shape[i] for i in other_axes):
        data_expr = ops.Expand(arr.expr, shape=kernels.shape_with_unit_axis(indices.expr, axis))
        index_expr = ops.Expand(indices.expr, shape=kernels.shape_with_unit_axis(arr.expr, axis))
    return ShapedExpr(ops.GatherElements(data_expr, indices=index_expr, axis=axis), shape)


@rule(np.nonzero)
def _nonzero(expected: Any, a: Any) -> list[ShapedExpr]:
    coordinates = ops.NonZero(as_expr(a, bool))  # It has a row for each axis of `a`.
    count = TracedTensor(
        kernels.axis_size(coordinates, 1),
        example=len(expected[0]),
        shape=(),
        dependencies=a.dependencies,
    )
    return [ShapedExpr(ops.Gather(coordinates, indices=axis), [count]) for axis in range(a.ndim)]
