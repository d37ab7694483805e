"""Other tools' ways to a faster model, each with the settings that it comes with.

Each function in `TOOLS` takes a `PretrainedModel`, and the path to write its result to.
"""

import os
import time
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime import quantization

from benchmarks.pretrained import one_thread_session, time_in_turn

UNUSABLE_ERROR = 0.5  # A quantiser with a larger relative error cannot be the int8 baseline.


def load_for_quantiser(path):
    model = onnx.load(path)
    del model.graph.value_info[
        :
    ]  # The quantiser transposes weights, and trips on their old shapes.
    return model


def dynamic(pretrained, out):
    """onnxruntime's dynamic int8."""
    quantization.quantize_dynamic(load_for_quantiser(pretrained.path), out)


def static(pretrained, out):
    """onnxruntime's static int8. A model that is timed on one row is calibrated on only two."""
    count = 64 if pretrained.dataset.batch_size > 1 else 2
    rows = iter(pretrained.first_rows(pretrained.fit_table, count))
    reader = SimpleNamespace(get_next=lambda: next(rows, None))
    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
    quantization.quantize_static(load_for_quantiser(pretrained.path), out, reader, **options)


def optimiser(pretrained, out):
    """onnxruntime's transformer optimiser, which Olive runs too, and then dynamic int8."""
    from onnxruntime.transformers import optimizer

    kind = "vit" if pretrained.dataset.fit_input == "image" else "bert"
    optimizer.optimize_model(str(pretrained.path), kind, opt_level=0).save_model_to_file(str(out))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(load_for_quantiser(out), out, extra_options=options)


def nncf(pretrained, out):
    """NNCF's accuracy-aware quantisation, to within a point of agreement with the original."""
    os.environ["NNCF_CI"] = "1"  # This turns its telemetry off.
    import nncf

    rows = pretrained.first_rows(pretrained.fit_table, 256)
    original = one_thread_session(pretrained.path)
    validation = [(row, original.run(None, row)[0]) for row in rows[128:]]

    def agreement(model, items):
        """Return the mean cosine of embeddings, or else the share of rows with the same class."""
        session = one_thread_session(model.SerializeToString())
        pairs = [(session.run(None, row)[0].ravel(), old.ravel()) for row, old in items]
        if pretrained.dataset.metric == "spearman":
            return float(np.mean([new @ old for new, old in pairs])), None
        return float(np.mean([new.argmax() == old.argmax() for new, old in pairs])), None

    quantised = nncf.quantize_with_accuracy_control(
        load_for_quantiser(pretrained.path),
        nncf.Dataset(rows[:128]),
        nncf.Dataset(validation, lambda item: item[0]),
        agreement,
        max_drop=0.01,
        subset_size=128,
        model_type=None if pretrained.name.startswith("resnet") else nncf.ModelType.TRANSFORMER,
    )
    onnx.save(quantised, out)


TOOLS = {tool.__name__: tool for tool in (dynamic, static, optimiser, nncf)}


def run_tool(pretrained, name):
    """Return the path of a tool's model, and the seconds that it took. It is made only once."""
    out = pretrained.path.with_name(f"{pretrained.name}-{name}.onnx")
    seconds_file = out.with_suffix(".seconds")
    if not seconds_file.exists():
        start = time.perf_counter()
        TOOLS[name](pretrained, out)
        seconds_file.write_text(str(time.perf_counter() - start))
    return out, float(seconds_file.read_text())


def int8_baseline(pretrained):
    """Return the path of the faster of onnxruntime's int8 models that keeps the model's answers."""
    paths = {name: run_tool(pretrained, name)[0] for name in ("dynamic", "static")}
    sessions = {name: one_thread_session(path) for name, path in paths.items()}
    batch = pretrained.timed_batch
    expected = one_thread_session(pretrained.path).run(None, batch)[0]
    usable = {}
    for name, session in sessions.items():
        distance = np.linalg.norm(session.run(None, batch)[0] - expected)
        usable[name] = distance < UNUSABLE_ERROR * np.linalg.norm(expected)
    times = time_in_turn(sessions, batch, seconds=1)
    best = min(paths, key=lambda name: (not usable[name], times[name]))
    details = ", ".join(
        f"{name} {times[name]:.0f} ms{'' if usable[name] else ' (unusable)'}" for name in paths
    )
    print(f"{pretrained.name}: the int8 baseline is {best}, of {details}")
    return paths[best]
