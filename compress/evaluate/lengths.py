"""Choose a few rows that stand for a table's spread of lengths, to count MACs on and to time.

One row of the median length would mislead. Most of the work may lie in a few long texts, and
merging tokens saves nothing on short ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ndspark.compress.data.rows import IS_QUERY, Sample
from ndspark.compress.graph.network import Tensors
from ndspark.ml.feeding.batch import Batch

_SAMPLED_ROWS = 1024


class WeightedRow(NamedTuple):
    """A row that stands for others. A sum of some cost times `weight` is the mean cost of a row."""

    feeds: Tensors  # with no padding that the model does not need
    weight: float = 1.0
    length: int = 0


def representative_rows(sample: Sample, counts: Sequence[int]) -> list[list[WeightedRow]]:
    """For each count, return at most so many rows, by rising length. Call this inside a task.

    The rows are sorted by length, and divided into parts with equal numbers of tokens. The row that
    holds a part's middle token stands for that part. With a corpus, only documents count.
    """
    rows: list[tuple[int, Batch, int]] = []
    for chunk in sample.chunks:
        is_query = chunk.cells.open().get(IS_QUERY)
        for batch in chunk.batches():
            if is_query is None or not is_query[batch.rows[0]]:
                rows += [(_length(batch, row), batch, row) for row in range(len(batch.rows))]
        if len(rows) >= _SAMPLED_ROWS:
            break
    rows.sort(key=lambda row: row[0])
    lengths = np.array([length for length, _, _ in rows])
    tokens_so_far = np.cumsum(lengths)

    def choose(count: int) -> list[WeightedRow]:
        middles = np.searchsorted(tokens_so_far, (np.arange(count) + 0.5) / count * lengths.sum())
        _, firsts, repeats = np.unique(lengths[middles], return_index=True, return_counts=True)
        chosen = []
        for middle, parts in zip(middles[firsts], repeats, strict=True):
            length, batch, row = rows[middle]
            weight = float(parts / count * lengths.mean() / length)
            chosen.append(WeightedRow(batch.only(row).feeds, weight, length))
        return chosen

    return [choose(count) for count in counts]


def lengths_differ(batches: Sequence[Batch]) -> bool:
    """Say whether the model would be given some of these rows at other lengths than the rest."""
    return len({_length(batch, row) for batch in batches for row in range(len(batch.rows))}) > 1


def _length(batch: Batch, row: int) -> int:
    """Return the number of tokens that the model would compute for a row alone."""
    if batch.trimmable_inputs and batch.lengths is not None:
        return max(int(batch.lengths[row]), 1)
    return max(batch.mask.shape[1], 1) if batch.mask.ndim > 1 else 1
