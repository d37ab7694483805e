"""Give ONNX that was exported elsewhere the outputs that a task needs, by renaming or pooling."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ndspark.ml import graph
from ndspark.ml.graph.model.binding import Port, model_outputs
from ndspark.ml.hub.exporting.checkpoint import ExportWarning
from ndspark.ml.tasks import Embedding, Task
from ndspark.spark_ext.errors import UserError

if TYPE_CHECKING:  # That module imports torch, which only sentence-transformers' pooling needs.
    from ndspark.ml.hub.exporting.loaded import ExportableModel


def fit_outputs(
    model: onnx.ModelProto, task: Task, sentence_model: ExportableModel | None
) -> onnx.ModelProto:
    """Return the model with the outputs that the task needs, or refuse it. `model` may be changed.

    An encoder that gives a vector for each token is pooled, as `sentence_model` pools if there is
    one, and else by taking its first token.
    """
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
    by_name = {port.name: port for port in ports}
    # Exports of sentence-transformers models have their own name for the pooled output.
    recognised = by_name.get(needed_name) or by_name.get("sentence_embedding")
    port = recognised or ports[0]
    rank = task.output_rank if port.shape is None else len(port.shape)
    if isinstance(task, Embedding) and rank == 3:  # It is (rows, tokens, features).
        if sentence_model is None:
            return _pool_first_token(model, port)
        return _pool_like(sentence_model, model, port)
    if rank != task.output_rank or (len(ports) > 1 and recognised is None):
        raise UserError(
            f"the task {task.name!r} needs one output with {task.output_rank} axes, or one named "
            f"{needed_name}. It gives: {list_ports(ports)}."
        )
    return model if port.name == needed_name else graph.rename(model, {port.name: needed_name})


def list_ports(ports: Iterable[Port]) -> str:
    return ", ".join(f"{port.name} ({port})" for port in ports)


def _pool_first_token(model: onnx.ModelProto, token_vectors: Port) -> onnx.ModelProto:
    """Make the first token's vector the model's only output, `embedding`."""
    warnings.warn(
        "nothing says how it is pooled, so its embedding is its first token. For a "
        "sentence-transformers model, name the original with --preprocessor.",
        ExportWarning,
        stacklevel=1,
    )
    position = numpy_helper.from_array(np.array(0, np.int64), "embedding_position")
    model.graph.initializer.append(position)
    gather = helper.make_node("Gather", [token_vectors.name, position.name], ["embedding"], axis=1)
    model.graph.node.append(gather)
    assert token_vectors.shape is not None
    rows, _, features = token_vectors.shape
    dtype = _find_output(model, token_vectors.name).type.tensor_type.elem_type
    _set_outputs(model, [helper.make_tensor_value_info("embedding", dtype, [rows, features])])
    return model


def _pool_like(
    sentence_model: ExportableModel, model: onnx.ModelProto, token_vectors: Port
) -> onnx.ModelProto:
    """Return the model followed by all that comes after a sentence-transformers model's encoder."""
    from ndspark.ml.hub.exporting import from_sentence_transformers

    # The pooling needs the attention mask too, so the model passes it on as a second output.
    cast = helper.make_node("Cast", ["attention_mask"], ["pooled_mask"], to=TensorProto.INT64)
    model.graph.node.append(cast)
    mask = helper.make_tensor_value_info("pooled_mask", TensorProto.INT64, [None, None])
    _set_outputs(model, [_find_output(model, token_vectors.name), mask])
    links = [(token_vectors.name, "token_embeddings"), ("pooled_mask", "attention_mask")]
    return graph.merge(model, from_sentence_transformers.pooling_graph(sentence_model), links)


def _find_output(model: onnx.ModelProto, name: str) -> onnx.ValueInfoProto:
    return next(value for value in model.graph.output if value.name == name)


def _set_outputs(model: onnx.ModelProto, outputs: list[onnx.ValueInfoProto]) -> None:
    del model.graph.output[:]
    model.graph.output.extend(outputs)
