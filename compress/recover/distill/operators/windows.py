"""Operators that slide a window over the spatial axes: convolutions and poolings.

Their inputs are `(batch, channels, *spatial)`. torch's functions pad both ends of an axis alike and
ONNX's need not, so much of the padding is done here as a step of its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ndspark.compress.recover.distill.operators.common import Attributes, Operator, pad_last_axes


class _SlidingWindow(NamedTuple):
    """The geometry of a window, with one number for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]  # It has two numbers for each axis: all the starts, and then all the ends.

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.kernel)

    def extent(self, axis: int) -> int:
        """Return how many input positions the dilated kernel spans on a spatial axis."""
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1


def _read_window(attributes: Attributes, x: Tensor, kernel: Sequence[int]) -> _SlidingWindow:
    """Return a node's window, with `auto_pad` turned into explicit pads for this input."""
    rank = len(kernel)
    window = _SlidingWindow(
        kernel,
        strides=attributes.get("strides", [1] * rank),
        dilations=attributes.get("dilations", [1] * rank),
        pads=attributes.get("pads", [0] * (2 * rank)),
    )
    auto_pad = attributes.get("auto_pad", "NOTSET")
    if not auto_pad.startswith("SAME"):
        return window
    smaller_halves, larger_halves = [], []
    for axis, size in enumerate(x.shape[2:]):
        stride = window.strides[axis]
        output_size = math.ceil(size / stride)
        total = max((output_size - 1) * stride + window.extent(axis) - size, 0)
        smaller_halves.append(total // 2)
        larger_halves.append(total - total // 2)
    if auto_pad == "SAME_UPPER":
        return window._replace(pads=smaller_halves + larger_halves)
    return window._replace(pads=larger_halves + smaller_halves)


def _conv(attributes: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = _read_window(attributes, x, weight.shape[2:])
    padding = window.pads[: window.rank]
    if padding != window.pads[window.rank :]:
        x = pad_last_axes(x, window.pads)
        padding = [0] * window.rank
    if window.rank == 2:  # Layers with few channels train much faster in this memory format.
        x = x.contiguous(memory_format=torch.channels_last)
    convolve = getattr(F, f"conv{window.rank}d")
    groups = attributes.get("group", 1)
    return convolve(x, weight, bias, window.strides, padding, window.dilations, groups)


def _conv_transpose(
    attributes: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Compute the whole output and then crop it, which is what this operator's pads mean."""
    window = _read_window(attributes, x, weight.shape[2:])
    convolve = getattr(F, f"conv_transpose{window.rank}d")
    uncropped = convolve(
        x,
        weight,
        bias,
        stride=window.strides,
        padding=0,
        output_padding=attributes.get("output_padding", 0),
        groups=attributes.get("group", 1),
        dilation=window.dilations,
    )
    return pad_last_axes(uncropped, [-pad for pad in window.pads])


def _ceil_mode_pads(attributes: Attributes, x: Tensor, window: _SlidingWindow) -> list[int]:
    """Return the further pads that make room for a last, partial window in `ceil_mode`."""
    pads = [0] * (2 * window.rank)
    if not attributes.get("ceil_mode"):
        return pads
    for axis in range(window.rank):
        input_end = window.pads[axis] + x.shape[2 + axis]
        last_whole_start = input_end + window.pads[window.rank + axis] - window.extent(axis)
        shortfall = -last_whole_start % window.strides[axis]  # It reaches the next stride.
        # ONNX drops a window that would start in the padding after the input.
        if last_whole_start + shortfall < input_end:
            pads[window.rank + axis] = shortfall
    return pads


def _max_pool(attributes: Attributes, x: Tensor) -> Tensor:
    window = _read_window(attributes, x, attributes["kernel_shape"])
    pool = getattr(F, f"max_pool{window.rank}d")
    ceil_mode_pads = _ceil_mode_pads(attributes, x, window)
    halves = [size // 2 for size in window.kernel]
    if list(window.pads) == halves * 2 and not any(ceil_mode_pads):  # This saves a large copy.
        return pool(x, window.kernel, window.strides, halves, window.dilations)
    padded = pad_last_axes(pad_last_axes(x, window.pads, -math.inf), ceil_mode_pads, -math.inf)
    return pool(padded, window.kernel, window.strides, 0, window.dilations)


def _average_pool(attributes: Attributes, x: Tensor) -> Tensor:
    """Average the positions of each window that count.

    The node's own pads count if `count_include_pad` is set, and those of `ceil_mode` never do. So
    the input is pooled with zeros there, and divided by a pooled mask of the positions that count.
    """
    window = _read_window(attributes, x, attributes["kernel_shape"])
    ceil_mode_pads = _ceil_mode_pads(attributes, x, window)
    pool = getattr(F, f"avg_pool{window.rank}d")

    def pad_and_pool(values: Tensor, fill: float) -> Tensor:
        padded = pad_last_axes(pad_last_axes(values, window.pads, fill), ceil_mode_pads)
        return pool(padded, window.kernel, window.strides)

    mask = torch.ones_like(x[:1, :1])
    return pad_and_pool(x, 0.0) / pad_and_pool(mask, attributes.get("count_include_pad", 0))


OPERATORS: dict[str, Operator] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda _, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda _, x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "MaxPool": _max_pool,
}
