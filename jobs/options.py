"""Flags that several jobs share, and how they become a Spark session or a mapping."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from spark_ext import files
from spark_ext.errors import UserError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

Master = Annotated[
    str | None,
    typer.Option(help="Spark master, or sc://HOST for Spark Connect. By default all local cores."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="[NAME=]COLUMN", help="The column for a model input."),
]


def pairs(flag: str, values: Sequence[str] | None, form: str) -> list[tuple[str, str]]:
    """Split each `LEFT=RIGHT` at its last equals sign. `form` words the expected form."""
    result = []
    for value in values or ():
        left, _, right = value.rpartition("=")
        if not left or not right:
            raise UserError(f"{flag} is {value!r}, expected {form}.")
        result.append((left, right))
    return result


def input_columns(values: Sequence[str] | None) -> dict[str, str] | str | None:
    """Turn `--input` flags into `inputs`: a mapping, or one column for a model with one input."""
    if not values:
        return None
    if len(values) == 1 and "=" not in values[0]:
        return values[0]
    return dict(pairs("--input", values, "NAME=COLUMN, as there are several"))


def start_spark(master: str | None, *tables: str, delta: bool = False) -> "SparkSession":
    """Start a session with the Delta and S3 support that these tables or sources need."""
    from spark_ext import catalog, session

    delta = delta or any(catalog.table_format(table) == "delta" for table in tables)
    quiet = {"spark.log.level": "OFF", "spark.ui.showConsoleProgress": "false"}
    return session(master, quiet, delta=delta, s3=any(map(files.is_s3, tables)))
