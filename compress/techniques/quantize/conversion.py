"""Convert a network's layers to their chosen formats."""

from collections.abc import Mapping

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
from ndspark.compress.techniques.quantize.formats import FORMATS
from ndspark.compress.techniques.quantize.matrices import MatrixWriter
from ndspark.compress.techniques.quantize.regions import (
    IntegerRegions,
    find_regions,
    float_pooling_results,
    integer_paths_to,
)
from ndspark.compress.techniques.quantize.rounding import round_to_nearest

# A shape-only model may have any values, as long as it runs on the kernels that a real one would.
# Like a real one, a range within [0, 6] lets onnxruntime drop a ReLU or ReLU6 after a convolution.
_PLACEHOLDER_TENSOR_PARAMS = QuantisationParams(scale=0.02, zero_point=0)
_PLACEHOLDER_MAX_INTEGER = 63


def can_run_in_integers(network: Network, layer: Layer) -> bool:
    """Say whether a layer can take the integer formats."""
    if not layer.refit_target:  # It is a table, or it shares its weight, or it scales its product.
        return False
    if layer.kind == "conv":
        # onnxruntime moves quantisation along the graph, and aborts the process if it gets to a
        # tensor that the body of an If or a Loop reads.
        before_a_subgraph = integer_paths_to(network, network.captured_activations)
        return layer.itemsize == 4 and layer.refit_target not in before_a_subgraph
    attributes = network.producers[layer.uses[0].result].attributes
    return not attributes.get("transA") and attributes.get("beta", 1.0) == 1.0


def convert(
    network: Network, formats: Mapping[Layer, str], max_integer: int, fitting: Fitting
) -> Network:
    """Give layers the formats with these names, calibrated on rows."""
    integer_formats = _integer_formats(formats)
    regions = _regions_of(network, integer_formats)
    calibration = CalibrationResult()
    if integer_formats:
        tensors = list(dict.fromkeys(regions.range_sources.values()))
        calibration = calibrate(network, integer_formats, tensors, max_integer, fitting)
    return _write(network, formats, regions, calibration)


def convert_shape_only(network: Network, formats: Mapping[Layer, str]) -> Network:
    """Give layers the formats with these names, with arbitrary parameters, to be sized or timed."""
    integer_formats = _integer_formats(formats)
    regions = _regions_of(network, integer_formats)
    layers = {
        layer.name: _placeholder_layer(network, layer, format_name)
        for layer, format_name in integer_formats.items()
    }
    tensors = dict.fromkeys(regions.range_sources.values(), _PLACEHOLDER_TENSOR_PARAMS)
    return _write(network, formats, regions, CalibrationResult(layers, tensors))


def _integer_formats(formats: Mapping[Layer, str]) -> dict[Layer, str]:
    return {layer: name for layer, name in formats.items() if FORMATS[name].is_integer}


def _regions_of(network: Network, integer_formats: Mapping[Layer, str]) -> IntegerRegions:
    return find_regions(network, [layer for layer in integer_formats if layer.kind == "conv"])


def _placeholder_layer(network: Network, layer: Layer, format_name: str) -> CalibratedLayer:
    weight = layer.read_weight(network).reshape(layer.groups, layer.outputs, -1)
    rounded = round_to_nearest(weight, _PLACEHOLDER_MAX_INTEGER)
    bias_shift = np.zeros((layer.groups, layer.outputs), np.float32)
    if format_name == "dynamic":
        return CalibratedLayer(rounded, bias_shift, None)
    smoothing = np.full(layer.inputs, 2, np.float32) if format_name == "smoothed" else None
    params = QuantisationParams(scale=0.05, zero_point=128, smoothing=smoothing)
    return CalibratedLayer(rounded, bias_shift, params)


def _write(
    network: Network,
    formats: Mapping[Layer, str],
    regions: IntegerRegions,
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
            qdq.write_convolution(builder, layer, calibration.layers[layer.name], input_params)
        else:
            matrices.write(layer, calibration.layers[layer.name])
    for tensor, params in tensor_params.items():
        qdq.write_tensor(builder, tensor, params, regions.entries.get(tensor))
    for result in float_pooling_results(network, regions):
        qdq.prevent_integer_kernel(builder, result)
    return editor.to_network()
