"""`ndspark export` writes a model with its preprocessing: as ONNX, or for another tool to serve."""

from typing import Annotated

import typer

from ndspark.jobs import inspect_model, options, output, saving
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.hub.sources import export, task_names
from ndspark.ml.publishing.destination import Destination


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="hf:ORG/NAME, which may end in @REVISION, a model's folder, an ONNX file, "
            "or an MLflow models:/ or runs:/ URI.",
        ),
    ],
    out: Annotated[
        str,
        typer.Option(
            metavar=saving.OUT, help="Where to write the model, or its name in MLflow's registry."
        ),
    ],
    format: saving.Format = None,
    task: Annotated[
        str | None,
        typer.Option(
            help=f"One of {', '.join(task_names())}. By default what the model was saved for."
        ),
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="The classes' names, in the order of the output."),
    ] = None,
    preprocessor: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Take the tokeniser or image preprocessing from here."),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Export a model that carries its preprocessing, task and class names."""
    destination = Destination.checked(out, format, overwrite)
    names = None if classes is None else options.parse_names(classes)
    model = export(source, task=task, preprocessor=preprocessor, classes=names)
    facts, summary = inspect_model.describe_with_card(Weights().outline(model))
    written = destination.write(model)
    if destination.format == "onnx":
        facts, summary = inspect_model.with_size(facts, summary, written)
    facts = {"out": written[0], "format": destination.format, "files": written, **facts}
    output.show(facts, as_json, saving.describe(destination, " and ".join(written)), summary)
