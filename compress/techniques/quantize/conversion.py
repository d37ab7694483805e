"""Convert a network's layers to their chosen formats."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.techniques.base import Fitting
from ndspark.compress.techniques.quantize import qdq, weight_only
from ndspark.compress.techniques.quantize.activations import QuantisationParams
from ndspark.compress.techniques.quantize.calibration import (
    CalibratedLayer,
    CalibrationResult,
    calibrate,
)
from ndspark.compress.techniques.quantize.channel_groups import ChannelGroup, find_channel_groups
from ndspark.compress.techniques.quantize.choices import tensors_that_decide
from ndspark.compress.techniques.quantize.formats import FORMATS
from ndspark.compress.techniques.quantize.gating import gated_activation_of, tensors_before_gates
from ndspark.compress.techniques.quantize.matrices import MatrixWriter
from ndspark.compress.techniques.quantize.regions import (
    IntegerRegions,
    after_clamp,
    find_regions,
    float_pooling_results,
    integer_paths_to,
)
from ndspark.compress.techniques.quantize.rounding import SAFE_MAX, round_to_nearest

# A shape-only model may have any values, as long as it runs on the kernels that a real one would.
# Like a real one, a range within [0, 6] lets onnxruntime drop a ReLU or ReLU6 after a convolution.
_PLACEHOLDER_TENSOR_PARAMS = QuantisationParams(scale=0.02, zero_point=0)
_MAX_COLOURS = 4  # A convolution with so few input channels is taken to read a picture.


def integer_layers(network: Network, layers: Iterable[Layer]) -> list[Layer]:
    """Return those of these layers that can take the integer formats."""
    # Without a target, a layer is a table, or it shares its weight, or it scales its product.
    layers = [layer for layer in layers if layer.refit_target]
    float_results = _float_results(network, [layer for layer in layers if layer.kind == "conv"])

    def can_run_in_integers(layer: Layer) -> bool:
        if layer.kind == "conv":
            results = (layer.uses[0].result, layer.refit_target)
            return layer.itemsize == 4 and float_results.isdisjoint(results)
        attributes = network.producers[layer.uses[0].result].attributes
        return not attributes.get("transA") and attributes.get("beta", 1.0) == 1.0

    return list(filter(can_run_in_integers, layers))


def _float_results(network: Network, convolutions: Sequence[Layer]) -> set[str]:
    """Return the tensors that no integer convolution should write, since it rounds its result."""
    if not convolutions:
        return set()
    # onnxruntime moves quantisation along the graph, and aborts the process if it gets to a
    # tensor that the body of an If or a Loop reads.
    tensors = integer_paths_to(network, network.captured_activations)
    tensors |= tensors_that_decide(network)
    tensors |= tensors_before_gates(network)  # These layers take almost no time.
    # Integer kernels are slow on a picture's few colours, while a float kernel applies a gated
    # activation at almost no cost.
    for layer in convolutions:
        result = layer.uses[0].result
        if layer.groups * layer.inputs <= _MAX_COLOURS and gated_activation_of(network, result):
            tensors.add(result)
    return tensors


def convert(
    network: Network, formats: Mapping[Layer, str], max_integer: int, fitting: Fitting
) -> Network:
    """Give layers the formats with these names, calibrated on rows."""
    integer_formats = _integer_formats(formats)
    regions, groups = _regions_of(network, integer_formats)
    calibration = CalibrationResult()
    if integer_formats:
        calibration = calibrate(network, integer_formats, regions, groups, max_integer, fitting)
    return _write(network, formats, regions, groups, calibration)


def convert_shape_only(network: Network, formats: Mapping[Layer, str]) -> Network:
    """Give layers the formats with these names, with arbitrary parameters, to be sized or timed."""
    integer_formats = _integer_formats(formats)
    regions, groups = _regions_of(network, integer_formats)
    layers = {
        layer.name: _placeholder_layer(network, layer, format_name)
        for layer, format_name in integer_formats.items()
    }
    tensors = dict.fromkeys(regions.range_sources.values(), _PLACEHOLDER_TENSOR_PARAMS)
    for group in groups:
        divisors = np.full(group.channels, 0.6, np.float32)
        tensors |= dict.fromkeys(
            group.tensors, replace(_PLACEHOLDER_TENSOR_PARAMS, smoothing=divisors)
        )
    return _write(network, formats, regions, groups, CalibrationResult(layers, tensors))


def _integer_formats(formats: Mapping[Layer, str]) -> dict[Layer, str]:
    return {layer: name for layer, name in formats.items() if FORMATS[name].is_integer}


def _regions_of(
    network: Network, integer_formats: Mapping[Layer, str]
) -> tuple[IntegerRegions, list[ChannelGroup]]:
    convolutions = [layer for layer in integer_formats if layer.kind == "conv"]
    regions = find_regions(network, convolutions)
    # A group's readers decide whether it has divisors. Before float layers alone, it always has.
    groups = [
        group
        for group in find_channel_groups(network, convolutions, regions)
        if not group.readers or any(integer_formats[one] == "smoothed" for one in group.readers)
    ]
    return regions, groups


def _placeholder_layer(network: Network, layer: Layer, format_name: str) -> CalibratedLayer:
    weight = layer.read_weight(network).reshape(layer.groups, layer.outputs, -1)
    rounded = round_to_nearest(weight, SAFE_MAX)
    bias_shift = np.zeros((layer.groups, layer.outputs), np.float32)
    if format_name == "dynamic" or layer.kind == "conv":
        return CalibratedLayer(rounded, bias_shift, None)
    smoothing = np.full(layer.inputs, 2, np.float32) if format_name == "smoothed" else None
    params = QuantisationParams(scale=0.05, zero_point=128, smoothing=smoothing)
    return CalibratedLayer(rounded, bias_shift, params)


def _write(
    network: Network,
    formats: Mapping[Layer, str],
    regions: IntegerRegions,
    groups: Sequence[ChannelGroup],
    calibration: CalibrationResult,
) -> Network:
    """Write the layers, and then quantise the tensors of the integer regions."""
    editor = NetworkEditor(network)
    builder = qdq.QdqBuilder(editor)
    matrices = MatrixWriter(builder)
    tensor_params = {
        tensor: calibration.tensors[source] for tensor, source in regions.range_sources.items()
    }
    for layer, format_name in formats.items():
        if format_name == "float16":
            weight_only.write_float16_weight(builder, layer)
        elif format_name == "weights":
            weight_only.write_int8_weight(builder, layer)
        elif layer.kind == "conv":
            input_params = tensor_params[layer.sources[0]]
            result_params = tensor_params[after_clamp(network, layer.uses[0].result)]
            calibrated = calibration.layers[layer.name]
            qdq.write_convolution(builder, layer, calibrated, input_params, result_params)
        else:
            matrices.write(layer, calibration.layers[layer.name])
    _write_regions(builder, regions, groups, tensor_params)
    return editor.to_network()


def _write_regions(
    builder: qdq.QdqBuilder,
    regions: IntegerRegions,
    groups: Sequence[ChannelGroup],
    tensor_params: Mapping[str, QuantisationParams],
) -> None:
    """Write the integer nodes between the convolutions, and quantise the regions' tensors."""
    network = builder.network
    divisors = {
        tensor: np.reshape(smoothing, (1, -1, *[1] * group.spatial_axes))
        for group in groups
        for tensor in group.tensors
        if (smoothing := tensor_params[tensor].smoothing) is not None
    }
    for node in network.nodes:
        if node.op_type == "ReduceMean" and node.output[0] in regions.integer_results:
            builder.editor.replace_operation(node.output[0], "GlobalAveragePool", node.input[:1])
    integer_results = set(regions.integer_results)
    for source, activation in regions.gated.items():
        integer_results.update(
            qdq.write_gated_activation(builder, activation, divisors.get(source))
        )
    for tensor, params in tensor_params.items():
        if tensor in regions.entries:
            qdq.write_entry(builder, tensor, params, divisors.get(tensor), regions.entries[tensor])
        else:
            qdq.write_tensor(builder, tensor, params, divisors.get(tensor), integer_results)
    for result in float_pooling_results(network, regions):
        qdq.prevent_integer_kernel(builder, result)
