"""Measure a compressed model's latency against the original's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

from ndspark.compress.graph import example, fusions
from ndspark.compress.graph.network import Network, Tensors
from ndspark.ml.graph.model import binding, linked
from ndspark.ml.graph.running import runtime, timing

_REFERENCE_TIMING_SECONDS = 0.3
_FUSION_TIMING_SECONDS = 1.5
_WORTHWHILE_RATIO = 0.98  # A fusion is prevented if that saves at least 2% of the time.
_SHORTEST_RELIABLE_SECONDS = 1e-3  # In a quicker run, a gain of 2% is noise.


class TimedBatch(NamedTuple):
    """A batch to time, and how much the time for one of its rows counts in the mean."""

    feeds: Tensors
    weight: float = 1.0


class Stopwatch:
    """Times models against the original, on one thread, and on a batch of each of a few lengths.

    A machine's speed drifts, so each model is run in turn with the original, whose session stays
    open for that. The middle batch is enough to show the drift. A huge original would take too much
    memory, and is timed only once.

    Attributes:
        feeds: The batch of the middle length.
        rows: The number of rows in that batch.
        reference_seconds: The original's mean time for so many rows of the table.
        mean_over_middle: How many times as long that is as its time for the middle batch.
    """

    def __init__(self, reference: linked.LinkedModel, batches: Sequence[TimedBatch]) -> None:
        model, middle = reference.model, len(batches) // 2
        ports = binding.model_inputs(model)
        self.batches = batches
        self._all_feeds = [batch.feeds for batch in batches]
        self.feeds = self._all_feeds[middle]
        self.rows = example.count_rows(self.feeds, ports)
        self._weights = np.array(
            [weight * self.rows / example.count_rows(feeds, ports) for feeds, weight in batches]
        )
        session = runtime.make_session(model, threads=1)
        times = self._time_alone(session, _REFERENCE_TIMING_SECONDS)
        self.reference_seconds = float(self._weights @ times)
        self.mean_over_middle = self.reference_seconds / times[middle]
        self._original = None if linked.is_huge(model) else session

    def relative_time(self, model: onnx.ModelProto, seconds: float = 1.0) -> float:
        """Time a model for about so many seconds, and return its share of the original's time."""
        session = runtime.make_session(model, threads=1)
        if self._original is None:
            return (
                float(self._weights @ self._time_alone(session, seconds)) / self.reference_seconds
            )
        sessions = [self._original, *[session] * len(self.batches)]
        before, *after = timing.time_sessions(sessions, [self.feeds, *self._all_feeds], seconds)
        return float(self._weights @ after) / (before * self.mean_over_middle)

    def _time_alone(self, session: ort.InferenceSession, seconds: float) -> list[float]:
        return timing.time_sessions([session] * len(self.batches), self._all_feeds, seconds)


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
