"""Give ONNX from elsewhere a preprocessor and a task. Its graph changes only to suit the task."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ndspark.ml import graph
from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.binding import Port, model_inputs, model_outputs, shape_text
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import pictures, tokens
from ndspark.ml.hub.exporting.checkpoint import Caution, Checkpoint
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks import Embedding, Task
from ndspark.spark_ext.errors import UserError, require


def preprocesses(checkpoint: Checkpoint) -> bool:
    timm = "architecture" in checkpoint.read()
    return timm or tokens.present(checkpoint) or pictures.present(checkpoint)


def attach(model: onnx.ModelProto, task: Task | None, giver: Checkpoint | None) -> onnx.ModelProto:
    """Return the model, which this may change, with a card of what it had and is given."""
    if task is None and giver is None:
        return model
    card, pooling = Card.of(model) or Card(None), None
    if giver is not None:
        offered, pooling = _offer(giver, model)
        card = replace(
            card,
            text=offered.text and _fit_text(offered.text, model),
            image=offered.image and _fit_image(offered.image, model),
        )
        if card.task is None and _is_like(model, offered, task):
            card = replace(offered, text=card.text, image=card.image, source=None)
    if task is not None and task.name != card.task_name:
        if card.task_name is not None:
            raise UserError(
                f"the task is {task.name!r}, but it was exported for {card.task_name!r}."
            )
        card = replace(card, task_name=task.name)
    if task is not None:
        model = _with_outputs(model, task, pooling)
    card.write(model)
    return model


def _offer(giver: Checkpoint, model: onnx.ModelProto) -> tuple[Card, Any]:
    """Return the card of the giver's own model, and that model if it says how to pool."""
    if not preprocesses(giver):
        card = giver.graph and Card.of(loading.parse_model(giver.graph)[0])
        if not card or not card.inputs:
            raise UserError(f"{giver.name} has no tokeniser and no image preprocessing.")
        return card, None
    for module in ("torch", giver.library):
        require(module, "hub")
    if giver.library == "sentence_transformers":
        from ndspark.ml.hub.exporting import from_sentence_transformers

        giver.check()
        loaded = from_sentence_transformers.load(giver, None, None)
        return loaded.card, loaded
    if giver.library == "timm":
        from ndspark.ml.hub.exporting import from_timm

        return from_timm.describe(giver), None
    from ndspark.ml.hub.exporting import from_transformers

    return from_transformers.describe(giver, [port.name for port in model_inputs(model)]), None


def _is_like(model: onnx.ModelProto, offered: Card, asked: Task | None) -> bool:
    """Say whether the model has the outputs of the giver's own, so that its classes apply."""
    task = offered.task
    if task is None or (asked is not None and asked.name != task.name):
        return False
    outputs = {port.name: port for port in model_outputs(model)}
    if len(task.outputs) > 1:
        return outputs.keys() >= set(task.outputs)
    if task.class_axis is None:
        return False
    port = outputs.get(task.outputs[0]) or (next(iter(outputs.values())) if asked else None)
    if port is None or len(port.shape or ()) != task.output_rank:
        return False
    width = (port.shape or ())[task.class_axis]
    return offered.classes is None or width == len(offered.classes)


def _listed(ports: list[Port]) -> str:
    return ", ".join(f"{port.name} ({port})" for port in ports)


def _fit_text(prep: TextPrep, model: onnx.ModelProto) -> TextPrep:
    ports = {port.name: port for port in model_inputs(model)}
    if "input_ids" not in ports:
        raise UserError(
            f"a tokeniser feeds input_ids, and its inputs are: {_listed(list(ports.values()))}. "
            "Rename them with ndspark.ml.graph.rename."
        )
    tables = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        embeds = node.op_type == "Gather" and node.input[1] == "input_ids"
        if embeds and (rows := tables.get(node.input[0], [np.inf])[0]) < prep.vocabulary:
            raise UserError(
                f"it embeds {rows:,} tokens, and the tokeniser has {prep.vocabulary:,}. "
                "Name the tokeniser that it was trained with."
            )
    length = (ports["input_ids"].shape or (None,))[-1]
    pads = {"attention_mask": 0, "token_type_ids": 0} | prep.pads
    return replace(
        prep,
        pads={name: pads[name] for name in ports if name in pads},
        limit=tokens.limit(prep.limit, length if isinstance(length, int) else None),
    )


def _fit_image(prep: ImagePrep, model: onnx.ModelProto) -> ImagePrep:
    ports = model_inputs(model)
    sides: tuple[int | str, ...] = prep.shape or ("height", "width")
    shape: tuple[int | str, ...] = ("batch", len(prep.mean), *sides)
    fitting = [p for p in ports if p.takes(shape) and p.dtype is not None and p.dtype.kind == "f"]
    fitting = [port for port in fitting if port.name == prep.input] or fitting
    fixed = fitting and any(isinstance(dim, int) for dim in (fitting[0].shape or ())[2:])
    if len(fitting) != 1 or (fixed and prep.shape is None):
        raise UserError(
            f"the preprocessor gives float32 {shape_text(shape)}, which must fit one input. "
            f"Its inputs are: {_listed(ports)}."
        )
    mask = next((port.name for port in ports if port.name == "pixel_mask"), None)
    return replace(prep, input=fitting[0].name, mask=mask)


def _with_outputs(model: onnx.ModelProto, task: Task, pooling: Any) -> onnx.ModelProto:
    """Return the model with the outputs that the task is read from."""
    ports = model_outputs(model)
    if len(task.outputs) > 1:
        if not {port.name for port in ports} >= set(task.outputs):
            *others, last = task.outputs
            raise UserError(
                f"the task {task.name!r} needs the outputs {', '.join(others)} and {last}. "
                f"It gives: {_listed(ports)}."
            )
        return model
    (wanted,) = task.outputs
    known = [p for name in (wanted, "sentence_embedding") for p in ports if p.name == name]
    port = (known or ports)[0]
    rank = task.output_rank if port.shape is None else len(port.shape)
    if isinstance(task, Embedding) and rank == 3:
        return _pooled(model, port, pooling)
    if rank != task.output_rank or (len(ports) > 1 and not known):
        raise UserError(
            f"the task {task.name!r} needs one output with {task.output_rank} axes, or one named "
            f"{wanted}. It gives: {_listed(ports)}."
        )
    return model if port.name == wanted else graph.rename(model, {port.name: wanted})


def _pooled(model: onnx.ModelProto, states: Port, pooling: Any) -> onnx.ModelProto:
    """Return the model with one embedding for each row, in place of one for each token."""
    width = (states.shape or ())[-1]
    kept = next(value for value in model.graph.output if value.name == states.name)
    outputs = model.graph.output
    if pooling is None:
        warnings.warn(
            "nothing says how it is pooled, so its embedding is its first token. For a "
            "sentence-transformers model, name the original with --preprocessor.",
            Caution,
            stacklevel=1,
        )
        first = numpy_helper.from_array(np.array(0, np.int64), "embedding_position")
        model.graph.initializer.append(first)
        node = helper.make_node("Gather", [states.name, first.name], ["embedding"], axis=1)
        shape = [(states.shape or ())[0], width]
        ends = [helper.make_tensor_value_info("embedding", kept.type.tensor_type.elem_type, shape)]
    else:
        node = helper.make_node("Cast", ["attention_mask"], ["pooled_mask"], to=_INT64)
        ends = [kept, helper.make_tensor_value_info("pooled_mask", _INT64, [None, None])]
    model.graph.node.append(node)
    del outputs[:]
    outputs.extend(ends)
    if pooling is None:
        return model
    from ndspark.ml.hub.exporting import from_sentence_transformers

    match = [(states.name, "token_embeddings"), ("pooled_mask", "attention_mask")]
    return graph.merge(model, from_sentence_transformers.pooling_graph(pooling), match)


_INT64 = onnx.TensorProto.INT64
