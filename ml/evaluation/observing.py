"""The one pass over the table: each task runs every model on its rows, and observes them."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext

from ndspark.ml.evaluation import examples
from ndspark.ml.evaluation.labels import LabelDecoder
from ndspark.ml.evaluation.state import (
    RANKED,
    STATE,
    SUMMED,
    Measures,
    Piece,
    Sliced,
    State,
    records,
    split,
)
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.answered import Answered, picture_size
from ndspark.ml.metrics.measure import Ranked
from ndspark.ml.metrics.tally import ALL
from ndspark.ml.scoring.chunks import Chunks, Types
from ndspark.ml.scoring.scored import Scored
from ndspark.ml.scoring.scorer import Scorer
from ndspark.spark_ext.errors import UserError

CONFUSION = "\0confusion"  # the page's own, which is no result
SHARDS = 64  # that the classes of a ranked metric are spread over


@contextmanager
def blaming(side: int, models: int) -> Iterator[None]:
    """Say which of two models an error is about."""
    try:
        yield
    except UserError as error:
        if models == 1:
            raise
        raise UserError(f"with the {('baseline', 'candidate')[side]}, {error}") from None


def _taken(rows: Rows, kept: np.ndarray) -> Rows:
    if kept.all():
        return rows
    return rows[kept] if isinstance(rows, np.ndarray) else [rows[i] for i in np.flatnonzero(kept)]


@dataclass(frozen=True)
class Observer:
    """A task's batches hold the models' columns, then the `extras` by name.

    Those are "label", "slice", "name", "order", "height" and "width", each only if there is one.
    """

    scorers: Sequence[Scorer]
    measures: Measures
    types: Types
    extras: Sequence[str]
    decoder: LabelDecoder
    slices: Sequence[str | None]
    spread: Sequence[str]  # the metrics that get an interval
    shown: str  # the metric that chooses the examples

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        task, state = context.partitionId() if context else 0, State()
        chunks = Chunks(self.scorers[0].plan)
        for arrays in (chunk for batch in batches for chunk in chunks.of(batch.columns)):
            given = dict(zip(self.types, arrays, strict=False))
            extras = dict(zip(self.extras, arrays[len(given) :], strict=True))
            needed = [*given.values(), *(extras[n] for n in ("label",) if n in extras)]
            if any(array.null_count for array in needed):
                whole = np.logical_and.reduce([np.asarray(array.is_valid()) for array in needed])
                self._count(state, "skipped", extras, ~whole)
                if not whole.any():
                    continue
                given, extras = (
                    {n: a.filter(whole) for n, a in d.items()} for d in (given, extras)
                )
            scored = [self._score(side, given, state) for side in range(len(self.scorers))]
            valid = np.logical_and.reduce([each.valid for each in scored])
            labels, unread = self.decoder(extras["label"]) if "label" in extras else (None, {})
            valid[list(unread)] = False
            if not valid.all():
                self._count(state, "errors", extras, ~valid)
                failures = (unread, *(each.errors for each in scored))
                state.failure = next(why for each in failures for why in each.values())
                if not valid.any():
                    continue
                extras = {name: array.filter(valid) for name, array in extras.items()}
            labels = None if labels is None else _taken(labels, valid)
            sides, cells = self._answered(scored, valid, labels, extras)
            held = [
                rows for each in scored for rows in (*each.outputs.values(), *each.cells.values())
            ]
            held += [] if labels is None else [labels]
            chunks.learn(held, sum(each.prepared for each in scored))
            if found := self._observe(
                sides, cells, extras, (task << 40) + state.counts[ALL], state
            ):
                yield records(found)
        yield records([(STATE, f"{STATE} {task % SHARDS}", state)])

    def _groups(self, extras: Mapping[str, pa.Array]) -> np.ndarray | None:
        if "slice" not in extras:
            return None
        groups = pc.index_in(extras["slice"], pa.array(self.slices, extras["slice"].type))
        if groups.null_count:
            raise UserError("the slices changed between two readings. Write the rows to a table.")
        return groups.to_numpy().astype(np.int16)

    def _count(
        self, state: State, what: str, extras: Mapping[str, pa.Array], chosen: np.ndarray
    ) -> None:
        state.counts[what, ALL] += int(chosen.sum())
        if chosen.any() and (groups := self._groups(extras)) is not None:
            state.counts.update((what, group) for group in groups[chosen].tolist())

    def _score(self, side: int, given: Mapping[str, pa.Array], state: State) -> Scored:
        scorer = self.scorers[side]
        scorer.session()  # loading a model is no part of its latency
        start, types = time.perf_counter(), {name: self.types[name] for name in scorer.columns}
        with blaming(side, len(self.scorers)):
            scored = scorer.score([given[name] for name in types], types)
        state.counts["seconds", side] += time.perf_counter() - start  # type: ignore[assignment]
        return scored

    def _answered(
        self,
        scored: Sequence[Scored],
        valid: np.ndarray,
        labels: Rows | None,
        extras: Mapping[str, pa.Array],
    ) -> tuple[list[Answered], dict[str, Rows]]:
        """Return each model's answers for the rows that all scored, and those rows' inputs."""
        order = pc.fill_null(extras["order"], 0).to_numpy() if "order" in extras else None
        sides: list[Answered] = []
        for scorer, each in zip(self.scorers, scored, strict=True):
            kept, feeder = valid[each.valid], scorer.plan.feeder
            cells = {name: _taken(rows, kept) for name, rows in each.cells.items()}
            outputs = {name: _taken(rows, kept) for name, rows in each.outputs.items()}
            inputs = {port.name: cells[feeder.columns[port.name]] for port in feeder.wiring.direct}
            facts = list(_taken(each.facts, kept)) if feeder.card else []
            first = next(iter(cells.values()))
            own = Answered(len(first), outputs, labels, facts, inputs, _Sizes(extras, first), order)
            sides.append(replace(own, baseline=sides[0]) if sides else own)
        return sides, cells

    def _observe(
        self,
        sides: Sequence[Answered],
        cells: Mapping[str, Rows],
        extras: Mapping[str, pa.Array],
        first_row: int,
        state: State,
    ) -> list[tuple[str, str, Any]]:
        groups = self._groups(extras)
        state.counts[ALL] += sides[0].count
        if groups is not None:
            state.counts.update(dict(enumerate(np.bincount(groups).tolist())))
        if cut := [[facts.cut for facts in side.facts] for side in sides if side.facts]:
            self._count(state, "cut", extras, np.any(cut, 0))
        found: list[tuple[str, str, Any]] = []
        for name, measures in self.measures.items():
            sliced: dict[Any, Sliced] = {}
            for side, (measure, answered) in enumerate(zip(measures, sides, strict=True)):
                with blaming(side, len(sides)):
                    seen = measure.observe(answered)
                state.tally(name, side).update(measure, seen, None if name == CONFUSION else groups)
                if isinstance(measure, Ranked) or name in self.spread:
                    sliced |= {(side, r): Sliced.of(i, first_row, groups) for r, i in seen.items()}
            if isinstance(measures[0], Ranked):
                shards: dict[int, dict[Any, Sliced]] = defaultdict(dict)
                for key, own in sliced.items():
                    for shard, places in split(own.items.keys, SHARDS):
                        shards[shard][key] = own[places]
                found += [(RANKED, f"{n} {name}", Piece(name, own)) for n, own in shards.items()]
            elif sliced:
                found.append((SUMMED, "", Piece(name, sliced)))
        misses = [m.misses(side) for m, side in zip(self.measures[self.shown], sides, strict=True)]
        more = examples.candidates(misses, state.examples, cells, extras.get("name"), groups)
        state.examples = examples.best([*state.examples, *more])
        return found


@dataclass(frozen=True)
class _Sizes:
    """Each photo's size, found when asked for: in the table's columns, or from its pixels."""

    extras: Mapping[str, pa.Array]
    cells: Rows

    def __getitem__(self, row: int) -> tuple[int, int] | None:
        size = [
            self.extras[side][row].as_py() for side in ("height", "width") if side in self.extras
        ]
        return (size[0], size[1]) if size and all(size) else picture_size(self.cells[row])
