"""A compression report as one HTML page. It is made from the report's plain data alone."""

from ndspark.compress.plan.budgets import BUDGETS
from ndspark.compress.report import figures, sentences
from ndspark.compress.report.charts import ChartPoint, heat_map, scatter
from ndspark.compress.report.figures import Report
from ndspark.compress.report.headline import size_change, speed_change
from ndspark.ml import html_page, wording
from ndspark.ml.html_page import TableCell, folded, heading, paragraph, table

_STYLE = """
.compression svg { max-width: 100%; height: auto; font-size: 12px; margin-top: 8px }
.compression .scrolls svg { min-width: 720px }
.compression text { fill: #3c4654 }
.compression .grid { stroke: #e3e7ec }
.compression polyline { fill: none; stroke: #1f6fd0; stroke-width: 1.5 }
.compression .tried, .compression .chosen { fill: #1f6fd0 }
.compression .chosen { stroke: #fff; stroke-width: 1.5 }
.compression .original { fill: #1d2733 }
.compression .baseline { fill: #d9772b }
"""

# The charts plot the first of these figures that the result has, against each of the costs.
_QUALITY_FIGURES = ("rmse", "value", "eval_func", "agreement", "cosine")
_COST_AXES = (("bytes", "Size, MB", 1e6), ("latency_ms", f"{wording.LATENCY}, ms", 1))
_MIN_POINTS_FOR_A_CURVE = 3  # The table says all that fewer would.


def render(report: Report) -> str:
    """Return the page for a report."""
    title = _title(report)
    troubles = [*report["failures"], *report["warnings"]]
    sections = [
        heading(title, level=1, css_class="worse" if report["failures"] else ""),
        *(paragraph(failure, "lead worse") for failure in report["failures"]),
        paragraph(report["gains"], "lead"),
        paragraph(report["headline"], "lead"),
        paragraph(report["point"] or ""),
        *(paragraph(warning, "uncertain") for warning in report["warnings"]),
        html_page.definitions(sentences.sources(report)),
        *(paragraph(note) for note in report["notes"] if note not in troubles),
        *_figures_section(report),
        *_cost_section(report),
        *_distillation_section(report),
        *_changes_section(report),
    ]
    return html_page.document(title, sections, css_class="compression", style=_STYLE)


def _title(report: Report) -> str:
    if report["failures"]:
        outcome = "compression failed"
    elif report["is_original"]:
        outcome = "unchanged"
    else:
        outcome = ", ".join(filter(None, [size_change(report), speed_change(report)]))
    return f"{wording.short_name(report['model'])}: {outcome}"


def _figures_section(report: Report) -> list[str]:
    rows: list[list[str | TableCell]] = [
        [TableCell(figure.title, figure.meaning), *figures.table_cells(figure, report)]
        for figure in figures.figures(report)
    ]
    notes = sentences.describe_measurements(report)
    if report["plain_int8"]:
        notes.append(
            "The int8 baseline is what you would get without ndspark, from onnxruntime's own "
            f"{report['plain_int8']['quantiser']} quantiser."
        )
    return [
        heading("Before and after"),
        table(["", *figures.compared_models(report)], rows, numbers=True),
        paragraph(" ".join(notes)),
    ]


def _cost_section(report: Report) -> list[str]:
    """Show how quality falls with cost: as measured, or else as predicted, if there is a curve."""
    if charts := _measured_charts(report):
        text = "Each blue dot is a model that this run built and measured."
    else:
        charts = _predicted_charts(report)
        text = (
            "This is the loss that the search expected at each size, before fitting. It is "
            f"{_describe_loss(report)}."
        )
    return [heading("What each size costs"), paragraph(text), *charts] if charts else []


def _describe_loss(report: Report) -> str:
    """Say what the losses of the search are measured in."""
    if report["score"] == "eval_func":
        return "the fall in eval_func"
    if report["score"] == "weights":
        return "the error in the weights"
    names = {
        "kl": "KL divergence",
        "squared": "squared error",
        "similarity": "change in similarities",
    }
    measures = " and ".join(names.get(name, name) for name in report["score"].split("+"))
    return f"the {measures} from the original's outputs"


def _measured_charts(report: Report) -> list[str]:
    """Plot the quality of every model that was built, against its size and its latency."""
    by_key = {figure.key: figure for figure in figures.figures(report)}
    quality = next((by_key[key] for key in _QUALITY_FIGURES if key in by_key), None)
    if quality is None:
        return []
    title, scale = quality.title, 1
    if title in ("Accuracy", "Agreement"):
        title += ", %"
    elif quality.key == "value":
        scale = report["value_scale"]
    models = [
        (model, "chosen", "this model") if model["chosen"] else (model, "tried", "")
        for model in report["curve"]
    ]
    models.append((report["before"], "original", "original"))
    if report["plain_int8"]:
        models.append((report["plain_int8"], "baseline", "int8 baseline"))
    charts = []
    for cost, cost_title, unit in _COST_AXES:
        points = [
            ChartPoint(model[cost] / unit, model[quality.key] / scale, style, label)
            for model, style, label in models
            if model[cost] is not None and model[quality.key] is not None
        ]
        if _is_a_curve([point for point in points if point.style != "baseline"]):
            charts.append(scatter(points, cost_title, title))
    return charts


def _is_a_curve(points: list[ChartPoint]) -> bool:
    return len({(point.x, point.y) for point in points}) >= _MIN_POINTS_FOR_A_CURVE


def _predicted_charts(report: Report) -> list[str]:
    """Plot the loss that the allocation expects at each cost, if the job chose among sizes."""
    if not report["methods"] and report["keep"] is None:
        return []
    # The losses far below the result's size are so large that they would flatten the rest.
    min_share = report["after"]["parameters"] / max(report["before"]["parameters"], 1) / 4
    shown = [point for point in report["predicted"] if point["share"] >= min_share]
    points = [ChartPoint(point["share"] * 100, point["loss"], "tried") for point in shown]
    if not _is_a_curve(points):
        return []
    share_title = f"Share of the {BUDGETS[report['budget']].noun} kept, %"
    return [scatter(points, share_title, "Expected loss")]


def _distillation_section(report: Report) -> list[str]:
    facts = report["distillation"]
    if not facts:
        return []
    section = [
        heading("Distillation"),
        paragraph(" ".join(sentences.describe_distillation(report))),
    ]
    points = _training_points(facts)
    if _is_a_curve(points):
        section.append(scatter(points, "Thousands of rows", "Distance"))
    return section


def _training_points(facts: Report) -> list[ChartPoint]:
    """Return each check of the held-out score. The model kept is the last phase's best."""
    points = []
    for phase in facts["phases"]:
        checks = [check for check in phase["curve"] if check["score"] is not None]
        kept_check = None
        if checks and facts["kept"] and phase is facts["phases"][-1]:
            kept_check = min(checks, key=lambda check: check["score"])
        for check in checks:
            style, label = ("chosen", "this model") if check is kept_check else ("tried", "")
            points.append(ChartPoint(check["rows"] / 1000, check["score"], style, label))
    return [*points, ChartPoint(0, facts["score_before"], "baseline", "untrained")]


def _changes_section(report: Report) -> list[str]:
    """Sum up what was done to the layers, with the details folded away."""
    changes = sentences.describe_changes(report)
    if report["fusions_prevented"]:
        fusions = " and ".join(report["fusions_prevented"])
        changes.append(f"It is written to avoid onnxruntime's {fusions}, which made it slower.")
    return [
        heading("What was changed"),
        *map(paragraph, changes),
        folded(f"Layer by layer ({len(report['layers']):,})", [_layers_table(report)]),
        _sensitivity_details(report),
        _unpruned_details(report),
    ]


def _layers_table(report: Report) -> str:
    rows = []
    for layer in report["layers"]:
        weight = f"{layer['op']} {'×'.join(map(str, layer['shape'] or ()))}"
        before, after = layer["parameters"], layer["parameters_after"]
        kept = f"{after / before:.0%} kept" if after != before else ""
        rows.append(
            [TableCell(layer["name"], weight), TableCell(f"{before:,}", kept), layer["outcome"]]
        )
    return table(["Layer", "Parameters", "What happened to it"], rows)


def _sensitivity_details(report: Report) -> str:
    """Show what each size of each site loses. A site that is only quantised has one size."""
    sites = [
        site
        for site in report["sites"]
        if site["technique"] in report["methods"] and site["sensitivity"]
    ]
    if not sites:
        return ""
    text = (
        "Each row is a layer, a group of channels that are pruned together, or a place where "
        "positions are dropped. Its colours show the loss when it alone keeps a share of its "
        "parameters or positions, and its dot is the share that it "
        f"was given. The loss is {_describe_loss(report)}"
    )
    text += ", estimated from gradients." if report["losses"] == "gradients" else "."
    chart = f'<div class="scrolls">{heat_map(sites)}</div>'
    return folded("How sensitive each layer is", [paragraph(text), chart])


def _unpruned_details(report: Report) -> str:
    """List what could not be pruned, merged or shrunk, with a row for each reason."""
    names_by_reason: dict[tuple[str, str], list[str]] = {}
    for skipped in report["left"]:
        names_by_reason.setdefault((skipped["what"], skipped["reason"]), []).append(skipped["name"])
    if not names_by_reason:
        return ""
    rows = [[", ".join(names), what, reason] for (what, reason), names in names_by_reason.items()]
    return folded("What could not be changed", [table(["Where", "What", "Why"], rows)])
