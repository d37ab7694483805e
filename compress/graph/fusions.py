"""Exact rewrites that keep onnxruntime from making one of its own fusions, in standard ONNX.

Each fusion looks for an `Add`, and none knows `Sum`. Some are slower than what they replace.
"""

from collections.abc import Callable, Collection

import onnx

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.network import Network, NetworkNode

_NORMS = {
    "LayerNormalization",
    "RMSNormalization",
    "SimplifiedLayerNormalization",
    "ReduceMean",
    "Pow",
}


def _before_norm(network: Network, add: NetworkNode) -> bool:
    readers = network.readers.get(add.output[0], [])
    return any(node.op_type in _NORMS for node in readers)


def _before_gelu(network: Network, add: NetworkNode) -> bool:
    readers = network.readers.get(add.output[0], [])
    after = (n for node in readers for n in (node, *network.readers.get(node.output[0], [])))
    biased = any(name in network.constants for name in add.input)
    return biased and any(node.op_type in ("Gelu", "Erf") for node in after)


FUSIONS: dict[str, Callable[[Network, NetworkNode], bool]] = {
    "SkipLayerNormalization": _before_norm,
    "BiasGelu": _before_gelu,
}


def _integers(network: Network) -> set[str]:
    """Name the tensors that are known to hold whole numbers, which `Sum` does not take."""
    values = onnx.shape_inference.infer_shapes(network.outline()[0]).graph.value_info
    kinds = {value.name: value.type.tensor_type.elem_type for value in values}
    return {name for name, kind in kinds.items() if "INT" in onnx.TensorProto.DataType.Name(kind)}


def prevent_fusions(network: Network, fusions: Collection[str]) -> Network:
    """Return the network with these fusions prevented: the same object, if it invites none."""
    adds = [node for node in network.nodes if node.op_type == "Add" and network.opset >= 8]
    adds = [add for add in adds if any(FUSIONS[name](network, add) for name in fusions)]
    whole = _integers(network) if adds else ()
    if not (adds := [add for add in adds if add.output[0] not in whole]):
        return network
    editor = NetworkEditor(network)
    for add in adds:
        editor.replace_operation(add.output[0], "Sum", add.input)
    return editor.to_network()
