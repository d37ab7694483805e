"""Rules for fused attention and rotary embeddings, both ONNX's and onnxruntime's.

These operators take their heads either as `(batch, heads, length, size)`, or packed into the last
axis of `(batch, length, heads * size)`, with their number in an attribute.
"""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.flow import LabelFlow, Labels
from ndspark.compress.graph.structure.ties import along_axis
from ndspark.ml.graph.editing.ir_nodes import attribute, describe_node, is_constant, optional_input

_QUERY, _KEY, _VALUE = 0, 1, 2  # the slots of these inputs


def _attention(flow: LabelFlow, node: ir.Node) -> None:
    """ONNX's Attention, in which several query heads may share one key head and one value head."""
    mask_slot, past_slot = 3, 4
    if _protect_if_cached(flow, node, past_slot):
        return
    query_count = _count_heads(flow, node, _QUERY, "q_num_heads")
    key_count = _count_heads(flow, node, _KEY, "kv_num_heads")
    queries = _label_heads(flow, node, _QUERY, query_count)
    keys = _label_heads(flow, node, _KEY, key_count)
    values = _label_heads(flow, node, _VALUE, key_count)
    if queries is not None and keys is not None and values is not None:
        flow.ties.tie(keys, values)
        flow.ties.tie(queries, keys.repeat(query_count // key_count))
        flow.add_count_attribute(node, "kv_num_heads", keys)
    elif queries is None or key_count > 1:  # With a single key head, queries can be cut alone.
        _protect_heads(flow, node)
        return
    flow.add_count_attribute(node, "q_num_heads", queries)
    flow.tie_input(node, mask_slot, along_axis(queries, 1, 4))
    _set_output_heads(flow, node, queries)


def _rotary_embedding(flow: LabelFlow, node: ir.Node) -> None:
    count = _count_heads(flow, node, 0, "num_heads")
    if not count and node.domain:  # onnxruntime then takes a head's size from the cosines.
        head_size = 2 * flow.shapes.of(node.inputs[2])[-1]
        count = flow.shapes.of(node.inputs[0])[2] // head_size
    heads = _label_heads(flow, node, 0, count)
    if heads is not None:
        flow.add_count_attribute(node, "num_heads", heads)
        _set_output_heads(flow, node, heads)


def _ort_multi_head_attention(flow: LabelFlow, node: ir.Node) -> None:
    """onnxruntime's MultiHeadAttention, in the form with separate queries, keys and values."""
    bias_slot, attention_bias_slot, past_slot = 3, 5, 6
    if _protect_if_cached(flow, node, past_slot):
        return
    slots = (_QUERY, _KEY, _VALUE)
    inputs = [optional_input(node, slot) for slot in slots]
    if any(value is None or flow.shapes.rank(value) != 3 for value in inputs):
        flow.protect_inputs(node)
        return
    count = attribute(node, "num_heads")
    queries, keys, values = (_label_heads(flow, node, slot, count) for slot in slots)
    if queries is None or keys is None or values is None:
        _protect_heads(flow, node)
        return
    flow.ties.tie(queries, np.stack([keys, values]))
    widths = [flow.shapes.of(value)[2] for value in inputs]
    flow.tie_input(node, bias_slot, _packed_labels(queries, widths))
    flow.tie_input(node, attention_bias_slot, along_axis(queries, 1, 4))
    flow.add_count_attribute(node, "num_heads", queries)
    _set_output_heads(flow, node, queries)


def _ort_attention(flow: LabelFlow, node: ir.Node) -> None:
    """onnxruntime's Attention, which also holds the weights of its queries, keys and values."""
    weight_slot, bias_slot, past_slot, attention_bias_slot = 1, 2, 4, 5
    weight = node.inputs[weight_slot]
    if _protect_if_cached(flow, node, past_slot) or not is_constant(weight):
        return
    heads = flow.ties.new_labels(attribute(node, "num_heads"))
    widths = attribute(node, "qkv_hidden_sizes", [flow.shapes.of(weight)[1] // 3] * 3)
    flow.tie_input(node, weight_slot, _packed_labels(heads, widths)[None])
    flow.tie_input(node, bias_slot, _packed_labels(heads, widths))
    flow.tie_input(node, attention_bias_slot, along_axis(heads, 1, 4))
    flow.add_count_attribute(node, "num_heads", heads)
    flow.add_count_attribute(node, "qkv_hidden_sizes", heads)
    _set_output_heads(flow, node, heads)


def _head_axis(rank: int) -> int:
    return 1 if rank == 4 else 2


def _count_heads(flow: LabelFlow, node: ir.Node, slot: int, attribute_name: str) -> int:
    shape = flow.shapes.of(node.inputs[slot])
    return shape[1] if len(shape) == 4 else attribute(node, attribute_name)


def _label_heads(flow: LabelFlow, node: ir.Node, slot: int, count: int) -> Labels:
    """Tie the labels within each head of an input, and return one label for each head."""
    axis = _head_axis(flow.shapes.rank(node.inputs[slot]))
    return flow.tie_blocks(flow.input_labels(node, slot), axis, count, node)


def _set_output_heads(flow: LabelFlow, node: ir.Node, heads: np.ndarray) -> None:
    shape = flow.shapes.of(node.outputs[0])
    axis = _head_axis(len(shape))
    flow.head_labels.append(heads)
    labels = heads.repeat(shape[axis] // len(heads))
    flow.set_output_labels(node, along_axis(labels, axis, len(shape)))


def _packed_labels(heads: np.ndarray, widths: list[int]) -> np.ndarray:
    """Return the labels of an axis that holds queries, then keys, then values, of these widths."""
    return np.concatenate([heads.repeat(width // len(heads)) for width in widths])


def _protect_if_cached(flow: LabelFlow, node: ir.Node, past_slot: int) -> bool:
    """Protect a node's inputs if it reads a key-value cache, and say whether it does."""
    is_cached = optional_input(node, past_slot) is not None
    if is_cached:
        flow.protect_inputs(node, f"{describe_node(node)} keeps a cache of its heads")
    return is_cached


def _protect_heads(flow: LabelFlow, node: ir.Node) -> None:
    flow.protect_inputs(node, f"{describe_node(node)} ties them to heads that cannot be cut")


RULES = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "com.microsoft.Attention": _ort_attention,
    "com.microsoft.MultiHeadAttention": _ort_multi_head_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
