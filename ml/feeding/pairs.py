"""Pairs of texts that go through a model one at a time, and get one score between them.

An embedder is judged this way: the score of a pair is the cosine of its two embeddings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ndspark.ml.feeding.batch import Expansion
from ndspark.ml.feeding.raw import PreparedRows, RawColumn
from ndspark.ml.feeding.reading import ModelRows, TextReader, main_output
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.tasks import Task

SCORE = "score"
"""The name under which a pair's score is returned, in place of the model's own outputs."""


class PairScoring(NamedTuple):
    """Which output of a model scores a pair of texts, and what callers get instead of it."""

    source: str  # The model's output that is computed for both texts.
    results: dict[str, Output]  # It has one entry, `SCORE`: a float32 for each row.


def describe_pair_scoring(task: Task, outputs: Mapping[str, Output]) -> PairScoring:
    """Say how a model with these outputs scores pairs, if its task `compares_text_pairs`."""
    port = Port(SCORE, np.dtype(np.float32), ("N",))
    return PairScoring(
        main_output(task, outputs), {SCORE: Output(port, rank=1, has_rows=True, alone=False)}
    )


@dataclass(frozen=True)
class PairReader(TextReader):
    """Has the `inner` reader read each text of a pair alone. The first texts' rows come first."""

    inner: TextReader
    task: Task
    scoring: PairScoring

    def read(self, texts: Sequence[RawColumn], given: Mapping[str, RawColumn]) -> ModelRows:
        first, second = (self.inner.read([column], {}) for column in texts)
        cells: dict[str, Rows] = {
            name: [*rows, *second.tokens.cells[name]] for name, rows in first.tokens.cells.items()
        }
        tokens = PreparedRows(cells, first.tokens.facts + second.tokens.facts)
        sides = first.as_expansion(), second.as_expansion()
        facts = [
            replace(of_first, cut=True) if of_second.cut else of_first
            for of_first, of_second in zip(sides[0].facts, sides[1].facts, strict=True)
        ]
        owners = np.concatenate([side.owners for side in sides])
        return ModelRows(tokens, Expansion(owners, facts, partial(self._score, *sides)))

    def _score(
        self, first: Expansion, second: Expansion, outputs: Mapping[str, Rows]
    ) -> dict[str, Rows]:
        name = self.scoring.source
        rows = np.asarray(outputs[name])
        halves = np.split(rows.reshape(len(rows), -1), [len(first.owners)])
        vectors = [
            np.asarray(side.join({name: half})[name])
            for side, half in zip((first, second), halves, strict=True)
        ]
        return {SCORE: self.task.pair_score(*vectors).astype(np.float32)}

    def results(self, outputs: Mapping[str, Output]) -> dict[str, Output]:
        return self.scoring.results

    def sources(self, results: Sequence[str]) -> list[str]:
        return [self.scoring.source]
