"""Means and covariances of a layer's inputs, as sums that merge in a fixed order."""

from dataclasses import dataclass

import numpy as np

from compress import patches
from compress.layers import Layer
from compress.network import Network, Tensors
from spark_ext.errors import UserError

_BLOCK = 2**23  # values gathered before they are multiplied: large enough for BLAS to run well


@dataclass
class Moments:
    """Centred sums over `count` patches, with a leading axis for groups.

    The drift is what the original network has at the layer's target, less what the network being
    built has there. For an embedding table `mean` holds each row's frequency, and nothing else.
    """

    count: int
    mean: np.ndarray  # (groups, width)
    scatter: np.ndarray | None = None  # (groups, width, width)
    drift: np.ndarray | None = None  # (groups, outputs): its mean
    cross: np.ndarray | None = None  # (groups, outputs, width): drift times patch

    @classmethod
    def of(cls, rows: np.ndarray, drifts: np.ndarray | None) -> "Moments":
        mean = rows.mean(axis=1, dtype=np.float64).astype(np.float32)
        rows -= mean[:, None]
        moments = cls(rows.shape[1], mean, np.stack([group.T @ group for group in rows]))
        if drifts is not None:
            moments.drift, moments.cross = drifts.mean(axis=1), drifts.mT @ rows
        return moments


def merge(total: Moments | None, more: Moments | None) -> Moments | None:
    """Add `more` to `total`, in place."""
    if total is None or more is None:
        return total or more
    share = more.count / (total.count + more.count)
    gap = more.mean - total.mean
    pull = total.count * share * gap[:, None, :]
    if total.scatter is not None:
        total.scatter += more.scatter
        total.scatter += gap[:, :, None] * pull
    if total.drift is not None and more.drift is not None and total.cross is not None:
        total.cross += more.cross + (more.drift - total.drift)[:, :, None] * pull
        total.drift += share * (more.drift - total.drift)
    total.mean += share * gap
    total.count += more.count
    return total


def sources(layer: Layer) -> list[str]:
    """Return the tensors that a `Collector` reads."""
    return [use.source for use in layer.uses]


class Collector:
    """Gathers a layer's moments from batches, at about `per_row` positions of each row."""

    def __init__(self, network: Network, layer: Layer, per_row: int, seed: list[int]) -> None:
        self._network, self._layer, self._per_row = network, layer, per_row
        self._random = np.random.default_rng(seed)
        self._projection = None
        if layer.wide:
            self._projection = layer.read(network).reshape(layer.groups, layer.outputs, -1).mT
        self._rows: list[np.ndarray] = []
        self._drifts: list[np.ndarray] = []
        self._total: Moments | None = None

    def add(self, tensors: Tensors, mask: np.ndarray, original: np.ndarray | None = None) -> None:
        """`original` is the layer's target in the original network, if that now differs."""
        layer = self._layer
        for use in layer.uses:
            if use.flipped or use.lookup != (layer.kind == "table"):
                continue
            source = tensors[use.source]
            if use.lookup:
                self._count(source[patches.real_positions(source.shape, mask)])
                continue
            found = patches.Patches(layer, self._network.slots[use.position][0], source)
            real = patches.real_positions(found.shape, mask)
            chosen = patches.sample(real, self._per_row * len(mask), self._random)
            rows = found.at(chosen)
            self._rows.append(rows if self._projection is None else rows @ self._projection)
            if original is not None and layer.target:
                now = tensors[layer.target]
                shape = patches.channels_last(layer, now).shape
                if now.shape == original.shape and shape[:-1] == found.shape:
                    drift = patches.rows_at(layer, original, chosen)
                    self._drifts.append(drift - patches.rows_at(layer, now, chosen))
                else:  # the sum broadcasts, or its shape depends on values
                    self._drifts.append(np.zeros((*rows.shape[:2], layer.outputs), np.float32))
        if sum(rows.size for rows in self._rows) >= _BLOCK:
            self.result()

    def result(self) -> Moments | None:
        """Return the moments so far, or None if no position was seen."""
        if sum(rows.size for rows in self._rows):
            drifts = np.concatenate(self._drifts, axis=1) if self._drifts else None
            with np.errstate(over="ignore", invalid="ignore"):
                more = Moments.of(np.concatenate(self._rows, axis=1), drifts)
            if not all(np.isfinite(a).all() for a in (more.scatter, more.cross) if a is not None):
                raise UserError(
                    f"some rows give the layer {self._layer.name!r} NaN or values too large to "
                    "square. Check the data for fill values, and that it is scaled for the model."
                )
            self._total = merge(self._total, more)
        self._rows, self._drifts = [], []
        return self._total

    def _count(self, indices: np.ndarray) -> None:
        if indices.size:
            counts = np.bincount(indices % self._layer.inputs, minlength=self._layer.inputs)
            self._total = merge(self._total, Moments(indices.size, counts[None] / indices.size))
