"""Bytes and latency, the cliff, the int8 baseline as a candidate, and the search for a drop."""

from dataclasses import replace

import numpy as np
import pytest

from ndspark.compress import CompressionFailed, compress, sweep
from ndspark.compress.evaluate import kernels, latency
from ndspark.compress.stages.verify import Verifier
from ndspark.compress.techniques.quantize import technique as quantising
from ndspark.ml.feeding.independence import RoundingBehaviour
from ndspark.ml.inference import Metric
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo

MODEL = zoo.mlp()
DATA = zoo.labelled(MODEL, 3000)
X = DATA["x"][:600]


@pytest.mark.parametrize("precision", [None, ["float16"], ["int8"]])
def test_a_budget_of_bytes_is_the_size_of_the_file(precision):
    share, size = sweep(MODEL, [0.4, "4.2kB"], budget="bytes", data=X, precision=precision)
    assert share.model.ByteSize() <= 0.4 * MODEL.ByteSize()
    assert 3500 < len(size.model.SerializeToString()) == size.report["after"]["bytes"] <= 4200


def test_a_size_needs_the_budget_of_bytes():
    with pytest.raises(UserError, match="Give --budget bytes"):
        compress(MODEL, keep="3kB", data=X)


@pytest.fixture
def clock(monkeypatch):
    """A made-up clock. A product costs its weight and an overhead, which is more in a model."""

    def seconds(model, overhead=500):
        return sum(np.prod(t.dims) + overhead for t in model.graph.initializer if len(t.dims) == 2)

    def start(self, reference, batches):
        self.batches, self.feeds, self.mean_over_middle = batches, batches[0].feeds, 1
        self.rows, self.reference_seconds = len(self.feeds["x"]), seconds(reference.model) * 1e-6

    monkeypatch.setattr(kernels.timing, "time_kernels", lambda model, *_: seconds(model, 50) * 1e-6)
    monkeypatch.setattr(latency.Stopwatch, "__init__", start)
    monkeypatch.setattr(
        latency.Stopwatch, "relative_time", lambda s, m: seconds(m) * 1e-6 / s.reference_seconds
    )
    return seconds


@pytest.mark.parametrize("int8", [False, True])
def test_a_latency_budget_holds_on_a_clock_that_the_kernels_mispredict(clock, int8):
    result = compress(MODEL, keep=0.7, budget="latency", data=X, int8=int8)
    assert 0.55 < clock(result.model) / clock(MODEL) <= 0.7
    widths = {n for a in zoo.stored(result.model).values() if a.ndim == 2 for n in a.shape}
    assert widths <= {4, 8, 16, 32, 48, 40, 10}
    with pytest.raises(UserError, match="smallest reachable"):
        compress(MODEL, keep=0.2, budget="latency", data=X, int8=int8)


def test_a_latency_budget_is_spent_though_kernels_alone_seem_three_times_as_fast(
    clock, monkeypatch
):
    monkeypatch.setattr(
        kernels.timing, "time_kernels", lambda model, *_: clock(model, 500) * 1e-6 / 3
    )
    result = compress(MODEL, keep=0.85, budget="latency", data=X)
    assert 0.7 < clock(result.model) / clock(MODEL) <= 0.85


def test_a_fitted_model_that_stays_slower_than_its_dry_run_is_fitted_only_twice(clock, monkeypatch):
    verify = Verifier.verify
    monkeypatch.setattr(Verifier, "verify", lambda *given: replace(verify(*given), cost=6e6))
    with pytest.raises(CompressionFailed, match="over the budget, which is more") as caught:
        compress(MODEL, keep=0.95, budget="latency", data=X)
    assert len(caught.value.results[0].report["curve"]) == 2


def test_a_latency_that_is_missed_within_the_noise_is_a_success_that_says_so(clock, monkeypatch):
    verify, limit = Verifier.verify, 0.95 * clock(MODEL) * 1e3
    monkeypatch.setattr(
        Verifier, "verify", lambda *given: replace(verify(*given), cost=1.02 * limit)
    )
    with pytest.warns(UserWarning, match="2.0% over the budget, which is within the noise"):
        assert compress(MODEL, keep=0.95, budget="latency", data=X).report["failures"] == []


def test_a_lucky_dry_run_costs_no_second_fit(clock, monkeypatch):
    share, seen = latency.Stopwatch.relative_time, set()

    def lucky(stopwatch, model):
        """Every model seems a fifth faster the first time."""
        first = (found := share(stopwatch, model)) not in seen
        seen.add(found)
        return found * (0.8 if first else 1)

    monkeypatch.setattr(latency.Stopwatch, "relative_time", lucky)
    result = compress(MODEL, keep=0.7, budget="latency", data=X)
    assert len(result.report["curve"]) == 1
    assert clock(result.model) / clock(MODEL) <= 0.7


def test_a_latency_budget_stops_at_a_cliff(clock):
    """Rank 32 loses nothing. Rank 16 loses much, and saves 5% beside a layer that must stay."""
    model = zoo.build(
        "g (float[N, 384] x) => (float[N, 128] y) { h = MatMul(x, a) y = MatMul(h, b) }",
        a=zoo.normal(384, 256),
        b=zoo.normal(256, 32) @ zoo.normal(32, 128, seed=1),
    )
    with pytest.warns(UserWarning, match="stop at a cliff"):
        result = compress(model, keep=0.83, budget="latency", data=zoo.normal(900, 384), only=["y"])
    assert zoo.layers(result)["y"]["ranks"] == [32]
    assert result.report["after"]["relative_error"] < 1e-3
    assert "cliff" in result.report["notes"][0]


def test_the_int8_baseline_is_the_result_when_it_is_better(monkeypatch):
    monkeypatch.setattr(quantising, "SAFE_MAX", 1)
    monkeypatch.setattr(quantising, "_WORTH", 1e6)
    result = compress(MODEL, keep=0.5, budget="bytes", data=X, int8=True)
    assert result.report["is_plain_int8"]
    assert result.report["after"]["relative_error"] < 0.05
    dynamic = any(node.op_type == "DynamicQuantizeLinear" for node in result.model.graph.node)
    assert result.report["batch_noise"] == RoundingBehaviour.of(result.model).noise
    assert (result.report["batch_noise"] is not None) == dynamic


def test_max_drop_confirms_its_choice_on_rows_that_took_no_part():
    loose, tight = (compress(MODEL, max_drop=n, data=DATA, label="y") for n in (10, 2))
    assert zoo.parameters(loose.model) < zoo.parameters(tight.model) < 0.7 * zoo.parameters(MODEL)
    for result, points in ((loose, 10), (tight, 2)):
        report, fresh = result.report, result.report["confirmation"]
        last = np.random.default_rng(0).permutation(3000)[-fresh["rows"] :]
        wrong = zoo.run(result.model, {"x": DATA["x"][last]})[0].argmax(axis=1) != DATA["y"][last]
        assert fresh["rows"] == report["rows"]["held_out"] // 2
        assert fresh["drop"] == pytest.approx(100 * wrong.mean())
        assert max(fresh["drop"], report["after"]["drop"]) < points


@pytest.mark.parametrize("metric", ["f1_macro", "auc", "ece", "cross_entropy", Metric("top2")])
def test_max_drop_counts_any_metric_of_classes(metric):
    report = compress(MODEL, max_drop=5, metric=metric, data=DATA, label="y").report
    assert report["metric"] == getattr(metric, "name", metric)
    assert report["after"]["parameters"] < 0.7 * report["before"]["parameters"]
    assert report["confirmation"]["drop"] < 5


def test_max_drop_of_a_regressor_by_its_correlation():
    model = zoo.build(
        "g (float[N, 32] x) => (float[N, 1] y) { h = MatMul(x, a) r = Tanh(h) y = MatMul(r, b) }",
        a=(32, 48),
        b=(48, 1),
    )
    target = zoo.run(model, {"x": DATA["x"]})[0][:, 0] + 0.2 * zoo.normal(3000, seed=5)
    result = compress(
        model, max_drop=2, metric="pearson", data={"x": DATA["x"], "t": target}, label="t"
    )
    before, after = (
        np.corrcoef(zoo.run(one, {"x": DATA["x"]})[0][:, 0], target)[0, 1]
        for one in (model, result.model)
    )
    assert 0 < 100 * (before - after) < 2
    assert result.report["before"]["value"] == pytest.approx(100 * before, abs=1)


def test_too_few_rows_for_a_drop_say_how_many_would_do():
    small = {name: column[:90] for name, column in DATA.items()}
    with pytest.warns(UserWarning, match=r"30 held-out rows confirm no .* About [\d,]+ would"):
        result = compress(MODEL, max_drop=0.5, data=small, label="y")
    assert zoo.parameters(result.model) == zoo.parameters(MODEL)
