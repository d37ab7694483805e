"""Time the pieces of a network, so that any plan can be priced without being built."""

import math
import platform
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ndspark.compress.analysis.cache import MeasurementCache, hash_values
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.footprint import Passage, SizedFactor, WeightFormat
from ndspark.compress.graph.layers import Layer, LayerUse
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.prepare import flatten
from ndspark.ml.graph.running import timing

_NARROW = 16
_RUNS = 4
# A convolution alone pays to change layout and type. Within a model, its neighbours share both.
_BORDERS = {"ReorderInput", "ReorderOutput", "Transpose", "QuantizeLinear", "DequantizeLinear"}
_FUSED = {"Relu", "Clip", "Add"}  # into a convolution


class KernelTimer:
    """A product is timed at its layer's widths and at narrow ones, and others are interpolated.

    Products of one geometry share their timings, here and in the cache.
    """

    def __init__(
        self, network: Network, feeds: Tensors, costs: Costs, cache: MeasurementCache
    ) -> None:
        self._network, self._feeds, self._costs, self._cache = network, feeds, costs, cache
        self._corners: dict[Any, list[float]] = {}
        self._known: dict[str, float] = {}
        self._between: Tensors = {}

    def product(
        self, layer: Layer, use: LayerUse, product: SizedFactor, storage: WeightFormat | None
    ) -> float:
        storage = storage if storage and storage.convert else None
        key = (use, product.axes, product.strided, product.depthwise, storage)
        widths = (layer.inputs, layer.inputs if product.depthwise else layer.outputs)
        if key not in self._corners:
            sizes = [(i, o) for i in _ends(widths[0]) for o in _ends(widths[1])]
            if product.depthwise:
                sizes = [(1, o) for _, o in sizes]
            self._corners[key] = [
                self._timed(layer, use, product._replace(inputs=i, outputs=o), storage)
                for i, o in sizes
            ]
        low, wide, deep, whole = self._corners[key]
        across, down = _share(product.outputs, widths[1]), _share(product.inputs, widths[0])
        wide, whole = max(wide, low), max(whole, wide, deep)
        return (low + (wide - low) * across) * (1 - down) + (deep + (whole - deep) * across) * down

    def passage(self, passage: Passage) -> float:
        network = self._network
        nodes = [network.producers[name] for name in passage.results]
        if all(node.op_type in _FUSED for node in nodes):
            return 0.0
        made = {name for node in nodes for name in node.output}
        read = [
            n for node in nodes for n in node.reads if n in network.activations and n not in made
        ]
        shapes = [self._costs.shapes.get(name) for name in passage.results]

        def model() -> tuple[onnx.ModelProto, Tensors]:
            if not self._between.keys() >= set(read):
                self._between = PartialSession(network, network.activations)(self._feeds)
            have = {name: self._between[name] for name in read}
            ends = [
                name for name in passage.results if name not in {r for n in nodes for r in n.reads}
            ]
            return network.extract(have, ends), have

        return self._remembered([[node.op_type for node in nodes], shapes], model, set())

    def _timed(
        self, layer: Layer, use: LayerUse, product: SizedFactor, storage: WeightFormat | None
    ) -> float:
        extent = self._costs.position_shape(layer, use, product.strided)
        options: dict[str, Any] = {}
        if layer.kind == "conv":
            given, rank = self._network.producers[use.result].attributes, len(layer.kernel)
            for key, neutral in (("strides", 1), ("dilations", 1), ("pads", 0)):
                values = enumerate(given.get(key, [neutral] * rank * (2 if key == "pads" else 1)))
                options[key] = [v if at % rank in product.axes else neutral for at, v in values]
            options["group"] = layer.groups * (product.outputs if product.depthwise else 1)
            kernel = [size if at in product.axes else 1 for at, size in enumerate(layer.kernel)]
            weight = [layer.groups * product.outputs, product.inputs, *kernel]
            source = [extent[0], options["group"] * product.inputs, *extent[1:]]
        else:
            weight, source = [product.inputs, product.outputs], [extent[0], product.inputs]

        def model() -> tuple[onnx.ModelProto, Tensors]:
            one = flatten(_one_layer(source, weight, options))
            one = storage.convert(one) if storage and storage.convert else one
            return one.to_model(), {"x": np.ones(source, np.float32)}

        facts = [source, weight, options, storage and storage.name]
        return self._remembered(facts, model, _BORDERS if options else set())

    def _remembered(self, facts: Any, make: Any, ignored: set[str]) -> float:
        machine = [platform.node(), platform.machine(), ort.__version__]
        name = f"kernel-{hash_values(machine, facts)}.json"
        if name not in self._known:
            if (seconds := self._cache.get(name)) is None:
                model, feeds = make()
                self._cache.put(name, seconds := timing.time_kernels(model, feeds, ignored, _RUNS))
            self._known[name] = seconds
        return self._known[name]


def _ends(width: int) -> tuple[int, int]:
    return min(_NARROW, width), width


def _share(size: int, width: int) -> float:
    """Return how far a size is from narrow to whole. A kernel takes its channels in blocks."""
    return (
        max(math.ceil(size / 8) * 8 - _NARROW, 0) / (width - _NARROW)
        if size != width > _NARROW
        else 1.0
    )


def _one_layer(source: list[int], weight: list[int], options: dict[str, Any]) -> onnx.ModelProto:
    node = helper.make_node("Conv" if options else "Gemm", ["x", "w", "b"], ["y"], **options)
    sizes = {"w": weight, "b": [weight[0 if options else 1]]}
    stored = [numpy_helper.from_array(np.full(s, 0.01, np.float32), n) for n, s in sizes.items()]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, source)
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "layer", [x], [y], stored)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
