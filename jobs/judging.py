"""What the `evaluate` and `compare` jobs share: their flags, their run, and how they print."""

import ast
import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from ndspark.jobs import options, scoring
from ndspark.ml.evaluation import page, running
from ndspark.ml.evaluation.findings import Findings
from ndspark.ml.evaluation.trial import Trial
from ndspark.ml.html_page import TableCell
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import tables
from ndspark.spark_ext.storage.table import Table

_METRICS = (
    "By default that of the model's task, or accuracy. Also top5, f1, precision, recall, auc, "
    "average_precision, ece, confusion, map, map50, map75, miou, dice, pixel_accuracy, entity_f1, "
    "perplexity, spearman, pearson, r2, a loss by name, as FILE.onnx or as FILE.py:FUNCTION, or "
    "an output to average."
)
_MOST_ROWS = 30  # of a table in the terminal
_COLOURS = {"worse": "bold red", "within": "green", "uncertain": "yellow", "": ""}

Label = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The true classes, values or annotations.")
]
Metrics = Annotated[
    list[str] | None, typer.Option("--metric", "--metrics", metavar="A,B", help=_METRICS)
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting of a metric, such as ignore=255."),
]
Output = Annotated[
    str | None, typer.Option("--output", metavar="NAME", help="The output to score.")
]
Columns = Annotated[
    list[str] | None, typer.Option(metavar="A,B", help="The columns that inputs may take.")
]
By = Annotated[str | None, typer.Option(metavar="COLUMN", help="Judge each of its values apart.")]
Report = Annotated[str | None, typer.Option(metavar="FILE.html", help="Write a page to look at.")]


def metrics(names: Sequence[str] | None) -> dict[str, Any] | None:
    return {
        name: options.load_function(name) if re.search(r"\.py(:|$)", name) else name
        for name in options.names(names)
    } or None


def settings(values: Sequence[str] | None) -> dict[str, Any]:
    found = {}
    for value in values or ():
        key, _, text = value.partition("=")
        if not key or not text or key in found:
            raise UserError(f"--set is {value!r}, expected KEY=VALUE, and each key once.")
        found[key] = text if key in ("output", "boxes", "scores", "labels") else _value(text)
    return found


def _value(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def check_report(path: str | None) -> None:
    """A page replaces an earlier one, as CI needs, so it must not have another file's name."""
    if path is None:
        return
    if not path.lower().endswith((".html", ".htm")):
        raise UserError(f"--report is {path!r}, expected a file whose name ends in .html.")
    files.check_free(path, overwrite=True)


def write_report(path: str | None, result: Any) -> None:
    if path is not None:
        files.write_bytes(path, result._repr_html_().encode("utf-8", "replace"))


@contextmanager
def quiet() -> Iterator[list[str]]:
    """Yield the warnings. What a user's loss prints is no part of the result."""
    with redirect_stdout(sys.stderr), scoring.warnings_shown() as warned:
        yield warned


def open_data(data: str, version: int | None, master: str | None) -> Table:
    return tables.opened(options.start_for_catalog(master, data, progress=True), data, version)


def run(
    trial: Trial, table: Table, master: str | None, where: str | None, partitions: int | None
) -> Findings:
    spark = options.start_spark(master, table.uri, progress=True)
    with scoring.chosen_rows(spark, table, where) as df:
        whole = tables.scan(spark, table) if where else None
        return running.run(trial, df, whole, scoring.spread(df, table, partitions))


def as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so those are written as text."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def shown(table: page.Table) -> RichTable:
    more = len(table.rows) - _MOST_ROWS
    caption = Text(f"and {more:,} more, in --json and --report") if more > 0 else None
    drawn = RichTable(box=box.SIMPLE_HEAD, caption=caption, pad_edge=False)
    for index, name in enumerate(table.header):
        drawn.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in table.rows[:_MOST_ROWS]:
        texts = (f"{cell.text} ({cell.note})" if cell.note else cell.text for cell in row)
        drawn.add_row(*(Text(t, _COLOURS[c.css_class]) for t, c in zip(texts, row, strict=True)))
    return drawn


def matrix(cells: Sequence[Sequence[Any]], classes: Sequence[Any], title: str) -> RichTable | str:
    if len(classes) > 12:
        return f"{title}: {len(classes):,} classes, in --json and --report"
    names, several = list(map(page.slice_name, classes)), isinstance(cells[0][0], list)
    if several:
        cells = [[*first, *second] for first, second in cells]
    header = ["true no", "false yes", "false no", "true yes"] if several else names
    rows = [[name, *map(str, row)] for name, row in zip(names, cells, strict=True)]
    return shown(page.Table("", [title, *header], [list(map(TableCell, row)) for row in rows]))
