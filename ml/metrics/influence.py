"""How much each row moves a metric. Confidence intervals are computed from these influences.

A row's *influence* is the metric's value with the row, less its value without it. The jackknife
estimates a value's variance as about the sum of the squared influences, with no resampling. For a
plain mean, a row's influence is `(x - mean) / n`, which gives the usual standard error.

Computing the metric again without each row would take quadratic time. But a metric is `f(N / W)`,
where N and W are the sums of its terms' numerators and weights. Each metric's `leave_one_out` says
how much of N and of W is due to one contribution, `dN` and `dW`. To first order (the delta method),
that contribution's influence is then

    f'(N / W) * (dN - dW * N / W) / W

A row's influence is the sum of those of its contributions. So the tokens of one text, or the boxes
of one photo, count as one draw, and not as many independent ones.
"""

from collections.abc import Mapping

import numpy as np

from ndspark.ml.metrics.accumulator import ALL_ROWS, MetricEstimate, by_group_and_key
from ndspark.ml.metrics.arrays import unique_pairs
from ndspark.ml.metrics.bound_metric import AdditiveMetric, BoundMetric, RankingMetric, Terms
from ndspark.ml.metrics.contributions import Contributions


def influences(
    metric: BoundMetric,
    contributions: Contributions,
    groups: np.ndarray,
    estimates: Mapping[int, MetricEstimate],
) -> np.ndarray:
    """Return each contribution's influence on the value of the group that `groups` gives it.

    `estimates` has the metric's final estimate for each group. A ranking metric must be given all
    the contributions of a key at once.
    """
    if not contributions.count:
        return np.zeros(0)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        numerator_changes, weight_changes = _leave_one_out(metric, contributions, groups, estimates)
        distinct_groups, group_index = np.unique(groups, return_inverse=True)
        group_estimates = [estimates[group] for group in distinct_groups.tolist()]
        ratios = np.array([estimate.ratio for estimate in group_estimates])[group_index]
        slopes = np.array([estimate.slope for estimate in group_estimates])[group_index]
        return (numerator_changes - ratios * weight_changes) * slopes


def _leave_one_out(
    metric: BoundMetric,
    contributions: Contributions,
    groups: np.ndarray,
    estimates: Mapping[int, MetricEstimate],
) -> Terms:
    """Return how much of its key's numerator and weight is due to each contribution."""
    if isinstance(metric, AdditiveMetric):
        pair_groups, pair_keys, pair_index = unique_pairs(groups, contributions.keys)
        pairs = zip(pair_groups.tolist(), pair_keys.tolist(), strict=True)
        key_sums = [estimates[group].totals[key] for group, key in pairs]
        reading = estimates[ALL_ROWS].reading
        return metric.leave_one_out(contributions, key_sums, pair_index, reading)

    assert isinstance(metric, RankingMetric)
    numerators, weights = np.zeros((2, contributions.count))
    for _, _, indices in by_group_and_key(contributions, groups):
        numerators[indices], weights[indices] = metric.leave_one_out(contributions[indices])
    return numerators, weights
