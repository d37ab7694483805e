"""Find layers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.layers import RECURRENT, Layer, LayerUse
from ndspark.compress.graph.network import Network, NetworkNode

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_KINDS = {"Conv": "conv", "Gemm": "matrix", "MatMul": "matrix", "Gather": "table"}
_NO_METHOD = {
    *("ConvTranspose", "DeformConv", "Einsum", *RECURRENT, "Attention", "FusedConv", "FusedMatMul"),
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "MatMulNBits", "FusedGemm"),
}


def find_layers(network: Network) -> list[Layer]:
    """Return the layers in running order. A weight that several nodes share is one layer."""
    by_weight: dict[str, list[Layer]] = {}
    for position, node in enumerate(network.nodes):
        for layer in _layers_at(network, position, node):
            by_weight.setdefault(layer.weight or f"{position}/{layer.name}", []).append(layer)
    return [
        first if first.skip_reason else _joined(network, first, others)
        for first, *others in by_weight.values()
    ]


def _layers_at(network: Network, position: int, node: NetworkNode) -> Iterator[Layer]:
    op = node.op_type
    for inner in (
        n for body in node.attributes.values() if isinstance(body, ir.Graph) for n in body
    ):
        if inner.op_type in ("Conv", "Gemm", "MatMul"):
            reason = f"it is inside the body of {op}"
            yield Layer(
                inner.name or "", inner.op_type, (LayerUse("", ""),), position, skip_reason=reason
            )
    known = op in _KINDS and not node.domain
    if (not known and op not in _NO_METHOD) or len(node.input) < 2:
        return
    weight, source = node.input[:2] if op == "Gather" else (node.input[1], node.input[0])
    layer = Layer(
        node.name, op, (LayerUse(source, node.output[0], is_lookup=op == "Gather"),), position
    )
    sizes = [network.constants[name].size for name in node.input if name in network.constants]
    maker = network.producers.get(weight)
    transposed = op != "Conv" and not node.attributes.get("transB")
    if maker and maker.op_type == "Transpose" and maker.attributes.get("perm", [1, 0]) == [1, 0]:
        weight, transposed = maker.input[0], not transposed
    tensor, moving = network.constants.get(weight), source in network.activations
    if op == "Gather" and (
        tensor is None or len(tensor.shape) != 2 or node.attributes.get("axis") or not moving
    ):
        return
    if not known:
        if max(sizes, default=0) > 1:
            stored = sum(sizes[:2]) if op in RECURRENT else max(sizes)
            yield replace(
                layer, weight_size=stored, skip_reason=f"there is no factorisation for {op}"
            )
    elif tensor is None or not moving:
        if op == "Conv" or weight not in network.activations or not moving:
            where = "is computed or quantised" if moving else "is its first operand"
            yield replace(
                layer, weight_size=max(sizes, default=0), skip_reason=f"its weight {where}"
            )
    else:
        layer = replace(layer, weight=weight, kind=_KINDS[op], transposed=transposed)
        yield _shaped(network, layer, node.attributes.get("group", 1))


def _shaped(network: Network, layer: Layer, groups: int) -> Layer:
    tensor = network.constants[layer.weight]
    layer, dims = replace(layer, weight_size=tensor.size), list(tensor.shape)
    if tensor.dtype not in _FLOATS:
        return replace(layer, skip_reason=f"its weight is {tensor.dtype.name.lower()}")
    if layer.kind != "conv" and len(dims) != 2:
        return replace(layer, skip_reason=f"its weight has {len(dims)} axes, not two")
    if not tensor.size or not np.isfinite(tensor.numpy()).all():
        return replace(layer, skip_reason="its weight is empty, or holds NaN or infinity")
    outputs, inputs, *kernel = dims[::-1] if layer.transposed else dims
    layer = replace(layer, groups=groups, outputs=outputs // groups, inputs=inputs)
    return replace(layer, kernel=tuple(kernel), itemsize=int(tensor.dtype.itemsize))


def _joined(network: Network, first: Layer, others: list[Layer]) -> Layer:
    """Make one layer of all uses of a weight, provided that nothing else reads the weight."""
    uses = [*first.uses]
    uses += [replace(o.uses[0], flipped=o.transposed != first.transposed) for o in others]
    readers: set[Any] = set()
    for node in network.readers[first.weight]:
        through = node.op_type == "Transpose" and node.output[0] not in network.outputs
        readers.update(
            n.output[0] for n in (network.readers[node.output[0]] if through else [node])
        )
    if readers != {use.result for use in uses} or any(o.groups != first.groups for o in others):
        return replace(first, skip_reason="its weight is also read by another kind of node")
    return replace(first, uses=tuple(uses)) if others else _with_target(network, first)


def _with_target(network: Network, layer: Layer) -> Layer:
    """Find the layer's bias, and follow its result through that and a residual sum."""
    node, target = network.nodes[layer.position], layer.uses[0].result
    if layer.kind == "table" or node.attributes.get("alpha", 1.0) != 1.0:
        return layer
    bias = node.input[2] if node.input[2:] and node.attributes.get("beta", 1.0) == 1.0 else None
    while after := network.only_reader(target):
        other = next((name for name in after.input if name != target), "")
        if after.op_type != "Add" or network.activations.get(other, -1) > layer.position:
            break
        if bias is None and _is_bias(network, layer, other, own=False):
            bias = other
        target = after.output[0]
    own = bias in node.input
    return replace(
        layer, refit_target=target, bias=bias if _is_bias(network, layer, bias, own) else None
    )


def _is_bias(network: Network, layer: Layer, name: str | None, own: bool) -> bool:
    if name is None or name not in network.constants or not network.only_reader(name):
        return False
    dims, channels = list(network.constants[name].shape), layer.groups * layer.outputs
    ending = [channels] + [1] * (0 if own else len(layer.kernel))
    return dims[-len(ending) :] == ending and math.prod(dims) == channels
