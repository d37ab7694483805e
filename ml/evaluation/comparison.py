"""The result of `compare`: each drop with its interval, and the gate's verdict."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ndspark.ml.evaluation.formatting import finite_or_none
from ndspark.ml.evaluation.gate import DropAnalysis
from ndspark.ml.evaluation.page import render_page
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.roles import BASELINE, CANDIDATE, MODEL_ROLES
from ndspark.ml.evaluation.tables import comparison_tables
from ndspark.ml.metrics.accumulator import ALL_ROWS

_REPORT_VERSION = 1


class Comparison:
    """What `compare` found. In a notebook it shows itself as a page.

    `passed` is the gate's answer, or None with no `max_drop`. `report` holds every figure.
    """

    def __init__(
        self, findings: EvaluationResults, gating: Sequence[str], max_drop: float | None
    ) -> None:
        self._analysis = analysis = DropAnalysis(findings, gating, max_drop)
        results = analysis.results
        self.passed = None if analysis.verdict is None else analysis.verdict == "passed"
        self.report: dict[str, Any] = {
            "version": _REPORT_VERSION,
            "passed": self.passed,
            "verdict": analysis.verdict,
            "reasons": analysis.reasons,
            "max_drop": max_drop,
            "data": results.data,
            **results.counts(),
            **results.document_counts(),
            "metrics": _metric_entries(analysis, ALL_ROWS),
            "by": results.by,
            "slices": [
                {
                    "value": results.slice_values[group],
                    **results.counts(group),
                    "verdict": analysis.combined_status(gating, group),
                    "metrics": _metric_entries(analysis, group),
                }
                for group in analysis.slices_worst_first(gating)
            ],
            "baseline": results.model_summary(BASELINE),
            "candidate": results.model_summary(CANDIDATE),
        }
        if results.search is not None:
            self.report["search"] = asdict(results.search)
        if analysis.stored_vectors is not None:
            self.report["stored_vectors"] = analysis.stored_vectors.report()

    def _repr_html_(self) -> str:
        analysis = self._analysis
        status = {True: "within", False: "worse", None: ""}[self.passed]
        tables = comparison_tables(analysis)
        return render_page(
            analysis.results,
            analysis.headline(),
            tables,
            findings=[*analysis.reasons, *analysis.advice()],
            explanations=analysis.explanations(),
            title_status=status,
        )

    def __repr__(self) -> str:
        sentences = [
            f"{self._analysis.headline()}.",
            *self._analysis.reasons,
            *self._analysis.advice(),
        ]
        return f"<Comparison: {' '.join(sentences)}>"


def _metric_entries(analysis: DropAnalysis, group: int) -> dict[str, dict[str, Any]]:
    """Return for each metric both models' values and the drop, in one group of rows."""
    results = analysis.results
    by_metric = {}
    for name in results.metric_names:
        entries: dict[str, Any] = {}
        for index, role in enumerate(MODEL_ROLES):
            # The role replaces the metric's name, so that map_by_class becomes baseline_by_class.
            for key, value in results.entries(name, index, group).items():
                entries[role + key.removeprefix(name)] = value
        if drop := analysis.drops.get((name, group)):
            figures = {
                "baseline": results.value(name, BASELINE, group),
                "candidate": results.value(name, CANDIDATE, group),
                "drop": drop.drop,
                "low": drop.low,
                "high": drop.high,
            }
            entries |= {key: finite_or_none(figure) for key, figure in figures.items()}
        if results.judges_queries(name):
            entries["queries"] = results.draws(name, group)
        by_metric[name] = entries
    return by_metric
