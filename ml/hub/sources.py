"""Turn any source of a model into ONNX. One that needs exporting is exported once, into a cache.

`exporting` is imported only when there is something to export, so that a cached model loads fast.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from typing import Any

import onnx

from ndspark.ml import tasks
from ndspark.ml.graph.model import loading, other_formats
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.hub import class_names, origins
from ndspark.ml.hub.card import Card
from ndspark.ml.tasks import SingleLabelClassification, Task
from ndspark.spark_ext import files
from ndspark.spark_ext.caches import cache_folder
from ndspark.spark_ext.errors import UserError, unknown

# This is part of every cache key. Raise it when the same source would now export differently.
_EXPORTER_VERSION = 5


def task_names() -> list[str]:
    """Return the values that an export's `task` may have."""
    return [*tasks.names(), *tasks.problems()]


def export(
    source: Any,
    *,
    task: str | None = None,
    preprocessor: Any = None,
    classes: Iterable[Any] | None = None,
    example: Any = None,
) -> onnx.ModelProto:
    """Return a model as plain ONNX that carries its task, its preprocessing and its class names.

    `source` is "hf:ORG/NAME[@REVISION]", a folder that transformers, sentence-transformers or
    timm saved, an ONNX file, the `models:/` or `runs:/` URI of an ONNX model in MLflow, or a torch
    module. A module is exported with its present weights, and is left as it was. One that is not
    from those three libraries needs a `preprocessor` or an `example`.

    `task` is "classify", "tokens", "segment", "embed", "language" or "detect". By default it is
    the one that the model was saved for. "single_label", "multi_label", "regression" and "sigmoid"
    mean "classify", and also say how its scores are read.

    `preprocessor` is a hub name, a folder or an exported model to take the tokeniser or the image
    preprocessing from. It may also be a tokeniser, an image processor, a torchvision transform,
    or timm's data config as a dict.

    `classes` names the classes, in the order of the output, and makes a model with no task a
    classifier. `example` is one batch of a module's inputs: a tensor, an array, or a tuple or a
    dict of them.

    An export is checked against its source. That of a hub model or a folder is cached by its
    revision or content, and never runs a repository's code or unpickles its weights.
    `save` writes the result, as a file or for MLflow or sentence-transformers.
    """
    if task is not None and task not in task_names():
        raise unknown("task", str(task), task_names())
    problem = task if task in tasks.problems() else None
    classifier = SingleLabelClassification()
    chosen_task = None if task is None else classifier if problem else tasks.find(task)
    names = None if classes is None else class_names.read(classes)
    if other_formats.is_exportable(source):
        from ndspark.ml.hub.exporting import build

        class_count = len(names) if names else None
        lender = _find_preprocessor(preprocessor)
        model = build.from_module(source, chosen_task, lender, class_count, example)
    else:
        if example is not None:
            _refuse_example(source)
        model = _export_stored(source, chosen_task, preprocessor, is_changed=names is not None)
    if names or problem:
        from ndspark.ml.hub.exporting import foreign

        card = Card.of(model)
        if card is None or card.task is None:
            model = foreign.add_card(model, classifier, None)
        class_names.write(model, names, problem)
    from ndspark.ml.hub.old_cards import with_current_card

    return with_current_card(model)


def _refuse_example(source: Any) -> None:
    if not origins.find(source):
        loading.parse_model(source)  # It explains a checkpoint or a Keras model, which helps more.
    raise UserError(
        "example is for tracing a torch module, and this source is none. Leave it out, or load "
        "the model yourself and pass the module."
    )


def _export_stored(
    source: ModelSource, task: Task | None, preprocessor: Any, *, is_changed: bool
) -> onnx.ModelProto:
    """Export any source but a module. `is_changed` says that the caller will change the result."""
    origin = origins.find(source)
    if origin and isinstance(preprocessor, str | os.PathLike | None):
        return loading.load_model(_export_to_cache(origin, task, preprocessor))
    if not origin and task is None and preprocessor is None and not is_changed:
        return loading.load_model(source)
    from ndspark.ml.hub.exporting import build

    if origin:  # An object has no revision to cache by.
        return build.from_origin(origin, task, preprocessor)
    return build.from_onnx(source, task, _find_preprocessor(preprocessor))


def resolve(source: ModelSource) -> ModelSource:
    """Return a source that is ONNX already as it is, and for any other the path of its export."""
    origin = origins.find(source)
    return source if origin is None else _export_to_cache(origin, None, None)


def _find_preprocessor(preprocessor: Any) -> Any:
    """Return the origin of a preprocessor, which may be a plain ONNX file, or else the object."""
    if not isinstance(preprocessor, str | os.PathLike):
        return preprocessor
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
