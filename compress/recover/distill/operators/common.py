"""The types and helpers that several families of operators share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

# A node's attributes, and two more entries: the model's "opset" and the node's "output_count".
Attributes = Mapping[str, Any]

# It takes a node's attributes and inputs, and returns the output, or a tuple of the outputs.
Operator = Callable[..., Any]


def input_or_attribute(
    tensor: Tensor | None, attributes: Attributes, name: str, default: Any = None
) -> Any:
    """Return, as Python numbers, what newer opsets take as an input and older as an attribute."""
    if tensor is None:
        return attributes.get(name, default)
    return tensor.tolist()


def as_matrix(x: Tensor, axis: int) -> Tensor:
    """Merge the axes before `axis` into rows, and the others into columns."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def along_axis(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Reshape a vector so that it broadcasts along one axis of `x`. Other shapes are kept."""
    if values.ndim != 1:
        return values
    later_axes = x.ndim - 1 - axis % x.ndim
    return values.reshape(-1, *[1] * later_axes)


def pad_last_axes(
    x: Tensor, pads: Sequence[int], value: float = 0.0, mode: str = "constant"
) -> Tensor:
    """Pad the last axes. `pads` are in ONNX's order: each axis's start, and then each axis's end.

    A negative pad crops. `mode` is torch's name for the way of padding.
    """
    if not any(pads):
        return x
    axis_count = len(pads) // 2
    # torch wants a start and an end for each axis, beginning with the last axis.
    pairs = list(zip(pads[:axis_count], pads[axis_count:], strict=True))[::-1]
    if mode != "constant":  # These modes accept no pads for the batch and channel axes.
        pairs = pairs[: x.ndim - 2]
    return F.pad(x, [pad for pair in pairs for pad in pair], mode, value)
