"""`ndspark evaluate`: a model's metrics over a table."""

from collections.abc import Iterator

from rich.console import RenderableType

from ndspark.jobs import judging, options, output, scoring
from ndspark.ml.evaluation.evaluation import Evaluation
from ndspark.ml.evaluation.trial import Request, Trial


def command(
    model: scoring.ModelFile,
    data: scoring.Data,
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
    """Measure a model against a table's labels."""
    judging.check_report(report)
    table = judging.open_data(data, version, master)
    with judging.quiet() as warned:
        what = label, options.input_columns(inputs), judging.metrics(metric), scored
        more = judging.settings(settings), scoring.chosen_columns(table, columns)
        asked = Request(*what, pre, errors, by, batch_size, provider, *more)
        trial = Trial([model], table.schema, asked)
        results = Evaluation(judging.run(trial, table, master, where, partitions))
    source = {"model_sha256": trial.models[0].sha256, **scoring.source_facts(table, where)}
    facts = judging.as_json(results) | source | ({"warnings": warned} if warned else {})
    output.show(facts, as_json, *_summary(results))
    judging.write_report(report, results)


def _summary(results: Evaluation) -> Iterator[RenderableType]:
    numbers = {name: value for name, value in results.items() if isinstance(value, int | float)}
    width = max(map(len, numbers)) + 2
    for name, value in numbers.items():
        yield f"{name:<{width}}{value:{',' if isinstance(value, int) else '.6g'}}"
    for name in results:
        if classes := results.get(f"{name}_classes"):
            yield judging.matrix(results[name], classes, name)
    yield from map(judging.shown, results._slices())
