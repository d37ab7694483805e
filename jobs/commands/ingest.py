"""`ndspark ingest`: read files, or another table, into a table."""

import functools
import re
from typing import Annotated, Any, Literal

import typer
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.jobs import options, output
from ndspark.jobs.sources.detect import SourceFlags, open_source
from ndspark.jobs.sources.parquet import ExistingTable
from ndspark.jobs.sources.source import ROW_NUMBER
from ndspark.spark_ext import convert, write_table
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.spark import named, tables
from ndspark.spark_ext.storage.table import Table
from ndspark.spark_ext.storage.targets import check_names, check_target

_MODES = ("error", "append", "overwrite")
OptionalText = str | None
OptionalList = list[str] | None


def command(
    source: Annotated[
        str,
        typer.Argument(
            help="A .csv, .tsv, .jsonl, .txt, .parquet, .npz, .npy, COCO .json, folder or table."
        ),
    ],
    table: Annotated[str, typer.Argument(help="A folder to write, or table:NAME.")],
    format: Annotated[
        OptionalText, typer.Option(help="parquet or delta. By default the table's.")
    ] = None,
    mode: Annotated[str, typer.Option(help="error, append or overwrite.")] = "error",
    read_as: Annotated[
        OptionalText, typer.Option("--as", help="table or images, if in doubt.")
    ] = None,
    names: Annotated[
        OptionalList, typer.Option(help="The columns of a file with no header: A,B.")
    ] = None,
    delimiter: Annotated[
        OptionalText, typer.Option(help="The character between a CSV's values, or tab.")
    ] = None,
    escape: Annotated[
        Literal['"', "\\", "none"] | None,
        typer.Option(help="What precedes a quote within a value. none: quotes are plain text."),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="The decimal mark of a CSV's numbers.")
    ] = None,
    skip_rows: Annotated[
        int | None, typer.Option(min=0, help="The number of lines above a CSV's header.")
    ] = None,
    id_column: Annotated[
        OptionalText, typer.Option("--id", help="Number the rows in this column.")
    ] = None,
    columns: Annotated[
        OptionalList, typer.Option(help="The columns or arrays to take: A,B.")
    ] = None,
    images: Annotated[
        OptionalText, typer.Option(help="The folder that image paths start from.")
    ] = None,
    path_column: Annotated[OptionalText, typer.Option(help="The CSV's column of paths.")] = None,
    label_column: Annotated[
        OptionalText, typer.Option(help="The column of labels in a CSV or a folder's metadata.")
    ] = None,
    label_names: Annotated[bool, typer.Option("--label-names", help="Labels are names.")] = False,
    embed: Annotated[bool, typer.Option("--embed", help="Store bytes, not URIs.")] = False,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Omit corrupt images.")] = False,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Make a table from CSV, JSON Lines, text, Parquet, NumPy arrays, images or COCO."""
    if mode not in _MODES:
        raise unknown("mode", mode, _MODES)
    if id_column is not None and not id_column.strip():
        raise UserError("--id is empty, expected the name of a new column.")
    target_format = format if named.is_name(table) else check_target(table, format, mode).format
    start_spark = functools.partial(
        options.start_spark, master, table, delta=target_format == "delta", progress=True
    )
    flags = SourceFlags(
        columns=tuple(dict.fromkeys(options.parse_names(columns))),
        names=tuple(options.parse_names(names)),
        delimiter=_parse_delimiter(delimiter),
        escape=escape,
        decimal=decimal,
        skip_rows=skip_rows,
        images=images,
        path_column=path_column,
        label_column=label_column,
        label_names=label_names,
        embed=embed,
        skip_bad=skip_bad,
    )
    # The source is checked before the JVM starts, unless it is a table in Spark's catalog.
    catalog_session = start_spark(source) if named.is_name(source) else None
    reader = open_source(source, read_as, flags, catalog_session, numbered=bool(id_column))
    # Spark itself reads a source that is a table, so the session needs its connectors too.
    spark = start_spark(source) if isinstance(reader, ExistingTable) else start_spark()
    # New class numbers and ids follow from the table, so no other write may come in between.
    with tables.turn(spark, table):
        target = tables.planned(spark, table, format, mode)
        rows = reader.read(spark, target.appends_to)
        df = _select_columns(rows.df, flags.columns)
        if id_column:
            df = _with_id(df, id_column, _next_id(spark, target.appends_to, id_column))
        df = df.drop(ROW_NUMBER)
        write_table(df, table, format=format, mode=mode)
    facts = {
        "table": target.uri,
        "format": target.format,
        "columns": df.columns,
        "rows": rows.count,
        **rows.facts,
        "notes": rows.notes,
    }
    output.show(facts, as_json, *_summary(facts))


def _parse_delimiter(text: str | None) -> str | None:
    if text in ("tab", "\\t"):
        return "\t"
    if text is not None and not (text.isascii() and re.fullmatch(r'[^"\\\r\n\0]', text)):
        raise UserError(
            f"--delimiter is {text!r}. Expected tab, or one ASCII character that is no quote, "
            "backslash or line ending."
        )
    return text


def _select_columns(df: DataFrame, columns: tuple[str, ...]) -> DataFrame:
    """Keep the columns that `--columns` names, or else all, and the rows' numbers."""
    check_names(df.columns)
    if not columns:
        return df
    for name in columns:
        if name not in df.columns:
            raise unknown("column", name, df.drop(ROW_NUMBER).columns)
    kept = [*columns, ROW_NUMBER] if ROW_NUMBER in df.columns else columns
    return df.select(*map(convert.column, kept))


def _next_id(spark: SparkSession, table: Table | None, name: str) -> int:
    """Return the first id for the new rows: one past the largest in the table, if there is one."""
    if table is None:
        return 0
    if table.column_type(name) != T.LongType():
        type_name = table.column_type(name).simpleString()
        raise UserError(f"--id numbers a bigint column, but the table's {name!r} is {type_name}.")
    [(last,)] = tables.scan(spark, table).select(F.max(convert.column(name))).collect()
    return 0 if last is None else int(last) + 1


def _with_id(df: DataFrame, name: str, start: int) -> DataFrame:
    if name.lower() in map(str.lower, df.columns):
        raise UserError(f"the source already has a column {name!r}. Give --id another name.")
    return df.select((F.col(ROW_NUMBER) + start).alias(name), "*")


def _summary(facts: dict[str, Any]) -> list[str]:
    """Return the lines that the command prints without `--json`."""
    lines = [f"Wrote {facts['rows']:,} rows to {facts['table']}: {', '.join(facts['columns'])}"]
    if facts.get("classes"):
        lines.append(f"Classes: {len(facts['classes']):,}")
    if facts.get("ignored"):
        lines.append(f"Ignored files that are not images: {facts['ignored']:,}")
    if facts.get("skipped"):
        lines.append(f"Skipped bad images: {facts['skipped']:,}")
        lines += [f"  {item['reason']}" for item in facts["bad"]]
    return [*lines, *facts["notes"]]
