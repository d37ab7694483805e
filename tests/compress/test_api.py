"""Budgets, layer controls, scores, the cache and bad input, all without Spark."""

import json
import re

import numpy as np
import onnx
import pytest

from ndspark.compress import Compressor, Flags, compress, sweep
from ndspark.compress.analysis import sensitivity
from ndspark.compress.execution.runner import SCRATCH_FOLDER
from ndspark.compress.recover import refit
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo

MODEL = zoo.mlp()
DATA = zoo.labelled(MODEL)
X = DATA["x"]


def test_a_sweep_equals_separate_runs_from_one_analysis():
    large, small = sweep(MODEL, [0.6, 0.2], data=DATA, label="y")
    alone = compress(MODEL, keep=0.2, data=DATA, label="y")
    assert small.model == alone.model
    assert small.report["measurements"] == alone.report["measurements"]
    for result, keep in ((large, 0.6), (small, 0.2)):
        assert keep - 0.03 < zoo.parameters(result.model) / zoo.parameters(MODEL) <= keep
        assert json.loads(json.dumps(result.report, allow_nan=False)) == result.report
    assert large.report["after"]["relative_error"] < small.report["after"]["relative_error"]
    assert [point["chosen"] for point in large.report["curve"]] == [False, True]


def test_keeping_everything_changes_nothing():
    result = compress(MODEL, keep=1, data=X)
    np.testing.assert_array_equal(zoo.run(result.model, {"x": X}), zoo.run(MODEL, {"x": X}))


def test_accuracy_is_measured_on_rows_that_were_not_fitted():
    options = {"keep": 0.2, "label": "y", "rows": 300, "held_out": 200, "seed": 3}
    result = compress(MODEL, data=DATA, **options)
    order = np.random.default_rng(3).permutation(600)
    held = order[300:500]
    right = zoo.run(result.model, {"x": X[held]})[0].argmax(axis=1) == DATA["y"][held]
    assert result.report["rows"] == {"fit": 300, "held_out": 200}
    assert result.report["after"]["accuracy"] == pytest.approx(100 * right.mean())
    assert result.report["after"]["drop"] == pytest.approx(100 - 100 * right.mean())
    spoiled = X.copy()
    spoiled[held] *= 5
    assert compress(MODEL, data={**DATA, "x": spoiled}, **options).model == result.model
    assert compress(MODEL, data=DATA, **{**options, "seed": 4}).model != result.model


def test_data_beats_the_weights_alone():
    x = zoo.normal(600, 4) @ zoo.normal(4, 32, seed=1)
    (expected,) = zoo.run(MODEL, {"x": x})
    fitted, blind = (compress(MODEL, keep=0.3, data=data).model for data in (x, None))
    errors = [zoo.relative_error(zoo.run(m, {"x": x})[0], expected) for m in (fitted, blind)]
    assert errors[0] < errors[1] / 2


def test_the_fit_is_the_same_when_saved_activations_are_out_of_reach(monkeypatch):
    monkeypatch.setattr(refit, "_MACS_PER_VALUE", 0)
    data = zoo.normal(400, 3, 8, 8)
    expected = compress(zoo.resnet(), keep=0.3, data=data).model
    gather, lost = refit.gather, []

    def elsewhere(step, numbers):
        for path in SCRATCH_FOLDER.get().glob(f"ndspark-{step.run}-{numbers[0]}-*"):
            lost.append(path.unlink())
        return gather(step, numbers)

    monkeypatch.setattr(refit, "gather", elsewhere)
    assert compress(zoo.resnet(), keep=0.3, data=data).model == expected
    assert lost


@pytest.mark.parametrize("budget", ["params", "macs"])
@pytest.mark.parametrize("force", [None, {"two": 0.5}])
def test_an_unreachable_budget_gives_the_smallest_reachable_one(budget, force):
    options = {"budget": budget, "data": X, "force": force}
    with pytest.raises(UserError, match="smallest reachable") as error:
        compress(MODEL, keep=0.001, **options)
    least = float(re.search(r"reachable is ([\d.]+)", str(error.value))[1])
    compress(MODEL, keep=least, **options)
    with pytest.raises(UserError, match="smallest reachable"):
        compress(MODEL, keep=least * 0.98, **options)


def test_layer_controls():
    result = compress(MODEL, keep=0.75, data=X, skip=["two"], force={"one": 0.25})
    layers, stored = zoo.layers(result), zoo.stored(result.model)
    assert layers["two"]["reason"] == "it was skipped"
    for name in ("w2", "b2"):
        np.testing.assert_array_equal(stored[name], zoo.stored(MODEL)[name])
    assert layers["one"]["ranks"] == [4]  # 4 × (32 + 48) is the most within a quarter of 32 × 48
    only = zoo.layers(compress(MODEL, keep=0.8, data=X, only=["two"]))
    assert [name for name, layer in only.items() if layer["refitted"]] == ["two"]


def test_blind_ranks_are_vbmfs_until_the_budget_is_tighter():
    weight = zoo.normal(60, 5) @ zoo.normal(5, 40, seed=1) + 0.3 * zoo.normal(60, 40, seed=2)
    model = zoo.build("g (float[N, 60] x) => (float[N, 40] y) { y = MatMul(x, w) }", w=weight)
    ranks = [zoo.layers(compress(model, keep=keep))["y"]["ranks"] for keep in (None, 0.9, 0.13)]
    assert ranks == [[5], [5], [3]]


@pytest.mark.parametrize("scale", [0, 1])
def test_blind_mode_survives_a_vbmf_rank_of_zero(scale):
    weight = scale * zoo.normal(60, 40)
    model = zoo.build("g (float[N, 60] x) => (float[N, 40] y) { y = MatMul(x, w) }", w=weight)
    result = compress(model, keep=0.5)
    assert np.isfinite(zoo.run(result.model, {"x": zoo.normal(2, 60)})).all()


def test_shape_sets_the_axes_for_macs():
    with pytest.raises(UserError, match="--shape"):
        compress(zoo.resnet(), keep=0.5, budget="macs")
    expected = 9 * (100 * (3 * 16 + 2 * 16 * 16) + 16 * 16 * 24) + 240
    for shape in ({"x": (2, 3, 10, 10)}, (2, 3, 10, 10), {"N": 2, "H": 10, "W": 10}):
        report = compress(zoo.resnet(), keep=0.5, budget="macs", shape=shape).report
        assert report["before"]["macs"] == expected >= 2 * report["after"]["macs"]
        assert report["timed_shapes"] == {"x": [2, 3, 10, 10]}


def test_int8():
    model, data = zoo.resnet(), zoo.normal(200, 3, 8, 8)
    onnx.helper.set_model_props(model, {"classes": "ten"})
    result = compress(model, keep=0.6, data=data, int8=True)
    assert any(a.dtype == np.int8 and a.ndim == 4 for a in zoo.stored(result.model).values())
    assert result.model.metadata_props == model.metadata_props
    assert result.model.graph.output == model.graph.output
    assert 0 < result.report["plain_int8"]["relative_error"] < 0.05
    assert zoo.relative_error(*(zoo.run(m, {"x": data}) for m in (result.model, model))) < 0.05


def test_a_latency_budget_on_the_real_clock():
    model = zoo.build("g (float[N, 512] x) => (float[N, 512] y) { y = MatMul(x, w) }", w=(512, 512))
    report = compress(model, keep=0.9, budget="latency", data=zoo.normal(60, 512)).report
    assert report["after"]["latency_ms"] <= 0.9 * report["before"]["latency_ms"]


class Closeness:
    def __init__(self):
        self.calls = 0

    def __call__(self, model):
        self.calls += 1
        return -zoo.relative_error(*(zoo.run(one, {"x": X}) for one in (model, MODEL)))


def test_eval_func_decides_the_plan():
    def wants_one_whole(model):
        return float("w1" in zoo.stored(model))

    result = compress(MODEL, keep=0.6, eval_func=wants_one_whole)
    assert zoo.layers(result)["one"]["method"] is None
    assert zoo.layers(compress(MODEL, keep=0.6, eval_func=Closeness()))["one"]["method"]
    assert result.report["after"]["eval_func"] == 1
    assert "Data would do better" in result.report["notes"][0]


def test_a_callback_is_cached_only_under_its_key(tmp_path):
    def measured(**options):
        report = compress(MODEL, keep=0.5, eval_func=Closeness(), cache=tmp_path, **options).report
        return report["measurements"]["measured"] > 0

    keys = [None, None, "a", "a", "b"]
    assert [measured(score_key=key) for key in keys] == [True, True, True, False, True]


def test_the_cache_serves_another_keep_but_no_other_model_data_or_score(tmp_path):
    def counts(model=MODEL, **options):
        options = {"keep": 0.5, "data": X, "cache": tmp_path, **options}
        return compress(model, **options).report["measurements"]

    total = counts()["measured"]
    assert counts(keep=0.3, budget="macs") == {"measured": 0, "cached": total}
    other = zoo.mlp()
    other.graph.initializer[1].raw_data = np.ones(48, np.float32).tobytes()
    for found in (counts(other), counts(data=X + 1e-3), counts(score="squared"), counts(seed=1)):
        assert found["cached"] == 0


def test_an_interrupted_run_resumes_and_damaged_entries_are_measured_again(tmp_path, monkeypatch):
    options = {"keep": 0.3, "data": X, "methods": ["factorise"]}
    clean, measure = compress(MODEL, **options), sensitivity.SiteMeasurer.measure_alone

    def failing(measurer, sites, rows):
        if sites[0].name == "logits":
            raise KeyboardInterrupt
        return measure(measurer, sites, rows)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sensitivity.SiteMeasurer, "measure_alone", failing)
        compress(MODEL, cache=tmp_path, **options)
    resumed = compress(MODEL, cache=tmp_path, **options)
    assert resumed.report["measurements"]["measured"] == len(
        zoo.layers(clean)["logits"]["sensitivity"]
    )
    for pattern in ("site-*", "influence-*"):
        entry = next(tmp_path.glob(pattern))
        entry.write_bytes(entry.read_bytes()[:200])
    mended = compress(MODEL, cache=tmp_path, **options)
    assert min(mended.report["measurements"].values()) > 0
    assert clean.model == resumed.model == mended.model


def test_compressor_counts_keep_over_the_layers_that_it_may_touch():
    cases = [
        (Compressor({"one", "logits"}, {"": 0.1}, 0.5), None),
        (Compressor({"two"}, {}, 0.5, Flags.Whitelist), Closeness()),
        (Compressor(set(), {"one": -1, "logits": -1, "two": 0.5}, 1), Closeness()),
    ]
    for compressor, eval_func in cases:
        model = zoo.mlp()
        compressor.compress(model, eval_func, data=X)
        assert {"w1", "w3"} <= zoo.stored(model).keys()
        assert zoo.parameters(MODEL) - zoo.parameters(model) == 48 * 40 - 10 * (48 + 40)


def test_an_operator_with_no_gradient_rule_is_named():
    model = zoo.build(
        """g (float[N, 32] x) => (float[N, 16] y) <int64 axis = {1}>
        { h = MatMul(x, a) c = CumSum(h, axis) y = MatMul(c, b) }""",
        a=(32, 24),
        b=(24, 16),
    )
    report = compress(model, keep=0.6, data=X).report
    assert report["no_gradient"] == ["CumSum"]
    assert "no gradient rule for CumSum. The outputs of 1 layers" in report["notes"][0]


def test_progress_reaches_the_end_of_the_whole_job_and_never_goes_back():
    calls = []
    compress(MODEL, keep=0.5, data=X, progress=lambda *call: calls.append(call))
    whole = [done for step, done, _ in calls if step == "Whole job"]
    assert whole == sorted(whole) and whole[-1] == 100 and len(set(whole)) > 6


def with_nan():
    x = X.copy()
    x[77, 3] = np.nan
    return x


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, r"keep is 0, expected a share in \(0, 1\]"),
        ({"keep": 1.5}, "keep is 1.5"),
        ({"keep": float("nan")}, "keep is nan"),
        ({"keep": None}, "give keep"),
        ({"max_drop": 1}, "Choose one"),
        ({"maxdrop": 1}, "no option named 'maxdrop'. Did you mean 'max_drop'"),
        ({"methods": ["factorize"]}, "Did you mean 'factorise'"),
        ({"methods": ["prune"], "data": None}, "prune needs data"),
        ({"precision": ["fp16"]}, "no precision named 'fp16'"),
        ({"metric": "accuracyy", "label": "y"}, "Did you mean 'accuracy'"),
        ({"budget": "mac"}, "Did you mean 'macs'"),
        ({"skip": ["tow"]}, "no layer named 'tow'. Did you mean 'two'"),
        ({"force": {"one": 0.001}}, "smallest share it can reach is 0.0521"),
        ({"force": {"one": 2}}, "forced share of 'one' is 2"),
        ({"force": {"one": 0.5}, "skip": ["one"]}, "both skipped and forced"),
        ({"inputs": "z"}, "no column named 'z'.*x, y"),
        ({"label": "z"}, "no column named 'z'.*x, y"),
        ({"data": X[:, :30]}, r"float32 \[30\].*float32 \[N, 32\]"),
        ({"data": X.astype(np.uint8)}, r"uint8 \[32\].*float32 \[N, 32\]"),
        ({"data": X[:0]}, "empty"),
        ({"data": X * 1e20}, "too large to square"),
        ({"data": [[[1.0], [1.0, 2.0]]] * 9}, "unequal lengths within a row"),
        ({"data": dict(enumerate(X.T))}, "need names"),
        ({"held_out": 600}, "leaves none to fit on"),
        ({"force": ["one"]}, "expected {layer: share}"),
        ({"seed": None}, "seed is None"),
        ({"keep": None, "max_drop": "1"}, "max_drop is '1'"),
        ({"shape": (1.5, 32)}, "expected whole sizes"),
        ({"data": with_nan()}, "holds NaN"),
        ({"data": {"x": X, "y": DATA["y"][:5]}, "label": "y"}, "expected the same number"),
        ({"data": {"x": X, "y": DATA["y"] + 10}, "label": "y"}, "expected 0 to 9"),
        ({"data": None, "int8": True}, "int8 needs data"),
        ({"include_pre": True}, "include_pre needs pre"),
        ({"eval_func": lambda model: None}, "eval_func returned None"),
        ({"shape": {"x": (1, 31)}}, r"\[1, 31\], expected float32 \[N, 32\]"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(UserError, match=message):
        compress(MODEL, **{"keep": 0.5, "data": DATA, **options})
