"""Measures of numbers against numbers: correlations and explained variance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ndspark.ml.metrics.answered import Answered, stacked
from ndspark.ml.metrics.measure import (
    Exact,
    Items,
    Measure,
    Misses,
    Observation,
    Parts,
    Ranked,
    Remark,
    Summed,
    Totals,
    ratio,
)
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError


@dataclass(frozen=True)
class ValueReader:
    output: str

    def read(self, answered: Answered) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and the labels, each as (rows, values)."""
        outputs, labels = stacked(answered.outputs[self.output]), stacked(answered.truth())
        if outputs is None or labels is None or outputs[0:1].size != labels[0:1].size:
            shapes = (
                list(np.shape(r[0])) for r in (answered.outputs[self.output], answered.truth())
            )
            raise UserError(
                "a row's output {!r} has shape {} and its label {}, expected one shape in all "
                "rows. For the similarity of two texts, give both: --input text=A --input "
                "text_pair=B.".format(self.output, *shapes)
            )
        for side, what in ((outputs, f"the output {self.output!r}"), (labels, "a label")):
            if side.dtype.kind not in "fiub":
                raise UserError(f"{what} is {side.flat[0]!r}, expected a number.")
            if (odd := side[~(abs(side.astype(np.float64)) < 1e150)]).size:
                raise UserError(f"{what} is {odd[0]} in a row, expected a finite number.")
        count = answered.count
        return outputs.reshape(count, -1).astype(float), labels.reshape(count, -1).astype(float)


class _OfValues(Measure):
    """With several values in a row, each is a key, and the metric is their mean."""

    undefined = "a correlation or r2 needs labels and outputs that vary, but one is constant."
    least = -1.0

    def __init__(self, output: str) -> None:
        self.reader, self.outputs = ValueReader(output), (output,)

    def observe(self, answered: Answered) -> Observation:
        outputs, labels = answered.view(self.reader)
        rows, keys = np.indices(outputs.shape, np.int32).reshape(2, -1)
        return {
            (): Items(rows, keys, np.column_stack(self.columns(outputs.ravel(), labels.ravel())))
        }

    def columns(self, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        return [x, y]

    def check(self, labels: np.ndarray) -> None:
        if labels.dtype.kind in "OU" and labels.size:
            raise UserError(f"a label is {labels.flat[0]!r}, expected a number.")

    def misses(self, answered: Answered) -> Misses:
        outputs, labels = answered.view(self.reader)

        def remark(row: int) -> Remark:
            text, truth = (
                ", ".join(f"{v:.4g}" for v in side[row, :6]) for side in (outputs, labels)
            )
            return Remark(text, truth)

        return abs(outputs - labels).mean(1), remark


def _product(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    """Return the rounded products and what rounding took from them (Dekker's method)."""
    a1, b1 = (x * (2**27 + 1) - (x * (2**27 + 1) - x) for x in (a, b))
    a2, b2, product = a - a1, b - b1, a * b
    return [product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2]


def _centred(sums: Sequence[Exact]) -> list[float]:
    """Return both means and the centred sums xx, yy and xy, with nothing lost to cancellation."""
    n, x, y, *products = (Fraction(total) for total in sums)
    xx, yy, xy = (products[i] + products[i + 1] for i in (0, 2, 4))
    xx, yy, xy = xx - x * x / n, yy - y * y / n, xy - x * y / n
    return list(map(float, (x / n, y / n, xx, yy, xy, xx + yy - 2 * xy + (x - y) ** 2 / n)))


class Pearson(_OfValues, Summed):
    def columns(self, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        return [np.ones(len(x)), x, y, *_product(x, x), *_product(y, y), *_product(x, y)]

    def each(self, centred: np.ndarray) -> Parts:
        _, _, xx, yy, xy, _ = centred.T
        return np.clip(ratio(xy, np.sqrt(xx) * np.sqrt(yy)), -1, 1), (xx > 0) & (yy > 0)

    def quotient(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        centred = np.array(list(map(_centred, totals.values()))).reshape(-1, 6)
        above, below = map(math.fsum, self.each(centred))
        return above / below if below else math.nan, below

    def effects(
        self, totals: Sequence[Sequence[Exact]], which: np.ndarray, items: Items, reading: Reading
    ) -> Parts:
        centred = np.array(list(map(_centred, totals)))
        whole, each = self.each(centred), centred[which]
        n = np.array([float(sums[0]) for sums in totals])[which]
        x, y = items.values[:, 1], items.values[:, 2]
        dx, dy, scale = x - each[:, 0], y - each[:, 1], ratio(n, n - 1)
        own = [0 * x, 0 * x, dx * dx * scale, dy * dy * scale, dx * dy * scale, (x - y) ** 2]
        rest = each - np.column_stack(own)
        rest[:, 2:4] = np.maximum(rest[:, 2:4], 0)
        return whole[0][which] - self.each(rest)[0], np.zeros(len(x))


class R2(Pearson):
    least = -math.inf

    def each(self, centred: np.ndarray) -> Parts:
        """As in scikit-learn, a constant label gives 1 if it is met, and else 0."""
        spread, missed = centred[:, 3], centred[:, 5]
        return np.where(spread > 0, 1 - ratio(missed, spread), missed == 0), np.ones(len(centred))


class _Ranks:
    """The ranks of some values about their mean. Ties share theirs."""

    def __init__(self, values: np.ndarray) -> None:
        _, self.level, counts = np.unique(values, return_inverse=True, return_counts=True)
        self.ranks = (counts.cumsum() - counts / 2)[self.level] - len(values) / 2

    def above(self, weights: np.ndarray) -> np.ndarray:
        """Sum the weights of the items whose ranks each item raises."""
        sums = np.bincount(self.level, weights)
        return (sums.sum() - sums.cumsum() + sums / 2)[self.level]


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return math.fsum((a * b).tolist())  # the same in any order of the rows


class Spearman(_OfValues, Ranked):
    def rank(self, items: Items) -> tuple[float, float]:
        x, y = (_Ranks(side).ranks for side in items.values.T)
        norm = math.sqrt(_dot(x, x) * _dot(y, y))
        return (_dot(x, y) / norm, 1.0) if norm else (0.0, 0.0)

    def effects(self, items: Items) -> Parts:
        """A row brings its own product of ranks, and raises the ranks of the rows above it."""
        first, second = map(_Ranks, items.values.T)
        x, y, none = first.ranks, second.ranks, np.zeros(len(items.rows))
        xx, yy, xy = x @ x, y @ y, x @ y
        if not xx * yy:
            return none, none
        shared = x * y + first.above(y) + second.above(x)
        spread = (x * x + 2 * first.above(x)) / xx + (y * y + 2 * second.above(y)) / yy
        return (shared - xy * spread / 2) / math.sqrt(xx * yy), none
