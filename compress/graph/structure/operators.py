"""Families of operators, and how the axes of a node's inputs relate to those of its output."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.ml.graph.editing.ir_nodes import attribute, is_constant, producer_of, qualified_op

InputAxis = tuple[int, int]  # the index of one of a node's inputs, and an axis of that input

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
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""".split()  # noqa: SIM905
)
# In these operators, the positions along some axes affect each other. See `mixed_axes`.
MIXING = NORMS | SOFTMAXES | POOLS | REDUCTIONS | {"CumSum", "LpNormalization", "Trilu"}
LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})

_WEIGHT_VIEWS = ("Cast", "Identity", "Transpose")  # These may stand between a weight and its layer.


def mixed_axes(node: ir.Node, shapes: ProbedShapes) -> Sequence[int]:
    """Return the axes that one of the MIXING operators works along, or all if that is unknown."""
    op = qualified_op(node)
    rank = shapes.rank(node.inputs[0])
    if op in POOLS:
        return range(2, rank)
    if op in NORMS:
        return range(attribute(node, "axis", -1) % rank, rank)
    if op in SOFTMAXES and shapes.opset < 13:  # These used to flatten all axes from `axis` on.
        return range(attribute(node, "axis", 1) % rank, rank)
    if op in REDUCTIONS or op == "CumSum":
        axes = shapes.integers(node, "axes", 1) or range(rank)
    elif op == "Trilu":
        axes = [-2, -1]
    else:
        axes = [attribute(node, "axis", -1)]
    return sorted(axis % rank for axis in axes)


def aligned_input_axes(node: ir.Node, axis: int, shapes: ProbedShapes) -> list[InputAxis]:
    """Return the input axes that broadcasting aligns with an output axis, unless of length 1."""
    from_end = shapes.rank(node.outputs[0]) - axis
    aligned = []
    for slot, value in enumerate(node.inputs):
        probed = shapes.in_each_probe(value)
        if any(len(shape) >= from_end and shape[-from_end] != 1 for shape in probed):
            aligned.append((slot, len(probed[0]) - from_end))
    return aligned


def permutation(transpose: ir.Node, rank: int) -> list[int]:
    """Return the input axis that each output axis of a Transpose comes from."""
    return list(attribute(transpose, "perm", range(rank)[::-1]))


def layer_weight(node: ir.Node) -> tuple[ir.Value, list[int]] | None:
    """Return a layer's initialiser, or None if the node is no layer with a stored weight.

    The list gives, for each axis of the weight as the layer sees it, the initialiser's axis.
    """
    if qualified_op(node) not in LAYERS:
        return None
    value = node.inputs[1]
    views = []
    while (producer := producer_of(value)) and qualified_op(producer) in _WEIGHT_VIEWS:
        views.append(producer)
        value = producer.inputs[0]
    if value is None or value.const_value is None or not is_constant(value):
        return None
    axes = list(range(len(value.const_value.shape)))
    for view in reversed(views):
        if view.op_type == "Transpose":
            axes = [axes[axis] for axis in permutation(view, len(axes))]
    return value, axes


def weight_uses(weight: ir.Value) -> Iterator[tuple[ir.Node | None, int]]:
    """Yield each node that reads a weight or a view of it, and the slot. None is a graph output."""
    if weight.is_graph_output():
        yield None, 0
    for node, slot in weight.uses():
        if qualified_op(node) in _WEIGHT_VIEWS:
            yield from weight_uses(node.outputs[0])
        else:
            yield node, slot
