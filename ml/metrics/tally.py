"""A measure's state: sums with no rounding, which merge exactly however the rows were divided."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from ndspark.ml.metrics.measure import (
    Exact,
    Items,
    Measure,
    Observation,
    Ranked,
    Summed,
    Totals,
    distinct,
)
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError

ALL = -1  # the group of all rows. Slices are numbered from 0
_HALF = 26  # a significand is summed in two halves, so that 64 bits hold 2**36 of them


def exact_sums(values: np.ndarray, which: np.ndarray, count: int) -> list[Exact]:
    """Add each value to the sum that `which` names: floats as whole numbers for each exponent."""
    finite = np.isfinite(values)
    if values.dtype.kind != "f" or ((abs(values) < 2**_HALF) & (values == np.floor(values))).all():
        whole = np.zeros(count, np.int64)
        np.add.at(whole, which, values.astype(np.int64))
        return list[Exact](whole.tolist())
    fractions, exponents = np.frexp(values[finite].astype(np.float64))
    least = int(exponents.min(initial=0))
    cells, cell = distinct(which[finite], exponents - least)
    halves = np.zeros((2, len(cells[0])), np.int64)
    significands = np.ldexp(fractions, 53).astype(np.int64)
    for total, half in zip(halves, np.divmod(significands, 2**_HALF), strict=True):
        np.add.at(total, cell, half)
    scaled = [0] * count
    for index, shift, high, low in zip(*(a.tolist() for a in (*cells, *halves)), strict=True):
        scaled[index] += ((high << _HALF) + low) << shift
    sums: list[Exact] = [Fraction(number, 2 ** (53 - least)) for number in scaled]
    for index, value in zip(which[~finite].tolist(), values[~finite].tolist(), strict=True):
        sums[index] += value
    return sums


def scopes(groups: np.ndarray | None, count: int) -> list[np.ndarray]:
    """Return each way to group `count` rows or items: all together, and then by slice."""
    return [np.full(count, ALL), *([] if groups is None else [groups])]


def _by_key(items: Items, groups: np.ndarray) -> Iterator[tuple[int, Any, np.ndarray]]:
    (names, keys), which = distinct(groups, items.keys)
    pieces = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
    return zip(names.tolist(), keys.tolist(), pieces, strict=False)


@dataclass(frozen=True)
class Estimate:
    """A measure over one group of rows."""

    value: float
    reading: Reading
    totals: Totals
    quotient: float
    weight: float
    gain: float  # how far the value moves with a key's numerator


@dataclass
class Tally:
    """For a ranked measure, the sums of a key are its finished part."""

    readings: list[Reading] | None = None  # those that all rows so far allow
    sums: dict[tuple[Reading, int], dict[Any, Sequence[Exact]]] = field(default_factory=dict)

    def update(self, measure: Measure, seen: Observation, groups: np.ndarray | None) -> None:
        """Take in some rows. `groups` is each row's slice."""
        self._allow(list(seen))
        for reading, items in seen.items() if isinstance(measure, Summed) else ():
            for scope in scopes(None if groups is None else groups[items.rows], len(items.rows)):
                (names, keys), which = distinct(scope, items.keys)
                columns = [exact_sums(column, which, len(keys)) for column in items.values.T]
                for group, key, *sums in zip(names.tolist(), keys.tolist(), *columns, strict=True):
                    self._add(reading, group, key, sums)

    def rank(
        self, measure: Ranked, reading: Reading, items: Items, groups: np.ndarray | None
    ) -> None:
        """Take in all the items of some keys. `groups` is each item's slice."""
        for scope in scopes(groups, len(items.rows)):
            for group, key, chosen in _by_key(items, scope):
                self._add(reading, group, key, measure.rank(items[chosen]))

    def merge(self, other: "Tally") -> None:
        if other.readings is not None:
            self._allow(other.readings)
        for (reading, group), totals in other.sums.items():
            for key, sums in totals.items():
                self._add(reading, group, key, sums)

    def estimate(self, measure: Measure, group: int = ALL) -> Estimate:
        reading = (self.readings or [()])[0]
        totals = self.sums.get((reading, group), {})
        quotient, weight = measure.quotient(totals, reading)
        value, slope = measure.finish(quotient)
        gain = slope / weight if weight else math.nan
        return Estimate(value, reading, totals, quotient, weight, gain)

    def _allow(self, readings: list[Reading]) -> None:
        earlier = self.readings
        self.readings = readings if earlier is None else [r for r in earlier if r in readings]
        if not self.readings:
            raise UserError(
                "the labels are of several forms. Expected in every row one class, or a 0 or 1 "
                "for each class, or a list of classes."
            )

    def _add(self, reading: Reading, group: int, key: Any, sums: Sequence[Exact]) -> None:
        totals = self.sums.setdefault((reading, group), {})
        totals[key] = list(map(operator.add, totals[key], sums)) if key in totals else sums


def influence(
    measure: Measure, items: Items, groups: np.ndarray, estimates: Mapping[int, Estimate]
) -> np.ndarray:
    """Return how far each item moves its group's value: the jackknife, to first order.

    `groups` is each item's. A ranked measure must be given all the items of each key.
    """
    if not len(items.rows):
        return np.zeros(0)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        if isinstance(measure, Summed):
            (names, keys), which = distinct(groups, items.keys)
            cells = zip(names.tolist(), keys.tolist(), strict=True)
            totals = [estimates[group].totals[key] for group, key in cells]
            above, below = measure.effects(totals, which, items, estimates[ALL].reading)
        else:
            assert isinstance(measure, Ranked)
            above, below = np.zeros((2, len(items.rows)))
            for _, _, chosen in _by_key(items, groups):
                above[chosen], below[chosen] = measure.effects(items[chosen])
        names, which = np.unique(groups, return_inverse=True)
        facts = np.array([(estimates[g].quotient, estimates[g].gain) for g in names.tolist()])
        return (above - facts[which, 0] * below) * facts[which, 1]
