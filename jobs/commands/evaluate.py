"""`ndspark evaluate`: a model's metrics over a table."""

import math
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from ndspark.jobs import judging, options, output, scoring
from ndspark.ml.evaluation.evaluation import Evaluation
from ndspark.ml.evaluation.plan import EvaluationPlan
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.tables import slice_table


def command(
    model: scoring.ModelFile,
    data: scoring.Data,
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
    """Measure a model against a table's labels."""
    judging.check_report_path(report)
    table = judging.open_table(data, version, master, corpus)
    with judging.messages_to_stderr() as warnings:
        plan = EvaluationPlan([model], table.schema, judging.options_from_flags(locals(), table))
        results = judging.run_on_table(plan, table, master, where, partitions)
        evaluation = Evaluation(results)

    facts = _with_non_finite_as_text(evaluation)
    facts["model_sha256"] = plan.models[0].sha256
    facts |= scoring.source_facts(table, where)
    if warnings:
        facts["warnings"] = warnings
    output.show(facts, as_json, *_summary(evaluation, results))
    judging.write_report(report, evaluation)


def _with_non_finite_as_text(value: Any) -> Any:
    """Copy a result with NaN and infinity written as text, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _with_non_finite_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_non_finite_as_text(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _summary(evaluation: Evaluation, results: EvaluationResults) -> Iterator[RenderableType]:
    """Yield what the terminal shows: a line for each number, any matrices, and the slices."""
    numbers = {name: value for name, value in evaluation.items() if isinstance(value, int | float)}
    width = max(map(len, numbers)) + 2
    for name, value in numbers.items():
        text = f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
        yield name.ljust(width) + text
    for name in evaluation:
        if classes := evaluation.get(f"{name}_classes"):  # Only a confusion matrix has these.
            yield judging.terminal_matrix(evaluation[name], classes, name)
    if by_slice := slice_table(results):
        yield judging.terminal_table(by_slice)
