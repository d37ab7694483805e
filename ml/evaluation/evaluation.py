"""The result of `evaluate`."""

from typing import Any

from ndspark.ml import wording
from ndspark.ml.evaluation.page import render_page
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.tables import evaluation_tables
from ndspark.ml.metrics.accumulator import ALL_ROWS


class Evaluation(dict[str, Any]):
    """Each metric and count by its name. In a notebook it shows itself as a page."""

    def __init__(self, results: EvaluationResults) -> None:
        super().__init__(_group_entries(results, ALL_ROWS))
        self.update(results.document_counts())
        self._results = results
        if results.by is not None:
            self["slices"] = [
                {"value": results.slice_values[group], **_group_entries(results, group)}
                for group in results.slices_worst_first()
            ]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict of the figures, without the page."""
        return dict, (dict(self),)

    def _repr_html_(self) -> str:
        results = self._results
        title = "confusion matrix"
        if results.scalar_metrics:
            first = results.scalar_metrics[0]
            title = f"{first} {wording.format_value(results.value(first))}"
        name = wording.short_name(results.models[0]["model"])
        return render_page(results, f"{name}: {title}", evaluation_tables(results))


def _group_entries(results: EvaluationResults, group: int) -> dict[str, Any]:
    """Return every metric's entries and the counts of rows, for all rows or for one slice."""
    entries: dict[str, Any] = {}
    for name in results.metric_names:
        entries |= results.entries(name, group=group)
    return entries | results.counts(group)
