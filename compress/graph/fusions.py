"""Keep onnxruntime from making fusions that can be slower than the operators that they replace.

Each of these fusions looks for an `Add`, and none recognises `Sum`. Writing the one as the other
therefore prevents the fusion, in standard ONNX and without changing any output.
"""

from collections.abc import Callable, Collection

import onnx

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.network import Network, NetworkNode

_SUM_BROADCASTS_SINCE = 8  # the first opset in which Sum can stand in for any Add of floats

# A norm is one of the first three, or is written out and starts with one of the others.
_NORM_STARTS = {
    "LayerNormalization",
    "RMSNormalization",
    "SimplifiedLayerNormalization",
    "ReduceMean",
    "Pow",
}


def _readers(network: Network, node: NetworkNode) -> list[NetworkNode]:
    return network.readers.get(node.output[0], [])


def _feeds_norm(network: Network, add: NetworkNode) -> bool:
    return any(reader.op_type in _NORM_STARTS for reader in _readers(network, add))


def _adds_bias_before_gelu(network: Network, add: NetworkNode) -> bool:
    """Look two nodes ahead, since a GELU that is written out scales its input before the Erf."""
    first = _readers(network, add)
    second = [reader for node in first for reader in _readers(network, node)]
    adds_constant = any(name in network.constants for name in add.input)
    return adds_constant and any(node.op_type in ("Gelu", "Erf") for node in first + second)


# For each fusion, the test of whether onnxruntime may fuse a given Add in that way.
FUSIONS: dict[str, Callable[[Network, NetworkNode], bool]] = {
    "SkipLayerNormalization": _feeds_norm,
    "BiasGelu": _adds_bias_before_gelu,
}


def prevent_fusions(network: Network, fusions: Collection[str]) -> Network:
    """Return the network with the named fusions prevented, or the same object if none can occur."""
    if network.opset < _SUM_BROADCASTS_SINCE:
        return network
    adds = [
        node
        for node in network.nodes
        if node.op_type == "Add" and any(FUSIONS[name](network, node) for name in fusions)
    ]
    if adds:
        integers = _integer_tensors(network)  # Sum does not take integers.
        adds = [add for add in adds if add.output[0] not in integers]
    if not adds:
        return network
    editor = NetworkEditor(network)
    for add in adds:
        editor.replace_operation(add.output[0], "Sum", add.input)
    return editor.to_network()


def _integer_tensors(network: Network) -> set[str]:
    return {
        name
        for name, tensor_type in network.infer_types().items()
        if "INT" in onnx.TensorProto.DataType.Name(tensor_type.elem_type)
    }
