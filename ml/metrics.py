"""Metrics as sums of integers, which merge exactly however the rows were divided. No Spark.

A batch adds to a `Tally`, tallies add to each other, and a metric reads its value off the total.
AUC needs an order as well, so each row also yields a score, and `auc` reads the pairs that
whoever sorted them has counted.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from spark_ext.errors import UserError

__all__: list[str] = []

Tally = Counter[tuple[Any, ...]]
NAMES = ("accuracy", "top5", "f1", "f1_macro", "f1_micro", "f1_weighted", "auc")
_HALF = 26  # a significand is summed in two halves, so that 64 bits hold 2**36 rows


def top_k(name: str) -> int | None:
    found = re.fullmatch(r"top[-_]?([1-9]\d*)(_accuracy)?", name)
    return int(found[1]) if found else None


def is_classification(name: str) -> bool:
    return name in NAMES or top_k(name) is not None


def add_values(tally: Tally, name: str, values: np.ndarray) -> None:
    """Add floats with no rounding: as integer significands, one sum for each exponent."""
    values = np.asarray(values, np.float64).ravel()
    finite = np.isfinite(values)
    tally["count", name] += len(values)
    tally.update(("beyond", name, str(value)) for value in values[~finite])
    fractions, exponents = np.frexp(values[finite])
    significands = np.ldexp(fractions, 53).astype(np.int64)
    for exponent in np.unique(exponents).tolist():
        high, low = np.divmod(significands[exponents == exponent], 2**_HALF)
        tally["sum", name, exponent - 53 + _HALF] += int(high.sum())
        tally["sum", name, exponent - 53] += int(low.sum())


def _under(tally: Tally, *prefix: Any) -> dict[Any, int]:
    return {key[-1]: count for key, count in tally.items() if key[:-1] == prefix}


def mean(tally: Tally, name: str) -> float:
    """Return the mean of the values added under this name, correctly rounded."""
    if beyond := _under(tally, "beyond", name):
        return sum(map(float, beyond))
    total = sum(n * Fraction(2) ** power for power, n in _under(tally, "sum", name).items())
    return float(total / tally["count", name]) if tally["count", name] else math.nan


class Classified:
    """A batch's predictions beside its labels.

    A prediction is a score for each class, one score for class 1 of two, or the class itself.
    """

    def __init__(self, predictions: np.ndarray, labels: np.ndarray) -> None:
        predictions, labels = _squeezed(predictions, "output"), _squeezed(labels, "label")
        self.is_class = predictions.ndim == 1 and predictions.dtype.kind != "f"
        self.predictions = predictions if self.is_class else predictions.astype(np.float64)
        if not self.is_class and np.isnan(self.predictions).any():
            raise UserError("the model gave NaN for a row, which no class can be ranked by.")
        if labels.ndim == 2:
            if labels.shape != predictions.shape or ((labels != 0).sum(1) != 1).any():
                raise UserError(
                    f"a label has shape {list(labels.shape[1:])}, expected a class's number or "
                    "a one-hot vector as long as the output."
                )
            labels = labels.argmax(1)
        if (labels.dtype.kind in "OU") != (predictions.dtype.kind in "OU"):
            raise UserError(
                f"a label is {labels.tolist()[0]!r}, but the model gives {predictions.dtype}. "
                "Turn the labels into the model's own class numbers or names."
            )
        self.labels = labels if labels.dtype.kind in "OU" else self._numbers(labels)

    def _numbers(self, labels: np.ndarray) -> np.ndarray:
        valid = np.isfinite(labels) & (labels == np.floor(labels.astype(np.float64)))
        expected = "a whole number"
        if not self.is_class:
            width = self.predictions.shape[1] if self.predictions.ndim == 2 else None
            valid &= (labels >= (0 if width else -1)) & (labels < (width or 2))
            expected = f"0 to {width - 1}" if width else "0 or 1, as the output is a single score"
        if not valid.all():
            raise UserError(f"a label is {labels[~valid][0]}, expected {expected}.")
        return (labels if self.is_class else np.maximum(labels, 0)).astype(np.int64)

    def add_to(self, tally: Tally, names: Collection[str]) -> None:
        scores, labels = self.predictions, self.labels
        if scores.ndim == 2:
            tally["wide",] += len(scores) * (scores.shape[1] > 2)
            readings = {"class": scores.argmax(1)}
        elif self.is_class:
            readings = {"class": scores.astype(labels.dtype)}
        else:  # only all the rows together show whether these are probabilities
            tally["logits",] += int(((scores < 0) | (scores > 1)).sum())
            readings = {"class": (scores > 0.5) * 1, "logit": (scores > 0) * 1}
        for reading, guesses in readings.items():
            sides = {"true": labels, "guessed": guesses, "hit": labels[labels == guesses]}
            for side, classes in sides.items():
                for value, count in zip(*np.unique(classes, return_counts=True), strict=True):
                    tally[reading, side, value if isinstance(value, str) else int(value)] += int(
                        count
                    )
        for k in {k for name in names if (k := top_k(name))}:
            tally["top", k] += int((self._ranks() < k).sum())

    def _ranks(self) -> np.ndarray:
        """Count the classes ahead of the true one. As in scikit-learn, the later wins a tie."""
        if self.predictions.ndim != 2:
            raise UserError("top-k needs a score for each class, but the output is one value.")
        scores, labels = self.predictions, self.labels[:, None]
        own = np.take_along_axis(scores, labels, 1)
        return ((scores > own) | (scores == own) & (np.arange(scores.shape[1]) > labels)).sum(1)

    def one_against_rest(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each class that AUC ranks by, with its scores and the rows that belong to it."""
        scores = self.predictions
        if self.is_class:
            raise UserError("AUC needs scores, but the output is a class. Choose another output.")
        if scores.ndim == 1:
            yield 1, scores, self.labels == 1
            return
        bounded = np.clip(scores, -1e300, 1e300)
        soft = np.exp(bounded - bounded.max(1, keepdims=True))
        already = (scores >= 0).all(1) & (abs(bounded.sum(1) - 1) < 1e-3)
        scores = np.where(already[:, None], scores, soft / soft.sum(1, keepdims=True))
        for index in range(scores.shape[1] == 2, scores.shape[1]):
            yield index, scores[:, index], self.labels == index


def _squeezed(rows: np.ndarray, what: str) -> np.ndarray:
    sizes = [size for size in rows.shape[1:] if size != 1]
    if len(sizes) > 1 or 0 in sizes:
        raise UserError(
            f"a row's {what} has shape {list(rows.shape[1:])}, but accuracy, top-k, F1 and AUC "
            "need one class for each row."
        )
    return rows.reshape(len(rows), *sizes)


def auc(tally: Tally) -> float:
    """Average over the classes that occur. A class's "pairs" count a tie once and a win twice."""
    yes, no, pairs = (_under(tally, side) for side in ("yes", "no", "pairs"))
    areas = [Fraction(pairs[c], 2 * yes[c] * no[c]) for c in pairs if yes[c] and no[c]]
    if not areas:
        raise UserError("AUC needs rows of at least two classes, but all have one label.")
    return float(sum(areas) / len(areas))


def classification(tally: Tally, name: str) -> float:
    """Return one of the classification metrics, from the tally of all rows."""
    if name == "auc":
        return auc(tally)
    reading = "logit" if tally["logits",] else "class"
    true, guessed, hit = (Counter(_under(tally, reading, s)) for s in ("true", "guessed", "hit"))
    if k := top_k(name):
        return tally["top", k] / true.total()
    if name in ("accuracy", "f1_micro"):
        return hit.total() / true.total()
    f1 = {c: Fraction(2 * hit[c], true[c] + guessed[c]) for c in true | guessed}
    if name == "f1_weighted":
        return float(sum(f1[c] * true[c] for c in true) / true.total())
    if name == "f1" and not tally["wide",] and f1.keys() <= {0, 1}:
        return float(f1.get(1, 0))
    return float(sum(f1.values()) / len(f1))
