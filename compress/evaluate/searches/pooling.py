"""Search the corpus with the reference, once, and choose the documents that other models embed.

A compressed model is close to the reference, so its best results are nearly always among the
reference's first few dozen. Those of all the queries form the *pool*. Its size depends on the
number of queries and not on the corpus's, and a corpus that is no larger is the pool itself.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.data.documents import Documents
from ndspark.compress.data.rows import Cells, Chunk, Sample
from ndspark.compress.data.sampling import as_cells
from ndspark.compress.data.sources import Row
from ndspark.compress.execution.runner import TaskRunner
from ndspark.ml.tasks import search_agreement
from ndspark.spark_ext.numeric.neighbours import Neighbours, top_k

_DEPTH_FACTOR = 3  # For each result that a metric counts, a query adds so many to the pool.
_PAGE_CHUNKS = 64  # The driver holds so many chunks of documents at once.


@dataclass(frozen=True)
class Pool:
    """The documents that each model embeds, and what the reference found among all."""

    documents: Sample
    numbers: np.ndarray  # each document's place among all that the reference searched
    keys: Sequence[Sequence[str]]  # of each document and its copies
    vectors: np.ndarray  # the reference's
    found: Neighbours  # the reference's results for each query, by those places
    searched: int  # how many distinct documents the reference searched
    is_of_sample: bool  # The corpus has more documents than those.

    @property
    def is_whole_corpus(self) -> bool:
        return self.documents.count == self.searched and not self.is_of_sample


@dataclass(frozen=True)
class DocumentEmbedder:
    """Sends documents to the tasks, and has the reference embed them."""

    make_chunk: Callable[[Cells], Chunk]  # It broadcasts the cells.
    chunk_rows: int
    embed_chunks: Callable[[Sequence[Chunk]], np.ndarray]
    runner: TaskRunner

    def send(self, rows: Sequence[Row]) -> Sample:
        starts = range(0, len(rows), self.chunk_rows)
        cells = (as_cells(rows[start : start + self.chunk_rows]) for start in starts)
        return Sample(tuple(map(self.make_chunk, cells)), len(rows))

    def embed(self, rows: Sequence[Row]) -> np.ndarray:
        with self.runner.broadcast_scope():
            return self.embed_chunks(self.send(rows).chunks)


def pool_depth(counted_results: int) -> int:
    """Return how many of each query's results join the pool, for a metric that counts so many."""
    return _DEPTH_FACTOR * max(counted_results, search_agreement.TOP)


def choose_pool(
    documents: Documents, queries: np.ndarray, depth: int, measure: str, embedder: DocumentEmbedder
) -> Pool:
    """Pool the first `depth` results of each of the reference's `queries`, a page at a time."""
    keeps_all = documents.count <= len(queries) * depth
    width = max(depth, search_agreement.MAX_DEPTH)
    found = Neighbours(np.empty((len(queries), 0), int), np.empty((len(queries), 0)))
    numbers, vectors = np.empty(0, int), np.empty((0, queries.shape[1]), np.float32)
    rows: list[Row] = []
    searched = 0
    distinct = documents.distinct_rows()
    while page := list(itertools.islice(distinct, _PAGE_CHUNKS * embedder.chunk_rows)):
        page_vectors = embedder.embed(page)
        in_page = top_k(queries, page_vectors, min(width, len(page)), measure=measure)
        found = _best_of(found, Neighbours(searched + in_page.positions, in_page.scores), width)
        numbers = np.concatenate([numbers, searched + np.arange(len(page))])
        vectors, rows = np.concatenate([vectors, page_vectors]), rows + page
        searched += len(page)
        if not keeps_all:
            kept = np.flatnonzero(np.isin(numbers, found.positions[:, :depth]))
            numbers, vectors, rows = numbers[kept], vectors[kept], [rows[row] for row in kept]
    keys = [documents.keys[number] for number in numbers]
    return Pool(embedder.send(rows), numbers, keys, vectors, found, searched, documents.is_sample)


def _best_of(first: Neighbours, second: Neighbours, count: int) -> Neighbours:
    """Merge the results of two searches by the same queries."""
    positions, scores = (np.hstack(pair) for pair in zip(first, second, strict=True))
    best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return Neighbours(*(np.take_along_axis(one, best, axis=1) for one in (positions, scores)))
