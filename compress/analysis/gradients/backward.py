"""The backward pass: from the gradients of some late tensors to those of earlier ones."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ndspark.compress.analysis.gradients.rules import ANY_INPUT_RULES, FIRST_INPUT_RULES, RULES
from ndspark.compress.analysis.gradients.step import BackwardStep
from ndspark.compress.graph.network import Network, NetworkNode, Tensors
from ndspark.compress.graph.partial import PartialSession

# The outputs of these do not move when their inputs move a little, so they need no rule.
_ZERO_GRADIENT = {
    *("Shape", "Size", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN"),
    *("IsInf", "ArgMax", "ArgMin", "Sign", "Floor", "Ceil", "Round"),
}


class BackwardPass:
    """Computes the gradients of the `wanted` tensors from those of the `ends`.

    If an operator on the way has no rule, the gradients of all tensors before it would be
    incomplete, so those get none.

    Attributes:
        blocking_operators: The operators on the way that have no rule.
        reachable: The wanted tensors that none of those comes after.
        needed_tensors: The activations that the forward pass must compute for this one.
    """

    def __init__(self, network: Network, wanted: Collection[str], ends: Collection[str]) -> None:
        self._network = network
        self._differentiable = set(wanted)  # the tensors that depend smoothly on a wanted one
        on_the_way = []
        for node in network.nodes_between((), ends):
            reads_wanted = not self._differentiable.isdisjoint(node.reads)
            if reads_wanted and node.op_type not in _ZERO_GRADIENT:
                self._differentiable.update(node.output)
                on_the_way.append(node)

        blocking = [node for node in on_the_way if not self._has_rule(node)]
        blocked_inputs = [name for node in blocking for name in node.reads]
        before_blocking = network.nodes_between((), blocked_inputs)
        unreachable = {name for node in before_blocking for name in node.output}
        self._nodes = [
            node
            for node in on_the_way
            if self._has_rule(node) and unreachable.isdisjoint(node.output)
        ]
        self._single_node_sessions: dict[str, PartialSession] = {}

        self.blocking_operators = sorted({node.op_type for node in blocking})
        self.reachable = set(wanted) - unreachable
        used = [name for node in self._nodes for name in (*node.input, *node.output) if name]
        self._stand_ins = _relu_stand_ins(network, self._nodes)
        kept = [name for name in used if name not in self._stand_ins]
        self.needed_tensors = [name for name in (*kept, *ends) if name not in network.constants]

    def __call__(self, values: Tensors, end_gradients: Tensors) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each reachable tensor's name and gradient. `values` holds the `needed_tensors`.

        A gradient is yielded as soon as it is complete, and then dropped, to save memory.
        """
        values = values | {name: values[other] for name, other in self._stand_ins.items()}
        gradients = dict(end_gradients)
        for node in reversed(self._nodes):
            if gradients.keys().isdisjoint(node.output):
                continue
            for name in node.output:
                if name in self.reachable and name in gradients:
                    yield name, gradients[name]
            step = self._step(node, values, _pop_output_gradients(node, values, gradients))
            for index, name in enumerate(node.input):
                if name not in self._differentiable or values[name].dtype.kind != "f":
                    continue
                gradient = RULES[node.op_type](step, index).astype(np.float32, copy=False)
                gradient = _unbroadcast(gradient, values[name].shape)
                gradients[name] = gradients[name] + gradient if name in gradients else gradient
        # What remains belongs to the earliest tensors, whose nodes the pass does not go through.
        for name, gradient in gradients.items():
            if name in self.reachable:
                yield name, gradient

    def _has_rule(self, node: NetworkNode) -> bool:
        if node.op_type == "Attention":
            has_cache = any(node.input[4:])
            return not node.domain and not has_cache  # onnxruntime's own Attention is another one.
        if node.op_type in FIRST_INPUT_RULES:
            return self._differentiable.isdisjoint(node.input[1:])
        return node.op_type in ANY_INPUT_RULES

    def _step(
        self, node: NetworkNode, values: Tensors, output_gradients: list[np.ndarray]
    ) -> BackwardStep:
        feeds = {name: self._value(name, values) for name in node.input if name}

        def rerun(first_input: np.ndarray) -> np.ndarray:
            output = node.output[0]
            if output not in self._single_node_sessions:
                self._single_node_sessions[output] = _single_node_session(self._network, node)
            return self._single_node_sessions[output](feeds | {node.input[0]: first_input})[output]

        inputs = [feeds[name] for name in node.input if name]
        output = self._value(node.output[0], values)
        return BackwardStep(node, self._network.opset, inputs, output, output_gradients, rerun)

    def _value(self, name: str, values: Tensors) -> np.ndarray:
        """Return an activation or a constant, in float32 if it is of any floating-point type."""
        array = values[name] if name in values else self._network.array(name)
        return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _pop_output_gradients(
    node: NetworkNode, values: Tensors, gradients: Tensors
) -> list[np.ndarray]:
    """Take out the gradients that a node's rule needs. An unused output has a gradient of zero."""
    outputs = node.output if node.op_type == "Split" else node.output[:1]
    return [
        gradients.pop(name) if name in gradients else np.zeros_like(values[name], np.float32)
        for name in outputs
    ]


def _relu_stand_ins(network: Network, nodes: Sequence[NetworkNode]) -> dict[str, str]:
    """Map a Relu's input to its output, where the rules read no more of the input than its shape.

    Such inputs are a quarter of a ResNet's activations, which then need not be kept.
    """
    linear = {node.output[0] for node in nodes if node.op_type in ("Conv", "Add")}
    return {
        node.input[0]: node.output[0]
        for node in nodes
        if node.op_type == "Relu" and node.input[0] in linear and network.only_reader(node.input[0])
    }


def _single_node_session(network: Network, node: NetworkNode) -> PartialSession:
    """Return a session that runs a copy of one node, with all its inputs fed, constants too."""
    attributes = dict(node.attributes)
    attributes.pop("antialias", None)
    if node.op_type == "Resize":  # Its rule needs a node that only copies values.
        attributes["mode"] = "nearest"
    inputs = {name: ir.val(name) for name in node.input if name}
    outputs = [ir.val(name) for name in node.output]
    node_inputs = [inputs.get(name) for name in node.input]
    copy = ir.node(node.op_type, node_inputs, attributes, domain=node.domain, outputs=outputs)
    graph = ir.Graph(
        list(inputs.values()), outputs, nodes=[copy], opset_imports=network.model.opset_imports
    )
    model = ir.Model(graph, ir_version=network.model.ir_version)
    return PartialSession(replace(network, model=model), node.output[:1])


def _unbroadcast(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Sum a gradient over the axes along which an input of this shape was broadcast."""
    if gradient.shape == shape:
        return gradient
    added_axes = tuple(range(gradient.ndim - len(shape)))
    stretched_axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return gradient.sum(axis=added_axes).sum(axis=stretched_axes, keepdims=True)
