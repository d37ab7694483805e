"""`ndspark predict` writes a table's rows, with a model's outputs beside them, as a new table."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import typer
from pyspark.sql import DataFrame, SparkSession

from ndspark.jobs import options, output, resuming, scoring
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.scoring.cut_texts import count_cut_texts
from ndspark.ml.scoring.predictions import ERROR_COLUMN, PredictionColumns
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext import convert, files, write_table
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import named, saving, tables
from ndspark.spark_ext.storage.catalog import table_format
from ndspark.spark_ext.storage.table import Table
from ndspark.spark_ext.storage.targets import WriteTarget


class _RowCounts(NamedTuple):
    """The numbers of rows that the job reports."""

    added: int  # These were written by this run.
    errors: int  # These, in the whole output, could not be scored.
    cut: int  # These, in this run, had a text past the model's limit.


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
    # Spark starts here only for a table in its catalog. Otherwise mistakes are found without it.
    spark = options.start_for_catalog(master, data, out, delta=format == "delta", progress=not key)
    table = tables.opened(spark, data, version)
    _check_tables_apart(spark, table, out, overwrite)
    target = tables.planned(spark, out, format, _save_mode(spark, out, overwrite, key))
    copied = _copied_columns(table, columns, key)
    source = scoring.source_facts(table, where)

    with scoring.warnings_shown() as warned:
        scoring_model = Model(model)
        feeder = scoring_model.make_feeder(table.schema.names, scoring_options)
        chosen = _parse_outputs(outputs, feeder.results)
        new_columns = PredictionColumns.of(scoring_model, feeder, chosen, copied, scoring_options)
        new_columns = replace(new_columns, warns_of_cut_texts=False)
        recorded_source = {**source, "inputs": _describe_inputs(feeder)}
        if target.appends_to:
            resuming.check_same_job(target.appends_to, new_columns, recorded_source, copied)
        rows_before = target.appends_to.rows if target.appends_to else 0

        is_delta = target.format == "delta"
        spark = options.start_spark(master, data, out, delta=is_delta, progress=not key)
        with scoring.chosen_rows(spark, table, where) as df:
            scorer = scoring_model.make_scorer(df, new_columns.plan, scoring_options)
            expressions = new_columns.expressions(df, scorer, recorded_source)

            def score_and_write(rows: DataFrame, mode: str) -> None:
                scored = rows.select(*map(convert.column, copied), *expressions)
                # An existing table keeps its format, which may be one that cannot be asked for.
                write_table(scored, out, format=None if target.table else target.format, mode=mode)

            if key:
                added, cut = _add_missing_keys(df, key, target, feeder, partitions, score_and_write)
            else:
                score_and_write(scoring.spread(df, table, partitions), target.mode)
                cut = count_cut_texts(df, feeder)

    written = tables.opened(spark, out)
    if key:
        resuming.check_count(written, rows_before + added)
    else:
        added = written.rows
    failed = _count_failed_rows(spark, written) if scoring_options.skips_bad_rows else 0
    counts = _RowCounts(added, failed, cut)
    details = {"model_sha256": scoring_model.sha256, **source, "warnings": warned}
    output.show(_table_facts(written, counts) | details, as_json, *_summary(written, counts))


def _check_tables_apart(spark: SparkSession | None, data: Table, out: str, overwrite: bool) -> None:
    """Refuse an output that would change the table that is being read."""
    data_folder, out_folder = _folder_of(spark, data.uri), _folder_of(spark, out)
    if data_folder.startswith(out_folder) or out_folder.startswith(data_folder):
        raise UserError("--out and --data are one table, or one holds the other. Write elsewhere.")
    if overwrite and isinstance(data, named.CatalogTable):
        read_files = data.input_files()  # It may be a view, whose files can be anywhere.
        if any(file.startswith(out_folder) for file in read_files):
            raise UserError(f"{data.uri} reads the files of --out, {out}. Write elsewhere.")


def _folder_of(spark: SparkSession | None, uri: str) -> str:
    """Return where a table is, with a final slash. One that has no folder goes by its name."""
    if spark and named.is_name(uri):
        location = saving.folder_of(spark, uri) or getattr(named.find(spark, uri), "uri", uri)
    else:
        location = files.normalize(uri)
    return f"{location}/"


def _save_mode(spark: SparkSession | None, out: str, overwrite: bool, key: str | None) -> str:
    """Return the mode of the first write, or refuse an output that exists and may not change."""
    if overwrite:
        return "overwrite"
    if key:
        return "append"
    if _table_exists(spark, out):
        raise UserError(
            f"{out} already exists. Pass --overwrite to replace it, or --key to add what it lacks."
        )
    return "error"


def _table_exists(spark: SparkSession | None, uri: str) -> bool:
    if spark and named.is_name(uri):
        return spark.catalog.tableExists(named.sql(named.parse(uri)))
    return bool(table_format(uri) and files.walk(uri))


def _copied_columns(table: Table, columns: list[str] | None, key: str | None) -> list[str]:
    """Return the columns to copy to the output: those of `--columns`, and always the key."""
    copied = scoring.chosen_columns(table, columns)
    if not key:
        return copied
    resuming.check_key(table, key)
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


def _add_missing_keys(
    df: DataFrame,
    key: str,
    target: WriteTarget,
    feeder: Feeder,
    partitions: int | None,
    score_and_write: Callable[[DataFrame, str], None],
) -> tuple[int, int]:
    """Score the rows that the output lacks. Return their number, and how many had a text cut."""
    spark = df.sparkSession
    done = tables.scan(spark, target.appends_to) if target.appends_to else None
    remaining = resuming.RemainingRows(df, key, done)
    cut = count_cut_texts(remaining.rows(), feeder)
    if remaining.count or done is None:  # A new table is written even if it has no rows.
        remaining.write_in_rounds(score_and_write, target.mode, partitions or scoring.cores(spark))
    return remaining.count, cut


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


def _summary(written: Table, counts: _RowCounts) -> Iterator[str]:
    total = f", which now has {written.rows:,}" if counts.added != written.rows else ""
    yield f"Wrote {counts.added:,} rows to {written.uri}{total}: {', '.join(written.schema.names)}"
    if counts.errors:
        yield (
            f"Rows that could not be scored: {counts.errors:,}. The column {ERROR_COLUMN} says why."
        )
    if counts.cut:
        yield f"Texts cut at the model's limit: {counts.cut:,}."
