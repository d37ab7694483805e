"""The range and the size of each channel of a tensor, which decide its quantisation scales."""

import numpy as np

from ndspark.compress.graph import patches

_SAMPLED_VALUES_PER_BATCH = 2**14


class ChannelRanges:
    """Running statistics of one tensor, without its padding.

    `axis` is that of the channels. With None, the whole tensor is one channel. A *peak* is a
    largest absolute value. Peaks are collected only if the axis is -1, as for a matrix's input.

    Attributes:
        low: Each channel's smallest value, or zero if that is less.
        high: Each channel's largest value, or zero if that is more.
        mean_square: Each channel's mean square.
        mean_square_peak: The mean square of each position's peak over its channels.
    """

    def __init__(self, axis: int | None) -> None:
        self.low = self.high = self.mean_square = np.zeros(1, np.float32)
        self.mean_square_peak = 0.0
        self._axis = axis
        self._positions = 0
        self._samples: list[np.ndarray] = []
        self._sample_channels: list[np.ndarray] = []
        self._rows = 0
        # For each channel, its peaks in the two rows where they are highest, in rising order.
        self._top_row_peaks = np.zeros((0, 1), np.float32)

    def add(self, tensor: np.ndarray, mask: np.ndarray) -> None:
        """Add one batch."""
        values = tensor[..., None] if self._axis is None else np.moveaxis(tensor, self._axis, -1)
        values = np.atleast_2d(values)
        unpadded = patches.unpadded_positions(values.shape[:-1], mask)
        has_padding = not unpadded.all()
        if self._axis == -1 and values.size:
            rows = np.where(unpadded[..., None], values, 0) if has_padding else values
            rows = rows.reshape(len(rows), -1, rows.shape[-1])  # (rows, positions, channels)
            self._add_row_peaks(_peaks(rows, axis=1), len(rows))
        if has_padding:
            values = values[unpadded]
        if values.size:
            self._add_positions(values.astype(np.float32, copy=False))

    def merge(self, other: "ChannelRanges") -> "ChannelRanges":
        """Return the statistics of both sets of rows. This one may be changed in place."""
        if not self._positions:
            return other
        if not other._positions:
            return self
        self._positions += other._positions
        share = other._positions / self._positions
        self.low = np.minimum(self.low, other.low)
        self.high = np.maximum(self.high, other.high)
        with np.errstate(over="ignore", invalid="ignore"):
            gap = other.mean_square - self.mean_square
            self.mean_square = self.mean_square + np.float32(share) * gap
        self.mean_square_peak += share * (other.mean_square_peak - self.mean_square_peak)
        self._samples += other._samples
        self._sample_channels += other._sample_channels
        self._add_row_peaks(other._top_row_peaks, other._rows)
        return self

    @property
    def second_peak(self) -> np.ndarray:
        """Each channel's peak, leaving out the row that has its highest.

        The gap between the two suggests how far a new row may exceed the range that was seen.
        """
        return self._top_row_peaks[0] if self._rows else np.maximum(self.high, -self.low)

    @property
    def peak_share(self) -> float:
        """A guess at the share of all positions that lie near the highest row's peak.

        Of that row's `n` positions, it counts the square root of `n`.
        """
        return float(max(self._positions * self._rows, 1) ** -0.5)

    @property
    def sampled_values(self) -> np.ndarray:
        """A random sample of the values of all channels."""
        return np.concatenate(self._samples) if self._samples else self.low.copy()

    @property
    def sampled_channels(self) -> np.ndarray:
        """The channel of each of the `sampled_values`."""
        return np.concatenate(self._sample_channels) if self._samples else np.zeros(1, int)

    def _add_positions(self, values: np.ndarray) -> None:
        """Add unpadded values that have their channels last."""
        position_axes = tuple(range(values.ndim - 1))
        self.low = np.minimum(self.low, values.min(axis=position_axes))
        self.high = np.maximum(self.high, values.max(axis=position_axes))
        count = values.size // values.shape[-1]
        self._positions += count
        with np.errstate(over="ignore", invalid="ignore"):
            # `einsum` sums the squares over the positions without making an array of them.
            axes = list(range(values.ndim))
            square_sums = np.einsum(values, axes, values, axes, axes[-1:])
            excess = square_sums - count * self.mean_square
            self.mean_square = self.mean_square + excess / np.float32(self._positions)
            if self._axis == -1:
                peaks = _peaks(values, axis=-1)
                peak_excess = float(np.vdot(peaks, peaks)) - count * self.mean_square_peak
                self.mean_square_peak += peak_excess / self._positions
        random = np.random.default_rng(self._positions)
        chosen = random.integers(values.size, size=_SAMPLED_VALUES_PER_BATCH)
        indices = np.unravel_index(chosen, values.shape)
        self._samples.append(values[indices])
        self._sample_channels.append(indices[-1].astype(np.int32))

    def _add_row_peaks(self, peaks: np.ndarray, rows: int) -> None:
        if self._rows:
            peaks = np.concatenate([self._top_row_peaks, peaks])
        self._top_row_peaks = np.sort(peaks, axis=0)[-2:].astype(np.float32)
        self._rows += rows


def _peaks(values: np.ndarray, axis: int) -> np.ndarray:
    """Return the largest absolute values, without the copy that `abs` would make."""
    return np.maximum(values.max(axis=axis), -values.min(axis=axis))
