"""A model as a list of nodes that is cheap to edit, and any part of which can be run alone."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ml.graph import binding, runtime
from ml.graph.describe import node_reads

Tensors = dict[str, np.ndarray]

CORES = ContextVar("CORES", default=1)  # those of the task that is running


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


@dataclass(frozen=True)
class Edit:
    """The nodes that replace those at some positions, and new or changed constants."""

    nodes: Mapping[int, Sequence[onnx.NodeProto]]
    constants: Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Network:
    """`slots` holds one node for each position, in running order, until an edit puts several."""

    shell: onnx.ModelProto  # everything but the nodes and the initialisers
    slots: tuple[Sequence[onnx.NodeProto], ...]
    constants: Mapping[str, onnx.TensorProto]

    @property
    def inputs(self) -> list[str]:
        return [port.name for port in binding.model_inputs(self.shell)]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.shell.graph.output]

    @functools.cached_property
    def nodes(self) -> list[onnx.NodeProto]:
        return [node for slot in self.slots for node in slot]

    @functools.cached_property
    def producers(self) -> dict[str, onnx.NodeProto]:
        return {name: node for node in self.nodes for name in node.output}

    @functools.cached_property
    def readers(self) -> dict[str, list[int]]:
        """The positions that read each tensor. An output is read one past the last."""
        found: dict[str, list[int]] = {}
        for position, slot in enumerate(self.slots):
            for name in (name for node in slot for name in node_reads(node)):
                found.setdefault(name, []).append(position)
        for name in self.outputs:
            found.setdefault(name, []).append(len(self.slots))
        return found

    @functools.cached_property
    def born(self) -> dict[str, int]:
        """The position that makes each tensor which depends on the inputs; -1 for an input."""
        found = dict.fromkeys(self.inputs, -1)
        for position, slot in enumerate(self.slots):
            for node in slot:
                if any(name in found for name in node_reads(node)):
                    found.update((name, position) for name in node.output if name)
        return found

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def live(self, cut: int) -> list[str]:
        """Return the tensors made before position `cut` that the rest of the network needs."""
        made = [name for name, position in self.born.items() if position < cut]
        names = [name for name in made if self.readers.get(name, [-1])[-1] >= cut]
        tensors = []
        for name in names:  # a sequence cannot be saved as an array, so it is made again
            node = self.producers.get(name)
            if node and node.op_type in _MAKE_SEQUENCES:
                names += [source for source in node_reads(node) if source in self.born]
            else:
                tensors.append(name)
        return list(dict.fromkeys(tensors))

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Return these tensors and all that are computed from them."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node_reads(node)):
                found.update(node.output)
        return found

    def between(self, have: Collection[str], want: Iterable[str]) -> list[onnx.NodeProto]:
        """Return the nodes that compute `want` from `have`, in running order."""
        needed, nodes = {name for name in want if name not in have}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(name for name in node_reads(node) if name not in have)
        return nodes[::-1]

    def edited(self, *edits: Edit) -> "Network":
        slots, constants = list(self.slots), dict(self.constants)
        for edit in edits:
            for position, nodes in edit.nodes.items():
                slots[position] = nodes
            for name, array in edit.constants.items():
                constants[name] = numpy_helper.from_array(array, name)
        return replace(self, slots=tuple(slots), constants=constants)

    def part(self, have: Mapping[str, np.ndarray], want: Sequence[str]) -> onnx.ModelProto:
        """Return a model that computes `want` from those of `have` that it needs."""
        model = self._model(self.between(have, want), want)
        used = {name for node in model.graph.node for name in node_reads(node)}
        del model.graph.input[:], model.graph.output[:]
        for name in (name for name in have if name in used):
            kind = helper.np_dtype_to_tensor_dtype(have[name].dtype)
            shape = [None] * have[name].ndim
            model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in want)
        return model

    def to_model(self) -> onnx.ModelProto:
        """Return the whole model, without the nodes and constants that nothing needs."""
        return self._model(self.between((), self.outputs), self.outputs)

    def _model(self, nodes: Sequence[onnx.NodeProto], want: Sequence[str]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.shell)
        model.graph.node.extend(nodes)
        used = dict.fromkeys([*(name for node in nodes for name in node_reads(node)), *want])
        model.graph.initializer.extend(self.constants[n] for n in used if n in self.constants)
        return model


_MAKE_SEQUENCES = {"SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase"}


class Part:
    """Computes some of a network's tensors from others. Every call must offer the same names."""

    def __init__(self, network: Network, want: Iterable[str]) -> None:
        self._network, self._want = network, list(dict.fromkeys(want))
        self._session: ort.InferenceSession | None = None

    def __call__(self, have: Mapping[str, np.ndarray]) -> Tensors:
        found = {name: have[name] for name in self._want if name in have}
        if missing := [name for name in self._want if name not in have]:
            if self._session is None:
                model = self._network.part(have, missing)
                self._session = runtime.make_session(model, threads=CORES.get())
            feeds = {port.name: have[port.name] for port in self._session.get_inputs()}
            found.update(zip(missing, binding.run(self._session, feeds, missing), strict=True))
        return found
