"""Choose the scale and zero point with which a tensor is rounded to uint8."""

from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.analysis.ranges import ChannelRanges

UINT8_MAX = 255
_CLIPPING_SHARES = np.geomspace(1, 0.25, 9)  # of the largest value, at which clipping is tried


@dataclass(frozen=True)
class QuantisationParams:
    """A tensor is stored as `round(x / smoothing / scale) + zero_point`, clipped to uint8."""

    scale: float
    zero_point: int
    smoothing: np.ndarray | None = None  # (channels,): their divisors, if they have any
    # Each channel's expected squared error, from values of new rows that lie outside the range.
    clipping_error: np.ndarray | float = 0.0

    @property
    def variances(self) -> np.ndarray | float:
        """The expected squared error of each channel's values, or of all alike."""
        smoothing = 1.0 if self.smoothing is None else self.smoothing
        return (self.scale * smoothing) ** 2 / 12 + self.clipping_error


def min_max_params(
    low: np.ndarray, high: np.ndarray, smoothing: np.ndarray | None = None
) -> QuantisationParams:
    """Return the parameters whose range just holds zero, and every channel's `low` and `high`."""
    divisors = 1.0 if smoothing is None else smoothing
    lowest = min(float(np.min(low / divisors)), 0)
    highest = max(float(np.max(high / divisors)), 0)
    scale = max((highest - lowest) / UINT8_MAX, 1e-12)
    return QuantisationParams(scale, round(-lowest / scale), smoothing)


def clipping_params(
    ranges: ChannelRanges, smoothing: np.ndarray | None = None, floor: float = -np.inf
) -> QuantisationParams:
    """Return parameters that clip the rare largest values, if the finer scale is worth that.

    Values below `floor` count as `floor`, for a reader that cannot tell them apart.
    """
    divisors = np.ones_like(ranges.low) if smoothing is None else smoothing
    lowest = (np.maximum(ranges.low, floor) / divisors).min()
    highest = (ranges.high / divisors).max()
    limits = max(-lowest, highest) * _CLIPPING_SHARES
    tried = [
        min_max_params(np.maximum(lowest, -limit), np.minimum(highest, limit)) for limit in limits
    ]
    values = np.maximum(ranges.sampled_values, floor) / divisors[ranges.sampled_channels]
    best = min(tried, key=lambda params: _cubed_error(values, params))
    return replace(best, smoothing=smoothing)


def _cubed_error(values: np.ndarray, params: QuantisationParams) -> float:
    """Sum the cubes of the errors, which punishes clipping more than squares would."""
    scaled = values / np.float32(params.scale)
    rounded = np.clip(np.rint(scaled), -params.zero_point, UINT8_MAX - params.zero_point)
    return float(np.sum(np.abs(rounded - scaled) ** 3, dtype=np.float64)) * params.scale**3
