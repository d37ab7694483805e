"""Fetch a model from MLflow's registry or from one of its runs."""

import os
import re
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

# MLflow takes models:/WORD for the id of a logged model, though only this form can be one.
_LOGGED_MODEL = re.compile(r"models:/m-[0-9a-f]{32}")
_BARE_NAME = re.compile(r"models:/[^/@]+")


def import_mlflow() -> Any:
    """Import MLflow, with its telemetry off unless the user has chosen."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return require("mlflow", "mlflow")


@contextmanager
def using_mlflow(failure: str) -> Iterator[Any]:
    """Yield MLflow, and turn what it raises into a `UserError` that starts with `failure`."""
    mlflow = import_mlflow()
    try:
        with redacted_logs():
            yield mlflow
    except UserError:
        raise
    except Exception as error:  # Each of MLflow's stores has exceptions of its own.
        raise UserError(
            f"{failure}: {first_line(error)}. Check the name and MLFLOW_TRACKING_URI."
        ) from None


class MlflowOrigin:
    """The `Origin` of an ONNX model in MLflow. A name with no version means its latest.

    MLflow only downloads the files. Letting it load them could unpickle or import code.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        lacks_version = _BARE_NAME.fullmatch(name) and not _LOGGED_MODEL.fullmatch(name)
        self._uri = f"{name}/latest" if lacks_version else name
        self._failure = f"cannot get {name} from MLflow"

    @cached_property
    def _metadata(self) -> Any:
        """The content of the logged model's MLmodel file."""
        with using_mlflow(self._failure) as mlflow:
            metadata = mlflow.models.Model.load(self._uri)
        if "onnx" not in metadata.flavors:
            raise UserError(
                f"{self.name} holds no ONNX, only {', '.join(metadata.flavors)}, "
                + ONLY_ONNX_FROM_MLFLOW
            )
        return metadata

    @property
    def revision(self) -> str:
        if self._uri.endswith(".onnx"):
            # A bare file has no id and can be logged again under its name, so hash its content.
            with tempfile.TemporaryDirectory() as folder:
                self.fetch(Path(folder))
                return model_files.sha256(f"{folder}/{GRAPHS[0]}")
        return _identity(self._metadata)

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        # The name is that of an ONNX file, or of a folder whose metadata names the file.
        graph_file = "" if self._uri.endswith(".onnx") else self._metadata.flavors["onnx"]["data"]
        with using_mlflow(self._failure) as mlflow, tempfile.TemporaryDirectory() as scratch:
            downloaded = mlflow.artifacts.download_artifacts(self._uri, dst_path=scratch)
            path = Path(downloaded, graph_file)
            # An alias may have moved, and the cache would keep this model under the other's id.
            if graph_file and _identity(mlflow.models.Model.load(downloaded)) != self.revision:
                raise UserError(f"{self.name} changed while it was being read. Try again.")
            if not path.resolve().is_relative_to(Path(scratch).resolve()):
                raise UserError(f"{self.name} names a file outside itself: {graph_file!r}.")
            if not graph_file:  # A bare file comes without its external data.
                parent, _, graph_name = self.name.rpartition("/")
                for name in model_files.data_files(graph_name, str(path)):
                    target = str((path.parent / name).parent)
                    mlflow.artifacts.download_artifacts(f"{parent}/{name}", dst_path=target)
            loading.save_model(loading.load_model(path), folder / GRAPHS[0])


def _identity(metadata: Any) -> str:
    return f"mlflow:{metadata.model_uuid}:{metadata.utc_time_created}"
