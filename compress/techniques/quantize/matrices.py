"""Write MatMul and Gemm layers that multiply in integers, and give their result in float."""

from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.editor import set_constants
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize.activations import QuantisationParams
from ndspark.compress.techniques.quantize.calibration import CalibratedLayer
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
        self._quantised_inputs: dict[tuple[str, bool, bool, bool], _QuantisedInput] = {}
        self._leading_shapes: dict[str, str] = {}

    def write(self, layer: Layer, calibrated: CalibratedLayer) -> None:
        """Replace a layer's node. Where it can, the kernel adds the bias too."""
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
        if params and layer.bias and (biased_result := self._biased_result(layer)):
            bias = builder.dequantised_bias(shifted_bias[layer.bias], rounded.scales, params)
            if bias:
                result = self._add_gemm(layer, weight, bias, params)
                builder.editor.replace_value(biased_result, result)
                return
        builder.editor.replace_value(use.result, self._add_matmul(layer, weight, params))

    def _biased_result(self, layer: Layer) -> str | None:
        """Return the tensor that is just the layer's product plus its bias, if there is one."""
        network = self._builder.network
        result = layer.uses[0].result
        if layer.bias in network.producers[result].input:
            return result
        add = network.only_reader(result)
        if add and layer.bias and layer.bias in add.input and network.array(layer.bias).ndim == 1:
            return add.output[0]
        return None

    def _add_matmul(self, layer: Layer, weight: str, params: QuantisationParams | None) -> str:
        """Add an integer product. If the layer is a Gemm, its bias follows in float."""
        builder = self._builder
        quantised = self._quantised_input(layer, params, flatten=False)
        source = builder.node("DequantizeLinear", *quantised.operands)
        result = builder.node("MatMul", source, weight)
        if quantised.peaks:
            result = builder.node("Mul", result, quantised.peaks)
        result = builder.to_layer_type(result, layer)
        original = builder.network.producers[layer.uses[0].result]
        if len(original.input) > 2 and original.input[2]:
            result = builder.node("Add", result, original.input[2])
        return result

    def _add_gemm(self, layer: Layer, weight: str, bias: str, params: QuantisationParams) -> str:
        """Add an integer product with a bias, which only Gemm's kernel has.

        Gemm takes two axes, so a MatMul's input is flattened, and its result gets its shape back.
        """
        builder = self._builder
        flatten = layer.op_type == "MatMul"
        quantised = self._quantised_input(layer, params, flatten=flatten)
        source = builder.node("DequantizeLinear", *quantised.operands)
        result = builder.node("Gemm", source, weight, bias)
        if flatten:
            leading = self._leading_shape(layer.uses[0].source)
            last = builder.constant([layer.outputs], np.int64)
            shape = builder.node("Concat", leading, last, axis=0)
            result = builder.node("Reshape", result, shape, allowzero=1)
        else:
            # This Reshape changes nothing. Without it, onnxruntime would fuse the Gemm with the
            # activation that follows, and run the two in float.
            shape = builder.constant([-1, layer.outputs], np.int64)
            result = builder.node("Reshape", result, shape)
        return builder.to_layer_type(result, layer)

    def _leading_shape(self, tensor: str) -> str:
        """Return the sizes of all of a tensor's axes but the last."""
        if tensor not in self._leading_shapes:
            builder = self._builder
            start = builder.constant([0], np.int64)
            end = builder.constant([-1], np.int64)
            shape = builder.node("Shape", tensor)
            self._leading_shapes[tensor] = builder.node("Slice", shape, start, end)
        return self._leading_shapes[tensor]

    def _quantised_input(
        self, layer: Layer, params: QuantisationParams | None, *, flatten: bool
    ) -> _QuantisedInput:
        """Return a layer's quantised input, which an earlier layer may already have added."""
        is_dynamic = params is None
        is_smoothed = params is not None and params.smoothing is not None
        key = (layer.uses[0].source, flatten, is_dynamic, is_smoothed)
        if key not in self._quantised_inputs:
            self._quantised_inputs[key] = self._add_quantisation(layer, params, flatten=flatten)
        return self._quantised_inputs[key]

    def _add_quantisation(
        self, layer: Layer, params: QuantisationParams | None, *, flatten: bool
    ) -> _QuantisedInput:
        builder = self._builder
        source = builder.to_float32(layer.uses[0].source, layer)
        if flatten:
            source = builder.node("Reshape", source, builder.constant([-1, layer.inputs], np.int64))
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
