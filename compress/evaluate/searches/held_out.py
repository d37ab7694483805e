"""Search or rank the rows of a sample among themselves."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.data.rows import Chunk
from ndspark.compress.evaluate.searches.outcome import SearchValues
from ndspark.compress.graph.network import Tensors
from ndspark.ml.feeding.feeder import Batch, Feeder
from ndspark.ml.feeding.pairs import SCORE
from ndspark.ml.metrics.arrays import stack_rows
from ndspark.ml.metrics.local_evaluator import gather_predictions
from ndspark.ml.metrics.search import in_memory
from ndspark.ml.metrics.search.in_memory import Embedded
from ndspark.ml.metrics.search.judgements import key_text, read_grades
from ndspark.ml.metrics.search.relevance import RelevanceMetric
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError

# What a search needs of one model. Each array has an entry for each row.
SearchRows = Mapping[str, np.ndarray]


class SampleSearch(ABC):
    """Judges a model on a sample's rows alone. It is small, and travels with the tasks."""

    def query_batches(self, chunk: Chunk) -> list[Batch]:
        """Return any batches that the models must run on besides the chunk's own."""
        return []

    @abstractmethod
    def observe(
        self,
        chunk: Chunk,
        batches: Sequence[Batch],
        query_batches: Sequence[Batch],
        results: Sequence[Tensors],
    ) -> SearchRows:
        """Keep what is needed of one model's `results`, which are for both lists of batches."""

    @abstractmethod
    def judge(self, before: SearchRows, after: SearchRows) -> SearchValues:
        """Compare the reference and a model, from what was kept of all the chunks."""


def joined(parts: Sequence[SearchRows]) -> SearchRows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def as_vectors(batches: Sequence[Batch], results: Sequence[Tensors], output: str) -> np.ndarray:
    """Return `(rows, features)` in the order of the model's rows, with zeros for a NaN's row."""
    places = [batch.rows if batch.model_rows is None else batch.model_rows for batch in batches]
    by_batch = [
        result[output][batch.real].reshape(len(batch.rows), -1)
        for batch, result in zip(batches, results, strict=True)
    ]
    vectors = np.concatenate(by_batch)[np.argsort(np.concatenate(places), kind="stable")]
    is_finite = np.isfinite(vectors).all(axis=1, keepdims=True)
    return np.where(is_finite, vectors, 0).astype(np.float32)


@dataclass(frozen=True)
class OwnRowsSearch(SampleSearch):
    """An embedder's search of each row among the others. A text's query is its opening."""

    output: str
    task: Task
    measure: str

    def query_batches(self, chunk: Chunk) -> list[Batch]:
        _, queries = self._text_queries(chunk)
        return chunk.feeder.open().batches(queries, chunk.batch_size) if queries else []

    def observe(
        self,
        chunk: Chunk,
        batches: Sequence[Batch],
        query_batches: Sequence[Batch],
        results: Sequence[Tensors],
    ) -> SearchRows:
        documents = as_vectors(batches, results[: len(batches)], self.output)
        queries = documents.copy()
        if query_batches:
            rows, _ = self._text_queries(chunk)
            queries[rows] = as_vectors(query_batches, results[len(batches) :], self.output)
        return {"queries": queries, "documents": documents}

    def judge(self, before: SearchRows, after: SearchRows) -> SearchValues:
        reference, model = Embedded(**before), Embedded(**after)
        agreement, mixed_agreement = (
            in_memory.agreement(
                self.task, reference, model, own_rows=True, measure=self.measure, mixed=mixed
            )
            for mixed in (False, True)
        )
        overlap = in_memory.overlap(reference, model, own_rows=True, measure=self.measure)
        return SearchValues(
            self.output,
            agreement,
            own_rows=True,
            is_partial=True,
            overlap=overlap,
            mixed_agreement=mixed_agreement,
        )

    def _text_queries(self, chunk: Chunk) -> tuple[list[int], dict[str, list[str]]]:
        """Return the rows that are not their own queries, and their queries as cells."""
        feeder = chunk.feeder.open()
        if list(feeder.columns) != list(feeder.routing.text_inputs[:1]):
            return [], {}
        (column,) = feeder.columns.values()
        queries = {
            row: query
            for row, text in enumerate(chunk.cells.open()[column])
            if isinstance(text, str) and (query := self.task.search_query(text)) != text
        }
        return list(queries), {column: list(queries.values())} if queries else {}


@dataclass(frozen=True)
class RankedRows(SampleSearch):
    """A reranker's order of each query's rows. With a `metric`, the labels are their grades."""

    output: str
    task: Task
    query_key: str
    metric: RelevanceMetric | None

    def observe(
        self,
        chunk: Chunk,
        batches: Sequence[Batch],
        query_batches: Sequence[Batch],
        results: Sequence[Tensors],
    ) -> SearchRows:
        feeder, cells = chunk.feeder.open(), chunk.cells.open()
        rows = {
            "scores": self.scores(feeder, batches, results),
            "queries": np.array([key_text(key) for key in cells[self.query_key]], object),
        }
        if self.metric is not None and feeder.label:
            rows["grades"] = read_grades(cells[feeder.label])
        return rows

    def scores(
        self, feeder: Feeder, batches: Sequence[Batch], results: Sequence[Tensors]
    ) -> np.ndarray:
        """Return the number by which each of the table's rows is ranked."""
        outputs = gather_predictions(feeder, batches, results, [self.output]).outputs
        # An embedder that is fed pairs of texts gives each pair one score.
        values = stack_rows(outputs[self.output] if self.output in outputs else outputs[SCORE])
        if values is None:
            raise UserError(
                f"query_key ranks rows by one score, but {self.output!r} has a value for each "
                "token or pixel. Give a reranker, or leave query_key out."
            )
        return self.task.ranking_scores(values)

    def judge(self, before: SearchRows, after: SearchRows) -> SearchValues:
        queries = before["queries"]
        agreement = in_memory.for_each_query(
            self.task.order_agreement, queries, before["scores"], after["scores"]
        )
        if self.metric is None:
            return SearchValues(self.output, agreement)
        if not (before["grades"] > 0).any():
            raise UserError(
                "no held-out row has a grade above 0, so every model would score 0. "
                "Check the labels, or leave them out to judge by agreement."
            )
        of_reference, of_model = (
            in_memory.for_each_query(self.metric.of_scores, queries, one["scores"], one["grades"])
            for one in (before, after)
        )
        return SearchValues(
            self.output, agreement, metric=self.metric, before=of_reference, after=of_model
        )
