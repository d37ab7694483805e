"""The steps of a tree aggregation as they run on executors, with a Spark shuffle between them.

Each step is a function for `mapInArrow`. It reads messages and writes messages, and the shuffle
after it takes each message to the task that is its `target`.

1. `sum_shards` has one task for each subtree. It runs that subtree's shards, and sums them.
2. `merge_sums` adds up the sums of up to eight nodes, which climbs three levels of the tree. It is
   repeated until the root is that near, so a cluster of up to eight cores skips it.
3. `finish` has one task for each result task. It adds the last sums, and runs the result task.

Messages about timing pass through all later steps, and reach the driver with the results.
"""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ndspark.compress.execution import messages
from ndspark.compress.execution.aggregation import (
    ROOT,
    PartialSums,
    ResultTask,
    TreeAggregation,
    depth_of,
    nodes_at,
)
from ndspark.compress.execution.messages import RecordBatches

_LEVELS_PER_SHUFFLE = 3
_MAX_KEY_GROUPS = 16  # In a merging step, up to this many tasks share the keys of one node.


@dataclass(frozen=True)
class ShufflePlan:
    """The route of each sum: from its subtree, up the tree, to the result tasks that need it."""

    aggregation: TreeAggregation
    subtree_depth: int  # the level of the tree that has a task of the first step for each node
    # For each key, the result tasks that need it. A key's position here is its number in messages.
    consumers: dict[Hashable, list[int]]
    result_task_count: int
    levels_per_shuffle: int

    @classmethod
    def of(
        cls, aggregation: TreeAggregation, result_tasks: Sequence[ResultTask[Any]], parallelism: int
    ) -> "ShufflePlan":
        consumers: dict[Hashable, list[int]] = {}
        for index, task in enumerate(result_tasks):
            for key in dict.fromkeys(task.keys):
                consumers.setdefault(key, []).append(index)
        depth = aggregation.task_depth(parallelism)
        return cls(aggregation, depth, consumers, len(result_tasks), _LEVELS_PER_SHUFFLE)

    @property
    def merge_depths(self) -> range:
        """The level of the tree that each merging step reaches, in running order."""
        return range(self.subtree_depth - self.levels_per_shuffle, 0, -self.levels_per_shuffle)

    def merge_task_count(self, depth: int) -> int:
        """Count the tasks of a merging step: one for each group of keys at each node."""
        return len(nodes_at(depth)) * self._key_groups

    @property
    def _key_groups(self) -> int:
        return max(min(len(self.consumers), _MAX_KEY_GROUPS), 1)

    def sum_shards(self, batches: RecordBatches) -> Iterator[pa.RecordBatch]:
        """Run the first step. Its input rows have an `id`, which is the index of a subtree."""
        indices = [index for batch in batches for index in batch["id"].to_pylist()]
        for index in indices:
            node = nodes_at(self.subtree_depth)[index]
            shard_seconds: defaultdict[int, float] = defaultdict(float)
            yield from self._send_up(self.aggregation.sum_subtree(node, shard_seconds), node)
            yield from _report_seconds(0, list(shard_seconds.values()), sender=node)
            if index == 0:
                every_task = range(self.result_task_count)
                yield from messages.encode(None, messages.START, targets=every_task)

    def merge_sums(self, depth: int, batches: RecordBatches) -> Iterator[pa.RecordBatch]:
        """Run one task of the merging step that reaches this depth."""
        start = time.perf_counter()
        keys = list(self.consumers)
        sums = None
        for message in messages.decode(batches):
            if message.key < 0:
                yield from messages.forward(message)
                continue
            if sums is None:  # A task learns which one it is from the target of its messages.
                task = message.target
                node = nodes_at(depth)[task // self._key_groups]
                sums = PartialSums(self.aggregation, node)
            sums.add(keys[message.key], message.node, message.value)
        if sums is None:
            return
        yield from self._send_up(sums.totals().items(), node)
        round_number = 1 + self.merge_depths.index(depth)
        sender = -(
            self.merge_task_count(depth) + task
        )  # No other task of any step has this number.
        yield from _report_seconds(round_number, [time.perf_counter() - start], sender)

    def finish(
        self, result_tasks: Sequence[ResultTask[Any]], batches: RecordBatches
    ) -> Iterator[pa.RecordBatch]:
        """Run one task of the last step. Its result is a value, with the seconds that it took."""
        start = time.perf_counter()
        keys = list(self.consumers)
        sums = PartialSums(self.aggregation, ROOT)
        for message in messages.decode(batches):
            task = message.target  # Every message has the same, and at least `START` arrives.
            if message.key >= 0:
                sums.add(keys[message.key], message.node, message.value)
            elif message.key != messages.START:
                yield from messages.forward(message)
        result = result_tasks[task].run(sums.totals())
        timed_result = (result, time.perf_counter() - start)
        yield from messages.encode(timed_result, messages.RESULT, targets=[task])

    def _send_up(self, sums: Iterable[tuple[Hashable, Any]], node: int) -> Iterator[pa.RecordBatch]:
        """Address a node's sums to the tasks of the next step. Drop those that no task needs."""
        key_numbers = {key: number for number, key in enumerate(self.consumers)}
        next_depth = depth_of(node) - self.levels_per_shuffle
        for key, value in sums:
            if key not in key_numbers:
                continue
            if next_depth > 0:
                ancestor = node // 2**self.levels_per_shuffle
                first_task = nodes_at(next_depth).index(ancestor) * self._key_groups
                targets = [first_task + key_numbers[key] % self._key_groups]
            else:
                targets = self.consumers[key]
            yield from messages.encode(value, key_numbers[key], node, targets)


def _report_seconds(
    round_number: int, seconds: list[float], sender: int
) -> Iterator[pa.RecordBatch]:
    """Send timings to the driver. `sender` keeps the message apart from those of other tasks."""
    return messages.encode((round_number, seconds), messages.TASK_SECONDS, sender)
