"""What the `evaluate` and `compare` jobs share: their flags, their run, and how they print."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer
from pyspark.sql import SparkSession
from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from ndspark.jobs import options, scoring
from ndspark.ml import wording
from ndspark.ml.evaluation.comparison import Comparison
from ndspark.ml.evaluation.evaluation import Evaluation
from ndspark.ml.evaluation.formatting import format_name
from ndspark.ml.evaluation.options import EvaluationOptions
from ndspark.ml.evaluation.plan import EvaluationPlan
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.running import run_evaluation
from ndspark.ml.evaluation.search.running import CorpusRows
from ndspark.ml.evaluation.search_options import SearchOptions
from ndspark.ml.evaluation.tables import ResultTable
from ndspark.ml.html_page import TableCell
from ndspark.ml.metrics.settings import BOX_OUTPUT_SETTINGS
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import tables
from ndspark.spark_ext.storage.table import Table

_METRICS_HELP = (
    "By default that of the model's task, or accuracy. Also top5, f1, precision, recall, auc, "
    "average_precision, ece, confusion, map, map50, map75, miou, dice, pixel_accuracy, entity_f1, "
    "perplexity, spearman, pearson, r2, ndcg@K, mrr@K, recall@K, a loss by name, as FILE.onnx or "
    "as FILE.py:FUNCTION, or an output to average."
)

# The terminal shows no more than these. The JSON and the page have the rest.
_MAX_TABLE_ROWS = 30
_MAX_MATRIX_CLASSES = 12
_STATUS_COLOURS = {"worse": "bold red", "within": "green", "uncertain": "yellow", "": ""}

Label = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The true classes, values or annotations.")
]
Metrics = Annotated[
    list[str] | None, typer.Option("--metric", "--metrics", metavar="A,B", help=_METRICS_HELP)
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
Corpus = Annotated[
    str | None, typer.Option(metavar="TABLE", help="The documents to search for each row in.")
]
CorpusKey = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The documents' keys, which the labels list.")
]
CorpusInput = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The column of the corpus to embed.")
]
CorpusPrefix = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Put this before each document.")
]
QueryKey = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="Rank the rows that share its value.")
]
Report = Annotated[str | None, typer.Option(metavar="FILE.html", help="Write a page to look at.")]


def options_from_flags(flags: Mapping[str, Any], table: Table) -> EvaluationOptions:
    """Parse the flags that the two commands share, from a command's `locals()`.

    The corpus is opened as a table, which has a schema to plan with before Spark starts.
    """
    corpus = flags["corpus"]
    if corpus is not None:
        corpus = open_table(corpus, None, flags["master"], flags["data"])
    return EvaluationOptions(
        scoring=scoring.options_from_flags(flags),
        search=SearchOptions.from_arguments({**flags, "corpus": corpus}),
        label=flags["label"],
        metrics=metrics(flags["metrics"]),
        output=flags["output_name"],
        by=flags["by"],
        settings=settings(flags["settings"]),
        columns=scoring.chosen_columns(table, flags["columns"]),
    )


def metrics(flags: Sequence[str] | None) -> dict[str, Any] | None:
    """Return each `--metric` under its own text. `FILE.py:FUNCTION` becomes that function."""
    by_name = {}
    for name in options.parse_names(flags):
        is_function = re.search(r"\.py(:|$)", name)
        by_name[name] = options.load_function(name) if is_function else name
    return by_name or None


def settings(flags: Sequence[str] | None) -> dict[str, Any]:
    """Return the value of each `--set KEY=VALUE` under its key."""
    by_key = {}
    for flag in flags or ():
        key, _, text = flag.partition("=")
        if not key or not text or key in by_key:
            raise UserError(f"--set is {flag!r}, expected KEY=VALUE, and each key once.")
        names_an_output = key in ("output", *BOX_OUTPUT_SETTINGS)  # Such a name may be digits.
        by_key[key] = text if names_an_output else options.parse_value(text)
    return by_key


def check_report_path(path: str | None) -> None:
    """Refuse a path that is not an HTML file's, since a page replaces whatever is there."""
    if path is None:
        return
    if not path.lower().endswith((".html", ".htm")):
        raise UserError(f"--report is {path!r}, expected a file whose name ends in .html.")
    files.check_writable(path, overwrite=True)


def write_report(path: str | None, result: Evaluation | Comparison) -> None:
    if path is not None:
        files.write_bytes(path, result._repr_html_().encode("utf-8", "replace"))


@contextmanager
def messages_to_stderr() -> Iterator[list[str]]:
    """Keep warnings, and what a user's loss prints, out of the result. Yield the warnings."""
    with redirect_stdout(sys.stderr), scoring.warnings_shown() as warnings:
        yield warnings


def open_table(
    data: str, version: int | None, master: str | None, other: str | None = None
) -> Table:
    """Open a table. Spark is started only if it, or the job's `other` one, is in its catalog."""
    names = [data] if other is None else [data, other]
    return tables.opened(options.start_for_catalog(master, *names, progress=True), data, version)


def run_on_table(
    plan: EvaluationPlan,
    table: Table,
    master: str | None,
    where: str | None,
    partitions: int | None,
) -> EvaluationResults:
    """Start Spark, and evaluate the rows of the table that `where` selects."""
    documents: Table | None = plan.options.search.corpus
    uris = [table.uri] if documents is None else [table.uri, documents.uri]
    spark = options.start_spark(master, *uris, progress=True)
    corpus = None if documents is None else _read_corpus(spark, documents, partitions)
    with scoring.chosen_rows(spark, table, where) as df:
        unfiltered = tables.scan(spark, table) if where else None
        repartitioned = scoring.spread(df, table, partitions)
        name = wording.data_name(table.uri, version=table.version, where=where)
        return run_evaluation(
            plan, df, unfiltered=unfiltered, repartitioned=repartitioned, table=name, corpus=corpus
        )


def _read_corpus(spark: SparkSession, table: Table, partitions: int | None) -> CorpusRows:
    df = tables.scan(spark, table)
    name = wording.data_name(table.uri, version=table.version)
    return CorpusRows(df, scoring.spread(df, table, partitions), name)


def terminal_table(table: ResultTable) -> RichTable:
    """Draw a table for the terminal. Its cells are `Text`, so that data is never read as markup."""
    hidden = len(table.rows) - _MAX_TABLE_ROWS
    caption = Text(f"and {hidden:,} more, in --json and --report") if hidden > 0 else None
    drawn = RichTable(box=box.SIMPLE_HEAD, caption=caption, pad_edge=False)
    for index, name in enumerate(table.header):
        drawn.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in table.rows[:_MAX_TABLE_ROWS]:
        drawn.add_row(*map(_terminal_cell, row))
    return drawn


def _terminal_cell(cell: TableCell) -> Text:
    text = f"{cell.text} ({cell.note})" if cell.note else cell.text
    return Text(text, _STATUS_COLOURS[cell.css_class])


def terminal_matrix(
    matrix: Sequence[Sequence[Any]], classes: Sequence[Any], title: str
) -> RichTable | str:
    """Draw a confusion matrix. A multi-label model's 2 × 2 matrix for each class becomes a row."""
    if len(classes) > _MAX_MATRIX_CLASSES:
        return f"{title}: {len(classes):,} classes, in --json and --report"
    names = [format_name(name) for name in classes]
    header = names
    is_multi_label = isinstance(matrix[0][0], list)
    if is_multi_label:
        header = ["true no", "false yes", "false no", "true yes"]
        matrix = [[*negatives, *positives] for negatives, positives in matrix]
    rows = [
        [TableCell(name), *(TableCell(str(count)) for count in counts)]
        for name, counts in zip(names, matrix, strict=True)
    ]
    return terminal_table(ResultTable("", [title, *header], rows))
