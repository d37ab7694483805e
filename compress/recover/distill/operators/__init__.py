"""ONNX's operators, written in torch so that gradients can pass through them.

Each module implements one family of operators, and lists them in its own `OPERATORS`. An
implementation is called with the node's attributes, and then with the node's inputs in ONNX's
order. An optional input that the node leaves out is None. All floats are float32, whatever type
the model uses.

The implementations cover what exported models use, and not every corner of the specification. So
`torch_check` compares them with onnxruntime on each network before it is trained.
"""

from ndspark.compress.recover.distill.operators import (
    attention,
    elementwise,
    layout,
    normalisation,
    products,
    quantisation,
    reductions,
    resize,
    selection,
    windows,
)
from ndspark.compress.recover.distill.operators.common import Operator

OPERATORS: dict[str, Operator] = {
    **attention.OPERATORS,
    **elementwise.OPERATORS,
    **layout.OPERATORS,
    **normalisation.OPERATORS,
    **products.OPERATORS,
    **quantisation.OPERATORS,
    **reductions.OPERATORS,
    **resize.OPERATORS,
    **selection.OPERATORS,
    **windows.OPERATORS,
}

# All but the first input of these operators are sizes or axes, which Python reads as numbers. They
# are left on the CPU, because reading them back from a GPU would stall it.
TAKE_SIZES = {
    "Expand",
    "Pad",
    "Reshape",
    "Resize",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "TopK",
    "Unsqueeze",
    *reductions.OPERATORS,
}
