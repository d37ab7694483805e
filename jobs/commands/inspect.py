"""`ndspark inspect`: describe a table or a model."""

from typing import Annotated

import typer

from jobs import options
from jobs.inspect_model import inspect_model
from jobs.inspect_table import inspect_table
from spark_ext import catalog, files
from spark_ext.errors import UserError


def command(
    path: Annotated[str, typer.Argument(metavar="TABLE|MODEL")],
    version: Annotated[int | None, typer.Option(help="A past version of a Delta table.")] = None,
    view: Annotated[str | None, typer.Option(help="Show a model: text, svg or python.")] = None,
    out: Annotated[str | None, typer.Option(help="Write the view to this file.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Describe a table or an ONNX model. It starts no Spark."""
    if catalog.table_format(path) is None:
        raise UserError(f"{path} does not exist.")
    if files.info(path).is_file and not path.lower().endswith(".parquet"):
        if version is not None:
            raise UserError("--version applies to a Delta table, and this is a file.")
        inspect_model(path, view=view, out=out, overwrite=overwrite, as_json=as_json)
    elif view or out or overwrite:
        raise UserError("--view, --out and --overwrite apply to a model, and this is a table.")
    else:
        inspect_table(path, version, as_json)
