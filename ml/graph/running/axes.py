"""Work out from a graph whether each output has one entry for each row of a batch.

Running the model cannot settle that: a detector may happen to find as many boxes as the batch has
rows. So this runs shape inference with unusual input sizes, and sees where those sizes come out.
"""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

import onnx
from onnx import inliner, shape_inference
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import body_nodes, node_reads, subgraphs, tensors
from ndspark.ml.graph.model.binding import Port, model_inputs, model_outputs
from ndspark.ml.graph.model.weights import Weights

_TRIAL_BATCH_SIZE = 1009  # This is a prime, which no other axis is likely to have as its size.
_TRIAL_AXIS_SIZE = 224  # This is for all other free axes, and suits most models of pictures.

# For each operator, the inputs whose values, and not just shapes, decide the size of its result.
_SIZE_DECIDING_INPUTS = {
    **dict.fromkeys(("NonZero", "NonMaxSuppression", "Unique", "Range"), slice(None)),
    **dict.fromkeys(("Compress", "Slice", "Reshape", "Expand", "Tile", "TopK"), slice(1, None)),
    **dict.fromkeys(("Resize", "Pad", "Split"), slice(1, None)),
    **dict.fromkeys(("ConstantOfShape", "If"), slice(1)),
    "Loop": slice(2),
}
_FILTERS = ("NonZero", "NonMaxSuppression", "Compress")


@dataclass(frozen=True)
class Output:
    """How one output of a model relates to the rows of a batch."""

    port: Port
    rank: int | None
    has_rows: bool  # whether its first axis is the batch axis
    alone: bool  # whether each row needs a run of its own
    free: tuple[int, ...] = ()  # the later axes that may grow with an input's, as tokens do


def analyse(outline: onnx.ModelProto) -> dict[str, Output]:
    """Describe each output, for a model whose inputs' first axis counts rows."""
    inputs = model_inputs(outline)
    # The batch axis is read from the first input with two axes or more, or else with one.
    main_input = max(inputs, key=lambda port: min(len(port.shape or ()), 2))
    batch_size = main_input.fixed_batch or _TRIAL_BATCH_SIZE
    batch_dim = main_input.shape[0] if main_input.shape else None
    trial = _infer_trial_shapes(outline, batch_size)
    data_dependent = _values_with_data_dependent_shapes(trial.graph, {port.name for port in inputs})

    outputs = {}
    for declared, inferred in zip(model_outputs(outline), model_outputs(trial), strict=True):
        shape = declared.shape if inferred.shape is None else inferred.shape
        first_size = inferred.fixed_batch or declared.fixed_batch
        declares_batch = batch_dim is not None and (declared.shape or ())[:1] == (batch_dim,)
        depends_on_data = declared.name in data_dependent
        if shape == () or first_size is not None:
            has_rows = first_size == batch_size or (first_size == 1 and declares_batch)
            # In a detector's [N, K, 4], the other rows of a batch would have a say in K.
            has_unknown_size = not all(isinstance(dim, int) for dim in (shape or ())[1:])
            can_run_one_row = batch_size in (1, _TRIAL_BATCH_SIZE)
            rows_interfere = depends_on_data and has_unknown_size and can_run_one_row
            alone = first_size != batch_size or rows_interfere
        else:  # Shape inference could not find the size of the first axis.
            alone = depends_on_data
            has_rows = declares_batch or not alone
        rank = None if shape is None else len(shape)
        free_axes = _free_axes(declared, inferred, inputs)
        outputs[declared.name] = Output(declared, rank, has_rows, alone, free_axes)
    return outputs


def _free_axes(declared: Port, inferred: Port, inputs: list[Port]) -> tuple[int, ...]:
    """Return the axes of an output, after the first, whose size follows that of an input's axis."""
    input_dims = {dim for port in inputs for dim in (port.shape or ())[1:] if isinstance(dim, str)}
    rank = len(declared.shape or inferred.shape or ())
    unknown = (None,) * rank
    dims = zip(declared.shape or unknown, inferred.shape or unknown, strict=False)
    axes = []
    for axis, (declared_dim, inferred_dim) in enumerate(dims):
        if axis == 0 or isinstance(declared_dim, int):
            continue
        # A last axis of unknown size could count classes, but axis 1 of three is taken for tokens.
        may_be_tokens = axis == 1 and rank > 2 and not isinstance(inferred_dim, int)
        if declared_dim in input_dims or inferred_dim == _TRIAL_AXIS_SIZE or may_be_tokens:
            axes.append(axis)
    return tuple(axes)


def _infer_trial_shapes(model: onnx.ModelProto, batch_size: int) -> onnx.ModelProto:
    """Return a copy with the shapes that follow from the trial sizes, whatever was declared."""
    # Shape inference copies a model several times, and needs only its small tensors.
    if not any(map(uses_external_data, tensors(model))):
        model = Weights().outline(model)
    trial = inliner.inline_local_functions(model)
    _sort_nodes(trial.graph)
    del trial.graph.value_info[:]
    for value in trial.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in trial.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value <= 0:
                dim.dim_value = batch_size if axis == 0 else _TRIAL_AXIS_SIZE
    try:
        return shape_inference.infer_shapes(trial, data_prop=True)
    except shape_inference.InferenceError:
        return trial


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Put the nodes in running order, which shape inference needs and onnxruntime does not."""
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    predecessors = {
        index: [producers[name] for name in node_reads(node) if name in producers]
        for index, node in enumerate(nodes)
    }
    if all(max(before, default=0) <= index for index, before in predecessors.items()):
        return
    try:
        ordered = [nodes[index] for index in TopologicalSorter(predecessors).static_order()]
    except CycleError:
        return  # onnxruntime reports the cycle when it loads the model.
    graph.ClearField("node")
    graph.node.extend(ordered)


def _values_with_data_dependent_shapes(graph: onnx.GraphProto, inputs: set[str]) -> set[str]:
    """Return the values whose shapes can depend on the contents of the inputs."""
    contents_depend = set(inputs)
    shapes_depend: set[str] = set()
    for node in graph.node:
        reads = node_reads(node)
        outputs = [name for name in node.output if name]
        size_deciding = node.input[_SIZE_DECIDING_INPUTS.get(node.op_type, slice(0))]
        inner_nodes = [inner for subgraph in subgraphs(node) for inner in body_nodes(subgraph)]
        if (
            shapes_depend.intersection(reads)
            or contents_depend.intersection(size_deciding)
            or any(inner.op_type in _FILTERS for inner in inner_nodes)
        ):
            shapes_depend.update(outputs)
            contents_depend.update(outputs)
        elif contents_depend.intersection(reads) and node.op_type not in ("Shape", "Size"):
            contents_depend.update(outputs)
    return shapes_depend
