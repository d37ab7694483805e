"""Log a model to MLflow, with the report of the job that made it, and register it."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx

from ndspark.ml.hub.mlflow_origin import using_mlflow
from ndspark.ml.publishing import mlflow_folder
from ndspark.spark_ext.errors import UserError

SCHEME = "models:/"

_NAME = re.compile(r"[^/:@?#]+")  # Each of these characters has a meaning in a model's URI.
_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"


@dataclass(frozen=True)
class RunRecord:
    """What is logged in the MLflow run beside a model."""

    texts: Mapping[str, str] = field(default_factory=dict)  # by file name
    metrics: Mapping[str, float] = field(default_factory=dict)
    has_failed: bool = False  # A model that has failed its job's checks is not registered.


def check(uri: str) -> None:
    """Refuse a name that cannot be registered, or a server that cannot be reached."""
    name = uri.removeprefix(SCHEME)
    if not _NAME.fullmatch(name) or name.strip() != name or name in (".", ".."):
        raise UserError(
            f"cannot register {uri}: expected {SCHEME}NAME, with no version and no alias. "
            "MLflow gives each new version its number."
        )
    with using_mlflow(f"cannot register {uri}") as mlflow, _few_retries():
        client = mlflow.MlflowClient()
        client.search_experiments(max_results=1)
        client.search_registered_models(max_results=1)


def register(model: onnx.ModelProto, uri: str, record: RunRecord) -> str:
    """Log the model in the active run, or else in a new one, and return the URI of its version.

    If it has failed, the URI is that of the logged model, which no registered name leads to.
    """
    name = uri.removeprefix(SCHEME)

    def save_model(path: str, mlflow_model: Any) -> None:
        Path(path).mkdir()
        mlflow_folder.write(model, Path(path), mlflow_model)

    # MLflow prints links to its pages, which must stay out of a command's JSON.
    with using_mlflow(f"cannot register {uri}") as mlflow, redirect_stdout(sys.stderr):
        with nullcontext() if mlflow.active_run() else mlflow.start_run(run_name=name):
            for file_name, text in record.texts.items():
                mlflow.log_text(text, file_name)
            mlflow.log_metrics(dict(record.metrics))
            logged = mlflow.models.Model.log(
                artifact_path=None,
                name="model",
                flavor=SimpleNamespace(__name__="ndspark", save_model=save_model),
                registered_model_name=None if record.has_failed else name,
            )
        if record.has_failed:
            return str(logged.model_uri)
        return f"{uri}/{logged.registered_model_version}"


@contextmanager
def _few_retries() -> Iterator[None]:
    """Give up on a server in seconds, where MLflow would take minutes, unless the user chose."""
    if _RETRIES in os.environ:
        yield
        return
    os.environ[_RETRIES] = "1"
    try:
        yield
    finally:
        del os.environ[_RETRIES]
