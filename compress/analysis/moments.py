"""The mean and covariance of a layer's inputs, kept as sums that can be merged.

A layer multiplies its weight by a *patch*: all the inputs from which one position of its output is
computed. If the weight changes by `D`, the output's mean squared error is `trace(D C D')`, where
`C` is the patches' second moment. So `C` is all that least squares needs to know about the rows.

Once earlier layers have been compressed, a layer's inputs are no longer the original's, and nor is
its output. The *drift* is the original's output less the present one. Its covariance with the
patches gives the change of weight that cancels most of it.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ndspark.compress.analysis.shrinkage import LeastSquares, choose_ridge

_SHRINKAGE = 0.2  # With as many patches as dimensions, a covariance's diagonal grows by this share.
_ROW_SHRINKAGE = 0.2  # It does the same for the patches of which each row has only one.
_PICKLED_BAND_ROWS = 256
_MERGED_BAND_ROWS = 32  # So many rows of a scatter matrix stay in the CPU's cache.


@dataclass(frozen=True)
class RowPatchSums:
    """Weighted sums over a kind of patch of which each row has one, such as its first token's.

    Such patches may carry most of the weight, and are still only as many samples as there are rows.
    """

    rows: float
    total_weight: float
    sums: np.ndarray  # (groups, width), in float64
    squares: np.ndarray  # (groups, width), in float64

    @classmethod
    def from_patches(cls, patches: np.ndarray, weights: np.ndarray, rows: float) -> "RowPatchSums":
        patches = patches.astype(np.float64)
        total_weight = float(weights.sum(dtype=np.float64))
        return cls(rows, total_weight, weights @ patches, weights @ patches**2)

    def __add__(self, other: "RowPatchSums") -> "RowPatchSums":
        return RowPatchSums(
            self.rows + other.rows,
            self.total_weight + other.total_weight,
            self.sums + other.sums,
            self.squares + other.squares,
        )

    @property
    def scatter(self) -> np.ndarray:
        """The diagonal of these patches' scatter about their own mean."""
        return np.maximum(self.squares - self.sums**2 / self.total_weight, 0)


@dataclass
class Moments:
    """Weighted sums over `count` patches. Every array has a first axis for the layer's groups.

    The sums are taken about the mean, since in float32 raw sums of squares would lose a small
    variance beside a large mean. For an embedding table, `mean` holds the frequency of each of its
    rows, and there is nothing else.
    """

    count: int
    total_weight: float
    mean: np.ndarray  # (groups, width)
    scatter: np.ndarray | None = None  # (groups, width, width): the covariance times `total_weight`
    mean_drift: np.ndarray | None = None  # (groups, outputs)
    drift_scatter: np.ndarray | None = None  # (groups, outputs, width): of drifts with patches
    row_patches: dict[str, RowPatchSums] = field(default_factory=dict)  # those among them, by kind
    halves: "tuple[Moments, Moments] | None" = None  # of the rows, for cross-validation

    @classmethod
    def from_patches(
        cls, patches: np.ndarray, drifts: np.ndarray | None, weights: np.ndarray
    ) -> "Moments":
        """Sum `(groups, count, width)` patches, which are overwritten, and perhaps their drifts."""
        total_weight = float(weights.sum())
        shares = (weights / total_weight).astype(np.float32)
        root_weights = np.sqrt(weights)[:, None]
        # Subtract a rough mean first, since a float32 sum of large values is too inexact.
        rough_mean = patches[:, :64].mean(axis=1)
        patches -= rough_mean[:, None]
        remaining_mean = shares @ patches
        patches -= remaining_mean[:, None]
        patches *= root_weights
        groups, _, width = patches.shape
        scatter = np.empty((groups, width, width), patches.dtype)
        for group, group_scatter in zip(patches, scatter, strict=True):
            np.matmul(group.T, group, out=group_scatter)
        mean_drift = drift_scatter = None
        if drifts is not None:
            mean_drift = shares @ drifts
            drift_scatter = ((drifts - mean_drift[:, None]) * root_weights).mT @ patches
        mean = rough_mean + remaining_mean
        return cls(len(weights), total_weight, mean, scatter, mean_drift, drift_scatter)

    def covariance(self, centred: bool) -> np.ndarray:
        """Return the patches' covariance, or if not `centred`, their second moment about zero.

        It is regularised, so that it can be inverted. The fewer patches there are for each
        dimension, the more its diagonal is enlarged.
        """
        covariance = self._raw_covariance(centred)
        diagonal = np.einsum("gii->gi", covariance)  # This is a view.
        mean_variance = diagonal.mean(axis=1, keepdims=True)
        shrinkage = _SHRINKAGE * diagonal.shape[1] / self.count
        in_proportion = (shrinkage + 1e-4) * diagonal
        for_dead_inputs = (0.05 * shrinkage + 1e-6) * mean_variance
        diagonal += in_proportion + for_dead_inputs + 1e-20
        diagonal += self._for_few_rows()
        return covariance

    def _for_few_rows(self) -> np.ndarray:
        """Return the variance to add, so that patches which are one to a row are not memorised.

        Rows span at most as many directions as there are of them, and new rows will vary in the
        others as well. So at most the patches' own variance is added once more.
        """
        added = np.zeros_like(self.mean)
        for sums in self.row_patches.values():
            shrinkage = _ROW_SHRINKAGE * added.shape[1] / sums.rows
            added += shrinkage / (1 + shrinkage) * sums.scatter / self.total_weight
        return added

    def add_row_patches(self, kind: str, sums: RowPatchSums) -> None:
        """Note that some of the patches in these moments are one to a row."""
        known = self.row_patches.get(kind)
        self.row_patches[kind] = sums if known is None else known + sums

    def refit_weight(self, weight: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the dense weight that best cancels the drift, and the patches' covariance.

        This is a ridge regression of the drift on the patches, so with few patches the weight stays
        near what it was. A layer with a bias is fitted `centred`, as the bias takes up the mean.
        """
        covariance = self.covariance(centred)
        if self.drift_scatter is None:
            return weight, covariance
        ridge = 0.0
        if self.halves:
            fitted, held_out = self.halves
            ridge = choose_ridge(
                LeastSquares(fitted.covariance(centred), fitted._drift_covariance(centred)),
                LeastSquares(
                    held_out._raw_covariance(centred), held_out._drift_covariance(centred)
                ),
            )
            ridge /= 2  # Twice as many rows need half the ridge.
        correction = LeastSquares(covariance, self._drift_covariance(centred)).solve(ridge)
        return weight + correction, covariance

    def _raw_covariance(self, centred: bool) -> np.ndarray:
        assert self.scatter is not None
        covariance = self.scatter / np.float32(self.total_weight)
        if not centred:
            covariance += self.mean[:, :, None] * self.mean[:, None]
        return covariance

    def _drift_covariance(self, centred: bool) -> np.ndarray:
        assert self.drift_scatter is not None and self.mean_drift is not None
        covariance = self.drift_scatter / np.float32(self.total_weight)
        if not centred:
            covariance += self.mean_drift[:, :, None] * self.mean[:, None]
        return covariance

    def bias_shift(self, weight_error: np.ndarray) -> np.ndarray:
        """Return what to add to the bias, so that the output has the original's mean.

        `weight_error` is the old weight less the new one.
        """
        shift = (weight_error @ self.mean[..., None])[..., 0]
        return shift if self.mean_drift is None else shift + self.mean_drift

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the lower half of the symmetric scatter matrix, to halve the shuffle."""
        bands = None if self.scatter is None else _lower_bands(self.scatter)
        others = {name: value for name, value in vars(self).items() if name != "scatter"}
        return _unpickle_moments, (bands, others)


def merge_moments(total: Moments | None, more: Moments | None) -> Moments | None:
    """Add `more` to `total` in place, and return the sum. None stands for no patches.

    The scatter of two sets together is the sum of their own, plus a term for the distance between
    their means. This is the pairwise update of Chan, Golub and LeVeque.
    """
    if total is None:
        return more
    if more is None:
        return total
    share = more.total_weight / (total.total_weight + more.total_weight)
    pair_weight = total.total_weight * share
    mean_gap = more.mean - total.mean
    if total.scatter is not None and more.scatter is not None:
        # Both factors get the root of the weight, so that the sum stays exactly symmetric.
        scaled_gap = mean_gap * math.sqrt(pair_weight)
        for start in range(0, mean_gap.shape[1], _MERGED_BAND_ROWS):
            band = slice(start, start + _MERGED_BAND_ROWS)
            between = scaled_gap[:, band, None] * scaled_gap[:, None]
            total.scatter[:, band] += more.scatter[:, band] + between
    if total.mean_drift is not None and more.mean_drift is not None:
        assert total.drift_scatter is not None
        drift_gap = more.mean_drift - total.mean_drift
        between = drift_gap[:, :, None] * (pair_weight * mean_gap[:, None, :])
        total.drift_scatter += more.drift_scatter + between
        total.mean_drift += share * drift_gap
    for kind, sums in more.row_patches.items():
        total.add_row_patches(kind, sums)
    total.mean += share * mean_gap
    total.count += more.count
    total.total_weight += more.total_weight
    return total


def join_halves(first: Moments | None, second: Moments | None) -> Moments | None:
    """Return the sum of two halves of the rows. If there is a drift to fit, it keeps them too."""
    if first is None or second is None or first.drift_scatter is None:
        return merge_moments(first, second)
    total = copy.deepcopy(first)
    total.halves = (first, second)
    return merge_moments(total, second)


def _lower_bands(scatter: np.ndarray) -> list[np.ndarray]:
    """Cut each matrix into bands of rows, which end just past the diagonal."""
    bands = []
    for start in range(0, scatter.shape[1], _PICKLED_BAND_ROWS):
        end = start + _PICKLED_BAND_ROWS
        bands.append(scatter[:, start:end, :end].copy())
    return bands


def _unpickle_moments(bands: list[np.ndarray] | None, others: dict[str, Any]) -> Moments:
    if not bands:
        return Moments(**others)
    groups, width = others["mean"].shape
    scatter = np.empty((groups, width, width), bands[0].dtype)
    for index, band in enumerate(bands):
        start, end = index * _PICKLED_BAND_ROWS, band.shape[2]
        scatter[:, start:end, :end] = band
        scatter[:, :start, start:end] = band[:, :, :start].mT
    return Moments(scatter=scatter, **others)
