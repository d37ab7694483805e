"""Split a stage's rows into the shards of a tree aggregation.

The shards depend on the rows and the model alone. If they depended on the cluster, so would the
order of the sums, and with it the result.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data.rows import Sample
from ndspark.ml.feeding.feeder import Batch

MAX_SHARDS = 128


@dataclass(frozen=True)
class Shard:
    """The batches that hold a sample's first `rows`, or one `part` in so many `parts` of those."""

    sample: Sample
    rows: int
    part: int = 0
    parts: int = 1


def make_shards(workspace: Workspace, rows: int, min_shards: int) -> list[Shard]:
    """Split the first of the rows to fit on.

    A shard is usually one chunk. With too many chunks it is several, and with too few it is some of
    one chunk's batches.
    """
    chunk_rows = workspace.row_counts.chunk
    chunks = workspace.rows_and_spans.chunks[: math.ceil(rows / chunk_rows)]
    if len(chunks) > MAX_SHARDS:
        samples = Sample(chunks, rows).split(MAX_SHARDS)
        return [Shard(sample, len(sample.chunks) * chunk_rows) for sample in samples]
    batches_per_chunk = math.ceil(min(chunk_rows, rows) / workspace.row_counts.batch)
    parts = min(math.ceil(min_shards / len(chunks)), batches_per_chunk)
    shards = []
    for index, chunk in enumerate(chunks):
        sample = Sample((chunk,), min(chunk_rows, rows - index * chunk_rows))
        shards += [Shard(sample, sample.count, part, parts) for part in range(parts)]
    return shards


def half_of(number: int, shards: Sequence[Shard]) -> int:
    """Return 0 or 1: the half of the rows that a shard is in, for cross-validation.

    A half is a run of shards, so that most tasks hold the sums of only one.
    """
    return int(number >= len(shards) // 2)


def read_shards(
    shards: Sequence[Shard], numbers: Iterable[int]
) -> Iterator[tuple[int, Iterator[Batch]]]:
    """Yield the number and the batches of each of these shards.

    Consecutive parts of one chunk share the work of tokenising or decoding it.
    """
    for _, same_sample in itertools.groupby(numbers, lambda number: id(shards[number].sample)):
        group = list(same_sample)
        first = shards[group[0]]
        if first.parts == 1:
            yield group[0], first.sample.batches(first.rows)
            continue
        batches = list(first.sample.batches(first.rows))
        for number in group:
            part = shards[number].part
            start = part * len(batches) // first.parts
            end = (part + 1) * len(batches) // first.parts
            yield number, iter(batches[start:end])
