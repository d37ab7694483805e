"""`ndspark ingest`: read files, or another table, into a table."""

import functools
import os
import re
from typing import Annotated, Any, Literal

import typer
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.jobs import options, output
from ndspark.jobs.sources.detect import SourceFlags, open_source
from ndspark.jobs.sources.parquet import ExistingTable
from ndspark.jobs.sources.source import ROW_NUMBER
from ndspark.jobs.sources.text.source import TextSource
from ndspark.spark_ext import convert, files, write_table
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.spark import named, sessions, tables
from ndspark.spark_ext.storage.table import Table
from ndspark.spark_ext.storage.targets import WriteTarget, check_names, check_target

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
        OptionalText, typer.Option("--as", metavar="KIND", help="table or images, if in doubt.")
    ] = None,
    names: Annotated[
        OptionalList, typer.Option(metavar="A,B", help="The columns of a file with no header.")
    ] = None,
    delimiter: Annotated[
        OptionalText,
        typer.Option(metavar="CHARACTER", help="The character between a CSV's values, or tab."),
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
        OptionalText, typer.Option("--id", metavar="COLUMN", help="Number the rows in this column.")
    ] = None,
    columns: Annotated[
        OptionalList, typer.Option(metavar="A,B", help="The columns or arrays to take.")
    ] = None,
    images: Annotated[
        OptionalText, typer.Option(metavar="FOLDER", help="The folder that image paths start from.")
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
    facts = None
    if isinstance(reader, TextSource) and _is_local_folder(table, master):
        with tables.turn(None, table):
            target = check_target(table, format, mode)
            if target.format == "parquet" and not target.appends_to:
                facts = _write_locally(reader, target, flags.columns, id_column)
    if facts is None:
        # Spark itself reads a source that is a table, so the session needs its connectors too.
        spark = start_spark(source) if isinstance(reader, ExistingTable) else start_spark()
        # New class numbers and ids follow from the table, so no other write may come in between.
        with tables.turn(spark, table):
            target = tables.planned(spark, table, format, mode)
            rows = reader.read(spark, target.appends_to)
            chosen = _choose_columns(rows.df.columns, flags.columns, id_column)
            values = {name: convert.column(name) for name in chosen}
            if id_column:
                first_id = _next_id(spark, target.appends_to, id_column)
                values[id_column] = (F.col(ROW_NUMBER) + first_id).alias(id_column)
            df = rows.df.select(*values.values())
            write_table(df, table, format=format, mode=mode)
        facts = {"columns": df.columns, "rows": rows.count, **rows.facts, "notes": rows.notes}
    facts = {"table": target.uri, "format": target.format, **facts}
    output.show(facts, as_json, *_summary(facts))


def _is_local_folder(table: str, master: str | None) -> bool:
    """Tell whether a table is a folder on this machine, and no cluster is meant to write it."""
    # Only Spark can tell whether a bare name with a dot is also that of a table in its catalog.
    if named.is_name(table) or ("." in table and "/" not in table) or files.is_remote(table):
        return False
    master = master or os.environ.get("SPARK_REMOTE") or "local"
    return sessions.is_local_master(master) and not sessions.submitted()


def _write_locally(
    reader: TextSource, target: WriteTarget, columns: tuple[str, ...], id_column: str | None
) -> dict[str, Any]:
    """Write a new Parquet table with no JVM, and return what to report of it."""
    rows = reader.read_locally({})
    chosen = _choose_columns(rows.schema.names, columns, id_column)
    rows.write(target, chosen)
    return {"columns": list(chosen), "rows": rows.count, "notes": rows.notes}


def _parse_delimiter(text: str | None) -> str | None:
    if text in ("tab", "\\t"):
        return "\t"
    if text is not None and not (text.isascii() and re.fullmatch(r'[^"\\\r\n\0]', text)):
        raise UserError(
            f"--delimiter is {text!r}. Expected tab, or one ASCII character that is no quote, "
            "backslash or line ending."
        )
    return text


def _choose_columns(
    available: list[str], wanted: tuple[str, ...], id_column: str | None
) -> dict[str, str]:
    """Map each column of the table to the source's. `wanted` is `--columns`, or empty for all."""
    check_names(available)
    names = [name for name in available if name != ROW_NUMBER]
    for name in wanted:
        if name not in names:
            raise unknown("column", name, names)
    chosen = {name: name for name in wanted or names}
    if not id_column:
        return chosen
    if id_column.lower() in map(str.lower, chosen):
        raise UserError(f"the source already has a column {id_column!r}. Give --id another name.")
    return {id_column: ROW_NUMBER, **chosen}


def _next_id(spark: SparkSession, table: Table | None, name: str) -> int:
    """Return the first id for the new rows: one past the largest in the table, if there is one."""
    if table is None:
        return 0
    if table.column_type(name) != T.LongType():
        type_name = table.column_type(name).simpleString()
        raise UserError(f"--id numbers a bigint column, but the table's {name!r} is {type_name}.")
    [(last,)] = tables.scan(spark, table).select(F.max(convert.column(name))).collect()
    return 0 if last is None else int(last) + 1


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
