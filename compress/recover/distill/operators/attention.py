"""The transformer operators of opset 23: Attention and RotaryEmbedding.

Each takes its inputs either as `(batch, heads, tokens, head_size)`, or with the heads merged, as
`(batch, tokens, heads * head_size)`. The output has the layout of the input.
"""

import torch
from torch import Tensor

from ndspark.compress.recover.distill.operators.common import Attributes, Operator


def _attention(
    attributes: Attributes, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Compute scaled dot-product attention, without a key-value cache."""
    has_merged_heads = query.ndim == 3
    if has_merged_heads:
        query = _split_heads(query, attributes["q_num_heads"])
        key = _split_heads(key, attributes["kv_num_heads"])
        value = _split_heads(value, attributes["kv_num_heads"])
    # In grouped-query attention, several heads of queries share one head of keys and values.
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)

    scores = query @ key.mT * attributes.get("scale", query.shape[-1] ** -0.5)
    if softcap := attributes.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    scores = _mask_scores(scores, mask, is_causal=bool(attributes.get("is_causal")))
    output = scores.softmax(-1) @ value
    return output.transpose(1, 2).flatten(2) if has_merged_heads else output


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """Turn `(batch, tokens, heads * head_size)` into `(batch, heads, tokens, head_size)`."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _mask_scores(scores: Tensor, mask: Tensor | None, *, is_causal: bool) -> Tensor:
    """Give the lowest finite score to the keys that a query must not see.

    With minus infinity, the softmax of a query that may see no key at all would be NaN.
    """
    lowest = torch.finfo(scores.dtype).min
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, lowest)
    if is_causal:
        later_tokens = torch.ones_like(scores[0, 0]).triu(1).bool()
        scores = scores.masked_fill(later_tokens, lowest)
    return scores.clamp(min=lowest)


def _rotary_embedding(
    attributes: Attributes, x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None
) -> Tensor:
    """Rotate pairs of each head's channels by angles that depend on the token's position."""
    has_merged_heads = x.ndim != 4
    # Either layout becomes (batch, tokens, heads, head_size).
    heads = x.unflatten(2, (attributes["num_heads"], -1)) if has_merged_heads else x.transpose(1, 2)
    if position_ids is not None:
        cos, sin = cos[position_ids], sin[position_ids]
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)  # All heads turn by the same angles.

    rotated_size = attributes.get("rotary_embedding_dim", 0)
    if rotated_size == 0:
        rotated_size = heads.shape[-1]
    if attributes.get("interleaved"):  # A pair is two neighbouring channels.
        pair_shape, pair_axis = (-1, 2), -1
    else:  # A pair has one channel in each half.
        pair_shape, pair_axis = (2, -1), -2
    first, second = heads[..., :rotated_size].unflatten(-1, pair_shape).unbind(pair_axis)
    rotated = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_axis)
    heads = torch.cat([rotated.flatten(-2), heads[..., rotated_size:]], -1)
    return heads.flatten(2) if has_merged_heads else heads.transpose(1, 2)


OPERATORS: dict[str, Operator] = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
