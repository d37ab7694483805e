"""`ndspark export` writes a hub model, a checkpoint or an MLflow model as one ONNX file."""

from typing import Annotated

import typer

from ndspark.jobs import inspect_model, options, output
from ndspark.ml import tasks
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.hub import export
from ndspark.spark_ext import files


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="hf:ORG/NAME, which may end in @REVISION, a model's folder, an ONNX file, "
            "or an MLflow models:/ or runs:/ URI.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="FILE", help="The ONNX file to write.")],
    task: Annotated[
        str | None,
        typer.Option(
            help=f"One of {', '.join(tasks.names())}. By default what the model was saved for."
        ),
    ] = None,
    preprocessor: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Take the tokeniser or image preprocessing from here."),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Export a model to ONNX that carries its preprocessing, task and class names."""
    files.check_writable(out, overwrite)
    weights = Weights()  # It holds the large tensors, while the graph is described and saved.
    outline = weights.outline(export(source, task=task, preprocessor=preprocessor))
    facts, summary = inspect_model.describe_with_card(outline)
    written = weights.save(outline, out)
    output.show({"files": written, **facts}, as_json, f"Wrote {' and '.join(written)}", summary)
