"""Recognise a batch norm that is written out, as a factor and an offset for each channel.

Detectors freeze their backbone's batch norms, and export each as a `Mul` and an `Add`. Left so, it
would part every convolution from its activation, and from the next convolution's integer kernel.
"""

from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.network import Network, NetworkNode


class _FrozenNorm(NamedTuple):
    """Nodes that compute `result = source * gain + offset`, with a value for each channel."""

    source: str
    result: str
    gain: np.ndarray
    offset: np.ndarray


def restore_batch_norms(network: Network) -> Network:
    """Write the frozen norms after float32 convolutions as `BatchNormalization`, to be folded."""
    norms = [norm for node in network.nodes if (norm := _norm_after(network, node))]
    if not norms:
        return network
    editor = NetworkEditor(network)
    for source, result, gain, offset in norms:
        mean, variance = np.zeros_like(gain), np.ones_like(gain)
        parameters = [
            editor.add_constant(f"{result}/norm", array.astype(np.float32))
            for array in (gain, offset, mean, variance)
        ]
        editor.move_before(result)
        normalised = editor.add_node("BatchNormalization", [source, *parameters], epsilon=0.0)
        editor.replace_value(result, normalised)
    return editor.to_network()


def _norm_after(network: Network, conv: NetworkNode) -> _FrozenNorm | None:
    """Follow a convolution's result for as long as constants scale and shift its channels."""
    if conv.op_type != "Conv" or conv.domain or conv.input[1] not in network.constants:
        return None
    weight = network.array(conv.input[1])
    if weight.dtype != np.float32 or not network.only_reader(conv.input[1]):
        return None
    shape = (1, len(weight), *[1] * (weight.ndim - 2))
    gain, offset = np.ones(len(weight)), np.zeros(len(weight))
    result = conv.output[0]
    while node := network.only_reader(result):
        values = _channel_values(network, node, result, shape)
        if values is None:
            break
        if node.op_type == "Mul":
            gain, offset = gain * values, offset * values
        elif node.op_type == "Div":
            gain, offset = gain / values, offset / values
        else:
            offset = offset + values if node.op_type == "Add" else offset - values
        result = node.output[0]
    # An offset alone is a bias, which the layer's description already covers.
    return _FrozenNorm(conv.output[0], result, gain, offset) if (gain != 1).any() else None


def _channel_values(
    network: Network, node: NetworkNode, tensor: str, shape: tuple[int, ...]
) -> np.ndarray | None:
    """Return the constant with which a node scales or shifts a tensor, if it has this shape."""
    if node.domain or node.op_type not in ("Mul", "Div", "Add", "Sub"):
        return None
    first, second = node.input
    name = first if second == tensor and node.op_type in ("Mul", "Add") else second
    if name not in network.constants:
        return None
    values = network.array(name)
    divides_by_zero = node.op_type == "Div" and not values.all()
    if values.shape not in (shape, shape[1:]) or divides_by_zero or not np.isfinite(values).all():
        return None
    return values.ravel()
