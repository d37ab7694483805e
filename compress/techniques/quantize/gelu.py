"""Write the GELU after an integer product in its tanh form, which takes about half the time.

The two forms differ by less than 0.0005, which is far below the error of rounding to 8 bits.
"""

import math

from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize.gating import gelu_result_of
from ndspark.compress.techniques.quantize.qdq import QdqBuilder

_GELU_SINCE = 20  # the first opset that has the operator


def approximate_gelu_after(builder: QdqBuilder, layer: Layer) -> None:
    """Replace the GELU that reads a float32 layer's result, if there is one, in any spelling."""
    source = layer.refit_target
    if source is None or layer.itemsize != 4:
        return
    result = gelu_result_of(builder.network, source)
    if result is None:
        return
    builder.editor.move_before(result)
    if builder.network.opset >= _GELU_SINCE:
        approximation = builder.node("Gelu", source, approximate="tanh")
    else:
        approximation = _add_written_out(builder, source)
    builder.editor.replace_value(result, approximation)


def _add_written_out(builder: QdqBuilder, x: str) -> str:
    """Add `x / 2 * (1 + tanh(sqrt(2 / pi) * x * (1 + 0.044715 * x * x)))`.

    onnxruntime fuses these nodes into one kernel only if they are grouped in just this way.
    """
    node, constant = builder.node, builder.constant
    square = node("Mul", node("Mul", x, constant(0.044715)), x)
    slope = node("Mul", x, constant(math.sqrt(2 / math.pi)))
    tanh = node("Tanh", node("Mul", slope, node("Add", square, constant(1))))
    return node("Mul", node("Mul", x, constant(0.5)), node("Add", tanh, constant(1)))
