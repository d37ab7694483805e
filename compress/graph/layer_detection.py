"""Find a network's layers, and say why some of them cannot be compressed."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.layers import RECURRENT, Layer, LayerUse
from ndspark.compress.graph.network import Network, NetworkNode

_FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_LAYER_KINDS = {"Conv": "conv", "Gemm": "matrix", "MatMul": "matrix", "Gather": "table"}
# These operators may hold weights, but no technique handles them.
_UNSUPPORTED = {
    *RECURRENT,
    "Attention",
    "ConvInteger",
    "ConvTranspose",
    "DeformConv",
    "Einsum",
    "FusedConv",
    "FusedGemm",
    "FusedMatMul",
    "MatMulInteger",
    "MatMulNBits",
    "QLinearConv",
    "QLinearMatMul",
}


def find_layers(network: Network) -> list[Layer]:
    """Return the layers in running order. A weight that several nodes share is one layer."""
    by_weight: dict[str, list[Layer]] = defaultdict(list)
    for position, node in enumerate(network.nodes):
        inner_layers = _layers_in_subgraphs(network, node, position)
        for layer in (*inner_layers, _layer_of(network, node, position)):
            if layer is not None:
                by_weight[layer.weight or f"{position}/{layer.name}"].append(layer)
    return [_merge_uses(network, sharing) for sharing in by_weight.values()]


def _layers_in_subgraphs(network: Network, node: NetworkNode, position: int) -> list[Layer]:
    """A product of two activations has no weight, and so is no layer here either."""
    reason = f"it is inside the body of {node.op_type}"
    layers = []
    for subgraph in node.subgraphs:
        activations = {*network.activations, *(value.name for value in subgraph.inputs)}
        for inner in subgraph:
            are_activations = [value.name in activations for value in inner.inputs if value]
            if any(are_activations):
                activations.update(value.name for value in inner.outputs)
            if inner.op_type in ("Conv", "Gemm", "MatMul") and not all(are_activations):
                name, uses = inner.name or "", (LayerUse("", ""),)
                layers.append(Layer(name, inner.op_type, uses, position, skip_reason=reason))
    return layers


def _layer_of(network: Network, node: NetworkNode, position: int) -> Layer | None:
    """Return a node as a layer with one use, or None if the node has no weight."""
    op_type = node.op_type
    is_supported = op_type in _LAYER_KINDS and not node.domain
    if len(node.input) < 2 or not (is_supported or op_type in _UNSUPPORTED):
        return None
    is_lookup = op_type == "Gather"
    source = node.input[1 if is_lookup else 0]
    use = LayerUse(source, node.output[0], is_lookup=is_lookup)
    layer = Layer(node.name, op_type, (use,), position)
    sizes = [network.constants[name].size for name in node.input if name in network.constants]
    largest = max(sizes, default=0)
    if not is_supported:
        if largest <= 1:
            return None
        size = sum(sizes[:2]) if op_type in RECURRENT else largest
        reason = f"there is no factorisation for {op_type}"
        return replace(layer, weight_size=size, skip_reason=reason)

    weight, transposed = _find_weight(network, node)
    if is_lookup and not _is_embedding(network, node, weight):
        return None
    if source not in network.activations:
        return replace(layer, weight_size=largest, skip_reason="its weight is its first operand")
    if weight not in network.constants:
        if op_type != "Conv" and weight in network.activations:
            return None  # A product of two activations, as in attention, has no weight.
        reason = "its weight is computed or quantised"
        return replace(layer, weight_size=largest, skip_reason=reason)
    layer = replace(layer, weight=weight, kind=_LAYER_KINDS[op_type], transposed=transposed)
    return _with_sizes(network, layer, groups=node.attributes.get("group", 1))


def _find_weight(network: Network, node: NetworkNode) -> tuple[str, bool]:
    """Return a node's weight, looking through a Transpose, and whether it is (inputs, outputs)."""
    weight = node.input[0 if node.op_type == "Gather" else 1]
    transposed = node.op_type != "Conv" and not node.attributes.get("transB")
    producer = network.producers.get(weight)
    is_transpose = producer is not None and producer.op_type == "Transpose"
    if producer and is_transpose and producer.attributes.get("perm", [1, 0]) == [1, 0]:
        return producer.input[0], not transposed
    return weight, transposed


def _is_embedding(network: Network, gather: NetworkNode, table: str) -> bool:
    """Say whether a Gather takes rows of a stored matrix, by indices that depend on the inputs."""
    return (
        table in network.constants
        and len(network.constants[table].shape) == 2
        and not gather.attributes.get("axis")
        and gather.input[1] in network.activations
    )


def _with_sizes(network: Network, layer: Layer, groups: int) -> Layer:
    """Fill in a layer's sizes from its weight, or the reason why that weight is of no use."""
    tensor = network.constants[layer.weight]
    dims = list(tensor.shape)
    layer = replace(layer, weight_size=tensor.size)
    if tensor.dtype not in _FLOAT_TYPES:
        return replace(layer, skip_reason=f"its weight is {tensor.dtype.name.lower()}")
    if layer.kind != "conv" and len(dims) != 2:
        return replace(layer, skip_reason=f"its weight has {len(dims)} axes, not two")
    if not tensor.size or not np.isfinite(tensor.numpy()).all():
        return replace(layer, skip_reason="its weight is empty, or holds NaN or infinity")
    outputs, inputs, *kernel = dims[::-1] if layer.transposed else dims
    return replace(
        layer,
        groups=groups,
        outputs=outputs // groups,
        inputs=inputs,
        kernel=tuple(kernel),
        itemsize=int(tensor.dtype.itemsize),
    )


def _merge_uses(network: Network, sharing: list[Layer]) -> Layer:
    """Make one layer of all that share a weight, provided that nothing else reads the weight."""
    first = sharing[0]
    if first.skip_reason:
        return first
    uses = [
        replace(layer.uses[0], flipped=layer.transposed != first.transposed) for layer in sharing
    ]
    only_layers_read_it = _reader_results(network, first.weight) == {use.result for use in uses}
    if not only_layers_read_it or any(layer.groups != first.groups for layer in sharing):
        return replace(first, skip_reason="its weight is also read by another kind of node")
    if len(sharing) > 1:
        return replace(first, uses=tuple(uses))
    return _with_bias_and_target(network, first)


def _reader_results(network: Network, weight: str) -> set[str]:
    """Return the first output of each node that reads a weight, looking through a Transpose."""
    results: set[str] = set()
    for node in network.readers[weight]:
        if node.op_type == "Transpose" and node.output[0] not in network.outputs:
            results.update(reader.output[0] for reader in network.readers[node.output[0]])
        else:
            results.add(node.output[0])
    return results


def _with_bias_and_target(network: Network, layer: Layer) -> Layer:
    """Find a layer's bias, and follow its result through the Adds of that and of residuals."""
    node = network.nodes[layer.position]
    if layer.kind == "table" or node.attributes.get("alpha", 1.0) != 1.0:
        return layer
    bias = None
    if len(node.input) > 2 and node.attributes.get("beta", 1.0) == 1.0:
        bias = node.input[2]
    target = layer.uses[0].result
    while reader := network.only_reader(target):
        addend = next((name for name in reader.input if name != target), "")
        computed_after_layer = network.activations.get(addend, -1) > layer.position
        if reader.op_type != "Add" or computed_after_layer:
            break
        if bias is None and _is_bias(network, layer, addend, is_layer_input=False):
            bias = addend
        target = reader.output[0]
    if bias is not None and not _is_bias(network, layer, bias, is_layer_input=bias in node.input):
        bias = None
    return replace(layer, refit_target=target, bias=bias)


def _is_bias(network: Network, layer: Layer, name: str, *, is_layer_input: bool) -> bool:
    """Say whether a constant holds one value for each output channel, and has only one reader."""
    if name not in network.constants or not network.only_reader(name):
        return False
    dims = list(network.constants[name].shape)
    channels = layer.groups * layer.outputs
    # A bias that is added after a convolution has to broadcast over the spatial axes.
    trailing_ones = 0 if is_layer_input else len(layer.kernel)
    ending = [channels] + [1] * trailing_ones
    return dims[-len(ending) :] == ending and math.prod(dims) == channels
