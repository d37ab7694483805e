"""Give each query its values, on the executors, in the form in which metrics are summed."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ndspark.ml.evaluation import examples, stored_vectors
from ndspark.ml.evaluation.chunk_scoring import PredictedChunk
from ndspark.ml.evaluation.partial_result import PartialResult, query_count_name
from ndspark.ml.evaluation.roles import BASELINE, CANDIDATE
from ndspark.ml.evaluation.search import query_examples
from ndspark.ml.evaluation.search.ranking import MIXED
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.search.query_mean import QueryMean
from ndspark.ml.metrics.search.relevance import RelevanceMetric
from ndspark.ml.tasks import Task, search_agreement
from ndspark.ml.tasks.search_agreement import SearchResults, order_by_score

_CHUNK_QUERIES = 256  # Each result of a chunk's queries becomes a Python object.


class JudgedQuery(NamedTuple):
    """One query's outcome. Lists have an entry for each model, and any for the mixed search."""

    values: Mapping[str, Sequence[float]]  # They are under each metric's name.
    rankings: Sequence[Sequence[str]]  # These are the keys of the results, the best first.
    grades: Mapping[str, float]  # They are under the keys of the documents that have one.
    id: int


@dataclass(frozen=True)
class QueryJudge(ABC):
    """Takes the place of a `ChunkScorer` for rows that are queries, with their results."""

    task: Task
    metrics: Mapping[str, QueryMean]  # The first one chooses the examples.
    models: int
    mixes: bool = False  # The queries have the results of the mixed search too.

    @abstractmethod
    def judge(self, query: Mapping[str, Any]) -> JudgedQuery:
        """Judge one row of a DataFrame that `ranking` made."""

    @property
    def bound_metrics(self) -> dict[str, list[QueryMean]]:
        """The metrics to sum, for each model, with those that judge the mixed search."""
        metrics = dict(self.metrics)
        if self.mixes:
            for name, metric in self.metrics.items():
                metrics |= stored_vectors.mixed_metrics(name, metric)
        return {name: [metric] * self.models for name, metric in metrics.items()}

    def score(
        self, batches: Iterator[pa.RecordBatch], result: PartialResult
    ) -> Iterator[PredictedChunk]:
        """Yield the queries' values as predictions. Add their counts and examples to `result`."""
        for batch in batches:
            for start in range(0, len(batch), _CHUNK_QUERIES):
                yield self._score_chunk(batch.slice(start, _CHUNK_QUERIES), result)

    def _score_chunk(self, batch: pa.RecordBatch, result: PartialResult) -> PredictedChunk:
        queries = batch.to_pylist()
        judged = [self.judge(query) for query in queries]
        slice_ids = None if batch["slice"].null_count else batch["slice"].to_numpy()
        values = {name: np.array([one.values[name] for one in judged]) for name in self.metrics}
        if self.mixes:
            for name in self.metrics:
                values |= stored_vectors.mixed_values(name, values[name])
        for name, by_model in values.items():
            result.count_rows(query_count_name(name), ~np.isnan(by_model[:, BASELINE]), slice_ids)
        self._update_examples(queries, judged, result)

        bound = self.bound_metrics
        predictions = [
            Predictions(
                len(judged), {bound[name][0].name: values[name][:, index] for name in bound}
            )
            for index in range(self.models)
        ]
        weights = batch["weight"].to_numpy() if "weight" in batch.schema.names else None
        return PredictedChunk(predictions, slice_ids, {}, None, weights=weights)

    def _update_examples(
        self,
        queries: Sequence[Mapping[str, Any]],
        judged: Sequence[JudgedQuery],
        result: PartialResult,
    ) -> None:
        name, metric = next(iter(self.metrics.items()))
        depth = metric.k if isinstance(metric, RelevanceMetric) else search_agreement.TOP
        contenders = []
        for query, one in zip(queries, judged, strict=True):
            values = one.values[name][: self.models]
            rankings = [keys[:depth] for keys in one.rankings[: self.models]]
            priority = query_examples.priority(values, rankings)
            if priority > 0 and priority >= examples.priority_to_beat(result.examples):
                example = examples.QueryExample(
                    priority=priority,
                    name=query.get("key") or str(one.id),
                    slice_id=query["slice"],
                    texts=(),
                    photo=None,
                    captions=query_examples.captions(name, values),
                    id=one.id,
                    is_opening=query.get("is_whole") is False,
                    results=query_examples.shown_results(rankings, one.grades),
                )
                contenders.append(example)
        result.examples = examples.top_examples([*result.examples, *contenders])


class SearchJudge(QueryJudge):
    """Judges what an embedder found, by the query's labels or else by the baseline's results."""

    def judge(self, query: Mapping[str, Any]) -> JudgedQuery:
        columns = [f"found_{index}" for index in range(self.models)]
        if self.mixes:
            columns.append(MIXED)
        found = [_other_results(query[name], query.get("own_key")) for name in columns]
        grades = json.loads(query.get("judgements") or "{}")
        values = {}
        for name, metric in self.metrics.items():
            if isinstance(metric, RelevanceMetric):
                values[name] = [metric.of_results(results, grades) for results in found]
            else:
                baseline, *others = found
                agreements = [self.task.search_agreement(baseline, one.keys) for one in others]
                values[name] = _with_perfect_baseline(agreements)
        rankings = [list(map(str, results.keys)) for results in found]
        return JudgedQuery(values, rankings, grades, query["id"])


class RerankingJudge(QueryJudge):
    """Judges the order of one query's rows, by their grades or by the baseline's order."""

    def judge(self, query: Mapping[str, Any]) -> JudgedQuery:
        rows = query["rows"]
        grades = np.array([row["grade"] or 0.0 for row in rows])
        scores = [np.array([row[f"score_{index}"] for row in rows]) for index in range(self.models)]
        values = {}
        for name, metric in self.metrics.items():
            if isinstance(metric, RelevanceMetric):
                values[name] = [metric.of_scores(by_model, grades) for by_model in scores]
            else:
                agreement = self.task.order_agreement(scores[BASELINE], scores[CANDIDATE])
                values[name] = _with_perfect_baseline([agreement])
        keys = [str(row["id"]) for row in rows]
        rankings = [[keys[row] for row in order_by_score(one, grades)] for one in scores]
        graded = {key: row["grade"] for key, row in zip(keys, rows, strict=True) if row["grade"]}
        return JudgedQuery(values, rankings, graded, rows[0]["id"])


def _other_results(neighbours: Sequence[Mapping[str, Any]], own_key: str | None) -> SearchResults:
    """Return a query's results. Among a table's own rows, the query's row is not one of them."""
    if own_key is not None:
        # The search took one result more, and so has one to spare if it missed the query's row.
        neighbours = [one for one in neighbours if one["key"] != own_key][: len(neighbours) - 1]
    return SearchResults([one["key"] for one in neighbours], [one["score"] for one in neighbours])


def _with_perfect_baseline(agreements: Sequence[float]) -> list[float]:
    """Put the baseline's agreement with itself first. It is NaN if the query does not count."""
    return [np.nan if np.isnan(agreements[0]) else 1.0, *agreements]
