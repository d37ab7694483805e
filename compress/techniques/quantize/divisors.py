"""Choose the divisors of a group's channels, and predict the noise that its tensors then get."""

from collections.abc import Mapping

import numpy as np

from ndspark.compress.analysis.ranges import ChannelRanges
from ndspark.compress.techniques.quantize.activations import (
    UINT8_MAX,
    QuantisationParams,
    clipping_params,
    min_max_params,
)
from ndspark.compress.techniques.quantize.channel_groups import ChannelGroup, SharedDivisors

# A divisor is this power of its channel's peak. A depthwise reader takes up any divisors without
# loss, so it only leaves some room for channels that were quiet on the rows. For other readers,
# all the unevenness that leaves the tensor goes into their weights.
_DEPTHWISE_STRENGTH = 0.9
_DENSE_STRENGTH = 0.6
_MIN_RELATIVE_PEAK = 1 / 64
# The channels share a zero point. These ratios of the range above it to that below it are tried.
_ASYMMETRIES = (1, 2, 4, 8)

Ranges = Mapping[str, ChannelRanges]  # by tensor


def group_params(
    group: ChannelGroup, ranges: Ranges, *, divided: bool = True
) -> dict[str, QuantisationParams]:
    """Return the parameters of a group's calibrated tensors, with divisors or without."""
    params = {}
    divisors = [_divisors(part, ranges) if divided else None for part in group.parts]
    for part, its_divisors in zip(group.parts, divisors, strict=True):
        for tensor, floor in part.floors.items():
            params[tensor] = clipping_params(ranges[tensor], its_divisors, floor)
    if group.gate:
        before, after = divisors
        ratios = None if before is None or after is None else after / before
        gate = ranges[group.gate]
        params[group.gate] = min_max_params(gate.low, gate.high, ratios)
    return params


def _divisors(part: SharedDivisors, ranges: Ranges) -> np.ndarray:
    """Return a divisor for each channel. The largest is 1."""
    relative_peaks = [
        _relative_peaks(np.maximum(ranges[tensor].low, part.floors[tensor]), ranges[tensor].high)
        for tensor in part.main
    ]
    is_free = all(layer.is_depthwise for layer in part.readers)
    strength = _DEPTHWISE_STRENGTH if is_free else _DENSE_STRENGTH
    divisors = np.maximum(np.max(relative_peaks, axis=0), _MIN_RELATIVE_PEAK) ** strength
    # A gated activation multiplies by the divisors in integers, so they must be exact in 8 bits.
    return (np.ceil(divisors * UINT8_MAX) / UINT8_MAX).astype(np.float32)


def _relative_peaks(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the share of the widest range that each channel needs, around one zero point."""
    smallest = (high - low).max() * _MIN_RELATIVE_PEAK
    if not smallest > 0:
        return np.ones_like(high)
    peaks = [np.maximum(high, -ratio * low) for ratio in _ASYMMETRIES]
    log_widths = [
        np.log(np.maximum(peak * (1 + 1 / ratio), smallest)).mean()
        for peak, ratio in zip(peaks, _ASYMMETRIES, strict=True)
    ]
    best = peaks[np.argmin(log_widths)]
    return best / best.max()


def inherited_noise(
    group: ChannelGroup, tensor: str, ranges: Ranges, params: Mapping[str, QuantisationParams]
) -> np.ndarray:
    """Return the variance that rounding a group's earlier tensors leaves in a tensor's channels.

    On its way, the noise is taken to shrink as much as its channel does.
    """
    mean_square = ranges[tensor].mean_square
    variances = np.zeros_like(mean_square)
    for earlier in (name for part in group.parts for name in part.main):
        if earlier == tensor:
            break
        gains = np.minimum(mean_square / (ranges[earlier].mean_square + 1e-30), 1)
        variances += gains * params[earlier].variances
    return variances
