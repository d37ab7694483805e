"""A compression report for the terminal: a table of figures, and a few sentences."""

from collections import Counter
from typing import Any, NamedTuple

from rich import box
from rich.console import RenderableType
from rich.table import Table

from ndspark.compress.report.html import describe_rows

Report = dict[str, Any]  # a whole report, or one of the dicts within it


class _FigureRow(NamedTuple):
    """A row of the table."""

    key: str  # in the report
    title: str
    template: str
    in_millions: bool = False

    def format(self, value: float) -> str:
        return self.template.format(value / 1e6 if self.in_millions else value)


_FIGURE_ROWS = (
    _FigureRow("parameters", "Parameters", "{:,}"),
    _FigureRow("bytes", "Size", "{:,.2f} MB", in_millions=True),
    _FigureRow("macs", "MACs", "{:,.2f} M", in_millions=True),
    _FigureRow("latency_ms", "Latency", "{:,.2f} ms"),
    _FigureRow("speedup", "Speed-up", "{:.2f}x"),
    _FigureRow("accuracy", "Accuracy", "{:.2f}%"),
    _FigureRow("agreement", "Agreement", "{:.2f}%"),
    _FigureRow("rmse", "RMS error", "{:.4g}"),
    _FigureRow("cosine", "Cosine", "{:.4f}"),
    _FigureRow("eval_func", "eval_func", "{:.5g}"),
)


def summary(report: Report) -> list[RenderableType]:
    """Return what to print for a result. The caller prints its warnings and failures."""
    on_stderr = [*report["failures"], *report["warnings"]]
    return [
        report["headline"],
        *(["This result has failed."] if report["failures"] else []),
        _figures_table(report),
        *_describe_changes(report),
        *_describe_fitting(report),
        *_describe_measurements(report),
        *(note for note in report["notes"] if note not in on_stderr),
    ]


def _figures_table(report: Report) -> Table:
    """Return a column for each model, and a row for each figure that all of them have."""
    models = {"Before": report["before"], "After": report["after"]}
    distillation = report["distillation"]
    if distillation and distillation["kept"]:
        models["Undistilled"] = distillation["undistilled"]
    if report["plain_int8"]:
        models["Int8 baseline"] = report["plain_int8"]
    rows = list(_FIGURE_ROWS)
    metric_has_row = report["metric"] == "accuracy" or report["after"]["rmse"] is not None
    if report["metric"] is not None and not metric_has_row:
        rows.append(_FigureRow("value", report["metric"], "{:.2f}"))

    table = Table("", box=box.SIMPLE_HEAD)
    for title in models:
        table.add_column(title, justify="right")
    for row in rows:
        values = [figures[row.key] for figures in models.values()]
        if None not in values:
            table.add_row(row.title, *map(row.format, values))
    return table


def _describe_changes(report: Report) -> list[str]:
    """Say what became of the layers, and what the result needs in order to run."""
    layers = report["layers"]
    lines = []
    if report["methods"]:
        reasons = Counter(layer["reason"] for layer in layers if layer["reason"])
        lines.append(f"Cut {len(layers) - reasons.total()} of {len(layers)} layers.")
        lines += [f"  Left {count}: {reason}." for reason, count in reasons.items()]
    precisions = Counter(layer["precision"] for layer in layers if layer["precision"])
    for name, count in precisions.items():
        lines.append(f"{count} of {len(layers)} layers are in {name}. It suits {report['cpus']}.")
    if report["is_plain_int8"]:
        lines.append(f"It suits {report['cpus']}.")
    if report["onnxruntime_only"]:
        lines.append(f"Only onnxruntime has {', '.join(report['onnxruntime_only'])}.")
    return lines


def _describe_fitting(report: Report) -> list[str]:
    rows, facts = report["rows"], report["distillation"]
    lines = []
    if rows["fit"]:
        lines.append(describe_rows(report))
    if facts:
        lines.append(
            f"Distilled on {facts['rows']:,} rows, {facts['distinct_rows']:,} distinct: "
            f"the held-out score went from {facts['score_before']:.3g} to {facts['score']:.3g}."
        )
        processes = max(phase["processes"] for phase in facts["phases"])
        if processes:  # There are none if an earlier run had finished the training.
            noun = "process" if processes == 1 else "processes"
            lines.append(f"It trained in {processes} {noun}.")
    return lines


def _describe_measurements(report: Report) -> list[str]:
    lines = []
    if report["output"]:
        lines.append(f"The output compared is {report['output']}.")
    if report["after"]["drop"] is not None:
        metric = report["metric"] or "agreement"
        lines.append(f"{metric} {_describe_drop(report['after'])}.".capitalize())
    confirmation = report["confirmation"]
    if confirmation:
        lines.append(
            f"On the {confirmation['rows']:,} that took no part in choosing, "
            f"it {_describe_drop(confirmation)}."
        )
    if report["timed_shapes"]:
        shapes = ", ".join(f"{name} {shape}" for name, shape in report["timed_shapes"].items())
        lines.append(f"Latency is for {shapes} on one thread.")
    return lines


def _describe_drop(figures: Report) -> str:
    """Return the rest of a sentence whose subject is the metric."""
    drop, low, high = figures["drop"], figures["drop_low"], figures["drop_high"]
    if drop is None or low is None or high is None:
        return "cannot be told on so few rows"
    return f"changed by {-drop:+.2f} points (95% interval: {-high:+.2f} to {-low:+.2f})"
