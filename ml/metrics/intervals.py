"""Confidence intervals for one model's value, and for the drop from a baseline to a candidate.

The input is each row's influence (see `influence`). A drop's interval is *paired*: a row's
influence on the drop combines its influences on both models, so that errors which they share
cancel. Only the *power sums* of the influences are needed: the sums of their first four powers.
Those just add across partitions, so no row has to reach the driver.

An interval starts as Student's t interval around the estimate, with the jackknife's standard error.
That alone is too narrow where two models differ on few rows, as they usually do. So it is widened
in two ways, and never narrowed:

- **For skew**, on the side of the long tail. See `_skewed_margin`.
- **For rare rows that the sample missed.** Two models that agree on all of n rows show no variance
  at all, and may still differ on about 3.7/n of the population. See `_unseen_share`.

`benchmarks/intervals.py` measures how often the intervals cover the true drop.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ndspark.ml.metrics.bound_metric import BoundMetric

TAIL_PROBABILITY = 0.025  # A 95% interval leaves this much on each side.
MIN_ROWS = 10  # Fewer rows say too little of their own variance, and get no interval.

_NORMAL_QUANTILE = 1.96  # It is the normal distribution's, for `TAIL_PROBABILITY`.
_ROUNDING_VARIANCE = 1e-24  # A smaller variance comes from rounding alone.
_ENOUGH_EFFECTIVE_ROWS = 10  # If this many rows share the variance, it is taken at face value.
_SPARE_ROWS_FACTOR = 1.05  # The advice on how many rows are needed errs on the high side.


@dataclass(frozen=True)
class Drop:
    """What a candidate loses against a baseline, in points. A negative drop is a gain."""

    drop: float
    low: float  # `low` and `high` are the ends of the paired confidence interval.
    high: float
    error: float  # This is the standard error.

    @classmethod
    def without_interval(cls, drop: float) -> "Drop":
        return cls(drop, -math.inf, math.inf, math.inf)


def power_sums(influences: np.ndarray, bins: np.ndarray | None = None) -> np.ndarray:
    """Sum the first four powers in each bin, as `(bins, 4)`. The default is one bin."""
    if bins is None:
        bins = np.zeros(len(influences), int)
    with np.errstate(invalid="ignore", over="ignore"):
        squares = influences * influences
        powers = (influences, squares, squares * influences, squares * squares)
    return np.column_stack([np.bincount(bins, power, minlength=1) for power in powers])


def points_lost(metric: BoundMetric, baseline: float, candidate: float) -> float:
    """Return the drop in points: hundredths, or for a relative metric percent of the baseline."""
    if math.isnan(candidate) and not math.isnan(baseline):
        return math.inf
    if baseline == candidate:  # Two infinite values are equal too, but have no difference.
        return 0.0
    lost = baseline - candidate if metric.higher else candidate - baseline
    if not metric.relative:
        return 100 * lost
    return 100 * lost / abs(baseline) if baseline else math.copysign(math.inf, lost)


def drop_gradient(metric: BoundMetric, baseline: float, candidate: float) -> tuple[float, float]:
    """Return the derivatives of `points_lost` by the baseline's value and by the candidate's.

    A row's influence on the drop is the sum of its influences on the two values, each times its
    derivative.
    """
    points = 100 if metric.higher else -100
    if not metric.relative or not baseline:
        return points, -points
    return points * candidate / baseline / abs(baseline), -points / abs(baseline)


def drop_interval(
    metric: BoundMetric,
    baseline: float,
    candidate: float,
    baseline_sums: np.ndarray,
    drop_sums: np.ndarray,
    rows: int,
    tail: float = TAIL_PROBABILITY,
) -> Drop:
    """Return the drop between two values of a metric, with its paired interval.

    The sums are the `power_sums` of the rows' influences on the baseline's value and on the drop.
    """
    lost = points_lost(metric, baseline, candidate)
    if math.isinf(lost) and rows >= MIN_ROWS:
        return Drop(lost, lost, lost, 0.0)
    margins = _margins(metric, drop_sums, rows, tail)
    if margins is None or not math.isfinite(lost):
        return Drop.without_interval(lost)

    # Unseen rows may have a drop as large as `extreme`, or as large a gain, in place of `lost`.
    _, points_per_unit = drop_gradient(metric, baseline, candidate)
    extreme = _extreme_change(metric, baseline_sums, rows) * abs(points_per_unit)
    below = max(margins.below, margins.unseen_share * (extreme + lost))
    above = max(margins.above, margins.unseen_share * (extreme - lost))
    error = _rounded(margins.standard_error)
    return Drop(lost, _rounded(lost - below), _rounded(lost + above), error)


def value_interval(
    metric: BoundMetric, value: float, sums: np.ndarray, rows: int, tail: float = TAIL_PROBABILITY
) -> tuple[float, float]:
    """Return the interval of one model's value, in the metric's units, from its `power_sums`."""
    margins = _margins(metric, sums, rows, tail)
    if margins is None or not math.isfinite(value):
        return -math.inf, math.inf
    unseen_margin = margins.unseen_share * _extreme_change(metric, sums, rows)
    low = value - max(margins.below, unseen_margin)
    high = value + max(margins.above, unseen_margin)
    if not metric.relative:  # It is a share or a correlation, whose range is bounded.
        low = max(low, metric.least)
        high = min(high, max(value, 1.0))
    return _rounded(low), _rounded(high)


def rows_needed(drop: Drop, limit: float, rows: int) -> int | None:
    """Return about how many rows would bring the interval's upper end within the limit.

    It assumes that the drop stays as it is, and returns None if the drop is not below the limit.
    """
    headroom = limit - drop.drop
    if not headroom > 0:  # This holds for NaN too.
        return None
    margin = drop.high - drop.drop
    if math.isinf(margin):
        # Even with no variance, the share of unseen rows is about -log(tail) / rows.
        return max(MIN_ROWS, math.ceil(-100 * math.log(TAIL_PROBABILITY) / headroom))

    # With k times the rows, the margin's normal part shrinks by sqrt(k), and its widening by k.
    # So `normal / sqrt(k) + widening / k = headroom`, which is a quadratic equation in sqrt(k).
    normal = min(_NORMAL_QUANTILE * drop.error, margin)
    widening = margin - normal
    root_of_k = (normal + math.sqrt(normal**2 + 4 * headroom * widening)) / (2 * headroom)
    return max(math.ceil(_SPARE_ROWS_FACTOR * rows * root_of_k**2), rows + 1)


class _Margins(NamedTuple):
    """How far an interval reaches from the estimate, before unseen rows are allowed for."""

    standard_error: float
    below: float
    above: float
    unseen_share: float


def _margins(metric: BoundMetric, sums: np.ndarray, rows: int, tail: float) -> _Margins | None:
    """Return the margins that these power sums give, or None if they allow no interval."""
    scaled_sums = sums * math.sqrt(metric.design_effect) ** np.arange(1, 5)
    total, squares, cubes, fourth_powers = scaled_sums.tolist()
    if rows < MIN_ROWS or not math.isfinite(fourth_powers):
        return None
    variance = max(squares - total**2 / rows, 0) * rows / (rows - 1)
    if variance < _ROUNDING_VARIANCE:
        return _Margins(0.0, 0.0, 0.0, _unseen_share(rows, 0.0, tail))

    t_quantile = float(stdtrit(rows - 1, 1 - tail))
    variance_slope = cubes / squares
    # This is Kish's effective sample size: how many equal rows would carry the same variance.
    effective_rows = squares**2 / fourth_powers
    return _Margins(
        standard_error=math.sqrt(variance),
        below=_skewed_margin(t_quantile, variance, max(-variance_slope, 0)),
        above=_skewed_margin(t_quantile, variance, max(variance_slope, 0)),
        unseen_share=_unseen_share(rows, effective_rows, tail),
    )


def _skewed_margin(t_quantile: float, variance: float, variance_slope: float) -> float:
    """Return an interval's margin on one side, where the variance grows towards that side.

    A count of rare events varies more the higher its true rate is. So, as Wilson's score interval
    does, use the variance at the interval's end, and not that at the estimate. It grows at a rate
    of the third moment over the second, `variance_slope`, so the margin m solves

        m² = t² * (variance + variance_slope * m)

    With a slope of 0, that is Student's margin: t standard errors.
    """
    half_slope = t_quantile**2 * variance_slope / 2
    return half_slope + math.sqrt(half_slope**2 + t_quantile**2 * variance)


def _unseen_share(rows: int, effective_rows: float, tail: float) -> float:
    """Return the share of the population that may be unlike every row in the sample.

    It is the exact binomial (Clopper-Pearson) upper bound for an event that was seen 0 times in
    `rows` draws. It fades to 0 as more rows carry the variance, which then covers rare rows itself.
    """
    upper_bound = 1 - tail ** (1 / rows)
    return upper_bound * max(1 - effective_rows / _ENOUGH_EFFECTIVE_ROWS, 0)


def _extreme_change(metric: BoundMetric, sums: np.ndarray, rows: int) -> float:
    """Return how far the value would move if every row were like the most influential ones.

    Their influence is taken as the root of the fourth powers over the squares, which is a mean that
    favours the largest. For a bounded metric it is at least the metric's `unseen_change`, which is
    usually the whole range from 0 to 1.
    """
    _, squares, _, fourth_powers = sums
    change = rows * math.sqrt(fourth_powers / squares) if squares > 0 else 0.0
    return change if metric.relative else max(change, metric.unseen_change)


def _rounded(number: float) -> float:
    """Hide the last digits, which depend on the order that floats were added in."""
    return float(f"{number:.9g}")
