"""`ndspark inspect`: describe a table or a model."""

from typing import Annotated

import typer

from ndspark.jobs import options
from ndspark.jobs.inspect_model import inspect_model
from ndspark.jobs.inspect_table import inspect_table
from ndspark.ml.hub import origins
from ndspark.ml.hub.sources import resolve
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import named
from ndspark.spark_ext.storage import catalog


def command(
    path: Annotated[
        str, typer.Argument(metavar="TABLE|MODEL", help="A table's folder, table:NAME, or a model.")
    ],
    version: Annotated[int | None, typer.Option(help="A past version of a Delta table.")] = None,
    view: Annotated[str | None, typer.Option(help="Show a model: text, svg or python.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the view to this file.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Describe a table, or any model that `export` takes. Only table:NAME starts Spark."""
    if _is_model(path):
        if version is not None:
            raise UserError("--version applies to a Delta table, and this is a model.")
        inspect_model(str(resolve(path)), view=view, out=out, overwrite=overwrite, as_json=as_json)
    elif view or out or overwrite:
        raise UserError("--view, --out and --overwrite apply to a model, and this is a table.")
    else:
        inspect_table(path, version, as_json)


def _is_model(path: str) -> bool:
    """Tell a model from a table, or refuse a path at which there is neither."""
    if named.is_name(path):
        return False
    if origins.names_model(path):
        return True
    if catalog.table_format(path) is None:
        raise UserError(f"{path} does not exist.")
    return files.info(path).is_file and not path.lower().endswith(".parquet")
