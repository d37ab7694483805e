"""The smooth loss of an embedder: how much its similarities to other rows change.

An error `e` in an embedding moves its similarity to another row `x` by `e . x`. What it adds to all
similarities alike changes no ranking, so the harm is the variance of `e . x` over the rows. That is
`e' C e`, where `C` is the covariance of their embeddings. A direction in which the rows differ much
thus counts much. The loss is zero only at the original's own vector, so the space stays the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ndspark.ml.tasks.smooth_losses import SmoothLoss, SquaredError, Tensor

# The loss travels with every task, so it keeps only so many principal components. The others share
# their variance equally.
_MAX_DIRECTIONS = 96

# The covariance is shrunk toward the identity, since later rows will differ in other directions
# too. The identity weighs as much as so many rows, and never less than this share.
_PRIOR_ROWS, _MIN_SHRINKAGE = 32, 0.2


@dataclass(frozen=True)
class SimilarityError(SmoothLoss):
    """The squared error, weighted by a covariance of embeddings whose mean eigenvalue is 1.

    Until it is `fitted_to` some embeddings, it weighs all directions alike, as `SquaredError` does.
    What it learns from them is left out of its `repr`, as a cache's key already has the rows.
    """

    scale: float = 1.0
    # The weighting is the square of `floor * I + directions' diag(gains) directions`.
    floor: float = field(default=1.0, repr=False)
    directions: np.ndarray | None = field(default=None, repr=False, compare=False)  # (n, width)
    gains: np.ndarray | None = field(default=None, repr=False, compare=False)  # (n,)

    name = "similarity"
    over_vectors = True

    def scaled_to(self, values: np.ndarray) -> "SimilarityError":
        return replace(self, scale=SquaredError().scaled_to(values).scale)

    def fitted_to(self, embeddings: np.ndarray) -> "SimilarityError":
        """Return the loss for a search among rows like these, which are `(rows, width)`."""
        embeddings = embeddings[np.isfinite(embeddings).all(axis=1)].astype(np.float64)
        rows, width = embeddings.shape
        if rows < 2 or (embeddings == embeddings[0]).all():
            return self
        centred = embeddings - embeddings.mean(axis=0)
        _, singular_values, directions = np.linalg.svd(centred, full_matrices=False)
        variances = width * singular_values**2 / (singular_values**2).sum()
        count = min(_MAX_DIRECTIONS, len(variances))
        other_variance = variances[count:].sum() / max(width - count, 1)

        shrinkage = max(_PRIOR_ROWS / (_PRIOR_ROWS + rows), _MIN_SHRINKAGE)
        floor = float(shrinkage + (1 - shrinkage) * other_variance) ** 0.5
        gains = np.sqrt(shrinkage + (1 - shrinkage) * variances[:count]) - floor
        return SimilarityError(
            self.scale, floor, directions[:count].astype(np.float32), gains.astype(np.float32)
        )

    def mean(self, original: np.ndarray, changed: np.ndarray) -> float:
        if not original.size:
            return 0.0
        return float(np.mean(self._weighted(changed - original) ** 2))

    def random_gradient(self, original: np.ndarray, signs: np.ndarray) -> np.ndarray:
        return self._weighted(signs) * np.float32((2 / signs.shape[-1]) ** 0.5)

    def training_loss(self, student: Tensor, teacher: Mapping[str, Tensor]) -> Tensor:
        gaps = student - teacher["values"]
        weighted = self.floor * gaps
        if self.directions is not None:
            directions = gaps.new_tensor(self.directions)
            weighted = weighted + (gaps @ directions.T * gaps.new_tensor(self.gains)) @ directions
        return (weighted / self.scale).square().sum() / max(gaps.numel(), 1)

    def _weighted(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply vectors by the symmetric root of the weighting, and divide by the scale."""
        weighted = self.floor * vectors
        if self.directions is not None:
            weighted = weighted + (vectors @ self.directions.T * self.gains) @ self.directions
        return weighted / self.scale
