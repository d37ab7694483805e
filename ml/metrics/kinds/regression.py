"""Metrics of numbers against numbers: correlations, and explained variance.

Throughout, x is the model's output and y is the label. `bound_metric` explains keys and terms.
Here a key is the index of a value within its row.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ndspark.ml.metrics.arrays import divide_or_zero, is_text, stack_rows
from ndspark.ml.metrics.bound_metric import (
    AdditiveMetric,
    BoundMetric,
    KeySums,
    RankingMetric,
    Terms,
    Totals,
    pool_terms,
)
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.row_errors import RowCaption, RowErrors
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError

_LARGEST_VALUE = 1e150  # The square of a larger one might overflow.
_VALUES_SHOWN = 6  # A caption has so many of a row's values.
_SPLITTER = 2**27 + 1  # It is Veltkamp's constant, which splits a float64 into two halves.


@dataclass(frozen=True)
class NumberReader:
    """Reads an output and the labels as finite numbers."""

    output: str

    def read(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and the labels, each as `(rows, values)`."""
        output_cells = predictions.outputs[self.output]
        label_cells = predictions.required_labels()
        outputs, labels = stack_rows(output_cells), stack_rows(label_cells)
        if outputs is None or labels is None or outputs[:1].size != labels[:1].size:
            raise UserError(
                f"a row's output {self.output!r} has shape {list(np.shape(output_cells[0]))} and "
                f"its label {list(np.shape(label_cells[0]))}, expected one shape in all rows. For "
                "the similarity of two texts, give both: --input text=A --input text_pair=B."
            )
        _check_finite(outputs, f"the output {self.output!r}")
        _check_finite(labels, "a label")
        shape = (predictions.count, -1)
        return outputs.reshape(shape).astype(float), labels.reshape(shape).astype(float)


def _check_finite(values: np.ndarray, description: str) -> None:
    if values.dtype.kind not in "fiub":
        raise UserError(f"{description} is {values.flat[0]!r}, expected a number.")
    in_range = abs(values.astype(np.float64)) < _LARGEST_VALUE  # It is false for NaN.
    if not in_range.all():
        first = values[~in_range][0]
        raise UserError(f"{description} is {first} in a row, expected a finite number.")


class _RegressionMetric(BoundMetric):
    """If a row has several values, each has its own key, and the metric is the mean over them."""

    undefined = "a correlation or r2 needs labels and outputs that vary, but one is constant."
    least = -1.0

    def __init__(self, output: str) -> None:
        self.reader = NumberReader(output)
        self.outputs = (output,)

    @abstractmethod
    def columns(self, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        """Return the numbers that each pair of an output and a label contributes."""

    def observe(self, predictions: Predictions) -> Observation:
        outputs, labels = predictions.read_with(self.reader)
        rows, keys = np.indices(outputs.shape, np.int32).reshape(2, -1)
        values = np.column_stack(self.columns(outputs.ravel(), labels.ravel()))
        return {(): Contributions(rows, keys, values)}  # Numbers have one reading, with no name.

    def check_labels(self, labels: np.ndarray) -> None:
        if is_text(labels) and labels.size:
            raise UserError(f"a label is {labels.flat[0]!r}, expected a number.")

    def row_errors(self, predictions: Predictions) -> RowErrors:
        outputs, labels = predictions.read_with(self.reader)

        def caption(row: int) -> RowCaption:
            return RowCaption(_first_values(outputs[row]), _first_values(labels[row]))

        return RowErrors(abs(outputs - labels).mean(1), caption)


def _first_values(values: np.ndarray) -> str:
    return ", ".join(f"{value:.4g}" for value in values[:_VALUES_SHOWN])


def _exact_product(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rounded products, and what rounding took from each (Dekker's algorithm)."""
    a_high, a_low = _split(a)
    b_high, b_low = _split(b)
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split floats into two halves that have so few bits that their products are exact."""
    scaled = values * _SPLITTER
    high = scaled - (scaled - values)
    return high, values - high


class _Moments(NamedTuple):
    """The means of x and y, and the sums of products of their deviations. Each is an array."""

    n: np.ndarray
    mean_x: np.ndarray
    mean_y: np.ndarray
    xx: np.ndarray
    yy: np.ndarray
    xy: np.ndarray
    squared_error: np.ndarray  # This is the sum of (x - y)².

    @classmethod
    def of(cls, key_sums: Sequence[KeySums]) -> "_Moments":
        """Centre each key's sums in exact arithmetic, so that data far from 0 lose nothing."""
        rows = []
        for sums in key_sums:
            # The sums are in the order of `_MomentMetric.columns`. A rest is what rounding took.
            n, x, y, xx, xx_rest, yy, yy_rest, xy, xy_rest = (Fraction(total) for total in sums)
            xx, yy, xy = xx + xx_rest, yy + yy_rest, xy + xy_rest
            centred = [xx - x * x / n, yy - y * y / n, xy - x * y / n]
            rows.append([n, x / n, y / n, *centred, xx + yy - 2 * xy])
        return cls(*np.array(rows, np.float64).reshape(-1, len(cls._fields)).T)

    def take(self, indices: np.ndarray) -> "_Moments":
        return _Moments(*(moment[indices] for moment in self))

    def without(self, x: np.ndarray, y: np.ndarray) -> "_Moments":
        """Take one pair out of each sum of products, by Welford's update in reverse."""
        dx, dy = x - self.mean_x, y - self.mean_y
        scale = divide_or_zero(self.n, self.n - 1)
        return self._replace(
            xx=np.maximum(self.xx - dx * dx * scale, 0),
            yy=np.maximum(self.yy - dy * dy * scale, 0),
            xy=self.xy - dx * dy * scale,
            squared_error=self.squared_error - (x - y) ** 2,
        )


class _MomentMetric(_RegressionMetric, AdditiveMetric):
    """A metric that follows from the first and second moments of x and y."""

    @abstractmethod
    def terms_of(self, moments: _Moments) -> Terms:
        """Return each key's value, and its weight: 1, or 0 if it has no value."""

    def columns(self, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        products = [*_exact_product(x, x), *_exact_product(y, y), *_exact_product(x, y)]
        return [np.ones(len(x)), x, y, *products]

    def ratio_and_weight(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        return pool_terms(self.terms_of(_Moments.of(list(totals.values()))))

    def leave_one_out(
        self,
        contributions: Contributions,
        key_sums: Sequence[KeySums],
        key_index: np.ndarray,
        reading: Reading,
    ) -> Terms:
        moments = _Moments.of(key_sums)
        x, y = contributions.values[:, 1], contributions.values[:, 2]  # See `columns`.
        values, _ = self.terms_of(moments)
        values_without, _ = self.terms_of(moments.take(key_index).without(x, y))
        weight_changes = np.zeros(len(x))
        return values[key_index] - values_without, weight_changes


class Pearson(_MomentMetric):
    """Pearson's correlation coefficient."""

    def terms_of(self, moments: _Moments) -> Terms:
        correlation = divide_or_zero(moments.xy, np.sqrt(moments.xx) * np.sqrt(moments.yy))
        return np.clip(correlation, -1, 1), (moments.xx > 0) & (moments.yy > 0)


class R2(_MomentMetric):
    """The coefficient of determination: the share of the labels' variance that is explained."""

    least = -math.inf

    def terms_of(self, moments: _Moments) -> Terms:
        """As in scikit-learn, a constant label gives 1 if it is predicted exactly, and else 0."""
        explained = 1 - divide_or_zero(moments.squared_error, moments.yy)
        values = np.where(moments.yy > 0, explained, moments.squared_error == 0)
        return values, np.ones(len(values))


class _CentredRanks:
    """The ranks of some values, less their mean. Equal values share the mean of their ranks."""

    def __init__(self, values: np.ndarray) -> None:
        _, self._level, counts = np.unique(values, return_inverse=True, return_counts=True)
        self.ranks = (counts.cumsum() - counts / 2)[self._level] - len(values) / 2

    def sum_above(self, weights: np.ndarray) -> np.ndarray:
        """Return for each value the total weight of all higher ones, and half that of its ties."""
        sums = np.bincount(self._level, weights)
        return (sums.sum() - sums.cumsum() + sums / 2)[self._level]


def _exact_dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return a dot product that is the same in any order of the rows."""
    return math.fsum((a * b).tolist())


class Spearman(_RegressionMetric, RankingMetric):
    """Spearman's correlation, which is Pearson's of the ranks."""

    def columns(self, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        return [x, y]

    def term(self, contributions: Contributions) -> tuple[float, float]:
        x = _CentredRanks(contributions.values[:, 0]).ranks
        y = _CentredRanks(contributions.values[:, 1]).ranks
        norm = math.sqrt(_exact_dot(x, x) * _exact_dot(y, y))
        return (_exact_dot(x, y) / norm, 1.0) if norm else (0.0, 0.0)

    def leave_one_out(self, contributions: Contributions) -> Terms:
        """Differentiate the correlation `xy / sqrt(xx * yy)` of the ranks, to first order.

        A row adds to each of those three sums in two ways: by the product of its own ranks, and by
        raising the rank of every row above it by one.
        """
        x_ranks, y_ranks = map(_CentredRanks, contributions.values.T)
        x, y = x_ranks.ranks, y_ranks.ranks
        xx, yy, xy = x @ x, y @ y, x @ y
        zeros = np.zeros(contributions.count)  # No row is taken to change its key's weight.
        if not xx or not yy:
            return zeros, zeros
        xy_change = x * y + x_ranks.sum_above(y) + y_ranks.sum_above(x)
        xx_change = x * x + 2 * x_ranks.sum_above(x)
        yy_change = y * y + 2 * y_ranks.sum_above(y)
        relative_norm_change = (xx_change / xx + yy_change / yy) / 2
        return (xy_change - xy * relative_norm_change) / math.sqrt(xx * yy), zeros
