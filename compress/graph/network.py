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
from ndspark.ml.graph.editing.ir_nodes import values_read
from ndspark.ml.graph.model import binding, maps
from ndspark.ml.graph.model.linked import LinkedModel

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class NetworkNode:
    """One node, by the names of its values. `reads` adds those that its subgraphs capture."""

    name: str
    op_type: str
    domain: str
    input: Sequence[str]
    output: Sequence[str]
    reads: Sequence[str]
    attributes: Mapping[str, Any]

    @classmethod
    def from_ir(cls, node: ir.Node) -> "NetworkNode":
        return cls(
            node.name or "",
            node.op_type,
            node.domain,
            [(value and value.name) or "" for value in node.inputs],
            [value.name or "" for value in node.outputs],
            [value.name for value in values_read(node) if value.name and value.graph is node.graph],
            {name: _plain(attribute.value) for name, attribute in node.attributes.items()},
        )


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


@dataclass(frozen=True, eq=False)
class Network:
    """`interface` holds the inputs and outputs exactly as the user's model declares them.

    `origins` names, for each weight that an edit made, the original weight that it stands for.
    """

    model: ir.Model
    interface: onnx.GraphProto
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
        """The outputs but a decoder's cache, which only its own next step reads."""
        cache = caches(
            [binding.Port.of(value) for value in self.interface.output], self.input_ports
        )
        own = {port.name for port in cache}
        return [name for name in self.outputs if name not in own] or self.outputs

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    @functools.cached_property
    def nodes(self) -> list[NetworkNode]:
        return [NetworkNode.from_ir(node) for node in self.model.graph]

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        """The stored tensors, each with a `shape`, a `dtype` and a `size`."""
        return {name: value.const_value for name, value in self.model.graph.initializers.items()}

    @functools.cached_property
    def producers(self) -> dict[str, NetworkNode]:
        return {name: node for node in self.nodes for name in node.output}

    @functools.cached_property
    def readers(self) -> dict[str, list[NetworkNode]]:
        found: dict[str, list[NetworkNode]] = {}
        for node in self.nodes:
            for name in node.reads:
                found.setdefault(name, []).append(node)
        return found

    @functools.cached_property
    def activations(self) -> dict[str, int]:
        """The position that makes each tensor which depends on the inputs; -1 for an input."""
        found = {port.name: -1 for port in self.input_ports}
        for position, node in enumerate(self.nodes):
            if any(name in found for name in node.reads):
                found.update((name, position) for name in node.output if name)
        return found

    @functools.cached_property
    def captured_activations(self) -> set[str]:
        """The computed tensors that a body of `If`, `Loop` or `Scan` reads from outside."""
        inner = {name for node in self.nodes for name in node.reads if name not in node.input}
        return {name for name in inner if self.activations.get(name, -1) >= 0}

    def array(self, name: str) -> np.ndarray:
        return self.constants[name].numpy()

    def only_reader(self, name: str) -> NetworkNode | None:
        """Return the one node that reads a tensor, unless it is an output too."""
        readers = self.readers.get(name, [])
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Return these tensors and all that are computed from them."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node.reads):
                found.update(node.output)
        return found

    def nodes_between(self, have: Collection[str], want: Iterable[str]) -> list[NetworkNode]:
        """Return the nodes that compute `want` from `have`, in running order."""
        needed, nodes = {name for name in want if name not in have}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(name for name in node.reads if name not in have)
        return nodes[::-1]

    def extract(self, have: Mapping[str, np.ndarray], want: Sequence[str]) -> onnx.ModelProto:
        """Return a linked model that computes `want` from those of `have` that it needs."""
        nodes = self.nodes_between(have, want)
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        given = [name for name in read if name in have and name not in made]
        graph = ir.convenience.extract(self.model.graph, given, want)
        # Attention's shape inference takes an unknown width for 0.
        ranked = not any(node.op_type == "Attention" for node in nodes)
        sizes = _sizes_to_resize(nodes)
        for value, name in zip(graph.inputs, given, strict=True):
            value.type = ir.TensorType(ir.DataType.from_numpy(have[name].dtype))
            value.shape = ir.Shape([None] * have[name].ndim) if ranked else None
            if name in sizes and have[name].ndim == 1:
                value.shape = ir.Shape(have[name].shape)
        for value in graph.outputs:
            value.shape = None
        return storage.to_linked_proto(ir.Model(graph, ir_version=self.model.ir_version))

    def to_model(self) -> onnx.ModelProto:
        return self._with_interface(ir.to_proto(self.model))

    def to_linked_model(self) -> LinkedModel:
        """Return the model with its mapped weights left in their files."""
        return LinkedModel(self._with_interface(storage.to_linked_proto(self.model.clone())))

    def _with_interface(self, model: onnx.ModelProto) -> onnx.ModelProto:
        maps.restore(model)
        del model.graph.input[:], model.graph.output[:], model.graph.value_info[:]
        model.graph.input.extend(self.interface.input)
        model.graph.output.extend(self.interface.output)
        return model

    def outline(self) -> tuple[onnx.ModelProto, Tensors]:
        """Return the model with its large weights left out, and those as arrays."""
        model, arrays = self.model.clone(), {}
        for name, value in model.graph.initializers.items():
            if (
                isinstance(tensor := value.const_value, ir.Tensor)
                and tensor.size > storage.SMALL_TENSOR_SIZE
            ):
                arrays[name] = tensor.numpy()
                value.const_value = ir.ExternalTensor(
                    "weights", 0, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name
                )
        return ir.to_proto(model), arrays

    def __reduce__(self) -> tuple[Any, ...]:
        """Weights travel as arrays, so a task that maps them reads only those that it uses."""
        return _rebuilt, (*self.outline(), self.interface, self.origins)


def _sizes_to_resize(nodes: Sequence[NetworkNode]) -> set[str]:
    """Return each Resize's sizes and what they are made of. It is refused without their count."""
    found = set[str]()
    for node in reversed(nodes):
        if node.op_type != "Shape" and not found.isdisjoint(node.output):
            found.update(node.input)
        if node.op_type == "Resize":
            found.update(filter(None, node.input[3:]))
    return found


def _rebuilt(
    outline: onnx.ModelProto, arrays: Tensors, interface: onnx.GraphProto, origins: dict[str, str]
) -> Network:
    model = ir.from_proto(outline)
    for name, array in arrays.items():
        model.graph.initializers[name].const_value = storage.MappedTensor(array, name=name)
    return Network(model, interface, origins)
