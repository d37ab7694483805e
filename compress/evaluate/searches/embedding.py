"""Embed rows in the job's tasks, and bring their vectors to the driver."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ndspark.compress.data.rows import Chunk
from ndspark.compress.evaluate.reference import lazy_runner
from ndspark.compress.evaluate.searches.held_out import (
    OwnRowsSearch,
    SearchRows,
    as_vectors,
    joined,
)
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import TaskRunner
from ndspark.ml.graph.model.linked import LinkedModel

T = TypeVar("T")

_MOST_TASK_CHUNKS = 16  # This bounds the vectors that one task returns.


def embed(
    model: Broadcast[LinkedModel], output: str, chunks: Sequence[Chunk], runner: TaskRunner
) -> np.ndarray:
    """Return `(rows, features)` for all the rows of these chunks, in order."""
    return np.concatenate(_in_tasks(functools.partial(_embed, model, output), chunks, runner))


def embed_with_queries(
    model: Broadcast[LinkedModel],
    search: OwnRowsSearch,
    chunks: Sequence[Chunk],
    runner: TaskRunner,
) -> SearchRows:
    """Return the vectors of these rows, and of the queries that stand for them."""
    return joined(_in_tasks(functools.partial(_embed_with_queries, model, search), chunks, runner))


def _in_tasks(
    work: Callable[[Sequence[Chunk]], T], chunks: Sequence[Chunk], runner: TaskRunner
) -> list[T]:
    step = min(math.ceil(len(chunks) / runner.parallelism), _MOST_TASK_CHUNKS)
    starts = range(0, len(chunks), step)
    return runner.run_all([functools.partial(work, chunks[at : at + step]) for at in starts])


def _embed(model: Broadcast[LinkedModel], output: str, chunks: Sequence[Chunk]) -> np.ndarray:
    run = lazy_runner(model, [output])
    by_chunk = (chunk.batches() for chunk in chunks)
    return np.concatenate([as_vectors(batches, run(batches), output) for batches in by_chunk])


def _embed_with_queries(
    model: Broadcast[LinkedModel], search: OwnRowsSearch, chunks: Sequence[Chunk]
) -> SearchRows:
    run = lazy_runner(model, [search.output])
    by_chunk = []
    for chunk in chunks:
        batches, queries = chunk.batches(), search.query_batches(chunk)
        by_chunk.append(search.observe(chunk, batches, queries, run(batches + queries)))
    return joined(by_chunk)
