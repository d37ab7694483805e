"""Write blockwise weights for onnxruntime's MatMulNBits. A look-up reads the same bytes."""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.layers import Layer, LayerUse
from ndspark.compress.graph.network import Network
from ndspark.compress.techniques.quantize.blocks import BLOCK, Blocks

_FLOAT = int(ir.DataType.FLOAT)
_IN_INT8 = 4  # the kernel rounds each block of a position's inputs, and multiplies integers


def can_pack(network: Network, layer: Layer) -> bool:
    """Say whether every product sums along the blocks, which lie along a table's rows."""
    is_table = layer.kind == "table"
    if layer.kind == "conv" or (layer.outputs if is_table else layer.inputs) < BLOCK:
        return False
    products = [use for use in layer.uses if not use.is_lookup]
    options = [network.producers[use.result].attributes for use in products]
    plain = all(not o.get("transA") and o.get("alpha", 1) == o.get("beta", 1) == 1 for o in options)
    aligned = all(use.flipped == is_table for use in products)
    return plain and aligned and (is_table or len(products) == len(layer.uses))


def as_matrix(network: Network, layer: Layer) -> np.ndarray:
    """Return the weight with the axis of its blocks last."""
    weight = network.array(layer.weight).astype(np.float32, copy=False)
    return weight.T if layer.transposed and layer.kind != "table" else weight


def _packed(values: np.ndarray, bits: int) -> np.ndarray:
    """Put two values in each byte along the last axis, the first in the low half."""
    if bits == 8:
        return values
    even = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
    return even[..., ::2] | even[..., 1::2] << 4


def write(layer: Layer, blocks: Blocks, editor: NetworkEditor) -> None:
    writer = _Writer(editor, layer, blocks)
    for use in layer.uses:
        editor.move_before(use.result)
        editor.replace_value(
            use.result, writer.lookup(use) if use.is_lookup else writer.product(use)
        )


class _Writer:
    def __init__(self, editor: NetworkEditor, layer: Layer, blocks: Blocks) -> None:
        self._editor, self._layer, self._blocks = editor, layer, blocks
        self._dtype = editor.network.constants[layer.weight].dtype
        self._name = name = f"{layer.weight}/int{blocks.bits}"
        self._values = editor.add_constant(name, _packed(blocks.values, blocks.bits), layer.weight)
        self._zeros = editor.add_constant(f"{name}/zeros", _packed(blocks.zeros, blocks.bits))
        self._steps = editor.add_constant(f"{name}/steps", blocks.steps)
        self._factors = editor.add_constant(f"{name}/factors", blocks.factors)

    def _add(self, op: str, *inputs: str, **options: object) -> str:
        return self._editor.add_node(op, inputs, f"{self._name}/{op}", **options)  # type: ignore[arg-type]

    def _sizes(self, *sizes: int) -> str:
        return self._editor.add_constant(f"{self._name}/sizes", np.array(sizes, np.int64))

    def _as_stored(self, name: str) -> str:
        return name if self._dtype == _FLOAT else self._add("Cast", name, to=int(self._dtype))

    def product(self, use: LayerUse) -> str:
        """onnxruntime widens the steps once, as it loads the model."""
        blocks, node = self._blocks, self._editor.network.producers[use.result]
        source = use.source if self._dtype == _FLOAT else self._add("Cast", use.source, to=_FLOAT)
        result = self._add(
            "MatMulNBits",
            self._add("Mul", source, self._factors),
            self._values,
            self._add("Cast", self._steps, to=_FLOAT),
            self._zeros,
            domain="com.microsoft",
            K=len(blocks.factors),
            N=len(blocks.values),
            bits=blocks.bits,
            block_size=BLOCK,
            accuracy_level=_IN_INT8,
        )
        bias, result = [name for name in node.input[2:] if name], self._as_stored(result)
        return self._add("Add", result, *bias) if bias else result

    def lookup(self, use: LayerUse) -> str:
        """In standard operators, as GatherBlockQuantized gives zeros for an unknown token."""
        add, sizes = self._add, self._sizes
        count, width = self._blocks.zeros.shape[1], len(self._blocks.factors)
        ids = add("Reshape", use.source, sizes(-1))
        values = self._rows(self._values, ids, count * BLOCK)
        zeros = add("Reshape", self._rows(self._zeros, ids, count), sizes(0, count, 1))
        steps = add("Cast", add("Gather", self._steps, ids), to=_FLOAT)
        whole = add("Sub", add("Reshape", values, sizes(0, count, BLOCK)), zeros)
        rows = add("Mul", whole, add("Reshape", steps, sizes(0, count, 1)))
        rows = add("Mul", self._first(rows, count * BLOCK, width), self._factors)
        shape = add("Concat", add("Shape", use.source), sizes(width), axis=0)
        return self._as_stored(add("Reshape", rows, shape, allowzero=1))

    def _rows(self, packed: str, ids: str, count: int) -> str:
        """Return these rows' `count` values, as floats."""
        rows = self._add("Gather", packed, ids)
        if self._blocks.bits == 8:
            return self._add("Cast", rows, to=_FLOAT)
        halves = np.stack(np.divmod(np.arange(256, dtype=np.float32), 16)[::-1], axis=1)
        table = self._editor.add_constant(f"{self._name}/halves", halves.astype(np.uint8))
        both = self._add("Gather", table, self._add("Cast", rows, to=int(ir.DataType.INT32)))
        return self._first(self._add("Cast", both, to=_FLOAT), count + count % 2, count)

    def _first(self, rows: str, width: int, count: int) -> str:
        flat = self._add("Reshape", rows, self._sizes(0, width))
        if count == width:
            return flat
        return self._add("Slice", flat, self._sizes(0), self._sizes(count), self._sizes(1))
