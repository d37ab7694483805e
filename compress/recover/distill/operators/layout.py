"""Operators that move, select or repeat values, and do no arithmetic on them."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ndspark.compress.recover.distill.operators.common import (
    Attributes,
    Operator,
    as_matrix,
    input_or_attribute,
    pad_last_axes,
)

_TORCH_PAD_MODES = {"edge": "replicate", "wrap": "circular"}  # The other modes have ONNX's names.


def _reshape(attributes: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    """Reshape. A size of 0 means the input's size on that axis, unless `allowzero` is set."""
    sizes = shape.tolist()
    if not attributes.get("allowzero"):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


def _transpose(attributes: Attributes, x: Tensor) -> Tensor:
    """Permute the axes. The default is to reverse them."""
    if attributes.get("perm"):
        return x.permute(attributes["perm"])
    return x.permute(list(reversed(range(x.ndim))))


def _expand(_: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    """Broadcast. Unlike torch, ONNX lets `shape` be smaller than the input on some axes."""
    return x.expand(torch.broadcast_shapes(x.shape, tuple(shape.tolist())))


def _squeeze(attributes: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    removed_axes = input_or_attribute(axes, attributes, "axes")
    return x.squeeze() if removed_axes is None else x.squeeze(removed_axes)


def _unsqueeze(attributes: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    """Insert axes of size 1. They are numbered as in the output, so the lowest goes in first."""
    new_axes = attributes["axes"] if axes is None else axes.ravel().tolist()
    output_rank = x.ndim + len(new_axes)
    for axis in sorted(axis % output_rank for axis in new_axes):
        x = x.unsqueeze(axis)
    return x


def _slice(
    attributes: Attributes,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    start_list = input_or_attribute(starts, attributes, "starts")
    end_list = input_or_attribute(ends, attributes, "ends")
    axis_list = input_or_attribute(axes, attributes, "axes")
    if not axis_list:
        axis_list = range(len(start_list))
    step_list = input_or_attribute(steps, attributes, "steps")
    if not step_list:
        step_list = [1] * len(start_list)
    for axis, start, end, step in zip(axis_list, start_list, end_list, step_list, strict=True):
        x = _slice_axis(x, axis, slice(start, end, step))
    return x


def _slice_axis(x: Tensor, axis: int, bounds: slice) -> Tensor:
    """Slice one axis by Python's rules for negative and out-of-range bounds.

    ONNX differs in one case: a backward slice that starts before the first element includes it.
    """
    size = x.shape[axis]
    indices = range(size)[max(bounds.start, -size) : bounds.stop : bounds.step]
    if indices.step < 0:  # A torch slice cannot go backwards.
        return x.index_select(axis, torch.tensor(indices, dtype=torch.int64, device=x.device))
    earlier_axes = (slice(None),) * (axis % x.ndim)
    return x[(*earlier_axes, slice(indices.start, indices.stop, indices.step))]


def _split(attributes: Attributes, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    """Split into parts of the given sizes, or else of equal size with a shorter last part."""
    axis = attributes.get("axis", 0)
    part_sizes = input_or_attribute(sizes, attributes, "split")
    if part_sizes:
        return x.split(part_sizes, axis)
    # ONNX has no attribute "output_count". `torch_module` adds it to every node.
    return x.split(math.ceil(x.shape[axis] / attributes["output_count"]), axis)


def _gather(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    """Select along one axis, which the axes of `indices` replace. An index may be negative."""
    axis = attributes.get("axis", 0) % x.ndim
    selected = x.index_select(axis, indices.ravel() % x.shape[axis])
    return selected.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _gather_elements(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = attributes.get("axis", 0)
    return x.gather(axis, indices.long() % x.shape[axis])


def _gather_nd(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    """Select by the coordinates in the last axis of `indices`, within each of the batch axes."""
    batch_indices = []
    for axis, size in enumerate(x.shape[: attributes.get("batch_dims", 0)]):
        later_axes = indices.ndim - 2 - axis  # The axis of coordinates does not count.
        batch_indices.append(torch.arange(size, device=x.device).reshape(-1, *[1] * later_axes))
    return x[(*batch_indices, *indices.unbind(-1))]


def _depth_to_space(attributes: Attributes, x: Tensor) -> Tensor:
    """Move channels into blocks of pixels. torch takes the channels in ONNX's order "CRD"."""
    block_size = attributes["blocksize"]
    if attributes.get("mode", "DCR") == "DCR":
        x = x.unflatten(1, (block_size * block_size, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, block_size)


def _pad(
    attributes: Attributes,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    node_pads = input_or_attribute(pads, attributes, "pads")
    padded_axes = input_or_attribute(axes, attributes, "axes", range(x.ndim))
    starts = [0] * x.ndim
    ends = [0] * x.ndim
    for index, axis in enumerate(padded_axes):
        starts[axis] = node_pads[index]
        ends[axis] = node_pads[len(padded_axes) + index]
    fill = attributes.get("value", 0.0) if value is None else float(value)
    mode: str = attributes.get("mode", "constant")
    return pad_last_axes(x, starts + ends, fill, _TORCH_PAD_MODES.get(mode, mode))


OPERATORS: dict[str, Operator] = {
    "Concat": lambda attributes, *inputs: torch.cat(inputs, attributes["axis"]),
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": lambda attributes, x: as_matrix(x, attributes.get("axis", 1)),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda _, x, repeats: x.repeat(repeats.tolist()),
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
