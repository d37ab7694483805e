"""The result of `compare`: each drop with its interval, and the gate's verdict."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from ndspark.ml.evaluation import page
from ndspark.ml.evaluation.findings import Findings
from ndspark.ml.evaluation.page import Table, figure, points
from ndspark.ml.evaluation.trial import Trial
from ndspark.ml.html_page import TableCell
from ndspark.ml.metrics import intervals
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.metrics.tally import ALL
from ndspark.spark_ext.errors import UserError

VERSION = 1  # of the report
_TITLES = {
    "passed": "Passed",
    "worse": "Failed: the candidate is worse",
    "too few rows": "Failed: too few rows to tell",
}


def deciding(trial: Trial, max_drop: float | None) -> list[str]:
    """Return the metrics that a gate looks at, or refuse the gate."""
    names = [name for name in trial.deciding if trial.measures[name][0].gates]
    if max_drop is None:
        return names
    if not isinstance(max_drop, numbers.Real) or not 0 <= max_drop < math.inf:
        raise UserError(f"max_drop is {max_drop!r}, expected 0 or more points.")
    if not names:
        raise UserError("confusion is no single number, so it cannot gate. Add accuracy or f1.")
    return names


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


def _state(drop: Drop, limit: float) -> str:
    return "worse" if drop.low > limit else "within" if drop.high <= limit else "uncertain"


class Comparison:
    """What `compare` found. In a notebook it shows itself as a page.

    `passed` is the gate's answer, or None with no `max_drop`. `report` holds every figure.
    """

    def __init__(self, findings: Findings, gating: Sequence[str], max_drop: float | None) -> None:
        self._found, self._gating, self._limit = findings, gating, max_drop or 0.0
        self._drops = {
            (name, group): findings.drop(name, group)
            for name in findings.numbers
            for group in (ALL, *findings.groups)
        }
        self._order = self._worst_first(gating)
        verdict, self._reasons = (None, []) if max_drop is None else self._verdict()
        self.passed = None if verdict is None else verdict == "passed"
        self.report: dict[str, Any] = {
            "version": VERSION,
            "passed": self.passed,
            "verdict": verdict,
            "reasons": self._reasons,
            "max_drop": max_drop,
            **findings.counts(),
            "metrics": self._metrics(ALL),
            "by": findings.by,
            "slices": [
                {
                    "value": findings.values[group],
                    **findings.counts(group),
                    "verdict": self._slice_state(group, gating),
                    "metrics": self._metrics(group),
                }
                for group in self._order
            ],
            "baseline": findings.model(0),
            "candidate": findings.model(1),
        }

    def _slice_state(self, group: int, names: Sequence[str]) -> str:
        states = {_state(self._drops[name, group], self._limit) for name in names}
        return "worse" if "worse" in states else "within" if states == {"within"} else "uncertain"

    def _worst_first(self, names: Sequence[str]) -> list[int]:
        """Put the slices that are surely worse first, so that a small one cannot hide them."""

        def place(group: int) -> tuple[bool, float]:
            drop = self._drops[names[0], group].drop if names else 0
            worse = self._slice_state(group, names) == "worse"
            return not worse, math.inf if math.isnan(drop) else -drop

        return sorted(self._found.groups, key=place)

    def _metrics(self, group: int) -> dict[str, Any]:
        found, metrics = self._found, {}
        for name in found.names:
            sides = [found.results(name, side, group) for side in (0, 1)]
            entry: dict[str, Any] = {}
            for side, results in zip(("baseline", "candidate"), sides, strict=True):
                entry |= {side + key.removeprefix(name): value for key, value in results.items()}
            if drop := self._drops.get((name, group)):
                values = [found.value(name, side, group) for side in (0, 1)]
                keys = ("baseline", "candidate", "drop", "low", "high")
                entry |= zip(
                    keys, map(_finite, (*values, drop.drop, drop.low, drop.high)), strict=True
                )
            metrics[name] = entry
        return metrics

    def _lost(self, name: str, group: int = ALL) -> str:
        drop, where = self._drops[name, group], ""
        if group != ALL:
            where = f" where {self._found.by} is {page.slice_name(self._found.values[group])}"
        return f"{name}{where} drops {points(drop.drop)} points ({_span(drop)})"

    def _verdict(self) -> tuple[str, list[str]]:
        limit, rows = self._limit, self._found.rows()
        pairs = [(name, group) for group in (ALL, *self._order) for name in self._gating]
        if worse := [pair for pair in pairs if _state(self._drops[pair], limit) == "worse"]:
            return "worse", [
                f"{self._lost(*pair)}, past the limit of {limit:g}." for pair in worse[:5]
            ]
        reasons = []
        for name in self._gating:
            if _state(drop := self._drops[name, ALL], limit) == "uncertain":
                needed = intervals.rows_needed(drop, limit, rows)
                advice = "If that drop holds, more rows will fail it."
                if needed:
                    advice = f"If that drop holds, about {float(f'{needed:.2g}'):,.0f} would do."
                reasons.append(
                    f"{self._lost(name)}. {rows:,} rows are too few to show that this is within "
                    f"{limit:g}. {advice}"
                )
        if reasons:
            return "too few rows", reasons
        return "passed", [f"{self._lost(n)}, within the limit of {limit:g}." for n in self._gating]

    def _title(self) -> str:
        if verdict := self.report["verdict"]:
            return _TITLES[verdict]
        return self._lost(self._gating[0]) if self._gating else "Confusion matrices"

    def _cells(self, name: str, group: int) -> list[TableCell]:
        drop = self._drops[name, group]
        values = [TableCell(figure(self._found.value(name, side, group))) for side in (0, 1)]
        return [*values, TableCell(points(drop.drop), _span(drop))]

    def _tables(self) -> list[Table]:
        found, header = self._found, ["Baseline", "Candidate", "Drop"]
        note = "A drop is in points, with its paired 95% interval. A negative drop is a gain."
        rows = [[TableCell(name), *self._cells(name, ALL)] for name in found.numbers]
        tables = [Table("Metrics", ["Metric", *header], rows, note)] if rows else []
        for name in found.numbers if found.by else ():
            rows = []
            for group in self._worst_first([name]):
                state = _state(self._drops[name, group], self._limit) * (name in self._gating)
                first = TableCell(
                    page.slice_name(found.values[group]), f"{found.rows(group):,} rows"
                )
                rows.append([first, *self._cells(name, group), TableCell(state, css_class=state)])
            note = f"The worst first. The intervals hold for all {len(rows)} slices together."
            tables.append(Table(f"{name} by {found.by}", [str(found.by), *header, ""], rows, note))
        return [*tables, page.models(found)]

    def _repr_html_(self) -> str:
        style = {True: "within", False: "worse", None: ""}[self.passed]
        lines = [*self._reasons, page.counted(self._found)]
        return page.render(self._found, self._title(), style, lines, self._tables())

    def __repr__(self) -> str:
        return f"<Comparison: {' '.join([self._title() + '.', *self._reasons])}>"


def _span(drop: Drop) -> str:
    return page.between(drop.low, drop.high, points)
