"""Distillation from end to end, judged on new rows by onnxruntime alone."""

import functools
import json

import numpy as np
import pytest

from ndspark.compress import compress, sweep
from ndspark.compress.analysis.score import ScoredTensor
from ndspark.compress.recover.distill import training
from ndspark.compress.recover.distill.augmentation import augment
from ndspark.compress.recover.distill.losses import output_loss
from ndspark.compress.recover.distill.targets import DistillationTargets
from ndspark.compress.recover.distill.teacher_outputs import TeacherOutputs, TeacherOutputWriter
from ndspark.compress.recover.distill.torch_module import as_tensor
from ndspark.compress.report.html import render
from ndspark.compress.stages import search
from ndspark.ml.tasks.probabilities import softmax_divergence
from ndspark.ml.tasks.smooth_losses import SoftmaxDivergence
from ndspark.spark_ext import view, write_table
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo

MODEL, NEW = zoo.mlp(), {"x": zoo.normal(2000, 32, seed=9)}
DATA = zoo.labelled(MODEL, 1500)
OPTIONS = {"keep": 0.15, "data": DATA, "inputs": "x", "rows": 256, "held_out": 200}


def error(result, model=MODEL, feeds=NEW):
    return zoo.relative_error(*(zoo.run(one, feeds)[0] for one in (result.model, model)))


def divergence(model, feeds=NEW):
    return softmax_divergence(*(zoo.run(one, feeds)[0] for one in (MODEL, model)), 2).mean()


def stored_rows(cache, folder_prefix):
    """Return the inputs that were stored with the teacher's outputs, in one folder of a cache."""
    (folder,) = cache.glob(f"distill/{folder_prefix}-*/")
    return np.concatenate([batch.feeds["x"] for batch in TeacherOutputs(str(folder)).read_once()])


@functools.cache
def untrained():
    return compress(MODEL, **OPTIONS)


def test_training_brings_a_cut_model_nearer_and_changes_nothing_else(tmp_path):
    result = compress(MODEL, distill=12_000, cache=tmp_path, **OPTIONS)
    before = untrained()
    assert divergence(result.model) < 0.7 * divergence(before.model)
    assert result.model.graph.node == before.model.graph.node
    assert result.report["after"]["bytes"] == before.report["after"]["bytes"]
    facts = json.loads(json.dumps(result.report, allow_nan=False))["distillation"]
    assert (facts["rows"], facts["distinct_rows"], facts["kept"]) == (12_000, 1300, True)
    assert facts["undistilled"]["divergence"] == before.report["after"]["divergence"]
    curve = facts["phases"][0]["curve"]
    assert (curve[0]["rows"], curve[-1]["rows"]) == (0, 12_000)
    assert facts["score_before"] == pytest.approx(curve[0]["score"], rel=1e-3)
    assert facts["score"] == pytest.approx(min(point["score"] for point in curve), rel=1e-3)
    held_out = {"x": stored_rows(tmp_path, "held")}
    assert len(held_out["x"]) == OPTIONS["held_out"]
    # The score subtracts float32 log-probabilities of about 1, and is scaled by the temperature².
    rounding = float(np.finfo(np.float32).eps) * 2**2
    assert facts["score"] == pytest.approx(divergence(result.model, held_out), abs=rounding)
    assert "Distance against Thousands of rows" in render(result.report)
    assert before.report["distillation"] is None


def test_a_training_that_does_harm_is_not_kept(monkeypatch):
    monkeypatch.setattr(training, "_LEARNING_RATES", [1e4])
    result = compress(MODEL, distill=600, **OPTIONS)
    assert result.model == untrained().model
    assert not result.report["distillation"]["kept"]
    assert any("Distilling did no better" in note for note in result.report["notes"])
    json.dumps(result.report, allow_nan=False)


def test_int8_is_trained_through_its_rounding_and_skipped_layers_stay():
    model, rows = zoo.resnet(), zoo.normal(500, 3, 16, 16)
    rows *= np.random.default_rng(0).uniform(0, 2, (500, 3, 1, 1)).astype("f4")
    options = {"keep": 0.2, "int8": True, "skip": ["head"], "data": rows[:400], "rows": 64}
    before, result = (compress(model, distill=n, held_out=64, **options) for n in (0, 3200))
    facts = result.report["distillation"]
    assert [(p["precision"], p["rows"]) for p in facts["phases"]] == [
        ("float", 2880),
        ("int8", 320),
    ]
    assert facts["views"] > 1
    assert error(result, model, {"x": rows[400:]}) < error(before, model, {"x": rows[400:]})
    stored = zoo.stored(result.model)
    np.testing.assert_array_equal(stored["w4"], zoo.stored(model)["w4"])
    assert max(np.abs(a).max() for a in stored.values() if a.dtype == np.int8) == 63


def test_a_skipped_layer_stays_with_all_its_biases_whatever_the_cache_holds(tmp_path):
    graph = """g (float[N, 16] x) => (float[N, 7] y) {
        first = Gemm(x, u, b1) a = Tanh(first) again = MatMul(a, u) b = Add(again, b2)
        c = MatMul(b, w) d = Relu(c) y = MatMul(d, v) }"""
    shapes = {"u": (16, 16), "b1": (16,), "b2": (16,), "w": (16, 64), "v": (64, 7)}
    arrays = {n: zoo.normal(*shape, seed=at) / 4 for at, (n, shape) in enumerate(shapes.items())}
    options = {"keep": 0.7, "methods": ["prune"], "data": zoo.normal(300, 16), "distill": 600}
    for skip, staying in (([], []), (["first"], ["u", "b1", "b2"])):
        result = compress(zoo.build(graph, **arrays), skip=skip, cache=tmp_path, **options)
        stored = zoo.stored(result.model)
        assert result.report["distillation"]["kept"]
        assert [name for name in arrays if np.array_equal(stored[name], arrays[name])] == staying


@pytest.mark.parametrize(
    "options",
    [{"precision": ["int4", "int8"]}, {"precision": ["float16"], "keep": 0.7, "budget": "bytes"}],
)
def test_a_result_that_is_only_rounded_says_that_it_was_not_trained(options):
    result = compress(MODEL, data=DATA["x"][:200], distill=100, **options)
    assert result.report["distillation"] is None
    assert "no rounding that it can train through" in render(result.report)


def test_ragged_rows():
    model, ids = zoo.transformer(), np.random.default_rng(1).integers(1, 100, (200, 7))
    new, options = {"ids": ids, "attention_mask": np.ones_like(ids)}, {"data": zoo.sentences(300)}
    before, result = (compress(model, keep=0.3, distill=n, **options) for n in (0, 1500))
    assert error(result, model, new) < 0.95 * error(before, model, new)


def test_a_killed_run_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    def kill(step, done, total):
        if step == "Distilling" and done > total / 2:
            raise KeyboardInterrupt

    options = OPTIONS | {"distill": 6400, "cache": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        compress(MODEL, progress=kill, **options)
    monkeypatch.setattr(TeacherOutputWriter, "write_part", None)  # The cache has its files.
    resumed, again = (compress(MODEL, **options) for _ in range(2))
    first, second = (one.report["distillation"]["phases"][0] for one in (resumed, again))
    assert 2400 <= first["resumed_at"] <= 3200
    assert divergence(resumed.model) < 0.8 * divergence(untrained().model)
    assert (second["processes"], second["curve"]) == (0, first["curve"])
    assert again.model == resumed.model
    (checkpoint,) = tmp_path.glob("distill/checkpoint-*.npz")
    checkpoint.write_bytes(checkpoint.read_bytes()[:200])
    assert compress(MODEL, **options).report["distillation"]["phases"][0]["resumed_at"] == 0


@pytest.mark.filterwarnings("ignore::ndspark.compress.result.ResultWarning")
def test_a_resumed_run_keeps_the_plan_that_timings_chose(tmp_path, monkeypatch):
    graph = """g (float[N, 256] x) => (float[N, 256] y) {
        a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }"""
    model = zoo.build(graph, w=zoo.normal(256, 512) / 16, v=zoo.normal(512, 256) / 22)
    options = {"keep": 0.7, "budget": "latency", "data": zoo.normal(200, 256), "distill": 300}
    monkeypatch.setattr("ndspark.compress.plan.within_budget._MOST_NOISE", np.inf)
    first = compress(model, cache=tmp_path, **options)
    monkeypatch.setattr(search, "within_budget", lambda *_: pytest.fail("it searched again"))
    second = compress(model, cache=tmp_path, **options)
    assert second.report["distillation"]["phases"][0]["resumed_at"] == 300
    assert second.model == first.model


@pytest.mark.filterwarnings("ignore:.*confirm no smaller model")
def test_max_drop_goes_smaller():
    options = {"max_drop": 12, "data": zoo.normal(4000, 32), "rows": 256, "held_out": 1500}
    before, result = (compress(MODEL, distill=n, **options) for n in (0, 8000))
    assert zoo.parameters(result.model) < 0.9 * zoo.parameters(before.model)
    untrained = result.report["distillation"]["undistilled"]
    assert untrained["drop"] + 1.5 * untrained["drop_error"] > 12  # so training made the difference
    classes = [zoo.run(one, NEW)[0].argmax(axis=1) for one in (MODEL, result.model)]
    assert 100 * np.mean(classes[0] != classes[1]) < 12


def test_two_ranks_on_spark_learn_all_rows_but_the_held_out(spark, cli, tmp_path):
    rows = [
        (view(x), int(y) if at % 3 else None)
        for at, (x, y) in enumerate(zip(*DATA.values(), strict=True))
    ]
    write_table(spark.createDataFrame(rows + rows[:50], ["x", "y"]), str(tmp_path / "table"))
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    report = cli(
        *("compress", tmp_path / "model.onnx", "--data", tmp_path / "table", "--input", "x"),
        *("--label", "y", "--keep", 0.15, "--rows", 256, "--held-out", 200, "--distill", 6400),
        *("--cache", tmp_path / "cache", "--out", tmp_path / "small.onnx", "--json"),
    ).json
    assert report["distillation"]["phases"][0]["processes"] == 2
    assert divergence(str(tmp_path / "small.onnx")) < 0.8 * divergence(untrained().model)
    trained_on = stored_rows(tmp_path / "cache", "lessons")
    held_out = stored_rows(tmp_path / "cache", "held")
    assert len(held_out) == 200
    stored = sorted(row.tobytes() for row in (*trained_on, *held_out))
    assert stored == sorted(row.tobytes() for row in DATA["x"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0.5, "distill": 10}, "distill needs data"),
        (OPTIONS | {"distill": -1}, "distill is -1, expected a whole number from 0"),
        (OPTIONS | {"distill": 0.5}, "distill is 0.5"),
        ({"data": DATA, "precision": ["float16"], "distill": 10}, "trains what is cut or in int8"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UserError, match=message):
        compress(MODEL, **options)


@pytest.mark.parametrize("classes", [7, 3000])
def test_the_output_loss_is_the_score_on_real_positions(classes):
    """Of many classes only the likeliest are kept, which here hold nearly all of the chance."""
    old = np.where(np.arange(classes) < 40, 3 * zoo.normal(3, 5, classes), np.float32(-60))
    old[..., 0] = -np.inf
    new, mask = old + zoo.normal(3, 5, classes, seed=1), zoo.normal(3, 5, seed=2) > -0.5
    targets = DistillationTargets([ScoredTensor("logits", -1, SoftmaxDivergence())])
    teacher_outputs = targets.extract({"logits": old}, mask)
    loss = output_loss(targets, {"logits": as_tensor(new, "cpu")}, teacher_outputs)
    assert loss == pytest.approx(softmax_divergence(old[mask], new[mask], 2).mean(), rel=1e-4)


def test_augmenting_texts_keeps_their_ends_and_padding():
    lengths = np.arange(200) % 12 + 1
    mask = np.arange(12) < lengths[:, None]
    ids = np.where(mask, 1 + np.arange(mask.size).reshape(mask.shape), 0)
    seen = augment({"input_ids": ids}, mask, [0], 1)["input_ids"]
    inner = (np.arange(12) > 0) & (np.arange(12) < lengths[:, None] - 1)
    np.testing.assert_array_equal(seen[~inner], ids[~inner])
    assert ids[inner].min() <= seen[inner].min() and seen[inner].max() <= ids[inner].max()
    assert 0.02 < np.mean(~np.isin(seen[inner], ids[inner])) < 0.1  # words that no row has
    assert np.mean(seen[inner] != ids[inner]) == pytest.approx(0.2, abs=0.05)


def test_one_row_will_do_for_each_model_of_a_sweep():
    options = {name: value for name, value in OPTIONS.items() if name != "keep"}
    cut, whole = (r.report for r in sweep(MODEL, [0.15, 1], distill=1, **options))
    assert cut["distillation"]["distinct_rows"] == 1
    assert cut["after"]["divergence"] <= untrained().report["after"]["divergence"]
    assert whole["distillation"] is None and "nothing to recover" in whole["notes"][-1]


def test_augmentation_shifts_images_in_either_layout_and_nothing_else():
    first, mask = zoo.normal(40, 3, 20, 24), np.ones(40, bool)
    feeds = {"first": first, "last": first.transpose(0, 2, 3, 1), "other": zoo.normal(40, 9)}
    seen = augment(feeds, mask, [0], 1)
    np.testing.assert_array_equal(seen["last"], seen["first"].transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(seen["other"], feeds["other"])
    moves = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1)]
    inner = [np.roll(first, move, (2, 3))[..., 1:-1, 1:-1] for move in moves]
    matches = np.array([(one == seen["first"][..., 1:-1, 1:-1]).all((1, 2, 3)) for one in inner])
    assert (matches.sum(axis=0) == 1).all() and matches.any(axis=1).sum() > 5
    np.testing.assert_array_equal(augment(feeds, mask, [0], 0)["first"], first)
