import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort

from ndspark.ml.graph.running import runtime, timing

HEADER = '<ir_version: 9, opset_import: ["": 20]>'


def test_a_kernel_is_not_charged_for_time_that_its_thread_did_not_have(monkeypatch):
    """This thread gets one tick of each run, as if others had the core for the rest."""
    ticks, tick = itertools.count(), 2.0**-20
    monkeypatch.setattr(timing, "time", SimpleNamespace(thread_time=lambda: next(ticks) * tick))
    model = onnx.parser.parse_model(
        HEADER + "g (float[256, 256] x) => (float[256, 256] y) { y = MatMul(x, x) }"
    )
    assert timing.time_kernels(model, {"x": np.ones((256, 256), "f4")}, set(), runs=3) == tick


def test_models_are_timed_with_the_kernels_that_predict_runs(monkeypatch, tmp_path):
    model = onnx.parser.parse_model(
        HEADER
        + """g (float[N, T, 2] x, float[N, T, 2] z) => (float[N, T, 2] y) <float[2] w = {1, 2}>
        { s = Add(x, z) y = LayerNormalization(s, w, w) }"""
    )
    feeds = dict.fromkeys("xz", np.ones((1, 3, 2), "f4"))
    session_class, opened = ort.InferenceSession, []

    def profiled(data, options, *arguments, **keywords):
        options.enable_profiling = True
        options.profile_file_prefix = str(tmp_path / str(len(opened)))
        opened.append(session_class(data, options, *arguments, **keywords))
        return opened[-1]

    def kernels(session):
        events = json.loads(Path(session.end_profiling()).read_text())
        return {event["args"]["op_name"] for event in events if event["cat"] == "Node"}

    monkeypatch.setattr(ort, "InferenceSession", profiled)
    runtime.make_session(model).run(None, feeds)
    timing.time_models([model], feeds, 0)
    runtime.stock_session(model, threads=1).run(None, feeds)
    predicted, timed, stock = map(kernels, opened)
    assert predicted == timed == {"Add", "LayerNormalization"}
    assert stock == {"SkipLayerNormalization"}
