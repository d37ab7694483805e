"""The range and the size of each channel of a tensor."""

import numpy as np

from ndspark.compress.graph import patches

_SAMPLED = 2**14  # values of each batch


class ChannelRanges:
    """Gathers `low`, `high` and the mean `square` of each channel, padding left out."""

    def __init__(self, axis: int | None) -> None:
        self._axis, self._count = axis, 0  # with no axis, the tensor is one channel
        self.low = self.high = self.mean_square = np.zeros(1, np.float32)
        self.mean_square_peak = (
            0.0  # the mean square of each position's largest value, if channels come last
        )
        self._sampled: list[np.ndarray] = []
        self._rows, self._tops = 0, np.zeros((0, 1), np.float32)  # the two largest rows' peaks

    def add(self, tensor: np.ndarray, mask: np.ndarray) -> None:
        values = tensor[..., None] if self._axis is None else np.moveaxis(tensor, self._axis, -1)
        values = np.atleast_2d(values)
        real = patches.unpadded_positions(values.shape[:-1], mask)
        if self._axis == -1 and values.size:
            rows = values if real.all() else np.where(real[..., None], values, 0)
            rows = rows.reshape(len(rows), -1, rows.shape[-1])
            self._rank(np.maximum(rows.max(axis=1), -rows.min(axis=1)), len(rows))
        if not real.all():
            values = values[real]
        if not values.size:
            return
        values, others = values.astype(np.float32, copy=False), tuple(range(values.ndim - 1))
        self.low = np.minimum(self.low, values.min(axis=others))
        self.high = np.maximum(self.high, values.max(axis=others))
        count = values.size // values.shape[-1]
        self._count += count
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.einsum(values, [*others, 9], values, [*others, 9], [9])
            self.mean_square = self.mean_square + (squares - count * self.mean_square) / np.float32(
                self._count
            )
            if self._axis == -1:
                peaks = np.maximum(values.max(axis=-1), -values.min(axis=-1))
                self.mean_square_peak += (
                    float(np.vdot(peaks, peaks)) - count * self.mean_square_peak
                ) / self._count
        random = np.random.default_rng(self._count)
        self._sampled.append(values.ravel("K")[random.integers(values.size, size=_SAMPLED)])

    def merge(self, other: "ChannelRanges") -> "ChannelRanges":
        """Add what another saw, in place."""
        if not self._count or not other._count:
            return self if self._count else other
        self._count += other._count
        share = other._count / self._count
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        with np.errstate(over="ignore", invalid="ignore"):
            self.mean_square = self.mean_square + np.float32(share) * (
                other.mean_square - self.mean_square
            )
        self.mean_square_peak += share * (other.mean_square_peak - self.mean_square_peak)
        self._sampled += other._sampled
        self._rank(other._tops, other._rows)
        return self

    def _rank(self, peaks: np.ndarray, rows: int) -> None:
        both = np.concatenate([self._tops, peaks]) if self._rows else peaks
        self._rows, self._tops = self._rows + rows, np.sort(both, axis=0)[-2:].astype(np.float32)

    @property
    def second_peak(self) -> np.ndarray:
        """Each channel's peak without the row that holds it. A new row may pass it by as much."""
        return self._tops[0] if self._rows else np.maximum(self.high, -self.low)

    @property
    def peak_share(self) -> float:
        """The share of all positions that lie near one row's peak: the root of that row's."""
        return float(max(self._count * self._rows, 1) ** -0.5)

    @property
    def sampled_values(self) -> np.ndarray:
        """A random sample, from all channels."""
        return np.concatenate(self._sampled or [self.low])
