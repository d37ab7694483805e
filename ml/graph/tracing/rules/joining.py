"""Rules for the functions that join, split, repeat, roll and pad arrays.

`expected` is NumPy's own result on the example values: `rules/__init__.py` has a rule's contract.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndspark.ml.graph.tracing.kernels import ops
from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule
from ndspark.ml.graph.tracing.rules.operands import (
    as_expr,
    as_sizes,
    as_tensor,
    index_along,
    normalize_axes,
    normalize_axis,
)
from ndspark.ml.graph.tracing.value import dependencies_of, is_traced

_PAD_MODES = ("constant", "edge", "reflect", "wrap")


@rule(np.concatenate)
def _concatenate(expected: Any, arrays: Any, /, axis: Any = 0, *, dtype: Any = None) -> ShapedExpr:
    tensors = [as_tensor(array) for array in arrays]
    if axis is None:
        tensors = [tensor.ravel() for tensor in tensors]
    axis = normalize_axis(axis, expected.ndim)
    shape = []
    for i in range(expected.ndim):
        sizes = [tensor.shape[i] for tensor in tensors]
        if i == axis:
            shape.append(sum(sizes[1:], start=sizes[0]))
        else:
            shape.append(_prefer_constant(sizes))
    exprs = [as_expr(tensor, expected.dtype) for tensor in tensors]
    return ShapedExpr(ops.Concat(*exprs, axis=axis), shape)


def _prefer_constant(equal_sizes: Sequence[Any]) -> Any:
    """Return one of several sizes that must be equal: an int if there is one, or else the first."""
    return next((size for size in equal_sizes if not is_traced(size)), equal_sizes[0])


@rule(np.stack)
def _stack(expected: Any, arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    expanded = [np.expand_dims(as_tensor(array), axis) for array in arrays]
    return np.concatenate(expanded, axis, dtype=expected.dtype)


@rule(np.hstack)
def _hstack(expected: Any, tup: Any) -> Any:
    axis = 0 if expected.ndim == 1 else 1
    return np.concatenate([np.atleast_1d(as_tensor(array)) for array in tup], axis)


@rule(np.vstack)
def _vstack(expected: Any, tup: Any) -> Any:
    return np.concatenate([np.atleast_2d(as_tensor(array)) for array in tup])


@rule(np.dstack)
def _dstack(expected: Any, tup: Any) -> Any:
    planes = [np.atleast_2d(as_tensor(array)) for array in tup]
    return np.concatenate([plane[..., None] if plane.ndim == 2 else plane for plane in planes], 2)


@rule(np.column_stack)
def _column_stack(expected: Any, tup: Any) -> Any:
    tensors = [as_tensor(array) for array in tup]
    columns = [tensor.reshape(-1, 1) if tensor.ndim < 2 else tensor for tensor in tensors]
    return np.concatenate(columns, 1)


@rule(np.append)
def _append(expected: Any, arr: Any, values: Any, axis: Any = None) -> Any:
    # np.copy makes an array of a Python number, since np.append does not promote those weakly.
    return np.concatenate([np.copy(arr), np.copy(as_tensor(values))], axis)


@rule(np.split, returns_view=True)
def _split(expected: Any, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    axis = normalize_axis(axis, ary.ndim)
    if as_tensor(indices_or_sections).ndim:
        cuts = indices_or_sections
    else:
        sections = operator.index(indices_or_sections)
        cuts = [ary.shape[axis] // sections * i for i in range(1, sections)]
    bounds = itertools.pairwise([0, *cuts, None])
    return [index_along(ary, axis, slice(start, stop)) for start, stop in bounds]


@rule(np.tile)
def _tile(expected: Any, A: Any, reps: Any) -> Any:
    """Broadcast along a new axis in front of each axis, and then merge each such pair."""
    # Whichever of the array and the counts has fewer axes is filled up with leading ones.
    array = np.expand_dims(A, tuple(range(expected.ndim - A.ndim)))
    counts = as_sizes(reps)
    counts = [1] * (expected.ndim - len(counts)) + counts
    pairs = list(zip(counts, array.shape, strict=True))
    interleaved = np.expand_dims(array, tuple(range(0, 2 * array.ndim, 2)))
    copies = np.broadcast_to(interleaved, list(itertools.chain.from_iterable(pairs)))
    return copies.reshape([count * size for count, size in pairs])


@rule(np.repeat)
def _repeat(expected: Any, a: Any, repeats: Any, axis: Any = None) -> Any:
    """Broadcast along a new axis behind the repeated one, and then merge the two."""
    if as_tensor(repeats).ndim:
        raise refuse("np.repeat with a count for each element", "Pass one count, or use np.take.")
    a = a.ravel() if axis is None else np.atleast_1d(a)
    axis = normalize_axis(axis, a.ndim)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    copies = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, size, repeats, *after))
    return copies.reshape((*before, size * repeats, *after))


@rule(np.roll)
def _roll(expected: Any, a: Any, shift: Any, axis: Any = None) -> Any:
    """Cut the array in two along each rolled axis, and swap the parts."""
    if axis is None:
        return np.roll(a.ravel(), shift, 0).reshape(a.shape)
    shifts = as_sizes(shift)
    axes = normalize_axes(axis, a.ndim)
    rolled = a
    # One shift may go with several axes, or one axis with several shifts.
    for i in range(max(len(shifts), len(axes))):
        rolled_axis = axes[i % len(axes)]
        cut = np.remainder(-shifts[i % len(shifts)], a.shape[rolled_axis])
        head = index_along(rolled, rolled_axis, slice(None, cut))
        tail = index_along(rolled, rolled_axis, slice(cut, None))
        rolled = np.concatenate([tail, head], rolled_axis)
    return ShapedExpr(rolled.expr, a.shape)


@rule(np.pad)
def _pad(
    expected: Any, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Any:
    if mode not in _PAD_MODES or as_tensor(constant_values).ndim:
        raise refuse(f"this np.pad(mode={mode!r})", "Use one constant, edge, reflect or wrap.")
    widths: Any = as_tensor(pad_width)
    if not widths.dependencies:
        # Constant widths are used as plain ints, so that axes with no padding can be skipped.
        widths = widths.example
    widths = np.broadcast_to(widths, (array.ndim, 2))
    for axis in range(array.ndim):
        before, after = as_sizes(widths[axis])
        if not dependencies_of(before, after) and before == after == 0:
            continue
        if mode == "constant":
            fill = as_tensor(constant_values).astype(expected.dtype)
            array = _pad_with_constant(array, axis, before, after, fill)
        else:
            array = _pad_with_own_values(array, axis, before, after, mode)
    return array


def _pad_with_constant(array: Any, axis: int, before: Any, after: Any, fill: Any) -> Any:
    def padding(width: Any) -> Any:
        return np.broadcast_to(fill, (*array.shape[:axis], width, *array.shape[axis + 1 :]))

    return np.concatenate([padding(before), array, padding(after)], axis)


def _pad_with_own_values(array: Any, axis: int, before: Any, after: Any, mode: str) -> Any:
    """Count the positions of the padded axis, fold those outside back into range, and take them."""
    size = array.shape[axis]
    positions = np.arange(-before, size + after, like=array)
    if mode == "reflect":
        # The positions go up to size - 1 and down again, with a period of 2 * size - 2.
        positions = size - 1 - abs(positions % (2 * size - 2) - (size - 1))
    positions = positions % size if mode == "wrap" else np.clip(positions, 0, size - 1)
    return np.take(array, positions, axis)
