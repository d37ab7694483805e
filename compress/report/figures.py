"""The table of figures before and after, as text. The page and the terminal show the same one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ndspark.ml import wording

Report = dict[str, Any]  # a whole report, or one of the dicts within it

_AGREEMENT_MEANINGS = {
    None: "",
    "answers": "answers that are the original's",
    "values": "the share of the variance of the original's values that is kept",
    "search": "the nDCG@10 of a search, with the original's scores as the labels",
    "order": "the nDCG@10 of each query's order, with the original's scores as the labels",
}
_MIXED = "of this model's queries among the original's vectors"


class Figure(NamedTuple):
    """One of a model's figures, which is a row of the table."""

    key: str  # in the report
    title: str
    format: Callable[[float], str]
    meaning: str = ""


def figures(report: Report) -> list[Figure]:
    """Return the figures that the result has."""
    percent, of_metric = "{:.2f}%".format, functools.partial(format_metric, report)
    every_figure = [
        Figure("bytes", "Size", wording.format_size),
        Figure("latency_ms", wording.LATENCY, wording.format_latency),
        Figure("speedup", "Speed-up", "{:.2f}×".format),
        Figure("parameters", "Parameters", "{:,}".format),
        Figure("macs", "MACs per row", "{:,}".format, "multiply-accumulate operations"),
        _metric_figure(report),
        Figure("eval_func", "eval_func", "{:.5g}".format, "the score from your own function"),
        Figure("agreement", "Agreement", percent, _AGREEMENT_MEANINGS[report["agreement_of"]]),
        Figure("overlap", "Top ten kept", "{:.1f}%".format, "of the original's results"),
        Figure("mixed_value", f"{report['metric']}, old vectors", of_metric, _MIXED),
        Figure("mixed_agreement", "Agreement, old vectors", percent, _MIXED),
        Figure("divergence", "Divergence", "{:.3g}".format, "from the original's probabilities"),
        Figure("cosine", "Cosine", "{:.4f}".format, "between the output and the original's"),
        Figure("relative_error", "Relative error", "{:.4f}".format, "of the output, in L2 norm"),
    ]
    return [figure for figure in every_figure if report["after"][figure.key] is not None]


def _metric_figure(report: Report) -> Figure:
    if report["after"]["rmse"] is not None:
        return Figure("rmse", "RMS error", "{:.4g}".format)
    title = "Accuracy" if report["metric"] == "accuracy" else report["metric"]
    return Figure("value", title, functools.partial(format_metric, report))


def format_metric(report: Report, value: float) -> str:
    """Show an accuracy in percent, and any other metric on the scale that `evaluate` gives."""
    if report["metric"] == "accuracy":
        return f"{value:.2f}%"
    return wording.format_value(value / report["value_scale"])


def compared_models(report: Report) -> dict[str, Report]:
    """Return the figures of each of the table's columns, by its title."""
    models = {"Before": report["before"], "After": report["after"]}
    if cascade := report["cascade"]:
        models["First model"] = cascade["first"]
        if not cascade["second_is_original"]:
            models["Second model"] = cascade["second"]
    elif report["distillation"] and report["distillation"]["kept"]:
        models["Undistilled"] = report["distillation"]["undistilled"]
    if report["plain_int8"]:
        models["Int8 baseline"] = report["plain_int8"]
    return models


def table_cells(figure: Figure, report: Report) -> list[str]:
    """Return one figure for each of the compared models, or no text where a model lacks it."""
    values = [model[figure.key] for model in compared_models(report).values()]
    return ["" if value is None else figure.format(value) for value in values]
