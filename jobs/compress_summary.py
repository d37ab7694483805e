"""A compression report in a few lines, for the terminal."""

from collections import Counter
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table

_ROWS = (
    ("parameters", "Parameters", "{:,}", 1),
    ("bytes", "Size", "{:,.2f} MB", 1e6),
    ("macs", "MACs", "{:,.2f} M", 1e6),
    ("latency_ms", "Latency", "{:,.2f} ms", 1),
    ("speedup", "Speed-up", "{:.2f}x", 1),
    ("accuracy", "Accuracy", "{:.2f}%", 1),
    ("agreement", "Agreement", "{:.2f}%", 1),
    ("rmse", "RMS error", "{:.4g}", 1),
    ("cosine", "Cosine", "{:.4f}", 1),
    ("eval_func", "eval_func", "{:.5g}", 1),
)


def summary(report: dict[str, Any]) -> list[RenderableType]:
    sides = {"Before": report["before"], "After": report["after"]}
    if report["plain_int8"]:
        sides["Plain int8"] = report["plain_int8"]
    table = Table("", box=box.SIMPLE_HEAD)
    for title in sides:
        table.add_column(title, justify="right")
    for key, title, form, unit in _ROWS:
        values = [side[key] for side in sides.values()]
        if None not in values:
            table.add_row(title, *(form.format(v if unit == 1 else v / unit) for v in values))
    layers, after, rows = report["layers"], report["after"], report["rows"]
    lines = [f"Factorised {sum(not layer['reason'] for layer in layers)} of {len(layers)} layers."]
    for reason, count in Counter(layer["reason"] for layer in layers if layer["reason"]).items():
        lines.append(f"  Left {count}: {reason}.")
    if rows["fit"]:
        lines.append(
            f"Fitted on {rows['fit']:,} rows, and measured on {rows['held_out']:,} others."
        )
    if report["output"]:
        lines.append(f"The output compared is {report['output']}.")
    if after["drop"] is not None:
        what = "Agreement" if after["accuracy"] is None else "Accuracy"
        margin = 1.96 * after["drop_error"]
        lines.append(f"{what} changed by {-after['drop']:+.2f} ± {margin:.2f} points (95%).")
    if shapes := report["timed_shapes"]:
        timed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        lines.append(f"Latency is for {timed} on one thread.")
    return [table, *lines, *report["notes"]]
