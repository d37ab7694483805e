"""Refit a network after its picture has shrunk, toward the pooled features of the full picture.

Only what follows the global pool is changed. The maps before it have no counterpart at full size,
and making them imitate the original's statistics or its resampled maps loses more than it gains.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ndspark.compress.analysis.score import divergence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.editor import Edit, NetworkEditor, apply_edits, set_constants
from ndspark.compress.graph.footprint import Candidate
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep
from ndspark.compress.techniques.base import Fitting
from ndspark.compress.techniques.resolution.correction import Correction, fit_corrections
from ndspark.compress.techniques.resolution.nodes import shrink_picture
from ndspark.compress.techniques.resolution.trunk import Features, Trunk

_LEAST_ROWS = 8  # Fewer say too little of a channel's variance.
_FOLDS = 4
_LEAST_GAIN = 0.03  # A richer correction must lower the loss by this share, or it may be luck.

Corrections = Mapping[Features, Correction]


class PooledBatch(NamedTuple):
    """A batch's features, with whatever else the rest of the network reads."""

    tensors: Tensors
    rows: int  # how many of its rows are real
    mask: np.ndarray


class Refitter:
    """Refits candidates on the first so many rows, and runs no size of the picture twice."""

    def __init__(self, trunk: Trunk, rows: int) -> None:
        self._trunk = trunk
        self._rows = rows
        self._batches: dict[Candidate | None, list[PooledBatch]] = {}  # None is the full size.

    def edits(self, candidates: Sequence[Candidate], fitting: Fitting) -> list[Edit]:
        """Return for each candidate the edit that shrinks the picture and corrects the features."""
        workspace, runner, _ = fitting
        trunk, batches = self._trunk, self._batches
        chosen: Sequence[Corrections] = [{}] * len(candidates)
        if trunk.features and self._rows >= _LEAST_ROWS:
            missing = [one for one in (None, *candidates) if one not in batches]
            run = functools.partial(_pooled_batches, workspace, trunk, self._rows)
            if missing:
                results = runner.run_all([functools.partial(run, one) for one in missing])
                batches.update(zip(missing, results, strict=True))
            choose = functools.partial(_best_corrections, workspace, trunk.features)
            chosen = runner.run_all(
                [functools.partial(choose, batches[one], batches[None]) for one in candidates]
            )
        pairs = zip(candidates, chosen, strict=True)
        return [functools.partial(_shrink_and_correct, trunk, *pair) for pair in pairs]


def _pooled_batches(
    workspace: Workspace, trunk: Trunk, rows: int, candidate: Candidate | None
) -> list[PooledBatch]:
    """Run the first rows up to the features, at a candidate's size or at the full one."""
    network, names = workspace.network.open(), [one.name for one in trunk.features]
    later = network.downstream(names).difference(names)
    earlier = [name for name in network.activations if name not in later]
    kept = tensors_to_keep(network, [earlier, workspace.scored_names], [(), ()])[0]
    if candidate is not None:
        network = apply_edits(network, functools.partial(shrink_picture, trunk, *candidate))
    session = PartialSession(network, [*names, *kept])
    return [
        PooledBatch(session(batch.feeds), len(batch.rows), batch.mask)
        for batch in workspace.rows.batches(rows)
    ]


def _best_corrections(
    workspace: Workspace,
    features: Sequence[Features],
    small: Sequence[PooledBatch],
    full: Sequence[PooledBatch],
) -> Corrections:
    """Choose the kind of correction by cross-validation, and fit it on all the rows."""
    pairs = {one: (_stacked(small, one), _stacked(full, one)) for one in features}
    if not all(np.isfinite(pair).all() for pair in pairs.values()):
        return {}

    def fit(rows: np.ndarray) -> list[Corrections]:
        by_feature = [
            fit_corrections(x[rows], y[rows], may_shift=one.may_shift, may_mix=bool(one.head))
            for one, (x, y) in pairs.items()
        ]
        return [dict(zip(pairs, kind, strict=True)) for kind in zip(*by_feature, strict=True)]

    # Each row is corrected by what the rows of the other folds give.
    folds = np.arange(sum(batch.rows for batch in small)) % _FOLDS
    final = fit(folds >= 0)
    corrected = [{one.name: x.copy() for one, (x, _) in pairs.items()} for _ in final]
    for fold in range(_FOLDS):
        for corrections, values in zip(fit(folds != fold), corrected, strict=True):
            for one, correction in corrections.items():
                values[one.name][folds == fold] = correction.apply(pairs[one][0][folds == fold])

    losses = _losses(workspace, corrected, small, full)
    best = 0
    for kind, loss in enumerate(losses):
        if loss < (1 - _LEAST_GAIN) * losses[best]:
            best = kind
    return final[best]


def _stacked(batches: Sequence[PooledBatch], features: Features) -> np.ndarray:
    values = np.concatenate([batch.tensors[features.name][: batch.rows] for batch in batches])
    return values.reshape(len(values), -1).astype(np.float64)


def _losses(
    workspace: Workspace,
    variants: Sequence[Tensors],
    small: Sequence[PooledBatch],
    full: Sequence[PooledBatch],
) -> np.ndarray:
    """Return the score that the network has with each variant of all the rows' features."""
    run_rest = PartialSession(workspace.network.open(), workspace.scored_names)
    losses = np.zeros(len(variants))
    start = 0
    for batch, original in zip(small, full, strict=True):
        expected = run_rest(original.tensors)
        for index, variant in enumerate(variants):
            tensors = {name: array.copy() for name, array in batch.tensors.items()}
            for name, values in variant.items():
                real_rows = tensors[name][: batch.rows]
                real_rows[...] = values[start : start + batch.rows].reshape(real_rows.shape)
            loss = divergence(workspace.scored_tensors, expected, run_rest(tensors), batch.mask)
            losses[index] += batch.rows * loss
        start += batch.rows
    return losses


def _shrink_and_correct(
    trunk: Trunk, candidate: Candidate, corrections: Corrections, editor: NetworkEditor
) -> None:
    """Fold each correction into the layer that reads its features, or add nodes if none does."""
    size, crop = candidate
    shrink_picture(trunk, size, crop, editor)
    network = editor.network
    for features, correction in corrections.items():
        if head := features.head:
            weight = head.read_weight(network).reshape(head.outputs, head.inputs)
            weight, shift = correction.fold_into(weight)
            constants = {head.weight: head.to_stored_layout(weight)}
            set_constants(constants | head.shifted_bias(network, shift), editor)
        else:
            add_nodes = functools.partial(_scaled_and_shifted, editor, features, correction)
            editor.insert_after(features.name, add_nodes)


def _scaled_and_shifted(
    editor: NetworkEditor, features: Features, correction: Correction, name: str
) -> str:
    for op_type, values in (("Mul", correction.scale), ("Add", correction.shift)):
        array = values.reshape(features.row_shape).astype(features.dtype)
        constant = editor.add_constant(f"{features.name}/correction", array)
        name = editor.add_node(op_type, [name, constant], f"{features.name}/corrected")
    return name
