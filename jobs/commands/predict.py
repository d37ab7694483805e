"""`ndspark predict`: a table's rows, with a model's outputs beside them, as a new table."""

from typing import Annotated

import typer

from jobs import options, output, scoring
from ml.graph.binding import bind
from ml.scoring import predictions
from ml.scoring.scorer import Model
from spark_ext import convert, files, write_table
from spark_ext.catalog import open_table, table_format
from spark_ext.errors import UserError
from spark_ext.targets import check_target


def _outputs(values: list[str] | None, model: Model) -> dict[str, str] | None:
    named = [f"{v}={v}" if v in model.outputs or "=" not in v else v for v in values or ()]
    pairs = options.pairs("--output", named, "NAME or NAME=COLUMN")
    if len(dict(pairs)) < len(pairs):
        raise UserError("--output names one output twice, but each gets one column.")
    return dict(pairs) or None


def command(
    model: scoring.ModelFile,
    data: scoring.Data,
    out: Annotated[str, typer.Option(metavar="TABLE", help="The table to write.")],
    inputs: options.Inputs = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", metavar="NAME[=COLUMN]", help="An output. By default all."),
    ] = None,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The columns to copy. By default all.")
    ] = None,
    where: scoring.Where = None,
    version: scoring.Version = None,
    format: Annotated[str | None, typer.Option(help="parquet, the default, or delta.")] = None,
    batch_size: scoring.BatchSize = None,
    partitions: scoring.Partitions = None,
    provider: scoring.Provider = None,
    master: options.Master = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Run a model over a table, and write its outputs as new columns."""
    table = open_table(data, version)
    shorter, longer = sorted([f"{files.normalize(out)}/", f"{table.uri}/"], key=len)
    if longer.startswith(shorter):
        raise UserError("--out and --data are one table, or one holds the other. Write elsewhere.")
    mode = "overwrite" if overwrite else "error"
    if not overwrite and table_format(out) and files.walk(out):
        raise UserError(f"{out} already exists. Pass --overwrite to replace it.")
    target = check_target(out, format, mode)
    prepared, copied = Model(model), scoring.chosen_columns(table, columns)
    names = predictions.output_columns(prepared, _outputs(outputs, prepared), copied)
    bound = bind(prepared.inputs, table.schema.names, options.input_columns(inputs))
    plan = prepared.plan(bound, names, batch_size)

    spark = options.start_spark(master, data, out, delta=target.format == "delta", progress=True)
    source = scoring.source_facts(table, where)
    with scoring.chosen_rows(spark, table, where, partitions) as df:
        scorer = prepared.send(spark, plan, provider)
        new = predictions.prediction_columns(df, prepared, scorer, list(names.values()), source)
        scored = df.select(*map(convert.column, copied), *new)
        write_table(scored, out, format=target.format, mode=mode)

    written = open_table(out)
    facts = {"table": written.uri, "format": written.format, "rows": written.rows}
    facts |= {"columns": written.schema.names, "model_sha256": prepared.sha256, **source}
    text = f"Wrote {written.rows:,} rows to {written.uri}: {', '.join(written.schema.names)}"
    output.show(facts, as_json, text)
