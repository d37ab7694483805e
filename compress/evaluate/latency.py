"""Measure a compressed model's latency against the original's."""

import onnx

from ndspark.compress.graph import example, fusions
from ndspark.compress.graph.network import Network, Tensors
from ndspark.ml.graph.model import binding, linked
from ndspark.ml.graph.running import runtime, timing

_REFERENCE_TIMING_SECONDS = 0.3
_FUSION_TIMING_SECONDS = 1.5
_WORTHWHILE_RATIO = 0.98  # A fusion is prevented if that saves at least 2% of the time.
_SHORTEST_RELIABLE_SECONDS = 1e-3  # In a quicker run, a gain of 2% is noise.


class Stopwatch:
    """Times models against the original, on one thread and on the batch in `feeds`.

    A machine's speed drifts, so each model is run in turn with the original, whose session stays
    open for that. A huge original would take too much memory, and is timed only once.
    """

    def __init__(self, reference: linked.LinkedModel, feeds: Tensors) -> None:
        model = reference.model
        session = runtime.make_session(model, threads=1)
        self.feeds = feeds
        self.rows = example.count_rows(feeds, binding.model_inputs(model))
        self.reference_seconds = timing.time_sessions([session], feeds, _REFERENCE_TIMING_SECONDS)[
            0
        ]
        self._original = None if linked.is_huge(model) else session

    def relative_time(self, model: onnx.ModelProto, seconds: float = 1.0) -> float:
        """Time a model for about so many seconds, and return its share of the original's time."""
        if self._original is None:
            return timing.time_models([model], self.feeds, seconds)[0] / self.reference_seconds
        sessions = [self._original, runtime.make_session(model, threads=1)]
        before, after = timing.time_sessions(sessions, self.feeds, seconds)
        return after / before


def slow_fusions(network: Network, feeds: Tensors) -> list[str]:
    """Name the onnxruntime fusions that slow this network down.

    The result may be served outside ndspark, so this allows every fusion, as onnxruntime does.
    """
    variants = {}  # For each fusion that applies, this has the network with that one prevented.
    for name in fusions.FUSIONS:
        variant = fusions.prevent_fusions(network, [name])
        if variant is not network:
            variants[name] = variant
    if not variants:
        return []
    models = [timed.to_linked_model().model for timed in (network, *variants.values())]
    with_all_fusions, *times = timing.time_models(
        models, feeds, _FUSION_TIMING_SECONDS, runtime.stock_session
    )
    return [
        name
        for name, seconds in zip(variants, times, strict=True)
        if _SHORTEST_RELIABLE_SECONDS < seconds < _WORTHWHILE_RATIO * with_all_fusions
    ]
