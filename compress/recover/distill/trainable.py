"""Decide which constants are trained, and so which nodes a gradient passes through."""

from collections.abc import Collection, Iterable

import numpy as np

from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import SHAPE_OPERATORS, Network, NetworkNode

# These operators read only the shape of a tensor, so no gradient passes through them.

# For each operator, the indices of the inputs that may hold a bias or a gain for each channel.
_BIAS_OR_GAIN_INPUTS = {
    "Add": (0, 1),
    "Sum": (0, 1),
    "Mul": (0, 1),
    "Conv": (2,),
    "ConvTranspose": (2,),
    "Gemm": (2,),
    "BatchNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "PRelu": (1,),
}

# A vector with a value this large is not a bias but a mask, which hides positions from a softmax.
_MASK_MAGNITUDE = 1e4


def layer_constants(network: Network, layer: Layer) -> set[str]:
    """Name a layer's weight and all its biases.

    A weight that several nodes share may have a bias at each, while `Layer.bias` names at most one.
    """
    names = {layer.weight}
    if layer.bias:
        names.add(layer.bias)
    for use in layer.uses:
        if use.result not in network.producers:
            continue
        names.update(network.producers[use.result].input)
        for reader in network.readers.get(use.result, []):
            if reader.op_type == "Add":
                names.update(reader.input)
    return names & network.constants.keys()


def trainable_constants(
    network: Network, fixed: Collection[str], scored: Iterable[str]
) -> list[str]:
    """Name the weights, biases and gains that the scored tensors depend on, except `fixed` ones.

    A constant is trained only if it plays such a part in every node that reads it. Embedding tables
    are not trained: the rows reach few of their entries, which would drift away from the others.
    """
    weights = {
        layer.weight
        for layer in find_layers(network)
        if not layer.skip_reason and layer.kind != "table"
    }
    is_trainable: dict[str, bool] = {}
    for node in network.nodes_between((), scored):
        for index, name in enumerate(node.input):
            if name not in network.constants:
                continue
            is_fixed = name in fixed or network.origins.get(name) in fixed
            is_parameter = (
                name in weights
                or _is_quantised_parameter(network, node, index)
                or _is_bias_or_gain(network, node, index)
            )
            is_trainable[name] = is_trainable.get(name, True) and is_parameter and not is_fixed
    return [name for name, trainable in is_trainable.items() if trainable]


def _is_bias_or_gain(network: Network, node: NetworkNode, index: int) -> bool:
    """Say whether a node's constant input is a float vector that shifts or scales an activation."""
    if index not in _BIAS_OR_GAIN_INPUTS.get(node.op_type, ()):
        return False
    if node.output[0] not in network.activations:
        return False
    array = network.array(node.input[index])
    is_vector = array.size > 1 and array.size == max(array.shape)  # Any other axes have size 1.
    return array.dtype.kind == "f" and is_vector and bool((np.abs(array) < _MASK_MAGNITUDE).all())


def _is_quantised_parameter(network: Network, node: NetworkNode, index: int) -> bool:
    """Say whether a node's constant input is a weight that the compressor quantised, or its bias.

    What the user's own model already had in integers is not in `origins`, and is left alone.
    """
    if index != 0 or node.op_type not in ("DequantizeLinear", "Cast"):
        return False
    name = node.input[0]
    dtype = network.array(name).dtype
    if dtype == np.int32 and node.op_type == "DequantizeLinear":
        readers = network.readers.get(node.output[0], [])
        return any(_has_quantised_weight(network, reader) for reader in readers)
    return dtype == np.int8 and name in network.origins


def _has_quantised_weight(network: Network, node: NetworkNode) -> bool:
    """Say whether a node's second input is dequantised from a weight that the compressor made."""
    if len(node.input) < 2 or node.input[1] not in network.producers:
        return False
    return network.producers[node.input[1]].input[0] in network.origins


def gradient_path(
    network: Network, trainable: Iterable[str], wanted: Iterable[str]
) -> list[NetworkNode]:
    """Return the nodes between the trainable constants and the wanted tensors, in running order.

    A node that reads the shape of such a tensor is included, but the path does not go on from it.
    """
    needs_gradient = set(trainable)
    path = []
    for node in network.nodes_between((), wanted):
        if needs_gradient.isdisjoint(node.reads):
            continue
        path.append(node)
        if node.op_type not in SHAPE_OPERATORS:
            needs_gradient.update(node.output)
    return path
