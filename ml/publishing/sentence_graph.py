"""Give an embedder's graph the inputs and the output that sentence-transformers' ONNX backend uses.

That backend feeds padded batches, and pools an output named `last_hidden_state`. An export has its
pooling, Dense layers and normalising inside it, and compression may have changed them. So they stay
there, and `last_hidden_state` is the finished embedding, as a sequence of one token.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ndspark.ml.graph.editing.renaming import with_prefix
from ndspark.ml.graph.model.binding import model_inputs
from ndspark.ml.graph.running import axes
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks import Embedding

_MASK = "attention_mask"
_STATES = "last_hidden_state"
_PREFIX = "model/"  # It keeps the embedder's own names apart from those that are added here.
(_EMBEDDING,) = Embedding.outputs


def for_backend(outline: onnx.ModelProto, text: TextPrep, width: int) -> onnx.ModelProto:
    """Return the graph for the backend, with no card. An embedding has `width` features."""
    embedder = with_prefix(outline.graph, _PREFIX)
    inputs = {
        name: helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"])
        for name in (*text.inputs, _MASK)
    }
    types = {value.name: value.type.tensor_type.elem_type for value in outline.graph.input}
    is_padded = takes_padded_batches(outline, text)
    feeding = [] if is_padded else _one_row_nodes(text.inputs)
    for name in text.inputs:
        source = name if is_padded else f"row/{name}"
        feeding.append(helper.make_node("Cast", [source], [_PREFIX + name], to=types[name]))
    nodes = [
        *feeding,
        *embedder.node,
        helper.make_node("Cast", [_PREFIX + _EMBEDDING], ["vectors"], to=TensorProto.FLOAT),
    ]
    states = helper.make_tensor_value_info(_STATES, TensorProto.FLOAT, ["batch", 1, width])
    if is_padded:
        nodes += [
            _constant("states_shape", [-1, 1, width]),
            helper.make_node("Reshape", ["vectors", "states_shape"], [_STATES]),
        ]
        graph = _replace_nodes(embedder, nodes, list(inputs.values()), [states])
    else:
        loop = _loop_over_rows(embedder, nodes, width)
        graph = helper.make_graph(loop, outline.graph.name, list(inputs.values()), [states])
    return helper.make_model(
        graph,
        ir_version=max(outline.ir_version, 4),  # Before 4, each weight had to be an input too.
        opset_imports=outline.opset_import,
        functions=outline.functions,
    )


def takes_padded_batches(outline: onnx.ModelProto, text: TextPrep) -> bool:
    """Say whether a text gets the same embedding in a padded batch as it does alone."""
    if text.never_pad or _MASK not in text.inputs:
        return False
    if any(port.fixed_batch for port in model_inputs(outline)):
        return False
    embedding = axes.analyse(outline)[_EMBEDDING]
    return not (embedding.alone or embedding.mixed_by)


def _one_row_nodes(names: tuple[str, ...]) -> list[onnx.NodeProto]:
    """Return nodes that take the row `index` of each input, without its padding, as `row/NAME`."""
    nodes = [
        _constant("row_shape", [1, -1]),
        helper.make_node("Gather", [_MASK, "index"], ["row_mask"]),
        helper.make_node("Cast", ["row_mask"], ["is_token"], to=TensorProto.BOOL),
    ]
    for name in names:
        nodes += [
            helper.make_node("Gather", [name, "index"], [f"padded/{name}"]),
            helper.make_node("Compress", [f"padded/{name}", "is_token"], [f"tokens/{name}"]),
            helper.make_node("Reshape", [f"tokens/{name}", "row_shape"], [f"row/{name}"]),
        ]
    return nodes


def _loop_over_rows(
    embedder: onnx.GraphProto, nodes: list[onnx.NodeProto], width: int
) -> list[onnx.NodeProto]:
    """Return nodes that run `nodes` for each row, and stack their `vectors` of (1, width)."""
    describe = helper.make_tensor_value_info
    body = _replace_nodes(
        embedder,
        [*nodes, helper.make_node("Identity", ["condition"], ["next_condition"])],
        [describe("index", TensorProto.INT64, []), describe("condition", TensorProto.BOOL, [])],
        [
            describe("next_condition", TensorProto.BOOL, []),
            describe("vectors", TensorProto.FLOAT, [1, width]),
        ],
    )
    return [
        _constant("first_axis", 0),
        helper.make_node("Shape", [_MASK], ["batch_shape"]),
        helper.make_node("Gather", ["batch_shape", "first_axis"], ["row_count"]),
        helper.make_node("Loop", ["row_count", ""], [_STATES], body=body),
    ]


def _replace_nodes(
    embedder: onnx.GraphProto,
    nodes: list[onnx.NodeProto],
    inputs: list[onnx.ValueInfoProto],
    outputs: list[onnx.ValueInfoProto],
) -> onnx.GraphProto:
    """Return a graph of these nodes, with the embedder's weights and declared shapes."""
    return helper.make_graph(
        nodes,
        embedder.name,
        inputs,
        outputs,
        embedder.initializer,
        value_info=embedder.value_info,
        sparse_initializer=embedder.sparse_initializer,
    )


def _constant(name: str, value: int | list[int]) -> onnx.NodeProto:
    tensor = numpy_helper.from_array(np.array(value, np.int64))
    return helper.make_node("Constant", [], [name], value=tensor)
