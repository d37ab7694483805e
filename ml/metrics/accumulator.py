"""Accumulate one metric's contributions over chunks of rows, and estimate the metric from them.

A *group* is a set of rows that gets a value of its own: either `ALL_ROWS`, or one slice. A slice is
the rows that share a value of the column `by`, and slices are numbered from 0.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ndspark.ml.metrics.arrays import indices_by_value, unique_pairs
from ndspark.ml.metrics.bound_metric import (
    AdditiveMetric,
    BoundMetric,
    KeySums,
    RankingMetric,
    Totals,
)
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.exact_sums import exact_sums
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError

ALL_ROWS = -1


def groupings(slice_ids: np.ndarray | None, count: int) -> list[np.ndarray]:
    """Return each way to assign `count` entries to groups: all to `ALL_ROWS`, and then by slice."""
    together = np.full(count, ALL_ROWS)
    return [together] if slice_ids is None else [together, slice_ids]


def by_group_and_key(
    contributions: Contributions, groups: np.ndarray
) -> Iterator[tuple[int, Any, np.ndarray]]:
    """Yield each group and key that occur together, with the indices of their contributions."""
    pair_groups, pair_keys, pair_index = unique_pairs(groups, contributions.keys)
    return zip(pair_groups.tolist(), pair_keys.tolist(), indices_by_value(pair_index), strict=False)


@dataclass(frozen=True)
class MetricEstimate:
    """A metric's value over one group of rows, with what it was computed from."""

    value: float
    reading: Reading
    totals: Totals
    ratio: float  # This is the sum of the numerators over the sum of the weights.
    weight: float  # This is the sum of the weights.
    slope: float  # This is the derivative of the value by the sum of the numerators.


@dataclass
class MetricAccumulator:
    """The running state of one metric for one model. Accumulators merge exactly, in any order."""

    readings: list[Reading] | None = None
    """The readings that all rows so far allow, the likeliest first. It is None before any row."""

    totals: dict[tuple[Reading, int], dict[Any, KeySums]] = field(default_factory=dict)
    """Each key's sums, by reading and group. For a ranking metric they are the key's term."""

    def update(
        self, metric: BoundMetric, observation: Observation, row_slices: np.ndarray | None = None
    ) -> None:
        """Take in one chunk. Of a ranking metric only the readings count here: see `add_ranked`."""
        self.restrict_readings(list(observation))
        if not isinstance(metric, AdditiveMetric):
            return
        for reading, contributions in observation.items():
            slice_ids = None if row_slices is None else row_slices[contributions.rows]
            for groups in groupings(slice_ids, contributions.count):
                self._add_contributions(reading, contributions, groups)

    def add_ranked(
        self,
        metric: RankingMetric,
        reading: Reading,
        contributions: Contributions,
        slice_ids: np.ndarray | None = None,
    ) -> None:
        """Take in all the contributions of some keys. `slice_ids` has each contribution's slice."""
        for groups in groupings(slice_ids, contributions.count):
            for group, key, indices in by_group_and_key(contributions, groups):
                self._add_sums(reading, group, key, metric.term(contributions[indices]))

    def merge(self, other: "MetricAccumulator") -> None:
        if other.readings is not None:
            self.restrict_readings(other.readings)
        for (reading, group), totals in other.totals.items():
            for key, sums in totals.items():
                self._add_sums(reading, group, key, sums)

    def restrict_readings(self, allowed: list[Reading]) -> None:
        """Keep only the readings that some further rows allow too."""
        if self.readings is None:
            self.readings = allowed
        else:
            self.readings = [reading for reading in self.readings if reading in allowed]
        if not self.readings:
            raise UserError(
                "the labels are of several forms. Expected in every row one class, or a 0 or 1 "
                "for each class, or a list of classes."
            )

    def estimate(self, metric: BoundMetric, group: int = ALL_ROWS) -> MetricEstimate:
        """Compute the metric for one group, under the likeliest reading that all rows allowed."""
        reading = self.readings[0] if self.readings else ()
        totals = self.totals.get((reading, group), {})
        ratio, weight = metric.ratio_and_weight(totals, reading)
        value, slope_by_ratio = metric.value_and_slope(ratio)
        slope = slope_by_ratio / weight if weight else math.nan
        return MetricEstimate(value, reading, totals, ratio, weight, slope)

    def _add_contributions(
        self, reading: Reading, contributions: Contributions, groups: np.ndarray
    ) -> None:
        pair_groups, pair_keys, pair_index = unique_pairs(groups, contributions.keys)
        columns = [
            exact_sums(column, pair_index, len(pair_keys)) for column in contributions.values.T
        ]
        for group, key, *sums in zip(
            pair_groups.tolist(), pair_keys.tolist(), *columns, strict=True
        ):
            self._add_sums(reading, group, key, sums)

    def _add_sums(self, reading: Reading, group: int, key: Any, sums: KeySums) -> None:
        totals = self.totals.setdefault((reading, group), {})
        totals[key] = list(map(operator.add, totals[key], sums)) if key in totals else sums
