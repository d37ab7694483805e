"""Turn a layer's inputs and outputs into matrices with one row for each position.

A position is one place at which the layer is applied, such as a token or a pixel of one row of the
batch. Its patch is all the input values that the layer reads there.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import NetworkNode


@dataclass(frozen=True)
class SlidingWindow:
    """How a convolution or pooling node slides over an input, along each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]  # before and after, with `auto_pad` and `ceil_mode` applied
    output_sizes: Sequence[int]

    @classmethod
    def from_node(
        cls, node: NetworkNode, kernel: Sequence[int], input_sizes: Sequence[int]
    ) -> "SlidingWindow":
        rank = len(kernel)
        strides = node.attributes.get("strides", [1] * rank)
        dilations = node.attributes.get("dilations", [1] * rank)
        explicit_pads = node.attributes.get("pads", [0] * 2 * rank)
        auto_pad = node.attributes.get("auto_pad", "")
        pads = []
        output_sizes = []
        for axis, (size, stride) in enumerate(zip(input_sizes, strides, strict=True)):
            span = (kernel[axis] - 1) * dilations[axis] + 1
            before, after = explicit_pads[axis], explicit_pads[axis + rank]
            if auto_pad.startswith("SAME"):
                total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
                before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
                after = total - before
            elif node.attributes.get("ceil_mode"):
                after += -(size + before + after - span) % stride
            pads.append((before, after))
            output_sizes.append((size + before + after - span) // stride + 1)
        return cls(kernel, strides, dilations, pads, output_sizes)

    def tap_slices(self) -> list[tuple[slice, ...]]:
        """Return, for each position in the kernel, the part of the padded input that it reads."""
        return [
            tuple(self._slice(axis, offset) for axis, offset in enumerate(tap))
            for tap in np.ndindex(*self.kernel)
        ]

    def _slice(self, axis: int, offset: int) -> slice:
        first = offset * self.dilations[axis]
        last = first + (self.output_sizes[axis] - 1) * self.strides[axis]
        return slice(first, last + 1, self.strides[axis])


def unpadded_positions(shape: Sequence[int], mask: np.ndarray) -> np.ndarray:
    """Return a boolean array of this shape, which is false at the positions that are padding.

    `mask` is the batch's, `(rows,)` or `(rows, tokens)`. A model may hold its tokens in several
    layouts, so the first that fits the leading axes of `shape` is used. If none fits, all count.
    """
    shape = tuple(shape)
    if mask.all():
        return np.ones(shape, bool)
    layouts = (
        mask,
        mask.T,  # (tokens, rows)
        mask.ravel(),  # (rows * tokens,)
        mask[:, None],  # (rows, heads, tokens)
        mask.reshape(len(mask), -1).any(axis=1),  # (rows,)
    )
    for layout in layouts:
        # An axis of 1 is broadcast, unless the batch has one row and it could be the batch axis.
        sizes = zip(layout.shape, shape, strict=False)
        fits = all(size == wanted or (size == 1 and len(mask) > 1) for size, wanted in sizes)
        if fits and layout.ndim <= len(shape):
            expanded = layout.reshape(layout.shape + (1,) * (len(shape) - layout.ndim))
            return np.broadcast_to(expanded, shape)
    return np.ones(shape, bool)


def channels_last(layer: Layer, tensor: np.ndarray) -> np.ndarray:
    """Return a layer's input or output with its positions first and its channels last."""
    return np.moveaxis(tensor, 1, -1) if layer.kind == "conv" else np.atleast_2d(tensor)


def outputs_at(layer: Layer, result: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return a layer's result at these flat positions, as `(groups, positions, outputs)`."""
    values = channels_last(layer, result)
    rows = values[np.unravel_index(positions, values.shape[:-1])].astype(np.float32, copy=False)
    return rows.reshape(len(positions), layer.groups, layer.outputs).swapaxes(0, 1)


def sample_positions(unpadded: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Choose up to `count` of the positions at which `unpadded` is true, as sorted flat indices."""
    positions = np.flatnonzero(unpadded)
    if len(positions) <= count:
        return positions
    return np.sort(random.choice(positions, count, replace=False))


class Patches:
    """The patches that one node of a layer reads. `shape` is that of the grid of its positions."""

    def __init__(self, layer: Layer, node: NetworkNode, source: np.ndarray) -> None:
        self._layer = layer
        self._values = channels_last(layer, source.T if node.attributes.get("transA") else source)
        self.shape = self._values.shape[:-1]
        if layer.kind == "conv":
            self._window = SlidingWindow.from_node(node, layer.kernel, source.shape[2:])
            self.shape = (len(source), *self._window.output_sizes)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Return the patches at these flat positions, as `(groups, positions, taps * inputs)`."""
        values = self._values
        pixels = positions[:, None]  # (positions, taps): the flat index of each pixel to read
        if self._layer.kind == "conv":
            values = self._pad(values)
            pixel_numbers = np.arange(values[..., 0].size).reshape(values.shape[:-1])
            index = np.unravel_index(positions, self.shape)
            by_tap = [pixel_numbers[:, *tap][index] for tap in self._window.tap_slices()]
            pixels = np.stack(by_tap, axis=1)
        patches = values.reshape(-1, values.shape[-1])[pixels].astype(np.float32, copy=False)
        return self._by_group(patches)

    def means(self, unpadded: np.ndarray) -> np.ndarray:
        """Return each row's mean patch, without padding, as `(groups, rows, taps * inputs)`."""
        values = self._values.astype(np.float32, copy=False)
        rows = len(unpadded)
        if self._layer.kind == "conv":
            values = self._pad(values)
            spatial_axes = tuple(range(1, values.ndim - 1))
            by_tap = [values[:, *tap].mean(axis=spatial_axes) for tap in self._window.tap_slices()]
            return self._by_group(np.stack(by_tap, axis=1))
        weights = unpadded.reshape(rows, 1, -1).astype(np.float32)
        weights /= np.maximum(weights.sum(axis=2, keepdims=True), 1)
        return self._by_group(weights @ values.reshape(rows, -1, values.shape[-1]))

    def _pad(self, values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, 0), *self._window.pads, (0, 0)])

    def _by_group(self, patches: np.ndarray) -> np.ndarray:
        """Turn `(count, taps, groups * inputs)` into `(groups, count, taps * inputs)`."""
        layer = self._layer
        grouped = patches.reshape(len(patches), layer.taps, layer.groups, layer.inputs)
        return np.moveaxis(grouped, 2, 0).reshape(layer.groups, len(patches), layer.patch_size)
