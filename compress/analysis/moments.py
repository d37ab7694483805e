"""Means and covariances of a layer's inputs, as sums that merge in a fixed order."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

_SHRINK = 0.2
_BAND = 256  # rows of a covariance that are sent together
_MERGED_ROWS = 32  # of a covariance at a time, so that they stay in the cache


@dataclass
class Moments:
    """Centred, weighted sums over `count` patches, with a leading axis for groups.

    The drift is what the original network has at the layer's target, less what the network being
    built has there. For an embedding table `mean` holds each row's frequency, and nothing else.
    """

    count: int
    total_weight: float
    mean: np.ndarray  # (groups, width)
    scatter: np.ndarray | None = None  # (groups, width, width)
    mean_drift: np.ndarray | None = None  # (groups, outputs): its mean
    drift_scatter: np.ndarray | None = None  # (groups, outputs, width): drift times patch

    @classmethod
    def from_patches(
        cls, rows: np.ndarray, drifts: np.ndarray | None, weights: np.ndarray
    ) -> "Moments":
        """`rows`, `(groups, count, width)`, is overwritten."""
        total, roots = float(weights.sum()), np.sqrt(weights)[:, None]
        shares = (weights / total).astype(np.float32)
        start = rows[:, :64].mean(axis=1)  # first, as float32 sums of large values lose the rest
        rows -= start[:, None]
        mean = shares @ rows
        rows -= mean[:, None]
        rows *= roots
        scatter = np.empty((len(rows), rows.shape[2], rows.shape[2]), rows.dtype)
        for group, out in zip(rows, scatter, strict=True):
            np.matmul(group.T, group, out=out)
        moments = cls(len(weights), total, start + mean, scatter)
        if drifts is not None:
            moments.mean_drift = shares @ drifts
            moments.drift_scatter = ((drifts - moments.mean_drift[:, None]) * roots).mT @ rows
        return moments

    def __reduce__(self) -> tuple[Any, ...]:
        """The scatter is symmetric, so only the bands up to its diagonal travel."""
        bands = None
        if (scatter := self.scatter) is not None:
            ends = range(_BAND, scatter.shape[1] + _BAND, _BAND)
            bands = [scatter[:, end - _BAND : end, :end].copy() for end in ends]
        return _mirrored, (
            bands,
            self.count,
            self.total_weight,
            self.mean,
            self.mean_drift,
            self.drift_scatter,
        )

    def covariance(self, centred: bool) -> np.ndarray:
        """Few samples for the width pull it toward its diagonal."""
        assert self.scatter is not None
        covariance = self.scatter / np.float32(self.total_weight)
        if not centred:
            covariance += self.mean[:, :, None] * self.mean[:, None]
        diagonal = np.einsum("gii->gi", covariance)  # a view
        typical = diagonal.mean(axis=1, keepdims=True)
        shrink = _SHRINK * diagonal.shape[1] / self.count
        diagonal += (shrink + 1e-4) * diagonal + (0.05 * shrink + 1e-6) * typical + 1e-20
        return covariance

    def refit_weight(self, weight: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the dense weight that best cancels the drift, and the patches' covariance.

        A layer with a bias is fitted about the mean. Few samples keep the weight near what it was.
        """
        covariance = self.covariance(centred)
        if self.drift_scatter is None or self.mean_drift is None:
            return weight, covariance
        cross = self.drift_scatter / np.float32(self.total_weight)
        if not centred:
            cross += self.mean_drift[:, :, None] * self.mean[:, None]
        change = [
            scipy.linalg.cho_solve(scipy.linalg.cho_factor(matrix.T), rows.T, check_finite=False).T
            for matrix, rows in zip(covariance, cross, strict=True)
        ]
        return weight + np.stack(change), covariance

    def bias_shift(self, missed: np.ndarray) -> np.ndarray:
        """Return what to add to the bias when the weight lacks `missed`."""
        shift = (missed @ self.mean[..., None])[..., 0]
        return shift if self.mean_drift is None else shift + self.mean_drift


def _mirrored(
    bands: list[np.ndarray] | None, count: int, weight: float, mean: np.ndarray, *drifts: Any
) -> Moments:
    scatter = np.empty((*mean.shape, mean.shape[1]), bands[0].dtype) if bands else None
    for index, band in enumerate(bands or ()):
        assert scatter is not None
        start, end = index * _BAND, band.shape[2]
        scatter[:, start:end, :end] = band
        scatter[:, :start, start:end] = band[:, :, :start].mT
    return Moments(count, weight, mean, scatter, *drifts)


def merge_moments(total: Moments | None, more: Moments | None) -> Moments | None:
    """Add `more` to `total`, in place."""
    if total is None or more is None:
        return total or more
    share = more.total_weight / (total.total_weight + more.total_weight)
    gap = more.mean - total.mean
    pull = total.total_weight * share * gap[:, None, :]
    if total.scatter is not None and more.scatter is not None:
        root = gap * math.sqrt(
            total.total_weight * share
        )  # so that the sum stays exactly symmetric
        for start in range(0, gap.shape[1], _MERGED_ROWS):
            some = slice(start, start + _MERGED_ROWS)
            total.scatter[:, some] += more.scatter[:, some] + root[:, some, None] * root[:, None]
    if (
        total.mean_drift is not None
        and more.mean_drift is not None
        and total.drift_scatter is not None
    ):
        total.drift_scatter += (
            more.drift_scatter + (more.mean_drift - total.mean_drift)[:, :, None] * pull
        )
        total.mean_drift += share * (more.mean_drift - total.mean_drift)
    total.mean += share * gap
    total.count, total.total_weight = (
        total.count + more.count,
        total.total_weight + more.total_weight,
    )
    return total
