"""Write a model as an MLflow model that takes raw columns. Nothing in it is pickled.

It has two flavours. "python_function" names `pyfunc` as its loader, and "onnx" names the bare
graph, which is all that ndspark reads back.
"""

import json
import platform
from pathlib import Path
from typing import Any

import onnx

from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.hub.mlflow_origin import import_mlflow
from ndspark.ml.publishing import pyfunc, signature, wheel

_REQUIREMENTS = "requirements.txt"
_CONDA_ENVIRONMENT = "conda.yaml"
_PYTHON_ENVIRONMENT = "python_env.yaml"


def check(outline: onnx.ModelProto) -> None:
    """Refuse a model whose inputs or outputs no signature can describe."""
    signature.describe(outline)


def write(model: onnx.ModelProto, folder: Path, metadata: Any = None) -> None:
    """Fill an empty folder. `metadata` is the `Model` that MLflow has begun, if it is logging."""
    mlflow = import_mlflow()
    path = folder / pyfunc.MODEL_FILE
    loading.save_model(model, path)
    _write_environment(folder, mlflow.__version__)

    metadata = metadata or mlflow.models.Model()
    metadata.signature = signature.describe(loading.load_outline(model, Weights()))
    metadata.add_flavor("onnx", data=path.name, onnx_version=onnx.__version__)
    mlflow.pyfunc.add_to_model(
        metadata,
        loader_module=pyfunc.__name__,
        conda_env=_CONDA_ENVIRONMENT,
        python_env=_PYTHON_ENVIRONMENT,
    )
    metadata.save(str(folder / "MLmodel"))


def _write_environment(folder: Path, mlflow_version: str) -> None:
    """Write the files from which MLflow builds an environment. JSON is valid YAML."""
    requirements = [
        f"mlflow-skinny=={mlflow_version}",
        wheel.write(folder / "wheels").relative_to(folder).as_posix(),
        *wheel.pinned_dependencies(),
    ]
    (folder / _REQUIREMENTS).write_text("\n".join([*requirements, ""]))
    python = platform.python_version()
    environments = {
        _CONDA_ENVIRONMENT: {
            "name": "mlflow-env",
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": requirements}],
        },
        _PYTHON_ENVIRONMENT: {
            "python": python,
            "build_dependencies": ["pip", "setuptools", "wheel"],
            "dependencies": [f"-r {_REQUIREMENTS}"],
        },
    }
    for name, environment in environments.items():
        (folder / name).write_text(json.dumps(environment, indent=2) + "\n")
