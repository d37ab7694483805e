"""What tasks send on: states, which merge, and the items that a later step needs."""

import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ndspark.ml.evaluation import examples
from ndspark.ml.evaluation.examples import Example
from ndspark.ml.metrics.measure import Items, Measure
from ndspark.ml.metrics.tally import Tally
from ndspark.ml.tasks.probabilities import Reading

Measures = Mapping[str, Sequence[Measure]]  # each metric's measure for each model

# A record's `kind` says what its pickle holds. Those of one `shard` meet in one task.
RECORDS = "kind string, shard string, content binary"
STATE, SUMMED, RANKED, MOVES = "state", "summed", "ranked", "moves"


def records(found: Sequence[tuple[str, str, Any]]) -> pa.RecordBatch:
    """Pack values that only this job's own tasks and driver will open."""
    kinds, shards = (pa.array([record[i] for record in found], pa.string()) for i in (0, 1))
    contents = pa.array([pickle.dumps(record[2], 5) for record in found], pa.binary())
    return pa.record_batch({"kind": kinds, "shard": shards, "content": contents})


def opened(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    for batch in batches:
        yield from (pickle.loads(content.as_buffer()) for content in batch["content"])


@dataclass
class State:
    counts: Counter[Any] = field(default_factory=Counter)  # rows by group, and other sums by name
    tallies: dict[tuple[str, int], Tally] = field(default_factory=dict)  # by metric and model
    powers: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)  # by metric and group
    examples: list[Example] = field(default_factory=list)
    failure: str = ""  # why a row could not be scored

    def tally(self, name: str, side: int) -> Tally:
        return self.tallies.setdefault((name, side), Tally())

    def merge(self, other: "State") -> None:
        self.counts.update(other.counts)
        self.failure = self.failure or other.failure
        for key, tally in other.tallies.items():
            self.tally(*key).merge(tally)
        for key, powers in other.powers.items():
            self.powers[key] = self.powers.get(key, 0) + powers
        self.examples = examples.best(self.examples + other.examples)

    @classmethod
    def of(cls, states: Iterable["State"]) -> "State":
        whole = cls()
        for state in states:
            whole.merge(state)
        return whole


@dataclass(frozen=True)
class Sliced:
    """Items whose rows are numbered across the table, with each item's slice if there are any."""

    items: Items
    groups: np.ndarray | None

    @classmethod
    def of(cls, items: Items, first_row: int, groups: np.ndarray | None) -> "Sliced":
        numbered = replace(items, rows=items.rows.astype(np.int64) + first_row)
        return cls(numbered, None if groups is None else groups[items.rows])

    @classmethod
    def joined(cls, pieces: Sequence["Sliced"]) -> "Sliced":
        groups = [piece.groups for piece in pieces if piece.groups is not None]
        items = Items.joined([piece.items for piece in pieces])
        return cls(items, np.concatenate(groups) if groups else None)

    def __getitem__(self, chosen: np.ndarray) -> "Sliced":
        return Sliced(self.items[chosen], None if self.groups is None else self.groups[chosen])


@dataclass(frozen=True)
class Piece:
    """Some items of one metric, for each model and reading."""

    name: str
    sliced: dict[tuple[int, Reading], Sliced]

    @classmethod
    def joined(cls, pieces: Sequence["Piece"]) -> "Piece":
        keys = {key for piece in pieces for key in piece.sliced}
        parts = {key: [p.sliced[key] for p in pieces if key in p.sliced] for key in keys}
        return cls(pieces[0].name, {key: Sliced.joined(found) for key, found in parts.items()})


def split(values: np.ndarray, count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Deal whole numbers into `count` shards, and yield the places of each shard's."""
    shards = (values.astype(np.int64) % count).astype(np.uint8)
    pieces = np.split(np.argsort(shards, kind="stable"), np.bincount(shards).cumsum()[:-1])
    return ((shard, places) for shard, places in enumerate(pieces) if len(places))
