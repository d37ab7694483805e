"""Collect one layer's moments from batches, by sampling and weighting its patches."""

from typing import NamedTuple

import numpy as np

from ndspark.compress.analysis.influence import PositionWeighting
from ndspark.compress.analysis.moments import Moments, RowPatchSums, merge_moments
from ndspark.compress.graph import patches
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.spark_ext.errors import UserError

_BUFFERED_VALUES = 2**23  # Patches wait until they hold so many, as BLAS prefers large blocks.
_MIN_POOLED_WEIGHT = 0.2  # A row's mean patch is left out if it adds a smaller share of weight.
_MIN_FIRST_TOKEN_WEIGHT = 2  # A first token that weighs less is sampled like the others.


class _WeightedPatches(NamedTuple):
    values: np.ndarray  # (groups, count, width)
    drifts: np.ndarray | None  # (groups, count, outputs)
    weights: np.ndarray  # (count,)
    kind: str | None  # the name of the patches, if each row has only one of them


def overflow_error(layer: Layer) -> UserError:
    """Return the error for a layer whose statistics are not finite."""
    return UserError(
        f"some rows give the layer {layer.name!r} NaN or values too large to "
        "square. Check the data for fill values, and that it is scaled for the model."
    )


class MomentsCollector:
    """Collects a layer's moments from about `patches_per_row` random positions of each row.

    If the patches are too long for a covariance to fit in memory, it multiplies them by the weight
    first, and so collects the moments of the layer's outputs.
    """

    def __init__(
        self,
        network: Network,
        layer: Layer,
        patches_per_row: int,
        seed: list[int],
        position_weighting: PositionWeighting | None = None,
    ) -> None:
        self._network = network
        self._layer = layer
        self._patches_per_row = patches_per_row
        self._random = np.random.default_rng(seed)
        self._position_weighting = position_weighting or PositionWeighting()
        self._projection = None
        if layer.is_wide:
            weight = layer.read_weight(network)
            self._projection = weight.reshape(layer.groups, layer.outputs, -1).mT
        self._buffer: list[_WeightedPatches] = []
        self._total: Moments | None = None

    def add(self, tensors: Tensors, mask: np.ndarray, original: np.ndarray | None = None) -> None:
        """Add one batch, whose `tensors` hold the layer's inputs.

        To measure the drift too, give the layer's `refit_target` both among the tensors and as the
        `original` network computed it.
        """
        layer = self._layer
        for use in layer.uses:
            # A table's moments are of its lookups alone, even if the output head shares its weight.
            if use.flipped or use.is_lookup != (layer.kind == "table"):
                continue
            source = tensors[use.source]
            if use.is_lookup:
                self._count_lookups(source[patches.unpadded_positions(source.shape, mask)])
                continue
            inputs = patches.Patches(layer, self._network.producers[use.result], source)
            drift = None
            if original is not None and layer.refit_target:
                drift = self._drift(original, tensors[layer.refit_target], inputs.shape)
            self._sample(inputs, drift, mask)
        if sum(part.values.size for part in self._buffer) >= _BUFFERED_VALUES:
            self._flush()

    def result(self) -> Moments | None:
        """Return the moments so far, or None if no position was seen."""
        self._flush()
        return self._total

    def _drift(
        self, original: np.ndarray, current: np.ndarray, positions: tuple[int, ...]
    ) -> np.ndarray:
        """Return the drift at each position, with its channels last.

        It is taken as zero if the target's positions are not the layer's. That happens when the
        target is a sum that broadcasts, or its shape depends on values.
        """
        layer = self._layer
        shape = (*positions, layer.groups * layer.outputs)
        if current.shape != original.shape or patches.channels_last(layer, current).shape != shape:
            return np.zeros(shape, np.float32)
        return patches.channels_last(layer, original.astype(np.float32) - current)

    def _sample(self, inputs: patches.Patches, drift: np.ndarray | None, mask: np.ndarray) -> None:
        """Buffer some of a batch's patches, with the weights that their errors have in the cost."""
        unpadded = patches.unpadded_positions(inputs.shape, mask)
        if not unpadded.any():
            return
        weighting = self._position_weighting.on(unpadded, mask)
        weights = weighting.of_positions(unpadded)

        def buffer(chosen: np.ndarray, chosen_weights: np.ndarray, kind: str | None) -> None:
            drifts = None if drift is None else drift[np.unravel_index(chosen, unpadded.shape)]
            self._buffer_patches(inputs.at(chosen), drifts, chosen_weights, kind)

        # A first token that weighs much is taken from every row, and not left to chance.
        others = unpadded.copy()
        if weighting.first_token > _MIN_FIRST_TOKEN_WEIGHT and unpadded[..., 0].any():
            others[..., 0] = False
            firsts = np.flatnonzero(unpadded & ~others)
            buffer(firsts, weights.ravel()[firsts], "first tokens")
        chosen = patches.sample_positions(others, self._patches_per_row * len(mask), self._random)
        if chosen.size:  # Together, the chosen patches stand for all the other positions.
            chosen_weights = weights.ravel()[chosen]
            buffer(chosen, chosen_weights * (weights[others].sum() / chosen_weights.sum()), None)

        # The layer is linear, so the sum of a row's errors is its length times the error on its
        # mean patch. The cost of that sum goes by the square of the length.
        lengths = unpadded.reshape(len(unpadded), -1).sum(axis=1, dtype=np.float32)
        if weighting.pooled_share * lengths.max() > _MIN_POOLED_WEIGHT:
            mean_drifts = None
            if drift is not None:
                drift_sums = (drift * unpadded[..., None]).sum(axis=tuple(range(1, unpadded.ndim)))
                mean_drifts = drift_sums / np.maximum(lengths, 1)[:, None]
            row_weights = np.float32(weighting.pooled_share) * lengths**2
            self._buffer_patches(inputs.means(unpadded), mean_drifts, row_weights, "means")

    def _buffer_patches(
        self, values: np.ndarray, drifts: np.ndarray | None, weights: np.ndarray, kind: str | None
    ) -> None:
        if drifts is not None:  # (count, groups * outputs) -> (groups, count, outputs)
            drifts = drifts.reshape(len(drifts), self._layer.groups, -1).swapaxes(0, 1)
        if self._projection is not None:
            values = values @ self._projection
        self._buffer.append(_WeightedPatches(values, drifts, weights, kind))

    def _flush(self) -> None:
        """Add the buffered patches to the total."""
        if not self._buffer:
            return
        values, drifts, weights, _ = zip(*self._buffer, strict=True)
        all_drifts = None if drifts[0] is None else np.concatenate(drifts, axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            moments = Moments.from_patches(
                np.concatenate(values, axis=1), all_drifts, np.concatenate(weights)
            )
            for part in self._buffer:
                if part.kind:
                    rows = int(np.count_nonzero(part.weights))
                    sums = RowPatchSums.from_patches(part.values, part.weights, rows)
                    moments.add_row_patches(part.kind, sums)
        if not _is_finite(moments):
            raise overflow_error(self._layer)
        self._total = merge_moments(self._total, moments)
        self._buffer = []

    def _count_lookups(self, indices: np.ndarray) -> None:
        """Add how often each row of an embedding table is read. An index may be negative."""
        if not indices.size:
            return
        table_rows = self._layer.inputs
        # Moments have a first axis for a convolution's groups, and a table has one group.
        frequencies = np.bincount(indices % table_rows, minlength=table_rows)[None] / indices.size
        self._total = merge_moments(self._total, Moments(indices.size, indices.size, frequencies))


def _is_finite(moments: Moments) -> bool:
    assert moments.scatter is not None
    traces = np.einsum("gii", moments.scatter)  # If they are finite, so is every entry.
    if not np.isfinite(traces).all():
        return False
    return moments.mean_drift is None or bool(np.isfinite(moments.mean_drift).all())
