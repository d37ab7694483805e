"""Predict what each format would lose in one layer."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ndspark.compress.analysis.ranges import ChannelRanges
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize.activations import clipping_params, min_max_params
from ndspark.compress.techniques.quantize.channel_groups import ChannelGroup
from ndspark.compress.techniques.quantize.divisors import group_params, inherited_noise
from ndspark.compress.techniques.quantize.noise import NoiseModel, smoothquant_params
from ndspark.compress.techniques.quantize.rounding import (
    INT8_MAX,
    SAFE_MAX,
    channel_scales,
    max_integer_for,
    round_to_float16,
)
from ndspark.compress.techniques.quantize.surroundings import Surroundings


def storage_losses(layer: Layer, noise: NoiseModel) -> dict[str, float]:
    """Return the loss of each format that only stores the weight smaller."""
    if layer.kind == "table":  # It has a scale for each of its rows.
        row_scales = channel_scales(noise.weight[:, :, 0].mT, INT8_MAX)
        losses = {"weights": float(np.mean(row_scales**2) * noise.importance.sum() / 12)}
    else:
        losses = {"weights": noise.weight_loss(INT8_MAX)}
    if layer.itemsize > 2:
        values, scale = round_to_float16(noise.weight)
        errors = values.astype(np.float32) * scale - noise.weight
        losses["float16"] = replace(noise, weight=errors).whole_loss
    return losses


def integer_losses(
    layer: Layer, noise: NoiseModel, ranges: Mapping[str, ChannelRanges], around: Surroundings
) -> dict[str, float]:
    """Return the loss of each integer format that a layer can take.

    An offer must not depend on the user's options, so this assumes that there is no VNNI.
    """
    if layer.kind == "conv":
        of_result = _result_loss(noise, ranges, around)
        of_input = _convolution_losses(layer, noise, ranges, around.source_group)
        return {name: loss + of_result for name, loss in of_input.items()}
    # A matrix's largest inputs are never clipped, since in a transformer they matter most.
    source = ranges[layer.sources[0]]
    return {
        "static": noise.static_loss(min_max_params(source.low, source.high), SAFE_MAX),
        "smoothed": noise.static_loss(smoothquant_params([noise], source, SAFE_MAX), SAFE_MAX),
        "dynamic": noise.dynamic_loss(source, SAFE_MAX),
    }


def _convolution_losses(
    layer: Layer, noise: NoiseModel, ranges: Mapping[str, ChannelRanges], group: ChannelGroup | None
) -> dict[str, float]:
    """Return the loss of rounding a convolution's weight and input, without divisors and with."""
    source, max_integer = layer.sources[0], max_integer_for(layer, SAFE_MAX)
    if group is None:
        return {"static": noise.static_loss(clipping_params(ranges[source]), max_integer)}
    losses = {}
    for name in ("static", "smoothed"):
        params = group_params(group, ranges, divided=name == "smoothed")
        rounded = source
        if source not in params:  # It only pads or rearranges a tensor that has parameters.
            rounded = next(part.main[-1] for part in group.parts if source in part.tensors)
        inherited = inherited_noise(group, rounded, ranges, params)
        losses[name] = noise.static_loss(params[rounded], max_integer, inherited)
    return losses


def _result_loss(
    noise: NoiseModel, ranges: Mapping[str, ChannelRanges], around: Surroundings
) -> float:
    """Return the least loss of rounding a convolution's result, whichever layer reads it."""
    result = around.rounded_result
    if result is None:
        return 0.0
    if around.result_group:
        params = group_params(around.result_group, ranges)[result]
    else:
        params = clipping_params(ranges[result])
    variances = np.minimum(params.variances, ranges[result].mean_square)
    return float(np.vdot(noise.importance, variances))
