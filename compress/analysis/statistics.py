"""Means and covariances of a layer's inputs, as sums that merge in a fixed order."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from ndspark.compress.analysis.influence import Emphasis
from ndspark.compress.graph import patches
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.spark_ext.errors import UserError

_BLOCK = 2**23  # values gathered before they are multiplied: large enough for BLAS to run well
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
    weight: float
    mean: np.ndarray  # (groups, width)
    scatter: np.ndarray | None = None  # (groups, width, width)
    drift: np.ndarray | None = None  # (groups, outputs): its mean
    cross: np.ndarray | None = None  # (groups, outputs, width): drift times patch

    @classmethod
    def of(cls, rows: np.ndarray, drifts: np.ndarray | None, weights: np.ndarray) -> "Moments":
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
            moments.drift = shares @ drifts
            moments.cross = ((drifts - moments.drift[:, None]) * roots).mT @ rows
        return moments

    def __reduce__(self) -> tuple[Any, ...]:
        """The scatter is symmetric, so only the bands up to its diagonal travel."""
        bands = None
        if (scatter := self.scatter) is not None:
            ends = range(_BAND, scatter.shape[1] + _BAND, _BAND)
            bands = [scatter[:, end - _BAND : end, :end].copy() for end in ends]
        return _mirrored, (bands, self.count, self.weight, self.mean, self.drift, self.cross)

    def covariance(self, centred: bool) -> np.ndarray:
        """Few samples for the width pull it toward its diagonal."""
        assert self.scatter is not None
        covariance = self.scatter / np.float32(self.weight)
        if not centred:
            covariance += self.mean[:, :, None] * self.mean[:, None]
        diagonal = np.einsum("gii->gi", covariance)  # a view
        typical = diagonal.mean(axis=1, keepdims=True)
        shrink = _SHRINK * diagonal.shape[1] / self.count
        diagonal += (shrink + 1e-4) * diagonal + (0.05 * shrink + 1e-6) * typical + 1e-20
        return covariance

    def regress(self, weight: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the dense weight that best cancels the drift, and the patches' covariance.

        A layer with a bias is fitted about the mean. Few samples keep the weight near what it was.
        """
        covariance = self.covariance(centred)
        if self.cross is None or self.drift is None:
            return weight, covariance
        cross = self.cross / np.float32(self.weight)
        if not centred:
            cross += self.drift[:, :, None] * self.mean[:, None]
        change = [
            scipy.linalg.cho_solve(scipy.linalg.cho_factor(matrix.T), rows.T, check_finite=False).T
            for matrix, rows in zip(covariance, cross, strict=True)
        ]
        return weight + np.stack(change), covariance

    def shift(self, missed: np.ndarray) -> np.ndarray:
        """Return what to add to the bias when the weight lacks `missed`."""
        shift = (missed @ self.mean[..., None])[..., 0]
        return shift if self.drift is None else shift + self.drift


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


def merge(total: Moments | None, more: Moments | None) -> Moments | None:
    """Add `more` to `total`, in place."""
    if total is None or more is None:
        return total or more
    share = more.weight / (total.weight + more.weight)
    gap = more.mean - total.mean
    pull = total.weight * share * gap[:, None, :]
    if total.scatter is not None and more.scatter is not None:
        root = gap * math.sqrt(total.weight * share)  # so that the sum stays exactly symmetric
        for start in range(0, gap.shape[1], _MERGED_ROWS):
            some = slice(start, start + _MERGED_ROWS)
            total.scatter[:, some] += more.scatter[:, some] + root[:, some, None] * root[:, None]
    if total.drift is not None and more.drift is not None and total.cross is not None:
        total.cross += more.cross + (more.drift - total.drift)[:, :, None] * pull
        total.drift += share * (more.drift - total.drift)
    total.mean += share * gap
    total.count, total.weight = total.count + more.count, total.weight + more.weight
    return total


def too_large(layer: Layer) -> UserError:
    return UserError(
        f"some rows give the layer {layer.name!r} NaN or values too large to "
        "square. Check the data for fill values, and that it is scaled for the model."
    )


class Collector:
    """Gathers a layer's moments from batches, at about `per_row` positions of each row."""

    def __init__(
        self,
        network: Network,
        layer: Layer,
        per_row: int,
        seed: list[int],
        emphasis: Emphasis | None = None,
    ) -> None:
        self._network, self._layer, self._per_row = network, layer, per_row
        self._random, self._emphasis = np.random.default_rng(seed), emphasis or Emphasis()
        self._projection = None
        if layer.is_wide:
            self._projection = (
                layer.read_weight(network).reshape(layer.groups, layer.outputs, -1).mT
            )
        self._parts: list[tuple[np.ndarray, np.ndarray | None, np.ndarray]] = []
        self._total: Moments | None = None

    def add(self, tensors: Tensors, mask: np.ndarray, original: np.ndarray | None = None) -> None:
        """`original` is the layer's target in the original network, if that now differs."""
        layer = self._layer
        for use in layer.uses:
            if use.flipped or use.is_lookup != (layer.kind == "table"):
                continue
            source = tensors[use.source]
            if use.is_lookup:
                self._count(source[patches.unpadded_positions(source.shape, mask)])
                continue
            found, drift = patches.Patches(layer, self._network.producers[use.result], source), None
            if original is not None and layer.refit_target:
                now, shape = (
                    tensors[layer.refit_target],
                    (*found.shape, layer.groups * layer.outputs),
                )
                # Unless the sum broadcasts, or its shape depends on values.
                if now.shape == original.shape and patches.channels_last(layer, now).shape == shape:
                    drift = patches.channels_last(layer, original.astype(np.float32) - now)
                else:
                    drift = np.zeros(shape, np.float32)
            self._sample(found, patches.unpadded_positions(found.shape, mask), len(mask), drift)
        if sum(part[0].size for part in self._parts) >= _BLOCK:
            self.result()

    def _sample(
        self, found: patches.Patches, real: np.ndarray, count: int, drift: np.ndarray | None
    ) -> None:
        """Take patches, and each row's mean patch, weighted as the model's score weighs them."""
        chosen = patches.sample_positions(real, self._per_row * count, self._random)
        if not chosen.size:
            return
        by_row = len(real) == count and real.ndim > 1
        together, first = (self._emphasis.together, self._emphasis.first) if by_row else (0, 1)
        where = np.unravel_index(chosen, real.shape)
        weights = np.where(where[-1] == 0, first, 1).astype(np.float32)
        weights *= (1 - together) * real.sum() / weights.sum()
        self._keep(found.at(chosen), None if drift is None else drift[where], weights)
        lengths = real.reshape(len(real), -1).sum(axis=1, dtype=np.float32)
        if together * lengths.max() > 0.2:
            if drift is not None:
                sums = (drift * real[..., None]).sum(axis=tuple(range(1, real.ndim)))
                drift = sums / np.maximum(lengths, 1)[:, None]
            self._keep(found.means(real), drift, np.float32(together) * lengths**2)

    def _keep(self, rows: np.ndarray, drifts: np.ndarray | None, weights: np.ndarray) -> None:
        if drifts is not None:
            drifts = drifts.reshape(len(drifts), self._layer.groups, -1).swapaxes(0, 1)
        rows = rows if self._projection is None else rows @ self._projection
        self._parts.append((rows, drifts, weights))

    def result(self) -> Moments | None:
        """Return the moments so far, or None if no position was seen."""
        if self._parts:
            rows, drifts, weights = zip(*self._parts, strict=True)
            drift = None if drifts[0] is None else np.concatenate(drifts, axis=1)
            with np.errstate(over="ignore", invalid="ignore"):
                more = Moments.of(np.concatenate(rows, axis=1), drift, np.concatenate(weights))
            assert more.scatter is not None
            if not all(
                np.isfinite(a).all()
                for a in (np.einsum("gii", more.scatter), more.drift)
                if a is not None
            ):
                raise too_large(self._layer)
            self._total = merge(self._total, more)
        self._parts = []
        return self._total

    def _count(self, indices: np.ndarray) -> None:
        if size := indices.size:
            counts = np.bincount(indices % self._layer.inputs, minlength=self._layer.inputs)
            self._total = merge(self._total, Moments(size, size, counts[None] / size))
