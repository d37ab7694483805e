"""Flags that several jobs share, and helpers that parse them and start Spark for them."""

import ast
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from pyspark.sql import SparkSession

from ndspark.jobs import jvm_output
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.spark import connectors, named, sessions
from ndspark.spark_ext.storage import catalog

Master = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="Spark master, or sc://HOST for Spark Connect. By default all local cores.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="[NAME=]COLUMN", help="The column for a model input."),
]


def parse_pairs(flag: str, values: Sequence[str] | None, form: str) -> list[tuple[str, str]]:
    """Split each `LEFT=RIGHT` at its last equals sign. An error shows `form` as the example."""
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
    return dict(parse_pairs("--input", values, "NAME=COLUMN, as there are several"))


def parse_names(values: Sequence[str] | None) -> list[str]:
    """Return the names from a flag that may be repeated, and may hold several between commas."""
    parts = ",".join(values or ()).split(",")
    return [part.strip() for part in parts if part.strip()]


def parse_value(text: str) -> Any:
    """Read the value of a `--set`: `true`, `false` or a Python literal. Other text stays text."""
    if text in ("true", "false"):
        return text == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def load_function(name: str) -> Callable[..., Any]:
    """Run the user's file and take a function from it, given as `FILE.py:FUNCTION`."""
    location, _, function = name.rpartition(":")
    if not location:
        raise UserError(f"{name} names no function. Write {name}:FUNCTION.")
    path = Path(files.normalize(location))
    if not path.is_file():
        raise UserError(f"{location} is not a local file.")
    sys.path.insert(0, str(path.parent))  # The file may import its neighbours, as a script can.
    try:
        namespace = runpy.run_path(str(path), run_name=f"user_{path.stem}")
    except Exception as error:  # The file is the user's, and may raise anything.
        raise UserError(f"cannot run {location}: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(str(path.parent))
    functions = {key: value for key, value in namespace.items() if callable(value)}
    if function not in functions:
        raise unknown(f"function in {location}", function, functions)
    return functions[function]


def start_spark(
    master: str | None,
    *tables: str,
    delta: bool = False,
    progress: bool = False,
    light: bool = False,
) -> SparkSession:
    """Start a session with the jars and the catalog that these tables need.

    `progress` shows Spark's own bar, for a job that has none of its own. A `light` job does its
    work in Python, so the JVM's optimising compiler would take more time than it gives back.
    """
    paths = [table for table in tables if not named.is_name(table)]
    is_connect = (master or "").startswith("sc://")
    features = {} if is_connect else named.session_options(*tables)
    if delta or any(catalog.table_format(path) == "delta" for path in paths):
        features["delta"] = True
    starts_a_session = not SparkSession.getActiveSession() and not is_connect
    conf = _job_settings(master, progress=progress, light=light) if starts_a_session else {}
    with jvm_output.hide_startup():
        return sessions.session(master, conf, **features, **connectors.needed(*paths))


def _job_settings(master: str | None, *, progress: bool, light: bool) -> dict[str, object]:
    """Return the settings for a session that the job itself starts."""
    conf: dict[str, object] = {"spark.ui.showConsoleProgress": str(progress).lower()}
    if sessions.submitted():  # The user's own spark-submit options decide the rest.
        return conf
    if sessions.is_local_master(master or "local"):
        # A failure comes back as an exception. On a cluster, Spark's warnings say more.
        conf["spark.log.level"] = "OFF"
        conf["spark.ui.enabled"] = "false"
        conf["spark.databricks.delta.snapshotPartitions"] = os.cpu_count()  # The default is 50.
    if light:
        conf["spark.driver.defaultJavaOptions"] = "-XX:TieredStopAtLevel=1"
    return conf


def start_for_catalog(master: str | None, *tables: str, **options: bool) -> SparkSession | None:
    """Start Spark if any of the tables is in its catalog, and otherwise return None.

    A table at a path can be checked without Spark, so a mistake there is reported sooner.
    """
    if any(map(named.is_name, tables)):
        return start_spark(master, *tables, **options)
    return None
