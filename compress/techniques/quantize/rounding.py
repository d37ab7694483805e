"""Round weights and activations to 8 bits. Arrays in, arrays out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from ndspark.compress.analysis.ranges import ChannelRanges

_TOGETHER = 1200  # inputs whose roundings make up for each other. Time grows with its square
_BLOCK = 64
_DAMPING = 0.01
_STRENGTHS = (0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class Grid:
    """The uint8 grid of a tensor, once each channel is divided by its `smoothing`."""

    step: float = 0.05
    zero: int = 128
    smoothing: np.ndarray | None = None
    clipped: np.ndarray | float = 0.0  # each channel's mean squared loss beyond it, on new rows

    @classmethod
    def spanning(
        cls, low: np.ndarray, high: np.ndarray, smoothing: np.ndarray | None = None
    ) -> "Grid":
        divisor = 1.0 if smoothing is None else smoothing
        least, most = min(float(np.min(low / divisor)), 0), max(float(np.max(high / divisor)), 0)
        step = max((most - least) / 255, 1e-12)
        return cls(step, round(-least / step), smoothing)

    @classmethod
    def clipping(cls, low: np.ndarray, high: np.ndarray, values: np.ndarray) -> "Grid":
        """Give up the rarest large values, where that makes the others finer by more."""

        def error(grid: Grid) -> float:
            steps = values / np.float32(grid.step)
            missed = np.abs(np.clip(np.rint(steps), -grid.zero, 255 - grid.zero) - steps)
            return float(np.sum(missed**3, dtype=np.float64)) * grid.step**3

        least, most = low.min(), high.max()
        limits = max(-least, most) * np.geomspace(1, 0.25, 9)
        grids = (cls.spanning(np.maximum(least, -x), np.minimum(most, x)) for x in limits)
        return min(grids, key=error)


@dataclass(frozen=True)
class Rounded:
    values: np.ndarray  # int8 (groups, outputs, width)
    steps: np.ndarray  # (groups, outputs)

    def restored(self) -> np.ndarray:
        return self.values * self.steps[..., None]


def steps_of(weight: np.ndarray, most: int) -> np.ndarray:
    """Return a step for each output of `(groups, outputs, width)`."""
    peaks = np.maximum(weight.max(axis=2), -weight.min(axis=2))
    return (np.maximum(peaks, 1e-4 * peaks.max() + 1e-20) / most).astype(np.float32)


def nearest(weight: np.ndarray, most: int) -> Rounded:
    steps = steps_of(weight, most)
    return Rounded(np.rint(weight / steps[..., None]).astype(np.int8), steps)


def compensated(weight: np.ndarray, most: int, covariance: np.ndarray, taps: int = 1) -> Rounded:
    """Round one input after another, and let the later ones make up for each error.

    This is GPTQ (Frantar et al., 2022), within sets of channels, the most active input first.
    """
    steps, width = steps_of(weight, most), weight.shape[2]
    values = np.empty(weight.shape, np.int8)
    places = np.arange(width).reshape(taps, -1)
    for group, matrix in enumerate(covariance):
        for part in np.array_split(places, -(-width // _TOGETHER), axis=1):
            at = part.ravel()[np.argsort(-np.diagonal(matrix)[part.ravel()], kind="stable")]
            scaled = (weight[group][:, at] / steps[group][:, None]).T.copy()
            values[group][:, at] = _in_turn(scaled, matrix.take(at, 0).take(at, 1), most).T
    return Rounded(values, steps)


def _in_turn(rows: np.ndarray, covariance: np.ndarray, most: int) -> np.ndarray:
    """Round `(inputs, outputs)` to whole numbers. With `covariance = U U'`, `U` upper triangular,
    each row is aimed at what cancels the errors so far along its column of `U`."""
    diagonal = np.einsum("ii->i", covariance)
    diagonal += _DAMPING * np.median(diagonal) + 1e-3 * diagonal + 1e-20
    upper = scipy.linalg.cholesky(covariance[::-1, ::-1], lower=True)[::-1, ::-1]
    pull, errors = np.ascontiguousarray((upper / np.diagonal(upper)).T), np.zeros_like(rows)
    for start in range(0, len(rows), _BLOCK):
        block = slice(start, start + _BLOCK)
        aims = rows[block] + pull[block, :start] @ errors[:start]
        for index, aim in enumerate(aims, start):
            aim += pull[index, start:index] @ errors[start:index]
            errors[index] = rows[index] - np.minimum(np.maximum(np.rint(aim), -most), most)
    return np.rint(rows - errors)


@dataclass(frozen=True)
class Noise:
    """What rounding one layer costs, as if each error were independent of the others."""

    weight: np.ndarray  # (groups, outputs, taps, inputs)
    importance: np.ndarray  # (groups, outputs): the loss for each unit of squared error
    squares: np.ndarray  # (groups, inputs): the mean square of each input

    @property
    def signal(self) -> float:
        return float(np.vdot(self._reach(), self.squares))

    def _reach(self) -> np.ndarray:
        return np.einsum(
            "go,goti,goti->gi", self.importance, self.weight, self.weight, optimize=True
        )

    def of_inputs(self, variances: np.ndarray | float) -> float:
        """An input that rounds to nothing loses no more than itself."""
        return float(np.vdot(self._reach(), np.minimum(variances, self.squares)))

    def of_weights(self, most: int, smoothing: np.ndarray | float = 1.0) -> float:
        flat = (self.weight * smoothing).reshape(*self.weight.shape[:2], -1)
        energy = self.weight.shape[2] * (self.squares / smoothing**2).sum(axis=1, keepdims=True)
        return float(np.vdot(self.importance, steps_of(flat, most) ** 2 / 12 * energy))

    def on(self, grid: Grid, most: int) -> float:
        """Compensation cancels about half of the weights' part."""
        smoothing = 1.0 if grid.smoothing is None else grid.smoothing
        variances = (grid.step * smoothing) ** 2 / 12 + grid.clipped
        return self.of_inputs(variances) + self.of_weights(most, smoothing) / 2


def smoothed(layers: Sequence[Noise], ranges: ChannelRanges, most: int) -> Grid:
    """Move part of the largest channels' range into the weights of the matrices that read them.

    This is SmoothQuant (Xiao et al., 2023), with the strength that is expected to lose least.
    A strong one clips the neurons that few rows excite. That is estimated by giving each
    channel the range that it would have without its largest row, which then lies beyond it.
    """
    peaks = np.maximum(ranges.high, -ranges.low)
    floor = np.median(peaks) / 2 + 1e-6 * peaks.max() + 1e-20  # room for new rows
    peaks, others = np.maximum(peaks, floor), np.maximum(ranges.second_peak, floor)

    def grid(strength: float) -> Grid:
        smoothing = (peaks / np.median(peaks)) ** strength
        beyond = np.maximum(peaks - peaks.max() * (others / peaks.max()) ** strength, 0)
        whole = Grid.spanning(ranges.low, ranges.high, smoothing)
        return replace(whole, clipped=beyond**2 * ranges.peak_share)

    return min(map(grid, _STRENGTHS), key=lambda one: sum(x.on(one, most) for x in layers))
