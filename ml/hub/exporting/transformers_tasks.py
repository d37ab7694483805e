"""Find the task of a transformers model from its settings, and refuse speech and generation.

transformers has tables of which class gives each type of model each kind of head. A task names its
tables in `transformers_heads`, and they show what a checkpoint was saved for, and how to load it.
"""

from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ndspark.ml import tasks
from ndspark.ml.tasks import Embedding, Task
from ndspark.spark_ext.errors import UserError

_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
# The classes with these endings give embeddings, but stand in none of transformers' tables.
_EMBEDDER_CLASSES = ("WithProjection", "ContextEncoder", "TextModel", "VisionModel")
_GENERATOR_CLASSES = ("ForConditionalGeneration", "EncoderDecoderModel", "MTModel", "LMHeadModel")
_SPEECH_HEADS = (
    "FOR_CTC",
    "FOR_SPEECH_SEQ_2_SEQ",
    "FOR_AUDIO_CLASSIFICATION",
    "FOR_TEXT_TO_SPECTROGRAM",
    "FOR_TEXT_TO_WAVEFORM",
)
_UNSUPPORTED = (
    "Speech and generation are not supported: ndspark runs a model once on each text, photo or "
    "array. Run this one with transformers itself, as in a pandas UDF."
)

ConfigJson = dict[str, Any]  # This is the content of a config.json.


def _table(head: str) -> Any:
    """Return the classes that have this kind of head, by their type of model."""
    return getattr(modeling_auto, f"MODEL_{head}_MAPPING_NAMES" if head else "MODEL_MAPPING_NAMES")


def refuse_speech_and_generation(config: ConfigJson, asked: Task | None) -> None:
    """Refuse a model for speech, or one that generates, unless it may embed a text as asked."""
    model_type, architecture = config.get("model_type"), architecture_of(config)
    saved = saved_task(config)
    is_speech = any(model_type in _table(head) for head in _SPEECH_HEADS)
    if is_speech and not (saved and saved.causal):
        raise UserError(f"it is a speech model ({architecture or model_type}). {_UNSUPPORTED}")
    if saved is None and architecture.endswith(_GENERATOR_CLASSES):
        may_embed = isinstance(asked, Embedding) and model_type in _table(
            "FOR_SEQ_TO_SEQ_CAUSAL_LM"
        )
        if not (may_embed and model_type in _table("")):
            raise UserError(f"it generates text ({architecture}). {_UNSUPPORTED}")


def check_runs_alone(model: Any) -> None:
    """Refuse a model such as T5, which cannot run without the text that it has generated so far."""
    if not model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return
    if model is model.base_model and hasattr(model, "decoder"):
        try:
            with torch.no_grad():
                model(input_ids=torch.ones(1, 4, dtype=torch.int64))
        except ValueError:
            raise UserError(
                f"its decoder generates text ({type(model).__name__}). {_UNSUPPORTED}"
            ) from None


def architecture_of(config: ConfigJson) -> str:
    """Return the name of the class that the model was saved as, or "" if it is not recorded."""
    architectures = config.get("architectures")
    return str(architectures[0]) if architectures else ""


def _model_classes(task: Task, config: ConfigJson) -> list[str]:
    """Name the classes of transformers that do a task for this type of model."""
    classes: list[str] = []
    architecture = architecture_of(config)
    is_embedder = architecture.endswith(_EMBEDDER_CLASSES) and hasattr(transformers, architecture)
    if is_embedder and isinstance(task, Embedding):
        classes.append(architecture)
    for head in task.transformers_heads:
        names = _table(head).get(config.get("model_type"), ())
        classes += [names] if isinstance(names, str) else names
    return classes


def saved_task(config: ConfigJson) -> Task | None:
    """Return the task that the model was saved for. One that was only pretrained can embed."""
    architecture = architecture_of(config)
    if not architecture or architecture.endswith(_PRETRAINING_HEADS):
        return Embedding()
    # A class may stand both in a task's table and in that of bare models, so Embedding comes last.
    for task in sorted(tasks.TASKS, key=lambda task: isinstance(task, Embedding)):
        if architecture in _model_classes(task, config):
            return task
    return None


def choose_class_and_task(config: ConfigJson, asked: Task | None) -> tuple[Any, Task]:
    """Return the class to load the model with, and the task: the one asked for, or else its own."""
    refuse_speech_and_generation(config, asked)
    architecture = architecture_of(config)
    saved = saved_task(config)
    task = saved if asked is None else asked
    if task is None:
        message = (
            f"it is a {architecture}, which does none of the tasks {', '.join(tasks.names())}."
        )
        if _has_usable_encoder(config):
            message += " To embed with its encoder, run ndspark export with --task embed."
        raise UserError(message)
    # Any model can embed. One with no head may be loaded with one, whose missing weights then show.
    # But the heads of two tasks may have the same names and shapes, so the wrong one would load.
    is_same_task = saved is not None and saved.name == task.name
    if not (is_same_task or isinstance(task, Embedding) or isinstance(saved, Embedding)):
        raise UserError(f"the task is {task.name!r}, but it was trained as a {architecture}.")
    class_names = _model_classes(task, config)
    if not class_names:
        raise UserError(
            f"transformers has no {config['model_type']} model for the task {task.name!r}."
        )
    class_name = architecture if architecture in class_names else class_names[0]
    return getattr(transformers, class_name), task


def _has_usable_encoder(config: ConfigJson) -> bool:
    """Say whether the bare model is known to take a text or a photo, and nothing else."""
    tables = (_table("FOR_SEQUENCE_CLASSIFICATION"), _table("FOR_IMAGE_CLASSIFICATION"))
    is_known = any(config.get("model_type") in table for table in tables)
    return is_known and not config.get("is_encoder_decoder") and "text_config" not in config
