"""Find where a network makes a discrete choice, such as an index, from what its layers compute.

A choice turns the smallest error into a large one, which no gradient shows. And among values that
were rounded to 8 bits or clipped, many are equal, so that it would always fall on the first.
"""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import SHAPE_OPERATORS, Network, NetworkNode

_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_FROM_FIRST_INPUT = {
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "Unique", "Floor", "Ceil", "Round", "Mod"),
    *("NonZero", "Sign", "ThresholdedRelu", "Shrink", "Binarizer"),
}
# These read positions or scores at the inputs with these indices.
_FROM_OTHER_INPUTS = {
    "GridSample": (1,),
    "RoiAlign": (1,),
    "MaxRoiPool": (1,),
    "DeformConv": (2,),
    "NonMaxSuppression": (0, 1),
}
# The results of these have values of their own, however their inputs were rounded.
_MIXING = {
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "Shape", "Size"),
    *("GlobalAveragePool", "ReduceMean", "ReduceSum"),
}


def _chosen_from(node: NetworkNode) -> Sequence[str]:
    """Return the inputs from which a node makes a choice, which are none for most nodes."""
    if node.op_type in _COMPARISONS:
        return node.input
    if node.op_type in _FROM_OTHER_INPUTS:
        return [node.input[index] for index in _FROM_OTHER_INPUTS[node.op_type]]
    gives_indices = node.op_type == "MaxPool" and any(node.output[1:])
    truncates = (
        node.op_type == "Cast" and not ir.DataType(node.attributes["to"]).is_floating_point()
    )
    return node.input[:1] if gives_indices or truncates or node.op_type in _FROM_FIRST_INPUT else ()


def _compares_with_zero(network: Network, node: NetworkNode) -> bool:
    """Zero is exact in every range, so rounding and clipping make no ties with it that matter."""
    constants = [network.array(name) for name in node.input if name in network.constants]
    return node.op_type in _COMPARISONS and any(not array.any() for array in constants)


def tensors_that_decide(network: Network) -> set[str]:
    """Return the tensors whose very values a choice is made from. None may be stored in 8 bits."""
    tensors: set[str] = set()
    for node in reversed(network.nodes):
        chosen_from = _chosen_from(node)
        if chosen_from and not _compares_with_zero(network, node):
            tensors.update(chosen_from)
        elif node.op_type not in _MIXING and not tensors.isdisjoint(node.output):
            tensors.update(node.input)
    return tensors


def layers_before_choices(network: Network, layers: Sequence[Layer]) -> set[str]:
    """Name the layers on which a choice depends, if the network goes on to compute with that.

    A choice that only ends the network, such as a classifier's ArgMax, does not count.
    """
    computed = _computed_from(network, [use.result for layer in layers for use in layer.uses])
    sources = {name for layer in layers for name in layer.sources}
    deciding: set[str] = set()
    for node in network.nodes:
        chosen_from = computed.intersection(_chosen_from(node))
        if chosen_from and _is_computed_with(network, node, computed, sources):
            deciding |= chosen_from
    for node in reversed(network.nodes):
        if node.op_type not in SHAPE_OPERATORS and not deciding.isdisjoint(node.output):
            deciding.update(node.reads)
    return {layer.name for layer in layers if any(use.result in deciding for use in layer.uses)}


def _computed_from(network: Network, tensors: Collection[str]) -> set[str]:
    """Return these tensors, and all that depend on their values and not just on their shapes."""
    reached = set(tensors)
    for node in network.nodes:
        if node.op_type not in SHAPE_OPERATORS and not reached.isdisjoint(node.reads):
            reached.update(name for name in node.output if name)
    return reached


def _is_computed_with(
    network: Network, choice: NetworkNode, computed: set[str], layer_sources: set[str]
) -> bool:
    """Say whether a choice reaches a layer, or selects among values that it did not come from."""
    chosen = _computed_from(network, [name for name in choice.output if name])
    if choice.op_type in _FROM_OTHER_INPUTS or not chosen.isdisjoint(layer_sources):
        return True
    others = network.activations.keys() - chosen
    readers = [node for name in chosen for node in network.readers.get(name, ())]
    return any(name in others and name in computed for node in readers for name in node.reads)
