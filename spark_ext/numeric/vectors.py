"""Cosine similarity and L2 normalisation, in float64, for vectors of any magnitude."""

import numpy as np
from numpy.typing import ArrayLike

# Two squared lengths in this range can be multiplied in float64 without overflow or underflow.
_MIN_SQUARED_LENGTH = 1e-150
_MAX_SQUARED_LENGTH = 1e150


def cosine(first: ArrayLike, second: ArrayLike, *, both_zero: float = 0.0) -> np.ndarray:
    """Return the cosine similarity of corresponding vectors: (..., n), (..., n) -> (...).

    The result lies from -1 to 1, or is NaN where a vector holds a NaN or an infinity. A vector of
    zeros has no direction: it gives 0 beside any other vector, and `both_zero` beside another
    vector of zeros.

    To compare two models' logits, of which some are masked by minus infinity, zero those first,
    and count two vectors of zeros as equal:

        finite = np.isfinite(baseline)
        cosine(np.where(finite, baseline, 0), np.where(finite, candidate, 0), both_zero=1)
    """
    with np.errstate(over="ignore", invalid="ignore"):
        first, first_squared = _with_squared_lengths(first)
        second, second_squared = _with_squared_lengths(second)
        lengths = np.sqrt(first_squared * second_squared)
        result = np.where(first_squared + second_squared == 0, float(both_zero), 0.0)
        np.divide(np.vecdot(first, second), lengths, out=result, where=lengths != 0)
    return result.clip(-1, 1)


def l2_normalize(vectors: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the vectors along `axis`, scaled to a length of 1. A vector of zeros stays zeros."""
    scaled = _divide_by_largest(vectors.astype(np.float64), axis)
    lengths = np.linalg.norm(scaled, axis=axis, keepdims=True)
    return scaled / np.where(lengths == 0, 1, lengths)


def _divide_by_largest(vectors: np.ndarray, axis: int) -> np.ndarray:
    """Scale each vector so that its largest magnitude is 1, which makes it safe to square."""
    largest = np.abs(vectors).max(axis, keepdims=True, initial=0)
    return vectors / np.where(largest == 0, 1, largest)


def _with_squared_lengths(vectors: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return float64 vectors of the same directions, and their squared lengths.

    Scaling takes several more passes over the data, so only the vectors that need it are scaled.
    """
    floats = np.asarray(vectors, np.float64)
    squared = np.asarray(np.vecdot(floats, floats))
    extreme = (squared < _MIN_SQUARED_LENGTH) | (squared > _MAX_SQUARED_LENGTH)
    if extreme.any():
        scaled = _divide_by_largest(floats[extreme], axis=-1)
        floats = floats.copy()  # it may be the caller's own array
        floats[extreme] = scaled
        squared[extreme] = np.vecdot(scaled, scaled)
    return floats, squared
