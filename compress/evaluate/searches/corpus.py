"""Judge an embedder by searching the user's corpus with the held-out queries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from ndspark.compress.data.rows import Sample
from ndspark.compress.evaluate.searches.embedding import embed
from ndspark.compress.evaluate.searches.outcome import SearchValues
from ndspark.compress.evaluate.searches.pooling import Pool
from ndspark.compress.execution.runner import TaskRunner
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.metrics.search import in_memory
from ndspark.ml.metrics.search.in_memory import Embedded
from ndspark.ml.metrics.search.judgements import Judgements
from ndspark.ml.metrics.search.relevance import RelevanceMetric
from ndspark.ml.tasks import Task, search_agreement
from ndspark.ml.tasks.search_agreement import SearchResults
from ndspark.spark_ext.numeric.neighbours import top_k


@dataclass(frozen=True)
class CorpusSearch:
    """All that the reference found. It stays on the driver, where the searches run."""

    output: str
    task: Task
    measure: str
    metric: RelevanceMetric | None
    judgements: Sequence[Judgements]  # for each query, if there is a metric
    reference_values: np.ndarray | None  # of the metric, for each query
    pool: Pool
    # A model that is confirmed on other queries need not embed the pool again.
    _embedded: WeakKeyDictionary[LinkedModel, np.ndarray] = field(default_factory=WeakKeyDictionary)

    def judge(
        self, model: LinkedModel, rows: Sample, places: slice, runner: TaskRunner
    ) -> SearchValues:
        """Search the pool with a model, for the held-out `rows` that have these `places`."""
        with runner.broadcast_scope():
            sent = runner.broadcast(model)
            if model not in self._embedded:
                self._embedded[model] = embed(sent, self.output, self.pool.documents.chunks, runner)
            own = Embedded(embed(sent, self.output, rows.chunks, runner), self._embedded[model])
        mixed = Embedded(own.queries, self.pool.vectors)
        agreement, overlap = self._agreement(own, places)
        mixed_agreement, _ = self._agreement(mixed, places)
        return SearchValues(
            self.output,
            agreement,
            is_partial=not self.pool.is_whole_corpus,
            overlap=overlap,
            metric=self.metric,
            before=None if self.reference_values is None else self.reference_values[places],
            after=self._relevance(own, places),
            mixed_agreement=mixed_agreement,
            mixed_after=self._relevance(mixed, places),
        )

    def _agreement(self, vectors: Embedded, places: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's agreement, and the share of its top ten that is kept.

        The reference's results are those among all the documents, and not only the pool's.
        """
        depth = search_agreement.depth(self.pool.searched)
        numbers, scores = (one[places, :depth] for one in self.pool.found)
        before = list(map(SearchResults, numbers.tolist(), scores))
        count = min(search_agreement.TOP, len(vectors.documents))
        found = top_k(vectors.queries, vectors.documents, count, measure=self.measure)
        pairs = list(zip(before, self.pool.numbers[found.positions].tolist(), strict=True))
        return (
            np.array([self.task.search_agreement(old, new) for old, new in pairs]),
            np.array([search_agreement.overlap(old.keys, new) for old, new in pairs]),
        )

    def _relevance(self, vectors: Embedded, places: slice) -> np.ndarray | None:
        if self.metric is None:
            return None
        judgements = self.judgements[places]
        return relevance_in_pool(self.metric, vectors, self.pool, judgements, self.measure)


def relevance_in_pool(
    metric: RelevanceMetric,
    vectors: Embedded,
    pool: Pool,
    judgements: Sequence[Judgements],
    measure: str,
) -> np.ndarray:
    """Return the metric for each query, from a model's vectors of them and of the pool."""
    keys = [key for of_copies in pool.keys for key in of_copies]
    with_copies = np.repeat(vectors.documents, list(map(len, pool.keys)), axis=0)
    searched = Embedded(vectors.queries, with_copies)
    return in_memory.relevance(metric, searched, keys, judgements, measure)
