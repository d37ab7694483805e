"""Tell the weights of a quantised model from the other tensors that quantisation adds to it."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import TensorProto

# The inputs of each operator that are scales, zero points or the numbers of blocks.
_SCALE_SLOTS = {
    "QuantizeLinear": (1, 2),
    "DequantizeLinear": (1, 2),
    "MatMulInteger": (2, 3),
    "ConvInteger": (2, 3),
    "QLinearMatMul": (1, 2, 4, 5, 6, 7),
    "QLinearConv": (1, 2, 4, 5, 6, 7),
    "QGemm": (1, 2, 4, 5, 7, 8),
    "QAttention": (3, 4, 6, 7),
    "DynamicQuantizeMatMul": (2, 3),
    "DynamicQuantizeLSTM": (8, 9, 10, 11),
    "MatMulIntegerToFloat": (2, 3, 4, 5),
    "MatMulNBits": (2, 3, 4),
    "GatherBlockQuantized": (2, 3),
}

# `compress` also applies scales with plain Mul nodes, where only their names tell them from a
# norm's weights. Its `QdqBuilder` gives the first kind of name, and its blockwise writer the other.
_OWN_SCALE = re.compile(r"int8(_\d+)*|.*/int[48]/(zeros|steps|factors|halves)(_\d+)*")


def weights_held(
    nodes: Sequence[onnx.NodeProto], stored: Mapping[str, TensorProto]
) -> dict[str, int]:
    """Say how many weights a `stored` tensor holds, wherever that is not its number of elements.

    A scale or a zero point holds none, and a tensor of packed 4-bit weights has two in each byte.
    """
    counts = dict.fromkeys(_scale_inputs(nodes), 0)
    for name, tensor in stored.items():
        if _OWN_SCALE.fullmatch(name) and tensor.data_type != TensorProto.INT32:  # That is a bias.
            counts[name] = 0
        elif name.endswith(("/int4", "/int8")) and (factors := stored.get(f"{name}/factors")):
            # Its rows are padded to whole blocks, and it has a factor for each real column.
            counts[name] = math.prod(tensor.dims[:1]) * math.prod(factors.dims)
    for node in nodes:
        if node.op_type == "MatMulNBits" and len(node.input) > 1:
            sizes = {attribute.name: attribute.i for attribute in node.attribute}
            counts[node.input[1]] = sizes.get("K", 0) * sizes.get("N", 0)
    return counts


def _scale_inputs(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    """Yield the names of the tensors that standard quantisation reads as scales or zero points."""
    input_scales = {
        name
        for node in nodes
        if node.op_type == "DynamicQuantizeLinear"
        for name in node.output[1:2]
    }
    for node in nodes:
        slots = _SCALE_SLOTS.get(node.op_type, ())
        yield from (name for slot, name in enumerate(node.input) if slot in slots)
        # onnxruntime's dynamic quantiser multiplies a weight's scales by that of the input.
        if node.op_type == "Mul" and not input_scales.isdisjoint(node.input):
            yield from node.input
