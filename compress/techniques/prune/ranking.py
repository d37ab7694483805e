"""Order units by what their removal costs once the others make up for it. Arrays in, arrays out.

This is the optimal brain surgeon (Hassibi and Stork, 1993), applied to groups of a layer's inputs.
Let `W` be the weight, `(inputs, outputs)`, and `P` the inverse of the inputs' covariance, which is
called their precision matrix. If the inputs `u` are removed and the rest are refitted:

- the squared error of the output grows by `trace(W[u]' inv(P[u, u]) W[u])`,
- `W` becomes `W - P[:, u] inv(P[u, u]) W[u]`,
- `P` becomes `P - P[:, u] inv(P[u, u]) P[u]`.

So a unit that the others predict is cheap however large it is, and stops being cheap when they go.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg

_MAX_FLOAT64_INPUTS = 1024  # A larger covariance is inverted in float32, to save time.
_COMPACT_BELOW = 0.75  # When fewer of the inputs than this remain, the matrices drop the others.
_UPDATED_ROWS = 256  # So many rows are updated at once, to avoid a large temporary array.
_COUNT_RATIO = 0.96  # Each number of units to try is about 4% below the one before.


class BrainSurgeon:
    """Follows one layer that reads a group of units, while the units are removed.

    `weight` is `(outputs, inputs)`, scaled so that the squared error of its output is loss.
    `covariance` is `(inputs, inputs)`. `unit_inputs` is `(units, inputs of each unit)`, and holds
    the indices of the inputs that belong to each unit.
    """

    def __init__(self, weight: np.ndarray, covariance: np.ndarray, unit_inputs: np.ndarray) -> None:
        dtype = np.float64 if len(covariance) <= _MAX_FLOAT64_INPUTS else np.float32
        # Scaling every input to a variance of 1 makes the inversion more accurate.
        deviations = np.sqrt(np.diagonal(covariance)).astype(dtype)
        correlation = covariance / deviations / deviations[:, None]
        self._precision = _invert_positive_definite(correlation)
        self._weight = np.ascontiguousarray((weight * deviations).T)  # (inputs, outputs)
        self._unit_inputs = unit_inputs.copy()
        self._remains = np.ones(len(deviations), bool)  # for each input

    def removal_costs(self, units: np.ndarray) -> np.ndarray:
        """Return what it would cost now to remove each of these units alone."""
        inputs = self._unit_inputs[units]  # (units, n)
        precisions = self._precision[inputs[:, :, None], inputs[:, None]]  # (units, n, n)
        weights = self._weight[inputs]  # (units, n, outputs)
        if inputs.shape[1] == 1:  # A division does the work of the slower solver.
            squares = np.vecdot(weights[:, 0], weights[:, 0])
            return squares / np.maximum(precisions[:, 0, 0], 1e-6)
        return np.einsum("uii->u", np.linalg.solve(precisions, weights @ weights.mT))

    def remove(self, units: np.ndarray) -> float:
        """Remove these units together, refit the rest, and return what that costs."""
        inputs = self._unit_inputs[units].ravel()
        precision_rows = self._precision[inputs]  # P[u]
        removed_weight = self._weight[inputs]  # W[u]
        inverse = np.linalg.inv(precision_rows[:, inputs].astype(np.float64))  # inv(P[u, u])
        inverse = inverse.astype(precision_rows.dtype)
        solved_weight = inverse @ removed_weight
        _subtract_product(self._weight, precision_rows.T, solved_weight)
        _subtract_product(self._precision, precision_rows.T, inverse @ precision_rows)
        self._remains[inputs] = False
        if self._remains.mean() < _COMPACT_BELOW:
            self._compact()
        return max(float(np.vdot(solved_weight, removed_weight)), 0.0)

    def _compact(self) -> None:
        """Drop the removed inputs from the matrices, so that later steps take less time."""
        kept = np.flatnonzero(self._remains)
        new_indices = np.maximum(np.cumsum(self._remains) - 1, 0)
        self._unit_inputs = new_indices[self._unit_inputs]
        self._precision = self._precision.take(kept, 0).take(kept, 1)
        self._weight = self._weight[kept]
        self._remains = self._remains[kept]


def _invert_positive_definite(matrix: np.ndarray) -> np.ndarray:
    """Invert a matrix by its Cholesky factor, which takes half the work of a general inverse.

    `scipy.linalg.inv` can do the same only from SciPy 1.17 on.
    """
    factor = scipy.linalg.cholesky(matrix)
    invert = scipy.linalg.get_lapack_funcs("potri", (factor,))
    upper_triangle, _ = invert(factor, overwrite_c=True)
    inverse = np.ascontiguousarray(upper_triangle.T)
    inverse += np.tril(inverse, -1).T
    return inverse


def _subtract_product(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Do `total -= left @ right`, with no temporary array as large as `total`."""
    for start in range(0, len(total), _UPDATED_ROWS):
        rows = slice(start, start + _UPDATED_ROWS)
        total[rows] -= left[rows] @ right


def rank_units(
    surgeons: Sequence[BrainSurgeon], unit_count: int, kept_counts: Sequence[int]
) -> tuple[list[int], list[float]]:
    """Remove the cheapest units until each of the falling `kept_counts` is reached in turn.

    There is one surgeon for each layer that reads the units, and their costs add up. Return all the
    units in the order of their removal, and the total loss at each of the counts.
    """
    remaining = np.arange(unit_count)
    order: list[int] = []
    losses = []
    loss = 0.0
    for kept_count in kept_counts:
        costs = np.sum([surgeon.removal_costs(remaining) for surgeon in surgeons], axis=0)
        cheapest = remaining[np.argsort(costs, kind="stable")[: len(remaining) - kept_count]]
        loss += sum(surgeon.remove(cheapest) for surgeon in surgeons)
        losses.append(loss)
        order += cheapest.tolist()
        remaining = np.setdiff1d(remaining, cheapest)
    return order + remaining.tolist(), losses


def counts_to_try(unit_count: int, channels_per_unit: int, is_convolution: bool) -> list[int]:
    """Return the numbers of units that are worth keeping, from just below all of them down to 1."""
    counts = []
    count = unit_count
    while count > 1:
        channel_multiple = _channel_multiple(count * channels_per_unit, is_convolution)
        multiple = max(channel_multiple // channels_per_unit, 1)
        fewer = min(count - 1, round(count * _COUNT_RATIO))
        count = max(fewer // multiple * multiple, 1)
        counts.append(count)
    return counts


def _channel_multiple(channels: int, is_convolution: bool) -> int:
    """Return what a layer's number of channels should be a multiple of, for fast kernels."""
    if channels > 256:
        return 16
    if is_convolution and channels > 8:
        return 4
    return 1


def refit_without(weight: np.ndarray, covariance: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """Return the least-squares fit to a weight, `(outputs, inputs)`, with zeros at `removed`."""
    kept = np.setdiff1d(np.arange(len(covariance)), removed)
    fitted = np.zeros_like(weight)
    if len(kept):
        with_all = covariance[kept]  # (kept inputs, inputs)
        solved = scipy.linalg.solve(with_all[:, kept], with_all @ weight.T, assume_a="pos")
        fitted[:, kept] = solved.T
    return fitted
