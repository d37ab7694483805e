"""`ndspark compare`: what a candidate model loses against a baseline, as a gate for CI."""

from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import RenderableType

from ndspark.jobs import judging, options, output, scoring
from ndspark.ml import wording
from ndspark.ml.evaluation.comparison import Comparison
from ndspark.ml.evaluation.gate import gating_metrics
from ndspark.ml.evaluation.plan import EvaluationPlan
from ndspark.ml.evaluation.roles import MODEL_ROLES
from ndspark.ml.evaluation.tables import comparison_tables, sources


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
    metrics: judging.Metrics = None,
    settings: judging.Settings = None,
    output_name: judging.Output = None,
    by: judging.By = None,
    corpus: judging.Corpus = None,
    corpus_key: judging.CorpusKey = None,
    corpus_input: judging.CorpusInput = None,
    corpus_prefix: judging.CorpusPrefix = None,
    query_key: judging.QueryKey = None,
    report: judging.Report = None,
    pre: scoring.Pre = None,
    prefix: scoring.Prefix = None,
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
    judging.check_report_path(report)
    table = judging.open_table(data, version, master, corpus)
    with judging.messages_to_stderr() as warnings:
        evaluation_options = judging.options_from_flags(locals(), table)
        plan = EvaluationPlan([baseline, candidate], table.schema, evaluation_options)
        gating = gating_metrics(plan, max_drop)
        results = judging.run_on_table(plan, table, master, where, partitions)

    comparison = Comparison(results, gating, max_drop)
    facts = comparison.report | scoring.source_facts(table, where) | {"warnings": warnings}
    output.show(facts, as_json, *_summary(comparison))
    judging.write_report(report, comparison)
    if comparison.passed is False:
        raise typer.Exit(output.FAILED_EXIT_CODE)


def _summary(comparison: Comparison) -> Iterator[RenderableType]:
    """Yield what the terminal shows: the inputs, the tables, any matrices, and last the verdict."""
    analysis = comparison._analysis
    yield from wording.titled_lines(sources(analysis.results))
    yield ""
    for table in comparison_tables(analysis):
        yield f"{table.title}. {table.note}"
        yield judging.terminal_table(table)
    for entries in comparison.report["metrics"].values():
        for role in MODEL_ROLES:
            if f"{role}_classes" in entries:  # Only a confusion matrix has these.
                yield judging.terminal_matrix(entries[role], entries[f"{role}_classes"], role)
    yield from analysis.explanations()
    yield from analysis.advice()
    if analysis.verdict is not None:
        yield f"{analysis.headline()}."
        yield from analysis.reasons
