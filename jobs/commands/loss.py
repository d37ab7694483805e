"""`ndspark loss`: write a loss as an ONNX file, alone or joined to a model."""

import ast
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


def _function(name: str) -> losses.Loss:
    """Return a built-in name as it is, or run the user's file and take the function from it."""
    return options.load_function(name) if ":" in name or name.endswith(".py") else name


def _value(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def _prediction(dtype: str | None, rank: int | None) -> Port:
    choices = ["float16", "float32", "float64"]
    if dtype not in (None, *choices):
        raise unknown("dtype", str(dtype), choices)
    return Port("", np.dtype(dtype or "float32"), ("N", *[None] * ((rank or 2) - 1)))


def _option(metavar: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **more)


def command(
    name: Annotated[
        str, typer.Argument(help=f"FILE.py:FUNCTION, or one of {', '.join(losses.NAMES)}.")
    ],
    out: Annotated[str, _option("FILE", "The ONNX file to write.")],
    model: Annotated[str | None, _option("SOURCE", "Join the loss to this model.")] = None,
    scored: Annotated[str | None, _option("NAME", "The output to score.", "--output")] = None,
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
    if scored and not model:
        raise UserError("--output names an output of --model, which was not given.")
    files.check_free(out, overwrite)
    keywords = {k: _value(v) for k, v in options.pairs("--set", settings, "KEYWORD=VALUE")}
    given = {"reduction": reduction, "label": label_dtype, "prediction": prediction}
    if taken := keywords.keys() & {"model", "loss", "output", "weighted"}:
        raise UserError(f"--set takes keywords of the loss, and {min(taken)} is the job's own.")
    keywords |= {key: value for key, value in given.items() if value} | {"weighted": weighted}
    with redirect_stdout(sys.stderr):  # what the user's code prints is no part of the result
        loss = _function(name)
        if model:
            graph = losses.attach(resolve(model), loss, output=scored, **keywords)
        else:
            graph = losses.graph_for(loss, _prediction(dtype, rank), **keywords)
    loading.save_model(graph, out)
    facts = {"files": [out], **describe.describe(graph)}
    output.show(facts, as_json, f"Wrote {out}", describe.summary(graph))
