"""Fit an embedder's loss to the embeddings that the original gives the rows."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.shards import Shard, make_shards, read_shards
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph.partial import PartialSession
from ndspark.ml.tasks.similarity_loss import SimilarityError

_MAX_TASKS = 8


def fit_similarity_loss(
    workspace: Workspace, runner: TaskRunner, cache: MeasurementCache
) -> Workspace:
    """Return the workspace with its `SimilarityError` fitted, or as it is if it has none."""
    scored_tensors = list(workspace.scored_tensors)
    for index, scored in enumerate(scored_tensors):
        if not isinstance(scored.loss, SimilarityError):
            continue
        entry = cache.entry_name("embeddings", ".npz", scored.tensor)
        stored = cache.get(entry)
        if stored is None:
            shards = make_shards(workspace, workspace.row_counts.influence, min_shards=1)
            parts = np.array_split(np.arange(len(shards)), min(len(shards), _MAX_TASKS))
            embed = functools.partial(_embed, workspace, index, shards)
            results = runner.run_all([functools.partial(embed, part.tolist()) for part in parts])
            stored = {"embeddings": np.concatenate(results)}
            cache.put(entry, stored)
        scored_tensors[index] = replace(scored, loss=scored.loss.fitted_to(stored["embeddings"]))
    return replace(workspace, scored_tensors=tuple(scored_tensors))


def _embed(
    workspace: Workspace, index: int, shards: Sequence[Shard], numbers: Sequence[int]
) -> np.ndarray:
    """Return one of the scored tensors for these shards, as `(rows, width)`. It is a task."""
    scored = workspace.scored_tensors[index]
    session = PartialSession(workspace.network.open(), [scored.tensor])
    embeddings = [
        scored.positions(session(batch.feeds), batch.mask)
        for _, batches in read_shards(shards, numbers)
        for batch in batches
    ]
    return np.concatenate(embeddings, dtype=np.float32)
