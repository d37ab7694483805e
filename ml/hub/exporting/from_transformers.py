"""Load a transformers model for export.

transformers has tables of which class gives each type of model each kind of head. A task names its
tables in `transformers_heads`, and they show what a checkpoint was saved for, and how to load it.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ndspark.ml import tasks
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import detection, embeddings, pictures, tokens
from ndspark.ml.hub.exporting.checkpoint import NO_CODE, Checkpoint
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks import (
    Embedding,
    MultiLabelClassification,
    Regression,
    SingleLabelClassification,
    Task,
    TokenClassification,
)
from ndspark.spark_ext.errors import UserError

# Eager attention is plain MatMul and Softmax. The fused form is exported with guards for NaN.
LOADING_OPTIONS = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "eager"}

_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
# The classes with these endings give embeddings, but stand in none of transformers' tables.
_EMBEDDER_CLASSES = ("WithProjection", "ContextEncoder", "TextModel", "VisionModel")
_DEFAULT_CHANNELS = 3

ConfigJson = dict[str, Any]  # This is the content of a config.json.


def load(
    checkpoint: Checkpoint, task: Task | None, preprocessor: Checkpoint | None
) -> ExportableModel:
    """Load the model for a task, by default its own. `preprocessor` replaces its preprocessing."""
    check_built_in(checkpoint)
    model_class, task = _choose_class_and_task(checkpoint.read(), task)
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    config.use_cache = False
    config.return_dict = True
    model, missing_weights = load_pretrained(model_class, checkpoint, config)
    fill_with_nan(model, missing_weights)

    if preprocessor is None:
        preprocessor = checkpoint
    text = image = decode_boxes = None
    if model.main_input_name == "input_ids":
        text, preprocess = _text_preprocessing(model, preprocessor)
        if isinstance(task, SingleLabelClassification):
            agree_on_pad_token(config, text)
        elif isinstance(task, TokenClassification):
            tokens.check_words(text, preprocess)
    elif model.main_input_name == "pixel_values":
        takes_mask = "pixel_mask" in accepted_inputs(model, ["pixel_mask"])
        channels = getattr(config, "num_channels", _DEFAULT_CHANNELS)
        image, preprocess = pictures.of_checkpoint(preprocessor, channels, takes_mask)
        if task.finds_boxes:
            decode_boxes = detection.decoder(pictures.load(preprocessor), image)
    else:
        raise UserError(f"it takes {model.main_input_name}, and ndspark prepares text and images.")
    card = replace(make_card(task, config.to_dict()), text=text, image=image)
    embed = embeddings.reader(model) if isinstance(task, Embedding) else None

    def run(inputs: Tensors) -> Tensors:
        outputs = model(**inputs)
        if embed:
            return {"embedding": embed(outputs, inputs)}
        if decode_boxes:
            return decode_boxes(outputs)
        return {"logits": outputs["logits"]}

    def reference(row: Any) -> Tensors:
        return run({name: value for name, value in preprocess(row).items() if name in card.inputs})

    return ExportableModel(card, model, run, reference, missing_weights)


def read_card(checkpoint: Checkpoint, input_names: list[str], positions: int | None) -> Card:
    """Return the card for a graph with these inputs and positions, from the settings alone."""
    config = checkpoint.read()
    card = make_card(_saved_task(config), config)
    takes_text = "input_ids" in input_names and tokens.present(checkpoint)
    if pictures.present(checkpoint) and not takes_text:
        channels = config.get("num_channels", _DEFAULT_CHANNELS)
        image, _ = pictures.of_checkpoint(checkpoint, channels, masked=False)
        return replace(card, image=image)
    tokenizer = tokens.load(checkpoint)
    limit = tokens.limit(tokenizer.model_max_length, positions)
    tokenize = tokens.caller(tokenizer, limit)
    text = tokens.describe(tokenizer, tokenize, inputs=["input_ids", *input_names], limit=limit)
    if isinstance(card.task, SingleLabelClassification):
        agree_on_pad_token(SimpleNamespace(**config), text)
    return replace(card, text=text)


def has_bare_model(checkpoint: Checkpoint) -> bool:
    """Say whether transformers has the bare model that the checkpoint's settings describe."""
    config = checkpoint.read()
    return config.get("model_type") in modeling_auto.MODEL_MAPPING_NAMES and not config.get(
        "auto_map"
    )


def read_positions(checkpoint: Checkpoint) -> tuple[int, int | None]:
    """Return a model's first position and how many tokens it has positions for, if that is known.

    Only the checkpoint's settings are read.
    """
    if not has_bare_model(checkpoint):
        return 0, checkpoint.read().get("max_position_embeddings")
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    with torch.device("meta"):  # The weights have shapes, and take no memory.
        model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    return tokens.first_position(model), tokens.positions(model)


def check_built_in(checkpoint: Checkpoint) -> None:
    """Refuse a model whose code is not part of transformers."""
    config = checkpoint.read()
    is_known_type = config.get("model_type") in transformers.CONFIG_MAPPING
    has_own_code = bool(config.get("auto_map"))
    if has_own_code and not (is_known_type and hasattr(transformers, _architecture(config))):
        raise UserError(f"it needs the repository's own code (trust_remote_code), {NO_CODE}.")
    if not is_known_type:
        raise UserError(
            f"transformers {transformers.__version__} does not know its model_type, "
            f"{config.get('model_type')!r}."
        )


def load_pretrained(
    model_class: Any, checkpoint: Checkpoint, config: Any
) -> tuple[Any, tuple[str, ...]]:
    """Return the model, and the names of the weights that the checkpoint lacks."""
    model, report = model_class.from_pretrained(
        checkpoint.folder, config=config, output_loading_info=True, **LOADING_OPTIONS
    )
    return model.eval(), tuple(sorted(report["missing_keys"]))


def fill_with_nan(model: Any, names: Iterable[str]) -> None:
    """Set these weights to NaN, so that the outputs show whether the model uses them.

    transformers fills a missing weight with random values, which give plausible outputs.
    """
    weights = model.state_dict()
    for name in weights.keys() & set(names):
        if weights[name].is_floating_point():
            weights[name].fill_(torch.nan)


def accepted_inputs(model: Any, offered: Iterable[str]) -> list[str]:
    """Return those of the offered inputs, and of `attention_mask`, that the model takes."""
    offered = {*offered, "attention_mask"}
    return [name for name in inspect.signature(model.forward).parameters if name in offered]


def _architecture(config: ConfigJson) -> str:
    """Return the name of the class that the model was saved as, or "" if it is not recorded."""
    architectures = config.get("architectures")
    return str(architectures[0]) if architectures else ""


def _model_classes(task: Task, config: ConfigJson) -> list[str]:
    """Name the classes of transformers that do a task for this type of model."""
    classes: list[str] = []
    architecture = _architecture(config)
    is_embedder = architecture.endswith(_EMBEDDER_CLASSES) and hasattr(transformers, architecture)
    if is_embedder and isinstance(task, Embedding):
        classes.append(architecture)
    for head in task.transformers_heads:
        table = f"MODEL_{head}_MAPPING_NAMES" if head else "MODEL_MAPPING_NAMES"
        names = getattr(modeling_auto, table).get(config.get("model_type"), ())
        classes += [names] if isinstance(names, str) else names
    return classes


def _saved_task(config: ConfigJson) -> Task | None:
    """Return the task that the model was saved for. One that was only pretrained can embed."""
    architecture = _architecture(config)
    if not architecture or architecture.endswith(_PRETRAINING_HEADS):
        return Embedding()
    # A class may stand both in a task's table and in that of bare models, so Embedding comes last.
    for task in sorted(tasks.TASKS, key=lambda task: isinstance(task, Embedding)):
        if architecture in _model_classes(task, config):
            return task
    return None


def _choose_class_and_task(config: ConfigJson, asked: Task | None) -> tuple[Any, Task]:
    """Return the class to load the model with, and the task: the one asked for, or else its own."""
    architecture = _architecture(config)
    saved = _saved_task(config)
    task = saved if asked is None else asked
    if task is None:
        raise UserError(
            f"it is a {architecture}, which does none of the tasks {', '.join(tasks.names())}. "
            "For its encoder alone, pass --task embed."
        )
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


def make_card(task: Task | None, config: ConfigJson) -> Card:
    """Return a card with the task and the class names, and as yet no preprocessing."""
    if task is None:
        return Card(None)
    has_classes = task.needs_labels and not isinstance(task, Embedding)
    card = Card(task.name, _class_names(config) if has_classes else None)
    if task.name != SingleLabelClassification.name:
        return card
    # transformers has one head for three tasks, and its settings say which it was trained for.
    problem_type = config.get("problem_type")
    if problem_type == "multi_label_classification":
        return replace(card, problem=MultiLabelClassification.problem)
    has_one_score = len(config.get("id2label") or ()) == 1
    if problem_type == "regression" or (has_one_score and not problem_type):
        return replace(card, problem=Regression.problem)
    return card


def _class_names(config: ConfigJson) -> tuple[str, ...] | None:
    """Return the name of each class, or None if all have transformers' placeholder names."""
    names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    if all(name == f"LABEL_{index}" for index, name in names.items()):
        return None
    return tuple(names.get(index, str(index)) for index in range(max(names) + 1))


def _text_preprocessing(model: Any, source: Checkpoint) -> tuple[TextPrep, Callable[[Any], Any]]:
    """Return the card's form of the source's tokeniser, and transformers' own call of it."""
    tokenizer = tokens.load(source)
    limit = tokens.limit(tokenizer.model_max_length, tokens.positions(model))
    tokenize = tokens.caller(tokenizer, limit)
    inputs = accepted_inputs(model, tokenize("a"))
    return tokens.describe(tokenizer, tokenize, inputs=inputs, limit=limit), tokenize


def agree_on_pad_token(config: Any, text: TextPrep) -> None:
    """Pad a classifier's texts with the pad token of its settings, if they have one.

    A decoder that classifies reads its last token, which it finds by looking for the pad token.
    """
    pad_token = getattr(config, "pad_token_id", None)
    if pad_token is not None and pad_token >= 0:
        text.pads["input_ids"] = pad_token
