"""Normalisation layers, and the softmax. A gain is what ONNX calls a normalisation's scale."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ndspark.compress.recover.distill.operators.common import (
    Attributes,
    Operator,
    along_axis,
    as_matrix,
)


def _epsilon(attributes: Attributes) -> float:
    return attributes.get("epsilon", 1e-5)


def _layer_norm(
    attributes: Attributes, x: Tensor, gain: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Normalise the last axes. ONNX broadcasts the gain and the bias, but torch does not."""
    shape = x.shape[attributes.get("axis", -1) :]
    gain = gain.expand(shape)
    if bias is not None:
        bias = bias.expand(shape)
    return F.layer_norm(x, shape, gain, bias, _epsilon(attributes))


def _rms_norm(attributes: Attributes, x: Tensor, gain: Tensor) -> Tensor:
    shape = x.shape[attributes.get("axis", -1) :]
    return F.rms_norm(x, shape, None, _epsilon(attributes)) * gain


def _batch_norm(attributes: Attributes, x: Tensor, *per_channel: Tensor) -> Tensor:
    """Normalise by the stored mean and variance, as at inference, and not by the batch's."""
    gain, bias, mean, variance = (along_axis(vector, x, 1) for vector in per_channel)
    return (x - mean) * (gain * (variance + _epsilon(attributes)).rsqrt()) + bias


def _group_norm(attributes: Attributes, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """Normalise groups of channels. Instance normalisation has a group for each channel."""
    channels = x.shape[1]
    # Before opset 21, GroupNormalization has a gain and a bias for each group, not each channel.
    gain = gain.repeat_interleave(channels // len(gain))
    bias = bias.repeat_interleave(channels // len(bias))
    return F.group_norm(x, attributes.get("num_groups", channels), gain, bias, _epsilon(attributes))


def _lp_norm(attributes: Attributes, x: Tensor) -> Tensor:
    return F.normalize(x, attributes.get("p", 2), attributes.get("axis", -1))


def _softmax(function: Callable[..., Tensor], attributes: Attributes, x: Tensor) -> Tensor:
    """Apply a softmax or its logarithm. Before opset 13, it spans all the axes from `axis` on."""
    if attributes["opset"] >= 13:
        return function(x, attributes.get("axis", -1))
    return function(as_matrix(x, attributes.get("axis", 1)), 1).reshape(x.shape)


OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": functools.partial(_softmax, torch.log_softmax),
    "LpNormalization": _lp_norm,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,  # This is onnxruntime's older name for it.
    "Softmax": functools.partial(_softmax, torch.softmax),
}
