"""What the executors found, as values and intervals for all rows and for each slice."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.ml.evaluation.observing import CONFUSION
from ndspark.ml.evaluation.reducing import Estimates
from ndspark.ml.evaluation.state import Measures, State
from ndspark.ml.metrics import intervals
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.metrics.kinds.confusion import Confusion
from ndspark.ml.metrics.tally import ALL


@dataclass(frozen=True)
class Findings:
    measures: Measures
    estimates: Estimates
    state: State
    by: str | None
    values: Sequence[Any]  # of the slices
    counted: Sequence[str]  # which of "skipped", "errors" and "cut" apply
    models: Sequence[Mapping[str, Any]]  # each one's name, hash and size

    @property
    def names(self) -> list[str]:
        return [name for name in self.measures if name != CONFUSION]

    @property
    def numbers(self) -> list[str]:
        """The metrics that are one number."""
        return [name for name in self.names if self.measures[name][0].gates]

    @property
    def groups(self) -> list[int]:
        return [group for group in range(len(self.values)) if self.rows(group)]

    def rows(self, group: int = ALL) -> int:
        return self.state.counts[group]

    def counts(self, group: int = ALL) -> dict[str, int]:
        """Return the rows that were judged, and those that were left out or cut."""
        others = {name: self.state.counts[name, group] for name in self.counted}
        return {"rows": self.rows(group), **others}

    def value(self, name: str, side: int = 0, group: int = ALL) -> float:
        return self.estimates[name][side][group].value

    def results(self, name: str, side: int = 0, group: int = ALL) -> dict[str, Any]:
        found = self.estimates[name][side][group]
        return self.measures[name][side].results(name, found.value, found.totals, found.reading)

    def _powers(self, name: str, group: int) -> np.ndarray:
        return self.state.powers.get((name, group), np.zeros((2, 4)))

    @functools.cached_property
    def _slice_tail(self) -> float:
        """Slices share one chance of error between them, as Bonferroni has it."""
        return intervals.TAIL / len(self.groups)

    def around(self, name: str, group: int) -> tuple[float, float]:
        own, value = self._powers(name, group)[0], self.value(name, 0, group)
        measure = self.measures[name][0]
        return intervals.around(measure, value, own, self.rows(group), self._slice_tail)

    def drop(self, name: str, group: int = ALL) -> Drop:
        baseline, candidate = (self.value(name, side, group) for side in (0, 1))
        if group != ALL and math.isnan(candidate):
            return Drop(math.nan, -math.inf, math.inf, math.inf)
        tail = intervals.TAIL if group == ALL else self._slice_tail
        own, paired = self._powers(name, group)
        measure, rows = self.measures[name][0], self.rows(group)
        return intervals.drop(measure, baseline, candidate, own, paired, rows, tail)

    def confusions(self) -> list[dict[tuple[str, str], int]]:
        """Return for each model the count of each true and guessed class, if it has classes."""
        found = []
        for side, measure in enumerate(self.measures.get(CONFUSION, ())):
            estimate = self.estimates[CONFUSION][side][ALL]
            if isinstance(measure, Confusion) and "several" not in estimate.reading:
                found.append(measure.named_cells(estimate.totals))
        return found

    def model(self, side: int) -> dict[str, Any]:
        """Latency is one task's time for a row, from its cells to its outputs."""
        rows = self.rows() + self.state.counts["errors", ALL]
        return {**self.models[side], "latency_ms": 1e3 * self.state.counts["seconds", side] / rows}
