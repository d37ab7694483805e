"""Keep the activations of two networks from one refitting step to the next, in spill files.

Each step of `refit` needs the activations of the original and of the compressed network at its own
layers. To compute them from the inputs every time would take time quadratic in the number of
layers. So at some steps, the *spill points*, a task writes to a local file the tensors from which
all later steps can go on, and the next task starts from there.

The next task may run on another host, or be a retry. It then finds an older file or none, and goes
through the same spill points again. The results thus never depend on where tasks run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ndspark.compress.analysis.shards import Shard, read_shards
from ndspark.compress.execution.spill_file import ActivationSpillFile
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession


@dataclass(frozen=True)
class SpillPoint:
    """A refitting step, and the tensors of each network that are written to a file at that step."""

    step: int
    original_tensors: Sequence[str]
    compressed_tensors: Sequence[str]


class BatchActivations(NamedTuple):
    """The tensors that each network has for one batch, at a spill point or at its inputs."""

    original: Tensors
    compressed: Tensors
    mask: np.ndarray  # It is false where the batch has padding.


class ShardActivations:
    """Gives one task the activations of its shards at the last of some spill points.

    Call `catch_up` once, and then read the `batches` of each shard to their end, in order.
    """

    def __init__(
        self,
        run_id: str,
        spill_points: Sequence[SpillPoint],
        shards: Sequence[Shard],
        numbers: range,
        original: Network,
        compressed_between: Callable[[Sequence[str], Sequence[str]], Network],
    ) -> None:
        """`numbers` are the task's own among all the `shards`.

        `compressed_between` takes some available and some wanted tensors, and returns a version of
        the compressed network that has the refitted weights in the layers between them.
        """
        self._points = spill_points
        self._original = original
        self._compressed_between = compressed_between
        self._files = {
            number: [ActivationSpillFile(f"{run_id}-{number}-{at.step}") for at in spill_points]
            for number in numbers
        }
        # For each shard, how many spill points it has passed on this host.
        self._passed = {number: _count_passed(files) for number, files in self._files.items()}
        self._inputs = read_shards(shards, [n for n in numbers if self._passed[n] == 0])
        self._open_sessions: dict[int, tuple[PartialSession, PartialSession]] = {}

    def catch_up(self) -> None:
        """Take every shard through all the spill points but the last, unless it has passed them.

        All shards pass one point before any goes on, so only one part of each network is loaded.
        """
        for point in range(len(self._points) - 1):
            for number in self._files:
                if self._passed[number] == point:
                    for _ in self._pass_next_point(number):
                        pass

    def batches(self, number: int) -> Iterator[BatchActivations]:
        """Yield a shard's activations at the last spill point, or its inputs if there is none."""
        if self._passed[number] < len(self._points):
            return self._pass_next_point(number)
        return self._read_latest(number)

    def delete(self, number: int) -> None:
        """Delete a shard's last spill file, once no later step needs it."""
        if self._points:
            self._files[number][-1].delete()

    def _read_latest(self, number: int) -> Iterator[BatchActivations]:
        """Yield a shard's activations from its latest spill file, or else its inputs."""
        passed = self._passed[number]
        if passed:
            yield from self._files[number][passed - 1]
            return
        _, batches = next(self._inputs)  # Shards come to this line in the order of their numbers.
        for batch in batches:
            yield BatchActivations(batch.feeds, batch.feeds, batch.mask)

    def _pass_next_point(self, number: int) -> Iterator[BatchActivations]:
        """Yield a shard's activations at its next spill point, and write them to a file as well."""
        point = self._passed[number]
        run_original, run_compressed = self._sessions_up_to(point)
        files = self._files[number]
        with files[point].writing() as write:
            for original, compressed, mask in self._read_latest(number):
                batch = BatchActivations(run_original(original), run_compressed(compressed), mask)
                write(batch)
                yield batch
        for outdated in files[:point]:
            outdated.delete()
        self._passed[number] += 1

    def _sessions_up_to(self, point: int) -> tuple[PartialSession, PartialSession]:
        """Return sessions that run each network from the previous spill point to this one.

        Only the latest pair is kept, since sessions hold their weights in memory.
        """
        if point not in self._open_sessions:
            end = self._points[point]
            available = self._points[point - 1].compressed_tensors if point > 0 else ()
            compressed = self._compressed_between(available, end.compressed_tensors)
            sessions = (
                PartialSession(self._original, end.original_tensors),
                PartialSession(compressed, end.compressed_tensors),
            )
            self._open_sessions = {point: sessions}
        return self._open_sessions[point]


def _count_passed(files: Sequence[ActivationSpillFile]) -> int:
    """Return how many spill points a shard has passed, going by the latest file that exists."""
    return max((index + 1 for index, file in enumerate(files) if file.exists()), default=0)
