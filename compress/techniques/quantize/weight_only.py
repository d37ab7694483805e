"""Write layers that store their weight in int8 or float16, and still compute in float.

The weight is widened by ordinary nodes. onnxruntime runs those once, as it loads the model, so the
file is smaller and the speed is the same.
"""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize.qdq import QdqBuilder
from ndspark.compress.techniques.quantize.rounding import INT8_MAX, round_to_nearest


def write_float16_weight(builder: QdqBuilder, layer: Layer) -> None:
    values = builder.network.array(layer.weight).astype(np.float16)
    stored = builder.editor.add_constant(f"{layer.weight}/float16", values, layer.weight)
    _replace_weight(builder, layer, stored, None)


def write_int8_weight(builder: QdqBuilder, layer: Layer) -> None:
    """Store a weight with a scale for each output channel, or a table with one for each row."""
    weight = layer.read_weight(builder.network).reshape(layer.groups, layer.outputs, -1)
    if layer.kind == "table":
        rounded = round_to_nearest(weight.mT, INT8_MAX)
        # The first axis is for a convolution's groups, and a table has one group.
        values = rounded.values[0]  # (rows, width)
        scales = rounded.scales[0, :, None]  # (rows, 1)
    else:
        rounded = round_to_nearest(weight, INT8_MAX)
        values = layer.to_stored_layout(rounded.values)
        scales = rounded.scales.ravel()
        if not layer.transposed:  # The outputs come first, so broadcast over the other axes.
            other_axes = [1] * (values.ndim - 1)
            scales = scales.reshape(-1, *other_axes)
    _replace_weight(builder, layer, builder.integer_weight(layer, values), builder.constant(scales))


def _replace_weight(builder: QdqBuilder, layer: Layer, values: str, scales: str | None) -> None:
    """Make a layer's uses read the widened `values`. A look-up widens only the rows it takes."""
    editor = builder.editor
    has_row_scales = layer.kind == "table" or not layer.transposed
    for use in layer.uses:
        if use.is_lookup:
            editor.move_before(use.result)
            rows = builder.node("Gather", values, use.source)
            row_scales = scales
            if scales and has_row_scales:
                row_scales = builder.node("Gather", scales, use.source)
            editor.replace_value(use.result, _widen(builder, layer, rows, row_scales))
    editor.move_after(layer.weight)
    editor.replace_value(layer.weight, _widen(builder, layer, values, scales))


def _widen(builder: QdqBuilder, layer: Layer, values: str, scales: str | None) -> str:
    floats = builder.node("Cast", values, to=int(ir.DataType.FLOAT))
    if scales:
        floats = builder.node("Mul", floats, scales)
    return builder.to_layer_type(floats, layer)
