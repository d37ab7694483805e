"""The second pass, for confidence intervals: sum the powers of each row's influence, on Spark.

A row's influence is the sum of those of its contributions, and must be complete before it is
squared. For an additive metric, one record has all of a row's contributions. For a ranking metric,
influences can only be found where all of a class's contributions meet, so they are then shuffled
again, by row.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ndspark.ml.evaluation.partial_result import PartialResult
from ndspark.ml.evaluation.plan import BoundMetrics
from ndspark.ml.evaluation.records import (
    ADDITIVE,
    INFLUENCES,
    PARTIAL_RESULT,
    RANKING,
    RECORD_SCHEMA,
    MetricContributions,
    ShuffleRecord,
    SlicedContributions,
    map_shards,
    pack_records,
    split_into_shards,
    unpack_contents,
)
from ndspark.ml.evaluation.reducing import collect_merged
from ndspark.ml.evaluation.roles import BASELINE
from ndspark.ml.metrics import intervals
from ndspark.ml.metrics.accumulator import ALL_ROWS, MetricEstimate, groupings
from ndspark.ml.metrics.bound_metric import BoundMetric, RankingMetric
from ndspark.ml.metrics.influence import influences

# These are indexed by a metric's name, then by a model's index, and then by a group.
Estimates = Mapping[str, Sequence[Mapping[int, MetricEstimate]]]

_ROW_SHARDS = 16
_ON_VALUE, _ON_DROP = 0, 1  # These index the last axis of `_RowInfluences.values`.


def sum_influences(
    records: DataFrame, metrics: BoundMetrics, estimates: Estimates
) -> dict[tuple[str, int], np.ndarray]:
    """Return `PartialResult.influence_sums` for the metrics that `estimates` has."""
    gradients = {
        name: _drop_gradients(metrics[name][BASELINE], by_model)
        for name, by_model in estimates.items()
    }
    stages = _InfluenceStages(metrics, estimates, gradients)
    is_ranking = [isinstance(metrics[name][BASELINE], RankingMetric) for name in estimates]
    records = records.select("kind", "shard", "content")
    partial_results = []
    if not all(is_ranking):
        additive = records.where(F.col("kind") == ADDITIVE)
        partial_results.append(additive.mapInArrow(stages.sum_additive, RECORD_SCHEMA))
    if any(is_ranking):
        by_row = map_shards(records.where(F.col("kind") == RANKING), stages.reshard_by_row)
        partial_results.append(map_shards(by_row, stages.sum_row_shard))
    everything = functools.reduce(lambda first, second: first.union(second), partial_results)
    return collect_merged(everything).influence_sums


def _drop_gradients(
    metric: BoundMetric, by_model: Sequence[Mapping[int, MetricEstimate]]
) -> np.ndarray:
    """Return the drop's derivative by each model's value, as `(groups, 2)`.

    The entry for `ALL_ROWS`, which is -1, comes last, so that any group indexes its own.
    """
    baseline, candidate = by_model[0], by_model[-1]  # A single model's drop is never read.
    groups = [*range(len(baseline) - 1), ALL_ROWS]
    return np.array(
        [
            intervals.drop_gradient(metric, baseline[group].value, candidate[group].value)
            for group in groups
        ]
    )


@dataclass(frozen=True)
class _RowInfluences:
    """Some rows' influences on one metric. Each array has an entry per row."""

    metric_name: str
    rows: np.ndarray
    slice_ids: np.ndarray  # They are `ALL_ROWS` if the table is not sliced.

    values: np.ndarray
    """`(rows, 2, 2)`: within all rows and within the slice, on the first model and on the drop."""

    @classmethod
    def summed_by_row(cls, pieces: Sequence["_RowInfluences"]) -> "_RowInfluences":
        """Join the pieces, and add up the entries that belong to the same row."""
        all_rows = np.concatenate([piece.rows for piece in pieces])
        slice_ids = np.concatenate([piece.slice_ids for piece in pieces])
        columns = np.concatenate([piece.values for piece in pieces]).reshape(-1, 4).T
        rows, first_entry, row_index = np.unique(all_rows, return_index=True, return_inverse=True)
        sums = np.stack([np.bincount(row_index, column, len(rows)) for column in columns], 1)
        return cls(pieces[0].metric_name, rows, slice_ids[first_entry], sums.reshape(-1, 2, 2))

    def __getitem__(self, selection: np.ndarray) -> "_RowInfluences":
        return _RowInfluences(
            self.metric_name,
            self.rows[selection],
            self.slice_ids[selection],
            self.values[selection],
        )

    def power_sums(self) -> PartialResult:
        """Sum the powers of the influences in each group. Each row's must be complete."""
        result = PartialResult()
        is_sliced = (self.slice_ids != ALL_ROWS).all()
        slice_ids = self.slice_ids if is_sliced else None
        for grouping, groups in enumerate(groupings(slice_ids, len(self.rows))):
            distinct_groups, bins = np.unique(groups, return_inverse=True)
            on_value = intervals.power_sums(self.values[:, grouping, _ON_VALUE], bins)
            on_drop = intervals.power_sums(self.values[:, grouping, _ON_DROP], bins)
            for index, group in enumerate(distinct_groups.tolist()):
                sums = np.stack([on_value[index], on_drop[index]])
                result.influence_sums[self.metric_name, group] = sums
        return result


@dataclass(frozen=True)
class _InfluenceStages:
    """The functions that the executors run, with the final values that they need."""

    metrics: BoundMetrics
    estimates: Estimates
    drop_gradients: Mapping[str, np.ndarray]

    def sum_additive(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        total = PartialResult()
        for contributions in unpack_contents(batches):
            row_influences = self._row_influences(contributions)
            if row_influences is not None:
                total.merge(row_influences.power_sums())
        yield pack_records([ShuffleRecord(PARTIAL_RESULT, total)])

    def reshard_by_row(self, pieces: list[MetricContributions]) -> list[ShuffleRecord]:
        """Find the influences within one shard of classes, and send each to its row's shard."""
        row_influences = self._row_influences(MetricContributions.concatenate(pieces))
        if row_influences is None:
            return []
        name = row_influences.metric_name
        return [
            ShuffleRecord(INFLUENCES, row_influences[indices], shard=f"{shard} {name}")
            for shard, indices in split_into_shards(row_influences.rows, _ROW_SHARDS)
        ]

    def sum_row_shard(self, pieces: list[_RowInfluences]) -> list[ShuffleRecord]:
        return [ShuffleRecord(PARTIAL_RESULT, _RowInfluences.summed_by_row(pieces).power_sums())]

    def _row_influences(self, contributions: MetricContributions) -> _RowInfluences | None:
        """Return what these contributions add to their rows' influences, through both models.

        Return None if the metric gets no interval, or if they are of readings that were not chosen.
        """
        name = contributions.metric_name
        pieces = []
        for index, by_group in enumerate(self.estimates.get(name, ())):
            sliced = contributions.by_model_and_reading.get((index, by_group[ALL_ROWS].reading))
            if sliced is not None:
                pieces.append(self._through_one_model(name, index, sliced))
        return _RowInfluences.summed_by_row(pieces) if pieces else None

    def _through_one_model(
        self, name: str, model_index: int, sliced: SlicedContributions
    ) -> _RowInfluences:
        metric = self.metrics[name][model_index]
        estimates = self.estimates[name][model_index]
        contributions = sliced.contributions
        all_groupings = groupings(sliced.slice_ids, contributions.count)
        values = np.zeros((contributions.count, 2, 2))
        for grouping, groups in enumerate(all_groupings):
            on_this_model = influences(metric, contributions, groups, estimates)
            if model_index == BASELINE:
                values[:, grouping, _ON_VALUE] = on_this_model
            gradient = self.drop_gradients[name][groups, model_index]
            with np.errstate(invalid="ignore"):
                values[:, grouping, _ON_DROP] = on_this_model * gradient
        return _RowInfluences(name, contributions.rows, all_groupings[-1], values)
