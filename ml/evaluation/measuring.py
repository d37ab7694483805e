"""From an evaluation's summed records to each metric's estimates, with the sums for intervals."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import NamedTuple

from pyspark.sql import DataFrame

from ndspark.ml.evaluation.influence_sums import Estimates, sum_influences
from ndspark.ml.evaluation.partial_result import PartialResult
from ndspark.ml.evaluation.plan import BoundMetrics
from ndspark.ml.evaluation.roles import BASELINE, naming_the_model
from ndspark.ml.metrics.accumulator import ALL_ROWS
from ndspark.ml.metrics.search.query_mean import SearchAgreement
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import traceless


class Measured(NamedTuple):
    """Some metrics, with all that was learned of them."""

    metrics: BoundMetrics
    estimates: Estimates
    totals: PartialResult

    def joined(self, other: "Measured") -> "Measured":
        """Add the other's metrics, which have other names."""
        totals = PartialResult.merged([self.totals, other.totals])
        return Measured(
            {**self.metrics, **other.metrics}, {**self.estimates, **other.estimates}, totals
        )


def cache(frame: DataFrame, cached: ExitStack) -> DataFrame:
    """Cache a DataFrame until the stack is closed."""
    frame = traceless.persist(frame)
    cached.callback(frame.unpersist)
    return frame


def measure(
    records: DataFrame,
    totals: PartialResult,
    metrics: BoundMetrics,
    interval_metrics: Collection[str],
    slice_count: int,
) -> Measured:
    """Estimate the metrics from the records' `totals`. Intervals take another pass over them."""
    groups = [ALL_ROWS, *range(slice_count)]
    estimates = {
        name: [
            {group: totals.accumulator(name, index).estimate(metric, group) for group in groups}
            for index, metric in enumerate(by_model)
        ]
        for name, by_model in metrics.items()
    }
    _check_estimates(estimates, metrics)
    if interval_metrics:
        with_intervals = {name: estimates[name] for name in interval_metrics}
        totals.influence_sums = sum_influences(records, metrics, with_intervals)
    totals.accumulators.clear()  # The estimates have all that is still needed of these.
    return Measured(metrics, estimates, totals)


def _check_estimates(estimates: Estimates, metrics: BoundMetrics) -> None:
    """Refuse a metric that has no value for the first model, or that has misread the labels."""
    for name, by_model in metrics.items():
        reason = by_model[BASELINE].undefined
        # A table may be too small for a search to agree on anything. The gate says so itself.
        may_be_missing = isinstance(by_model[BASELINE], SearchAgreement)
        if reason and not may_be_missing and not estimates[name][BASELINE][ALL_ROWS].weight:
            raise UserError(reason)
        for index, metric in enumerate(by_model):
            with naming_the_model(index, len(by_model)):
                metric.check_totals(estimates[name][index][ALL_ROWS].totals)
