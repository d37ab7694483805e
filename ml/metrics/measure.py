"""What a measure is: a metric that has been fitted to one model's outputs.

Each row yields items. An item has a key, such as a class, and a few numbers. The items of one
key give that key's part, a numerator and a weight, and the metric is the sum of the numerators
over the sum of the weights. So accuracy has one key, and a macro average a key for each class.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ndspark.ml.metrics.answered import Answered
from ndspark.ml.tasks.probabilities import Reading

Exact = int | Fraction | float  # a float only if it is not finite
Totals = Mapping[Any, Sequence[Exact]]  # for each key, the sum of each of its numbers
Parts = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Items:
    rows: np.ndarray
    keys: np.ndarray  # whole numbers, or names
    values: np.ndarray  # (items, numbers)

    @classmethod
    def each(cls, *columns: Any) -> "Items":
        """Return one item for each row, all of one key."""
        values = np.column_stack(np.broadcast_arrays(*columns))
        return cls(np.arange(len(values), dtype=np.int32), np.zeros(len(values), np.int8), values)

    @classmethod
    def joined(cls, pieces: Sequence["Items"]) -> "Items":
        columns = zip(*((p.rows, p.keys, p.values) for p in pieces), strict=True)
        return cls(*map(np.concatenate, columns))

    def __getitem__(self, chosen: np.ndarray) -> "Items":
        return Items(self.rows[chosen], self.keys[chosen], self.values[chosen])

    def added(self) -> "Items":
        """Add up the items that share a row and a key."""
        (rows, keys), which = distinct(self.rows, self.keys)
        values = np.zeros((len(rows), self.values.shape[1]), self.values.dtype)
        np.add.at(values, which, self.values)
        return Items(rows, keys, values)


Observation = dict[Reading, Items]


def distinct(first: np.ndarray, second: np.ndarray) -> tuple[Parts, np.ndarray]:
    """Return the distinct pairs in order, and the place of each pair among them."""
    (a, in_a), (b, in_b) = (np.unique(side, return_inverse=True) for side in (first, second))
    pairs, which = np.unique(in_a * len(b) + in_b, return_inverse=True)
    left, right = np.divmod(pairs, max(len(b), 1))
    return (a[left], b[right]), which


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with 0 where the denominator is 0."""
    zeros = np.zeros(np.broadcast(numerator, denominator).shape)
    return np.divide(numerator, denominator, zeros, where=denominator != 0)


def floats(totals: Sequence[Sequence[Exact]]) -> np.ndarray:
    return np.array(totals, np.float64)


@dataclass(frozen=True)
class Remark:
    """What a page says of one row. A picture's `boxes` are xyxy from 0 to 1, each with a name."""

    text: str
    truth: str | None = None
    boxes: Sequence[tuple[Sequence[float], str]] = ()
    true_boxes: Sequence[tuple[Sequence[float], str]] = ()


Misses = tuple[np.ndarray, Callable[[int], Remark]]  # how wrong each row is, and what to say of it


class Measure(ABC):
    higher = True  # is better
    relative = False  # its points are percent of the baseline's value, and not hundredths
    least = 0.0  # its lowest value
    gates = True
    needs_label = True
    undefined: str | None = None  # why no value can be given, if the weights come to 0
    outputs: Sequence[str] = ()

    @abstractmethod
    def observe(self, answered: Answered) -> Observation:
        """Return the rows' items, for each way that the rows can be read."""

    @abstractmethod
    def misses(self, answered: Answered) -> Misses: ...

    def check(self, labels: np.ndarray) -> None:  # noqa: B027
        """Refuse, before any run, label values that the model cannot answer with."""

    def parts(self, sums: np.ndarray, reading: Reading) -> Parts:
        """Turn the sums of each key, (keys, numbers), into its numerator and its weight."""
        return sums[:, 0], sums[:, 1]

    def quotient(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        """Return the numerators over the weights, and the sum of the weights."""
        if not totals:
            return math.nan, 0.0
        above, below = map(math.fsum, self.parts(floats(list(totals.values())), reading))
        return above / below if below else math.nan, below

    def finish(self, quotient: float) -> tuple[float, float]:
        """Return the metric's value, and its slope in the quotient."""
        return quotient, 1.0

    def doubt(self, totals: Totals) -> str | None:
        """Return a warning, if the totals suggest that the value does not mean what it should."""
        return None

    def results(self, name: str, value: float, totals: Totals, reading: Reading) -> dict[str, Any]:
        """Return what `evaluate` gives for this metric."""
        return {name: value}


class Summed(Measure):
    """A measure whose parts follow from sums. A row has at most one item of each key."""

    def effects(
        self, totals: Sequence[Sequence[Exact]], which: np.ndarray, items: Items, reading: Reading
    ) -> Parts:
        """Return what each item adds to its key's part. `totals[which[i]]` are item i's key's."""
        sums = floats(totals)
        whole, rest = self.parts(sums, reading), self.parts(sums[which] - items.values, reading)
        return whole[0][which] - rest[0], whole[1][which] - rest[1]


class Mean(Summed):
    """The mean of some values. A row's item holds their sum and their count."""

    def quotient(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        total, count = totals.get(0, (0, 0))
        return float(total / count) if count else math.nan, float(count)

    def effects(
        self, totals: Sequence[Sequence[Exact]], which: np.ndarray, items: Items, reading: Reading
    ) -> Parts:
        return items.values[:, 0], items.values[:, 1]


class Ranked(Measure):
    """A measure that sorts the items of each key, so that it needs them all in one place."""

    @abstractmethod
    def rank(self, items: Items) -> tuple[float, float]:
        """Return the part of one key."""

    @abstractmethod
    def effects(self, items: Items) -> Parts:
        """Return what each item of one key adds to its part."""
