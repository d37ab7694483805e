"""Turn any source of a model into ONNX. One that needs exporting is exported once, into a cache.

`exporting` is imported only when there is something to export, so that a cached model loads fast.
"""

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

# This is part of every cache key. Raise it when the same source would now export differently.
_EXPORTER_VERSION = 3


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
    chosen_task = None if task is None else tasks.find(task)
    if origin := origins.find(source):
        return loading.load_model(_export_to_cache(origin, chosen_task, preprocessor))
    if task is None and preprocessor is None:
        return loading.load_model(source)
    from ndspark.ml.hub.exporting import build

    return build.from_onnx(source, chosen_task, _find_preprocessor(preprocessor))


def resolve(source: ModelSource) -> ModelSource:
    """Return a source that is ONNX already as it is, and for any other the path of its export."""
    origin = origins.find(source)
    return source if origin is None else _export_to_cache(origin, None, None)


def _find_preprocessor(preprocessor: files.Location | None) -> origins.Origin | None:
    """Return where a preprocessor is. Unlike a model's source, a plain ONNX file counts too."""
    if preprocessor is None:
        return None
    return origins.find(preprocessor) or origins.OnnxFile(os.fspath(preprocessor))


def _export_to_cache(
    origin: origins.Origin, task: Task | None, preprocessor: files.Location | None
) -> str:
    """Return the path of this export in the cache, after making it if it is not there yet."""
    preprocessor_origin = _find_preprocessor(preprocessor)
    task_name = task.name if task else None
    revision = origin.revision
    preprocessor_revision = preprocessor_origin.revision if preprocessor_origin else None
    key = json.dumps([_EXPORTER_VERSION, revision, task_name, preprocessor_revision])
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
        with files.locked(folder):  # Of several jobs that start together, only one exports.
            if not target.exists():
                loading.save_model(build.from_origin(origin, task, preprocessor_origin), target)
    return str(target)
