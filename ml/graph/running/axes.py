"""Work out from a graph how each output relates to the rows of a batch.

Running the model cannot settle that: a detector may happen to find as many boxes as the batch has
rows, and one rare row may change its neighbours' results. So this asks a `trial` of the graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import onnx
from onnx import helper, inliner
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import body_nodes, node_reads, subgraphs, tensors
from ndspark.ml.graph.model import cascades
from ndspark.ml.graph.model.binding import Port, model_inputs, model_outputs
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.graph.running.batch_axes import (
    BatchLayout,
    batch_first,
    find_layout,
    main_input,
    try_axes,
)
from ndspark.ml.graph.running.trial.values import FREE_BATCH_SIZE, RowAxis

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

    port: Port  # Here, as in the fields below, the batch axis is moved to the front.
    rank: int | None
    has_rows: bool  # whether its first axis is the batch axis
    alone: bool  # whether it can only be split into rows if each has a run of its own
    free: tuple[int, ...] = ()  # the later axes that may grow with an input's, as tokens do
    batch_axis: int = 0  # where the model itself has the batch axis
    mixed_by: str | None = None  # the first node at which rows may affect each other, if any


@dataclass(frozen=True)
class Retrial:
    """A second trial, for a graph whose rows seemed to mix at the sizes that were guessed for it.

    Many exports declare an axis as free, and yet work at only one size, which a batch then shows.
    """

    graph: bytes
    input_axes: Mapping[str, int]

    def keeps_rows_apart(
        self, shapes: Mapping[str, tuple[int, ...]], outputs: Mapping[str, Output]
    ) -> bool:
        """Say whether rows stay apart in these outputs, in a batch whose feeds have `shapes`."""
        model = onnx.ModelProto.FromString(self.graph)
        inputs = {value.name: value for value in model.graph.input}
        for port in model_inputs(model):
            axis = self.input_axes[port.name]
            dims: list[int | None] = list(shapes[port.name])
            dims[axis] = batch_first(port, axis).fixed_batch
            element_type = inputs[port.name].type.tensor_type.elem_type
            inputs[port.name].type.CopyFrom(helper.make_tensor_type_proto(element_type, dims))
        values = try_axes(model, self.input_axes).trial.outputs
        return all(
            not values[name].mixed_by and values[name].rows == RowAxis(output.batch_axis)
            for name, output in outputs.items()
        )


class ModelAxes(NamedTuple):
    """How the rows of a batch go into a model, and come out of it."""

    layout: BatchLayout
    outputs: dict[str, Output]
    retrial: Retrial | None


def analyse(outline: onnx.ModelProto) -> dict[str, Output]:
    """Describe each output."""
    return analyse_model(outline).outputs


def analyse_model(outline: onnx.ModelProto) -> ModelAxes:
    """Find each input's batch axis, and describe each output."""
    # Inlining copies a model several times, and a trial needs only its small tensors.
    if not any(map(uses_external_data, tensors(outline))):
        outline = Weights().outline(outline)
    model = inliner.inline_local_functions(outline)
    cascades.drop_second_model(model.graph)
    _sort_nodes(model.graph)
    layout = find_layout(model)
    inputs = [batch_first(port, layout.axes[port.name]) for port in model_inputs(model)]
    data_dependent = _values_with_data_dependent_shapes(model.graph, set(layout.axes))
    outputs = {
        port.name: _describe(port, inputs, layout, port.name in data_dependent)
        for port in model_outputs(model)
    }
    has_guessed_sizes = any(
        port.shape is None or not all(isinstance(dim, int) for dim in port.shape[1:])
        for port in inputs
    )
    if layout.trial.keeps_rows_apart or not has_guessed_sizes:
        return ModelAxes(layout, outputs, None)
    return ModelAxes(layout, outputs, Retrial(model.SerializeToString(), layout.axes))


def _describe(port: Port, inputs: list[Port], layout: BatchLayout, depends_on_data: bool) -> Output:
    """Describe one output. `depends_on_data` says that the inputs' contents may size it."""
    value = layout.trial.outputs[port.name]
    batch_size = layout.trial.batch_size
    axis = _batch_axis(port, inputs, layout)
    declared = batch_first(port, axis)
    inferred = batch_first(replace(port, shape=None if port.dtype is None else value.shape), axis)
    shape = declared.shape if inferred.shape is None else inferred.shape
    first_size = inferred.fixed_batch or declared.fixed_batch
    batch_dims = (main_input(inputs).shape or ())[:1]
    declares_batch = any(batch_dims) and (declared.shape or ())[:1] == batch_dims
    if shape == () or first_size is not None:
        has_rows = first_size == batch_size or (first_size == 1 and declares_batch)
        # In a detector's [N, K, 4], the other rows of a batch would have a say in K.
        has_unknown_size = not all(isinstance(dim, int) for dim in (shape or ())[1:])
        can_run_one_row = batch_size in (1, FREE_BATCH_SIZE)
        rows_interfere = depends_on_data and has_unknown_size and can_run_one_row
        alone = first_size != batch_size or rows_interfere
    else:  # The trial could not find the size of the first axis.
        alone = depends_on_data or (value.rows is not None and value.rows != RowAxis(axis))
        has_rows = declares_batch or not alone
    rank = None if shape is None else len(shape)
    free_axes = _free_axes(declared, inferred, inputs, layout.free_size)
    return Output(declared, rank, has_rows, alone, free_axes, axis, value.mixed_by)


def _batch_axis(port: Port, inputs: list[Port], layout: BatchLayout) -> int:
    """Return the axis along which an output is split into rows.

    A model that takes its rows first, and can take one alone, is only ever split along the first.
    If its output has the rows elsewhere, each row runs alone and gets all of it.
    """
    main, trial = main_input(inputs), layout.trial
    if not layout.axes[main.name] and trial.batch_size in (1, FREE_BATCH_SIZE):
        return 0
    value = trial.outputs[port.name]
    if value.rows and value.dims[value.rows.axis] == trial.batch_size:
        return value.rows.axis
    name = main.shape[0] if main.shape else None
    dims = port.shape or ()
    return dims.index(name) if isinstance(name, str) and name in dims else 0


def _free_axes(
    declared: Port, inferred: Port, inputs: list[Port], trial_size: int
) -> tuple[int, ...]:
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
        if declared_dim in input_dims or inferred_dim == trial_size or may_be_tokens:
            axes.append(axis)
    return tuple(axes)


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Put the nodes in running order, which a trial needs and onnxruntime does not."""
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
