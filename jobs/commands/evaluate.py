"""`ndspark evaluate`: a model's metrics over a table."""

import math
import re
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from jobs import options, output, scoring
from ml.scoring import evaluation
from ml.scoring.measures import bind_with_label, measures_for
from ml.scoring.scorer import Model
from spark_ext.catalog import open_table

_METRICS = (
    "accuracy (the default), top5, f1, auc, a loss by name, as FILE.onnx or as FILE.py:FUNCTION, "
    "or an output to average."
)


def command(
    model: scoring.ModelFile,
    data: scoring.Data,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The true classes or values.")],
    inputs: options.Inputs = None,
    metric: Annotated[
        list[str] | None, typer.Option("--metric", "--metrics", metavar="A,B", help=_METRICS)
    ] = None,
    scored: Annotated[
        str | None, typer.Option("--output", metavar="NAME", help="The output to score.")
    ] = None,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The columns that inputs may take.")
    ] = None,
    where: scoring.Where = None,
    version: scoring.Version = None,
    batch_size: scoring.BatchSize = None,
    partitions: scoring.Partitions = None,
    provider: scoring.Provider = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model against a table's labels."""
    table, prepared = open_table(data, version), Model(model)
    table.column_type(label)  # refuses an unknown one
    offered = list(dict.fromkeys([*scoring.chosen_columns(table, columns), label]))
    with redirect_stdout(sys.stderr):  # what a user's loss prints is no part of the result
        names = options.names(metric) or ["accuracy"]
        asked = {
            name: options.load_function(name) if re.search(r"\.py(:|$)", name) else name
            for name in names
        }
        measures = measures_for(prepared, asked, scored)
        bound = bind_with_label(prepared, offered, options.input_columns(inputs), label, measures)
        plan = prepared.plan(bound, measures.outputs, batch_size)

        spark = options.start_spark(master, data, progress=True)
        with scoring.chosen_rows(spark, table, where, partitions) as df:
            scorer = prepared.send(spark, plan, provider)
            results = evaluation.measure(df, prepared, scorer, measures, label)

    width = max(map(len, results)) + 2
    lines = [f"{n:<{width}}{v:{',' if isinstance(v, int) else '.6g'}}" for n, v in results.items()]
    # JSON has no NaN or infinity, so those are written as text.
    facts = {name: value if math.isfinite(value) else str(value) for name, value in results.items()}
    source = {"model_sha256": prepared.sha256, **scoring.source_facts(table, where)}
    output.show(facts | source, as_json, *lines)
