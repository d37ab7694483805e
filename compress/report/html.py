"""A compression report as one HTML page. It is made from the report's plain data alone."""

from typing import Any

from ndspark.compress.plan.budgets import BUDGETS
from ndspark.compress.report.charts import ChartPoint, heat_map, scatter
from ndspark.ml.html_page import document, heading, paragraph, table

Report = dict[str, Any]  # a whole report, or one of the dicts within it

_STYLE = """
.compression svg { max-width: 100%; height: auto; font-size: 12px; margin-top: 4px }
.compression text { fill: #3c4654 }
.compression .grid { stroke: #e3e7ec }
.compression polyline { fill: none; stroke: #1f6fd0; stroke-width: 1.5 }
.compression .tried, .compression .chosen { fill: #1f6fd0 }
.compression .chosen { stroke: #fff; stroke-width: 1.5 }
.compression .original { fill: #1d2733 }
.compression .baseline { fill: #d9772b }
"""

# The title and the format of each of a model's figures, by its key in the report.
_FIGURES = {
    "parameters": ("Parameters", "{:,}"),
    "bytes": ("File size", "{:,} bytes"),
    "macs": ("MACs for one row", "{:,}"),
    "latency_ms": ("Latency", "{:.3g} ms"),
    "speedup": ("Speed-up", "{:.2f}×"),
    "accuracy": ("Accuracy", "{:.2f}%"),
    "value": ("Metric", "{:.2f}"),
    "drop": ("Points lost", "{:.2f}"),
    "agreement": ("Same class as the original", "{:.2f}%"),
    "divergence": ("Divergence from the original", "{:.3g}"),
    "cosine": ("Cosine to the original", "{:.4f}"),
    "relative_error": ("Relative error", "{:.4f}"),
    "rmse": ("RMS error", "{:.4g}"),
    "eval_func": ("eval_func", "{:.5g}"),
}

# The charts plot the first of these figures that the result has, against each of the costs.
_QUALITY_FIGURES = ("accuracy", "eval_func", "rmse", "value", "agreement", "cosine")
_COST_AXES = (("bytes", "File size, MB", 1e6), ("latency_ms", "Latency, ms", 1))
_MIN_MODELS_FOR_A_CURVE = 3  # With fewer, the page also shows the predicted curve.


def render(report: Report) -> str:
    """Return the page for a report."""
    title = _title(report)
    sections = [
        heading(title, level=1),
        paragraph(report["headline"]),
        paragraph(" ".join([_request(report), *_conditions(report)])),
        *map(paragraph, report["notes"]),
        heading("Before and after"),
        _figures_table(report),
        heading("What each size costs"),
        *_cost_charts(report),
        *_distillation_section(report),
        *_sensitivity_section(report),
        heading("Layers"),
        _layers_table(report),
        *_unpruned_section(report),
    ]
    return document(title, sections, css_class="compression", style=_STYLE)


def _title(report: Report) -> str:
    before, after = report["before"], report["after"]
    if report["precision"]:
        title = f"{before['bytes'] / after['bytes']:.1f}× smaller"
    else:
        title = f"{before['parameters'] / max(after['parameters'], 1):.1f}× fewer parameters"
    if after["speedup"]:
        title += f", {after['speedup']:.1f}× the speed"
    return f"Failed: {title}" if report["failures"] else title


def _budget_noun(report: Report) -> str:
    return BUDGETS[report["budget"]].noun


def _request(report: Report) -> str:
    """Say in a sentence what the user asked for."""
    keep, noun = report["keep"], _budget_noun(report)
    if isinstance(keep, str):
        goal = f"Asked for at most {keep}"
    elif keep is not None:
        goal = f"Asked for at most {keep * 100:g}% of the {noun}"
    elif report["max_drop"] is not None:
        goal = f"Asked for the least {noun} within {report['max_drop']:g} points"
    elif report["methods"]:
        goal = f"Sized by {noun}, from the weights"
    else:
        goal = "Asked only for precision"
    if report["precision"]:
        return f"{goal}, in {' or '.join(report['precision'])}."
    return f"{goal}."


def _conditions(report: Report) -> list[str]:
    """Return sentences on what the result needs in order to run, and on how it was measured."""
    sentences = []
    if report["int8"]:
        sentences.append(f"It suits {report['cpus']}.")
    if report["onnxruntime_only"]:
        sentences.append(f"Only onnxruntime has {', '.join(report['onnxruntime_only'])}.")
    if report["fusions_prevented"]:
        fusions = " and ".join(report["fusions_prevented"])
        sentences.append(f"It was faster without onnxruntime's {fusions}.")
    confirmation = report["confirmation"]
    if confirmation and confirmation["drop"] is not None:
        count, drop = confirmation["rows"], confirmation["drop"]
        sentences.append(f"On {count:,} rows not used to choose, it lost {drop:.2f}.")
    if report["rows"]["fit"]:
        sentences.append(describe_rows(report))
    if report["output"]:
        sentences.append(f"The output compared is {report['output']}.")
    if report["timed_shapes"]:
        shapes = ", ".join(f"{name} {shape}" for name, shape in report["timed_shapes"].items())
        sentences.append(f"Timed on one thread, with {shapes}.")
    return sentences


def _figures_table(report: Report) -> str:
    """Return a column for each model, and a row for each figure that any of them has."""
    models = {"Before": report["before"], "After": report["after"]}
    distillation = report.get("distillation")
    if distillation and distillation["kept"]:
        models["Without distilling"] = distillation["undistilled"]
    int8_baseline = report["plain_int8"]
    if int8_baseline:
        models[f"Int8 baseline, {int8_baseline['quantiser']}"] = int8_baseline

    titles = {key: title for key, (title, _) in _FIGURES.items()}
    if report["after"]["accuracy"] is None and report["after"]["rmse"] is None:
        titles["value"] = report["metric"]
    else:  # The metric's value already has a row under its own name.
        del titles["value"]
    rows = []
    for key, title in titles.items():
        cells = [_format_figure(figures, key) for figures in models.values()]
        if any(cells):
            rows.append([title, *cells])
    return table(["", *models], rows)


def _format_figure(figures: Report, key: str) -> str:
    if figures.get(key) is None:
        return ""
    _, template = _FIGURES[key]
    text = template.format(figures[key])
    if key == "drop" and figures["drop_error"]:
        text += f" ± {figures['drop_error']:.2f} s.e."
    return text


def _cost_charts(report: Report) -> list[str]:
    charts = _measured_charts(report)
    is_too_sparse = not charts or len(report["curve"]) < _MIN_MODELS_FOR_A_CURVE
    if is_too_sparse and report["predicted"]:
        charts.append(_predicted_chart(report))
    return charts


def _measured_charts(report: Report) -> list[str]:
    """Plot the quality of every model that was built, against its size and its latency."""
    quality = next((key for key in _QUALITY_FIGURES if report["after"].get(key) is not None), None)
    if quality is None:
        return []
    models = [
        (figures, "chosen", "this model") if figures["chosen"] else (figures, "tried", "")
        for figures in report["curve"]
    ]
    models.append((report["before"], "original", "original"))
    if report["plain_int8"]:
        models.append((report["plain_int8"], "baseline", "int8 baseline"))
    quality_title, _ = _FIGURES[quality]
    charts = []
    for cost, cost_title, unit in _COST_AXES:
        points = [
            ChartPoint(figures[cost] / unit, figures[quality], style, label)
            for figures, style, label in models
            if figures.get(cost) is not None and figures.get(quality) is not None
        ]
        if points:
            charts.append(scatter(points, cost_title, quality_title))
    return charts


def _predicted_chart(report: Report) -> str:
    """Plot the loss that the allocation expects at each cost."""
    # The losses far below the result's size are so large that they would flatten the rest.
    min_share = report["after"]["parameters"] / max(report["before"]["parameters"], 1) / 4
    shown = [point for point in report["predicted"] if point["share"] >= min_share]
    if not shown:
        shown = report["predicted"]
    points = [ChartPoint(point["share"] * 100, point["loss"], "tried") for point in shown]
    return scatter(points, f"{_budget_noun(report)} kept, %", "Expected loss")


def _distillation_section(report: Report) -> list[str]:
    facts = report.get("distillation")
    if not facts:
        return []
    last_phase = facts["phases"][-1]
    text = f"It was trained on {facts['rows']:,} rows, {facts['distinct_rows']:,} of them distinct."
    if last_phase["precision"] != "float":
        text += f" The last {last_phase['rows']:,} went through its rounding."
    text += f" The held-out score went from {facts['score_before']:.3g} to {facts['score']:.3g}."
    return [heading("Distillation"), paragraph(text), _training_chart(facts)]


def _training_chart(facts: Report) -> str:
    """Plot each check of the held-out score. The model kept is the last phase's best."""
    points = []
    for phase in facts["phases"]:
        checks = [check for check in phase["curve"] if check["score"] is not None]
        kept_check = None
        if checks and facts["kept"] and phase is facts["phases"][-1]:
            kept_check = min(checks, key=lambda check: check["score"])
        for check in checks:
            style, label = ("chosen", "this model") if check is kept_check else ("tried", "")
            points.append(ChartPoint(check["rows"] / 1000, check["score"], style, label))
    points.append(ChartPoint(0, facts["score_before"], "baseline", "untrained"))
    return scatter(points, "Thousands of rows", "Held-out score")


def _sensitivity_section(report: Report) -> list[str]:
    sites = [site for site in report["sites"] if site["sensitivity"]]
    if not sites:
        return []
    text = (
        f"The loss ({report['score']}) when one site alone keeps a share of its parameters. "
        "The dot is the share that it was given."
    )
    if report["losses"] == "gradients":
        text += " These losses are estimated from gradients."
    return [heading("Sensitivity"), paragraph(text), heat_map(sites)]


def _layers_table(report: Report) -> str:
    rows = []
    for layer in report["layers"]:
        weight = f"{layer['op']} {'×'.join(map(str, layer['shape'] or ()))}"
        parameters = layer["parameters"]
        kept = f"{layer['parameters_after'] / parameters:.0%}" if parameters else ""
        choices = list(layer["choices"])
        if layer["reason"]:
            choices.insert(0, f"Left: {layer['reason']}")
        rows.append([layer["name"], weight, f"{parameters:,}", kept, "; ".join(choices)])
    return table(["Layer", "Weight", "Parameters", "Kept", "Choice"], rows)


def _unpruned_section(report: Report) -> list[str]:
    """List what could not be pruned, with a row for each reason."""
    names_by_reason: dict[tuple[str, str], list[str]] = {}
    for skipped in report["left"]:
        names_by_reason.setdefault((skipped["what"], skipped["reason"]), []).append(skipped["name"])
    if not names_by_reason:
        return []
    rows = [[", ".join(names), what, reason] for (what, reason), names in names_by_reason.items()]
    return [heading("Not pruned"), table(["Of", "What", "Why"], rows)]


def describe_rows(report: Report) -> str:
    """Say how many rows a model was fitted on, and how many its figures come from."""
    fit, measured = report["rows"]["fit"], report["rows"]["held_out"]
    if report["confirmation"]:  # Those held-out rows are kept apart, and give only the drop.
        measured -= report["confirmation"]["rows"]
    return f"Fitted on {fit:,} rows, and measured on {measured:,} others."
