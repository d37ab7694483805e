"""Helpers with which rules read their arguments: as tensors, as sizes and as axes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndspark.ml.graph.authoring.expression import Expr
from ndspark.ml.graph.tracing import kernels
from ndspark.ml.graph.tracing.kernels import ops
from ndspark.ml.graph.tracing.tensor import TracedTensor
from ndspark.ml.graph.tracing.value import dependencies_of, is_python_number, is_traced

as_tensor = TracedTensor.from_value


def as_expr(value: Any, dtype: Any) -> Expr:
    """Return the expression of a traced tensor or a constant, converted to the dtype."""
    return kernels.cast(as_tensor(value).expr, dtype)


def as_sizes(shape: Any) -> list[Any]:
    """Return a shape argument, which may be a single size, as Python ints and traced sizes."""
    if isinstance(shape, list | tuple) or as_tensor(shape).ndim:
        return [_as_size(size) for size in shape]
    return [_as_size(shape)]


def _as_size(size: Any) -> Any:
    if not is_traced(size):
        return operator.index(size)
    if is_python_number(size):
        return size
    # A NumPy integer, such as np.prod(x.shape), is a Python int once it is part of a shape.
    return TracedTensor(as_expr(size, np.int64), int(size.example), (), size.dependencies)


def size_vector(sizes: Sequence[Any]) -> Expr:
    """Return ints and traced sizes as one int64 vector, as ONNX takes a shape."""
    if not any(map(is_traced, sizes)):
        return kernels.constant(sizes)
    parts = [ops.Unsqueeze(as_expr(size, np.int64), axes=[0]) for size in sizes]
    return ops.Concat(*parts, axis=0)


def broadcast_size(sizes: Sequence[Any]) -> Any:
    """Return the size to which the sizes of one axis broadcast, in the form `ShapedExpr` takes."""
    for size in sizes:
        if not is_traced(size) and size != 1:
            return size
    traced = [size for size in sizes if is_traced(size)]
    if not traced:
        return 1
    if all(size is traced[0] for size in traced):
        return traced[0]
    # Any of them may be 1 when the graph runs, so none of them can stand for the result.
    return dependencies_of(traced)


def broadcast_shapes(*shapes: Sequence[Any]) -> list[Any]:
    """Return the shape to which these broadcast, with their last axes aligned."""
    rank = max(map(len, shapes))
    result = []
    for axis in range(-rank, 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis]
        result.append(broadcast_size(sizes))
    return result


def normalize_axes(axis: Any, ndim: int) -> list[int]:
    """Return an `axis` argument as non-negative ints, in the order given. None means all axes."""
    if axis is None or ndim == 0:
        return list(range(ndim))
    axes = axis if np.ndim(axis) else [axis]
    return [operator.index(index) % ndim for index in axes]


def normalize_axis(axis: Any, ndim: int) -> int:
    """Return a single axis as a non-negative int. None means the first, as of a flattened array."""
    return normalize_axes(axis, ndim)[0]


def flatten_unless_axis(array: Any, axis: Any) -> tuple[Any, int]:
    """Return the array and the one axis to work along. With no axis, NumPy flattens the array."""
    if axis is None or array.ndim == 0:
        return array.ravel(), 0
    return array, normalize_axis(axis, array.ndim)


def index_along(array: Any, axis: int, index: Any) -> Any:
    """Index one axis of an array, as `array[:, :, index]` does for axis 2."""
    earlier_axes = (slice(None),) * axis
    return array[*earlier_axes, index]
