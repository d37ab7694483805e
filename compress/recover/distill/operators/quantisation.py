"""QuantizeLinear and DequantizeLinear, for quantisation-aware training.

Quantised values are held as floats that happen to be whole, since integers carry no gradient.
"""

import torch
from torch import Tensor

from ndspark.compress.recover.distill.operators.common import Attributes, Operator, along_axis


def round_straight_through(x: Tensor) -> Tensor:
    """Round, but pass the gradient on unchanged. This is the straight-through estimator."""
    return x + (x.round() - x).detach()


def _quantize(
    attributes: Attributes, x: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> Tensor:
    """Round to the range of the zero point's type. A value that is clipped gets no gradient."""
    axis = attributes.get("axis", 1)
    limits = torch.iinfo(torch.uint8 if zero_point is None else zero_point.dtype)
    levels = round_straight_through(x / along_axis(scale, x, axis))
    if zero_point is not None:
        levels = levels + along_axis(zero_point, x, axis)
    return levels.clamp(limits.min, limits.max)


def _dequantize(
    attributes: Attributes, x: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> Tensor:
    axis = attributes.get("axis", 1)
    levels = x.float()
    if zero_point is not None:
        levels = levels - along_axis(zero_point, x, axis)
    return levels * along_axis(scale, x, axis)


OPERATORS: dict[str, Operator] = {"DequantizeLinear": _dequantize, "QuantizeLinear": _quantize}
