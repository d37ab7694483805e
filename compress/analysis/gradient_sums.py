"""The sums of a layer's gradients from which its influence is worked out.

A *position* is a token, a pixel, or a whole row if it has neither. Its *energy* is the squared norm
of the gradient there.
"""

from dataclasses import dataclass

import numpy as np

from ndspark.compress.graph import patches
from ndspark.compress.graph.layers import Layer

# Each row's outer products are divided by this power of its energy. At 1 all rows would count
# alike. At 0, the few rows on which a classifier is unsure would decide everything.
_ROW_EQUALISATION = 0.7


@dataclass
class GradientSums:
    """Sums over the unpadded positions of some rows. Those of different rows add up."""

    # They are summed apart for two halves of the rows, 0 and 1, so that each can check the other.
    # Each sum is (groups, outputs, outputs), or only the diagonal: (groups, outputs).
    outer_products: dict[int, np.ndarray]
    rows: float
    positions: float
    energy: float
    pooled_energy: float  # of each row's gradients, after they are summed over its positions
    first_token_energy: float  # or, where there are no tokens, that of an average position

    @classmethod
    def of_batch(
        cls, layer: Layer, gradient: np.ndarray, mask: np.ndarray, half: int, *, full_matrix: bool
    ) -> "GradientSums":
        """Sum the gradient of a layer's result on one batch, whose padding the mask shows."""
        gradient = patches.channels_last(layer, gradient)
        unpadded = patches.unpadded_positions(gradient.shape[:-1], mask)
        if not unpadded.all():
            gradient = np.where(unpadded[..., None], gradient, 0)
        rows = mask.reshape(len(mask), -1).any(axis=1).sum()
        positions = unpadded.sum()
        energies = np.vecdot(gradient, gradient)
        energy = energies.sum()

        # The graph may have folded other axes into the batch's. A row's positions are then unknown.
        has_row_axis = len(gradient) == len(mask)
        pooled_energy = energy
        if has_row_axis and gradient.ndim > 2:
            pooled_energy = (gradient.sum(axis=tuple(range(1, gradient.ndim - 1))) ** 2).sum()
        if has_row_axis and gradient.ndim == 3 and layer.kind == "matrix":
            first_token_energy = energies[:, :1].sum()
        else:
            first_token_energy = energy * rows / max(positions, 1)
        return cls(
            {half: _outer_products(layer, gradient, energies, full_matrix)},
            float(rows),
            float(positions),
            float(energy),
            float(pooled_energy),
            float(first_token_energy),
        )

    def merge(self, other: "GradientSums") -> "GradientSums":
        """Add the sums of other rows, in place."""
        for half, products in other.outer_products.items():
            if half in self.outer_products:
                self.outer_products[half] += products
            else:
                self.outer_products[half] = products
        self.rows += other.rows
        self.positions += other.positions
        self.energy += other.energy
        self.pooled_energy += other.pooled_energy
        self.first_token_energy += other.first_token_energy
        return self


def _outer_products(
    layer: Layer, gradient: np.ndarray, energies: np.ndarray, full_matrix: bool
) -> np.ndarray:
    """Sum the outer products of the gradient with itself, once the rows are partly equalised."""
    row_energies = energies.sum(axis=tuple(range(1, energies.ndim)), keepdims=True, dtype=float)
    row_scales = np.maximum(row_energies, 1e-30) ** (-_ROW_EQUALISATION / 2)
    scaled = gradient * row_scales.astype(np.float32)[..., None]
    # (..., groups * outputs) -> (groups, positions, outputs)
    by_group = scaled.reshape(-1, layer.groups, layer.outputs).swapaxes(0, 1)
    if full_matrix:
        return by_group.mT @ by_group
    return np.einsum("gni,gni->gi", by_group, by_group)
