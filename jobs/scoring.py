"""What the jobs that run a model over a table share: their flags, and how they read the rows."""

import hashlib
import re
import sys
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ndspark.jobs import options
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import named, sessions, tables
from ndspark.spark_ext.storage.table import Table

ModelFile = Annotated[
    str, typer.Argument(help="An ONNX model, hf:ORG/NAME, a checkpoint folder or an MLflow URI.")
]
Pre = Annotated[
    str | None, typer.Option(metavar="GRAPH", help="An ONNX graph that runs before the model.")
]
Prefix = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Put this before each text, in place of the model's prompt."),
]
Errors = Annotated[
    str, typer.Option(metavar="raise|null", help="End the job at a bad row, or leave it unscored.")
]
Data = Annotated[str, typer.Option(metavar="TABLE", help="A table's folder, or table:NAME.")]
Where = Annotated[str | None, typer.Option(metavar="SQL", help="Take only the rows that match.")]
Version = Annotated[int | None, typer.Option(help="A past version of a Delta table.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Rows in each run of the model.")]
Partitions = Annotated[int | None, typer.Option(min=1, help="Spread the rows over so many tasks.")]
Provider = Annotated[
    str | None, typer.Option(metavar="NAME", help="An onnxruntime execution provider.")
]

_ENOUGH_FILES_PER_CORE = 4  # With so many files, Spark's own tasks keep every core busy.
_MIN_ROWS_PER_CORE = 16  # Fewer rows are not worth a shuffle.
_CHEAP_SHUFFLE_BYTES_PER_CORE = 2**25
_EVEN_SIZE_RATIO = 1.2  # Files count as equally large if they are within this ratio.
# A filter that has a subquery, a function or the time in it may choose other rows in each run.
_CHANGEABLE_FILTER = re.compile(
    r"(?i)\b(?!(and|or|not|in|between)\b)\w+\s*\("
    r"|\b(select|from|table|current_\w+|now|today|yesterday|tomorrow)\b"
)


def options_from_flags(flags: Mapping[str, Any]) -> ScoringOptions:
    """Group the scoring flags among a command's `locals()`, with `--input` parsed."""
    inputs = options.input_columns(flags["inputs"])
    return ScoringOptions.from_arguments({**flags, "inputs": inputs})


def chosen_columns(table: Table, columns: Sequence[str] | None) -> list[str]:
    """Return the columns that `--columns` names, by default all."""
    names = list(dict.fromkeys(options.parse_names(columns))) or table.schema.names
    for name in names:
        table.column_type(name)  # This refuses an unknown column.
    return names


def _where_error(where: str, error: Exception) -> UserError:
    # Spark writes "[CONDITION] The reason. SQLSTATE: 42703; line 1 pos 0;", and then the query's
    # plan or a stack trace on further lines. Only the start helps the user.
    reason = str(error).strip().partition("\n")[0].partition(" SQLSTATE")[0]
    return UserError(f"--where is {where!r}, which Spark refuses: {reason}")


@contextmanager
def chosen_rows(spark: SparkSession, table: Table, where: str | None) -> Iterator[DataFrame]:
    """Yield the rows that `--where` chooses, and turn a failure of that filter into a `UserError`.

    It is a context manager because a filter can fail long after it is parsed, on some row's value.
    """
    df = tables.scan(spark, table)
    if where is not None:
        try:
            df = df.where(where)
            df.schema  # noqa: B018  (Spark Connect checks an expression only when asked)
        except AnalysisException as error:
            raise _where_error(where, error) from None
    try:
        yield df
    except PySparkException as error:
        # Spark quotes the SQL text that failed, and the filter is the job's only SQL text.
        if where is None or "== SQL" not in str(error):
            raise
        raise _where_error(where, error) from None


def spread(df: DataFrame, table: Table, partitions: int | None) -> DataFrame:
    """Return the rows in this many partitions, or by default in enough to use every core.

    Spark sizes tasks by bytes and cannot split a row group, so a small table would get one core.
    The default keeps the rows in their order.
    """
    if partitions:
        return df.repartition(partitions)
    core_count = sessions.cores(df.sparkSession)
    if not _is_worth_shuffling(table, core_count):
        return df
    position = f"position_{uuid.uuid4().hex}"  # No column of the table has this name.
    numbered = df.withColumn(position, F.monotonically_increasing_id())
    shuffled = numbered.repartitionByRange(core_count, position)
    return shuffled.sortWithinPartitions(position).drop(position)


def _is_worth_shuffling(table: Table, core_count: int) -> bool:
    """Say whether the table, as Spark reads it, would leave enough cores idle to pay a shuffle."""
    if core_count == 1 or len(table.files) >= _ENOUGH_FILES_PER_CORE * core_count:
        return False
    if table.rows < _MIN_ROWS_PER_CORE * core_count:
        return False
    if isinstance(table, named.CatalogTable):
        return table.frame.select(F.spark_partition_id()).distinct().count() < core_count
    sizes = sorted(file.size for file in table.files)
    if len(sizes) % core_count == 0 and sizes[-1] < _EVEN_SIZE_RATIO * sizes[0]:
        return False  # Every core gets an equal share of whole files.
    if sum(sizes) <= _CHEAP_SHUFFLE_BYTES_PER_CORE * core_count:
        return True
    row_groups = sum(file.footer().num_row_groups for file in table.files)
    return row_groups < core_count


@contextmanager
def warnings_shown() -> Iterator[list[str]]:
    """Print each `UserWarning` as one line on stderr, and yield a list that collects them."""
    shown: list[str] = []

    def show(message: Warning | str, category: type[Warning], *_: Any) -> None:
        if category is UserWarning:
            shown.append(str(message))
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield shown


def source_facts(table: Table, where: str | None) -> dict[str, Any]:
    """Describe the rows that were scored, for the job's JSON and the new columns' metadata.

    A Parquet table has no version, so only its fingerprint shows whether it has changed since.
    """
    return {
        "source": table.uri,
        "source_version": table.version,
        "source_fingerprint": _fingerprint_of_rows(table, where),
        "where": where,
    }


def _fingerprint_of_rows(table: Table, where: str | None) -> str | None:
    """Return a hash that differs when the rows do, or None if the files do not settle that."""
    if table.format == "view":  # Its rows depend on its query.
        return None
    is_unversioned = table.version is None
    if is_unversioned and isinstance(table, named.CatalogTable) and not table.frame.inputFiles():
        return None  # It may be a database's table, which has no files.
    if where is None:
        return table.fingerprint
    if _CHANGEABLE_FILTER.search(where):
        return None
    return hashlib.sha256(f"{table.fingerprint} {where}".encode()).hexdigest()[:16]
