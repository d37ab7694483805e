"""The Reduce operators, which sum up some axes of a tensor in one way or another."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ndspark.compress.recover.distill.operators.common import (
    Attributes,
    Operator,
    input_or_attribute,
)


def _reduce(
    function: Callable[..., Tensor], attributes: Attributes, x: Tensor, axes: Tensor | None = None
) -> Tensor:
    """Apply a torch reduction over the node's axes. If it names none, all axes are reduced."""
    reduced_axes = input_or_attribute(axes, attributes, "axes")
    if not reduced_axes:
        if attributes.get("noop_with_empty_axes"):
            return x
        reduced_axes = list(range(x.ndim))
    return function(x, dim=reduced_axes, keepdim=bool(attributes.get("keepdims", 1)))


def _sum_of_squares(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    return x.square().sum(dim=dim, keepdim=keepdim)


_TORCH_REDUCTIONS = {
    "ReduceL1": functools.partial(torch.linalg.vector_norm, ord=1),
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": _sum_of_squares,
}

OPERATORS: dict[str, Operator] = {
    name: functools.partial(_reduce, function) for name, function in _TORCH_REDUCTIONS.items()
}
