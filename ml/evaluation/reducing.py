"""Bring the tasks' records down to one state on the executors. The driver gets only that."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ndspark.ml.evaluation.state import (
    MOVES,
    RANKED,
    RECORDS,
    STATE,
    SUMMED,
    Measures,
    Piece,
    State,
    opened,
    records,
    split,
)
from ndspark.ml.metrics import intervals
from ndspark.ml.metrics.measure import Ranked
from ndspark.ml.metrics.tally import ALL, Estimate, influence, scopes

Estimates = Mapping[str, Sequence[Mapping[int, Estimate]]]  # by metric, model and group
_ROW_SHARDS = 16


def _merged(states: DataFrame) -> State:
    def merge(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        state = State.of(opened(batches))
        finished = [example.finished() for example in state.examples]
        yield records([(STATE, "", replace(state, examples=finished))])

    rows = states.repartition(1).mapInArrow(merge, RECORDS).collect()
    return State.of(pickle.loads(row.content) for row in rows)


def _by_shard(found: DataFrame, change: Any) -> DataFrame:
    def each(table: pa.Table) -> pa.Table:
        return pa.Table.from_batches([records(change(list(opened(table.to_batches()))))])

    return found.groupBy("shard").applyInArrow(each, RECORDS)


def totals(observed: DataFrame, measures: Measures) -> State:
    """Merge the tasks' states, and rank each class's items where they meet."""

    def rank(contents: list[Any]) -> list[tuple[str, str, Any]]:
        if isinstance(contents[0], State):
            return [(STATE, "", State.of(contents))]
        state, piece = State(), Piece.joined(contents)
        for (side, reading), own in piece.sliced.items():
            measure = measures[piece.name][side]
            assert isinstance(measure, Ranked)
            state.tally(piece.name, side).rank(measure, reading, own.items, own.groups)
        return [(STATE, "", state)]

    found = observed.where(F.col("kind") != SUMMED)
    ranked = any(isinstance(each[0], Ranked) for each in measures.values())
    return _merged(_by_shard(found, rank) if ranked else found)


@dataclass(frozen=True)
class _Moves:
    """How far rows move one metric: (rows, overall and in the slice, first model's and drop)."""

    name: str
    rows: np.ndarray
    groups: np.ndarray
    moves: np.ndarray

    @classmethod
    def added(cls, parts: Sequence["_Moves"]) -> "_Moves":
        """Add up what belongs to the same row."""
        each = zip(*((part.rows, part.groups, part.moves) for part in parts), strict=True)
        rows, groups, moves = map(np.concatenate, each)
        rows, first, which = np.unique(rows, return_index=True, return_inverse=True)
        sums = [np.bincount(which, column, len(rows)) for column in moves.reshape(-1, 4).T]
        return cls(parts[0].name, rows, groups[first], np.stack(sums, 1).reshape(-1, 2, 2))

    def __getitem__(self, chosen: np.ndarray) -> "_Moves":
        return _Moves(self.name, self.rows[chosen], self.groups[chosen], self.moves[chosen])

    def state(self) -> State:
        state, sliced = State(), self.groups if (self.groups != ALL).all() else None
        for scope, groups in enumerate(scopes(sliced, len(self.rows))):
            names, which = np.unique(groups, return_inverse=True)
            powers = np.stack([intervals.powers(m, which) for m in self.moves[:, scope].T], 1)
            state.powers |= {
                (self.name, g): p for g, p in zip(names.tolist(), powers, strict=False)
            }
        return state


def spreads(observed: DataFrame, measures: Measures, estimates: Estimates) -> State:
    """Sum the powers of each row's influence, now that the values are known."""
    slopes = {}
    for name, sides in estimates.items():
        groups = [*range(len(sides[0]) - 1), ALL]  # so that ALL, -1, indexes the last
        values = [(sides[0][group].value, sides[-1][group].value) for group in groups]
        slopes[name] = np.array([intervals.slopes(measures[name][0], *pair) for pair in values])

    def moves(piece: Piece) -> list[_Moves]:
        parts = []
        for side, estimate in enumerate(estimates.get(piece.name, ())):
            if (own := piece.sliced.get((side, estimate[ALL].reading))) is None:
                continue
            found, everyone = (
                np.zeros((len(own.items.rows), 2, 2)),
                scopes(own.groups, len(own.items.rows)),
            )
            for scope, groups in enumerate(everyone):
                each = influence(measures[piece.name][side], own.items, groups, estimate)
                with np.errstate(invalid="ignore"):
                    found[:, scope, 1] = each * slopes[piece.name][groups, side]
                found[:, scope, 0] = 0 if side else each
            parts.append(_Moves(piece.name, own.items.rows, everyone[-1], found))
        return [_Moves.added(parts)] if parts else []

    def sum_up(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        each = (found.state() for piece in opened(batches) for found in moves(piece))
        yield records([(STATE, "", State.of(each))])

    def by_class(pieces: list[Piece]) -> list[tuple[str, str, Any]]:
        return [
            (MOVES, f"{shard} {found.name}", found[places])
            for found in moves(Piece.joined(pieces))
            for shard, places in split(found.rows, _ROW_SHARDS)
        ]

    def by_row(parts: list[_Moves]) -> list[tuple[str, str, Any]]:
        return [(STATE, "", _Moves.added(parts).state())]

    kinds = {RANKED if isinstance(measures[name][0], Ranked) else SUMMED for name in estimates}
    states = []
    if SUMMED in kinds:
        states.append(observed.where(F.col("kind") == SUMMED).mapInArrow(sum_up, RECORDS))
    if RANKED in kinds:
        states.append(
            _by_shard(_by_shard(observed.where(F.col("kind") == RANKED), by_class), by_row)
        )
    return _merged(states[0].union(states[1]) if len(states) > 1 else states[0])
