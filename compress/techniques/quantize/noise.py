"""Predict what quantising a layer loses, and use that to choose SmoothQuant's strength.

Rounding to multiples of `scale` adds noise with a variance of `scale**2 / 12`. All such errors are
taken to be independent, so that their effects on the layer's outputs simply add up.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.analysis.moments_collector import overflow_error
from ndspark.compress.analysis.ranges import ChannelRanges
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize.activations import QuantisationParams, min_max_params
from ndspark.compress.techniques.quantize.rounding import INT8_MAX, channel_scales

_LEFT_BY_GPTQ = 0.5  # GPTQ cancels about half of the loss of rounding the weights.
# At a strength of 0 nothing is smoothed, and at 1 all the channels get the same peak.
_SMOOTHING_STRENGTHS = (0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class NoiseModel:
    """Turns the variance of rounding errors in one layer into loss."""

    weight: np.ndarray  # (groups, outputs, taps, inputs)
    importance: np.ndarray  # (groups, outputs): the loss for each unit of an output's squared error
    mean_squares: np.ndarray  # (groups, inputs): of each input channel

    @classmethod
    def of(
        cls, layer: Layer, weight: np.ndarray, ranges: ChannelRanges | None, importance: np.ndarray
    ) -> "NoiseModel":
        """Build a layer's model. If its input's channels were not measured, they count alike."""
        shape = (layer.groups, layer.inputs)
        if ranges is None or ranges.mean_square.size != layer.groups * layer.inputs:
            return cls(weight, importance, np.full(shape, 1 / layer.inputs, np.float32))
        if not np.isfinite(ranges.mean_square).all():
            raise overflow_error(layer)
        return cls(weight, importance, ranges.mean_square.reshape(shape))

    @property
    def whole_loss(self) -> float:
        """The loss if the layer's whole output were lost."""
        return float(np.vdot(self._input_importance, self.mean_squares))

    def weight_loss(self, max_integer: int, smoothing: np.ndarray | None = None) -> float:
        """Return the loss of rounding each weight to the nearest integer."""
        groups, outputs, taps, _ = self.weight.shape
        divisors = self._by_group(1.0 if smoothing is None else smoothing)
        smoothed_weight = (self.weight * divisors[:, None, None]).reshape(groups, outputs, -1)
        variances = channel_scales(smoothed_weight, max_integer) ** 2 / 12  # (groups, outputs)
        patch_energy = taps * (self.mean_squares / divisors**2).sum(axis=1, keepdims=True)
        return float(np.vdot(self.importance, variances * patch_energy))

    def static_loss(
        self, params: QuantisationParams, max_integer: int, inherited: np.ndarray | float = 0.0
    ) -> float:
        """Return the loss of integer arithmetic, with these parameters for the input.

        `inherited` is the variance of the noise that each input channel already has.
        """
        weight_loss = self.weight_loss(max_integer, params.smoothing)
        return self._input_loss(params.variances + inherited) + _LEFT_BY_GPTQ * weight_loss

    def dynamic_loss(self, ranges: ChannelRanges, max_integer: int) -> float:
        """Return the loss of integer arithmetic, where each position's peak sets its own scale."""
        variance = ranges.mean_square_peak / INT8_MAX**2 / 12
        return self._input_loss(variance) + _LEFT_BY_GPTQ * self.weight_loss(max_integer)

    def _input_loss(self, variances: np.ndarray | float) -> float:
        # A channel that is so small that it rounds to zero loses no more than itself.
        errors = np.minimum(self._by_group(variances), self.mean_squares)
        return float(np.vdot(self._input_importance, errors))

    def _by_group(self, values: np.ndarray | float) -> np.ndarray:
        """Lay out a value for each input channel, or one for all, as `(groups, inputs)`."""
        by_channel = np.broadcast_to(np.asarray(values, np.float32), self.mean_squares.size)
        return by_channel.reshape(self.mean_squares.shape)

    @functools.cached_property
    def _input_importance(self) -> np.ndarray:
        """The loss for each unit of an input channel's squared error, `(groups, inputs)`."""
        return np.einsum(
            "go,goti,goti->gi", self.importance, self.weight, self.weight, optimize=True
        )


def smoothquant_params(
    readers: Sequence[NoiseModel], ranges: ChannelRanges, max_integer: int
) -> QuantisationParams:
    """Return a tensor's parameters by SmoothQuant (Xiao et al., 2023), for the matrices reading it.

    Each channel is divided by a power of its peak, and its weights are multiplied by the same. That
    moves part of the largest channels' range into the weights. The power, or strength, is the one
    that is expected to lose least.
    """
    peaks = np.maximum(ranges.high, -ranges.low)
    # A channel that was quiet on these rows may not be so on others, so leave it some room.
    min_peak = np.median(peaks) / 2 + 1e-6 * peaks.max() + 1e-20
    peaks = np.maximum(peaks, min_peak)
    second_peaks = np.maximum(ranges.second_peak, min_peak)

    tried = []
    for strength in _SMOOTHING_STRENGTHS:
        smoothing = (peaks / np.median(peaks)) ** strength
        # Strong smoothing leaves each channel little room, and so clips the neurons that few rows
        # excite. To estimate that, find the limit that a channel would have got without its highest
        # row, and see how far that row exceeds it.
        limits = peaks.max() * (second_peaks / peaks.max()) ** strength
        excess = np.maximum(peaks - limits, 0)
        params = min_max_params(ranges.low, ranges.high, smoothing)
        tried.append(replace(params, clipping_error=excess**2 * ranges.peak_share))

    def total_loss(params: QuantisationParams) -> float:
        return sum(reader.static_loss(params, max_integer) for reader in readers)

    return min(tried, key=total_loss)
