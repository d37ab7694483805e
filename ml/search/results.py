"""The best neighbours that a task has found so far, and their form as a column of lists."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ndspark.ml.search.decoding import VectorRows
from ndspark.ml.search.keys import key_columns
from ndspark.ml.search.options import NeighbourOptions
from ndspark.spark_ext.numeric.neighbours import places


class Found(NamedTuple):
    """Neighbours as flat arrays: for each, its query's number, its key and its score."""

    queries: np.ndarray
    keys: pa.Array
    scores: np.ndarray

    @classmethod
    def from_lists(cls, queries: np.ndarray, lists: pa.ListArray) -> "Found":
        keys, scores = lists.flatten().flatten()
        lengths = pc.list_value_length(lists).to_numpy()
        return cls(np.repeat(queries, lengths), keys, scores.to_numpy())

    def to_lists(self, queries: np.ndarray) -> pa.ListArray:
        """Return a list for each of `queries`, which rise and include every query that is here."""
        offsets = np.append(np.searchsorted(self.queries, queries), len(self.queries))
        items = pa.StructArray.from_arrays([self.keys, pa.array(self.scores)], ["key", "score"])
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items)

    def take(self, rows: np.ndarray) -> "Found":
        return Found(self.queries[rows], self.keys.take(rows), self.scores[rows])

    def merge(self, other: "Found | None", options: NeighbourOptions) -> "Found":
        """Return each query's best in both, in order of query, falling score, and key."""
        queries, keys, scores = zip(*([self] if other is None else [self, other]), strict=True)
        both = Found(np.concatenate(queries), pa.concat_arrays(keys), np.concatenate(scores))
        order = _order(both.keys, options, query=both.queries, negated_score=-both.scores)
        return both.take(order[places(both.queries[order]) < options.k])

    def scores_to_reach(self, query_count: int, options: NeighbourOptions) -> np.ndarray:
        """Return the score below which a further neighbour is of no use, for each query."""
        scores = np.full(query_count, options.lowest_score)
        is_last = places(self.queries) == options.k - 1
        scores[self.queries[is_last]] = self.scores[is_last]
        return scores


def in_key_order(rows: VectorRows, options: NeighbourOptions) -> VectorRows:
    """Put the rows in the order in which they win ties."""
    order = _order(rows.keys, options)
    if (np.diff(order) == 1).all():
        return rows
    return VectorRows(rows.ids[order], rows.keys.take(order), rows.values[order])


def _order(keys: pa.Array, options: NeighbourOptions, **leading: np.ndarray) -> np.ndarray:
    """Return the indices that sort by the rising `leading` columns, and then by key."""
    columns = key_columns(keys)
    direction = "descending" if options.larger_keys_first else "ascending"
    sort_keys = [(name, "ascending") for name in leading] + [(name, direction) for name in columns]
    indices = pc.sort_indices(pa.record_batch({**leading, **columns}), sort_keys)
    return indices.to_numpy().astype(np.int64)
