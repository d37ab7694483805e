"""What `predict` and `evaluate` share: their flags, and the choice of rows."""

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
from ndspark.ml.scoring.options import ScoringOptions
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import named, tables
from ndspark.spark_ext.storage.table import Table

ModelFile = Annotated[
    str, typer.Argument(help="An ONNX model, hf:ORG/NAME, a checkpoint folder or an MLflow URI.")
]
Pre = Annotated[
    str | None, typer.Option(metavar="GRAPH", help="An ONNX graph that runs before the model.")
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

_SMALL_BYTES = 2**25  # for each core. So few bytes are quick to shuffle.
_FEW_ROWS = 16  # for each core. So few rows are not worth it.


def options_from_flags(flags: Mapping[str, Any]) -> ScoringOptions:
    """Group the scoring flags among a command's `locals()`, with `--input` parsed."""
    inputs = options.input_columns(flags["inputs"])
    return ScoringOptions.from_arguments({**flags, "inputs": inputs})


def chosen_columns(table: Table, columns: Sequence[str] | None) -> list[str]:
    """Return the columns that `--columns` names, by default all."""
    names = list(dict.fromkeys(options.names(columns))) or table.schema.names
    for name in names:
        table.column_type(name)  # refuses an unknown one
    return names


def _refusal(where: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0].partition(" SQLSTATE")[0]
    return UserError(f"--where is {where!r}, which Spark refuses: {reason}")


@contextmanager
def chosen_rows(spark: SparkSession, table: Table, where: str | None) -> Iterator[DataFrame]:
    """Yield the rows. A filter can fail when it is parsed, or later, on a row's value."""
    df = tables.scan(spark, table)
    if where is not None:
        try:
            df = df.where(where)
            df.schema  # noqa: B018  (Spark Connect checks an expression only when asked)
        except AnalysisException as error:
            raise _refusal(where, error) from None
    try:
        yield df
    except PySparkException as error:
        if where is None or "== SQL" not in str(error):  # Spark quotes the text that failed
            raise
        raise _refusal(where, error) from None


def cores(spark: SparkSession) -> int:
    """Return the number of tasks that run at once. Spark Connect has no setting that says."""
    tasks = spark.range(100_000).select(F.spark_partition_id().alias("task"))
    return tasks.agg(F.max("task")).collect()[0][0] + 1


def spread(df: DataFrame, table: Table, partitions: int | None) -> DataFrame:
    """Return the table's rows in so many tasks, or by default in enough for every core.

    Spark sizes tasks by bytes and cannot split a row group, so a small table would get one core.
    """
    if partitions:
        return df.repartition(partitions)
    tasks = cores(df.sparkSession)
    if tasks == 1 or len(table.files) >= 4 * tasks or table.rows < _FEW_ROWS * tasks:
        return df
    if _keeps_busy(table, tasks):
        return df
    place = f"place_{uuid.uuid4().hex}"  # the rows keep their order
    placed = df.withColumn(place, F.monotonically_increasing_id())
    return placed.repartitionByRange(tasks, place).sortWithinPartitions(place).drop(place)


def _keeps_busy(table: Table, tasks: int) -> bool:
    if isinstance(table, named.CatalogTable):
        return table.frame.select(F.spark_partition_id()).distinct().count() >= tasks
    sizes = sorted(file.size for file in table.files)
    even = len(sizes) % tasks == 0 and sizes[-1] < 1.2 * sizes[0]
    large = sum(sizes) > _SMALL_BYTES * tasks
    return even or (large and sum(file.footer().num_row_groups for file in table.files) >= tasks)


@contextmanager
def warnings_shown() -> Iterator[list[str]]:
    """Print each warning as one line on stderr, and gather them for the job's JSON."""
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
    """Say which rows were scored. A Parquet table has no version, so its fingerprint stands in."""
    return {
        "source": table.uri,
        "source_version": table.version,
        "source_fingerprint": table.fingerprint,
        "where": where,
    }
