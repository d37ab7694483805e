"""The tables of `evaluate` and `compare`. The HTML page and the terminal show the same ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ndspark.ml import wording
from ndspark.ml.evaluation.formatting import (
    format_drop_interval,
    format_interval,
    format_name,
    format_points,
)
from ndspark.ml.evaluation.gate import DropAnalysis
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.roles import BASELINE, CANDIDATE
from ndspark.ml.evaluation.search_wording import measured_sources
from ndspark.ml.evaluation.stored_vectors import StoredVectors
from ndspark.ml.html_page import TableCell
from ndspark.ml.metrics.accumulator import ALL_ROWS
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.wording import format_value

_FEW_ROWS = 30  # One model's slice with fewer rows is marked as uncertain.
_DROP_HEADER = ("Baseline", "Candidate", "Drop, in points")


@dataclass(frozen=True)
class ResultTable:
    """A table of figures that are already text. A cell's `css_class` is a status, or empty."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    note: str = ""


def model_titles(results: EvaluationResults) -> list[str]:
    """Return what the tables and the page call each model."""
    return ["Baseline", "Candidate"] if len(results.models) > 1 else ["Model"]


def sources(results: EvaluationResults) -> dict[str, str]:
    """Return the names of the models and the data, and the counts of rows, under their titles."""
    names = (model["model"] for model in results.models)
    named = dict(zip(model_titles(results), names, strict=True))
    named |= wording.data_sources(results.data, results.label, results.prefix)
    return named | measured_sources(results)


def evaluation_tables(results: EvaluationResults) -> list[ResultTable]:
    """Return the tables for one model: its metrics, slices, classes, and size and speed."""
    tables = []
    rows = [
        [TableCell(name), TableCell(format_value(results.value(name)))]
        for name in results.scalar_metrics
    ]
    if rows:
        tables.append(ResultTable("Metrics", ["Metric", "Value"], rows))
    if by_slice := slice_table(results):
        tables.append(by_slice)
    for name in results.scalar_metrics:
        if by_class := results.entries(name).get(f"{name}_by_class"):
            rows = [
                [TableCell(str(class_name)), TableCell(format_value(by_class[class_name]))]
                for class_name in sorted(by_class, key=by_class.get)
            ]
            tables.append(
                ResultTable(f"{name} by class", ["Class", name], rows, "The worst first.")
            )
    return [*tables, _size_and_speed_table(results)]


def slice_table(results: EvaluationResults) -> ResultTable | None:
    """Return one model's values in each slice, with the first metric's interval and status."""
    if results.by is None or not results.scalar_metrics:
        return None
    first, *others = results.scalar_metrics
    rows = []
    for group in results.slices_worst_first():
        low, high = results.slice_interval(first, group)
        value = format_value(results.value(first, BASELINE, group))
        row = [_slice_cell(results, first, group), TableCell(value, format_interval(low, high))]
        row += [TableCell(format_value(results.value(name, BASELINE, group))) for name in others]
        row.append(_status_cell(_slice_status(results, first, group, low, high)))
        rows.append(row)
    note = (
        f"The worst first. The 95% intervals hold for all {len(rows)} slices together. "
        f"Worse means surely worse than all rows' {format_value(results.value(first))}."
    )
    return ResultTable(f"By {results.by}", [results.by, first, *others, ""], rows, note)


def _slice_status(
    results: EvaluationResults, name: str, group: int, low: float, high: float
) -> str:
    """A slice is worse only if its whole interval lies beyond the value for all rows."""
    overall = results.value(name)
    is_worse = high < overall if results.higher_is_better(name) else low > overall
    if is_worse:
        return "worse"
    return "uncertain" if results.draws(name, group) < _FEW_ROWS or math.isinf(low) else ""


def comparison_tables(analysis: DropAnalysis) -> list[ResultTable]:
    """Return the tables for two models: the drops, each metric's slices, and size and speed."""
    results = analysis.results
    tables = []
    rows = [
        [TableCell(name), *_drop_cells(analysis, name, ALL_ROWS)] for name in results.scalar_metrics
    ]
    if rows:
        note = (
            "A drop is what the candidate loses, with its 95% interval. A negative drop is a gain."
        )
        tables.append(ResultTable("Metrics", ["Metric", *_DROP_HEADER], rows, note))
    if results.by:
        tables += [_drops_by_slice(analysis, name, results.by) for name in results.scalar_metrics]
    if analysis.stored_vectors is not None and analysis.stored_vectors.metrics:
        tables.append(_stored_vectors_table(analysis.stored_vectors))
    return [*tables, _size_and_speed_table(results)]


def _stored_vectors_table(stored: StoredVectors) -> ResultTable:
    rows = [
        [
            TableCell(name),
            TableCell(format_value(mixed.value)),
            *map(_drop_cell, (mixed.drop, mixed.gain)),
        ]
        for name, mixed in stored.metrics.items()
    ]
    header = ["Metric", "Value", "Drop, in points", "Gain, in points"]
    note = "The drop is from the baseline. The gain is that of embedding the corpus again."
    return ResultTable("The candidate's queries against the baseline's vectors", header, rows, note)


def _drops_by_slice(analysis: DropAnalysis, name: str, by: str) -> ResultTable:
    rows = []
    for group in analysis.slices_worst_first([name]):
        status = analysis.status(name, group) if name in analysis.gating else ""
        slice_cell = _slice_cell(analysis.results, name, group)
        rows.append([slice_cell, *_drop_cells(analysis, name, group), _status_cell(status)])
    note = f"The worst first. The intervals hold for all {len(rows)} slices together."
    if name in analysis.gating:
        note += f" A slice is uncertain if its interval includes a drop of {analysis.limit:g}."
    return ResultTable(f"{name} by {by}", [by, *_DROP_HEADER, ""], rows, note)


def _drop_cells(analysis: DropAnalysis, name: str, group: int) -> list[TableCell]:
    return [
        TableCell(format_value(analysis.results.value(name, BASELINE, group))),
        TableCell(format_value(analysis.results.value(name, CANDIDATE, group))),
        _drop_cell(analysis.drops[name, group]),
    ]


def _drop_cell(drop: Drop) -> TableCell:
    return TableCell(format_points(drop.drop), format_drop_interval(drop))


def _slice_cell(results: EvaluationResults, name: str, group: int) -> TableCell:
    count = f"{results.draws(name, group):,} {results.draw_unit(name)}"
    return TableCell(format_name(results.slice_values[group]), count)


def _status_cell(status: str) -> TableCell:
    return TableCell(status, css_class=status)


def _size_and_speed_table(results: EvaluationResults) -> ResultTable:
    rows = []
    for index, title in enumerate(model_titles(results)):
        summary = results.model_summary(index)
        size = wording.format_size(summary["bytes"])
        latency = wording.format_latency(summary["latency_ms"])
        rows.append([*map(TableCell, (title, size, f"{summary['parameters']:,}", latency))])
    note = "Latency is one Spark task's mean time for a row of this data, with its preprocessing."
    return ResultTable("Size and speed", ["", "Size", "Parameters", wording.LATENCY], rows, note)
