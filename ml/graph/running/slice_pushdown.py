"""Compute only the first position of a tensor, where the model reads no other.

A transformer that classifies or embeds often reads only its first token's last state. Its last
layer then needs the query, the output projection and the feed-forward block for that token alone,
which spares five sixths of that layer. The outputs stay the same, apart from rounding.

No model is recognised as a whole. From each Gather of index 0, the need for one position is passed
back through the operators that treat each position by itself, as far as no other reader objects.
Axes are counted from the end here, as broadcasting counts them.

The compressor's `narrowing` makes the same change to the models that it writes, and follows more
operators. It runs the model to learn its shapes and needs onnx-ir, which would double the time that
a model takes to load. This module reads only the graph, and leaves alone what that does not prove.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import declared_opset, node_reads
from ndspark.ml.graph.editing.upgrade import ONNX_ERRORS
from ndspark.ml.graph.model.binding import Dim, Port

_MIN_OPSET = 13  # Before it, Softmax worked on several axes at once.
_PREFIX = "ndspark.first_position/"

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Where", "Clip", "Cast", "Identity"}
    | {"Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Tanh", "Sigmoid", "Softplus"}
    | {"Relu", "LeakyRelu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "Mish", "IsNaN"}
)
_ALONG_LAST_AXIS = ("Softmax", "LayerNormalization", "RMSNormalization")

_Axes = dict[int, int]  # For each input that is needed at one position, its slot and that axis.


def push_slices_down(outline: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent model that computes less, or the same object if nothing can be saved."""
    if declared_opset(outline) < _MIN_OPSET:
        return outline
    small_constants = _small_constants(outline.graph)
    if not any(_reads_index_zero(node, small_constants) for node in outline.graph.node):
        return outline
    try:
        inferred = shape_inference.infer_shapes(outline).graph
    except ONNX_ERRORS:
        return outline
    graph = _KnownGraph(inferred, small_constants)
    narrowed = graph.narrowed_nodes()
    if not any(outline.graph.node[index].op_type == "MatMul" for index in narrowed):
        return outline
    return _rewrite(outline, graph, narrowed)


def _small_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the constants of one element. An initialiser that is an input too is no constant."""
    inputs = {value.name for value in graph.input}
    stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in inputs}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            stored[node.output[0]] = node.attribute[0].t
    return {
        name: tensor
        for name, tensor in stored.items()
        if set(tensor.dims) <= {1} and not uses_external_data(tensor)
    }


def _attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name)
    return next(found, default)


def _reads_index_zero(node: onnx.NodeProto, constants: Mapping[str, onnx.TensorProto]) -> bool:
    if node.domain or node.op_type != "Gather" or node.input[1] not in constants:
        return False
    return _attribute(node, "axis", 0) != 0 and not numpy_helper.to_array(constants[node.input[1]])


class _KnownGraph:
    """A graph with what is known of its values, which says what each node needs of its inputs."""

    def __init__(self, graph: onnx.GraphProto, constants: Mapping[str, onnx.TensorProto]) -> None:
        self._graph = graph
        self._constants = constants
        ports = map(Port.of, (*graph.value_info, *graph.input, *graph.output))
        self.shapes: dict[str, Sequence[Dim]] = {
            port.name: port.shape for port in ports if port.shape is not None
        }
        self.shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}

    def narrowed_nodes(self) -> dict[int, tuple[int, _Axes]]:
        """Return the nodes that need compute only one position, by their index.

        Each has the axis of that position in its output, and in its inputs.
        """
        # Each reader of a value adds the axis on which it needs one position, or None for all.
        needs: dict[str, set[int | None]] = defaultdict(set)
        for value in self._graph.output:
            needs[value.name].add(None)
        narrowed = {}
        seen: set[str] = set()
        for index, node in reversed(list(enumerate(self._graph.node))):
            seen.update(node.output)
            if not seen.isdisjoint(node_reads(node)):
                return {}  # The nodes are not sorted, so not all readers are known in time.
            axes: _Axes = {}
            if _reads_index_zero(node, self._constants) and node.input[0] in self.shapes:
                axes = {0: self._axis_from_end(node.input[0], _attribute(node, "axis", 0))}
            elif len(node.output) == 1 and len(needs[node.output[0]]) == 1:
                (axis,) = needs[node.output[0]]
                if axis is not None and (axes := self._input_axes(node, axis)):
                    narrowed[index] = (axis, axes)
            for slot, name in enumerate(node.input):
                needs[name].add(axes.get(slot))
            for name in set(node_reads(node)).difference(node.input):
                needs[name].add(None)
        return narrowed

    def _axis_from_end(self, name: str, axis: int) -> int:
        return axis if axis < 0 else axis - len(self.shapes[name])

    def _input_axes(self, node: onnx.NodeProto, axis: int) -> _Axes:
        """Say how a node can compute one position on `axis`. The result is empty if it cannot."""
        if node.domain or not all(name in self.shapes for name in node.input if name):
            return {}
        operator = node.op_type
        if operator in _ELEMENTWISE:
            return self._broadcast_axes(node, axis)
        if operator in _ALONG_LAST_AXIS:
            first_mixed = self._axis_from_end(node.input[0], _attribute(node, "axis", -1))
            return self._broadcast_axes(node, axis) if axis < first_mixed else {}
        if operator == "ReduceMean":
            is_last_axis = _attribute(node, "axes", None) == [-1] or self._is(node.input[1:], -1)
            keeps_axes = _attribute(node, "keepdims", 1)
            return {0: axis} if is_last_axis and keeps_axes and axis < -1 else {}
        if operator == "MatMul":
            are_matrices = all(len(self.shapes[name]) >= 2 for name in node.input)
            return {0: axis} if are_matrices and axis == -2 else {}
        if operator == "Transpose" and (order := _attribute(node, "perm", None)):
            return {0: self._axis_from_end(node.input[0], order[axis])}
        if operator == "Reshape":
            return self._reshape_axes(node, axis)
        return {}

    def _is(self, names: Sequence[str], number: int) -> bool:
        """Say whether these values are one constant, which holds just this number."""
        if len(names) != 1 or names[0] not in self._constants:
            return False
        return bool(numpy_helper.to_array(self._constants[names[0]]).item() == number)

    def _broadcast_axes(self, node: onnx.NodeProto, axis: int) -> _Axes:
        """An input that is too short to have the axis is the same for every position."""
        inputs = enumerate(node.input)
        return {slot: axis for slot, name in inputs if name and len(self.shapes[name]) >= -axis}

    def _reshape_axes(self, node: onnx.NodeProto, axis: int) -> _Axes:
        """A Reshape keeps the positions apart if it changes only the axes after theirs."""
        before, after = self.shapes[node.input[0]], self.shapes.get(node.output[0], ())
        count = len(after) + axis + 1
        if count < 1 or None in after[:count] or tuple(before[:count]) != tuple(after[:count]):
            return {}
        return {0: count - 1 - len(before)}


def _rewrite(
    outline: onnx.ModelProto, known: _KnownGraph, narrowed: Mapping[int, tuple[int, _Axes]]
) -> onnx.ModelProto:
    """Return a copy with a Slice on each value that a narrowed node reads from any other node."""
    model = onnx.ModelProto()
    model.CopyFrom(outline)
    graph = model.graph
    narrow_values = {outline.graph.node[index].output[0] for index in narrowed}

    def add(operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = f"{_PREFIX}{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(values: Any) -> str:
        return add("Constant", [], value=numpy_helper.from_array(np.asarray(values)))

    del graph.node[:]
    for index, node in enumerate(outline.graph.node):
        inputs = list(node.input)
        if index in narrowed:
            output_axis, axes = narrowed[index]
            for slot, axis in axes.items():
                if inputs[slot] not in narrow_values:
                    bounds = [constant([number]) for number in (0, 1, axis)]
                    inputs[slot] = add("Slice", [inputs[slot], *bounds])
            if node.op_type == "Reshape":
                is_position = np.arange(-len(known.shapes[node.output[0]]), 0) == output_axis
                inputs[1] = add("Where", [constant(is_position), constant(1), inputs[1]])
        graph.node.append(node)
        graph.node[-1].input[:] = inputs
    del graph.value_info[:]
    graph.value_info.extend(v for v in outline.graph.value_info if v.name not in narrow_values)
    return model
