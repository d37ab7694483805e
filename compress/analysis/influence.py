"""How much an error in each direction of a layer's output matters to the score.

The score is zero for the original network, and grows as a quadratic around it: an error `e` in a
layer's output costs about `e' H e / 2`, where `H` is the Gauss-Newton Hessian. `influence_pass`
measures it.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from ndspark.compress.graph import patches
from ndspark.compress.graph.layers import Layer

Arrays = dict[str, np.ndarray]  # an influence as it is cached. It is empty if the layer has none.


@dataclass(frozen=True)
class PositionWeighting:
    """How the errors at a row's positions, its tokens or pixels, add up to the row's cost.

    A model that pools its positions forgives errors that cancel, and is hurt most by those that
    agree. So the cost is a blend of each error's own cost and the cost of their sum.
    """

    pooled_share: float = 0.0  # the weight of the sum's cost in that blend
    first_token: float = 1.0  # how many times as much as another the first token matters

    def on(self, unpadded: np.ndarray, mask: np.ndarray) -> "PositionWeighting":
        """Return the weighting of a batch's positions. They count alike if rows are unknown."""
        rows_have_positions = len(unpadded) == len(mask) and unpadded.ndim > 1
        return self if rows_have_positions else PositionWeighting()

    def of_positions(self, unpadded: np.ndarray) -> np.ndarray:
        """Return the weight of each position's own cost. Padding has none."""
        weights = unpadded.astype(np.float32)
        weights[..., 0] *= self.first_token
        return weights * np.float32((1 - self.pooled_share) * unpadded.sum() / weights.sum())


@dataclass(frozen=True)
class Influence:
    """What an error in one layer's output costs.

    Independent errors `e` at all positions are expected to add `scale * e' matrix e` to the score.
    The errors of a changed weight are not independent. Measured on patches that are weighted by
    `position_weighting`, they cost `pooling_gain` times as much.
    """

    matrix: np.ndarray  # (groups, outputs, outputs), or only its diagonal: (groups, outputs)
    scale: float
    pooling_gain: float
    position_weighting: PositionWeighting

    @property
    def diagonal(self) -> np.ndarray:
        return self.matrix if self._is_diagonal else np.einsum("gii->gi", self.matrix)

    @property
    def _is_diagonal(self) -> bool:
        return self.matrix.ndim == 2

    @functools.cached_property
    def _cholesky(self) -> np.ndarray:
        return np.linalg.cholesky(self.matrix)

    def to_loss_basis(self, weight: np.ndarray) -> np.ndarray:
        """Transform `(groups, outputs, n)` so that a column's squared norm is `e' matrix e`."""
        if self._is_diagonal:
            return np.sqrt(self.matrix)[..., None] * weight
        return self._cholesky.mT @ weight

    def from_loss_basis(self, weight: np.ndarray) -> np.ndarray:
        """Undo `to_loss_basis`."""
        if self._is_diagonal:
            return weight / np.sqrt(self.matrix)[..., None]
        groups = [
            scipy.linalg.solve_triangular(cholesky, group, lower=True, trans="T")
            for cholesky, group in zip(self._cholesky, weight, strict=True)
        ]
        return np.stack(groups)

    def loss_of(self, layer: Layer, error: np.ndarray, mask: np.ndarray) -> float:
        """Return what this error in the layer's result, on one batch, should add to the score."""
        error = patches.channels_last(layer, error)
        unpadded = patches.unpadded_positions(error.shape[:-1], mask)
        weighting = self.position_weighting.on(unpadded, mask)
        errors = [error[unpadded]]
        weights = [weighting.of_positions(unpadded)[unpadded]]
        if weighting.pooled_share:
            sums = np.where(unpadded[..., None], error, 0).sum(axis=tuple(range(1, unpadded.ndim)))
            lengths = unpadded.reshape(len(mask), -1).sum(axis=1)
            errors.append(sums / np.maximum(lengths, 1).astype(np.float32)[:, None])
            weights.append(weighting.pooled_share * lengths**2)
        by_group = np.concatenate(errors).T.reshape(layer.groups, layer.outputs, -1)
        costs = (self.to_loss_basis(by_group) ** 2).sum(axis=(0, 1))
        mean_cost = np.average(costs, weights=np.concatenate(weights))
        return float(self.scale * self.pooling_gain * mean_cost)

    def select_outputs(self, outputs: np.ndarray) -> "Influence":
        """Return the influence of only these outputs, for a layer with one group."""
        matrix = self.matrix[:, outputs]
        return replace(self, matrix=matrix if self._is_diagonal else matrix[:, :, outputs])

    def to_arrays(self) -> Arrays:
        weighting = self.position_weighting
        numbers = [self.scale, self.pooling_gain, weighting.pooled_share, weighting.first_token]
        return {"matrix": self.matrix, "numbers": np.array(numbers)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Influence":
        scale, gain, pooled_share, first_token = arrays["numbers"].tolist()
        return cls(arrays["matrix"], scale, gain, PositionWeighting(pooled_share, first_token))
