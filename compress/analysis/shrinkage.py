"""Find by cross-validation how far sums over the rows can be trusted. Arrays in, arrays out.

The number of positions does not say how many samples really count. Most of the weight may lie on
the class token, a picture's pixels resemble each other, and so do its crops. A whole row may then
be worth only one sample. So the rows are summed in two halves, and each checks the other.

- An influence from too few samples has directions that none of them reached, and those look free.
  `unseen_shares` says how strong one half finds the directions that the other finds weakest.
- A regression on too few samples learns them by heart. `choose_ridge` finds the ridge with which
  the fit to one half does best on the other.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

_WEAK_VARIANCE = 0.05  # A direction is weak if it has less than about this share of the mean.

# These are shares of the inputs' variances. The last leaves a weight almost as it was.
_RIDGES = (0.0, 0.05, 0.2, 0.8, 3.2, 12.8, 51.2, 1000.0)
_VALIDATED_OUTPUTS = 128  # So many of a layer's outputs are enough to choose its ridge.


class LeastSquares(NamedTuple):
    """The moments from which some targets are regressed on some inputs."""

    covariance: np.ndarray  # (groups, inputs, inputs)
    cross_covariance: np.ndarray  # (groups, targets, inputs)

    def solve(self, ridge: float) -> np.ndarray:
        """Return the coefficients, once each input's variance is enlarged by the share `ridge`."""
        coefficients = []
        for covariance, cross in zip(self.covariance, self.cross_covariance, strict=True):
            ridged = covariance.copy()
            np.fill_diagonal(ridged, np.diagonal(covariance) * (1 + ridge))
            cholesky = scipy.linalg.cho_factor(ridged.T, overwrite_a=True)
            coefficients.append(scipy.linalg.cho_solve(cholesky, cross.T, check_finite=False).T)
        return np.stack(coefficients)

    def explained_by(self, coefficients: np.ndarray) -> float:
        """Return by how much these coefficients lower the targets' squared error."""
        gains = coefficients * (2 * self.cross_covariance - coefficients @ self.covariance)
        return float(gains.sum(dtype=np.float64))

    def of_some_targets(self) -> "LeastSquares":
        step = max(self.cross_covariance.shape[1] // _VALIDATED_OUTPUTS, 1)
        return LeastSquares(self.covariance, np.ascontiguousarray(self.cross_covariance[:, ::step]))


def choose_ridge(fitted: LeastSquares, held_out: LeastSquares) -> float:
    """Raise the ridge for as long as the fit to one half explains more of the other."""
    fitted, held_out = fitted.of_some_targets(), held_out.of_some_targets()
    best_ridge, most_explained = 0.0, -np.inf
    for ridge in _RIDGES:
        explained = held_out.explained_by(fitted.solve(ridge))
        if explained <= most_explained:
            break
        best_ridge, most_explained = ridge, explained
    return best_ridge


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
