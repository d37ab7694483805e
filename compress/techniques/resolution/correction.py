"""Fit maps from a small picture's pooled features to the full picture's. Arrays in, arrays out.

An object covers another share of a small feature map, so each pooled channel gets another mean and
spread. Left alone, that makes a classifier too sure of itself, or biased. Features are
`(rows, channels)`.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

_PRIOR_ROWS = 4  # A channel's variance is drawn toward the mean one, as if by so many more rows.
# The one scale that matches the total variance is tried, and these multiples of it.
_SCALE_FACTORS = (0.7, 0.85, 1.0, 1.2)


class Correction(NamedTuple):
    """The map `features * scale + features @ basis.T @ mixing + shift`."""

    scale: np.ndarray
    shift: np.ndarray
    basis: np.ndarray  # (directions, channels). It has no directions if channels are not mixed.
    mixing: np.ndarray  # (directions, channels)

    @classmethod
    def by_channel(cls, scale: np.ndarray, shift: np.ndarray) -> "Correction":
        no_directions = np.zeros((0, len(scale)))
        return cls(scale, shift, no_directions, no_directions)

    def apply(self, features: np.ndarray) -> np.ndarray:
        return features * self.scale + features @ self.basis.T @ self.mixing + self.shift

    def fold_into(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a dense layer's new `(outputs, channels)` weight, and what to add to its bias."""
        return weight * self.scale + weight @ self.mixing.T @ self.basis, weight @ self.shift


def fit_corrections(
    small: np.ndarray, full: np.ndarray, *, may_shift: bool, may_mix: bool
) -> list[Correction]:
    """Return the corrections to choose from, from the simplest on.

    All restore each channel's mean, since a softmax would hide logits that have all moved together.
    The first does no more. Then come one scale for all channels, each channel's own scale, and a
    ridge regression on top of that. The richer ones need more rows, and overfit where a channel
    responds to only a few of them.
    """
    ones, zeros = np.ones(small.shape[1]), np.zeros(small.shape[1])
    small_variance, full_variance = (
        variance + variance.mean() * _PRIOR_ROWS / len(small) + 1e-30
        for variance in (small.var(axis=0), full.var(axis=0))
    )
    common_scale = np.sqrt(full_variance.sum() / small_variance.sum())
    scales = [1.0, *(factor * common_scale for factor in _SCALE_FACTORS)]
    small_mean, full_mean = (one.mean(axis=0) if may_shift else zeros for one in (small, full))
    corrections = [
        Correction.by_channel(scale * ones, full_mean - scale * small_mean) for scale in scales
    ]

    scale = np.sqrt(full_variance / small_variance)
    matched = Correction.by_channel(scale, full_mean - scale * small_mean)
    if not may_mix:
        return [*corrections, matched, matched]
    # The ridge is in its dual form, with one unknown for each row. Its penalty is as strong as one
    # row for each channel.
    basis = small - small_mean
    gram = basis @ basis.T
    gram[np.diag_indices_from(gram)] += np.trace(gram) / len(gram) + 1e-30
    mixing = scipy.linalg.solve(gram, full - matched.apply(small), assume_a="pos")
    shift = matched.shift - small_mean @ basis.T @ mixing
    return [*corrections, matched, Correction(scale, shift, basis, mixing)]
