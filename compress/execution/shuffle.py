"""The steps of a fold as they run on executors, with Spark's shuffle between them.

A value travels as rows, each a piece of its pickle. Only ndspark's own tasks write those.
"""

import pickle
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ndspark.compress.execution.aggregation import ROOT, PartialSums, ResultTask, TreeAggregation

Batches = Iterable[pa.RecordBatch]

SCHEMA = "target int, key int, node int, start long, size long, piece binary"
START, SECONDS, RESULT, SPAN = -1, -2, -3, -4  # keys that are not those of sums

_ARROW = pa.schema(
    {"target": pa.int32(), "key": pa.int32(), "node": pa.int32()}
    | {"start": pa.int64(), "size": pa.int64(), "piece": pa.binary()}
)
_CELL_BYTES = 2**22  # which the JVM's default heap copes with
_LEVELS = 3  # of the tree in one shuffle, so a task adds up at most eight sums of a key
_KEY_GROUPS = 16  # tasks that share the keys of one node, between the first step and the last


def rows(value: Any, key: int, node: int, targets: Iterable[int]) -> Iterator[pa.RecordBatch]:
    data = memoryview(pickle.dumps(value, protocol=5))
    for target in targets:
        for start in range(0, len(data), _CELL_BYTES):
            cells = (target, key, node, start, len(data), data[start : start + _CELL_BYTES])
            yield pa.record_batch([[cell] for cell in cells], schema=_ARROW)


def values(batches: Batches) -> Iterator[tuple[int, int, int, Any]]:
    """Yield each value once all its pieces have come, after its target, key and node."""
    partial: dict[tuple[int, int, int], bytearray] = {}
    received = Counter[tuple[int, int, int]]()
    for batch in batches:
        columns = (column.to_pylist() for column in batch.columns[:-1])
        for target, key, node, start, size, cell in zip(*columns, batch.columns[-1], strict=True):
            name, piece = (target, key, node), memoryview(cell.as_buffer())
            if name not in partial:
                partial[name] = bytearray(size)
            partial[name][start : start + len(piece)] = piece
            received[name] += len(piece)
            if received[name] == size:
                del received[name]
                yield *name, pickle.loads(partial.pop(name))


@dataclass(frozen=True)
class Route:
    """Where sums go: from the branches at `depth`, up the tree, to the finishes that need them."""

    tree: TreeAggregation
    depth: int
    readers: dict[Hashable, list[int]]
    finishes: int
    levels: int

    @classmethod
    def of(
        cls, tree: TreeAggregation, finishes: Sequence[ResultTask[Any]], parallelism: int
    ) -> "Route":
        readers: dict[Hashable, list[int]] = {}
        for index, finish in enumerate(finishes):
            for key in dict.fromkeys(finish.needs):
                readers.setdefault(key, []).append(index)
        return cls(tree, tree.depth(parallelism), readers, len(finishes), _LEVELS)

    @property
    def middle(self) -> range:
        """The depths at which sums are added on the way."""
        return range(self.depth - self.levels, 0, -self.levels)

    def tasks(self, depth: int) -> int:
        return self._groups << depth

    @property
    def _groups(self) -> int:
        return max(min(len(self.readers), _KEY_GROUPS), 1)

    def gather(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        for index in [index for batch in batches for index in batch["id"].to_pylist()]:
            node, seconds = (1 << self.depth) + index, Counter[int]()
            yield from self._onward(self.tree.climb(node, seconds), node)
            yield from rows((-1, list(seconds.values())), SECONDS, node, [0])
            if index == 0:  # Spark may pass over a task that gets no row
                yield from rows(None, START, 0, range(self.finishes))

    def add(self, depth: int, batches: Batches) -> Iterator[pa.RecordBatch]:
        keys, start, sums, task = list(self.readers), time.perf_counter(), None, 0
        for target, key, node, value in values(batches):
            if key < 0:
                yield from rows(value, key, node, [target])
            else:
                task, top = target, (1 << depth) + target // self._groups
                sums = sums or PartialSums(self.tree, top)
                sums.add(keys[key], node, value)
        if sums:
            yield from self._onward(sums.totals().items(), top)
            spent = self.middle.index(depth), [time.perf_counter() - start]
            yield from rows(spent, SECONDS, -self.tasks(depth) - task, [0])

    def finish(
        self, finishes: Sequence[ResultTask[Any]], batches: Batches
    ) -> Iterator[pa.RecordBatch]:
        keys, start, sums = list(self.readers), time.perf_counter(), PartialSums(self.tree, ROOT)
        for target, key, node, value in values(batches):
            if key in (SECONDS, SPAN):
                yield from rows(value, key, node, [target])
            elif key != START:
                sums.add(keys[key], node, value)
        result = finishes[target].run(sums.totals())
        yield from rows((result, time.perf_counter() - start), RESULT, 0, [target])

    def _onward(self, sums: Iterable[tuple[Hashable, Any]], node: int) -> Iterator[pa.RecordBatch]:
        numbers = {key: number for number, key in enumerate(self.readers)}
        above = node.bit_length() - 1 - self.levels
        for key, value in sums:
            if targets := self.readers.get(key):
                if above > 0:
                    place = (node >> self.levels) - (1 << above)
                    targets = [place * self._groups + numbers[key] % self._groups]
                yield from rows(value, numbers[key], node, targets)
