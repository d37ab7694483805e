"""Replace a layer's nodes with one node for each of its factors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndspark.compress.graph.editor import NetworkEditor, set_constants
from ndspark.compress.graph.footprint import SizedFactor
from ndspark.compress.graph.layers import Layer, LayerUse
from ndspark.compress.graph.network import NetworkNode
from ndspark.compress.techniques.lowrank.factorisations import Factorisation, factor_shapes
from ndspark.compress.techniques.lowrank.whitened_layer import FactorWeights

# The attributes of Conv that have values for each spatial axis, and the value that has no effect.
_NEUTRAL_VALUES = {"strides": 1, "dilations": 1, "pads": 0}


def write_factors(
    layer: Layer, factorisation: Factorisation, factors: FactorWeights, editor: NetworkEditor
) -> None:
    """Store the factors once, and make every use of the layer compute with them."""
    set_constants(layer.shifted_bias(editor.network, factors.bias_shift), editor)
    dtype = editor.network.array(layer.weight).dtype
    shapes = factor_shapes(layer, factorisation)
    names = []
    for index, (shape, weight) in enumerate(zip(shapes, factors.weights, strict=True)):
        stored = _to_onnx_layout(layer, shape, weight).astype(dtype, order="C")
        names.append(editor.add_constant(f"{layer.weight}/factor{index}", stored, layer.weight))
    for use in layer.uses:
        editor.move_before(use.result)
        if layer.kind == "conv":
            result = _add_convolutions(editor, layer, use, shapes, names)
        else:
            result = _add_matrix_products(editor, use, names)
        editor.replace_value(use.result, result)


def _to_onnx_layout(layer: Layer, shape: SizedFactor, weight: np.ndarray) -> np.ndarray:
    """Rearrange `(groups, outputs, taps, inputs)` as Conv or MatMul takes its weight."""
    if layer.kind != "conv":
        return weight[0, :, 0].T  # A matrix has one group and one tap. This is (inputs, outputs).
    channels_last = weight.reshape(-1, *_kernel_shape(layer, shape), shape.inputs)
    return np.moveaxis(channels_last, -1, 1)  # (groups * outputs, inputs, *kernel)


def _kernel_shape(layer: Layer, shape: SizedFactor) -> list[int]:
    return [size if axis in shape.axes else 1 for axis, size in enumerate(layer.kernel)]


def _add_convolutions(
    editor: NetworkEditor,
    layer: Layer,
    use: LayerUse,
    shapes: Sequence[SizedFactor],
    weights: Sequence[str],
) -> str:
    """Add a Conv for each factor, and return the last one's result.

    Only the last has a bias. So the others turn zeros into zeros, and padding has the same effect
    whichever factor does it.
    """
    original = editor.network.producers[use.result]
    result = use.source
    for index, (shape, weight) in enumerate(zip(shapes, weights, strict=True)):
        inputs = [result, weight]
        if index == len(shapes) - 1:
            inputs += original.input[2:]
        attributes = _conv_attributes(original, layer, shape)
        result = editor.add_node("Conv", inputs, f"{use.result}/factor{index}", **attributes)
    return result


def _conv_attributes(original: NetworkNode, layer: Layer, shape: SizedFactor) -> dict[str, Any]:
    """Give a factor the original's stride, dilation and padding on the axes that it covers."""
    groups = layer.groups * shape.outputs if shape.depthwise else layer.groups
    attributes: dict[str, Any] = {"kernel_shape": _kernel_shape(layer, shape), "group": groups}
    for name, neutral in _NEUTRAL_VALUES.items():
        if name in original.attributes:
            # `pads` goes through the axes twice: for their starts, and then for their ends.
            attributes[name] = [
                value if index % len(layer.kernel) in shape.axes else neutral
                for index, value in enumerate(original.attributes[name])
            ]
    if shape.axes and "auto_pad" in original.attributes:
        attributes["auto_pad"] = original.attributes["auto_pad"]
    return attributes


def _add_matrix_products(editor: NetworkEditor, use: LayerUse, weights: Sequence[str]) -> str:
    """Add the two nodes that replace a MatMul, a Gemm or a Gather, and return their result."""
    original = editor.network.producers[use.result]

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        return editor.add_node(op_type, inputs, f"{use.result}/factor", **attributes)

    first, second = weights
    if use.flipped:  # The transpose of a product is that of each factor, in reverse order.
        first, second = add("Transpose", second), add("Transpose", first)
    if use.is_lookup:
        return add("MatMul", add("Gather", first, use.source), second)
    source = use.source
    if original.attributes.get("transA"):
        source = add("Transpose", source)
    hidden = add("MatMul", source, first)
    scaling = {key: value for key, value in original.attributes.items() if key in ("alpha", "beta")}
    return add(original.op_type, hidden, second, *original.input[2:], **scaling)
