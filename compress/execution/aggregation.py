"""Sum values over shards of the rows, in an order that depends only on the number of shards.

Floating-point addition is not associative, so a sum that followed the cluster's size, or the order
in which tasks finish, would give a different model on each run. Here the shards are the leaves of a
binary tree, and a node's sum is always its left child's plus its right child's.

One task computes a whole subtree. That is a single shard on a large cluster, and many shards on a
small one, which then has fewer sums to send. The additions are the same either way.

Nodes are numbered as in a binary heap: the root is 1, and the children of `n` are `2n` and
`2n + 1`. The nodes of a level share the shards evenly, so some leaves may have none.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

ROOT = 1


def nodes_at(depth: int) -> range:
    """Return the nodes of one level of the tree. The root is at depth 0."""
    return range(2**depth, 2 ** (depth + 1))


def depth_of(node: int) -> int:
    return node.bit_length() - 1


def _sibling(node: int) -> int:
    return node ^ 1


class ResultTask(NamedTuple, Generic[T]):
    """A task that turns the totals of some keys into a result, such as a layer's new weight.

    It is given its own copy of the totals, which it may change.
    """

    keys: Sequence[Hashable]
    run: Callable[[Mapping[Any, Any]], T]


@dataclass(frozen=True)
class TreeAggregation:
    """What to sum: for each key, such as a layer's name, at most one value from each shard.

    `compute` takes the numbers of some shards, and yields `(shard, key, value)`. A value of None
    adds nothing. `merge` returns the sum of two values, and may add to the first in place.
    """

    shard_count: int
    compute: Callable[[range], Iterator[tuple[int, Hashable, Any]]]
    merge: Callable[[Any, Any], Any]

    def task_depth(self, parallelism: int) -> int:
        """Return the highest level that has a subtree for each of so many cores, or each shard."""
        return (min(parallelism, self.shard_count) - 1).bit_length()

    def shards_under(self, node: int) -> range:
        level = nodes_at(depth_of(node))
        index = node - level.start
        start = index * self.shard_count // len(level)
        end = (index + 1) * self.shard_count // len(level)
        return range(start, end)

    def sum_subtree(
        self, node: int, shard_seconds: defaultdict[int, float]
    ) -> Iterator[tuple[Hashable, Any]]:
        """Compute the shards under a node, and yield each key with its sum over them.

        A sum is yielded as soon as it is complete, so that its memory can be freed. The time that
        each shard takes is added to `shard_seconds`.
        """
        shards = self.shards_under(node)
        if not shards:
            return
        leaves = nodes_at(self.task_depth(self.shard_count))
        leaf_of = {shard: leaf for leaf in leaves for shard in self.shards_under(leaf)}
        sums = PartialSums(self, node)
        start = time.perf_counter()
        for shard, key, value in self.compute(shards):
            is_complete = sums.add(key, leaf_of[shard], value)
            shard_seconds[shard] += time.perf_counter() - start
            if is_complete:
                yield key, sums.pop(key)
            start = time.perf_counter()
        yield from sums.totals().items()


class PartialSums:
    """Adds up the nodes under `top` in the tree's order, whatever the order in which they arrive.

    A node's value waits until its sibling's has arrived. The two are then merged into their parent.
    """

    def __init__(self, aggregation: TreeAggregation, top: int) -> None:
        self._aggregation = aggregation
        self._top = top
        self._waiting: dict[Hashable, dict[int, Any]] = {}  # by key, and then by node

    def add(self, key: Hashable, node: int, value: Any) -> bool:
        """Add one node's value for a key. Return whether the key's sum is now complete."""
        waiting = self._waiting.setdefault(key, {})
        while node != self._top:
            sibling = _sibling(node)
            if sibling not in waiting and self._aggregation.shards_under(sibling):
                break
            sibling_value = waiting.pop(sibling, None)
            if node < sibling:
                value = self._merge(value, sibling_value)
            else:
                value = self._merge(sibling_value, value)
            node //= 2
        waiting[node] = value
        return node == self._top

    def pop(self, key: Hashable) -> Any:
        """Return a key's sum, and forget it. Nodes that have not arrived add nothing."""
        waiting = self._waiting[key]
        while self._top not in waiting:
            deepest = max(waiting)
            self.add(key, _sibling(deepest), None)
        return self._waiting.pop(key)[self._top]

    def totals(self) -> dict[Hashable, Any]:
        """Pop every key's sum."""
        return {key: self.pop(key) for key in list(self._waiting)}

    def _merge(self, left: Any, right: Any) -> Any:
        if left is None:
            return right
        if right is None:
            return left
        return self._aggregation.merge(left, right)
