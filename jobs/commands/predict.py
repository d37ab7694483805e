"""`ndspark predict`: a table's rows, with a model's outputs beside them, as a new table."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Annotated

import typer
from pyspark.sql import DataFrame, SparkSession

from ndspark.jobs import options, output, resuming, scoring
from ndspark.ml.scoring.cuts import count_cut
from ndspark.ml.scoring.predictions import ERROR, Prediction
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext import convert, files, write_table
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import named, saving, tables
from ndspark.spark_ext.storage.catalog import table_format
from ndspark.spark_ext.storage.table import Table


def _outputs(values: list[str] | None, known: Collection[str]) -> dict[str, str] | None:
    named = [f"{v}={v}" if v in known or "=" not in v else v for v in values or ()]
    pairs = options.pairs("--output", named, "NAME or NAME=COLUMN")
    if len(dict(pairs)) < len(pairs):
        raise UserError("--output names one output twice, but each gets one column.")
    return dict(pairs) or None


def _exists(spark: SparkSession | None, uri: str) -> bool:
    if spark and named.is_name(uri):
        return spark.catalog.tableExists(named.sql(named.parse(uri)))
    return bool(table_format(uri) and files.walk(uri))


def _check_apart(spark: SparkSession | None, data: Table, out: str, overwrite: bool) -> None:
    def place(uri: str) -> str:
        if not (spark and named.is_name(uri)):
            return files.normalize(uri)
        return saving.folder_of(spark, uri) or getattr(named.find(spark, uri), "uri", uri)

    shorter, longer = sorted((f"{place(uri)}/" for uri in (data.uri, out)), key=len)
    if longer.startswith(shorter):
        raise UserError("--out and --data are one table, or one holds the other. Write elsewhere.")
    if overwrite and isinstance(data, named.CatalogTable):  # a view may lead anywhere
        inside = f"{place(out)}/"
        if any(file.startswith(inside) for file in data.input_files()):
            raise UserError(f"{data.uri} reads the files of --out, {out}. Write elsewhere.")


def command(
    model: scoring.ModelFile,
    data: scoring.Data,
    out: Annotated[str, typer.Option(metavar="TABLE", help="A folder to write, or table:NAME.")],
    inputs: options.Inputs = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", metavar="NAME[=COLUMN]", help="An output. By default all."),
    ] = None,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The columns to copy. By default all.")
    ] = None,
    pre: scoring.Pre = None,
    errors: scoring.Errors = "raise",
    key: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Add the keys that --out lacks, and commit as it goes."
        ),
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
    scoring_options = scoring.options_from_flags(locals())
    spark = options.start_for_catalog(master, data, out, delta=format == "delta", progress=not key)
    table = tables.opened(spark, data, version)
    _check_apart(spark, table, out, overwrite)
    if not overwrite and not key and _exists(spark, out):
        raise UserError(
            f"{out} already exists. Pass --overwrite to replace it, or --key to add what it lacks."
        )
    mode = "overwrite" if overwrite else "append" if key else "error"
    target = tables.planned(spark, out, format, mode)
    copied = scoring.chosen_columns(table, columns)
    if key:
        resuming.check_key(table, key)
        copied = copied if key in copied else [key, *copied]

    with scoring.warnings_shown() as warned:
        prepared = Model(model)
        feeder = prepared.make_feeder(table.schema.names, scoring_options)
        wanted = _outputs(outputs, feeder.results)
        prediction = Prediction.of(prepared, feeder, wanted, copied, scoring_options)
        prediction = replace(prediction, counted=True)
        source = scoring.source_facts(table, where)
        origin = source | {"inputs": ", ".join(map("=".join, feeder.columns.items()))}
        if before := target.appends_to:
            resuming.check_same_job(before, prediction, origin, copied)
        had = before.rows if before else 0
        # A catalog's table may be in a format that can be appended to, but not asked for.
        format = None if target.table else target.format

        delta = target.format == "delta"
        spark = options.start_spark(master, data, out, delta=delta, progress=not key)
        with scoring.chosen_rows(spark, table, where) as df:
            scorer = prepared.make_scorer(df, prediction.plan, scoring_options)
            new = prediction.columns(df, scorer, origin)

            def write(rows: DataFrame, mode: str) -> None:
                scored = rows.select(*map(convert.column, copied), *new)
                write_table(scored, out, format=format, mode=mode)

            if key:
                done = tables.scan(spark, before) if before else None
                remaining = resuming.Remaining(df, key, done)
                cut = count_cut(remaining.rows(), feeder)
                if remaining.count or done is None:
                    remaining.write(write, target.mode, partitions or scoring.cores(spark))
            else:
                write(scoring.spread(df, table, partitions), target.mode)
                cut = count_cut(df, feeder)

    written = tables.opened(spark, out)
    if key:
        resuming.check_count(written, remaining.count + had)
    failed = 0
    if errors == "null":
        failed = tables.scan(spark, written).where(convert.column(ERROR).isNotNull()).count()
    counts = {"added": remaining.count if key else written.rows, "errors": failed, "cut": cut}
    facts = {"table": written.uri, "format": written.format, "rows": written.rows, **counts}
    facts |= {"columns": written.schema.names, "model_sha256": prepared.sha256, **source}
    output.show(facts | {"warnings": warned}, as_json, *_summary(written, **counts))


def _summary(written: Table, added: int, errors: int, cut: int) -> Iterator[str]:
    had = f", which now has {written.rows:,}" if added != written.rows else ""
    yield f"Wrote {added:,} rows to {written.uri}{had}: {', '.join(written.schema.names)}"
    if errors:
        yield f"Rows that could not be scored: {errors:,}. The column {ERROR} says why."
    if cut:
        yield f"Texts cut at the model's limit: {cut:,}."
