"""Give ONNX that was exported elsewhere the outputs that a task needs, by renaming or pooling."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ndspark.ml import graph
from ndspark.ml.graph.model.binding import Port, list_ports, model_outputs
from ndspark.ml.graph.model.describe import final_node
from ndspark.ml.hub.exporting import foreign_inputs
from ndspark.ml.hub.exporting.names import CLASS_TOKEN, EMBEDDING_NAMES, STATE_NAMES
from ndspark.ml.tasks import Embedding, Task
from ndspark.spark_ext.errors import UserError

if TYPE_CHECKING:  # That module imports torch, which only sentence-transformers' pooling needs.
    from ndspark.ml.hub.exporting.sentence_parts import SentenceParts


def fit_outputs(model: onnx.ModelProto, task: Task) -> onnx.ModelProto:
    """Return the model with its output named as the task needs, or refuse it."""
    ports = model_outputs(model)
    if len(task.outputs) > 1:
        if not {port.name for port in ports} >= set(task.outputs):
            *others, last = task.outputs
            raise UserError(
                f"the task {task.name!r} needs the outputs {', '.join(others)} and {last}. "
                f"It gives: {list_ports(ports)}."
            )
        return model

    (needed_name,) = task.outputs
    port = _find_port(ports, task.outputs) or (ports[0] if len(ports) == 1 else None)
    if port is None or (port.shape is not None and len(port.shape) != task.output_rank):
        raise UserError(
            f"the task {task.name!r} needs one output with {task.output_rank} axes, or one named "
            f"{needed_name}. It gives: {list_ports(ports)}."
        )
    if not isinstance(task, Embedding) and port.name in EMBEDDING_NAMES + STATE_NAMES:
        raise UserError(
            f"it gives {port.name}, so it is an encoder with no head for the task {task.name!r}. "
            "Use a model that was trained for that task, or rename an output that holds scores."
        )
    return _rename(model, port, needed_name)


def fit_embedding(
    model: onnx.ModelProto, parts: SentenceParts | None, *, always_pool: bool
) -> onnx.ModelProto:
    """Return the model with the output `embedding`, or refuse it. `model` may be changed.

    A vector for each token is pooled as the sentence-transformers `parts` say. `always_pool` does
    that even if the graph has a pooled output too, as the library does with its own folders.
    """
    ports = model_outputs(model)
    pooled = _find_port([port for port in ports if not _has_three_axes(port)], EMBEDDING_NAMES)
    states = _find_states(ports)
    if parts and states and (pooled is None or always_pool or parts.changes_pooled_output):
        return _pool_like(parts, model, states)
    if parts and parts.changes_pooled_output:
        raise UserError(
            f"{parts.checkpoint.name} leaves out its prompt or some features when it pools, which "
            f"needs an output with a vector for each token. The graph gives: {list_ports(ports)}."
        )
    if pooled:
        return _rename(model, pooled, "embedding")
    if states is None:
        return fit_outputs(model, Embedding())
    # A vision model is read as it would be if it were exported here.
    if any(CLASS_TOKEN in tensor.name for tensor in model.graph.initializer):
        return _take_class_token(model, states)
    takes_pixels = any(value.name == "pixel_values" for value in model.graph.input)
    if takes_pixels and (pooled := _find_port(ports, ("pooler_output",))):
        return _rename(model, pooled, "embedding")
    raise UserError(
        f"its {states.name} has a vector for each token, and nothing says how they are pooled. "
        "Name the sentence-transformers model that it came from with --preprocessor, or export "
        "the original checkpoint, or merge a graph that pools into it."
    )


def add_activation(model: onnx.ModelProto, reranker: SentenceParts) -> onnx.ModelProto:
    """Return the model followed by a CrossEncoder's activation, unless it ends with that."""
    activation = reranker.activation_graph()
    if activation is None:
        return model
    last_node = final_node(model.graph, "logits")
    if last_node is not None and last_node.op_type == activation.graph.node[-1].op_type:
        return model
    model = graph.rename(model, {"logits": "raw_scores"})
    return graph.merge(model, activation, [("raw_scores", "raw_scores")])


def _find_port(ports: list[Port], names: tuple[str, ...]) -> Port | None:
    """Return the port that has the earliest of these names."""
    by_name = {port.name: port for port in ports}
    return next((by_name[name] for name in names if name in by_name), None)


def _find_states(ports: list[Port]) -> Port | None:
    """Return the output of (rows, tokens, features), by its name or as the only one."""
    found = [port for port in ports if _has_three_axes(port) and port.name != "logits"]
    return _find_port(found, STATE_NAMES) or (found[0] if len(found) == 1 else None)


def _has_three_axes(port: Port) -> bool:
    return len(port.shape) == 3 if port.shape is not None else port.name in STATE_NAMES


def _rename(model: onnx.ModelProto, port: Port, name: str) -> onnx.ModelProto:
    return model if port.name == name else graph.rename(model, {port.name: name})


def _take_class_token(model: onnx.ModelProto, states: Port) -> onnx.ModelProto:
    """Make the first token's vector the model's only output, `embedding`."""
    position = numpy_helper.from_array(np.array(0, np.int64), "embedding_position")
    model.graph.initializer.append(position)
    gather = helper.make_node("Gather", [states.name, position.name], ["embedding"], axis=1)
    model.graph.node.append(gather)
    rows, _, features = states.shape or (None, None, None)
    dtype = _find_output(model, states.name).type.tensor_type.elem_type
    _set_outputs(model, [helper.make_tensor_value_info("embedding", dtype, [rows, features])])
    return model


def _pool_like(parts: SentenceParts, model: onnx.ModelProto, states: Port) -> onnx.ModelProto:
    """Return the model followed by all that comes after a sentence-transformers model's encoder."""
    # The pooling takes float32 states and the attention mask, so those become the outputs.
    cast = helper.make_node("Cast", [states.name], ["pooled_states"], to=TensorProto.FLOAT)
    model.graph.node.extend([cast, *foreign_inputs.mask_nodes(model, "pooled_mask")])
    shape = states.shape or (None, None, None)
    outputs = [
        helper.make_tensor_value_info("pooled_states", TensorProto.FLOAT, shape),
        helper.make_tensor_value_info("pooled_mask", TensorProto.INT64, [None, None]),
    ]
    _set_outputs(model, outputs)
    links = [("pooled_states", "token_embeddings"), ("pooled_mask", "attention_mask")]
    return graph.merge(model, parts.pooling_graph(), links)


def _find_output(model: onnx.ModelProto, name: str) -> onnx.ValueInfoProto:
    return next(value for value in model.graph.output if value.name == name)


def _set_outputs(model: onnx.ModelProto, outputs: list[onnx.ValueInfoProto]) -> None:
    del model.graph.output[:]
    model.graph.output.extend(outputs)
