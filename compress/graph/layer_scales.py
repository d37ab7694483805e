"""Fold the learnt scale at the end of a residual branch into the branch's last layer.

DINOv2, BEiT and ConvNeXt have such a *LayerScale*. It stands between the layer and the residual
sum, so a refit could restore only the branch, and not make up for the errors in the sum.
"""

import numpy as np

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, NetworkNode


def fold_layer_scales(network: Network) -> Network:
    """Return an equivalent network, in which those layers' weights and biases hold the scales."""
    products = {node.output[0] for node in network.nodes if _scales_a_branch(network, node)}
    if not products:
        return network
    editor = NetworkEditor(network)
    for layer in find_layers(network):
        product = network.only_reader(layer.refit_target or "")
        if product is None or product.output[0] not in products:
            continue
        (scales,) = (network.array(name) for name in product.input if name in network.constants)
        if not _can_fold(network, layer, scales):
            continue
        scales = np.broadcast_to(scales.ravel(), layer.groups * layer.outputs)
        weight = layer.read_weight(network) * scales.reshape(layer.groups, layer.outputs, 1, 1)
        editor.set_constant(layer.weight, layer.to_stored_layout(weight))
        if layer.bias:
            bias = network.array(layer.bias)
            editor.set_constant(layer.bias, bias * scales.reshape(bias.shape))
        (total,) = network.readers[product.output[0]]
        slot = list(total.input).index(product.output[0])
        editor.set_input(total.output[0], slot, layer.refit_target or "")
    return editor.to_network()


def _scales_a_branch(network: Network, node: NetworkNode) -> bool:
    """Say whether a node multiplies by a constant, and is then added to another activation."""
    if node.op_type != "Mul" or network.constants.keys().isdisjoint(node.input):
        return False
    total = network.only_reader(node.output[0])
    if total is None or total.op_type != "Add":
        return False
    return all(addend in network.activations for addend in total.input)


def _can_fold(network: Network, layer: Layer, scales: np.ndarray) -> bool:
    if scales.dtype != np.float32:  # Small scales would make float16 weights underflow.
        return False
    by_channel = (layer.groups * layer.outputs, *[1] * len(layer.kernel))
    is_by_channel = scales.shape[-len(by_channel) :] == by_channel and scales.size == by_channel[0]
    if not (is_by_channel or scales.ndim == 0):
        return False
    return _adds_only_its_bias(network, layer)


def _adds_only_its_bias(network: Network, layer: Layer) -> bool:
    """Say whether nothing but the layer's own bias is added to its product before its target."""
    node = network.producers[layer.uses[0].result]
    addends = [name for name in node.input[2:] if name]
    result = node.output[0]
    while result != layer.refit_target:
        (addition,) = network.readers[result]
        addends += [name for name in addition.input if name != result]
        result = addition.output[0]
    return addends == ([layer.bias] if layer.bias else [])
