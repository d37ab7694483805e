"""Sums over shards of the rows, added in a tree that the number of shards alone decides.

Floats depend on the order of their addition. Here that order is fixed, and a task takes a whole
branch: one shard on a large cluster, and many on a small one, which then has less to send.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

ROOT = 1  # the children of node `n` are `2n` and `2n + 1`


class ResultTask(NamedTuple, Generic[T]):
    """A task that is given its own copy of the totals of some keys."""

    needs: Sequence[Hashable]
    run: Callable[[Mapping[Any, Any]], T]


@dataclass(frozen=True)
class TreeAggregation:
    """`gather` takes some shards' numbers, and yields `(shard, key, value)`, each pair once.

    `merge` may add its second value to its first in place. A value of None counts for nothing.
    """

    shards: int
    gather: Callable[[range], Iterator[tuple[int, Hashable, Any]]]
    merge: Callable[[Any, Any], Any]

    def depth(self, parallelism: int) -> int:
        """Return the level whose branches keep so many cores busy."""
        return (min(parallelism, self.shards) - 1).bit_length()

    def under(self, node: int) -> range:
        width = 1 << (node.bit_length() - 1)
        return range(*((node - width + end) * self.shards // width for end in (0, 1)))

    def climb(self, node: int, seconds: Counter[int]) -> Iterator[tuple[Hashable, Any]]:
        """Yield each key's sum under a node as soon as it is whole, and time each shard."""
        shards, sums, start = self.under(node), PartialSums(self, node), time.perf_counter()
        width = 1 << self.depth(self.shards)
        leaves = {shard: leaf for leaf in range(width, 2 * width) for shard in self.under(leaf)}
        for shard, key, value in self.gather(shards) if shards else ():
            whole = sums.add(key, leaves[shard], value)
            seconds[shard] += time.perf_counter() - start  # type: ignore[assignment]
            if whole:
                yield key, sums.pop(key)
            start = time.perf_counter()
        yield from sums.totals().items()


class PartialSums:
    """Adds up the nodes under `top`, which may come in any order."""

    def __init__(self, tree: TreeAggregation, top: int) -> None:
        self._tree, self._top = tree, top
        self._held: dict[Hashable, dict[int, Any]] = {}

    def add(self, key: Hashable, node: int, value: Any) -> bool:
        """Return whether the key's sum is now whole."""
        held = self._held.setdefault(key, {})
        while node != self._top and (node ^ 1 in held or not self._tree.under(node ^ 1)):
            other = held.pop(node ^ 1, None)
            if value is None or other is None:
                value = other if value is None else value
            else:
                value = self._tree.merge(*((other, value) if node % 2 else (value, other)))
            node //= 2
        held[node] = value
        return node == self._top

    def pop(self, key: Hashable) -> Any:
        """Return a key's sum. The nodes that never came count for nothing."""
        held = self._held[key]
        while self._top not in held:
            self.add(key, max(held) ^ 1, None)
        return self._held.pop(key)[self._top]

    def totals(self) -> dict[Hashable, Any]:
        return {key: self.pop(key) for key in list(self._held)}
