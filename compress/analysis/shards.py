"""Cut a stage's rows into the shards of a tree. The rows and the model alone decide how."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data.rows import Sample
from ndspark.ml.feeding.feeder import Batch

MAX_SHARDS = 128


@dataclass(frozen=True)
class Shard:
    """One `part` of the batches that hold a sample's first `rows`."""

    sample: Sample
    rows: int
    part: int = 0
    parts: int = 1


def make_shards(workspace: Workspace, rows: int, least: int) -> list[Shard]:
    """A shard is a chunk, or some of its batches if there would be fewer than `least`."""
    size = workspace.row_counts.chunk
    chunks = workspace.rows.chunks[: -(-rows // size)]
    if len(chunks) > MAX_SHARDS:
        return [
            Shard(some, len(some.chunks) * size) for some in Sample(chunks, rows).split(MAX_SHARDS)
        ]
    parts = min(-(-least // len(chunks)), -(-min(size, rows) // workspace.row_counts.batch))
    samples = (Sample((chunk,), min(size, rows - at * size)) for at, chunk in enumerate(chunks))
    return [Shard(one, one.count, part, parts) for one in samples for part in range(parts)]


def read_shards(
    shards: Sequence[Shard], numbers: Iterable[int]
) -> Iterator[tuple[int, Iterator[Batch]]]:
    """Yield each of these shards' number and batches. The parts of a chunk decode it once."""
    for _, group in itertools.groupby(numbers, lambda number: id(shards[number].sample)):
        first, *others = group
        shard = shards[first]
        if shard.parts == 1:
            yield first, shard.sample.batches(shard.rows)
            continue
        found = list(shard.sample.batches(shard.rows))
        for number in (first, *others):
            start, end = ((shards[number].part + n) * len(found) // shard.parts for n in (0, 1))
            yield number, iter(found[start:end])
