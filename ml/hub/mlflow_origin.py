"""Fetch a model from MLflow's registry or from one of its runs."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from ndspark.ml.graph.model import loading
from ndspark.ml.hub import model_files
from ndspark.ml.hub.library_messages import first_line, redacted_logs
from ndspark.ml.hub.model_files import GRAPHS
from ndspark.spark_ext.errors import UserError, require

ONLY_ONNX_FROM_MLFLOW = "and ndspark unpickles nothing. Log the model with mlflow.onnx.log_model."


class MlflowOrigin:
    """The `Origin` of an ONNX model in MLflow.

    MLflow only downloads the files. Letting it load them could unpickle code.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    @contextmanager
    def _mlflow(self) -> Iterator[Any]:
        """Import MLflow, and turn whatever it raises within the block into a `UserError`."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        mlflow = require("mlflow", "mlflow")
        try:
            with redacted_logs():
                yield mlflow
        except UserError:
            raise
        except Exception as error:  # Each of MLflow's stores has exceptions of its own.
            raise UserError(
                f"cannot get {self.name} from MLflow: {first_line(error)}. "
                "Check the name and MLFLOW_TRACKING_URI."
            ) from None

    @cached_property
    def _metadata(self) -> Any:
        """The content of the logged model's MLmodel file."""
        with self._mlflow() as mlflow:
            metadata = mlflow.models.Model.load(self.name)
        if "onnx" not in metadata.flavors:
            raise UserError(
                f"{self.name} holds no ONNX, only {', '.join(metadata.flavors)}, "
                + ONLY_ONNX_FROM_MLFLOW
            )
        return metadata

    @property
    def revision(self) -> str:
        if self.name.endswith(".onnx"):
            # A bare file has no id and can be logged again under its name, so hash its content.
            with tempfile.TemporaryDirectory() as folder:
                self.fetch(Path(folder))
                return model_files.sha256(f"{folder}/{GRAPHS[0]}")
        return f"mlflow:{self._metadata.model_uuid}:{self._metadata.utc_time_created}"

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        # The name is that of an ONNX file, or of a folder whose metadata names the file.
        graph_file = "" if self.name.endswith(".onnx") else self._metadata.flavors["onnx"]["data"]
        with self._mlflow() as mlflow, tempfile.TemporaryDirectory() as scratch:
            downloaded = mlflow.artifacts.download_artifacts(self.name, dst_path=scratch)
            path = Path(downloaded, graph_file)
            if not path.resolve().is_relative_to(Path(scratch).resolve()):
                raise UserError(f"{self.name} names a file outside itself: {graph_file!r}.")
            if not graph_file:  # A bare file comes without its external data.
                parent, _, graph_name = self.name.rpartition("/")
                for name in model_files.data_files(graph_name, str(path)):
                    target = str((path.parent / name).parent)
                    mlflow.artifacts.download_artifacts(f"{parent}/{name}", dst_path=target)
            loading.save_model(loading.load_model(path), folder / GRAPHS[0])
