"""Back-propagate through an ONNX graph, in NumPy, from activations that onnxruntime computed."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ndspark.compress.analysis.gradient_rules import ANY_INPUT, FIRST_INPUT, RULES, Step
from ndspark.compress.graph.network import Network, NetworkNode, Tensors
from ndspark.compress.graph.partial import PartialSession

_FLAT = {  # their outputs do not move when their inputs move a little
    *("Shape", "Size", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN"),
    *("IsInf", "ArgMax", "ArgMin", "Sign", "Floor", "Ceil", "Round"),
}


def _unbroadcast(slope: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if slope.shape == shape:
        return slope
    slope = slope.sum(axis=tuple(range(slope.ndim - len(shape))))
    return slope.sum(axis=tuple(a for a, size in enumerate(shape) if size == 1), keepdims=True)


class Backward:
    """Gives the gradients of `wanted` tensors from those of the `ends`.

    An operator with no rule hides everything before it. `blocked` names those that do.
    """

    def __init__(self, network: Network, wanted: Collection[str], ends: Collection[str]) -> None:
        self._network = network
        self._carrying, self._nodes = set(wanted), []
        for node in network.nodes_between((), ends):
            if node.op_type not in _FLAT and not self._carrying.isdisjoint(node.reads):
                self._carrying.update(node.output)
                self._nodes.append(node)
        blocked = [node for node in self._nodes if not self._has_rule(node)]
        self.blocked = sorted({node.op_type for node in blocked})
        behind = [name for node in blocked for name in node.reads]
        hidden = {name for node in network.nodes_between((), behind) for name in node.output}
        self._nodes = [node for node in self._nodes if hidden.isdisjoint(node.output)]
        self._nodes = [node for node in self._nodes if self._has_rule(node)]
        self.wanted = set(wanted) - hidden
        touched = [name for node in self._nodes for name in (*node.input, *node.output) if name]
        self.needs = [name for name in (*touched, *ends) if name not in network.constants]
        self._parts: dict[str, PartialSession] = {}

    def _has_rule(self, node: NetworkNode) -> bool:
        alone = self._carrying.isdisjoint(node.input[1:])
        if node.op_type == "Attention" and (node.domain or any(node.input[4:])):
            return False
        return node.op_type in ANY_INPUT or (node.op_type in FIRST_INPUT and alone)

    def _value(self, name: str, values: Tensors) -> np.ndarray:
        array = values[name] if name in values else self._network.array(name)
        return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array

    def _alone(self, node: NetworkNode) -> PartialSession:
        if node.output[0] not in self._parts:
            options = dict(node.attributes) | (
                {"mode": "nearest"} if node.op_type == "Resize" else {}
            )
            options.pop("antialias", None)
            given = {name: ir.val(name) for name in node.input if name}
            results = [ir.val(name) for name in node.output]
            sources = [given.get(name) for name in node.input]
            copy = ir.node(node.op_type, sources, options, domain=node.domain, outputs=results)
            model = self._network.model
            graph = ir.Graph(
                list(given.values()), results, nodes=[copy], opset_imports=model.opset_imports
            )
            alone = replace(self._network, model=ir.Model(graph, ir_version=model.ir_version))
            self._parts[node.output[0]] = PartialSession(alone, node.output[:1])
        return self._parts[node.output[0]]

    def _step(self, node: NetworkNode, values: Tensors, slopes: Tensors) -> Step:
        given = {name: self._value(name, values) for name in node.input if name}
        own = [
            slopes.pop(name) if name in slopes else np.zeros_like(values[name], np.float32)
            for name in node.output[: None if node.op_type == "Split" else 1]
        ]

        def again(first: np.ndarray) -> np.ndarray:
            return self._alone(node)(given | {node.input[0]: first})[node.output[0]]

        x = [given[name] for name in node.input if name]
        return Step(node, self._network.opset, x, self._value(node.output[0], values), own, again)

    def __call__(self, values: Tensors, slopes: Tensors) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each wanted tensor that has a gradient, with it. `values` holds all of `needs`."""
        slopes = dict(slopes)
        for node in reversed(self._nodes):
            if slopes.keys().isdisjoint(node.output):
                continue
            yield from ((n, slopes[n]) for n in node.output if n in self.wanted and n in slopes)
            step = self._step(node, values, slopes)
            for index, name in enumerate(node.input):
                if name in self._carrying and values[name].dtype.kind == "f":
                    slope = RULES[node.op_type](step, index).astype(np.float32, copy=False)
                    slope = _unbroadcast(slope, values[name].shape)
                    slopes[name] = slopes[name] + slope if name in slopes else slope
        yield from ((name, slope) for name, slope in slopes.items() if name in self.wanted)
