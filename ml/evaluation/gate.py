"""Judge a candidate's drops against `max_drop`.

A drop is "worse" if its whole interval lies beyond the limit, "within" if its whole interval lies
within it, and otherwise "uncertain". The gate passes if the drop over all rows is within for each
gating metric, and no slice's is worse. So a slice that is too small to tell does not fail it.
"""

import math
import numbers
from collections.abc import Sequence

from ndspark.ml import wording
from ndspark.ml.evaluation.formatting import format_name
from ndspark.ml.evaluation.plan import EvaluationPlan
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.roles import BASELINE
from ndspark.ml.evaluation.search_wording import describe_agreement_search
from ndspark.ml.evaluation.stored_vectors import StoredVectors
from ndspark.ml.metrics import intervals
from ndspark.ml.metrics.accumulator import ALL_ROWS
from ndspark.spark_ext.errors import UserError

_MAX_REASONS = 5  # Of the drops that are worse, only so many are spelled out.
_HEADLINES = {
    "passed": "Passed",
    "worse": "Failed: the candidate is worse",
    "too few rows": "Failed: too few rows to tell",
}


def gating_metrics(plan: EvaluationPlan, max_drop: float | None) -> list[str]:
    """Return the metrics that decide the gate, or refuse the gate before any model runs."""
    names = [name for name in plan.primary_metrics if plan.gates(name)]
    if max_drop is None:
        return names
    if not isinstance(max_drop, numbers.Real) or not 0 <= max_drop < math.inf:
        raise UserError(f"max_drop is {max_drop!r}, expected 0 or more points.")
    if not names:
        raise UserError("confusion is no single number, so it cannot gate. Add accuracy or f1.")
    return names


class DropAnalysis:
    """Every metric's drop in every group, with the gate's verdict and its reasons.

    With no `max_drop` there is no verdict, and slices are judged against a limit of 0.
    """

    def __init__(
        self, results: EvaluationResults, gating: Sequence[str], max_drop: float | None
    ) -> None:
        self.results = results
        self.gating = gating
        self.limit = max_drop or 0.0
        self.drops = {
            (name, group): results.drop(name, group)
            for name in results.scalar_metrics
            for group in (ALL_ROWS, *results.slices)
        }
        self.stored_vectors = StoredVectors.of(results, max_drop)
        self.verdict: str | None = None
        self.reasons: list[str] = []
        if max_drop is not None:
            self.verdict, self.reasons = self._decide()

    def status(self, name: str, group: int) -> str:
        """Say whether one drop is "worse", "within" or "uncertain"."""
        drop = self.drops[name, group]
        if drop.low > self.limit:
            return "worse"
        return "within" if drop.high <= self.limit else "uncertain"

    def combined_status(self, names: Sequence[str], group: int) -> str:
        """Return the worst status that a group has by any of these metrics."""
        statuses = {self.status(name, group) for name in names}
        if "worse" in statuses:
            return "worse"
        return "within" if statuses == {"within"} else "uncertain"

    def slices_worst_first(self, names: Sequence[str]) -> list[int]:
        """Sort the slices by the first metric's drop, with those that are surely worse in front.

        Otherwise tiny slices, whose drops are large by chance, would hide them.
        """

        def sort_key(group: int) -> tuple[bool, float]:
            is_worse = self.combined_status(names, group) == "worse"
            drop = self.drops[names[0], group].drop if names else 0
            return not is_worse, math.inf if math.isnan(drop) else -drop

        return sorted(self.results.slices, key=sort_key)

    def headline(self) -> str:
        """Return the verdict in words, or without a gate the first metric's drop."""
        if self.verdict:
            return _HEADLINES[self.verdict]
        return self._describe(self.gating[0]) if self.gating else "Confusion matrices"

    def explanations(self) -> list[str]:
        """Say what a point is for each metric that gates, and how the gate decides."""
        metrics = self.results.metrics
        sentences = [
            wording.define_point(name, "baseline", is_relative=metrics[name][BASELINE].relative)
            for name in self.gating
        ]
        sentences += describe_agreement_search(self.results)
        if self.verdict:
            rule = "To pass, the whole 95% interval of the drop must be within the limit"
            if self.results.by:
                rule += ", and no slice's may lie wholly beyond it"
            sentences.append(f"{rule}.")
        return sentences

    def advice(self) -> list[str]:
        """Say, for two embedders, whether the corpus must be embedded again."""
        return [] if self.stored_vectors is None else [self.stored_vectors.advice]

    def _decide(self) -> tuple[str, list[str]]:
        groups = [ALL_ROWS, *self.slices_worst_first(self.gating)]
        worse = [
            f"{self._describe(name, group)}, past the limit of {self.limit:g}."
            for group in groups
            for name in self.gating
            if self.status(name, group) == "worse"
        ]
        if worse:
            return "worse", worse[:_MAX_REASONS]
        uncertain = [name for name in self.gating if self.status(name, ALL_ROWS) == "uncertain"]
        if uncertain:
            return "too few rows", [self._explain_too_few_rows(name) for name in uncertain]
        return "passed", [
            f"{self._describe(name)}, within the limit of {self.limit:g}." for name in self.gating
        ]

    def _explain_too_few_rows(self, name: str) -> str:
        rows, unit = self.results.draws(name), self.results.draw_unit(name)
        if not rows:
            return (
                f"There are too few rows to tell: {self.results.metrics[name][BASELINE].undefined}"
            )
        needed = intervals.rows_needed(self.drops[name, ALL_ROWS], self.limit, rows)
        if self.results.is_sampled(name):
            advice = "More rows would not enlarge the sample, and the drop is too near the limit."
        elif needed:
            to_two_digits = float(f"{needed:.2g}")
            advice = f"If that drop holds, about {to_two_digits:,.0f} would do."
        else:
            advice = f"If that drop holds, more {unit} will fail it."
        return (
            f"{self._describe(name)}. {rows:,} {unit} are too few to show that this is within "
            f"{self.limit:g}. {advice}"
        )

    def _describe(self, name: str, group: int = ALL_ROWS) -> str:
        """Return a phrase such as "f1, where site is a, is 1.20 points worse", and its interval."""
        subject = name
        if group != ALL_ROWS:
            subject += (
                f", where {self.results.by} is {format_name(self.results.slice_values[group])},"
            )
        drop = self.drops[name, group]
        return f"{subject} is {wording.describe_drop(drop.drop, drop.low, drop.high)}"
