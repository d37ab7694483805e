"""Gather the moments of a layer from batches."""

import numpy as np

from ndspark.compress.analysis.influence import PositionWeighting
from ndspark.compress.analysis.moments import Moments, merge_moments
from ndspark.compress.graph import patches
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.spark_ext.errors import UserError

_BLOCK = 2**23  # values gathered before they are multiplied: large enough for BLAS to run well


def overflow_error(layer: Layer) -> UserError:
    return UserError(
        f"some rows give the layer {layer.name!r} NaN or values too large to "
        "square. Check the data for fill values, and that it is scaled for the model."
    )


class MomentsCollector:
    """Gathers a layer's moments from batches, at about `per_row` positions of each row."""

    def __init__(
        self,
        network: Network,
        layer: Layer,
        per_row: int,
        seed: list[int],
        position_weighting: PositionWeighting | None = None,
    ) -> None:
        self._network, self._layer, self._per_row = network, layer, per_row
        self._random, self._emphasis = (
            np.random.default_rng(seed),
            position_weighting or PositionWeighting(),
        )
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
                more = Moments.from_patches(
                    np.concatenate(rows, axis=1), drift, np.concatenate(weights)
                )
            assert more.scatter is not None
            if not all(
                np.isfinite(a).all()
                for a in (np.einsum("gii", more.scatter), more.mean_drift)
                if a is not None
            ):
                raise overflow_error(self._layer)
            self._total = merge_moments(self._total, more)
        self._parts = []
        return self._total

    def _count(self, indices: np.ndarray) -> None:
        if size := indices.size:
            counts = np.bincount(indices % self._layer.inputs, minlength=self._layer.inputs)
            self._total = merge_moments(self._total, Moments(size, size, counts[None] / size))
