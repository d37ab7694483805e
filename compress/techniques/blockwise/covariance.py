"""Factorise the covariance of a layer's inputs once, for GPTQ and for least squares."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from ndspark.compress.analysis.moments import Moments

# This share of the median input's energy is added to every input's. The mean energy would not do,
# since a language model has a few huge channels.
_DAMPING = 0.1


@dataclass(frozen=True)
class FactoredCovariance:
    """A damped covariance as `U U'`, where `U` is upper triangular and the largest input is first.

    An input's *energy* is its entry on the diagonal. Its *residual energy* is the part of that
    which the later inputs cannot predict. After GPTQ, only that part scales its rounding errors.
    """

    order: np.ndarray  # the indices of the inputs, by falling energy
    upper: np.ndarray  # (inputs, inputs), in that order
    damping: np.ndarray  # what was added to each input's energy, in that order

    @classmethod
    def of(cls, covariance: np.ndarray) -> "FactoredCovariance":
        """Factorise a covariance of `(inputs, inputs)`."""
        energies = np.diagonal(covariance)
        order = np.argsort(-energies, kind="stable")
        # The lower Cholesky factor of the reversed matrix, reversed again, is the upper one.
        backward = covariance.take(order[::-1], 0).take(order[::-1], 1)
        diagonal = np.einsum("ii->i", backward)  # This is a view.
        median_energy = np.median(energies[energies > 0]) if energies.any() else 1.0
        damping = _DAMPING * median_energy + 1e-3 * diagonal
        diagonal += damping
        lower = scipy.linalg.cholesky(backward, lower=True, overwrite_a=True, check_finite=False)
        return cls(order, lower[::-1, ::-1], damping[::-1])

    @classmethod
    def from_moments(cls, moments: Moments, *, centred: bool) -> "FactoredCovariance":
        """Factorise a matrix's moments: about the mean if a bias takes that up, or about zero."""
        assert moments.scatter is not None
        # Moments have a first axis for a convolution's groups, and a matrix has one group.
        covariance = moments.scatter[0] / np.float32(moments.total_weight)
        if not centred:
            covariance = covariance + np.outer(moments.mean[0], moments.mean[0])
        return cls.of(covariance)

    @property
    def residual_energies(self) -> np.ndarray:
        """Each input's residual energy, in the layer's own order of inputs."""
        return (np.diagonal(self.upper) ** 2)[np.argsort(self.order)]

    def undamped_residual_energies(self) -> np.ndarray:
        """Return `residual_energies`, less the part that is due to the damping alone."""
        inverse = scipy.linalg.lapack.strtri(self.upper)[0]
        real_shares = np.maximum(1 - (inverse * inverse) @ self.damping, 0)
        return self.residual_energies * real_shares[np.argsort(self.order)]

    def regress(self, cross_covariance: np.ndarray) -> np.ndarray:
        """Return the weight that best predicts some outputs from the inputs, by least squares.

        Both the weight and the outputs' covariance with the inputs are `(outputs, inputs)`.
        """
        backward = self.order[::-1]
        lower = self.upper[::-1, ::-1]
        solved = scipy.linalg.cho_solve((lower, True), cross_covariance.T[backward])
        return solved[np.argsort(backward)].T
