"""Fit a map from a small picture's pooled features to the full picture's. Arrays in, arrays out.

An object fills more of a small feature map's few positions, or less, so each pooled channel gets
another mean and spread. Left alone, that makes a classifier too sure of itself, or biased.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

_PRIOR_ROWS = 4  # A channel's variance is drawn toward the mean one, as if by so many more rows.


class Correction(NamedTuple):
    """Maps `(rows, channels)` features to `features * scale + shift`."""

    scale: np.ndarray
    shift: np.ndarray


def match_moments(small: np.ndarray, full: np.ndarray) -> Correction:
    """Return what gives each channel of `small` the mean and the variance that it has in `full`."""
    small_variance, full_variance = (
        variance + variance.mean() * _PRIOR_ROWS / len(small) + 1e-30
        for variance in (small.var(axis=0), full.var(axis=0))
    )
    scale = np.sqrt(full_variance / small_variance)
    return Correction(scale, full.mean(axis=0) - scale * small.mean(axis=0))


def refit_head(
    weight: np.ndarray, small: np.ndarray, full: np.ndarray, *, has_bias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a dense layer's new `(outputs, channels)` weight, and what to add to its bias.

    The moments are matched first. A ridge regression then removes some of the error that remains,
    with a penalty that is as strong as one row for each channel.
    """
    scaled = weight * match_moments(small, full).scale
    inputs, errors = small, full @ weight.T - small @ scaled.T
    if has_bias:
        inputs, errors = inputs - inputs.mean(axis=0), errors - errors.mean(axis=0)
    # This is the dual form, which solves for one unknown a row, since rows are the fewer.
    gram = inputs @ inputs.T
    gram[np.diag_indices_from(gram)] += np.trace(gram) / len(gram) + 1e-30
    fitted = scaled + scipy.linalg.solve(gram, errors, assume_a="pos").T @ inputs
    return fitted, weight @ full.mean(axis=0) - fitted @ small.mean(axis=0)
