"""Where the user chose the size, a result that has collapsed is kept, but is no success."""

import pickle

import numpy as np
import pytest
from sklearn.metrics import r2_score

from ndspark.compress import CompressionFailed, Compressor, compress, sweep
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo
from tests.compress.zoo import build, normal

X = normal(600, 32)
FAR_FROM_ZERO = "c = Constant<value_float=3000.0>() y = Add(b, c)"


def full_rank(ending="y = Identity(b)", kind="float[N, 8]"):
    """No cut of this model is free, and a deep one leaves almost nothing."""
    return build(
        f"g (float[N, 32] x) => ({kind} y) {{ a = MatMul(x, w) r = Relu(a) b = MatMul(r, v) "
        f"{ending} }}",
        w=normal(32, 64) / 6,
        v=normal(64, 8) / 8,
    )


def test_a_sweep_finishes_every_share_and_then_fails():
    with pytest.raises(CompressionFailed, match=r"keep 0.03 has failed.*'y' has coll") as caught:
        sweep(full_rank(), [0.03, 0.9], data=X)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, UserError) and str(error) == str(caught.value)
    ruined, good = error.results
    assert ruined.report["failures"] and not good.report["failures"]
    (expected,) = zoo.run(full_rank(), {"x": X})
    assert zoo.relative_error(zoo.run(ruined.model, {"x": X})[0], expected) > 0.5
    assert zoo.relative_error(zoo.run(good.model, {"x": X})[0], expected) < 0.3
    assert ruined.report["headline"] in repr(ruined) and "failed</h1>" in ruined._repr_html_()


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (full_rank("y = ArgMax<axis=1, keepdims=0>(b)", "int64[N]"), X),
        (full_rank("y = Softmax(b)"), X),
        (full_rank(), X[:12]),
        (full_rank(FAR_FROM_ZERO), X),
        (full_rank(), None),
        (full_rank("y = Softmax(b)"), None),
        (full_rank(FAR_FROM_ZERO), None),
    ],
    ids=[
        *("a class alone", "probabilities", "few rows", "values far from zero"),
        *("no rows", "probabilities and no rows", "values far from zero and no rows"),
    ],
)
def test_a_collapse_is_seen_with_little_to_go_by(model, data):
    with pytest.raises(CompressionFailed, match="'y' has collapsed"):
        compress(model, keep=0.07 if data is None else 0.03, data=data)


def test_rounded_amounts_that_change_a_little_have_not_collapsed():
    ending = "c = Constant<value_float=1000.0>() m = Mul(b, c) y = Cast<to=7>(m)"
    model = full_rank(ending, "int64[N, 8]")
    result = compress(model, keep=0.9, data=X)
    found, expected = (zoo.run(one, {"x": X})[0] for one in (result.model, model))
    assert (found != expected).mean() > 0.9
    (loss,) = result.report["output_losses"]
    lost = 100 * (1 - r2_score(expected, found, multioutput="raw_values").min())
    assert loss["points"] == pytest.approx(lost, rel=0.5) and lost < 10


def test_a_segmenter_loses_the_same_with_its_classes_first_or_last(spoil):
    def loss(ending, shape):
        model = build(
            f"g (float[N, 8, 12, 12] x) => (float[N, {shape}] logits) "
            f"{{ a = Conv(x, w) r = Relu(a) b = Conv(r, v) {ending} }}",
            w=normal(16, 8, 1, 1),
            v=normal(3, 16, 1, 1),
        )
        result = compress(model, keep=1, data=normal(100, 8, 12, 12), precision=["float16"])
        return result.report["output_losses"][0]["points"]

    spoil(lambda weight: weight + 0.1 * normal(*weight.shape, seed=7), "v")
    first = loss("logits = Identity(b)", "3, 12, 12")
    last = loss("logits = Transpose<perm=[0, 2, 3, 1]>(b)", "12, 12, 3")
    assert first > 0.2 and last == pytest.approx(first)


def test_a_job_with_no_rows_says_that_its_loss_is_unknown():
    assert "not measured" in compress(zoo.mlp(), keep=0.5).report["headline"]


def test_aidges_interface_leaves_the_model_as_it_was():
    model = full_rank()
    with pytest.raises(CompressionFailed):
        Compressor([], {}, 0.07).compress(model, data=X)
    assert model == full_rank()


def test_a_part_that_collapses_is_a_failure_however_small_it_is(spoil):
    spoil(np.zeros_like, "wc")
    message = "'y' has collapsed at 4, 5, 6, 7, 8, 9, 10, 11 on axis 1"
    with pytest.raises(CompressionFailed, match=message) as caught:
        compress(zoo.detector(), keep=1, data=normal(300, 8, 6, 6), precision=["float16"])
    assert caught.value.results[0].report["after"]["relative_error"] < 0.02


@pytest.mark.parametrize("output", ["logits", "embedding"])
def test_unused_classes_and_idle_features_may_go_flat(spoil, output):
    is_used = np.arange(20) < 5
    model = build(
        f"g (float[N, 32] x) => (float[N, 20] {output}) {{ {output} = MatMul(x, v) }}",
        v=normal(32, 20) * np.where(is_used, 1, 0.01).astype("f4"),
    )
    spoil(lambda weight: weight * is_used.astype("f4"), "v")
    result = compress(model, keep=1, data=X, precision=["float16"])
    assert not zoo.run(result.model, {"x": X})[0][:, 5:].any()
    spoil(lambda weight: weight * (np.arange(20) > 0).astype("f4"), "v")
    with pytest.raises(CompressionFailed, match="has collapsed at 0"):
        compress(model, keep=1, data=X, precision=["float16"])


def test_max_drop_does_not_sacrifice_a_second_classifier():
    model = build(
        """g (float[N, 32] x) => (float[N, 4] logits, float[N, 4] other_logits) {
            a = MatMul(x, wa) logits = MatMul(a, va)
            b = MatMul(x, wb) t = Tanh(b) other_logits = MatMul(t, vb) }""",
        wa=normal(32, 1) @ normal(1, 48),
        va=normal(48, 4),
        wb=normal(32, 48) / 6,
        vb=normal(48, 4),
    )
    x = normal(3000, 32)
    small = compress(model, max_drop=3, data=x).model
    found, expected = (zoo.run(one, {"x": x})[1].argmax(1) for one in (small, model))
    assert (found != expected).mean() < 0.2
    assert zoo.parameters(small) < 0.7 * zoo.parameters(model)
