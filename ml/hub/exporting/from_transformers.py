"""Load a transformers model for a task, by the library's own tables of which class does what."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ndspark.ml import tasks
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import detection, pictures, tokens
from ndspark.ml.hub.exporting.checkpoint import NO_CODE, Checkpoint
from ndspark.ml.hub.exporting.loaded import Loaded, Tensors
from ndspark.ml.tasks import (
    Embedding,
    MultiLabelClassification,
    Regression,
    SingleLabelClassification,
    Task,
)
from ndspark.spark_ext.errors import UserError

# Eager attention is plain MatMul and Softmax. The fused form is exported with guards for NaN.
LOADING = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "eager"}

_PRETRAINED = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")


def _model_classes(task: Task, config: dict[str, Any]) -> list[str]:
    """Name the classes of transformers that do a task for this type of model."""
    classes: list[str] = []
    for head in task.transformers_heads:
        table = f"MODEL_{head}_MAPPING_NAMES" if head else "MODEL_MAPPING_NAMES"
        names = getattr(modeling_auto, table).get(config.get("model_type"), ())
        classes += [names] if isinstance(names, str) else names
    return classes


def _architecture(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def saved_task(config: dict[str, Any]) -> Task | None:
    """Return the task that the model was saved for. One that was only pretrained can embed."""
    saved = _architecture(config)
    if not saved or saved.endswith(_PRETRAINED):
        return Embedding()
    # A class may stand both in a task's table and in that of bare models, so Embedding comes last.
    ordered = sorted(tasks.TASKS, key=lambda task: isinstance(task, Embedding))
    return next((task for task in ordered if saved in _model_classes(task, config)), None)


def _class_names(config: dict[str, Any]) -> tuple[str, ...] | None:
    named = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    if all(name == f"LABEL_{index}" for index, name in named.items()):  # never given names
        return None
    return tuple(named.get(index, str(index)) for index in range(max(named) + 1))


def _card(task: Task | None, config: dict[str, Any]) -> Card:
    if task is None:
        return Card(None)
    has_classes = task.needs_labels and not isinstance(task, Embedding)
    card = Card(task.name, _class_names(config) if has_classes else None)
    if task.name != SingleLabelClassification.name:
        return card
    # transformers has one head for three tasks, and its settings say which it was trained for.
    if config.get("problem_type") == "multi_label_classification":
        return replace(card, problem=MultiLabelClassification.problem)
    has_one_score = len(config.get("id2label") or ()) == 1
    if config.get("problem_type") == "regression" or (
        has_one_score and not config.get("problem_type")
    ):
        return replace(card, problem=Regression.problem)
    return card


def describe(checkpoint: Checkpoint, inputs: list[str]) -> Card:
    """Return the card, from the settings alone, for a graph with these inputs."""
    config = checkpoint.read()
    card = _card(saved_task(config), config)
    if pictures.present(checkpoint) and not ("input_ids" in inputs and tokens.present(checkpoint)):
        channels = config.get("num_channels", 3)
        return replace(card, image=pictures.of_checkpoint(checkpoint, channels, False)[0])
    tokenizer = tokens.load(checkpoint)
    limit = tokens.limit(tokenizer.model_max_length, config.get("max_position_embeddings"))
    process = tokens.caller(tokenizer, limit)
    inputs = ["input_ids", *inputs]
    return replace(card, text=tokens.describe(tokenizer, process, inputs=inputs, limit=limit))


def refuse_own_code(checkpoint: Checkpoint) -> None:
    config = checkpoint.read()
    known = config.get("model_type") in transformers.CONFIG_MAPPING
    if config.get("auto_map") and not (known and hasattr(transformers, _architecture(config))):
        raise UserError(f"it needs the repository's own code (trust_remote_code), {NO_CODE}.")
    if not known:
        raise UserError(
            f"transformers {transformers.__version__} does not know its model_type, "
            f"{config.get('model_type')!r}."
        )


def pretrained(kind: Any, checkpoint: Checkpoint, config: Any) -> tuple[Any, tuple[str, ...]]:
    """Return the model, and the names of the weights that transformers had to make up."""
    model, report = kind.from_pretrained(
        checkpoint.folder, config=config, output_loading_info=True, **LOADING
    )
    return model.eval(), tuple(sorted(report["missing_keys"]))


def poison(model: Any, missing: Iterable[str]) -> None:
    weights = model.state_dict()
    for name in weights.keys() & set(missing):
        if weights[name].is_floating_point():
            weights[name].fill_(torch.nan)


def taken(model: Any, offered: Iterable[str]) -> list[str]:
    """Return the offered inputs that the model takes. A text's mask is always offered."""
    offered = {*offered, "attention_mask"}
    return [name for name in inspect.signature(model.forward).parameters if name in offered]


def _class_for(config: dict[str, Any], task: Task | None) -> tuple[Any, Task]:
    """Return the class to load the model with, and the task, by default its own."""
    architecture, trained_for = _architecture(config), saved_task(config)
    task = task or trained_for
    if task is None:
        raise UserError(
            f"it is a {architecture}, which does none of the tasks {', '.join(tasks.names())}. "
            "For its encoder alone, pass --task embed."
        )
    same_head = trained_for is not None and trained_for.name == task.name
    if not (same_head or isinstance(task, Embedding) or isinstance(trained_for, Embedding)):
        # Heads for two tasks may have one name and shape, so the wrong one would load.
        raise UserError(f"the task is {task.name!r}, but it was trained as a {architecture}.")
    if not (names := _model_classes(task, config)):
        raise UserError(
            f"transformers has no {config['model_type']} model for the task {task.name!r}."
        )
    return getattr(transformers, architecture if architecture in names else names[0]), task


def _embedding(model: Any, outputs: Any) -> Any:
    """Return the first token, or what an image model without a class token pools."""
    has_token = any("cls_token" in name for name, _ in model.named_parameters())
    if model.main_input_name == "input_ids" or has_token:
        return outputs.last_hidden_state[:, 0]
    return outputs.pooler_output.flatten(1)


def load(checkpoint: Checkpoint, task: Task | None, giver: Checkpoint | None) -> Loaded:
    refuse_own_code(checkpoint)
    kind, task = _class_for(checkpoint.read(), task)
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    config.use_cache, config.return_dict = False, True
    model, missing = pretrained(kind, checkpoint, config)
    poison(model, missing)
    text = image = decode = None
    if model.main_input_name == "input_ids":
        tokenizer = tokens.load(giver or checkpoint)
        limit = tokens.limit(tokenizer.model_max_length, tokens.positions(model))
        process = tokens.caller(tokenizer, limit)
        text = tokens.describe(tokenizer, process, inputs=taken(model, process("a")), limit=limit)
        if getattr(config, "pad_token_id", None) is None:  # a decoder finds its last token by it
            config.pad_token_id = model.config.pad_token_id = text.pads["input_ids"]
        elif isinstance(task, SingleLabelClassification):
            text.pads["input_ids"] = config.pad_token_id
    elif model.main_input_name == "pixel_values":
        masked = "pixel_mask" in taken(model, ["pixel_mask"])
        channels = getattr(config, "num_channels", 3)
        image, process = pictures.of_checkpoint(giver or checkpoint, channels, masked)
        if task.finds_boxes:
            decode = detection.decoder(pictures.load(giver or checkpoint), image)
    else:
        raise UserError(f"it takes {model.main_input_name}, and ndspark prepares text and images.")

    def run(inputs: Tensors) -> Tensors:
        outputs = model(**inputs)
        if isinstance(task, Embedding):
            return {"embedding": _embedding(model, outputs)}
        return decode(outputs) if decode else {"logits": outputs.logits}

    def reference(row: Any) -> Tensors:
        return run({name: value for name, value in process(row).items() if name in card.inputs})

    card = replace(_card(task, config.to_dict()), text=text, image=image)
    return Loaded(card, model, run, reference, missing)
