"""The two ways in which a layer's first two factors multiply out to filters over a whole patch.

Every method but `svd` has an *input factor*, which runs first, and a *core*, which holds the kernel
or the rest of it. Their product is a set of filters, `(groups, filters, patch)`. In `tucker2` and
`cp`, an *output factor* of `(groups, outputs, filters)` then mixes the filters into the layer's
outputs. In the other methods, the filters are the outputs.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

# Turns the gradient of each factor into a step for that factor.
Preconditioner = Callable[[list[np.ndarray]], list[np.ndarray]]


class FilterStructure(Protocol):
    """How filters are built from an input factor and a core, and the derivatives of that."""

    def filters(self, input_factor: np.ndarray, core: np.ndarray) -> np.ndarray:
        """Multiply the two factors out to `(groups, filters, patch)`."""

    def gradients(
        self, input_factor: np.ndarray, core: np.ndarray, filter_gradient: np.ndarray
    ) -> list[np.ndarray]:
        """Back-propagate a gradient from the filters to the input factor and the core."""

    def preconditioner(
        self, input_factor: np.ndarray, core: np.ndarray, output_gram: np.ndarray | None
    ) -> Preconditioner:
        """Return what turns the two gradients into the steps of alternating least squares.

        With the other factors fixed, the error is quadratic in one factor. On white patches, its
        Hessian is built from the others' Gram matrices, which are small enough to invert.
        `output_gram` is that of the output factor, `(groups, filters, filters)`, if there is one.
        """


class TuckerFilters:
    """The filters of `tucker1`, `tucker2` and `spatial`, which are a matrix product.

    A patch is split into `(outer, inner)`. The input factor, `(groups, rank, inner)`, reads the
    channels, and in `spatial` also the kernel's last axis. The core is
    `(groups, filters, outer, rank)`, and reads the kernel's remaining axes.
    """

    def filters(self, input_factor: np.ndarray, core: np.ndarray) -> np.ndarray:
        groups, filters = core.shape[:2]
        return (_unfold(core) @ input_factor).reshape(groups, filters, -1)

    def gradients(
        self, input_factor: np.ndarray, core: np.ndarray, filter_gradient: np.ndarray
    ) -> list[np.ndarray]:
        groups, _, inner = input_factor.shape
        unfolded = filter_gradient.reshape(groups, -1, inner)  # (groups, filters * outer, inner)
        return [_unfold(core).mT @ unfolded, (unfolded @ input_factor.mT).reshape(core.shape)]

    def preconditioner(
        self, input_factor: np.ndarray, core: np.ndarray, output_gram: np.ndarray | None
    ) -> Preconditioner:
        groups, filters = core.shape[:2]

        def mix_filters(matrix: np.ndarray | None, like_core: np.ndarray) -> np.ndarray:
            """Multiply an array of the core's shape along its axis of filters, and unfold it."""
            by_filter = like_core.reshape(groups, filters, -1)
            if matrix is not None:
                by_filter = matrix @ by_filter
            return _unfold(by_filter.reshape(core.shape))

        inverse_core_gram = damped_inverse(_unfold(core).mT @ mix_filters(output_gram, core))
        inverse_input_gram = damped_inverse(input_factor @ input_factor.mT)
        inverse_output_gram = None if output_gram is None else damped_inverse(output_gram)

        def precondition(gradients: list[np.ndarray]) -> list[np.ndarray]:
            input_gradient, core_gradient = gradients
            return [
                inverse_core_gram @ input_gradient,
                mix_filters(inverse_output_gram, core_gradient) @ inverse_input_gram,
            ]

        return precondition


class CpFilters:
    """The filters of `cp`, each of which is the outer product of one row of each factor.

    The input factor is `(groups, rank, inputs)`, and the core is `(groups, rank, taps)`.
    """

    def filters(self, input_factor: np.ndarray, core: np.ndarray) -> np.ndarray:
        groups, rank, _ = input_factor.shape
        return (core[..., None] * input_factor[:, :, None]).reshape(groups, rank, -1)

    def gradients(
        self, input_factor: np.ndarray, core: np.ndarray, filter_gradient: np.ndarray
    ) -> list[np.ndarray]:
        by_tap = filter_gradient.reshape(*core.shape, -1)  # (groups, rank, taps, inputs)
        return [(core[:, :, None] @ by_tap)[:, :, 0], (by_tap @ input_factor[..., None])[..., 0]]

    def preconditioner(
        self, input_factor: np.ndarray, core: np.ndarray, output_gram: np.ndarray | None
    ) -> Preconditioner:
        # In CP, one factor's Hessian is the elementwise product of the other two's Gram matrices.
        for_input = damped_inverse(output_gram * (core @ core.mT))
        for_core = damped_inverse(output_gram * (input_factor @ input_factor.mT))
        return lambda gradients: [for_input @ gradients[0], for_core @ gradients[1]]


def structure_of(method: str) -> FilterStructure:
    """Return the structure of the filters of any method but `svd`."""
    return CpFilters() if method == "cp" else TuckerFilters()


def damped_inverse(gram: np.ndarray) -> np.ndarray:
    """Invert Gram matrices of `(groups, n, n)`, with diagonals enlarged in case of singularity."""
    diagonal = np.einsum("gii->gi", gram)
    damping = 1e-3 * diagonal + 1e-7 * diagonal.mean(axis=1, keepdims=True) + 1e-20
    return np.linalg.inv(gram + damping[:, None] * np.eye(gram.shape[1], dtype=gram.dtype))


def _unfold(core: np.ndarray) -> np.ndarray:
    """Reshape a Tucker core to `(groups, filters * outer, rank)`."""
    return core.reshape(len(core), -1, core.shape[-1])
