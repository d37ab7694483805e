"""A report as one HTML page. It has no script, loads nothing, and styles only itself."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from compress.charts import Dot, heat_map, scatter

Report = dict[str, Any]

_STYLE = """
.nd { font: 14px/1.45 system-ui, sans-serif; color: #1d2733; background: #fff; max-width: 920px;
      margin: 0 auto; padding: 16px 20px }
.nd h1 { font-size: 23px; margin: 0 0 4px }
.nd h2 { font-size: 16px; margin: 22px 0 4px }
.nd p { margin: 4px 0 8px; color: #556070 }
.nd table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
.nd th, .nd td { padding: 3px 10px 3px 0; border-bottom: 1px solid #e3e7ec; text-align: left }
.nd td:first-child { overflow-wrap: anywhere }
.nd svg { max-width: 100%; height: auto; font-size: 12px }
.nd text { fill: #3c4654 }
.nd .grid { stroke: #e3e7ec }
.nd polyline { fill: none; stroke: #1f6fd0; stroke-width: 1.5 }
.nd .ours, .nd .chosen { fill: #1f6fd0 }
.nd .chosen { stroke: #fff; stroke-width: 1.5 }
.nd .original { fill: #1d2733 }
.nd .rival { fill: #d9772b }
"""
_FIGURES = {
    "parameters": ("Parameters", "{:,}"),
    "bytes": ("File size", "{:,} bytes"),
    "macs": ("MACs for one row", "{:,}"),
    "latency_ms": ("Latency", "{:.3g} ms"),
    "speedup": ("Speed-up", "{:.2f}×"),
    "accuracy": ("Accuracy", "{:.2f}%"),
    "drop": ("Points lost", "{:.2f}"),
    "agreement": ("Same class as the original", "{:.2f}%"),
    "cosine": ("Cosine to the original", "{:.4f}"),
    "relative_error": ("Relative error", "{:.4f}"),
    "rmse": ("RMS error", "{:.4g}"),
    "eval_func": ("eval_func", "{:.5g}"),
}
_QUALITY = ("accuracy", "eval_func", "rmse", "agreement", "cosine")  # the first that there is
_BUDGETS = {"params": "parameters", "macs": "MACs", "latency": "latency"}


def render(report: Report) -> str:
    before, after = report["before"], report["after"]
    title = f"{before['parameters'] / max(after['parameters'], 1):.1f}× fewer parameters"
    if after["speedup"]:
        title += f", {after['speedup']:.1f}× the speed"
    sections = [
        f"<h1>{title}</h1>",
        *map(_paragraph, [_method(report), *report["notes"]]),
        "<h2>Before and after</h2>",
        _figures(report),
        "<h2>What each size costs</h2>",
        *_curves(report),
        *_sensitivity(report),
        "<h2>Layers</h2>",
        _table(["Layer", "Weight", "Parameters", "Kept", "Choice"], map(_layer, report["layers"])),
    ]
    return (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>ndspark: {title}</title><style>{_STYLE}</style></head>"
        f'<body><div class="nd">{"".join(sections)}</div></body></html>'
    )


def _method(report: Report) -> str:
    budget, rows = _BUDGETS[report["budget"]], report["rows"]
    text = f"Ranks by {budget}, from the weights"
    if report["keep"] is not None:
        text = f"Asked for at most {report['keep'] * 100:g}% of the {budget}"
    elif report["max_drop"] is not None:
        text = f"Asked for the least {budget} within {report['max_drop']:g} points"
    text += ", in int8." if report["int8"] else "."
    if rows["fit"]:
        text += f" Fitted on {rows['fit']:,} rows, and measured on {rows['held_out']:,} others."
    if report["output"]:
        text += f" The output compared is {report['output']}."
    if report["timed_shapes"]:
        shapes = ", ".join(f"{name} {shape}" for name, shape in report["timed_shapes"].items())
        text += f" Timed on one thread, with {shapes}."
    return text


def _figures(report: Report) -> str:
    models = {"Before": report["before"], "After": report["after"]}
    if report["plain_int8"]:
        models["Plain int8"] = report["plain_int8"]

    def cell(facts: Report, key: str) -> str:
        if facts.get(key) is None:
            return ""
        error = (
            f" ± {facts['drop_error']:.2f} s.e." if key == "drop" and facts["drop_error"] else ""
        )
        return _FIGURES[key][1].format(facts[key]) + error

    rows = ([name, *(cell(f, key) for f in models.values())] for key, (name, _) in _FIGURES.items())
    return _table(["", *models], (row for row in rows if any(row[1:])))


def _curves(report: Report) -> list[str]:
    models = [(facts, "chosen" if facts["chosen"] else "ours") for facts in report["curve"]]
    models += [(report["before"], "original"), (report["plain_int8"] or {}, "rival")]
    labels = {"chosen": "this model", "original": "original", "rival": "plain int8"}
    quality = next((key for key in _QUALITY if report["after"].get(key) is not None), "")
    charts = []
    for key, title, unit in [("bytes", "File size, MB", 1e6), ("latency_ms", "Latency, ms", 1)]:
        dots = [
            Dot(facts[key] / unit, facts[quality], style, labels.get(style, ""))
            for facts, style in models
            if facts.get(key) is not None and facts.get(quality) is not None
        ]
        if dots:
            charts.append(scatter(dots, title, _FIGURES[quality][0]))
    if (not charts or len(report["curve"]) < 3) and report["predicted"]:  # too few for a curve
        floor = report["after"]["parameters"] / max(report["before"]["parameters"], 1) / 4
        points = [point for point in report["predicted"] if point["share"] >= floor]
        points = points or report["predicted"]  # the smallest sizes would flatten the rest
        dots = [Dot(point["share"] * 100, point["loss"], "ours") for point in points]
        charts.append(scatter(dots, f"{_BUDGETS[report['budget']]} kept, %", "Expected loss"))
    return charts


def _sensitivity(report: Report) -> list[str]:
    measured = [layer for layer in report["layers"] if layer["sensitivity"]]
    if not measured:
        return []
    text = (
        f"The loss ({report['score']}) when one layer alone keeps a share of its parameters. "
        "The dot is the share that it was given."
    )
    return ["<h2>Sensitivity</h2>", _paragraph(text), heat_map(measured)]


def _layer(layer: Report) -> list[str]:
    choice = f"Left: {layer['reason']}"
    if layer["method"]:
        choice = f"{layer['method']}, rank {' and '.join(map(str, layer['ranks']))}"
    weight = f"{layer['op']} {'×'.join(map(str, layer['shape'] or ()))}"
    kept = f"{layer['parameters_after'] / layer['parameters']:.0%}" if layer["parameters"] else ""
    return [layer["name"], weight, f"{layer['parameters']:,}", kept, choice]


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"
