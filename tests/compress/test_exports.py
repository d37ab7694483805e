"""What users' own exports and tables bring: several outputs, odd axes, blank rows, other types."""

import numpy as np
import onnx
import pytest

from ndspark.compress import Compressor, Flags, compress, sweep
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo
from tests.compress.zoo import build, normal

X = normal(300, 32)


def test_the_output_that_answers_the_labels_is_judged():
    model = build(
        """g (float[N, 32] x) => (float[N, 24] embedding, float[N, 10] chances, float[N, 1] price)
        { embedding = MatMul(x, a) h = MatMul(embedding, b) chances = Softmax(h)
          price = MatMul(embedding, c) }""",
        a=(32, 24),
        b=(24, 10),
        c=(24, 1),
    )
    _, chances, price = zoo.run(model, {"x": X})
    data = {"x": X, "kind": chances.argmax(axis=1), "cost": price[:, 0] + 0.5}
    kind, cost, none = (
        compress(model, keep=0.7, data=data, label=label).report for label in ("kind", "cost", None)
    )
    assert (kind["output"], kind["before"]["accuracy"]) == ("chances", 100)
    assert (cost["output"], cost["before"]["rmse"]) == ("price", pytest.approx(0.5))
    assert none["output"] == "chances"


def test_a_top_k_model_is_judged_on_its_best_class_and_not_its_sorted_scores():
    model = build(
        """g (float[N, 32] x) => (float[N, 3] best, int64[N, 3] classes) <int64[1] k = {3}>
        { h = MatMul(x, w) p = Softmax(h) best, classes = TopK(p, k) }""",
        w=(32, 20),
    )
    result = zoo.even_if_failed(model, keep=0.1, data=X)
    held = {"x": X[np.random.default_rng(0).permutation(300)[200:]]}
    before, after = (zoo.run(one, held)[1][:, 0] for one in (model, result.model))
    assert result.report["after"]["agreement"] == pytest.approx(100 * np.mean(before == after))
    assert result.report["after"]["agreement"] < 90
    labelled = {"x": X, "y": zoo.run(model, {"x": X})[1][:, 0]}
    assert compress(model, keep=0.5, data=labelled, label="y").report["before"]["accuracy"] == 100


def test_labels_that_the_original_misses_are_pointed_out():
    data = zoo.labelled(zoo.mlp())
    for shift, notes in ((0, 0), (1, 1)):
        data["label"] = (data["y"] + shift) % 10
        report = compress(zoo.mlp(), keep=0.5, data=data, label="label").report
        assert sum("right on only 0%" in note for note in report["notes"]) == notes


def test_a_final_squeeze_and_a_last_batch_of_one_row():
    model = build(
        "g (float[N, 32] x) => (float[N] y) { h = MatMul(x, a) k = MatMul(h, b) y = Squeeze(k) }",
        a=(32, 32),
        b=(32, 1),
    )
    data = {"x": X, "y": zoo.run(model, {"x": X})[0] + 0.5}
    report = compress(model, keep=0.5, data=data, label="y", held_out=33).report
    assert report["before"]["rmse"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("node", "weights", "macs"),
    [
        (
            't = Transpose<perm=[1, 0, 2]>(h) "", y = LSTM<hidden_size=8>(t, w, r)',
            {"w": normal(1, 32, 16), "r": normal(1, 32, 8)},
            5 * 4 * 8 * (16 + 8),
        ),
        ('y = Einsum<equation="...i, io -> ...o">(h, w)', {"w": (16, 8)}, 5 * 16 * 8),
        ("y = Attention<q_num_heads=2, kv_num_heads=2>(h, h, h)", {}, 2 * 5 * 5 * 16),
    ],
)
def test_macs_count_the_products_that_cannot_be_factorised(node, weights, macs):
    text = f"g (float[N, 5, 32] x) => (float[A, B, C] y) {{ h = MatMul(x, a) {node} }}"
    model = build(text, opset=23, a=(32, 16), **weights)
    report = compress(model, keep=0.9, budget="macs").report
    assert report["before"]["macs"] == 5 * 32 * 16 + macs
    assert sum(layer["parameters"] for layer in report["layers"]) == zoo.parameters(model)


def test_a_sequence_first_model_is_not_fed_rows_as_time_steps():
    model = build(
        "g (float[T, batch, 32] x) => (float[T, batch, 16] y) { y = MatMul(x, w) }", w=(32, 16)
    )
    with pytest.raises(UserError, match="batch first"):
        compress(model, keep=0.5, data=normal(50, 6, 32))
    assert zoo.parameters(compress(model, keep=0.5).model) <= 256


def test_blank_rows_are_left_out():
    rows = {name: [*cells, *[[]] * 30] for name, cells in zoo.sentences(90).items()}
    report = compress(zoo.transformer(), keep=0.8, data=rows, only=["tokens"]).report
    assert report["rows"] == {"fit": 60, "held_out": 30}


def test_a_layer_that_some_rows_do_not_reach():
    model = build(
        """g (float[N, T, 32] x, float[N, P, 32] past) => (float[N, S, 32] y)
        { h = MatMul(x, v) p = MatMul(past, w) y = Concat<axis=1>(p, h) }""",
        v=(32, 32),
        w=(32, 32),
    )
    data = {"x": normal(99, 4, 32), "past": [normal(i % 3, 32, seed=i) for i in range(99)]}
    assert compress(model, keep=0.6, data=data).report["after"]["relative_error"] < 0.05


def test_tokens_are_padded_to_a_fixed_length_even_in_a_chunk_of_one_row():
    model = build(
        "g (int64[N, 12] ids) => (float[N, 12, 32] y) { y = Gather(w, ids) }", w=(100, 32)
    )
    report = compress(model, keep=0.6, data=zoo.sentences()["ids"], rows=257).report
    assert report["after"]["cosine"] > 0.99


def test_features_of_the_wrong_width_are_not_padded_beside_a_mask():
    model = build(
        """g (float[N, 32] x, float[N, 16] mask) => (float[N, 16] y)
        { h = MatMul(x, w) y = Mul(h, mask) }""",
        w=(32, 16),
    )
    with pytest.raises(UserError, match=r"float32 \[30\].*float32 \[N, 32\]"):
        compress(model, keep=0.5, data={"x": X[:, :30], "mask": np.ones((300, 16))})


def test_int8_of_float16_and_of_float64():
    half = zoo.mlp("float16", np.float16)
    result = compress(half, keep=0.6, data=X, int8=True)
    assert any(a.dtype == np.int8 and a.ndim == 2 for a in zoo.stored(result.model).values())
    outputs = (zoo.run(one, {"x": np.float16(X)}) for one in (result.model, half))
    assert zoo.relative_error(*outputs) < 0.1
    with pytest.raises(UserError, match="int8 needs weights in float32 or float16"):
        compress(zoo.mlp("double", np.float64), keep=0.6, data=X, int8=True)


def test_a_softmax_is_seen_through_the_cast_that_ends_a_float16_model():
    model = build(
        """g (float[N, 32] x) => (float[N, 10] y)
        { half = Cast<to=10>(x) h = MatMul(half, w) p = Softmax(h) y = Cast<to=1>(p) }""",
        dtype=np.float16,
        w=(32, 10),
    )
    report = compress(model, keep=0.95, data=X).report
    assert report["score"] == "kl" and report["after"]["agreement"] > 90


def test_a_weight_stored_as_bytes_stays_so():
    model = build(
        """g (float[N, 32] x) => (float[N, 32] y) <float scale = {0.01}>
        { real = Cast<to=1>(bytes) w = Mul(real, scale) h = MatMul(x, w) y = MatMul(h, v) }""",
        bytes=np.ones((32, 32), np.int8),
        v=(32, 32),
    )
    assert zoo.stored(compress(model, keep=0.8).model)["bytes"].dtype == np.int8


def test_a_model_with_nothing_to_factorise_says_why():
    bare = build("g (float[N, 32] x) => (float[N, 32] y) { y = Relu(x) }")
    narrow = build("g (float[N, 32] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(32, 4))
    for model, why in ((bare, "has no Conv"), (narrow, "Left 1: it has fewer than 8 channels")):
        with pytest.raises(UserError, match=f"smallest reachable is 1\\..*{why}"):
            compress(model, keep=0.5)
    with pytest.raises(UserError, match="only other layers were chosen"):
        Compressor([], {}, 0.5, Flags.Whitelist).compress(zoo.mlp())
    assert "<td>Parameters</td><td>0</td>" in compress(bare, keep=1)._repr_html_()


def test_blind_mode_needs_no_made_up_batch_to_run():
    model = build(
        """g (float[N, 32] x) => (float[N, 32] y) <int64[2] one_row = {1, 32}>
        { h = MatMul(x, w) y = Reshape(h, one_row) }""",
        w=(32, 32),
    )
    result = compress(model, keep=0.5)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.report["after"]["latency_ms"] is None
    assert "not timed" in result.report["notes"][-1]


def test_force_with_no_keep_factorises_no_other_layer():
    result = compress(zoo.mlp(), budget="latency", force={"one": 0.3}, data=X)
    assert [name for name, layer in zoo.layers(result).items() if layer["method"]] == ["one"]


def test_a_model_that_draws_random_numbers_says_so():
    model = build(
        """g (float[N, 32] x) => (float[N, 32] y)
        { h = MatMul(x, w) noise = RandomNormalLike(h) y = Add(h, noise) }""",
        w=(32, 32),
    )
    assert "random numbers" in compress(model, keep=0.5, data=X).report["notes"][-1]


def test_a_sweep_needs_a_list():
    with pytest.raises(UserError, match=r"keeps is 0\.5, expected a list"):
        sweep(zoo.mlp(), 0.5)
