"""Operators that hold whole heads: ONNX's Attention and RotaryEmbedding, and onnxruntime's."""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.flow import Flow, Labels
from ndspark.compress.graph.structure.ties import along
from ndspark.ml.graph.editing.ir_nodes import attribute, describe_node, is_constant, optional_input


def _count(flow: Flow, node: ir.Node, slot: int, name: str) -> int:
    shape = flow.sizes.of(node.inputs[slot])
    return shape[1] if len(shape) == 4 else attribute(node, name)


def _heads(flow: Flow, node: ir.Node, slot: int, count: int) -> Labels:
    """Return a label for each head of (batch, heads, length, size) or (batch, length, all)."""
    axis = 1 if len(flow.sizes.of(node.inputs[slot])) == 4 else 2
    return flow.blocks(flow.get(node, slot), axis, count, node)


def _finish(flow: Flow, node: ir.Node, heads: np.ndarray) -> None:
    shape = flow.sizes.of(node.outputs[0])
    axis = 1 if len(shape) == 4 else 2
    flow.heads.append(heads)
    flow.put(node, along(heads.repeat(shape[axis] // len(heads)), axis, len(shape)))


def _cached(flow: Flow, node: ir.Node, slot: int) -> bool:
    if optional_input(node, slot) is not None:
        flow.stop(node, f"{describe_node(node)} keeps a cache of its heads")
    return optional_input(node, slot) is not None


def _attention(flow: Flow, node: ir.Node) -> None:
    if _cached(flow, node, 4):
        return
    wide, narrow = _count(flow, node, 0, "q_num_heads"), _count(flow, node, 1, "kv_num_heads")
    queries = _heads(flow, node, 0, wide)
    keys, values = _heads(flow, node, 1, narrow), _heads(flow, node, 2, narrow)
    if queries is not None and keys is not None and values is not None:
        flow.ties.tie(keys, values)
        flow.ties.tie(queries, keys.repeat(wide // narrow))
        flow.count(node, "kv_num_heads", keys)
    elif queries is None or narrow > 1:  # with one key head for all, queries are cut alone
        flow.stop(node, f"{describe_node(node)} ties them to heads that cannot be cut")
        return
    flow.count(node, "q_num_heads", queries)
    flow.parameter(node, 3, along(queries, 1, 4))
    _finish(flow, node, queries)


def _rotary(flow: Flow, node: ir.Node) -> None:
    count = _count(flow, node, 0, "num_heads")
    if not count and node.domain:  # onnxruntime then takes a head's size from the cosines
        count = flow.sizes.of(node.inputs[0])[2] // (2 * flow.sizes.of(node.inputs[2])[-1])
    if (heads := _heads(flow, node, 0, count)) is not None:
        flow.count(node, "num_heads", heads)
        _finish(flow, node, heads)


def _packed(heads: np.ndarray, widths: list[int]) -> np.ndarray:
    return np.concatenate([heads.repeat(width // len(heads)) for width in widths])


def _multi_head(flow: Flow, node: ir.Node) -> None:
    if _cached(flow, node, 6):
        return
    sources = [optional_input(node, slot) for slot in range(3)]
    if any(value is None or len(flow.sizes.of(value)) != 3 for value in sources):
        flow.stop(node)
        return
    heads, keys, values = (_heads(flow, node, i, attribute(node, "num_heads")) for i in range(3))
    if heads is None or keys is None or values is None:
        flow.stop(node, f"{describe_node(node)} ties them to heads that cannot be cut")
        return
    flow.ties.tie(heads, np.stack([keys, values]))
    flow.parameter(node, 3, _packed(heads, [flow.sizes.of(value)[2] for value in sources]))
    flow.parameter(node, 5, along(heads, 1, 4))
    flow.count(node, "num_heads", heads)
    _finish(flow, node, heads)


def _projecting(flow: Flow, node: ir.Node) -> None:
    """onnxruntime's Attention, which holds the weights of its queries, keys and values."""
    if _cached(flow, node, 4) or not is_constant(node.inputs[1]):
        return
    heads = flow.ties.new(attribute(node, "num_heads"))
    widths = attribute(node, "qkv_hidden_sizes", [flow.sizes.of(node.inputs[1])[1] // 3] * 3)
    flow.parameter(node, 1, _packed(heads, widths)[None])
    flow.parameter(node, 2, _packed(heads, widths))
    flow.parameter(node, 5, along(heads, 1, 4))
    flow.count(node, "num_heads", heads)
    flow.count(node, "qkv_hidden_sizes", heads)
    _finish(flow, node, heads)


RULES = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "com.microsoft.Attention": _projecting,
    "com.microsoft.MultiHeadAttention": _multi_head,
    "com.microsoft.RotaryEmbedding": _rotary,
}
