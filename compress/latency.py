"""Time models and single layers on onnxruntime, on one thread of this machine."""

import platform
import time
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime as ort

from compress.cache import Cache, digest
from compress.forms import Choice
from compress.layers import Layer
from compress.network import Network, Part, Tensors
from compress.quantize import quantize
from compress.rewrite import placeholder
from ml.graph import binding, runtime


def race(models: Sequence[onnx.ModelProto], feeds: Tensors, seconds: float) -> list[float]:
    """Return each model's seconds for one batch. They run in turn, so noise meets all alike."""
    return _race([_open(model) for model in models], feeds, seconds)


def _open(model: onnx.ModelProto) -> ort.InferenceSession:
    return runtime.make_session(model, threads=1)


def _race(sessions: Sequence[ort.InferenceSession], feeds: Tensors, seconds: float) -> list[float]:
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 5 or (time.perf_counter() < end and len(rounds) < 500):
        rounds.append([])
        for session in sessions:
            fed = {port.name: feeds[port.name] for port in session.get_inputs()}
            start = time.perf_counter()
            binding.run(session, fed, None)
            rounds[-1].append(time.perf_counter() - start)
    return np.quantile(rounds[1:], 0.2, axis=0).tolist()  # other programs only ever add time


class LayerTimer:
    """Times a layer's factorisations against the layer. Layers of one geometry share timings.

    Alone, a layer pays to convert its input and output to the kernels' layout. Its factorisation
    pays the same, so the difference is what it saves within the model.
    """

    def __init__(self, network: Network, feeds: Tensors, int8: bool, cache: Cache) -> None:
        self._network, self._feeds, self._int8, self._cache = network, feeds, int8, cache
        self._known: dict[str, dict[str, float]] = {}

    def times(self, layer: Layer, choices: Sequence[Choice]) -> list[float]:
        """Return the seconds of the layer, then of each choice."""
        network = self._network
        have = Part(network, [use.source for use in layer.uses])(self._feeds)
        nodes = [network.slots[use.position][0] for use in layer.uses]
        name = "timing-{}.json".format(
            digest(
                [platform.node(), platform.machine(), ort.__version__, self._int8],
                [(list(array.shape), array.dtype.name) for array in have.values()],
                [(node.op_type, str(node.attribute)) for node in nodes],
                list(network.constants[layer.weight].dims),
            )
        )
        known = self._known[name] = self._known.get(name) or self._cache.get(name) or {}
        missing = [choice for choice in choices if str(choice) not in known]
        if missing or not known:
            whole = self._session(network, layer, have)
            known.setdefault("layer", _race([whole], have, 0.05)[0])
            for start in range(0, len(missing), 4):
                some = missing[start : start + 4]
                edited = (network.edited(placeholder(network, layer, choice)) for choice in some)
                sessions = [self._session(changed, layer, have) for changed in edited]
                base, *found = _race([whole, *sessions], have, 0.08)
                scale = known["layer"] / base
                known.update((str(c), t * scale) for c, t in zip(some, found, strict=True))
            self._cache.put(name, known)
        return [known["layer"], *(known[str(choice)] for choice in choices)]

    def _session(self, network: Network, layer: Layer, have: Tensors) -> ort.InferenceSession:
        model = network.part(have, [use.result for use in layer.uses])
        if self._int8:
            model = onnx.shape_inference.infer_shapes(model)
            model = quantize(model, [{value.name: have[value.name] for value in model.graph.input}])
        return _open(model)
