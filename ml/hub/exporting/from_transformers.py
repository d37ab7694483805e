"""Load a transformers model for export."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ndspark.ml.hub import class_names
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import detection, embeddings, pictures, tokens, transformers_tasks
from ndspark.ml.hub.exporting.checkpoint import NO_CODE, Checkpoint
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors
from ndspark.ml.hub.exporting.transformers_tasks import ConfigJson
from ndspark.ml.hub.text import FIELDS, TextPrep
from ndspark.ml.tasks import (
    Embedding,
    MultiLabelClassification,
    Regression,
    SingleLabelClassification,
    Task,
    TokenClassification,
)
from ndspark.ml.tasks.regression import SigmoidRegression
from ndspark.spark_ext.errors import UserError

# Eager attention is plain MatMul and Softmax. The fused form is exported with guards for NaN.
LOADING_OPTIONS = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "eager"}

_DEFAULT_CHANNELS = 3


def load(
    checkpoint: Checkpoint, task: Task | None, preprocessor: Checkpoint | None
) -> ExportableModel:
    """Load the model for a task, by default its own. `preprocessor` replaces its preprocessing."""
    check_built_in(checkpoint)
    model_class, task = transformers_tasks.choose_class_and_task(checkpoint.read(), task)
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    model, missing_weights = load_pretrained(model_class, checkpoint, config)
    fill_with_nan(model, missing_weights)
    loaded = describe(model, task, preprocessor or checkpoint)
    return replace(loaded, missing_weights=missing_weights)


def describe(model: Any, task: Task, preprocessor: Checkpoint) -> ExportableModel:
    """Describe a model that has the head for this task. Its settings are changed."""
    config = model.config
    config.use_cache = False
    config.return_dict = True
    transformers_tasks.check_runs_alone(model)
    text = image = decode_boxes = None
    if model.main_input_name == "input_ids":
        text, preprocess = tokens.for_model(
            preprocessor, tokens.positions(model), accepted_inputs(model, FIELDS)
        )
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
        raise UserError(
            f"it takes {model.main_input_name}, and ndspark prepares only texts and photos."
        )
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

    return ExportableModel(card, model, run, reference)


def read_card(checkpoint: Checkpoint, input_names: list[str], positions: int | None) -> Card:
    """Return the card for a graph with these inputs and positions, from the settings alone."""
    config = checkpoint.read()
    card = make_card(transformers_tasks.saved_task(config), config)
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
    is_known_class = hasattr(transformers, transformers_tasks.architecture_of(config))
    if has_own_code and not (is_known_type and is_known_class):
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


def make_card(task: Task | None, config: ConfigJson) -> Card:
    """Return a card with the task and the class names, and as yet no preprocessing."""
    if task is None:
        return Card(None)
    card = Card(task.name, _class_names(config) if class_names.has_classes(task) else None)
    if task.name != SingleLabelClassification.name:
        return card
    # transformers has one head for three tasks, and its settings say which it was trained for.
    problem_type = config.get("problem_type")
    if problem_type == "multi_label_classification":
        return replace(card, problem=MultiLabelClassification.problem)
    has_one_score = len(config.get("id2label") or ()) == 1
    if problem_type == "regression":
        return replace(card, problem=Regression.problem)
    if has_one_score and not problem_type:
        return replace(card, problem=SigmoidRegression.problem)
    return card


def _class_names(config: ConfigJson) -> tuple[str, ...] | None:
    """Return the name of each class, or None if all have transformers' placeholder names."""
    names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    if all(name == f"LABEL_{index}" for index, name in names.items()):
        return None
    return tuple(names.get(index, str(index)) for index in range(max(names) + 1))


def agree_on_pad_token(config: Any, text: TextPrep) -> None:
    """Pad a classifier's texts with the pad token of its settings, if they have one.

    A decoder that classifies reads its last token, which it finds by looking for the pad token.
    """
    pad_token = getattr(config, "pad_token_id", None)
    if pad_token is not None and pad_token >= 0:
        text.pads["input_ids"] = pad_token
