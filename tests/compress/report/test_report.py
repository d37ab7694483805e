"""What a report says, and that its figures are those of the other commands."""

import json
import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from ndspark.compress import compress
from ndspark.compress.evaluate.int8_baseline import quantize
from ndspark.compress.stages import search
from ndspark.ml import wording
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.graph.running import timing
from ndspark.ml.inference import compare, evaluate
from tests.compress import zoo
from tests.compress.test_safe_precision import X, chain


def outcomes(result):
    return {name: layer["outcome"] for name, layer in zoo.layers(result).items()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_count_of_parameters_is_torchs(tmp_path):
    torch.manual_seed(0)
    nn = torch.nn  # A GELU is exported with constants of its own, which are no parameters.
    layer = nn.Sequential(nn.Embedding(9, 16), nn.LayerNorm(16), nn.Linear(16, 24), nn.GELU())
    for parameter in layer.parameters():  # The exporter would store equal tensors only once.
        torch.nn.init.normal_(parameter)
    tokens = torch.ones(2, 5, dtype=torch.long)
    torch.onnx.export(layer, (tokens,), tmp_path / "m.onnx", opset_version=17, dynamo=False)
    expected = sum(parameter.numel() for parameter in layer.parameters())
    assert count_parameters(onnx.load(tmp_path / "m.onnx")) == expected


@pytest.mark.parametrize("precision", ["int8", "int4", "float16"])
def test_rounding_keeps_the_count_of_parameters(precision):
    model = zoo.transformer(width=32)
    result = compress(model, data=zoo.sentences(60), precision=[precision])
    assert precision in {layer["precision"] for layer in result.report["layers"]}
    counts = [result.report[side]["parameters"] for side in ("before", "after")]
    assert counts == [count_parameters(result.model)] * 2 == [zoo.parameters(model)] * 2


@pytest.mark.parametrize("calibration", [None, [{"x": X[:8]}]], ids=["dynamic", "static"])
def test_onnxruntimes_own_quantisers_keep_it_too(calibration):
    quantised = quantize(zoo.mlp(), calibration, vnni=False)
    assert count_parameters(quantised) == zoo.parameters(zoo.mlp())


def test_every_command_gives_one_count_and_size_and_names_its_inputs(spark, cli, tmp_path):
    original, small = str(tmp_path / "original.onnx"), str(tmp_path / "small.onnx")
    onnx.save(zoo.mlp(), original)
    data = zoo.labelled(zoo.mlp(), 200)
    result = compress(original, data=data, label="y", keep=0.6, int8=True)
    onnx.save(result.model, small)
    df = spark.createDataFrame(zip(data["x"].tolist(), data["y"].tolist(), strict=True), ["x", "y"])
    comparison = compare(df, original, small, label="y", max_drop=50)
    evaluation = evaluate(df, small, label="y")._repr_html_()

    for path, side, role in ((original, "before", "baseline"), (small, "after", "candidate")):
        inspected = cli("inspect", path, "--json").json
        expected = (inspected["parameters"], inspected["file_bytes"])
        for figures in (result.report[side], comparison.report[role]):
            assert (figures["parameters"], figures["bytes"]) == expected
    exported = cli("export", small, "--out", tmp_path / "again.onnx").out
    count, size = f"{expected[0]:,}", f"{expected[1] / 1000:.2f} kB"
    assert f"parameters {count}\n" in exported and f"size       {size}\n" in exported
    for page in (result._repr_html_(), comparison._repr_html_(), evaluation):
        assert f"<td>{count}</td>" in page and f"<td>{size}</td>" in page
        assert "Latency per row" in page and "<dt>Label</dt><dd>y</dd>" in page
    assert f"<dd>{original}</dd><dt>Data</dt><dd>arrays in memory (x, y)" in result._repr_html_()
    assert f"<dd>{small}</dd><dt>Data</dt><dd>a DataFrame (x, y)</dd>" in evaluation
    assert f"<dt>Baseline</dt><dd>{original}</dd>" in comparison._repr_html_()
    assert "A point is 0.01 of accuracy" in comparison._repr_html_()


def test_a_quantised_model_has_no_chart_and_each_layer_its_true_outcome(spoil):
    spoil(lambda weight: zoo.normal(*weight.shape, seed=77) / 4, "w2")
    result = compress(chain(layers=3), data=X, int8=True, skip=["h3"])
    found = outcomes(result)
    assert found["h1"].startswith("quantised (int8") and "cut" not in found["h1"]
    assert found["h2"] == "not quantised: it lost too much when it was quantised"
    assert found["h3"] == "unchanged: it was skipped"
    assert "no cut" not in json.dumps(result.report)

    page = compress(chain(layers=1), data=X, precision=["float16"])._repr_html_()
    assert "<svg" not in page and "Quantised 2 of 2 layers to float16." in page
    assert page.index("The result is") < page.index("<table") < page.index("<details>")


def test_a_factor_that_is_too_narrow_for_int4_is_said_to_be_in_int8():
    result = compress(zoo.mlp(), data=X[:300], precision=["int4"], force={"one": 0.5})
    found = outcomes(result)
    assert "quantised (int4" in found["one"] and found["one"].endswith("is in int8")
    assert "quantised (int4" in found["logits"] and "int8" not in found["logits"]
    assert zoo.stored(result.model)["w1/factor1/int8"].dtype == np.int8


def test_the_layers_of_an_int8_baseline_that_wins(monkeypatch):
    monkeypatch.setattr(search, "_better", lambda ours, baseline, limit: baseline)
    result = compress(chain(layers=1), data=X, int8=True)
    assert result.report["is_plain_int8"]
    assert set(outcomes(result).values()) == {"quantised (int8, by onnxruntime's quantiser)"}


def test_latency_is_for_one_row(monkeypatch):
    monkeypatch.setattr(
        timing, "time_sessions", lambda sessions, *_: [0.01, 0.004][: len(sessions)]
    )
    report = compress(zoo.mlp(), keep=0.5, shape=[5, 32]).report
    assert report["timed_rows"] == 5 and report["after"]["batch_latency_ms"] == pytest.approx(4)
    assert "2.5× faster (2.00 ms to 0.800 ms per row)" in report["gains"]


def test_a_loss_counts_its_points_against_the_originals():
    data = {"x": X, "y": zoo.run(zoo.mlp(), {"x": X})[0] + 0.1 * zoo.normal(len(X), 10)}
    report = compress(zoo.mlp(), keep=0.3, data=data, label="y", metric="absolute").report
    before, after, points = map(float, re.findall(r"\d+\.\d+", report["headline"])[:3])
    assert points == pytest.approx(100 * abs(after - before) / before, abs=0.15)
    assert report["point"].startswith("A point is 1% of the original's absolute")


def test_names_hide_secrets():
    signed = "https://ann:hunter2@host/models/fast.onnx?X-Amz-Signature=hunter2"
    names = [wording.model_name(signed), wording.model_name(b"", signed), wording.data_name(signed)]
    assert all("fast.onnx" in name and "hunter2" not in name for name in names)
    assert wording.short_name(names[0]) == "fast.onnx"
    assert wording.data_name("t", version=3, where="x > 1") == "t, version 3, where x > 1"
    wide = SimpleNamespace(columns=list("abcdefghij"))
    assert wording.data_name(wide) == "a DataFrame (a, b, c, d, e, f, g, h and 2 more)"
    assert wording.data_name(np.zeros(3)) == "an array in memory"


@pytest.mark.parametrize(
    ("size", "text"), [(999, "999 bytes"), (90_844_106, "90.8 MB"), (1_631_737_364, "1.63 GB")]
)
def test_sizes_are_decimal(size, text):
    assert wording.format_size(size) == text
