"""Find by cross-validation how far a covariance matrix can be trusted. Arrays in, arrays out.

A matrix from too few samples has directions that none of them reached, and those look free. The
number of positions does not show when that happens. Most of a gradient may lie on the class token,
or be the same at all the pixels that are pooled, and then a whole row is only one sample. So one
half of the rows names its weakest directions, and the other half says how strong they really are.
"""

import numpy as np
import scipy.linalg

_WEAK_VARIANCE = 0.05  # A direction is weak if it has less than about this share of the mean.


def unseen_shares(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for each group, how much variance the other half adds in a half's weak directions.

    Both are `(groups, width, width)` sums of outer products. The result is relative to the variance
    of the channels. It is near 0 if the halves agree, and near 1 if they share only their diagonal.
    """
    return np.array([_unseen_share(*pair) for pair in zip(first, second, strict=True)], np.float32)


def _unseen_share(first: np.ndarray, second: np.ndarray) -> float:
    traces = np.trace(first), np.trace(second)
    if not all(traces):
        return 0.0
    first, second = first / traces[0], second / traces[1]
    variances = (np.diagonal(first) + np.diagonal(second)) / 2
    live = np.flatnonzero(variances > 1e-6 / len(variances))
    scales = variances[live] ** -0.5
    first, second = (
        half[np.ix_(live, live)] * scales * scales[:, None] for half in (first, second)
    )
    share = (_surprise(first, second) + _surprise(second, first)) / 2
    return float(np.clip(share, 0, 1))


def _surprise(seen: np.ndarray, held_out: np.ndarray) -> float:
    """Return the mean gap between the two, over directions that are weighted by their weakness."""
    damped = seen + _WEAK_VARIANCE * np.eye(len(seen), dtype=seen.dtype)
    factor = scipy.linalg.cholesky(damped, overwrite_a=True, check_finite=False)
    invert = scipy.linalg.get_lapack_funcs("potri", (factor,))
    upper, _ = invert(factor, overwrite_c=True)  # This is the upper triangle of the inverse.
    gap = held_out - seen
    return (2 * np.vdot(upper.T, gap) - np.diagonal(upper) @ np.diagonal(gap)) / np.trace(upper)


def shrink_to_diagonal(matrix: np.ndarray, shares: np.ndarray) -> None:
    """Take each group's share off the entries beside its diagonal, in place."""
    diagonal = np.einsum("gii->gi", matrix)  # This is a view.
    variances = diagonal.copy()
    matrix *= 1 - shares[:, None, None]
    diagonal[...] = variances
