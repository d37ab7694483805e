"""The mean of one value for each query, with its confidence intervals."""

import math

import numpy as np

from ndspark.ml.metrics import intervals
from ndspark.ml.metrics.bound_metric import GRADUAL_CHANGE, MeanMetric
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.row_errors import RowCaption, RowErrors


class QueryMean(MeanMetric):
    """A metric of a search. Each query has a value from 0 to 1, or NaN if it does not count.

    `mean` and `drop` take all the values at once. To sum them in chunks instead, give
    `observe` a row for each query, with its value as the output that is named like the metric.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.outputs = (name,)

    def observe(self, predictions: Predictions) -> Observation:
        values = np.asarray(predictions.outputs[self.name], np.float64)
        return {(): Contributions.one_per_row(np.nan_to_num(values), ~np.isnan(values))}

    def row_errors(self, predictions: Predictions) -> RowErrors:
        values = np.asarray(predictions.outputs[self.name], np.float64)
        return RowErrors(
            np.nan_to_num(1 - values), lambda row: RowCaption(f"{self.name} {values[row]:.4g}")
        )

    def mean(self, values: np.ndarray) -> float:
        """Return the metric, or NaN if no query counts."""
        counted = values[~np.isnan(values)]
        return math.fsum(counted) / len(counted) if len(counted) else math.nan

    def drop(self, baseline: np.ndarray, candidate: np.ndarray) -> Drop:
        """Return the points lost, with a paired 95% interval. Both hold the same queries."""
        counts = ~np.isnan(baseline)
        before, after = baseline[counts], candidate[counts]
        sums = _sums(before), _sums(100 * (before - after))
        return intervals.drop_interval(
            self, self.mean(before), self.mean(after), *sums, len(before)
        )


class SearchAgreement(QueryMean):
    """The mean of a task's `search_agreement` or `order_agreement`. The baseline's own is 1.

    `own_rows` says that a table's rows are searched among each other.
    """

    needs_label = False
    unseen_change = GRADUAL_CHANGE
    undefined = (
        "agreement needs a query with several results that the baseline tells apart, and there is "
        "none. Give more rows that differ, and with a query_key several rows for each query."
    )

    def __init__(self, name: str = "agreement", *, own_rows: bool = False) -> None:
        super().__init__(name)
        if own_rows:
            # Each row then moves the mean twice, as a query and as a document that others find,
            # and the queries' values show only the first. benchmarks/search_gate.py checks this.
            self.design_effect = 2.0

    def drop_of(self, values: np.ndarray) -> Drop:
        """Return the points that a candidate with these values loses, with their 95% interval."""
        return self.drop(np.where(np.isnan(values), np.nan, 1.0), values)


def _sums(values: np.ndarray) -> np.ndarray:
    """Return the power sums of the values' influences on their mean."""
    influences = (values - values.mean()) / len(values) if len(values) else values
    return intervals.power_sums(influences)[0]
