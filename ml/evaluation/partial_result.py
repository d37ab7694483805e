"""What has been learned from some of a table's rows. Partial results merge in any order."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ndspark.ml.evaluation.examples import ExampleRow, top_examples
from ndspark.ml.metrics.accumulator import ALL_ROWS, MetricAccumulator

# A corpus's rows are counted as the table's are, and the result has those counts under these names.
DOCUMENT_COUNTS = {
    "rows": "documents",
    "skipped": "documents_skipped",
    "errors": "documents_errors",
    "cut": "documents_cut",
}


def query_count_name(metric_name: str) -> str:
    """Return the name under which the queries are counted that have a value of this metric."""
    return f"queries of {metric_name}"


@dataclass
class PartialResult:
    """The sums that Spark tasks build up and merge. Its size does not grow with the rows."""

    counts: Counter[tuple[str, int]] = field(default_factory=Counter)
    """Numbers of rows, by a name and a group. The names are keys of the user's result: "rows" were
    evaluated, "skipped" had a null, "errors" failed, and "cut" had a text past the model's limit.
    A search adds `DOCUMENT_COUNTS`, and a `query_count_name` for each metric.
    """

    seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """The time that each model took, by its index."""

    accumulators: dict[tuple[str, int], MetricAccumulator] = field(default_factory=dict)
    """The metrics' sums, by a metric's name and a model's index."""

    influence_sums: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)
    """The power sums of the rows' influences, by a metric's name and a group.

    Each is `(2, 4)`: the sums for the first model's value, and those for the drop.
    """

    examples: list[ExampleRow] = field(default_factory=list)

    error_message: str = ""
    """Why one of the rows that failed did so. It is shown if all of them fail."""

    def accumulator(self, metric_name: str, model_index: int) -> MetricAccumulator:
        return self.accumulators.setdefault((metric_name, model_index), MetricAccumulator())

    def count_rows(self, name: str, selected: np.ndarray, slice_ids: np.ndarray | None) -> None:
        """Count the rows of a chunk for which `selected` is true, in all and in their slices."""
        self.counts[name, ALL_ROWS] += int(selected.sum())
        if slice_ids is not None:
            for slice_id, count in enumerate(np.bincount(slice_ids[selected]).tolist()):
                self.counts[name, slice_id] += count

    def merge(self, other: "PartialResult") -> None:
        self.counts.update(other.counts)
        for model_index, seconds in other.seconds.items():
            self.seconds[model_index] += seconds
        for key, accumulator in other.accumulators.items():
            self.accumulator(*key).merge(accumulator)
        for key, sums in other.influence_sums.items():
            self.influence_sums[key] = self.influence_sums.get(key, 0) + sums
        self.examples = top_examples(self.examples + other.examples)
        self.error_message = self.error_message or other.error_message

    @classmethod
    def merged(cls, results: Iterable["PartialResult"]) -> "PartialResult":
        total = cls()
        for result in results:
            total.merge(result)
        return total
