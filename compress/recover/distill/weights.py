"""Decide which constants are trained, and so which nodes a gradient passes through."""

from collections.abc import Collection, Iterable

import numpy as np

from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, NetworkNode

MEASURES = ("Shape", "Size")  # they read a tensor's size alone

_BY_CHANNEL = {  # the inputs that may hold a bias or a gain
    **dict.fromkeys(("Add", "Sum", "Mul"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), (2,)),
    **dict.fromkeys(("LayerNormalization", "BatchNormalization", "InstanceNormalization"), (1, 2)),
    **dict.fromkeys(("RMSNormalization", "PRelu"), (1,)),
}
_MASKING = 1e4  # a constant so large hides positions


def of_layer(network: Network, layer: Layer) -> set[str]:
    """Return a layer's weight, and the bias of each use. `Layer.bias` has only one to refit."""
    names = {layer.weight, layer.bias or ""}
    for result in (use.result for use in layer.uses if use.result in network.producers):
        sums = (node for node in network.readers.get(result, []) if node.op_type == "Add")
        names.update(name for node in (network.producers[result], *sums) for name in node.input)
    return names & network.constants.keys()


def trainable(network: Network, fixed: Collection[str], scored: Iterable[str]) -> list[str]:
    """Return the weights, biases and gains that lead to these tensors, but for the `fixed` ones.

    Embedding tables stay: the rows reach few of their entries, which would drift from the others.
    """
    layers = [layer for layer in find_layers(network) if not layer.skip_reason]
    weights = {layer.weight for layer in layers if layer.kind != "table"}
    nodes, found = network.nodes_between((), scored), dict[str, bool]()
    for node in nodes:
        for index, name in enumerate(node.input):
            if name in network.constants:
                free = name not in fixed and network.origins.get(name) not in fixed
                fit = name in weights or _is_rounded(network, node, index, name)
                fit = fit or _is_by_channel(network, node, index, name)
                found[name] = found.get(name, True) and free and fit
    return [name for name, chosen in found.items() if chosen]


def _is_by_channel(network: Network, node: NetworkNode, index: int, name: str) -> bool:
    if index not in _BY_CHANNEL.get(node.op_type, ()) or node.output[0] not in network.activations:
        return False
    array = network.array(name)
    vector = array.dtype.kind == "f" and array.size == max(array.shape, default=0) > 1
    return vector and bool((np.abs(array) < _MASKING).all())


def _is_rounded(network: Network, node: NetworkNode, index: int, name: str) -> bool:
    """Say whether it is a weight that was rounded here, or the bias of one."""
    if index or node.op_type not in ("DequantizeLinear", "Cast"):
        return False
    dtype = network.array(name).dtype
    if dtype == np.int32 and node.op_type == "DequantizeLinear":
        makers = (r.input[1] for r in network.readers.get(node.output[0], []) if r.input[1:])
        weights = (network.producers[n].input[0] for n in makers if n in network.producers)
        return any(weight in network.origins for weight in weights)
    return dtype == np.int8 and name in network.origins


def live(network: Network, trained: Iterable[str], scored: Iterable[str]) -> list[NetworkNode]:
    """Return the nodes between the trained constants and the scored tensors, in running order."""
    moving, nodes = set(trained), []
    for node in network.nodes_between((), scored):
        if not moving.isdisjoint(node.reads):
            nodes.append(node)
            moving.update(() if node.op_type in MEASURES else node.output)
    return nodes
