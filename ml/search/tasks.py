"""What the executors run: a search of their rows against a piece, and the merging of results.

The rows between two stages have `ID`, `KEY` and `LIST`. Most give some neighbours of the query
`ID`. The others, whose `ID` is null, give a key of the corpus, so that one pass over the corpus
both searches it and shows whether a key repeats.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from ndspark.ml.search.decoding import ID, KEY, VectorDecoder, VectorRows, regroup
from ndspark.ml.search.keys import check_keys
from ndspark.ml.search.options import NeighbourOptions
from ndspark.ml.search.results import Found, in_key_order
from ndspark.spark_ext.numeric.neighbours import find_matches
from ndspark.spark_ext.numeric.similarity import VectorBlock
from ndspark.spark_ext.spark import ship

LIST = "list"
Batches = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class PieceSearch:
    """A piece of one side, and all that a task needs to search the other side's rows with it."""

    piece: VectorRows
    decoder: VectorDecoder  # This decodes the task's own rows.
    options: NeighbourOptions
    is_one_table: bool

    def search_corpus(self, batches: Batches, *, lists_keys: bool) -> Iterator[pa.RecordBatch]:
        """Find the best of these rows of the corpus, for each query of the piece."""
        queries = VectorBlock(self.piece.values)
        best = None
        with threadpool_limits(ship.task_cores()):
            for group in regroup(batches, self.decoder.block_rows):
                if lists_keys:
                    yield _key_rows(pa.concat_arrays([batch[KEY] for batch in group]))
                if rows := self.decoder.decode(group):
                    rows = in_key_order(rows, self.options)
                    vectors = VectorBlock(rows.values)
                    found = self._find(queries, self.piece.ids, vectors, rows, best)
                    best = found.merge(best, self.options)
        if best is not None:
            yield _list_rows(best._replace(queries=self.piece.ids[best.queries]))

    def search_piece(self, batches: Batches) -> Iterator[pa.Array]:
        """Find the best of the piece, which is in key order, for each of these queries."""
        vectors = VectorBlock(self.piece.values)
        nothing = Found(np.zeros(0, np.int64), self.piece.keys[:0], np.zeros(0))
        group_rows = min(self.decoder.block_rows, self.options.queries_at_once)
        with threadpool_limits(ship.task_cores()):
            for group in regroup(batches, group_rows):
                ids = np.concatenate([batch[ID].to_numpy() for batch in group])
                found = nothing
                if rows := self.decoder.decode(group):
                    queries = VectorBlock(rows.values)
                    found = self._find(queries, rows.ids, vectors, self.piece, None)
                    found = found._replace(queries=_positions(rows.ids, ids)[found.queries])
                yield found.to_lists(np.arange(len(ids)))

    def _find(
        self,
        queries: VectorBlock,
        query_ids: np.ndarray,
        vectors: VectorBlock,
        corpus: VectorRows,
        best: Found | None,
    ) -> Found:
        """Search one block, for the neighbours that could join the `best` so far."""
        options = self.options
        floors = best.scores_to_reach(len(queries), options) if best else options.lowest_score
        matches = find_matches(
            queries,
            vectors,
            options.k,
            options.measure,
            min_scores=floors,
            exclude=_positions(query_ids, corpus.ids) if self.is_one_table else None,
        )
        return Found(matches.queries, corpus.keys.take(matches.positions), matches.scores)


def merge_sorted(
    batches: Batches, *, options: NeighbourOptions, key_name: str
) -> Iterator[pa.RecordBatch]:
    """Merge each query's lists, and check the keys. The rows are sorted by `ID` and `KEY`."""
    last_key: list[pa.Array] = []
    unfinished = None  # The next batch may have more lists for the last query of this one.
    for batch in batches:
        if len(keys := batch[KEY].filter(batch[ID].is_null())):
            check_keys(pa.concat_arrays([*last_key, keys]), key_name)
            last_key = [keys[-1:]]
        if len(lists := batch.filter(batch[ID].is_valid())):
            ids = lists[ID].to_numpy()
            found = Found.from_lists(ids, lists[LIST]).merge(unfinished, options)
            unfinished = found.take(np.flatnonzero(found.queries == ids[-1]))
            yield _list_rows(found.take(np.flatnonzero(found.queries != ids[-1])))
    if unfinished is not None:
        yield _list_rows(unfinished)


def _list_rows(found: Found) -> pa.RecordBatch:
    ids = np.unique(found.queries)
    no_keys = pa.nulls(len(ids), found.keys.type)
    return pa.record_batch({ID: ids, KEY: no_keys, LIST: found.to_lists(ids)})


def _key_rows(keys: pa.Array) -> pa.RecordBatch:
    list_type = pa.list_(pa.struct([("key", keys.type), ("score", pa.float64())]))
    count = len(keys)
    return pa.record_batch(
        {ID: pa.nulls(count, pa.int64()), KEY: keys, LIST: pa.nulls(count, list_type)}
    )


def _positions(wanted: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the position of each wanted id among `ids`, or -1 if it is not there."""
    order = np.argsort(ids)
    nearest = order[np.searchsorted(ids, wanted, sorter=order).clip(max=len(ids) - 1)]
    return np.where(ids[nearest] == wanted, nearest, -1)
