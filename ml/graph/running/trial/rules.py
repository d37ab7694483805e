"""For each operator, where the rows of an input come out in its result.

A rule gets a node, the slot of an input and the axis on which that input has the rows. It returns
the result's axis of rows, or None if the node computes across that axis.
"""

from collections.abc import Callable, Iterable

from ndspark.ml.graph.running.trial.row_numbers import axis_of_own_rows
from ndspark.ml.graph.running.trial.values import Step, for_operators

Rule = Callable[[Step, int, int], int | None]

RECURRENT = ("GRU", "LSTM", "RNN", "ort.DynamicQuantizeLSTM")


def _rank(step: Step) -> int:
    return step.outputs[0].rank


def _from_zero(axes: Iterable[int], rank: int) -> list[int]:
    return [axis + rank if axis < 0 else axis for axis in axes]


def _broadcast(step: Step, slot: int, axis: int) -> int | None:
    return axis + _rank(step) - step.inputs[slot].rank


def _same_axis(step: Step, slot: int, axis: int) -> int | None:
    return axis if slot == 0 else None


def _first_axis(*slots: int) -> Rule:
    """The operator takes a batch in these slots. It would take a vector for a single row."""
    return lambda step, slot, axis: (
        0 if slot in slots and axis == 0 and step.inputs[0].rank > 1 else None
    )


def _along(default_axis: int, slots: slice = slice(1), *, onward: bool = False) -> Rule:
    """The operator computes along its "axis", or with `onward` along all from that one on."""

    def rule(step: Step, slot: int, axis: int) -> int | None:
        (along,) = _from_zero([step.attribute("axis", default_axis)], step.inputs[slot].rank)
        is_across = axis >= along if onward else axis == along
        return None if is_across or slot not in range(len(step.inputs))[slots] else axis

    return rule


def _across(find_axes: Callable[[Step], Iterable[int] | None]) -> Rule:
    """The operator computes across some axes of its first input, which it may also remove."""

    def rule(step: Step, slot: int, axis: int) -> int | None:
        rank = step.inputs[0].rank
        found = find_axes(step)
        axes = _from_zero(found or (), rank)
        if slot != 0 or found is None or axis in axes:
            return None
        return axis if _rank(step) == rank else axis - sum(other < axis for other in axes)

    return rule


def _reduced_axes(step: Step) -> Iterable[int] | None:
    axes = step.integers("axes", 1, ())
    if axes == [] and not step.attribute("noop_with_empty_axes"):
        return range(step.inputs[0].rank)
    return axes


def _resized_axes(step: Step) -> Iterable[int]:
    sizes = zip(step.inputs[0].dims, step.outputs[0].dims, strict=False)
    return [axis for axis, (old, new) in enumerate(sizes) if old != new or new is None]


def _sliced_axes(step: Step) -> Iterable[int] | None:
    """Return the axes that a Slice shortens or reverses."""
    steps = step.integers("steps", 4, ())
    axes = step.integers("axes", 3, range(step.inputs[0].rank))
    if axes is None or steps is None:
        return None
    return [*_resized_axes(step), *(axis for axis, by in zip(axes, steps, strict=False) if by != 1)]


def _padded_axes(step: Step) -> Iterable[int] | None:
    pads = step.integers("pads", 1, ())
    axes = step.integers("axes", 3, range(step.inputs[0].rank))
    if pads is None or axes is None:
        return None
    return [axis for index, axis in enumerate(axes) if any(pads[index :: len(axes)])]


def _softmax(step: Step, slot: int, axis: int) -> int | None:
    opset = step.attribute("opset", step.opsets.get("", 0))
    return (_along(-1) if opset >= 13 else _along(1, onward=True))(step, slot, axis)


def _batch_norm(step: Step, slot: int, axis: int) -> int | None:
    # Before opset 14, a node that trains is known by its further results.
    trains = step.attribute("training_mode") or len(step.outputs) > 1
    return None if trains or slot != 0 or axis == 1 else axis


def _transpose(step: Step, slot: int, axis: int) -> int | None:
    return list(step.attribute("perm", reversed(range(_rank(step))))).index(axis)


def _matmul(left: int, right: int) -> Rule:
    def rule(step: Step, slot: int, axis: int) -> int | None:
        if slot not in (left, right):
            return None
        rank = step.inputs[slot].rank
        other_rank = step.inputs[left + right - slot].rank
        if axis == (rank - 1 if slot == left else max(rank - 2, 0)):
            return None  # This is the axis that is summed.
        if other_rank == 1:
            return min(axis, rank - 2)
        return _broadcast(step, slot, axis)

    return rule


def _gemm(right: int, bias: int) -> Rule:
    def rule(step: Step, slot: int, axis: int) -> int | None:
        if slot == 0:
            return 0 if axis == step.attribute("transA", 0) else None
        if slot == right:
            return 1 if axis != step.attribute("transB", 0) else None
        return _broadcast(step, slot, axis) if slot == bias else None

    return rule


def _einsum(step: Step, slot: int, axis: int) -> int | None:
    terms, arrow, result = step.attribute("equation").decode().replace(" ", "").partition("->")
    if not arrow:
        once = sorted(label for label in terms if label.isalpha() and terms.count(label) == 1)
        result = "..." * ("..." in terms) + "".join(once)

    def labels(term: str, rank: int) -> list[str | int]:
        """An ellipsis stands for axes that are matched from its end."""
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    label = labels(terms.split(",")[slot], step.inputs[slot].rank)[axis]
    result_labels = labels(result, _rank(step))
    return result_labels.index(label) if label in result_labels else None


def _gather(step: Step, slot: int, axis: int) -> int | None:
    along = step.attribute("axis", step.attribute("gather_axis", 0))
    (along,) = _from_zero([along], step.inputs[0].rank)
    if slot != 0:
        return along + axis if slot == 1 else None
    if axis == along:
        own = axis_of_own_rows(step)
        return None if own is None else along + own
    return axis if axis < along else _broadcast(step, slot, axis)


def _gather_nd(step: Step, slot: int, axis: int) -> int | None:
    indices = step.inputs[1]
    shared = step.attribute("batch_dims", 0)
    if slot == 1 or axis < shared:
        return axis if axis < indices.rank - 1 else None
    depth = indices.dims[-1] if indices.dims else None
    if depth is not None and axis >= shared + depth:
        return _broadcast(step, slot, axis)
    return axis_of_own_rows(step)


def _scatter_nd(step: Step, slot: int, axis: int) -> int | None:
    indices = step.inputs[1]
    if axis_of_own_rows(step) == 0:
        return 0 if axis == 0 else None
    depth = indices.dims[-1] if indices.dims else None
    result_axis = _broadcast(step, slot, axis)
    if slot == 1 or depth is None or result_axis is None or (slot == 2 and axis < indices.rank - 1):
        return None
    return result_axis if result_axis >= depth else None


def _one_hot(step: Step, slot: int, axis: int) -> int | None:
    (new_axis,) = _from_zero([step.attribute("axis", -1)], _rank(step))
    return axis + (axis >= new_axis) if slot == 0 else None


def _recurrent(step: Step, slot: int, axis: int) -> int | None:
    """This gives the axis in the sequence of states. The last states have it one earlier."""
    batch_axis = 0 if step.attribute("layout") else 1
    expected = {0: batch_axis, 4: 0, 5: batch_axis, 6: batch_axis}
    return 2 * batch_axis if expected.get(slot) == axis else None


def _attention(step: Step, slot: int, axis: int) -> int | None:
    is_mask = step.operator == "Attention" and slot == 3  # It is broadcast to four axes.
    return 0 if axis == 0 and not (is_mask and step.inputs[slot].rank < 4) else None


def _picked_features(step: Step, slot: int, axis: int) -> int | None:
    if slot == 0:
        return axis if axis < step.inputs[0].rank - 1 else None
    return _rank(step) - 1 if axis == 0 else None


def _reverse_sequence(step: Step, slot: int, axis: int) -> int | None:
    batch_axis = step.attribute("batch_axis", 1)
    return batch_axis if axis == (0 if slot else batch_axis) else None


def _string_normalizer(step: Step, slot: int, axis: int) -> int | None:
    return None if step.attribute("stopwords") else axis


RULES: dict[str, Rule] = {
    **for_operators(
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
        BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Expand Floor Gelu Greater
        GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log
        Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal RegexFullMatch Relu Round Selu
        Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh
        ThresholdedRelu Where Xor ort.BiasGelu ort.FastGelu ort.Gelu ort.QLinearAdd ort.QLinearMul
        ort.QuickGelu Expm1 Log1p""",
        _broadcast,
    ),
    **for_operators(
        """Binarizer CastLike CategoryMapper DequantizeLinear Dropout DynamicQuantizeLinear Imputer
        LabelEncoder OneHotEncoder QuantizeLinear Scaler SequenceAt ort.DequantizeLinear
        ort.QLinearLeakyRelu ort.QLinearSigmoid ort.QuantizeLinear ort.Tokenizer""",
        _same_axis,
    ),
    **for_operators(
        """AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool
        GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LinearClassifier
        LinearRegressor LpPool LRN MaxPool Normalizer QLinearConv SpaceToDepth STFT SVMClassifier
        SVMRegressor TfIdfVectorizer TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
        ZipMap ort.QLinearAveragePool ort.QLinearGlobalAveragePool""",
        _first_axis(0),
    ),
    **for_operators(
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare""",
        _across(_reduced_axes),
    ),
    **for_operators(
        """Attention RotaryEmbedding ort.Attention ort.EmbedLayerNormalization
        ort.GroupQueryAttention ort.MultiHeadAttention ort.RotaryEmbedding""",
        _attention,
    ),
    **for_operators(
        """LayerNormalization RMSNormalization SimplifiedLayerNormalization ort.MatMulBnb4
        ort.MatMulNBits""",
        _along(-1, onward=True),
    ),
    **for_operators(
        "ort.SkipLayerNormalization ort.SkipSimplifiedLayerNormalization", _along(-1, slice(2))
    ),
    **for_operators(
        "ArgMax ArgMin SplitToSequence", _across(lambda step: [step.attribute("axis", 0)])
    ),
    **for_operators(
        "Concat GatherElements ScatterElements ort.QLinearConcat", _along(0, slice(None))
    ),
    **for_operators("CumProd CumSum", _across(lambda step: step.integers("axis", 1, ()))),
    **for_operators("Det Trilu", _across(lambda step: [-2, -1])),
    **for_operators("FeatureVectorizer", lambda step, slot, axis: 0 if axis == 0 else None),
    **for_operators("Gather ort.GatherBlockQuantized", _gather),
    **for_operators("Gemm ort.FusedGemm", _gemm(1, 2)),
    **for_operators(
        "GridSample MaxUnpool NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", _first_axis(0, 1)
    ),
    **for_operators("Hardmax LogSoftmax Softmax ort.QLinearSoftmax", _softmax),
    **for_operators("LpNormalization TopK", _along(-1)),
    **for_operators("MatMul MatMulInteger", _matmul(0, 1)),
    **for_operators("CenterCropPad Resize Tile Upsample", _across(_resized_axes)),
    **dict.fromkeys(RECURRENT, _recurrent),
    "ArrayFeatureExtractor": _picked_features,
    "BatchNormalization": _batch_norm,
    "DeformConv": _first_axis(0, 2, 4),
    "DFT": _across(lambda step: [-1, *(step.integers("", 2, ()) or [step.attribute("axis", -2)])]),
    "Einsum": _einsum,
    "GatherND": _gather_nd,
    "MeanVarianceNormalization": _across(lambda step: step.attribute("axes", (0, 2, 3))),
    "OneHot": _one_hot,
    "Pad": _across(_padded_axes),
    "QLinearMatMul": _matmul(0, 3),
    "ReverseSequence": _reverse_sequence,
    "ScatterND": _scatter_nd,
    "Slice": _across(_sliced_axes),
    "Split": _along(0),
    "StringNormalizer": _string_normalizer,
    "Transpose": _transpose,
    "ort.FusedConv": _first_axis(0, 3),
    "ort.QGemm": _gemm(3, 6),
}
