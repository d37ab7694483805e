"""Write layers that store their weight in int8 or float16, and still compute in float.

The weight is widened by ordinary nodes. onnxruntime runs those once, as it loads the model, so the
file is smaller and the speed is the same.
"""

import functools

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.editor import Edit, set_constants
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize.qdq import QdqBuilder
from ndspark.compress.techniques.quantize.rounding import (
    INT8_MAX,
    round_to_float16,
    round_to_nearest,
)


def write_float16_weight(builder: QdqBuilder, layer: Layer) -> None:
    values, scale = round_to_float16(builder.network.array(layer.weight))
    stored = builder.editor.add_constant(f"{layer.weight}/float16", values, layer.weight)
    _replace_weight(builder, layer, stored, builder.constant(scale), has_row_scales=False)


def _round_to_int8(layer: Layer, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return integers in the stored layout, and scales that broadcast over them.

    A weight has a scale for each output channel, and a table has one for each row.
    """
    weight = weight.reshape(layer.groups, layer.outputs, -1)
    if layer.kind == "table":
        rounded = round_to_nearest(weight.mT, INT8_MAX)
        # The first axis is for a convolution's groups, and a table has one group.
        return rounded.values[0], rounded.scales[0, :, None]  # (rows, width) and (rows, 1)
    rounded = round_to_nearest(weight, INT8_MAX)
    values = layer.to_stored_layout(rounded.values)
    if layer.transposed:
        return values, rounded.scales.ravel()
    other_axes = [1] * (values.ndim - 1)
    return values, rounded.scales.reshape(-1, *other_axes)


def simulate_int8_weight(layer: Layer, weight: np.ndarray) -> Edit:
    """Return an edit that gives a weight its int8 values, but leaves it stored in float."""
    values, scales = _round_to_int8(layer, weight)
    return functools.partial(set_constants, {layer.weight: values * scales})


def write_int8_weight(builder: QdqBuilder, layer: Layer) -> None:
    values, scales = _round_to_int8(layer, layer.read_weight(builder.network))
    has_row_scales = layer.kind == "table" or not layer.transposed
    stored = builder.integer_weight(layer, values)
    _replace_weight(builder, layer, stored, builder.constant(scales), has_row_scales=has_row_scales)


def _replace_weight(
    builder: QdqBuilder, layer: Layer, values: str, scales: str, *, has_row_scales: bool
) -> None:
    """Make a layer's uses read the widened `values`. A look-up widens only the rows it takes."""
    editor = builder.editor
    for use in layer.uses:
        if use.is_lookup:
            editor.move_before(use.result)
            rows = builder.node("Gather", values, use.source)
            row_scales = scales
            if has_row_scales:
                row_scales = builder.node("Gather", scales, use.source)
            editor.replace_value(use.result, _widen(builder, layer, rows, row_scales))
    editor.move_after(layer.weight)
    editor.replace_value(layer.weight, _widen(builder, layer, values, scales))


def _widen(builder: QdqBuilder, layer: Layer, values: str, scales: str) -> str:
    floats = builder.node("Cast", values, to=int(ir.DataType.FLOAT))
    return builder.to_layer_type(builder.node("Mul", floats, scales), layer)
