"""Write QuantizeLinear and DequantizeLinear nodes, in the patterns that onnxruntime fuses.

The layer itself stays a float operator. If all its inputs come from DequantizeLinear, and for a
convolution its result goes to QuantizeLinear, onnxruntime replaces them all with an integer kernel.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.editor import NetworkEditor, set_constants
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize.activations import UINT8_MAX, QuantisationParams
from ndspark.compress.techniques.quantize.calibration import CalibratedLayer
from ndspark.compress.techniques.quantize.gating import GatedActivation
from ndspark.ml.graph.editing.ir_nodes import name_of

_MAX_INTEGER_BIAS = 2**30  # This leaves half of int32's range for the sum of products.
_GATE = QuantisationParams(scale=1 / UINT8_MAX, zero_point=0)  # for values from 0 to 1


class QdqBuilder:
    """Adds the pieces of quantised layers at an editor's cursor, and returns their names."""

    def __init__(self, editor: NetworkEditor) -> None:
        self.editor = editor
        self.network = editor.network

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, which is named after the float tensor that its first input comes from."""
        float_name = inputs[0].partition("/int8")[0]
        return self.editor.add_node(op_type, inputs, f"{float_name}/int8", **attributes)

    def constant(self, array: Any, dtype: type = np.float32) -> str:
        """Add a scale, a zero point or an int32 bias. Counts of parameters know it by its name."""
        return self.editor.add_constant("int8", np.asarray(array, dtype))

    def integer_weight(self, layer: Layer, values: np.ndarray) -> str:
        """Add the constant that takes the place of a layer's weight."""
        return self.editor.add_constant(f"{layer.weight}/int8", values, layer.weight)

    def to_float32(self, tensor: str, layer: Layer) -> str:
        """Cast a tensor of the layer's type to float32, unless that is its type."""
        if layer.itemsize == 4:
            return tensor
        return self.node("Cast", tensor, to=int(ir.DataType.FLOAT))

    def to_layer_type(self, tensor: str, layer: Layer) -> str:
        """Cast a float32 tensor to the type of the layer's weight, unless that is float32."""
        dtype = self.network.constants[layer.weight].dtype
        if dtype == ir.DataType.FLOAT:
            return tensor
        return self.node("Cast", tensor, to=int(dtype))

    def quantise(self, tensor: str, params: QuantisationParams) -> list[str]:
        """Add a QuantizeLinear. Return its result, scale and zero point, for DequantizeLinear."""
        scale = self.constant(params.scale)
        zero_point = self.constant(params.zero_point, np.uint8)
        return [self.node("QuantizeLinear", tensor, scale, zero_point), scale, zero_point]

    def dequantise(self, integers: str, params: QuantisationParams) -> str:
        zero_point = self.constant(params.zero_point, np.uint8)
        return self.node("DequantizeLinear", integers, self.constant(params.scale), zero_point)

    def round_trip(self, tensor: str, params: QuantisationParams) -> str:
        """Add a QuantizeLinear and its DequantizeLinear."""
        return self.node("DequantizeLinear", *self.quantise(tensor, params))

    def dequantised_weight(
        self, layer: Layer, values: np.ndarray, scales: np.ndarray, output_axis: int
    ) -> str:
        """Store int8 values with a scale for each output, and add their DequantizeLinear."""
        scale = self.constant(scales.ravel())
        zero_point = self.constant(np.zeros(scales.size), np.int8)
        integers = self.integer_weight(layer, values)
        return self.node("DequantizeLinear", integers, scale, zero_point, axis=output_axis)

    def dequantised_bias(
        self, bias: np.ndarray, weight_scales: np.ndarray, input_params: QuantisationParams
    ) -> str | None:
        """Store a bias in int32, and add its DequantizeLinear. Return None if it would overflow.

        A kernel adds the bias to its sum of integer products, so it must have that sum's scale.
        """
        scales = np.float32(input_params.scale) * weight_scales.ravel()
        if not (np.abs(bias.ravel()) < _MAX_INTEGER_BIAS * scales).all():
            return None
        integers = self.constant(np.rint(bias.ravel() / scales), np.int32)
        return self.node("DequantizeLinear", integers, self.constant(scales), axis=0)


def write_convolution(
    builder: QdqBuilder,
    layer: Layer,
    calibrated: CalibratedLayer,
    input_params: QuantisationParams,
    result_params: QuantisationParams,
) -> None:
    """Give a Conv an integer weight and bias. `write_tensor` quantises its input and its result."""
    editor, network = builder.editor, builder.network
    (use,) = layer.uses
    divisors = np.float32(1) if result_params.smoothing is None else result_params.smoothing
    shifted_bias = layer.shifted_bias(network, calibrated.bias_shift)
    set_constants(shifted_bias, editor)
    editor.move_before(use.result)
    scales = calibrated.weight.scales.ravel() / divisors
    values = layer.to_stored_layout(calibrated.weight.values)
    editor.set_input(use.result, 1, builder.dequantised_weight(layer, values, scales, 0))

    conv = network.producers[use.result]
    if len(conv.input) > 2 and conv.input[2] in network.constants:
        bias = shifted_bias.get(conv.input[2], network.array(conv.input[2])) / divisors
        stored = builder.dequantised_bias(bias, scales, input_params)
        if stored is None:
            stored = editor.add_constant(f"{conv.input[2]}/divided", np.asarray(bias, np.float32))
        editor.set_input(use.result, 2, stored)


def write_gated_activation(
    builder: QdqBuilder, activation: GatedActivation, divisors: np.ndarray | None
) -> list[str]:
    """Write a hard-swish or SiLU with integer kernels. Return the results of its source's readers.

    The source's channels are stored divided by `divisors`, and the result's will be too.
    """
    builder.editor.move_before(activation.result)
    source = argument = activation.source
    readers = [activation.result]
    if activation.is_hard or divisors is not None:
        factors = np.rint(UINT8_MAX * (1.0 if divisors is None else divisors))
        restoring = builder.dequantise(builder.constant(factors, np.uint8), _GATE)
        readers.append(builder.node("Mul", source, restoring))
        ramp = QuantisationParams(2 * activation.saturation / UINT8_MAX, 128)
        integers = builder.quantise(readers[-1], ramp)[0]
        # Those integers rise from 0 to 255 just where a hard sigmoid rises from 0 to 1.
        argument = builder.dequantise(integers, _GATE if activation.is_hard else ramp)
    gate = argument
    if not activation.is_hard:
        readers.append(builder.node("Sigmoid", argument))
        gate = builder.round_trip(readers[-1], _GATE)
    builder.editor.replace_value(activation.result, builder.node("Mul", source, gate))
    return readers


def write_entry(
    builder: QdqBuilder,
    tensor: str,
    params: QuantisationParams,
    divisors: np.ndarray | None,
    readers: Collection[str],
) -> None:
    """Quantise and dequantise a float tensor, for the nodes with the results `readers`."""

    def enter(source: str) -> str:
        if divisors is not None:
            source = builder.node("Mul", source, builder.constant(1 / divisors))
        return builder.round_trip(source, params)

    builder.editor.insert_after(tensor, enter, readers)


def write_tensor(
    builder: QdqBuilder,
    tensor: str,
    params: QuantisationParams,
    divisors: np.ndarray | None,
    integer_results: Collection[str],
) -> None:
    """Quantise and dequantise an integer node's result. Float readers get it undivided."""
    editor = builder.editor
    readers = {name_of(use.node.outputs[0]) for use in editor.value(tensor).uses()}
    float_readers = readers.difference(integer_results)
    dequantised = editor.insert_after(tensor, lambda source: builder.round_trip(source, params))
    if divisors is not None and float_readers:
        factors = builder.constant(divisors)
        editor.insert_after(
            dequantised, lambda source: builder.node("Mul", source, factors), float_readers
        )


def prevent_integer_kernel(builder: QdqBuilder, result: str) -> None:
    """Keep a node in float, by putting a Sum of one term between it and its QuantizeLinear."""
    builder.editor.insert_after(result, lambda source: builder.node("Sum", source))
