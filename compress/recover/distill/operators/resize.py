"""The Resize operator in its nearest and linear modes, which can work on one axis at a time."""

import torch
from torch import Tensor

from ndspark.compress.recover.distill.operators.common import Attributes, Operator, along_axis

# This opset added the attributes that choose how positions are mapped and rounded.
_CONFIGURABLE_OPSET = 11


def _resize(attributes: Attributes, x: Tensor, *other_inputs: Tensor | None) -> Tensor:
    """Resize by float scales or to integer sizes. The last input that has values holds them."""
    filled = [tensor for tensor in other_inputs if tensor is not None and tensor.numel()]
    scales_or_sizes = filled[-1]
    axes = attributes.get("axes", range(x.ndim))
    for axis, value in zip(axes, scales_or_sizes.tolist(), strict=True):
        size = x.shape[axis]
        if scales_or_sizes.is_floating_point():
            new_size, scale = int(size * value), value
        else:
            new_size, scale = value, value / size
        if scale != 1:
            x = _resize_axis(attributes, x, axis, new_size, scale)
    return x


def _resize_axis(
    attributes: Attributes, x: Tensor, axis: int, new_size: int, scale: float
) -> Tensor:
    outputs = torch.arange(new_size, device=x.device, dtype=torch.float32)
    size = x.shape[axis]
    sources = _source_positions(attributes, outputs, size, scale).clamp(0, size - 1)
    if attributes.get("mode", "nearest") == "nearest":
        return x.index_select(axis, _round_to_nearest(attributes, sources, scale).long())
    below = x.index_select(axis, sources.floor().long())
    above = x.index_select(axis, sources.ceil().long())
    return below.lerp(above, along_axis(sources.frac(), x, axis))


def _source_positions(attributes: Attributes, outputs: Tensor, size: int, scale: float) -> Tensor:
    """Map each output position to a fractional position on an input axis of this size."""
    default = "asymmetric" if attributes["opset"] < _CONFIGURABLE_OPSET else "half_pixel"
    mode = attributes.get("coordinate_transformation_mode", default)
    if mode == "align_corners":
        return outputs * (size - 1) / max(len(outputs) - 1, 1)
    if mode == "asymmetric":
        return outputs / scale
    return (outputs + 0.5) / scale - 0.5


def _round_to_nearest(attributes: Attributes, sources: Tensor, scale: float) -> Tensor:
    """Round fractional positions by the node's `nearest_mode`, on an axis with this scale."""
    if attributes["opset"] < _CONFIGURABLE_OPSET:
        # There is no such attribute yet, and onnxruntime rounds up only on an axis that shrinks.
        return sources.ceil() if scale < 1 else sources.floor()
    mode = attributes.get("nearest_mode", "round_prefer_floor")
    if mode == "round_prefer_floor":
        return (sources - 0.5).ceil()
    if mode == "round_prefer_ceil":
        return (sources + 0.5).floor()
    return sources.ceil() if mode == "ceil" else sources.floor()


OPERATORS: dict[str, Operator] = {"Resize": _resize}
