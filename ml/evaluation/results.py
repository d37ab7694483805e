"""The outcome of an evaluation, as values and intervals for all rows and for each slice."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.ml.evaluation.influence_sums import Estimates
from ndspark.ml.evaluation.partial_result import DOCUMENT_COUNTS, PartialResult, query_count_name
from ndspark.ml.evaluation.plan import HIDDEN, PAGE_CONFUSION, BoundMetrics
from ndspark.ml.evaluation.roles import BASELINE, CANDIDATE
from ndspark.ml.metrics import intervals
from ndspark.ml.metrics.accumulator import ALL_ROWS
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.metrics.kinds.confusion import ConfusionMatrix
from ndspark.ml.metrics.reading.class_predictions import MULTI_LABEL
from ndspark.ml.metrics.search.query_mean import QueryMean, SearchAgreement


@dataclass(frozen=True)
class SearchFacts:
    """What was searched, and how. A comparison's report has these fields."""

    kind: str  # It is the value of a `SearchKind`.
    corpus: str | None
    corpus_key: str | None
    corpus_input: str | None
    corpus_prefix: str | None
    query_key: str | None
    measures: Sequence[str]  # Each embedder compares its vectors by one.
    widths: Sequence[int]  # These are the lengths of the vectors, where two embedders are compared.
    searched: int | None  # An embedder's agreement was judged among so many distinct documents.
    sampled: bool  # Its queries were a sample of the rows.


@dataclass(frozen=True)
class EvaluationResults:
    """All that was measured. A method's `name` is a metric's, and its `model` is an index."""

    metrics: BoundMetrics
    estimates: Estimates
    totals: PartialResult  # It has the counts, times, influence sums and examples of all rows.
    by: str | None
    slice_values: Sequence[Any]  # These are the values of the column `by`, by the slice's number.
    count_names: Sequence[str]  # These are the counts of rows that the user's result shows.
    models: Sequence[Mapping[str, Any]]  # Each has a model's name, hash and size.
    data: str  # This is the table's name, or a description of the DataFrame.
    label: str | None
    prefix: str | None
    search: SearchFacts | None

    @property
    def metric_names(self) -> list[str]:
        """The metrics that the user gets."""
        return [name for name in self.metrics if not name.startswith(HIDDEN)]

    @property
    def scalar_metrics(self) -> list[str]:
        """The metrics whose value is one number, which is all but a confusion matrix."""
        return [name for name in self.metric_names if self.metrics[name][BASELINE].gates]

    @property
    def slices(self) -> list[int]:
        """The numbers of the slices in which any row was evaluated."""
        return [number for number in range(len(self.slice_values)) if self.rows(number)]

    def rows(self, group: int = ALL_ROWS) -> int:
        return self.totals.counts["rows", group]

    def counts(self, group: int = ALL_ROWS) -> dict[str, int]:
        """Return how many rows were evaluated, and how many were left out or cut."""
        counts = {name: self.totals.counts[name, group] for name in self.count_names}
        if self.search and (self.search.corpus or self.search.query_key):
            counts["queries"] = self.draws(next(filter(self.judges_queries, self.metrics)), group)
        return counts

    def document_counts(self) -> dict[str, int]:
        """Return the same of the corpus's rows, or nothing if there is no corpus."""
        if not (self.search and self.search.corpus):
            return {}
        names = (DOCUMENT_COUNTS[name] for name in self.count_names)
        return {name: self.totals.counts[name, ALL_ROWS] for name in names}

    def judges_queries(self, name: str) -> bool:
        return isinstance(self.metrics[name][BASELINE], QueryMean)

    def draws(self, name: str, group: int = ALL_ROWS) -> int:
        """Return how many independent draws a metric's value rests on: rows, or else queries."""
        count_name = query_count_name(name) if self.judges_queries(name) else "rows"
        return self.totals.counts[count_name, group]

    def draw_unit(self, name: str) -> str:
        return "queries" if self.judges_queries(name) else "rows"

    def is_sampled(self, name: str) -> bool:
        """Say whether a metric was measured on a sample of the rows."""
        is_agreement = isinstance(self.metrics[name][BASELINE], SearchAgreement)
        return is_agreement and self.search is not None and self.search.sampled

    def higher_is_better(self, name: str) -> bool:
        return self.metrics[name][BASELINE].higher

    def value(self, name: str, model: int = BASELINE, group: int = ALL_ROWS) -> float:
        return self.estimates[name][model][group].value

    def slices_worst_first(self) -> list[int]:
        """Sort the slices by the first model's first metric. Those with no value come last."""
        if not self.scalar_metrics:
            return self.slices
        name = self.scalar_metrics[0]

        def goodness(group: int) -> float:
            value = self.value(name, BASELINE, group)
            if math.isnan(value):
                return math.inf
            return value if self.higher_is_better(name) else -value

        return sorted(self.slices, key=goodness)

    def entries(self, name: str, model: int = BASELINE, group: int = ALL_ROWS) -> dict[str, Any]:
        """Return a metric's entries in the user's result: its value, and any details."""
        estimate = self.estimates[name][model][group]
        metric = self.metrics[name][model]
        return metric.report_entries(name, estimate.value, estimate.totals, estimate.reading)

    def slice_interval(self, name: str, group: int) -> tuple[float, float]:
        """Return the confidence interval of the first model's value in one slice."""
        metric, value = self.metrics[name][BASELINE], self.value(name, BASELINE, group)
        value_sums, _ = self._influence_sums(name, group)
        return intervals.value_interval(
            metric, value, value_sums, self.draws(name, group), self._slice_tail_probability
        )

    def drop(self, name: str, group: int = ALL_ROWS) -> Drop:
        """Return what the candidate loses in one group, with the paired interval."""
        baseline = self.value(name, BASELINE, group)
        candidate = self.value(name, CANDIDATE, group)
        tail = intervals.TAIL_PROBABILITY
        if group != ALL_ROWS:
            if math.isnan(candidate):  # A small slice may lack a value by chance, which is no loss.
                return Drop.without_interval(math.nan)
            tail = self._slice_tail_probability
        value_sums, drop_sums = self._influence_sums(name, group)
        metric = self.metrics[name][BASELINE]
        return intervals.drop_interval(
            metric, baseline, candidate, value_sums, drop_sums, self.draws(name, group), tail
        )

    def confusion_cells(self) -> list[dict[tuple[str, str], int]]:
        """Return for each single-label classifier the count of each true and predicted class."""
        matrices = []
        for index, metric in enumerate(self.metrics.get(PAGE_CONFUSION, ())):
            estimate = self.estimates[PAGE_CONFUSION][index][ALL_ROWS]
            if isinstance(metric, ConfusionMatrix) and MULTI_LABEL not in estimate.reading:
                matrices.append(metric.named_cells(estimate.totals))
        return matrices

    def model_summary(self, model: int) -> dict[str, Any]:
        """Return a model's name, hash and size, and one task's time from a row to its outputs."""
        names = "rows", "errors", DOCUMENT_COUNTS["rows"], DOCUMENT_COUNTS["errors"]
        rows_run = sum(self.totals.counts[name, ALL_ROWS] for name in names)
        return {**self.models[model], "latency_ms": 1e3 * self.totals.seconds[model] / rows_run}

    def _influence_sums(self, name: str, group: int) -> np.ndarray:
        return self.totals.influence_sums.get((name, group), np.zeros((2, 4)))

    @functools.cached_property
    def _slice_tail_probability(self) -> float:
        """Each slice's share of the error rate (Bonferroni), so that all hold together at 95%."""
        return intervals.TAIL_PROBABILITY / len(self.slices)
