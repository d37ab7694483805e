"""Give a card to ONNX that was exported elsewhere, so that it takes raw columns and has a task.

The preprocessing is borrowed from a *preprocessor*: a checkpoint, or a model that has a card.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import onnx

from ndspark.ml.graph.model.binding import model_inputs, model_outputs
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import (
    foreign_inputs,
    foreign_outputs,
    foreign_pictures,
    pictures,
    preprocessors,
)
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.tasks import Embedding, Task
from ndspark.spark_ext.errors import UserError, require

if TYPE_CHECKING:  # That module imports torch, which a task alone does not need.
    from ndspark.ml.hub.exporting.sentence_parts import SentenceParts


@dataclass(frozen=True)
class _Borrowed:
    """What a preprocessor lends to a graph."""

    card: Card
    """The card that the preprocessor's own model has, or would have if it were exported."""

    sentence_parts: SentenceParts | None = None

    first_position: int | None = None
    """The number of a row's first position, such as RoBERTa's 2. Only a configuration tells it."""

    knows_positions: bool = True
    """Whether the card's limit takes account of how many positions the model has."""


def add_card(
    model: onnx.ModelProto,
    task: Task | None,
    preprocessor: Checkpoint | None,
    *,
    is_own_folder: bool = False,
) -> onnx.ModelProto:
    """Return the model with this task and preprocessing added to any card that it has.

    `model` itself may be changed. Its graph changes only where the task needs other outputs, or
    where it takes positions or has its channels last. `is_own_folder` says that `preprocessor` is
    the model's own folder.
    """
    if task is None and preprocessor is None:
        return model
    card = Card.of(model) or Card(None)
    had_task = card.task is not None
    parts = None
    if preprocessor is not None:
        borrowed = _read_preprocessor(preprocessor, model)
        parts = borrowed.sentence_parts
        if is_own_folder and parts and task is None and not had_task:
            task = borrowed.card.task  # The folder says that this graph is to be pooled.
        card = _lend(borrowed, card, model, task)
    if task is not None:
        if card.task_name not in (None, task.name):
            raise UserError(
                f"the task is {task.name!r}, but it was exported for {card.task_name!r}."
            )
        card = replace(card, task_name=task.name)
    is_reranker = parts is not None and parts.checkpoint.is_reranker
    if isinstance(task, Embedding):
        pooling = None if is_reranker or had_task else parts
        model = foreign_outputs.fit_embedding(model, pooling, always_pool=is_own_folder)
        if pooling:
            card = replace(pooling.card, text=card.text, source=card.source)
    elif task is not None:
        model = foreign_outputs.fit_outputs(model, task)
    if parts and is_reranker and not had_task and card.task_name == parts.card.task_name:
        model = foreign_outputs.add_activation(model, parts)
    card.write(model)
    return model


def _lend(borrowed: _Borrowed, card: Card, model: onnx.ModelProto, task: Task | None) -> Card:
    """Return the card with the borrowed preprocessing, and make `model` take just what it feeds."""
    text = foreign_inputs.fit_text(borrowed.card.text, model) if borrowed.card.text else None
    image = foreign_pictures.fit_image(borrowed.card.image, model) if borrowed.card.image else None
    if text and card.text:  # Padding changes a graph's outputs whichever tokeniser feeds it.
        text = replace(text, never_pad=text.never_pad or card.text.never_pad)
    if card.task is None and _has_same_outputs(model, borrowed.card, task):
        card = replace(borrowed.card, source=None)  # It takes the task and the classes too.
    final_task = task or card.task
    is_decoder = final_task is not None and final_task.causal  # Scoring feeds it its positions.
    if text and not is_decoder and foreign_inputs.lacks_only_positions(model, text):
        if borrowed.first_position is None:
            raise UserError(
                "it takes position_ids, and an exported file does not say where they start. "
                "As the preprocessor, name the model's own folder or its name on the hub."
            )
        foreign_inputs.compute_positions(model, borrowed.first_position)
    if text and not borrowed.knows_positions:
        text = foreign_inputs.fit_limit(text, model)
    return replace(card, text=text, image=image)


def _read_preprocessor(preprocessor: Checkpoint, model: onnx.ModelProto) -> _Borrowed:
    if preprocessor.card:
        return _Borrowed(preprocessor.card)
    if not preprocessors.has_preprocessing(preprocessor):
        raise UserError(f"{preprocessor.name} has no tokeniser and no image preprocessing.")
    if preprocessor.image_transform is not None:
        image, _ = pictures.of_checkpoint(preprocessor, channels=None, masked=False)
        return _Borrowed(Card(None, image=image))
    for module in ("torch", preprocessor.library):
        require(module, "hub")
    # Each of these modules imports its library, so only the one that is needed is loaded.
    if preprocessor.library == "timm":
        from ndspark.ml.hub.exporting import from_timm

        return _Borrowed(from_timm.read_card(preprocessor))
    from ndspark.ml.hub.exporting import from_transformers

    input_names = [port.name for port in model_inputs(model)]
    first, count = 0, None
    if "input_ids" in input_names:
        first, count = from_transformers.read_positions(preprocessor.encoder)
    parts = None
    if preprocessor.library == "sentence_transformers":
        from ndspark.ml.hub.exporting.sentence_parts import SentenceParts

        parts = SentenceParts.read(preprocessor, input_names, count)
    card = parts.card if parts else from_transformers.read_card(preprocessor, input_names, count)
    return _Borrowed(card, parts, first, from_transformers.has_bare_model(preprocessor.encoder))


def _has_same_outputs(model: onnx.ModelProto, borrowed: Card, asked: Task | None) -> bool:
    """Say whether the model's outputs fit the task and the classes of the preprocessor's card.

    `asked` is the task that the user named. With it, the output need not have the usual name.
    """
    task = borrowed.task
    if task is None or (asked is not None and asked.name != task.name):
        return False
    outputs = {port.name: port for port in model_outputs(model)}
    if len(task.outputs) > 1:
        return outputs.keys() >= set(task.outputs)
    if task.class_axis is None:
        return False
    port = outputs.get(task.outputs[0])
    if port is None and asked is not None:
        port = next(iter(outputs.values()))
    if port is None or port.shape is None or len(port.shape) != task.output_rank:
        return False
    return borrowed.classes is None or port.shape[task.class_axis] == len(borrowed.classes)
