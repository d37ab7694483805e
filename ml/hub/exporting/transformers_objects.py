"""Describe a transformers model that is in memory, and find its own preprocessing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from ndspark.ml.hub import origins
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import (
    from_transformers,
    pictures,
    preprocessors,
    tokens,
    transformers_tasks,
)
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.loaded import ExportableModel
from ndspark.ml.hub.exporting.transformers_tasks import ConfigJson
from ndspark.ml.tasks import Embedding, Task
from ndspark.spark_ext.errors import UserError


def _settings(model: Any) -> ConfigJson | None:
    """Return the config.json that describes the model now, or None if its code is the user's own.

    Its `architectures` would otherwise be those of the checkpoint that it was first loaded from.
    """
    base = _library_class(model)
    if type(model).forward is not getattr(base, "forward", None):
        return None
    return model.config.to_dict() | {"architectures": [base.__name__]}


def _library_class(model: Any) -> type:
    """Return the model's class, or if that is the user's, its nearest base in transformers."""
    return next(base for base in type(model).__mro__ if base.__module__.startswith("transformers."))


def of_module(model: Any, asked: Task | None, preprocessor: Checkpoint) -> ExportableModel | None:
    """Describe one of transformers' own models for a task, by default its own."""
    settings = _settings(model)
    if settings is None:
        return None
    model_class, task = transformers_tasks.choose_class_and_task(settings, asked)
    if not isinstance(model, model_class):
        if not isinstance(task, Embedding):
            raise UserError(
                f"it has no head for the task {task.name!r}. Train a {model_class.__name__}."
            )
        is_half = model_class.__name__.endswith("EncoderModel")  # as T5EncoderModel is
        model = model.get_encoder() if is_half else model.base_model
    loaded = from_transformers.describe(model, task, preprocessor)
    return preprocessors.lend_pooling(loaded, preprocessor)


def card_for_logits(model: Any) -> Card:
    """Return the task and the classes of a model whose `logits` need no more work, if it is one."""
    settings = model.config.to_dict() | {"architectures": [_library_class(model).__name__]}
    task = transformers_tasks.saved_task(settings)
    if task is None or task.outputs != ("logits",):
        return Card(None)
    return from_transformers.make_card(task, settings)


@contextmanager
def own_preprocessor(model: Any, *, required: bool) -> Iterator[Checkpoint | None]:
    """Fetch the preprocessing from where the model was loaded, if it still suits the model."""
    settings = _settings(model)
    if required and settings:
        transformers_tasks.refuse_speech_and_generation(settings, Embedding())
    name = getattr(model, "name_or_path", "")
    with preprocessors.fetch(_find_origin(name)) as checkpoint:
        fault = _why_unusable(model, checkpoint)
        if fault and required:
            if settings:
                transformers_tasks.refuse_speech_and_generation(settings, None)
            raise UserError(f"{fault}. Pass its tokeniser or image processor as preprocessor=.")
        yield None if fault else checkpoint


def _find_origin(name: str) -> origins.Origin | None:
    """Return the folder of this name, or the commit that the hub's cache has under it.

    The hub is never asked for a bare name, which may be that of a folder that has been deleted.
    """
    if os.path.isdir(name):
        return origins.FolderOrigin(name)
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except HFValidationError:
        return None
    if not isinstance(cached, str):
        return None
    return origins.HubOrigin(f"hf:{name}@{Path(cached).parent.name}")


def _why_unusable(model: Any, checkpoint: Checkpoint | None) -> str | None:
    if checkpoint is None:
        return "it does not say where its preprocessing is"
    if model.main_input_name != "input_ids":
        return None if pictures.present(checkpoint) else f"{checkpoint.name} has no image processor"
    if not tokens.present(checkpoint):
        return f"{checkpoint.name} has no tokeniser"
    size = getattr(model.config, "vocab_size", None)
    if checkpoint.read().get("vocab_size", size) != size:
        return f"its vocabulary has changed since it was loaded from {checkpoint.name}"
    return None
