"""Store a blockwise weight as onnxruntime's MatMulNBits takes it, and write the nodes that read it.

A table's look-ups read the same bytes, so a table that is also the model's head is stored once.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.layers import Layer, LayerUse
from ndspark.compress.graph.network import Network
from ndspark.compress.techniques.blockwise.rounding import BLOCK_SIZE, BlockwiseWeight

_FLOAT32 = int(ir.DataType.FLOAT)
# At this `accuracy_level`, the kernel rounds its input to int8 in blocks, and multiplies integers.
_INT8_ACCURACY_LEVEL = 4


def can_pack(network: Network, layer: Layer) -> bool:
    """Say whether a layer is at least one block wide, and all its uses can read such blocks.

    A matrix's blocks lie along its inputs, and a table's along each of its rows. MatMulNBits must
    sum along the blocks, and it can neither transpose its input nor scale its result.
    """
    if layer.kind == "conv":
        return False
    is_table = layer.kind == "table"
    blocked_width = layer.outputs if is_table else layer.inputs
    if blocked_width < BLOCK_SIZE:
        return False
    for use in layer.uses:
        if use.is_lookup:
            is_supported = is_table
        else:
            # A product sums along a table's rows if it uses the table's transpose.
            sums_along_blocks = use.flipped if is_table else not use.flipped
            attributes = network.producers[use.result].attributes
            is_scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
            is_supported = sums_along_blocks and not is_scaled and not attributes.get("transA")
        if not is_supported:
            return False
    return True


def read_matrix(network: Network, layer: Layer) -> np.ndarray:
    """Return a layer's weight in float32, with the axis that is split into blocks last."""
    weight = network.array(layer.weight).astype(np.float32, copy=False)
    return weight.T if layer.transposed and layer.kind != "table" else weight


def write_blockwise(layer: Layer, weight: BlockwiseWeight, editor: NetworkEditor) -> None:
    """Store a layer's rounded weight, and make each of its uses read that."""
    writer = _BlockwiseWriter(editor, layer, weight)
    for use in layer.uses:
        editor.move_before(use.result)
        result = writer.add_lookup(use) if use.is_lookup else writer.add_product(use)
        editor.replace_value(use.result, result)


def _pack(integers: np.ndarray, bits: int) -> np.ndarray:
    """Put two 4-bit integers in each byte along the last axis, the first in the low half."""
    if bits == 8:
        return integers
    padding = [(0, 0)] * (integers.ndim - 1) + [(0, integers.shape[-1] % 2)]
    padded = np.pad(integers, padding)
    return padded[..., ::2] | (padded[..., 1::2] << 4)


class _BlockwiseWriter:
    """Stores one weight's constants, and adds nodes that read them at the editor's cursor."""

    def __init__(self, editor: NetworkEditor, layer: Layer, weight: BlockwiseWeight) -> None:
        self._editor = editor
        self._weight = weight
        self._layer_type = editor.network.constants[layer.weight].dtype
        self._prefix = f"{layer.weight}/int{weight.bits}"
        values = _pack(weight.values, weight.bits)
        zero_points = _pack(weight.zero_points, weight.bits)
        self._values = editor.add_constant(self._prefix, values, layer.weight)
        self._zero_points = self._constant("zeros", zero_points)
        self._scales = self._constant("steps", weight.scales)
        self._column_scales = self._constant("factors", weight.column_scales)

    def add_product(self, use: LayerUse) -> str:
        """Add the nodes that replace a MatMul or a Gemm, and return their result."""
        source = use.source
        if self._layer_type != _FLOAT32:
            source = self._to_float32(source)
        result = self._node(
            "MatMulNBits",
            # Scaling the input's channels has the effect of scaling the weight's columns.
            self._node("Mul", source, self._column_scales),
            self._values,
            self._to_float32(self._scales),  # onnxruntime does this once, as it loads the model.
            self._zero_points,
            domain="com.microsoft",
            K=len(self._weight.column_scales),
            N=len(self._weight.values),
            bits=self._weight.bits,
            block_size=BLOCK_SIZE,
            accuracy_level=_INT8_ACCURACY_LEVEL,
        )
        result = self._to_layer_type(result)
        original = self._editor.network.producers[use.result]
        if len(original.input) > 2 and original.input[2]:
            result = self._node("Add", result, original.input[2])
        return result

    def add_lookup(self, use: LayerUse) -> str:
        """Add the nodes that replace a Gather, and return their result.

        They are standard operators. onnxruntime's GatherBlockQuantized would do the same, but for
        an unknown token it returns zeros, where the user's model raises an error.
        """
        node, sizes = self._node, self._sizes
        block_count = self._weight.zero_points.shape[1]
        width = len(self._weight.column_scales)
        padded_width = block_count * BLOCK_SIZE

        ids = node("Reshape", use.source, sizes(-1))
        values = self._gather_unpacked(self._values, ids, padded_width)
        zero_points = self._gather_unpacked(self._zero_points, ids, block_count)
        zero_points = node("Reshape", zero_points, sizes(0, block_count, 1))
        scales = self._to_float32(node("Gather", self._scales, ids))

        blocks = node("Reshape", values, sizes(0, block_count, BLOCK_SIZE))
        blocks = node("Sub", blocks, zero_points)
        blocks = node("Mul", blocks, node("Reshape", scales, sizes(0, block_count, 1)))
        rows = node("Mul", self._drop_padding(blocks, padded_width, width), self._column_scales)
        shape = node("Concat", node("Shape", use.source), sizes(width), axis=0)
        return self._to_layer_type(node("Reshape", rows, shape, allowzero=1))

    def _gather_unpacked(self, packed: str, ids: str, count: int) -> str:
        """Look up rows that each hold `count` packed integers, and return those as floats."""
        rows = self._node("Gather", packed, ids)
        if self._weight.bits == 8:
            return self._to_float32(rows)
        # Each byte is split by looking it up in a table of its low half and its high half.
        all_bytes = np.arange(256, dtype=np.uint8)
        halves = self._constant("halves", np.stack([all_bytes % 16, all_bytes // 16], axis=1))
        pairs = self._node("Gather", halves, self._node("Cast", rows, to=int(ir.DataType.INT32)))
        return self._drop_padding(self._to_float32(pairs), count + count % 2, count)

    def _drop_padding(self, rows: str, padded_width: int, width: int) -> str:
        """Flatten each row to `padded_width` values, and keep the first `width` of them."""
        flat = self._node("Reshape", rows, self._sizes(0, padded_width))
        if width == padded_width:
            return flat
        start, end, axis = self._sizes(0), self._sizes(width), self._sizes(1)
        return self._node("Slice", flat, start, end, axis)

    def _to_float32(self, tensor: str) -> str:
        return self._node("Cast", tensor, to=_FLOAT32)

    def _to_layer_type(self, tensor: str) -> str:
        if self._layer_type == _FLOAT32:
            return tensor
        return self._node("Cast", tensor, to=int(self._layer_type))

    def _node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self._editor.add_node(op_type, inputs, f"{self._prefix}/{op_type}", **attributes)

    def _constant(self, name: str, array: np.ndarray) -> str:
        return self._editor.add_constant(f"{self._prefix}/{name}", array)

    def _sizes(self, *sizes: int) -> str:
        """Add a list of integers. In a Reshape's, a 0 keeps the size that the axis has."""
        return self._constant("sizes", np.array(sizes, np.int64))
