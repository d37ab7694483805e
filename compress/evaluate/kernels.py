"""Time the pieces of a network on their own, so that a plan's latency can be estimated unbuilt."""

import math
import platform
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ndspark.compress.analysis.cache import MeasurementCache, hash_values
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.footprint import Overhead, Passage, SizedFactor, WeightFormat
from ndspark.compress.graph.layers import Layer, LayerUse
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.prepare import flatten
from ndspark.ml.graph.running import timing

_NARROW_CHANNELS = 16  # the smaller of the two widths at which a product is timed
_CHANNEL_BLOCK = (
    8  # A kernel takes as long as if its channels were rounded up to a multiple of this.
)
_RUNS = 4
_UNIT_WIDTH = 256  # The time of one MAC or one value is taken from square matrices of this width.

# A convolution on its own pays to convert the layout and the type of its input and output. Within a
# model its neighbours have the same, so these operators are not counted.
_CONVERSIONS = {"ReorderInput", "ReorderOutput", "Transpose", "QuantizeLinear", "DequantizeLinear"}
_FUSED_INTO_CONVOLUTION = {"Relu", "Clip", "Add"}


class _CornerTimes(NamedTuple):
    """A product's seconds with narrow or full inputs, and narrow or full outputs."""

    both_narrow: float
    full_outputs: float
    full_inputs: float
    both_full: float

    def interpolate(self, inputs: float, outputs: float) -> float:
        """Interpolate bilinearly. Each argument goes from 0 for narrow to 1 for full."""
        # Timings are noisy, but more outputs must never seem cheaper.
        full_outputs = max(self.full_outputs, self.both_narrow)
        both_full = max(self.both_full, self.full_outputs, self.full_inputs)
        with_narrow_inputs = self.both_narrow + (full_outputs - self.both_narrow) * outputs
        with_full_inputs = self.full_inputs + (both_full - self.full_inputs) * outputs
        return with_narrow_inputs * (1 - inputs) + with_full_inputs * inputs


class KernelTimer:
    """Gives the seconds that one piece of a network takes on a batch.

    A *product* is one convolution or matrix product: a whole layer, or one of its factors. There
    are too many sizes to time them all, so each is interpolated between four that are timed.
    Pieces of the same geometry share their timings, here and in the cache.
    """

    def __init__(
        self, network: Network, feeds: Tensors, costs: Costs, cache: MeasurementCache
    ) -> None:
        self._network = network
        self._feeds = feeds
        self._costs = costs
        self._cache = cache
        self._corners: dict[Any, _CornerTimes] = {}
        self._seconds: dict[str, float] = {}  # by the name of their entry in the cache
        self._activations: Tensors = {}  # They are computed once a passage needs them as inputs.

    def product_seconds(
        self, layer: Layer, use: LayerUse, product: SizedFactor, weight_format: WeightFormat | None
    ) -> float:
        """Estimate the time of one of a layer's products, with its weight in this format."""
        if weight_format is not None and weight_format.convert is None:
            weight_format = None  # The format changes only how the weight is stored.
        full_inputs = layer.inputs
        full_outputs = layer.inputs if product.depthwise else layer.outputs
        key = (use, product.axes, product.strided, product.depthwise, weight_format)
        if key not in self._corners:
            times = []
            for inputs in _timed_widths(full_inputs):
                for outputs in _timed_widths(full_outputs):
                    sized = product._replace(
                        inputs=1 if product.depthwise else inputs, outputs=outputs
                    )
                    times.append(self._time_product(layer, use, sized, weight_format))
            self._corners[key] = _CornerTimes(*times)
        return self._corners[key].interpolate(
            inputs=_fraction_of_full(product.inputs, full_inputs),
            outputs=_fraction_of_full(product.outputs, full_outputs),
        )

    def passage_seconds(self, passage: Passage) -> float:
        """Time the nodes between a site's layers, at their original size."""
        network = self._network
        nodes = [network.producers[name] for name in passage.results]
        if all(node.op_type in _FUSED_INTO_CONVOLUTION for node in nodes):
            return 0.0

        def build() -> tuple[onnx.ModelProto, Tensors]:
            written = {name for node in nodes for name in node.output}
            read = [name for node in nodes for name in node.reads]
            inputs = [name for name in read if name in network.activations and name not in written]
            outputs = [name for name in passage.results if name not in read]
            if not self._activations.keys() >= set(inputs):
                self._activations = PartialSession(network, network.activations)(self._feeds)
            feeds = {name: self._activations[name] for name in inputs}
            return network.extract(feeds, outputs), feeds

        operators = [node.op_type for node in nodes]
        shapes = [self._costs.shapes.get(name) for name in passage.results]
        return self._time_once([operators, shapes], build, ignored=set())

    def overhead_seconds(self, overhead: Overhead) -> float:
        """Estimate the time of some added nodes for one row, from their MACs and their values."""
        per_mac = self._time_on_squares("MatMul") / _UNIT_WIDTH**3
        per_value = self._time_on_squares("Add") / _UNIT_WIDTH**2
        return overhead.macs * per_mac + overhead.values * per_value

    def _time_on_squares(self, operator: str) -> float:
        def build() -> tuple[onnx.ModelProto, Tensors]:
            square = np.ones((_UNIT_WIDTH, _UNIT_WIDTH), np.float32)
            node = helper.make_node(operator, ["x", "x"], ["y"])
            return _one_node_model(node, square.shape, []), {"x": square}

        return self._time_once([operator, _UNIT_WIDTH], build, ignored=set())

    def _time_product(
        self, layer: Layer, use: LayerUse, product: SizedFactor, weight_format: WeightFormat | None
    ) -> float:
        """Time a model that has only this product."""
        rows, *sizes = self._costs.position_shape(layer, use, product.strided)
        attributes: dict[str, Any] = {}
        if layer.kind == "conv":
            attributes = self._convolution_attributes(layer, use, product)
            kernel = [size if axis in product.axes else 1 for axis, size in enumerate(layer.kernel)]
            weight_shape = [layer.groups * product.outputs, product.inputs, *kernel]
            input_shape = [rows, attributes["group"] * product.inputs, *sizes]
        else:
            weight_shape = [product.inputs, product.outputs]
            input_shape = [rows, product.inputs]

        def build() -> tuple[onnx.ModelProto, Tensors]:
            network = flatten(_one_layer_model(input_shape, weight_shape, attributes))
            if weight_format is not None and weight_format.convert is not None:
                network = weight_format.convert(network)
            return network.to_model(), {"x": np.ones(input_shape, np.float32)}

        format_name = None if weight_format is None else weight_format.name
        ignored = _CONVERSIONS if layer.kind == "conv" else set()
        return self._time_once([input_shape, weight_shape, attributes, format_name], build, ignored)

    def _convolution_attributes(
        self, layer: Layer, use: LayerUse, product: SizedFactor
    ) -> dict[str, Any]:
        """Return the layer's strides, dilations and pads on the product's axes, and no others."""
        original = self._network.producers[use.result].attributes
        rank = len(layer.kernel)
        neutral = {"strides": [1] * rank, "dilations": [1] * rank, "pads": [0] * (2 * rank)}
        attributes: dict[str, Any] = {}
        for name, defaults in neutral.items():
            attributes[name] = [
                value if index % rank in product.axes else defaults[index]
                for index, value in enumerate(original.get(name, defaults))
            ]
        attributes["group"] = layer.groups * (product.outputs if product.depthwise else 1)
        return attributes

    def _time_once(
        self, geometry: Any, build: Callable[[], tuple[onnx.ModelProto, Tensors]], ignored: set[str]
    ) -> float:
        """Build a model and time it, unless this machine has already timed the same geometry."""
        machine = [platform.node(), platform.machine(), ort.__version__]
        # The name leaves out the cache's key, so that other models can use the entry too.
        entry = f"kernel-{hash_values(machine, geometry)}.json"
        if entry not in self._seconds:
            seconds = self._cache.get(entry)
            if seconds is None:
                model, feeds = build()
                seconds = timing.time_kernels(model, feeds, ignored, _RUNS)
                self._cache.put(entry, seconds)
            self._seconds[entry] = seconds
        return self._seconds[entry]


def _timed_widths(full: int) -> tuple[int, int]:
    return min(_NARROW_CHANNELS, full), full


def _fraction_of_full(channels: int, full: int) -> float:
    """Return where a number of channels lies, from 0 at the narrow width to 1 at the full one."""
    if channels == full or full <= _NARROW_CHANNELS:
        return 1.0
    padded = math.ceil(channels / _CHANNEL_BLOCK) * _CHANNEL_BLOCK
    return max(padded - _NARROW_CHANNELS, 0) / (full - _NARROW_CHANNELS)


def _one_layer_model(
    input_shape: list[int], weight_shape: list[int], convolution_attributes: dict[str, Any]
) -> onnx.ModelProto:
    """Return a model of one Conv, or if there are no attributes, of one Gemm."""
    if convolution_attributes:
        node = helper.make_node("Conv", ["x", "w", "b"], ["y"], **convolution_attributes)
        outputs = weight_shape[0]
    else:
        node = helper.make_node("Gemm", ["x", "w", "b"], ["y"])
        outputs = weight_shape[1]
    weight = numpy_helper.from_array(np.full(weight_shape, 0.01, np.float32), "w")
    bias = numpy_helper.from_array(np.full(outputs, 0.01, np.float32), "b")
    return _one_node_model(node, input_shape, [weight, bias])


def _one_node_model(
    node: onnx.NodeProto, input_shape: Sequence[int], constants: Sequence[onnx.TensorProto]
) -> onnx.ModelProto:
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, input_shape)
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "layer", [x], [y], constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
