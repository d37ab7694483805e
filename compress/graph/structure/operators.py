"""Families of operators, and the axes along which they mix their input's positions."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ndspark.compress.graph.structure.sizes import Sizes
from ndspark.ml.graph.editing.ir_nodes import attribute, is_constant, qualified_op

ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Dropout Elu
    Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh
    ThresholdedRelu Where Xor com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu
    com.microsoft.QuickGelu""".split()  # noqa: SIM905
)
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
NORMS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
SOFTMAXES = frozenset({"Hardmax", "LogSoftmax", "Softmax"})
POOLS = frozenset(
    {"AveragePool", "LpPool", "MaxPool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"}
)
REDUCTIONS = frozenset(
    f"Reduce{kind}"
    for kind in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    )
)
MIXERS = NORMS | SOFTMAXES | POOLS | REDUCTIONS | {"CumSum", "LpNormalization", "Trilu"}
LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_VIEWS = ("Cast", "Identity", "Transpose")


def mixed_axes(node: ir.Node, sizes: Sizes) -> Sequence[int]:
    """Return the axes that one of the MIXERS works along; all of them if that is unknown."""
    kind, rank = qualified_op(node), len(sizes.of(node.inputs[0]))
    if kind in POOLS:
        return range(2, rank)
    if kind in NORMS:
        return range(attribute(node, "axis", -1) % rank, rank)
    if kind in SOFTMAXES and sizes.opset < 13:
        return range(attribute(node, "axis", 1) % rank, rank)
    if kind in REDUCTIONS or kind == "CumSum":
        axes = sizes.integers(node, "axes", 1) or range(rank)
    else:
        axes = [-2, -1] if kind == "Trilu" else [attribute(node, "axis", -1)]
    return sorted(axis % rank for axis in axes)


def aligned(node: ir.Node, axis: int, sizes: Sizes) -> list[tuple[int, int]]:
    """Return each (input, axis) that lies under an axis of the result, and is not broadcast."""
    back = axis - len(sizes.of(node.outputs[0]))
    return [
        (slot, len(shapes[0]) + back)
        for slot, shapes in enumerate(map(sizes.every, node.inputs))
        if any(len(shape) >= -back and shape[back] != 1 for shape in shapes)
    ]


def permutation(node: ir.Node, rank: int) -> list[int]:
    return list(attribute(node, "perm", range(rank)[::-1]))


def weight_of(node: ir.Node) -> tuple[ir.Value, list[int]] | None:
    """Return a layer's initialiser, and which of its axes the layer sees in which place."""
    if qualified_op(node) not in LAYERS:
        return None
    value, views = node.inputs[1], []
    while value is not None and (view := value.producer()) and qualified_op(view) in _VIEWS:
        views.append(view)
        value = view.inputs[0]
    if value is None or value.const_value is None or not is_constant(value):
        return None
    axes = list(range(len(value.const_value.shape)))
    for view in reversed(views):
        if view.op_type == "Transpose":
            axes = [axes[axis] for axis in permutation(view, len(axes))]
    return value, axes


def final_uses(value: ir.Value) -> Iterator[tuple[ir.Node | None, int]]:
    """Yield what uses a weight, looking through its views. None stands for a graph's output."""
    if value.is_graph_output():
        yield None, 0
    for node, slot in value.uses():
        if qualified_op(node) in _VIEWS:
            yield from final_uses(node.outputs[0])
        else:
            yield node, slot
