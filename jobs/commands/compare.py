"""`ndspark compare`: what a candidate model loses against a baseline, as a gate for CI."""

from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import RenderableType

from ndspark.jobs import judging, options, output, scoring
from ndspark.ml.evaluation import page
from ndspark.ml.evaluation.comparison import Comparison, deciding
from ndspark.ml.evaluation.trial import Request, Trial

FAILED = 3  # the exit code of a gate that did not pass


def command(
    baseline: scoring.ModelFile,
    candidate: scoring.ModelFile,
    data: scoring.Data,
    max_drop: Annotated[
        float | None,
        typer.Option(metavar="POINTS", help="Exit with 3 unless the drop is within this."),
    ] = None,
    label: judging.Label = None,
    inputs: options.Inputs = None,
    metric: judging.Metrics = None,
    settings: judging.Settings = None,
    scored: judging.Output = None,
    by: judging.By = None,
    report: judging.Report = None,
    pre: scoring.Pre = None,
    errors: scoring.Errors = "raise",
    columns: judging.Columns = None,
    where: scoring.Where = None,
    version: scoring.Version = None,
    batch_size: scoring.BatchSize = None,
    partitions: scoring.Partitions = None,
    provider: scoring.Provider = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Run two models over a table, and say what the second loses."""
    judging.check_report(report)
    table = judging.open_data(data, version, master)
    with judging.quiet() as warned:
        what = label, options.input_columns(inputs), judging.metrics(metric), scored
        more = judging.settings(settings), scoring.chosen_columns(table, columns)
        asked = Request(*what, pre, errors, by, batch_size, provider, *more)
        trial = Trial([baseline, candidate], table.schema, asked)
        gating = deciding(trial, max_drop)
        findings = judging.run(trial, table, master, where, partitions)
    result = Comparison(findings, gating, max_drop)
    facts = result.report | scoring.source_facts(table, where) | {"warnings": warned}
    output.show(facts, as_json, page.counted(findings), *_summary(result))
    judging.write_report(report, result)
    if result.passed is False:
        raise typer.Exit(FAILED)


def _summary(result: Comparison) -> Iterator[RenderableType]:
    for table in result._tables():
        yield from (table.title, judging.shown(table))
    for entry in result.report["metrics"].values():
        for side in ("baseline", "candidate") if "baseline_classes" in entry else ():
            yield judging.matrix(entry[side], entry[f"{side}_classes"], side)
    if result.passed is not None:
        yield from (f"{result._title()}.", *result.report["reasons"])
