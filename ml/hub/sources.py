"""Turn whatever names a model into ONNX, exporting it once into a cache."""

import hashlib
import json
import os

import onnx

from ndspark.ml import tasks
from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.hub import origins
from ndspark.ml.tasks import Task
from ndspark.spark_ext import files
from ndspark.spark_ext.caches import cache_folder
from ndspark.spark_ext.errors import UserError

RECIPE = 1  # part of every cache key: raise it when the same source would export differently


def export(
    source: ModelSource, *, task: str | None = None, preprocessor: files.Location | None = None
) -> onnx.ModelProto:
    """Return a model as plain ONNX that carries its task, its preprocessing and its class names.

    `source` is "hf:ORG/NAME[@REVISION]", a folder that transformers, sentence-transformers or
    timm saved, an ONNX file, or the `models:/` or `runs:/` URI of an ONNX model in MLflow.

    `task` is "classify", "tokens", "segment", "embed", "language" or "detect". By default it is
    the one that the model was saved for. `preprocessor` is a hub name, a folder or an exported
    model to take the tokeniser or the image preprocessing from, for a source that has none.

    An export is checked against its source, and cached by the source's revision or content.
    It never runs a repository's code or unpickles its weights.
    """
    asked = None if task is None else tasks.find(task)
    if origin := origins.find(source):
        return loading.load_model(_cached(origin, asked, preprocessor))
    if task is None and preprocessor is None:
        return loading.load_model(source)
    from ndspark.ml.hub.exporting import build

    return build.from_onnx(source, asked, _giver(preprocessor))


def resolve(source: ModelSource) -> ModelSource:
    """Return an ONNX model, its bytes or its path as they are, and else the path of an export."""
    origin = origins.find(source)
    return source if origin is None else _cached(origin, None, None)


def _giver(preprocessor: files.Location | None) -> origins.Origin | None:
    if preprocessor is None:
        return None
    return origins.find(preprocessor) or origins.OnnxFile(os.fspath(preprocessor))


def _cached(origin: origins.Origin, task: Task | None, preprocessor: files.Location | None) -> str:
    giver = _giver(preprocessor)
    key = json.dumps([RECIPE, origin.revision, task and task.name, giver and giver.revision])
    folder = cache_folder() / "models" / hashlib.sha256(key.encode()).hexdigest()[:32]
    target = folder / "model.onnx"
    if not target.exists():
        from ndspark.ml.hub.exporting import build

        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"cannot make the cache of exports ({error}). Set NDSPARK_CACHE to another folder."
            ) from None
        with files.locked(folder):  # jobs that start together export once
            if not target.exists():
                loading.save_model(build.from_origin(origin, task, giver), target)
    return str(target)
