"""Recognise what multiplies values by a gate: hard-swish, SiLU, GELU, squeeze-and-excitation.

Exporters spell the activations in many ways. So a run of elementwise nodes is evaluated on a
grid of numbers, and recognised by the function that it computes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import erf, expit, ndtr

from ndspark.compress.graph.network import Network, NetworkNode

_GRID = np.concatenate([[-1e3], np.linspace(-12, 12, 97), [1e3]])
_MAX_NODES = 6  # in one activation
_SUMMARISING = {"GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "Shape"}


def _hard_sigmoid(x: np.ndarray, alpha: float = 1 / 6, beta: float = 0.5) -> np.ndarray:
    return np.clip(alpha * x + beta, 0, 1)


# Each takes a node's attributes and its inputs, of which an absent one is None.
_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": lambda _, a, b: a + b,
    "Mul": lambda _, a, b: a * b,
    "Div": lambda _, a, b: a / b,
    "Relu": lambda _, x: np.maximum(x, 0),
    "Clip": lambda _, x, low=None, high=None: np.clip(x, low, high),
    "Erf": lambda _, x: erf(x),
    "Gelu": lambda _, x: x * ndtr(x),  # Its tanh form counts as the same function.
    "Sigmoid": lambda _, x: expit(x),
    "HardSigmoid": lambda given, x: _hard_sigmoid(x, **({"alpha": 0.2} | given)),
    "HardSwish": lambda _, x: x * _hard_sigmoid(x),
    "Swish": lambda given, x: x * expit(given.get("alpha", 1) * x),
}


@dataclass(frozen=True)
class GatedActivation:
    """Nodes that compute `source * gate(source)`, and are the only readers of `source`."""

    source: str
    nodes: Sequence[NetworkNode]
    is_hard: bool  # The gate is hard-swish's straight ramp, and not SiLU's sigmoid.

    @property
    def result(self) -> str:
        return self.nodes[-1].output[0]

    @property
    def saturation(self) -> float:
        """Beyond this distance from zero, the gate is 0 or 1 when it is rounded to 8 bits."""
        return 3.0 if self.is_hard else 6.3


def gated_activations(network: Network) -> dict[str, GatedActivation]:
    """Return the hard-swishes and SiLUs, by their sources."""
    found = {}
    for node in network.nodes:
        if activation := gated_activation_of(network, node.output[0]):
            found[activation.source] = activation
    return found


def gated_activation_of(network: Network, source: str) -> GatedActivation | None:
    """Return the hard-swish or SiLU that alone reads a tensor, if there is one."""
    for nodes, result in _elementwise_runs(network, source):
        for is_hard, gate in ((True, _hard_sigmoid), (False, expit)):
            if _is_gated_by(gate, result):
                return GatedActivation(source, nodes, is_hard)
    return None


def gelu_result_of(network: Network, source: str) -> str | None:
    """Return the result of the GELU that alone reads a tensor, if there is one."""
    for nodes, result in _elementwise_runs(network, source):
        if _is_gated_by(ndtr, result):
            return nodes[-1].output[0]
    return None


def _is_gated_by(gate: Callable[..., np.ndarray], result: np.ndarray) -> bool:
    return np.allclose(result, _GRID * gate(_GRID), rtol=1e-4, atol=1e-4)


def _elementwise_runs(
    network: Network, source: str
) -> Iterator[tuple[list[NetworkNode], np.ndarray]]:
    """Yield each run of elementwise nodes that alone reads a tensor, and its result on the grid."""
    values = {source: _GRID}
    nodes: list[NetworkNode] = []
    while len(nodes) < _MAX_NODES and not any(name in network.outputs for name in values):
        readers = [node for name in values for node in network.readers.get(name, ())]
        waiting = [node for node in readers if node not in nodes]
        ready = [node for node in waiting if _can_evaluate(network, node, values)]
        if not ready:
            return
        node = ready[0]
        inputs = [_value(network, name, values) for name in node.input]
        with np.errstate(all="ignore"):
            result = _ELEMENTWISE[node.op_type](dict(node.attributes), *inputs)
        values[node.output[0]] = result
        nodes.append(node)
        if all(other is node for other in waiting):  # Nothing else reads the earlier tensors.
            yield list(nodes), result


def _can_evaluate(network: Network, node: NetworkNode, values: Mapping[str, Any]) -> bool:
    if node.domain or node.op_type not in _ELEMENTWISE:
        return False
    return all(not name or name in values or _is_scalar(network, name) for name in node.input)


def _is_scalar(network: Network, name: str) -> bool:
    return name in network.constants and network.constants[name].size == 1


def _value(network: Network, name: str, values: Mapping[str, np.ndarray]) -> Any:
    if not name:
        return None
    return values[name] if name in values else network.array(name).item()


def excitation_gates(network: Network) -> set[str]:
    """Return squeeze-and-excitation's gates: sigmoids of pooled values, which one Mul applies."""
    gates = set()
    pooled = _pooled_tensors(network)
    for tensor in pooled:
        product = network.only_reader(tensor)
        if product is None or product.op_type != "Mul" or product.output[0] in pooled:
            continue
        if _is_sigmoid(network, tensor):
            gates.add(tensor)
    return gates


def tensors_before_gates(network: Network) -> set[str]:
    """Return the pooled tensors from which squeeze-and-excitation's gates are computed."""
    unpooled = network.activations.keys() - _pooled_tensors(network)
    nodes = network.nodes_between(unpooled, excitation_gates(network))
    return {node.output[0] for node in nodes}


def _pooled_tensors(network: Network) -> set[str]:
    """Return the activations that depend on the inputs only through global pooling, or shapes."""
    pooled: set[str] = set()
    for node in network.nodes:
        activations = [name for name in node.reads if name in network.activations]
        if activations and (node.op_type in _SUMMARISING or pooled.issuperset(activations)):
            pooled.update(node.output)
    return pooled


def _is_sigmoid(network: Network, tensor: str) -> bool:
    node = network.producers[tensor]
    source = network.producers.get(node.input[0])
    if source and node.op_type in ("Reshape", "Unsqueeze"):
        return _is_sigmoid(network, node.input[0])
    if source and node.op_type in ("Mul", "Div"):  # A hard one may be a Clip and a factor.
        return source.op_type == "Clip" and _is_scalar(network, node.input[1])
    return node.op_type in ("Sigmoid", "HardSigmoid")
