"""`ndspark compress`: a model, and a table to fit it on, into a smaller and faster model."""

import posixpath
import sys
import warnings
from collections.abc import Callable
from itertools import zip_longest
from typing import Annotated, Any

import typer

from ndspark import compress
from ndspark.compress.options import size_in_bytes
from ndspark.compress.result import ResultWarning
from ndspark.jobs import (
    compress_output,
    compress_summary,
    judging,
    options,
    output,
    saving,
    scoring,
)
from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.hub.sources import resolve
from ndspark.ml.metrics.metric import Metric
from ndspark.ml.publishing import registry
from ndspark.ml.publishing.destination import Destination
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark.sessions import submitted

# The types of an optional flag, and of one that may be repeated.
Text = str | None
Texts = list[str] | None


def _flag(text: str, metavar: str | None = None) -> Any:
    """Declare an option with this help text."""
    return typer.Option(help=text, metavar=metavar)


def command(
    model: scoring.ModelFile,
    out: Annotated[
        str, _flag("Where the result goes. A sweep adds each share to its name.", saving.OUT)
    ],
    format: saving.Format = None,
    keep: Annotated[
        Texts, _flag("A share, or a size like 25MB. Several sweep.", "SHARE,...")
    ] = None,
    max_drop: Annotated[float | None, _flag("Or the points that may be lost.", "POINTS")] = None,
    cascade: Annotated[
        bool, typer.Option("--cascade", help="A cut classifier answers, the original if in doubt.")
    ] = False,
    budget: Annotated[
        Text, _flag("What is counted: params (default), macs, bytes, latency.")
    ] = None,
    data: Annotated[Text, _flag("The rows to fit on. Without any, weights alone.", "TABLE")] = None,
    inputs: options.Inputs = None,
    prefix: scoring.Prefix = None,
    label: Annotated[Text, _flag("The column to measure accuracy against.", "COLUMN")] = None,
    corpus: judging.Corpus = None,
    corpus_key: judging.CorpusKey = None,
    corpus_input: judging.CorpusInput = None,
    corpus_prefix: judging.CorpusPrefix = None,
    query_key: judging.QueryKey = None,
    pre: Annotated[Text, _flag("A graph from raw columns to the model's inputs.", "FILE")] = None,
    include_pre: Annotated[bool, typer.Option("--include-pre", help="Merge it in.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise the result too.")] = False,
    shape: Annotated[Texts, _flag("Sizes of an input or a named axis.", "[NAME=]SIZE,...")] = None,
    only: Annotated[Texts, _flag("Change no other layers.", "LAYER,...")] = None,
    skip: Annotated[Texts, _flag("Leave these layers.", "LAYER,...")] = None,
    force: Annotated[Texts, _flag("Keep this share of a layer.", "LAYER=SHARE")] = None,
    rows: Annotated[int | None, _flag("Rows to fit on. By default up to 4,096.")] = None,
    held_out: Annotated[int | None, _flag("Other rows, to measure on.")] = None,
    score: Annotated[str, _flag("How outputs are compared: auto, kl or squared.")] = "auto",
    eval_func: Annotated[Text, _flag("Or your own score of a model.", "FILE.py:FUNCTION")] = None,
    score_key: Annotated[Text, _flag("A name under which to cache your score.")] = None,
    seed: Annotated[int, _flag("Chooses the rows.")] = 0,
    cache: Annotated[Text, _flag("Save measurements here, and reuse them.", "FOLDER")] = None,
    report: Annotated[Text, _flag("Write a report: .html, or else .json.", "FILE")] = None,
    methods: Annotated[
        Texts, _flag("Any of prune, factorise, merge-tokens and resolution.", "METHOD,...")
    ] = None,
    precision: Annotated[Texts, _flag("Any of int8, int4 and float16.", "NAME,...")] = None,
    vnni: Annotated[
        bool, typer.Option("--vnni", help="Full 8-bit weights: x86 needs VNNI.")
    ] = False,
    metric: Annotated[Text, _flag("What --max-drop counts. By default the task's.", "NAME")] = None,
    setting: Annotated[
        Texts, typer.Option("--set", help="A setting of the metric.", metavar="KEY=VALUE")
    ] = None,
    distill: Annotated[int, _flag("Train the result to match, on so many rows.", "ROWS")] = 0,
    master: options.Master = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Make a model smaller and faster by pruning, low rank, precision and distillation."""
    keeps = _parse_keeps(keep)
    reports = _output_paths(report, keeps)
    destinations = _check_outputs(model, out, format, keeps, reports, overwrite)
    if master and not (data or eval_func):
        raise UserError("--master needs --data or --eval-func. Weights alone need no Spark.")
    forced = options.parse_pairs("--force", force, "LAYER=SHARE")
    tables = [table for table in (data, corpus) if table]
    settings: dict[str, Any] = {
        "max_drop": max_drop,
        "cascade": cascade,
        "budget": budget,
        "int8": int8,
        "vnni": vnni,
        "methods": options.parse_names(methods) or None,
        "precision": options.parse_names(precision) or None,
        "metric": _parse_metric(metric, setting),
        "shape": _parse_shapes(shape),
        "data": data,
        "inputs": options.input_columns(inputs),
        "prefix": prefix,
        "label": label,
        "corpus": corpus,
        "corpus_key": corpus_key,
        "corpus_input": corpus_input,
        "corpus_prefix": corpus_prefix,
        "query_key": query_key,
        "distill": distill,
        "seed": seed,
        "pre": pre,
        "include_pre": include_pre,
        "rows": rows,
        "held_out": held_out,
        "score": score,
        "score_key": score_key,
        "cache": cache,
        "eval_func": options.load_function(eval_func) if eval_func else None,
        "only": options.parse_names(only) or None,
        "skip": options.parse_names(skip),
        "force": {name: _parse_share("--force", share) for name, share in forced},
        # Spark starts only once the model and the columns have been checked.
        "spark": lambda: options.start_spark(master, *tables, light=True),
    }
    with output.progress() as progress:
        if keeps:
            results = results_of(
                lambda: compress.sweep(model, keeps, progress=progress, **settings)
            )
        else:
            results = results_of(lambda: [compress.compress(model, progress=progress, **settings)])
    _save_and_show(results, destinations, reports, as_json)
    conclude(results, as_json)


def results_of(job: Callable[[], list[compress.Result]]) -> list[compress.Result]:
    """Run a job, and return its results even if some have failed. `conclude` says what is wrong."""
    with warnings.catch_warnings(action="ignore", category=ResultWarning):
        try:
            return job()
        except compress.CompressionFailed as failure:
            return failure.results


def conclude(results: list[compress.Result], as_json: bool) -> None:
    """Print the results' warnings and failures, and exit as a failed gate does if any failed."""
    has_failed = any(result.report["failures"] for result in results)
    # spark-submit joins stderr to stdout, where the JSON, which has all of this, must stand alone.
    if not (as_json and submitted()):
        for result in results:
            for warning in result.report["warnings"]:
                print(f"warning: {warning}", file=sys.stderr)
        if has_failed:
            print(f"error: {compress.CompressionFailed(results)}", file=sys.stderr)
    if has_failed:
        raise typer.Exit(output.FAILED_EXIT_CODE)


def _save_and_show(
    results: list[compress.Result],
    destinations: list[Destination],
    reports: list[str],
    as_json: bool,
) -> None:
    """Write each result and its report, and print its summary."""
    facts, text, errors = [], [], []
    for result, destination, report in zip_longest(results, destinations, reports):
        text += compress_summary.summary(result.report)
        try:
            out, line = compress_output.save_model(result, destination)
        except UserError as error:  # The other results are still worth saving.
            errors.append(str(error))
        else:
            facts.append({**result.report, "out": out})
            text.append(line)
        if report:
            text.append(compress_output.save_report(result, report))
    if errors:
        raise UserError(" ".join(errors))
    output.show(facts[0] if len(facts) == 1 else {"results": facts}, as_json, *text)


def _output_paths(path: str | None, keeps: list[float | str], *, is_file: bool = True) -> list[str]:
    """Return a name for each result. In a sweep, each has its share, before a file's extension."""
    if path is None:
        return []
    if len(keeps) <= 1:
        return [path]
    stem, extension = posixpath.splitext(path) if is_file else (path.rstrip("/"), "")
    return [f"{stem}-{keep}{extension}" for keep in keeps]


def _check_outputs(
    model: str,
    out: str,
    format: Text,
    keeps: list[float | str],
    reports: list[str],
    overwrite: bool,
) -> list[Destination]:
    """Return where each result will go. Whatever would keep it from there is refused now."""
    is_file = format in (None, "onnx") and not out.startswith(registry.SCHEME)
    names = _output_paths(out, keeps, is_file=is_file)
    destinations = [Destination.checked(name, format, overwrite) for name in names]
    paths = [files.normalize(one.out) for one in destinations if not one.is_registry]
    for report in reports:
        if files.normalize(report) in paths:
            raise UserError("--out and --report name the same file.")
        if files.normalize(report).startswith(tuple(f"{path}/" for path in paths)):
            raise UserError("--report is inside --out, which holds only the model. Put it beside.")
        files.check_writable(report, overwrite)
    if not is_file:
        destinations[0].check_model(loading.load_outline(resolve(model), Weights()))
    return destinations


def _parse_keeps(values: Texts) -> list[float | str]:
    """Return each distinct share as a number, and each size, such as "25MB", as it was given."""
    keeps = [
        text if size_in_bytes(text) else _parse_share("--keep", text)
        for text in options.parse_names(values)
    ]
    return list(dict.fromkeys(keeps))


def _parse_share(flag: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UserError(f"{flag} has {text!r}, expected a share in (0, 1], such as 0.25.") from None


def _parse_metric(name: Text, settings: Texts) -> Metric | None:
    if not name:
        if settings:
            raise UserError("--set needs --metric.")
        return None
    metrics = judging.metrics([name])
    if not metrics:
        return None
    if len(metrics) > 1:
        raise UserError(f"--metric is {name!r}, expected one metric.")
    return Metric(*metrics.values(), **judging.settings(settings))


def _parse_shapes(values: Texts) -> dict[str, list[int]] | list[int] | None:
    """Return the sizes for each name, or only the sizes if they were given once with no name."""
    if not values:
        return None
    shapes = {}
    for value in values:
        name, _, text = value.rpartition("=")
        sizes = options.parse_names([text.replace("x", ",")])
        if not sizes or not all(map(str.isdecimal, sizes)):
            raise UserError(f"--shape is {value!r}, expected [NAME=]SIZE,SIZE,...")
        shapes[name] = list(map(int, sizes))
    return shapes[""] if list(shapes) == [""] else shapes
