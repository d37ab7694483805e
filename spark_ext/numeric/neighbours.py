"""The exact nearest neighbours of a block of queries, in a block of vectors.

A float32 matrix product estimates every score. Only the pairs that may be among a query's best,
given the estimates' errors, are then scored exactly. So the result is that of scoring every pair
with `pair_scores`, to the bit, however the rows are split into blocks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ndspark.spark_ext.numeric.similarity import Estimator, VectorBlock, exact_scores

_TILE_SCORES = 2**23  # The estimates that are held at once.
_MAX_PAIRS = 2**19  # The shortlisted pairs that are held at once.
_GROUP_SIZE = 32  # The vectors whose best estimate stands for them all, until it proves high.
_CROWDED_SHARE = 1 / 32  # Past this share of all pairs, a float64 product is cheaper than scoring.


class Neighbours(NamedTuple):
    """Each query's best vectors, as (queries, k). An empty place has -1 and minus infinity."""

    positions: np.ndarray
    scores: np.ndarray


class Matches(NamedTuple):
    """Pairs of a query's row and a vector's row, with their scores, as three flat arrays."""

    queries: np.ndarray
    positions: np.ndarray
    scores: np.ndarray

    @classmethod
    def join(cls, parts: "list[Matches]") -> "Matches":
        nothing = cls(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def take(self, chosen: np.ndarray) -> "Matches":
        return Matches(*(values[chosen] for values in self))

    def best(self, k: int) -> "Matches":
        """Keep each query's `k` best. Order them by query, by falling score, and by position."""
        ordered = self.take(np.lexsort((self.positions, -self.scores, self.queries)))
        return ordered.take(places(ordered.queries) < k)


def top_k(
    queries: np.ndarray,
    vectors: np.ndarray,
    k: int,
    *,
    measure: str = "cosine",
    exclude: np.ndarray | None = None,
) -> Neighbours:
    """Return each query's `k` best vectors, the best first. Of equals, the earlier comes first.

    Both arrays are (rows, width), and hold finite numbers. `exclude` gives each query one position
    that it may not find, or -1. To search rows among each other, it is `np.arange(len(vectors))`.
    """
    found = find_matches(VectorBlock(queries), VectorBlock(vectors), k, measure, exclude=exclude)
    result = Neighbours(np.full((len(queries), k), -1), np.full((len(queries), k), -np.inf))
    cells = found.queries, places(found.queries)
    result.positions[cells] = found.positions
    result.scores[cells] = found.scores
    return result


def find_matches(
    queries: VectorBlock,
    vectors: VectorBlock,
    k: int,
    measure: str,
    *,
    min_scores: np.ndarray | float = -np.inf,
    exclude: np.ndarray | None = None,
) -> Matches:
    """Search as `top_k` does, and keep only the scores that reach each query's `min_scores`.

    A search of many blocks is quicker if it passes each query's k-th best score so far.
    """
    if not len(queries) or not len(vectors):
        return Matches.join([])
    floors = np.broadcast_to(np.asarray(min_scores, np.float64), len(queries))
    excluded = np.full(len(queries), -1) if exclude is None else exclude
    search = _BlockSearch(queries, vectors, min(k, len(vectors)), measure, floors, excluded)
    parts = []
    for rows, positions in search.shortlists():
        scores = exact_scores(queries, rows, vectors, positions, measure)
        parts.append(Matches(rows, positions, scores).take(scores >= floors[rows]).best(k))
    return Matches.join(parts)


class _BlockSearch:
    """Finds the pairs that are worth an exact score, for a tile of the queries at a time."""

    def __init__(
        self,
        queries: VectorBlock,
        vectors: VectorBlock,
        k: int,
        measure: str,
        floors: np.ndarray,
        excluded: np.ndarray,
    ) -> None:
        self._queries = queries
        self._vectors = vectors
        self._k = k
        self._measure = measure
        self._floors = floors
        self._excluded = excluded
        # A query may exclude one of the copies, so one more than k of them are kept.
        self._surplus = _surplus_copies(vectors, k + 1)
        # With many more groups than k, the best k vectors mostly lie in different groups.
        self._group_size = int(np.clip(len(vectors) // (16 * k), 1, _GROUP_SIZE))
        self._columns = -(-len(vectors) // self._group_size) * self._group_size

    def shortlists(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the queries' rows and the vectors' positions. No query spans two shortlists."""
        rough = Estimator.of(self._queries, self._vectors, self._measure, np.float32)
        precise = None
        rough_floors = rough.convert(self._floors)
        step = max(1, min(_TILE_SCORES // self._columns, _MAX_PAIRS // self._k))
        buffer = np.empty((min(step, len(self._queries)), self._columns), np.float32)
        for tile in _slices(0, len(self._queries), step):
            estimates = self._estimate(rough, tile, buffer[: tile.stop - tile.start])
            allowance = len(estimates) * (2 * self._k + int(self._columns * _CROWDED_SHARE))
            if pairs := self._shortlist(rough, tile, estimates, rough_floors, allowance):
                yield pairs
                continue
            # So many scores lie close together that float32 cannot tell them apart.
            precise = precise or Estimator.of(
                self._queries, self._vectors, self._measure, np.float64
            )
            yield from self._precise_shortlists(precise, tile)

    def _precise_shortlists(
        self, precise: Estimator, tile: slice
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        floors = precise.convert(self._floors)
        is_used = (self._vectors.values != 0).astype(np.float32)
        for rows in _slices(tile.start, tile.stop, max(1, _MAX_PAIRS // self._columns)):
            buffer = np.empty((rows.stop - rows.start, self._columns))
            estimates = self._estimate(precise, rows, buffer)
            if self._measure != "l2":
                # Vectors with no axis in common all score exactly 0, so only the first can win.
                is_apart = (self._queries.values[rows] != 0).astype(np.float32) @ is_used.T == 0
                is_late = is_apart & (is_apart.cumsum(axis=1) > self._k + 1)
                estimates[:, : len(self._vectors)][is_late] = -np.inf
            if pairs := self._shortlist(precise, rows, estimates, floors, estimates.size):
                yield pairs

    def _estimate(self, estimator: Estimator, rows: slice, out: np.ndarray) -> np.ndarray:
        """Fill `out` with the estimates, and with minus infinity for what must not be found."""
        count = len(self._vectors)
        np.matmul(estimator.queries[rows], estimator.vectors.T, out=out[:, :count])
        out[:, count:] = -np.inf
        out[:, self._surplus] = -np.inf
        excluded = self._excluded[rows]
        out[excluded >= 0, excluded[excluded >= 0]] = -np.inf
        return out

    def _shortlist(
        self,
        estimator: Estimator,
        rows: slice,
        estimates: np.ndarray,
        floors: np.ndarray,
        allowance: int,
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the pairs that may be among the best, or None if they are past `allowance`."""
        # (queries, columns) -> (queries, group_size, groups), whose maximum takes one quick pass.
        grouped = estimates.reshape(len(estimates), self._group_size, -1)
        errors = np.pad(estimator.vector_errors, (0, self._columns - len(self._vectors)))
        errors = errors.reshape(self._group_size, -1)
        group_errors = errors.max(axis=0)
        group_best = grouped.max(axis=1)
        query_errors = estimator.query_errors[rows]

        # Each of k groups has a vector that surely scores this much, so no lower score is needed.
        assured = np.partition(group_best - group_errors, -self._k)[:, -self._k] - query_errors
        thresholds = np.maximum(assured, floors[rows]) - query_errors
        thresholds = np.maximum(thresholds, np.finfo(np.float64).min)

        queries, groups = np.nonzero(group_best + group_errors >= thresholds[:, None])
        members = grouped[queries, :, groups]  # (chosen groups, group_size)
        may_win = members + errors.T[groups] >= thresholds[queries, None]
        if np.count_nonzero(may_win) > allowance:
            return None
        chosen, member = np.nonzero(may_win)
        return rows.start + queries[chosen], member * grouped.shape[2] + groups[chosen]


def _surplus_copies(vectors: VectorBlock, kept: int) -> np.ndarray:
    """Return the positions of the vectors that come after `kept` copies of themselves."""
    _, inverse, counts = np.unique(vectors.squares, return_inverse=True, return_counts=True)
    # Copies share their length, which few other vectors do.
    suspects = np.flatnonzero(counts[inverse] > kept)
    as_bytes = vectors.values[suspects].view(f"V{vectors.values[0].nbytes}").ravel()
    _, originals = np.unique(as_bytes, return_inverse=True)
    order = np.argsort(originals, kind="stable")
    return suspects[order[places(originals[order]) >= kept]]


def places(sorted_values: np.ndarray) -> np.ndarray:
    """Count, for each value, the equal values before it."""
    return np.arange(len(sorted_values)) - np.searchsorted(sorted_values, sorted_values)


def _slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))
