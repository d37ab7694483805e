"""What `export` and `compress` share about where a model goes."""

from typing import Annotated

import typer

from ndspark.ml.hub.mlflow_origin import import_mlflow
from ndspark.ml.publishing.destination import FORMATS, Destination
from ndspark.spark_ext.redaction import redact

OUT = "FILE|FOLDER|models:/NAME"

Format = Annotated[
    str | None,
    typer.Option(
        metavar="|".join(FORMATS),
        help="One ONNX file, which is the default for a path, or a folder for that library.",
    ),
]


def describe(destination: Destination, written: str) -> str:
    """Return the line that says where a model went."""
    if not destination.is_registry:
        return f"Wrote {written}"
    return f"Registered {written} in {redact(import_mlflow().get_registry_uri())}"
