"""`ndspark loss`: write a loss as an ONNX file, alone or joined to a model."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import numpy as np
import typer

from ndspark.jobs import options, output
from ndspark.ml import losses
from ndspark.ml.graph.model import describe, loading
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.hub.sources import resolve
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unknown

_PREDICTION_DTYPES = ["float16", "float32", "float64"]
_DEFAULT_DTYPE = "float32"
_DEFAULT_RANK = 2
# These are parameters of `attach` that the job passes itself, so `--set` must not.
_RESERVED_KEYWORDS = {"model", "loss", "output", "weighted"}


def _option(metavar: str, help: str, *flags: str, **settings: Any) -> Any:
    """Shorten `typer.Option`, by taking the metavar and the help text by position."""
    return typer.Option(*flags, metavar=metavar, help=help, **settings)


def command(
    name: Annotated[
        str, typer.Argument(help=f"FILE.py:FUNCTION, or one of {', '.join(losses.BUILTIN_NAMES)}.")
    ],
    out: Annotated[str, _option("FILE", "The ONNX file to write.")],
    model: Annotated[str | None, _option("SOURCE", "Join the loss to this model.")] = None,
    scored_output: Annotated[
        str | None, _option("NAME", "The output to score.", "--output")
    ] = None,
    reduction: Annotated[str | None, _option("none|sum|mean", "By default the mean.")] = None,
    weighted: Annotated[bool, typer.Option("--weighted", help="Add an input `weight`.")] = False,
    settings: Annotated[
        list[str] | None, _option("KEYWORD=VALUE", "A keyword of the loss.", "--set")
    ] = None,
    label_dtype: Annotated[str | None, _option("DTYPE", "int64 for class numbers.")] = None,
    prediction: Annotated[
        str | None, _option("PARAMETER", "Takes the prediction. By default the first.")
    ] = None,
    dtype: Annotated[str | None, _option("TYPE", "With no model: by default float32.")] = None,
    rank: Annotated[int | None, _option("N", "With no model: by default 2.", min=1)] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a loss as an ONNX graph, from a prediction or a model's inputs, and labels."""
    if model and (dtype or rank):
        raise UserError("--dtype and --rank apply without --model, whose output decides both.")
    if scored_output and not model:
        raise UserError("--output names an output of --model, which was not given.")
    files.check_writable(out, overwrite)
    keywords = _parse_settings(settings)
    keywords["weighted"] = weighted
    flags = {"reduction": reduction, "label": label_dtype, "prediction": prediction}
    keywords.update({keyword: value for keyword, value in flags.items() if value})

    # What the user's code prints must not get mixed with the job's result on stdout.
    with redirect_stdout(sys.stderr):
        loss = _load_loss(name)
        if model:
            graph = losses.attach(resolve(model), loss, output=scored_output, **keywords)
        else:
            graph = losses.graph_for(loss, _prediction_type(dtype, rank), **keywords)
    loading.save_model(graph, out)
    facts = {"files": [out], **describe.describe(graph)}
    output.show(facts, as_json, f"Wrote {out}", describe.summary(graph))


def _parse_settings(settings: list[str] | None) -> dict[str, Any]:
    """Return the loss's keywords from the `--set KEYWORD=VALUE` flags."""
    pairs = options.parse_pairs("--set", settings, "KEYWORD=VALUE")
    keywords = {keyword: options.parse_value(text) for keyword, text in pairs}
    if reserved := keywords.keys() & _RESERVED_KEYWORDS:
        raise UserError(f"--set takes keywords of the loss, and {min(reserved)} is the job's own.")
    return keywords


def _load_loss(name: str) -> losses.Loss:
    """Return a built-in name as it is, or run the user's file and take the function from it."""
    if ":" in name or name.endswith(".py"):
        return options.load_function(name)
    return name


def _prediction_type(dtype: str | None, rank: int | None) -> Port:
    """Return the type of the prediction when no model gives it. Each axis may have any size."""
    if dtype is None:
        dtype = _DEFAULT_DTYPE
    if rank is None:
        rank = _DEFAULT_RANK
    if dtype not in _PREDICTION_DTYPES:
        raise unknown("dtype", dtype, _PREDICTION_DTYPES)
    row_dims = (None,) * (rank - 1)
    return Port("", np.dtype(dtype), ("N", *row_dims))
