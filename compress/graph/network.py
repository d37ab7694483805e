"""A model on onnx-ir, indexed by name. It is never changed: an edit gives a new network."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ndspark.compress.graph import storage
from ndspark.ml.feeding.decoders import caches
from ndspark.ml.graph.editing.ir_nodes import name_of, subgraphs_of, values_read
from ndspark.ml.graph.model import binding, maps
from ndspark.ml.graph.model.linked import LinkedModel

Tensors = dict[str, np.ndarray]

SHAPE_OPERATORS = ("Shape", "Size")  # They read the shape of a tensor, and none of its values.


@dataclass(frozen=True, eq=False)
class NetworkNode:
    """A read-only view of a node, which refers to values by name and has plain attributes."""

    name: str
    op_type: str
    domain: str
    input: Sequence[str]
    output: Sequence[str]
    reads: Sequence[str]  # its inputs, and the values that its subgraphs read from the main graph
    attributes: Mapping[str, Any]
    subgraphs: Sequence[ir.Graph] = ()

    @classmethod
    def from_ir(cls, node: ir.Node) -> "NetworkNode":
        return cls(
            node.name or "",
            node.op_type,
            node.domain,
            [name_of(value) for value in node.inputs],
            [name_of(value) for value in node.outputs],
            [value.name for value in values_read(node) if value.name and value.graph is node.graph],
            {name: _plain_value(attribute) for name, attribute in node.attributes.items()},
            subgraphs_of(node),
        )


def _plain_value(attribute: ir.Attr) -> Any:
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


@dataclass(frozen=True, eq=False)
class Network:
    """The model that is being compressed, with indexes of its nodes and tensors."""

    model: ir.Model
    # An otherwise empty graph with the inputs and outputs just as the user's model declares them.
    interface: onnx.GraphProto
    # For each weight that an edit added, the name of the original weight that it replaces.
    origins: Mapping[str, str]

    def __post_init__(self) -> None:
        storage.spill_if_large(self.model)

    @functools.cached_property
    def input_ports(self) -> list[binding.Port]:
        return [binding.Port.of(value) for value in self.interface.input]

    @functools.cached_property
    def outputs(self) -> list[str]:
        return [value.name for value in self.interface.output]

    @functools.cached_property
    def main_outputs(self) -> list[str]:
        """The outputs except a decoder's key-value cache, which only its next step reads."""
        output_ports = [binding.Port.of(value) for value in self.interface.output]
        cache_names = {port.name for port in caches(output_ports, self.input_ports)}
        return [name for name in self.outputs if name not in cache_names] or self.outputs

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    @functools.cached_property
    def nodes(self) -> list[NetworkNode]:
        """The nodes of the main graph, in running order."""
        return [NetworkNode.from_ir(node) for node in self.model.graph]

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        """The stored tensors, each with a `shape`, a `dtype` and a `size`."""
        return {name: value.const_value for name, value in self.model.graph.initializers.items()}

    @functools.cached_property
    def producers(self) -> dict[str, NetworkNode]:
        """The node that computes each tensor."""
        return {name: node for node in self.nodes for name in node.output}

    @functools.cached_property
    def readers(self) -> dict[str, list[NetworkNode]]:
        """The nodes that read each tensor. A node that reads it twice is listed twice."""
        readers: dict[str, list[NetworkNode]] = {}
        for node in self.nodes:
            for name in node.reads:
                readers.setdefault(name, []).append(node)
        return readers

    @functools.cached_property
    def activations(self) -> dict[str, int]:
        """The tensors that depend on the inputs, each with its node's position. Inputs have -1."""
        positions = {port.name: -1 for port in self.input_ports}
        for position, node in enumerate(self.nodes):
            if any(name in positions for name in node.reads):
                positions.update((name, position) for name in node.output if name)
        return positions

    @functools.cached_property
    def captured_activations(self) -> set[str]:
        """The computed activations that a subgraph of `If`, `Loop` or `Scan` reads from outside."""
        captured = {name for node in self.nodes for name in node.reads if name not in node.input}
        return {name for name in captured if self.activations.get(name, -1) >= 0}

    def array(self, name: str) -> np.ndarray:
        """Return the data of a stored tensor."""
        return self.constants[name].numpy()

    def only_reader(self, name: str) -> NetworkNode | None:
        """Return the node that reads a tensor, if just one does and the tensor is no output."""
        readers = self.readers.get(name, [])
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Return these tensors and all that are computed from them."""
        reached = set(names)
        for node in self.nodes:
            if not reached.isdisjoint(node.reads):
                reached.update(node.output)
        return reached

    def nodes_between(self, available: Collection[str], wanted: Iterable[str]) -> list[NetworkNode]:
        """Return the nodes that compute the wanted tensors from those available, in order."""
        needed = {name for name in wanted if name not in available}
        nodes = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(name for name in node.reads if name not in available)
        return nodes[::-1]

    def infer_types(self) -> dict[str, onnx.TypeProto.Tensor]:
        """Return what ONNX's shape inference finds of the inner tensors' types and shapes."""
        outline, _ = self.outline()
        values = onnx.shape_inference.infer_shapes(outline).graph.value_info
        return {value.name: value.type.tensor_type for value in values}

    def extract(
        self, available: Mapping[str, np.ndarray], wanted: Sequence[str]
    ) -> onnx.ModelProto:
        """Return a linked model that computes the wanted tensors from those available.

        Its inputs are the available tensors that it needs. They keep their types and ranks, but
        their sizes are left free, so that one session serves every batch.
        """
        nodes = self.nodes_between(available, wanted)
        computed = {name for node in nodes for name in node.output}
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        inputs = [name for name in read if name in available and name not in computed]
        graph = ir.convenience.extract(self.model.graph, inputs, wanted)
        has_attention = any(node.op_type == "Attention" for node in nodes)
        resize_sizes = _resize_size_tensors(nodes)
        for value, name in zip(graph.inputs, inputs, strict=True):
            array = available[name]
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            if name in resize_sizes and array.ndim == 1:
                # onnxruntime refuses a Resize unless it knows how many sizes it is given.
                value.shape = ir.Shape(array.shape)
            elif has_attention:
                # Attention's shape inference would mistake an unknown width for 0.
                value.shape = None
            else:
                value.shape = ir.Shape([None] * array.ndim)
        for value in graph.outputs:
            value.shape = None
        return storage.to_linked_proto(ir.Model(graph, ir_version=self.model.ir_version))

    def to_model(self) -> onnx.ModelProto:
        """Return an ordinary model, with all its weights in memory."""
        return self._with_interface(ir.to_proto(self.model))

    def to_linked_model(self) -> LinkedModel:
        """Return the model with its memory-mapped weights left in their files."""
        return LinkedModel(self._with_interface(storage.to_linked_proto(self.model.clone())))

    def _with_interface(self, model: onnx.ModelProto) -> onnx.ModelProto:
        maps.restore(model)
        del model.graph.input[:], model.graph.output[:], model.graph.value_info[:]
        model.graph.input.extend(self.interface.input)
        model.graph.output.extend(self.interface.output)
        return model

    def outline(self) -> tuple[onnx.ModelProto, Tensors]:
        """Return the model without the data of its large weights, and that data as arrays."""
        model = self.model.clone()
        arrays = {}
        for name, value in model.graph.initializers.items():
            tensor = value.const_value
            if isinstance(tensor, ir.Tensor) and tensor.size > storage.SMALL_TENSOR_SIZE:
                arrays[name] = tensor.numpy()
                value.const_value = ir.ExternalTensor(
                    "weights", 0, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name
                )
        return ir.to_proto(model), arrays

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the weights as arrays, so that a task can map them and read only what it uses."""
        return _unpickle_network, (*self.outline(), self.interface, self.origins)


def _resize_size_tensors(nodes: Sequence[NetworkNode]) -> set[str]:
    """Return the `sizes` input of each Resize, and the tensors whose values go into it."""
    names: set[str] = set()
    for node in reversed(nodes):
        if node.op_type != "Shape" and not names.isdisjoint(node.output):
            names.update(node.input)
        if node.op_type == "Resize":
            names.update(name for name in node.input[3:] if name)
    return names


def _unpickle_network(
    outline: onnx.ModelProto, arrays: Tensors, interface: onnx.GraphProto, origins: dict[str, str]
) -> Network:
    model = ir.from_proto(outline)
    for name, array in arrays.items():
        model.graph.initializers[name].const_value = storage.MappedTensor(array, name=name)
    return Network(model, interface, origins)
