"""Give a card to ONNX that was exported elsewhere, so that it takes raw columns and has a task.

The preprocessing is borrowed from a *preprocessor*: a checkpoint, or a model that has a card.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import onnx

from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.binding import Port, model_inputs, model_outputs, shape_text
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import pictures, tokens
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.foreign_outputs import fit_outputs, list_ports
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError, require

if TYPE_CHECKING:  # That module imports torch, which a task alone does not need.
    from ndspark.ml.hub.exporting.loaded import ExportableModel


def has_preprocessing(checkpoint: Checkpoint) -> bool:
    """Say whether a checkpoint has the files of a tokeniser or of image preprocessing."""
    is_timm = "architecture" in checkpoint.read()  # timm keeps its preprocessing in config.json.
    return is_timm or tokens.present(checkpoint) or pictures.present(checkpoint)


def add_card(
    model: onnx.ModelProto, task: Task | None, preprocessor: Checkpoint | None
) -> onnx.ModelProto:
    """Return the model with this task and preprocessing added to any card that it has.

    `model` itself may be changed. Its graph changes only where the task needs other outputs.
    """
    if task is None and preprocessor is None:
        return model
    card = Card.of(model) or Card(None)
    sentence_model = None
    if preprocessor is not None:
        borrowed, sentence_model = _read_preprocessor(preprocessor, model)
        text = _fit_text(borrowed.text, model) if borrowed.text else None
        image = _fit_image(borrowed.image, model) if borrowed.image else None
        if card.task is None and _has_same_outputs(model, borrowed, task):
            card = replace(borrowed, source=None)  # It takes the task and the classes too.
        card = replace(card, text=text, image=image)
    if task is not None:
        if card.task_name not in (None, task.name):
            raise UserError(
                f"the task is {task.name!r}, but it was exported for {card.task_name!r}."
            )
        card = replace(card, task_name=task.name)
        model = fit_outputs(model, task, sentence_model)
    card.write(model)
    return model


def _read_preprocessor(
    preprocessor: Checkpoint, model: onnx.ModelProto
) -> tuple[Card, ExportableModel | None]:
    """Return the card that the preprocessor's own model has, or would have if it were exported.

    A sentence-transformers model is returned too, since `model` may need its pooling.
    """
    if not has_preprocessing(preprocessor):
        card = Card.of(loading.parse_model(preprocessor.graph)[0]) if preprocessor.graph else None
        if not card or not card.inputs:
            raise UserError(f"{preprocessor.name} has no tokeniser and no image preprocessing.")
        return card, None
    for module in ("torch", preprocessor.library):
        require(module, "hub")
    # Each of these modules imports its library, so only the one that is needed is loaded.
    if preprocessor.library == "sentence_transformers":
        from ndspark.ml.hub.exporting import from_sentence_transformers

        preprocessor.check()
        sentence_model = from_sentence_transformers.load(preprocessor, None, None)
        return sentence_model.card, sentence_model
    if preprocessor.library == "timm":
        from ndspark.ml.hub.exporting import from_timm

        return from_timm.read_card(preprocessor), None
    from ndspark.ml.hub.exporting import from_transformers

    input_names = [port.name for port in model_inputs(model)]
    return from_transformers.read_card(preprocessor, input_names), None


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


def _fit_text(prep: TextPrep, model: onnx.ModelProto) -> TextPrep:
    """Return the tokeniser's settings for the inputs and the length that this model takes."""
    ports = {port.name: port for port in model_inputs(model)}
    if "input_ids" not in ports:
        raise UserError(
            f"a tokeniser feeds input_ids, and its inputs are: {list_ports(ports.values())}. "
            "Rename them with ndspark.ml.graph.rename."
        )
    _check_vocabulary(prep, model)
    shape = ports["input_ids"].shape
    fixed_length = shape[-1] if shape and isinstance(shape[-1], int) else None
    pads = {"attention_mask": 0, "token_type_ids": 0} | prep.pads
    return replace(
        prep,
        pads={name: pads[name] for name in ports if name in pads},
        limit=tokens.limit(prep.limit, fixed_length),
    )


def _check_vocabulary(prep: TextPrep, model: onnx.ModelProto) -> None:
    """Refuse a tokeniser that has more tokens than the model's embedding table has rows."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Gather" and node.input[1] == "input_ids" and node.input[0] in shapes:
            rows = shapes[node.input[0]][0]
            if rows < prep.vocabulary:
                raise UserError(
                    f"it embeds {rows:,} tokens, and the tokeniser has {prep.vocabulary:,}. "
                    "Name the tokeniser that it was trained with."
                )


def _fit_image(prep: ImagePrep, model: onnx.ModelProto) -> ImagePrep:
    """Return the image preprocessing, pointed at the one input of this model that it fits."""
    ports = model_inputs(model)
    sides: tuple[int | str, ...] = prep.shape or ("height", "width")
    shape: tuple[int | str, ...] = ("batch", len(prep.mean), *sides)
    fitting = [port for port in ports if _is_float(port) and port.takes(shape)]
    with_usual_name = [port for port in fitting if port.name == prep.input]
    if with_usual_name:
        fitting = with_usual_name
    # Where the prepared size depends on the picture, the input must take any size.
    if len(fitting) != 1 or (prep.shape is None and _has_fixed_side(fitting[0])):
        raise UserError(
            f"the preprocessor gives float32 {shape_text(shape)}, which must fit one input. "
            f"Its inputs are: {list_ports(ports)}."
        )
    has_mask = any(port.name == "pixel_mask" for port in ports)
    return replace(prep, input=fitting[0].name, mask="pixel_mask" if has_mask else None)


def _is_float(port: Port) -> bool:
    return port.dtype is not None and port.dtype.kind == "f"


def _has_fixed_side(port: Port) -> bool:
    """Say whether an input of (batch, channels, height, width) fixes its height or its width."""
    return port.shape is not None and any(isinstance(dim, int) for dim in port.shape[2:])
