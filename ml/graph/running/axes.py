"""Work out from a graph whether each output has one entry for each row of a batch.

No run can settle that: a detector may find as many boxes as the batch has rows.
"""

from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

import onnx
from onnx import inliner, shape_inference
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import (
    body_nodes,
    node_reads,
    subgraphs,
    tensors,
)
from ndspark.ml.graph.model.binding import Port, model_inputs, model_outputs
from ndspark.ml.graph.model.weights import Weights

_ROWS, _SIDE = 1009, 224  # sizes to try for the batch axis and for the other free axes

# The inputs of each operator whose values, and not just shapes, decide the size of its result.
_SIZING = {
    **dict.fromkeys(("NonZero", "NonMaxSuppression", "Unique", "Range"), slice(None)),
    **dict.fromkeys(("Compress", "Slice", "Reshape", "Expand", "Tile", "TopK"), slice(1, None)),
    **dict.fromkeys(("Resize", "Pad", "Split"), slice(1, None)),
    **dict.fromkeys(("ConstantOfShape", "If"), slice(1)),
    "Loop": slice(2),
}


@dataclass(frozen=True)
class Output:
    port: Port
    rank: int | None
    has_rows: bool  # its first axis is the batch's
    alone: bool  # each row needs a run of its own
    free: tuple[int, ...] = ()  # the later axes that may grow with an input's, as tokens do


def _sized_by_data(graph: onnx.GraphProto, inputs: set[str]) -> set[str]:
    """Return the values whose shapes can depend on the values of the inputs."""
    valued, sized = set(inputs), set[str]()
    for node in graph.node:
        reads = node_reads(node)
        inner = [n for g in subgraphs(node) for n in body_nodes(g)]
        if (
            sized.intersection(reads)
            or valued.intersection(node.input[_SIZING.get(node.op_type, slice(0))])
            or any(n.op_type in ("NonZero", "NonMaxSuppression", "Compress") for n in inner)
        ):
            sized.update(filter(None, node.output))
            valued.update(filter(None, node.output))
        elif valued.intersection(reads) and node.op_type not in ("Shape", "Size"):
            valued.update(filter(None, node.output))
    return sized


def _sort(graph: onnx.GraphProto) -> None:
    """Put the nodes in running order. onnxruntime takes them in any, but shape inference not."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {
        i: [makers[n] for n in node_reads(node) if n in makers] for i, node in enumerate(nodes)
    }
    if any(maker > index for index, found in needs.items() for maker in found):
        with suppress(CycleError):  # onnxruntime will say so
            ordered = [nodes[index] for index in TopologicalSorter(needs).static_order()]
            graph.ClearField("node")
            graph.node.extend(ordered)


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Shape inference copies a model several times, and needs only its small tensors."""
    held = any(uses_external_data(tensor) for tensor in tensors(model))
    return model if held else Weights().outline(model)


def _trial(outline: onnx.ModelProto, rows: int) -> onnx.ModelProto:
    """Return the model with the shapes that it has for a batch of `rows`, declared or not."""
    trial = inliner.inline_local_functions(_without_weights(outline))
    _sort(trial.graph)
    del trial.graph.value_info[:]
    for value in trial.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in trial.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value <= 0:
                dim.dim_value = _SIDE if axis else rows
    with suppress(shape_inference.InferenceError):
        return shape_inference.infer_shapes(trial, data_prop=True)
    return trial


def _free(declared: Port, tried: Port, inputs: list[Port]) -> tuple[int, ...]:
    """An axis of unknown size could count classes, so only the first of several is assumed."""
    rank = len(declared.shape or tried.shape or ())
    names = {dim for port in inputs for dim in (port.shape or ())[1:] if isinstance(dim, str)}
    unknown = (None,) * rank
    sizes = enumerate(zip(declared.shape or unknown, tried.shape or unknown, strict=False))
    return tuple(
        axis
        for axis, (named, found) in sizes
        if axis
        and not isinstance(named, int)
        and (
            named in names
            or found == _SIDE
            or (axis == 1 < rank - 1 and not isinstance(found, int))
        )
    )


def analyse(outline: onnx.ModelProto) -> dict[str, Output]:
    """Describe each output, for a model whose inputs' first axis counts rows."""
    inputs = model_inputs(outline)
    lead = min(inputs, key=lambda port: -min(len(port.shape or ()), 2))
    rows, axis = lead.fixed_batch or _ROWS, (lead.shape or (None,))[0]
    trial = _trial(outline, rows)
    sized = _sized_by_data(trial.graph, {port.name for port in inputs})
    outputs = {}
    for port, tried in zip(model_outputs(outline), model_outputs(trial), strict=True):
        shape = port.shape if tried.shape is None else tried.shape
        declared = axis is not None and (port.shape or ())[:1] == (axis,)
        first = tried.fixed_batch or port.fixed_batch
        if shape == () or first is not None:
            has_rows = first == rows or (first == 1 and declared)
            # In [N, K, 4], the other rows of a batch would decide K.
            varies = port.name in sized and not all(isinstance(d, int) for d in (shape or ())[1:])
            alone = first != rows or (varies and rows in (1, _ROWS))
        else:
            alone = port.name in sized
            has_rows = declared or not alone
        rank = None if shape is None else len(shape)
        outputs[port.name] = Output(port, rank, has_rows, alone, _free(port, tried, inputs))
    return outputs
