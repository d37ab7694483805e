"""Write MatMul and Gemm layers that multiply in integers, and give their result in float."""

from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.editor import set_constants
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize.activations import QuantisationParams
from ndspark.compress.techniques.quantize.calibration import CalibratedLayer
from ndspark.compress.techniques.quantize.gelu import approximate_gelu_after
from ndspark.compress.techniques.quantize.qdq import QdqBuilder
from ndspark.compress.techniques.quantize.rounding import INT8_MAX

# A dynamic layer divides each position by its peak, after which every input lies in [-1, 1].
# ONNX's DynamicQuantizeLinear has one scale for a whole batch, so rows would affect each other.
_UNIT_RANGE = QuantisationParams(scale=1 / INT8_MAX, zero_point=128)


class _QuantisedInput(NamedTuple):
    """The names of the tensors that stand for a matrix's input."""

    operands: list[str]  # the integers, scale and zero point, for DequantizeLinear
    peaks: str | None  # what a dynamic layer must multiply each position of its result by


class MatrixWriter:
    """Writes a network's integer matrices. Those that read a tensor alike quantise it only once."""

    def __init__(self, builder: QdqBuilder) -> None:
        self._builder = builder
        self._quantised_inputs: dict[tuple[str, bool, bool], _QuantisedInput] = {}

    def write(self, layer: Layer, calibrated: CalibratedLayer) -> None:
        """Replace a layer's node, and give a GELU that follows it its faster form."""
        builder = self._builder
        (use,) = layer.uses
        rounded, bias_shift, params = calibrated
        shifted_bias = layer.shifted_bias(builder.network, bias_shift)
        set_constants(shifted_bias, builder.editor)
        builder.editor.move_before(use.result)
        # Rounded values have a first axis for a convolution's groups, and a matrix has one group.
        weight = builder.dequantised_weight(
            layer, rounded.values[0].T, rounded.scales, output_axis=1
        )

        # A dynamic layer's result is rescaled after the kernel, so its bias has to come later.
        bias = None
        if params and layer.bias and layer.bias in builder.network.producers[use.result].input:
            bias = builder.dequantised_bias(shifted_bias[layer.bias], rounded.scales, params)
        if params and bias:
            result = self._add_gemm(layer, weight, bias, params)
        else:
            result = self._add_matmul(layer, weight, params)
        reader = builder.network.only_reader(use.result)
        if not bias and reader and reader.op_type in ("Relu", "Clip"):
            # This Reshape changes nothing. Without it, onnxruntime would take the activation for a
            # part of the product, and run the two in float.
            result = builder.node("Reshape", result, builder.node("Shape", result), allowzero=1)
        builder.editor.replace_value(use.result, result)
        # onnxruntime would fuse a MatMul and an Add into a Gemm that runs in float, but not a Sum.
        if reader and reader.op_type == "Add":
            builder.editor.replace_operation(reader.output[0], "Sum", reader.input)
        approximate_gelu_after(builder, layer)

    def _add_matmul(self, layer: Layer, weight: str, params: QuantisationParams | None) -> str:
        """Add an integer product, after which any bias is added in float.

        That is faster than flattening a MatMul's input for a Gemm, whose kernel takes a bias.
        """
        builder = self._builder
        quantised = self._quantised_input(layer, params)
        source = builder.node("DequantizeLinear", *quantised.operands)
        result = builder.node("MatMul", source, weight)
        if quantised.peaks:
            result = builder.node("Mul", result, quantised.peaks)
        result = builder.to_layer_type(result, layer)
        original = builder.network.producers[layer.uses[0].result]
        if len(original.input) > 2 and original.input[2]:
            result = builder.node("Sum", result, original.input[2])
        return result

    def _add_gemm(self, layer: Layer, weight: str, bias: str, params: QuantisationParams) -> str:
        """Add an integer product with an integer bias, in place of a Gemm."""
        builder = self._builder
        source = builder.node("DequantizeLinear", *self._quantised_input(layer, params).operands)
        result = builder.node("Gemm", source, weight, bias)
        # This Reshape changes nothing. Without it, onnxruntime would fuse the Gemm with the
        # activation that follows, and run the two in float.
        result = builder.node("Reshape", result, builder.constant([-1, layer.outputs], np.int64))
        return builder.to_layer_type(result, layer)

    def _quantised_input(self, layer: Layer, params: QuantisationParams | None) -> _QuantisedInput:
        """Return a layer's quantised input, which an earlier layer may already have added."""
        is_dynamic = params is None
        is_smoothed = params is not None and params.smoothing is not None
        key = (layer.uses[0].source, is_dynamic, is_smoothed)
        if key not in self._quantised_inputs:
            self._quantised_inputs[key] = self._add_quantisation(layer, params)
        return self._quantised_inputs[key]

    def _add_quantisation(self, layer: Layer, params: QuantisationParams | None) -> _QuantisedInput:
        builder = self._builder
        source = builder.to_float32(layer.uses[0].source, layer)
        if params is None:
            peaks = self._add_peaks(source)
            normalised = builder.node("Div", source, peaks)
            return _QuantisedInput(builder.quantise(normalised, _UNIT_RANGE), peaks)
        if params.smoothing is not None:
            source = builder.node("Mul", source, builder.constant(1 / params.smoothing))
        return _QuantisedInput(builder.quantise(source, params), None)

    def _add_peaks(self, tensor: str) -> str:
        """Compute the largest absolute value at each position, kept above zero to divide by."""
        builder = self._builder
        magnitudes = builder.node("Abs", tensor)
        if builder.network.opset >= 18:
            peaks = builder.node("ReduceMax", magnitudes, builder.constant([-1], np.int64))
        else:
            peaks = builder.node("ReduceMax", magnitudes, axes=[-1])
        return builder.node("Max", peaks, builder.constant(1e-20))
