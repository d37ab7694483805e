"""What `predict` and `evaluate` share: their flags, and the choice of rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession

from jobs import options
from spark_ext import tables
from spark_ext.catalog import Table
from spark_ext.errors import UserError

ModelFile = Annotated[str, typer.Argument(help="The ONNX model.")]
Data = Annotated[str, typer.Option(metavar="TABLE", help="The table to score.")]
Where = Annotated[str | None, typer.Option(metavar="SQL", help="Take only the rows that match.")]
Version = Annotated[int | None, typer.Option(help="A past version of a Delta table.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Rows in each run of the model.")]
Partitions = Annotated[int | None, typer.Option(min=1, help="Spread the rows over so many tasks.")]
Provider = Annotated[
    str | None, typer.Option(metavar="NAME", help="An onnxruntime execution provider.")
]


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
def chosen_rows(
    spark: SparkSession, table: Table, where: str | None, partitions: int | None
) -> Iterator[DataFrame]:
    """Yield the rows. A filter can fail when it is parsed, or later, on a row's value."""
    df = tables.scan(spark, table)
    if where is not None:
        try:
            df = df.where(where)
            df.schema  # noqa: B018  (Spark Connect checks an expression only when asked)
        except AnalysisException as error:
            raise _refusal(where, error) from None
    try:
        yield df.repartition(partitions) if partitions else df
    except PySparkException as error:
        if where is None or "== SQL" not in str(error):  # Spark quotes the text that failed
            raise
        raise _refusal(where, error) from None


def source_facts(table: Table, where: str | None) -> dict[str, Any]:
    """Say which rows were scored. A Parquet table has no version, so its fingerprint stands in."""
    return {
        "source": table.uri,
        "source_version": table.version,
        "source_fingerprint": table.fingerprint,
        "where": where,
    }
