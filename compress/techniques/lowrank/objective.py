"""The error of a product of factors against a whitened weight, and how to minimise it.

The error of a product `W` against the target `T` is `trace((W - T) C (W - T)')`, where `C` is the
covariance that whitening leaves. Alternating least squares would improve one factor at a time, and
needs many rounds. Here all the factors move at once by L-BFGS, which its steps precondition.

A list of factors holds the input factor, the core and perhaps the output factor: see `filters`.
"""

import numpy as np

from ndspark.compress.techniques.lowrank import lbfgs
from ndspark.compress.techniques.lowrank.filters import (
    FilterStructure,
    Preconditioner,
    damped_inverse,
)

_NEGLIGIBLE_ERROR = 1e-9  # as a share of the target's energy


class FactorObjective:
    """A whitened weight to approximate, and the covariance that weighs its errors.

    Attributes:
        target: The weight, `(groups, outputs, patch)`.
        covariance: `(groups, patch, patch)`, or None for the identity.
        weighted_target: The target times the covariance.
        energy: The error of a product that is all zero.
    """

    def __init__(self, target: np.ndarray, covariance: np.ndarray | None) -> None:
        self.target = target
        self.covariance = covariance
        self.weighted_target = self._times_covariance(target)
        self.energy = max(float(np.vdot(self.weighted_target, target)), 1e-30)

    def evaluate(
        self, structure: FilterStructure, factors: list[np.ndarray], ridge: float
    ) -> tuple[float, list[np.ndarray]]:
        """Return half the error, and the gradient of that for each factor.

        With an output factor, the product is a sum of one term for each filter. `ridge` penalises
        the terms' squared norms, since large terms that cancel each other would magnify the
        rounding errors of float16 and int8.
        """
        input_factor, core = factors[:2]
        filters = structure.filters(input_factor, core)
        if len(factors) == 2:
            gradient = self._times_covariance(filters) - self.weighted_target
            error = float(np.vdot(gradient, filters - self.target))
            return error / 2, structure.gradients(input_factor, core, gradient)

        output_factor = factors[2]
        _, outputs, filter_count = output_factor.shape
        product = output_factor @ filters
        if filter_count < outputs:  # The result is the same either way, and fewer rows cost less.
            gradient = output_factor @ self._times_covariance(filters) - self.weighted_target
        else:
            gradient = self._times_covariance(product) - self.weighted_target
        error = float(np.vdot(gradient, product - self.target))

        column_squares = (output_factor**2).sum(axis=1)  # (groups, filters)
        filter_squares = np.vecdot(filters, filters)  # (groups, filters)
        error += ridge * float(np.vdot(column_squares, filter_squares))
        filter_gradient = output_factor.mT @ gradient + ridge * column_squares[..., None] * filters
        output_gradient = gradient @ filters.mT + ridge * filter_squares[:, None] * output_factor
        gradients = structure.gradients(input_factor, core, filter_gradient)
        return error / 2, [*gradients, output_gradient]

    def _times_covariance(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.covariance is None else rows @ self.covariance


def refine_factors(
    objective: FactorObjective,
    structure: FilterStructure,
    start: list[np.ndarray],
    max_steps: int,
    ridge: float,
) -> tuple[list[np.ndarray], float]:
    """Improve the factors. Return them, and their error as a share of the target's energy."""
    ends = np.cumsum([factor.size for factor in start])

    def to_vector(factors: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([factor.ravel() for factor in factors])

    def to_factors(vector: np.ndarray) -> list[np.ndarray]:
        return [
            vector[end - factor.size : end].reshape(factor.shape)
            for factor, end in zip(start, ends, strict=True)
        ]

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        half_error, gradients = objective.evaluate(structure, to_factors(point), ridge)
        return half_error, to_vector(gradients)

    def preconditioner_at(point: np.ndarray) -> lbfgs.Precondition:
        precondition = _als_preconditioner(structure, to_factors(point))
        return lambda gradient: to_vector(precondition(to_factors(gradient)))

    negligible = _NEGLIGIBLE_ERROR * objective.energy
    point, half_error = lbfgs.minimise(
        evaluate, preconditioner_at, to_vector(start), max_steps, negligible
    )
    return to_factors(point), max(2 * half_error / objective.energy, 0.0)


def _als_preconditioner(structure: FilterStructure, factors: list[np.ndarray]) -> Preconditioner:
    """Return what turns each factor's gradient into its step in alternating least squares."""
    input_factor, core = factors[:2]
    if len(factors) == 2:
        return structure.preconditioner(input_factor, core, None)
    output_factor = factors[2]
    first_two = structure.preconditioner(input_factor, core, output_factor.mT @ output_factor)
    filters = structure.filters(input_factor, core)
    inverse_filter_gram = damped_inverse(filters @ filters.mT)
    return lambda gradients: [*first_two(gradients[:2]), gradients[2] @ inverse_filter_gram]
