"""Time models on one thread of this machine, with the session options that `predict` uses."""

import json
import math
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from ndspark.ml.graph.model import binding, linked
from ndspark.ml.graph.running import runtime

Feeds = Mapping[str, np.ndarray]

_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 100


def time_models(
    models: Sequence[onnx.ModelProto],
    feeds: Feeds,
    seconds: float,
    open_session: Callable[..., ort.InferenceSession] = runtime.make_session,
) -> list[float]:
    """Return each model's seconds for one batch, after running them for about `seconds` in all."""
    if len(models) > 1 and any(map(linked.is_huge, models)):  # Hold one in memory at a time.
        each = seconds / len(models)
        return [time_models([model], feeds, each, open_session)[0] for model in models]
    return time_sessions([open_session(model, threads=1) for model in models], feeds, seconds)


def time_sessions(
    sessions: Sequence[ort.InferenceSession], feeds: Feeds | Sequence[Feeds], seconds: float
) -> list[float]:
    """Return each session's seconds for one batch. `feeds` is that of all, or a list of each one's.

    The sessions run in turn, so that noise affects all alike. The first round only warms them up.
    Other programs can only slow a run down, so the result is a low quantile and not the mean.
    """
    batches = [feeds] * len(sessions) if isinstance(feeds, Mapping) else feeds
    rounds: list[list[float]] = []
    spent = 0.0
    while len(rounds) < _FEWEST_ROUNDS or (spent < seconds and len(rounds) < _MOST_ROUNDS):
        rounds.append([thread_seconds(*run) for run in zip(sessions, batches, strict=True)])
        spent += sum(rounds[-1])
    return np.quantile(rounds[1:], 0.2, axis=0).tolist()


def time_kernels(
    model: onnx.ModelProto, feeds: Feeds, ignored_operators: Collection[str], runs: int
) -> float:
    """Return the seconds that the model's kernels take, each at its quickest of several runs.

    onnxruntime's profiler reads the wall clock, which keeps running while a kernel waits for a
    core on a busy machine. The result is therefore capped at this thread's own CPU time.
    """
    with tempfile.TemporaryDirectory() as folder:
        session = runtime.profiling_session(model, f"{folder}/run")
        cpu_seconds = min(thread_seconds(session, feeds) for _ in range(runs))
        events = json.loads(Path(session.end_profiling()).read_text())
    counted: dict[str, float] = {}
    ignored: dict[str, float] = {}
    for event in events:
        if event["name"].endswith("_kernel_time"):
            quickest = ignored if event["args"]["op_name"] in ignored_operators else counted
            quickest[event["name"]] = min(quickest.get(event["name"], math.inf), event["dur"] / 1e6)
    if sum(ignored.values()) < cpu_seconds:
        cpu_seconds -= sum(ignored.values())
    return min(sum(counted.values()), cpu_seconds)


def thread_seconds(session: ort.InferenceSession, feeds: Feeds) -> float:
    """Run a session once, and return the CPU time that this thread spent on it."""
    inputs = {port.name: feeds[port.name] for port in session.get_inputs()}
    start = time.thread_time()
    binding.run(session, inputs, None)
    return max(time.thread_time() - start, 1e-7)
