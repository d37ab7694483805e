"""Operators that choose positions by their values, and that gather values into chosen positions.

A choice has no gradient. The gradient passes through the values that were chosen.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ndspark.compress.recover.distill.operators.common import (
    Attributes,
    Operator,
    input_or_attribute,
)

_TORCH_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _top_k(attributes: Attributes, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the best values and their indices.

    Of equal values, ONNX takes the earlier first. `torch.topk` does not, but a stable sort does.
    """
    axis = attributes.get("axis", -1)
    count = input_or_attribute(k if k is None else k.squeeze(), attributes, "k")
    values, indices = x.sort(dim=axis, descending=bool(attributes.get("largest", 1)), stable=True)
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)


def _index_of_extreme(function: Callable[..., Tensor], attributes: Attributes, x: Tensor) -> Tensor:
    axis, keepdim = attributes.get("axis", 0), bool(attributes.get("keepdims", 1))
    if attributes.get("select_last_index"):
        return x.shape[axis] - 1 - function(x.flip(axis), axis, keepdim)
    return function(x, axis, keepdim)


def _one_hot(attributes: Attributes, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    """Mark each index along a new axis. One may be negative, and one out of range marks nothing."""
    classes = torch.arange(int(depth), device=indices.device)
    indices = indices.long().unsqueeze(-1)
    is_marked = (indices == classes) | (indices == classes - len(classes))
    return values[is_marked.long()].movedim(-1, attributes.get("axis", -1))


def _scatter_elements(
    attributes: Attributes, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    axis, reduction = attributes.get("axis", 0), attributes.get("reduction", "none")
    indices = indices.long() % x.shape[axis]
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _TORCH_SCATTER_REDUCTIONS[reduction])


def _cumulative_sum(attributes: Attributes, x: Tensor, axis_input: Tensor) -> Tensor:
    axis = int(axis_input)
    if attributes.get("reverse"):
        sums = x.flip(axis).cumsum(axis, dtype=x.dtype).flip(axis)
    else:
        sums = x.cumsum(axis, dtype=x.dtype)
    return sums - x if attributes.get("exclusive") else sums


OPERATORS: dict[str, Operator] = {
    "ArgMax": functools.partial(_index_of_extreme, torch.argmax),
    "ArgMin": functools.partial(_index_of_extreme, torch.argmin),
    "CumSum": _cumulative_sum,
    "OneHot": _one_hot,
    "ScatterElements": _scatter_elements,
    "TopK": _top_k,
}
