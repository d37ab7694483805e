"""`ndspark predict` writes a table's rows, with a model's outputs beside them, as a new table."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import typer
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ndspark.jobs import options, out_table, output, scoring
from ndspark.jobs.resuming import same_job, spot_check
from ndspark.jobs.resuming.job import KeyedJob
from ndspark.ml.answering.choosing import ERROR_COLUMN
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.scoring.cut_texts import count_cut_texts
from ndspark.ml.scoring.predictions import PredictionColumns
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext import convert, write_table
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import sessions, tables
from ndspark.spark_ext.storage.table import Table


class _RowCounts(NamedTuple):
    """The numbers of rows that the job reports."""

    added: int  # These were written by this run.
    retried: int  # These had no result, and were scored again by this run.
    errors: int  # These, in the whole output, could not be scored.
    cut: int  # These, in this run, had a text past the model's limit.


def command(
    model: scoring.ModelFile,
    data: scoring.Data,
    out: out_table.Out,
    inputs: options.Inputs = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "--output", metavar="NAME[=COLUMN]", help="An output or an answer. By default all."
        ),
    ] = None,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The columns to copy. By default all.")
    ] = None,
    threshold: Annotated[
        float,
        typer.Option(metavar="P", help="The probability that a label or an object must pass."),
    ] = ScoringOptions.threshold,
    prefix: scoring.Prefix = None,
    long_texts: Annotated[
        str,
        typer.Option(
            metavar="cut|mean|chunks",
            help="Cut a text at the model's limit, pool its windows, or give each window.",
        ),
    ] = ScoringOptions.long_texts,
    candidate_labels: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Let an entailment model choose among these classes."),
    ] = None,
    template: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The hypothesis for a candidate label, which is {}."),
    ] = None,
    pre: scoring.Pre = None,
    errors: scoring.Errors = "raise",
    key: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Add the keys that --out lacks, and commit as it goes."
        ),
    ] = None,
    retry_errors: Annotated[
        bool, typer.Option("--retry-errors", help="With --key, score the failed rows again.")
    ] = False,
    where: scoring.Where = None,
    version: scoring.Version = None,
    format: out_table.Format = None,
    batch_size: scoring.BatchSize = None,
    partitions: scoring.Partitions = None,
    provider: scoring.Provider = None,
    master: options.Master = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Run a model over a table, and write its answers and outputs as new columns."""
    if candidate_labels is not None:
        candidate_labels = options.parse_names(candidate_labels)
    scoring_options = scoring.options_from_flags(locals())
    if retry_errors:
        _check_can_retry(key, overwrite, scoring_options)
    # Spark starts here only for a table in its catalog. Otherwise mistakes are found without it.
    spark = options.start_for_catalog(master, data, out, delta=format == "delta", progress=not key)
    table = tables.opened(spark, data, version)
    out_table.check_apart(spark, table, "--data", out, overwrite)
    copied = _copied_columns(table, columns, key)
    source = scoring.source_facts(table, where)

    # A keyed job keeps other writers out from its first look at the output to its last commit.
    lock = tables.turn(spark, out) if key else nullcontext()
    with lock, scoring.warnings_shown() as warned:
        target = tables.planned(spark, out, format, _save_mode(spark, out, overwrite, key))
        scoring_model = Model(model)
        feeder = scoring_model.make_feeder(table.schema.names, scoring_options)
        chosen = _parse_outputs(outputs, feeder.results)
        begun = target.appends_to
        adds_answers = not begun or same_job.holds_answers(begun, copied, feeder.results)
        new_columns = PredictionColumns.of(
            scoring_model, feeder, chosen, copied, scoring_options, adds_answers=adds_answers
        )
        tolerance = spot_check.tolerance_of(scoring_model.outline, provider)
        new_columns = replace(new_columns, warns_of_cut_texts=False)
        recorded_source = {**source, "inputs": _describe_inputs(feeder), "key": key}
        has_other_model = False
        if begun:
            has_other_model = same_job.has_other_model(begun, new_columns, copied)
            if has_other_model and not spot_check.can_recognise(model, new_columns, tolerance):
                raise same_job.other_model_error(begun.uri)
            same_job.check_same_job(begun, new_columns, recorded_source, copied)
            compared = [name for name in copied if name in (key, *feeder.columns.values())]
            same_job.check_same_types(begun, table, compared)
            arrays = [f.name for f in begun.schema if not isinstance(f.dataType, T.AtomicType)]
            new_columns = new_columns.keeping_arrays(arrays)

        def write(rows: DataFrame, **how: Any) -> None:
            # An existing table keeps its format, which may be one that cannot be asked for.
            write_table(rows, out, format=None if target.table else target.format, **how)

        is_delta = target.format == "delta"
        spark = options.start_spark(master, data, out, delta=is_delta, progress=not key)
        with scoring.chosen_rows(spark, table, where) as df:
            scorer = scoring_model.make_scorer(df, new_columns.plan, scoring_options)
            expressions = new_columns.expressions(df, scorer, recorded_source)
            if key:
                job = KeyedJob(
                    key=key,
                    target=target,
                    source_fingerprint=source["source_fingerprint"],
                    copied=copied,
                    new_columns=new_columns,
                    expressions=expressions,
                    write=write,
                    retries_errors=retry_errors,
                    has_other_model=has_other_model,
                    tolerance=tolerance,
                    tasks=partitions or sessions.cores(spark),
                )
                added, retried, cut = job.run(df)
            else:
                rows = scoring.spread(df, table, partitions)
                write(rows.select(*map(convert.column, copied), *expressions), mode=target.mode)
                retried, cut = 0, count_cut_texts(df, feeder)

        written = tables.opened(spark, out)
        failed = _count_failed_rows(spark, written) if scoring_options.skips_bad_rows else 0
        counts = _RowCounts(added if key else written.rows, retried, failed, cut)
        details = {"model_sha256": scoring_model.sha256, **source, "warnings": warned}
        summary = _summary(written, counts, new_columns)
        output.show(_table_facts(written, counts) | details, as_json, *summary)


def _check_can_retry(key: str | None, overwrite: bool, scoring_options: ScoringOptions) -> None:
    if overwrite:
        raise UserError(
            "--overwrite scores every row again, so it does not go with --retry-errors."
        )
    if not key or not scoring_options.skips_bad_rows:
        raise UserError(
            "--retry-errors needs --key and --errors null, which find and mark the failed rows."
        )


def _save_mode(spark: SparkSession | None, out: str, overwrite: bool, key: str | None) -> str:
    """Return the mode of the first write, or refuse an output that exists and may not change."""
    if overwrite:
        return "overwrite"
    if key:
        return "append"
    if out_table.exists(spark, out):
        raise UserError(
            f"{out} already exists. Pass --overwrite to replace it, or --key to add what it lacks."
        )
    return "error"


def _copied_columns(table: Table, columns: list[str] | None, key: str | None) -> list[str]:
    """Return the columns to copy to the output: those of `--columns`, and always the key."""
    copied = scoring.chosen_columns(table, columns)
    if not key:
        return copied
    same_job.check_key(table, key)
    return copied if key in copied else [key, *copied]


def _parse_outputs(flags: list[str] | None, known: Collection[str]) -> dict[str, str] | None:
    """Turn the `--output` flags into {output: column}, or None if there are none."""
    if not flags:
        return None
    pairs = []
    for flag in flags:
        is_bare_name = flag in known or "=" not in flag  # An output's own name may hold an "=".
        written_out = f"{flag}={flag}" if is_bare_name else flag
        pairs += options.parse_pairs("--output", [written_out], "NAME or NAME=COLUMN")
    if len(dict(pairs)) < len(pairs):
        raise UserError("--output names one output twice, but each gets one column.")
    return dict(pairs)


def _describe_inputs(feeder: Feeder) -> str:
    """Return the column of each input, as the new columns' metadata stores it."""
    return ", ".join(f"{name}={column}" for name, column in feeder.columns.items())


def _count_failed_rows(spark: SparkSession, written: Table) -> int:
    return tables.scan(spark, written).where(convert.column(ERROR_COLUMN).isNotNull()).count()


def _table_facts(written: Table, counts: _RowCounts) -> dict[str, Any]:
    return {
        "table": written.uri,
        "format": written.format,
        "rows": written.rows,
        **counts._asdict(),
        "columns": written.schema.names,
    }


def _summary(written: Table, counts: _RowCounts, new_columns: PredictionColumns) -> Iterator[str]:
    total = f", which now has {written.rows:,}" if counts.added != written.rows else ""
    yield f"Wrote {counts.added:,} rows to {written.uri}{total}: {', '.join(written.schema.names)}"
    if counts.retried:
        yield f"Rows that were scored again: {counts.retried:,}."
    if counts.errors:
        yield (
            f"Rows that could not be scored: {counts.errors:,}. The column {ERROR_COLUMN} says why."
        )
    if line := new_columns.describe_cut_texts(counts.cut):
        yield line
