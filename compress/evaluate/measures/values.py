"""Measures for outputs whose numbers are the answer, and for those whose meaning is unknown."""

from dataclasses import dataclass, field, replace

import numpy as np

from ndspark.compress.evaluate.measures.base import Measure
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.metrics.kinds.similarity import output_cosine

_FEW_CHANNELS = 16  # Up to so many, each may be a quantity of its own, such as a price.
# These are shares of a channel's mean square. One that varies by less than the first is a constant
# but for float32's rounding, and is taken to vary by the second.
_ROUNDING_VARIANCE, _CONSTANTS_VARIANCE = 1e-10, 1e-5


@dataclass(frozen=True)
class CosineDistance(Measure):
    """One less the mean cosine between each embedding and the reference's."""

    name = "cosine"
    has_one_scale = True

    @property
    def limit(self) -> float:
        return 1.0

    def observe(self, before: Tensors, after: Tensors, batch: Batch) -> np.ndarray:
        old, new = before[self.output], after[self.output]
        counted = unpadded_positions(old.shape[:-1], batch.mask if old.ndim > 2 else batch.real)
        cosines = output_cosine(old[counted].astype(float), new[counted].astype(float))
        return np.array([np.maximum(1 - cosines, 0).sum(), len(cosines)])


@dataclass(frozen=True)
class UnexplainedVariance(Measure):
    """The squared error over the reference's variance, which is the drop in R² against it.

    Each channel is taken on its own scale, so that large values cannot hide the loss of small ones.
    """

    channel_axis: int | None
    allowed_points: float
    judges_worst_channel: bool  # Where the channels are many, their mean counts anyway.
    # The sums of some other rows. With them, a variance is known however few rows are judged.
    known_sums: np.ndarray | None = field(default=None, compare=False)

    name = "explained variance"
    collapse_points = 90.0

    @property
    def limit(self) -> float:
        return self.allowed_points

    def fitted(self, answers: list[tuple[Tensors, Batch]]) -> "UnexplainedVariance":
        sums = [self.observe(tensors, tensors, batch) for tensors, batch in answers]
        return replace(self, known_sums=np.sum(sums, axis=0))

    def observe(self, before: Tensors, after: Tensors, batch: Batch) -> np.ndarray:
        """Return each channel's count, sum, sum of squares and squared error, `(4, channels)`."""
        old, new = before[self.output], after[self.output]
        by_row = old.ndim <= 2 and self.channel_axis is not None
        counted = unpadded_positions(old.shape, batch.real if by_row else batch.mask)
        counted = counted & np.isfinite(old)
        old, new = (np.where(counted, values, 0).astype(float) for values in (old, new))
        other_axes = tuple(axis for axis in range(old.ndim) if axis != self.channel_axis)
        sums = [values.sum(other_axes) for values in (counted, old, old**2, (new - old) ** 2)]
        return np.array(sums, float).reshape(4, -1)

    def points(self, sums: np.ndarray) -> float:
        shares = np.minimum(self._unexplained_shares(sums), 1)
        by_worst = self.judges_worst_channel and len(shares) <= _FEW_CHANNELS
        return float(100 * (shares.max() if by_worst else shares.mean()))

    def _unexplained_shares(self, sums: np.ndarray) -> np.ndarray:
        squared_errors = sums[3] / np.maximum(sums[0], 1)
        counts, totals, squares, _ = sums if self.known_sums is None else sums + self.known_sums
        means, mean_squares = totals / np.maximum(counts, 1), squares / np.maximum(counts, 1)
        variances = mean_squares - means**2
        is_constant = variances <= _ROUNDING_VARIANCE * mean_squares
        variances = np.where(is_constant, _CONSTANTS_VARIANCE * mean_squares, variances)
        if len(variances) > _FEW_CHANNELS:  # Among many features, some are all but unused.
            variances = np.maximum(variances, np.median(variances))
        # A channel that is always zero has no scale of its own.
        variances = np.where(variances > 0, variances, variances.mean())
        return np.where(squared_errors == 0, 0, squared_errors / variances)
