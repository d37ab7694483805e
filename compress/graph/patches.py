"""A layer's tensors as rows: one for each position at which it is applied, padding left out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import NetworkNode


@dataclass(frozen=True)
class SlidingWindow:
    """How a convolution or pooling node slides over an input of a given size."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]
    output_sizes: Sequence[int]

    @classmethod
    def from_node(
        cls, node: NetworkNode, kernel: Sequence[int], sizes: Sequence[int]
    ) -> "SlidingWindow":
        options, rank = node.attributes, len(kernel)
        strides, dilations = (options.get(key, [1] * rank) for key in ("strides", "dilations"))
        given, mode = options.get("pads", [0] * 2 * rank), options.get("auto_pad", "")
        pads, result = [], []
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            span = (kernel[axis] - 1) * dilations[axis] + 1
            before, after = given[axis], given[axis + rank]
            if mode.startswith("SAME"):
                total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
                before = total // 2 if mode == "SAME_UPPER" else total - total // 2
                after = total - before
            elif options.get("ceil_mode"):
                after += -(size + before + after - span) % stride
            pads.append((before, after))
            result.append((size + before + after - span) // stride + 1)
        return cls(kernel, strides, dilations, pads, result)

    def tap_slices(self) -> list[tuple[slice, ...]]:
        """Return, for each tap, the part of the padded input that it sees."""
        axes = list(zip(self.strides, self.dilations, self.output_sizes, strict=True))
        return [
            tuple(
                slice(at * gap, at * gap + (count - 1) * stride + 1, stride)
                for at, (stride, gap, count) in zip(tap, axes, strict=True)
            )
            for tap in np.ndindex(*self.kernel)
        ]


def unpadded_positions(shape: Sequence[int], mask: np.ndarray) -> np.ndarray:
    """Spread a batch's mask, `(rows,)` or `(rows, tokens)`, over the positions of a tensor."""
    shape = tuple(shape)
    if not mask.all():
        rows = mask.reshape(len(mask), -1).any(axis=1)
        flat = mask.ravel()
        for layout in (mask, mask.T, flat, mask[:, None], rows):  # [:, None]: heads come between
            leading = zip(layout.shape, shape, strict=False)
            if layout.ndim <= len(shape) and all(
                a == b or (a == 1 < len(mask)) for a, b in leading
            ):
                spread = layout.reshape(layout.shape + (1,) * (len(shape) - layout.ndim))
                return np.broadcast_to(spread, shape)
    return np.ones(shape, bool)


def channels_last(layer: Layer, tensor: np.ndarray) -> np.ndarray:
    return np.moveaxis(tensor, 1, -1) if layer.kind == "conv" else np.atleast_2d(tensor)


def outputs_at(layer: Layer, result: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return `(groups, positions, outputs)` of a layer's result, at these flat positions."""
    moved = channels_last(layer, result)
    rows = moved[np.unravel_index(chosen, moved.shape[:-1])].astype(np.float32, copy=False)
    return rows.reshape(len(chosen), layer.groups, layer.outputs).swapaxes(0, 1)


def sample_positions(real: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Choose up to `count` of the real positions, as sorted flat indices."""
    found = np.flatnonzero(real)
    return found if len(found) <= count else np.sort(random.choice(found, count, replace=False))


class Patches:
    """The inputs of one use of a layer. `shape` is that of the positions of its result."""

    def __init__(self, layer: Layer, node: NetworkNode, source: np.ndarray) -> None:
        self._layer = layer
        self._values = channels_last(layer, source.T if node.attributes.get("transA") else source)
        self.shape = self._values.shape[:-1]
        if layer.kind == "conv":
            self._window = SlidingWindow.from_node(node, layer.kernel, source.shape[2:])
            self.shape = (len(source), *self._window.output_sizes)

    def at(self, chosen: np.ndarray) -> np.ndarray:
        """Return `(groups, positions, taps * inputs)` at these flat positions."""
        layer, values = self._layer, self._values
        index = chosen[:, None]
        if layer.kind == "conv":
            values = np.pad(values, [(0, 0), *self._window.pads, (0, 0)])
            grid = np.arange(values[..., 0].size).reshape(values.shape[:-1])
            where = np.unravel_index(chosen, self.shape)
            index = np.stack([grid[:, *tap][where] for tap in self._window.tap_slices()], axis=1)
        found = values.reshape(-1, values.shape[-1])[index].astype(np.float32, copy=False)
        grouped = found.reshape(len(chosen), layer.taps, layer.groups, layer.inputs)
        return np.moveaxis(grouped, 2, 0).reshape(layer.groups, len(chosen), layer.patch_size)

    def means(self, real: np.ndarray) -> np.ndarray:
        """Return `(groups, rows, taps * inputs)`: each row's mean patch over its real positions."""
        layer, values = self._layer, self._values.astype(np.float32, copy=False)
        if layer.kind == "conv":
            values = np.pad(values, [(0, 0), *self._window.pads, (0, 0)])
            axes = tuple(range(1, values.ndim - 1))
            found = np.stack(
                [values[:, *tap].mean(axis=axes) for tap in self._window.tap_slices()], 1
            )
        else:
            shares = real.reshape(len(real), 1, -1).astype(np.float32)
            shares /= np.maximum(shares.sum(axis=2, keepdims=True), 1)
            found = shares @ values.reshape(len(real), -1, values.shape[-1])
        grouped = found.reshape(len(real), layer.taps, layer.groups, layer.inputs)
        return np.moveaxis(grouped, 2, 0).reshape(layer.groups, len(real), layer.patch_size)
