"""Where a model is to go and in which format: checked before a job, and written after it."""

import os
from dataclasses import dataclass
from functools import partial

import onnx
from pyarrow import fs

from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.hub.mlflow_origin import import_mlflow
from ndspark.ml.hub.sources import export
from ndspark.ml.publishing import folders, mlflow_folder, registry, sentence_folder
from ndspark.ml.publishing.registry import RunRecord
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unknown

FORMATS = ("onnx", "sentence-transformers", "mlflow")

# Each of these modules has a function `check`, for a model's outline, and a function `write`.
_FOLDER_FORMATS = {"sentence-transformers": sentence_folder, "mlflow": mlflow_folder}


def save(
    model: loading.ModelSource,
    out: files.Location,
    *,
    format: str | None = None,
    overwrite: bool = False,
) -> str:
    """Write a model with its preprocessing, for serving, and return where it now is.

    `model` is an ONNX model or any other source that `export` takes. `format` is "onnx" for one
    file, or "sentence-transformers" or "mlflow" for a folder. With `out="models:/NAME"`, it is
    registered in MLflow as a new version, whose URI is returned.

    `overwrite` replaces a file, or a folder that holds only what ndspark wrote.
    """
    destination = Destination.checked(out, format, overwrite)
    return destination.write(export(model))[0]


@dataclass(frozen=True)
class Destination:
    """A file, a folder or a name in MLflow's registry, with one of the `FORMATS`."""

    out: str
    format: str
    overwrite: bool

    @classmethod
    def checked(cls, out: files.Location, format: str | None, overwrite: bool) -> "Destination":
        """Return the destination, or refuse it if no model could be written there."""
        out = os.fspath(out)
        if format not in (None, *FORMATS):
            raise unknown("format", str(format), FORMATS)
        if out.startswith(("runs:/", "hf:")):
            raise UserError(f"cannot write to {out}. Name a file, a folder or models:/NAME.")
        if out.startswith(registry.SCHEME):
            if format not in (None, "mlflow"):
                raise UserError(
                    f"{out} is in MLflow's registry, which takes only the format mlflow. "
                    f"For the format {format}, name a path."
                )
            registry.check(out)
            return cls(out, "mlflow", overwrite)
        if format is None and files.info(out).type == fs.FileType.Directory:
            raise UserError(
                f"{out} is a folder. Name a file, or choose --format sentence-transformers or "
                "--format mlflow."
            )
        if format in (None, "onnx"):
            files.check_writable(out, overwrite)
            return cls(out, "onnx", overwrite)
        if out.endswith(".onnx"):
            raise UserError(f"the format {format} is a folder, and {out} names an ONNX file.")
        if format == "mlflow":
            import_mlflow()
        folders.check(out, overwrite)
        return cls(out, str(format), overwrite)

    @property
    def is_registry(self) -> bool:
        return self.out.startswith(registry.SCHEME)

    def check_model(self, outline: onnx.ModelProto) -> None:
        """Refuse a model that the format cannot hold."""
        if self.format in _FOLDER_FORMATS:
            _FOLDER_FORMATS[self.format].check(outline)

    def write(self, model: onnx.ModelProto, record: RunRecord | None = None) -> list[str]:
        """Write the model, and return its file and any data file, its folder or its version's URI.

        `record` is what the registry gets beside it.
        """
        weights = Weights()
        outline = weights.outline(model)
        if self.format == "onnx":
            return weights.save(outline, self.out)
        self.check_model(outline)
        if self.is_registry:
            return [registry.register(model, self.out, record or RunRecord())]
        folders.write(self.out, partial(_FOLDER_FORMATS[self.format].write, model), self.overwrite)
        return [files.normalize(self.out)]
