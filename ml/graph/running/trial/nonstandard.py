"""The shapes that ONNX cannot infer: those of onnxruntime's operators, and of classical models'.

An operator that is missing here leaves its results unknown, so its rows count as mixed.
"""

from collections.abc import Callable
from dataclasses import replace

from onnx import TensorProto, helper

from ndspark.ml.graph.running.trial import shapes
from ndspark.ml.graph.running.trial.values import Shape, Step, TrialValue, for_operators

_FLOAT = TensorProto.FLOAT
Inference = Callable[[Step], list[TrialValue]]


def infer_outputs(step: Step) -> list[TrialValue]:
    """Return the results of any node that has no subgraph."""
    outputs = shapes.infer_outputs(step)
    inference = _INFERENCES.get(step.operator)
    if inference and not outputs[0].is_shape_known and step.input(0).shape is not None:
        known = inference(step)[: len(outputs)]
        outputs[: len(known)] = known
    return outputs


def _like_first(step: Step) -> list[TrialValue]:
    first = step.inputs[0]
    return [TrialValue.of_tensor(first.element_type, first.shape) for _ in step.node.output]


def _floats_like_first(step: Step) -> list[TrialValue]:
    return [TrialValue.of_tensor(_FLOAT, step.inputs[0].shape)]


def _like(operator: str, slots: slice, *attributes: str, type_slot: int = 0) -> Inference:
    """Infer as for a standard operator, on these slots. `type_slot` has the result's type."""

    def infer(step: Step) -> list[TrialValue]:
        inputs = [TrialValue.of_tensor(_FLOAT, value.shape) for value in step.inputs[slots]]
        node = helper.make_node(operator, [f"x{slot}" for slot in range(len(inputs))], ["y"])
        node.attribute.extend(one for one in step.node.attribute if one.name in attributes)
        (output,) = shapes.infer_outputs(replace(step, node=node, inputs=inputs))
        return [TrialValue.of_tensor(step.input(type_slot).element_type or _FLOAT, output.shape)]

    return infer


def _with_last(step: Step, size: int | None, element_type: int) -> TrialValue:
    return TrialValue.of_tensor(element_type, (*step.inputs[0].dims[:-1], size))


def _packed_product(step: Step) -> list[TrialValue]:
    return [_with_last(step, step.attribute("N"), step.inputs[0].element_type)]


def _packed_gather(step: Step) -> list[TrialValue]:
    """A table of four-bit values may hold two in each byte."""
    table, indices, scales = (step.input(slot) for slot in range(3))
    axis = step.attribute("gather_axis", 0)
    shape = [*table.dims[:axis], *indices.dims, *table.dims[axis + 1 :]]
    if table.element_type == TensorProto.UINT8 and shape[-1]:
        shape[-1] *= 8 // step.attribute("bits", 4)
    return [TrialValue.of_tensor(scales.element_type, tuple(shape))]


def _packed_attention(step: Step) -> list[TrialValue]:
    """Its weight has the columns of the queries, the keys and the values side by side."""
    columns = (step.input(1).dims or (None,))[-1]
    width = step.attribute("qkv_hidden_sizes", [columns and columns // 3])[-1]
    return [_with_last(step, width, step.inputs[0].element_type)]


def _attention(step: Step) -> list[TrialValue]:
    """Its later results are a cache, of which only the first axis is worked out."""
    queries = step.inputs[0]
    cache: Shape = (*queries.dims[:1], None, None, None)
    shapes_in_order = [queries.shape if step.has_input(1) else cache[:3], cache, cache]
    return [TrialValue.of_tensor(queries.element_type, shape) for shape in shapes_in_order]


def _embeddings(step: Step) -> list[TrialValue]:
    tokens, table = step.inputs[0].dims, step.input(2)
    shape = (*tokens, *table.dims[1:])
    embedded, summed = (TrialValue.of_tensor(table.element_type, shape) for _ in range(2))
    return [embedded, TrialValue.of_tensor(TensorProto.INT32, tokens[:1]), summed]


def _regression(step: Step) -> list[TrialValue]:
    return [_with_last(step, step.attribute("targets", step.attribute("n_targets", 1)), _FLOAT)]


def _classification(step: Step) -> list[TrialValue]:
    is_named = step.attribute("classlabels_strings")
    label_type = TensorProto.STRING if is_named else TensorProto.INT64
    labels = TrialValue.of_tensor(label_type, step.inputs[0].dims[:1])
    return [labels, _with_last(step, None, _FLOAT)]


def _picked_features(step: Step) -> list[TrialValue]:
    """It picks along the last axis, and gives a matrix even for a vector."""
    table, indices = step.inputs[0], step.input(1)
    return [TrialValue.of_tensor(table.element_type, (*(table.dims[:-1] or (1,)), indices.size))]


def _maps(step: Step) -> list[TrialValue]:
    return [TrialValue(shape=step.inputs[0].dims[:1])]


def _words(step: Step) -> list[TrialValue]:
    return [TrialValue.of_tensor(TensorProto.STRING, (*step.inputs[0].dims, None))]


_WINDOW = ("auto_pad", "ceil_mode", "dilations", "group", "kernel_shape", "pads", "strides")
_INFERENCES: dict[str, Inference] = {
    **for_operators(
        """Imputer LayerNormalization SimplifiedLayerNormalization GroupNormalization
        MeanVarianceNormalization StringNormalizer
        ort.BiasGelu ort.FastGelu ort.Gelu ort.QLinearLeakyRelu
        ort.QLinearSigmoid ort.QLinearSoftmax ort.QuickGelu ort.RotaryEmbedding
        ort.SkipLayerNormalization ort.SkipSimplifiedLayerNormalization""",
        _like_first,
    ),
    **for_operators("Normalizer Scaler ort.DequantizeLinear", _floats_like_first),
    **for_operators("LinearRegressor SVMRegressor TreeEnsembleRegressor", _regression),
    **for_operators("LinearClassifier SVMClassifier TreeEnsembleClassifier", _classification),
    **for_operators("ort.GroupQueryAttention ort.MultiHeadAttention", _attention),
    **for_operators("ort.MatMulBnb4 ort.MatMulNBits", _packed_product),
    **for_operators("ort.QLinearAdd ort.QLinearMul", _like("Add", slice(0, 4, 3))),
    "ArrayFeatureExtractor": _picked_features,
    "ZipMap": _maps,
    "ort.Attention": _packed_attention,
    "ort.EmbedLayerNormalization": _embeddings,
    "ort.FusedConv": _like("Conv", slice(2), *_WINDOW),
    "ort.FusedGemm": _like("Gemm", slice(3), "transA", "transB"),
    "ort.GatherBlockQuantized": _packed_gather,
    "ort.QGemm": _like("Gemm", slice(0, 7, 3), "transA", "transB", type_slot=8),
    "ort.QLinearAveragePool": _like("AveragePool", slice(1), *_WINDOW),
    "ort.QLinearConcat": _like("Concat", slice(2, None, 3), "axis", type_slot=1),
    "ort.QLinearGlobalAveragePool": _like("GlobalAveragePool", slice(1)),
    "ort.QuantizeLinear": _like("Identity", slice(1), type_slot=2),
    "ort.Tokenizer": _words,
}
