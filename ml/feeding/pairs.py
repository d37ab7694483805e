"""Pairs of texts that go through a model one at a time, and get one score between them.

An embedder is judged this way: the score of a pair is the cosine of its two embeddings.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.tasks import Task

SCORE = "score"
"""The name under which a pair's score is returned, in place of the model's own outputs."""


class PairScoring(NamedTuple):
    """Which output of a model scores a pair of texts, and what callers get instead of it."""

    source: str  # The model's output that is computed for both texts.
    results: dict[str, Output]  # It has one entry, `SCORE`: a float32 for each row.


def describe_pair_scoring(task: Task, outputs: Mapping[str, Output]) -> PairScoring:
    """Say how a model with these outputs scores pairs, if its task `compares_text_pairs`."""
    source = task.outputs[0] if task.outputs[0] in outputs else next(iter(outputs), "")
    port = Port(SCORE, np.dtype(np.float32), ("N",))
    return PairScoring(source, {SCORE: Output(port, rank=1, has_rows=True, alone=False)})
