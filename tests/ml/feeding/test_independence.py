"""Rows that affect each other are run one by one, and all others stay in batches."""

import json
import pickle

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.independence import (
    NOISE_KEY,
    IndependenceCheck,
    RoundingBehaviour,
    batch_noise,
)
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.running import runtime
from tests.ml.feeding import models
from tests.ml.feeding.models import parsed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)
X = (RNG.normal(size=(40, 3, 4)) * RNG.lognormal(0, 0.7, (40, 1, 1))).astype(np.float32)
HEAD = "(float[N,3,4] x) => (float[N,3,4] y) "


def score(model, rows, size=None, output="y", **options):
    """Return the outputs, and the most rows that one of them shared a run with."""
    feeder = Feeder(model, ["c"], **options)
    plan = pickle.loads(
        pickle.dumps(RowPlan.of(feeder, [output], RoundingBehaviour.of(model), size))
    )
    outputs, batches = plan.run(runtime.make_session(model), {"c": rows})
    return outputs[output], max(len(batch.rows) for batch in batches)


def run_each_alone(model, rows, copies=1):
    """Return each row's output from bare onnxruntime, in a batch of `copies` of that row."""
    session = runtime.make_session(model)
    return [session.run(None, {"x": np.stack([row] * copies)})[0][0] for row in rows]


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 0>(x)",
        "y = CumSum(x, zero)",
        "m = ReduceMean<axes = [0]>(x) y = Sub(x, m)",
        "m = ReduceMax(x) d = Mul(m, small) r = Round(x) y = Add(r, d)",  # it rounds, and leaks
    ],
)
@pytest.mark.parametrize("size", [None, 8])
def test_rows_that_leak_run_alone(body, size):
    model = parsed(f"{HEAD} {{ {body} }}", zero=0, small=np.float32(0.002))
    with pytest.warns(UserWarning, match="each row runs alone"):
        outputs, largest_batch = score(model, X, size)
    np.testing.assert_array_equal(outputs, run_each_alone(model, X))
    assert largest_batch == 1


def test_a_leak_is_found_after_equal_rows_and_in_a_fixed_batch():
    rows = np.concatenate([X[:1].repeat(24, 0), X])
    for batch, copies in (("N", 1), ("4", 4)):
        model = parsed(HEAD.replace("N", batch) + "{ m = ReduceMax<axes = [0]>(x) y = Sub(x, m) }")
        with pytest.warns(UserWarning, match="each row runs alone"):
            outputs, _ = score(model, rows, 4)
        np.testing.assert_array_equal(outputs, run_each_alone(model, rows, copies))


IGNORES_MASK = "all = GreaterOrEqual(attention_mask, attention_mask) real = Cast<to = 1>(all)"


@pytest.mark.parametrize("size", [None, 8])
def test_a_model_that_ignores_its_mask_gets_no_padding(size):
    texts = models.sentences(60)
    model = models.text("embed", weight=IGNORES_MASK)
    outputs, largest_batch = score(model, texts, size, output="embedding")
    expected = [models.TABLE[models.ids(text)].mean(0) for text in texts]
    np.testing.assert_allclose(outputs, expected, atol=1e-6)
    assert largest_batch > 1


def test_padding_for_an_accelerator_is_checked():
    texts = models.sentences(30)
    model = models.text("embed", weight=IGNORES_MASK)
    plan = RowPlan.of(Feeder(model, ["c"]), ["embedding"], RoundingBehaviour.of(model), 8)
    plan.use_accelerator()
    with pytest.warns(UserWarning, match="other outputs in a batch than alone"):
        outputs, _ = plan.run(runtime.make_session(model), {"c": texts})
    expected = [models.TABLE[models.ids(text)].mean(0) for text in texts]
    np.testing.assert_allclose(outputs["embedding"], expected, atol=1e-6)


def test_a_preprocessing_graph_may_not_leak_either():
    pre = parsed(HEAD + "{ m = ReduceMax(x) y = Div(x, m) }")
    with pytest.warns(UserWarning, match="the preprocessing graph may let rows"):
        outputs, largest_batch = score(parsed(HEAD + "{ y = Neg(x) }"), X, pre=pre)
    np.testing.assert_allclose(outputs, -X / X.max((1, 2), keepdims=True), rtol=1e-6)
    assert largest_batch == len(X)


def test_a_sequence_of_one_step_keeps_its_axis_when_time_comes_first():
    model = parsed("(float[T,4] x) => (float[T,4] y) { y = CumSum(x, zero) }", zero=0)
    rows = [X[i, :steps] for i, steps in enumerate([1, 1, 3, 1])]
    for outputs, row in zip(score(model, rows)[0], rows, strict=True):
        np.testing.assert_array_equal(outputs, row.cumsum(0), strict=True)


@pytest.fixture
def dynamic(tmp_path):
    weights = {"w": RNG.normal(size=(4, 32)), "v": RNG.normal(size=(32, 4))}
    model = parsed(
        HEAD + "{ a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }",
        **{name: value.astype(np.float32) for name, value in weights.items()},
    )
    quantization.quantize_dynamic(model, tmp_path / "int8.onnx")
    return onnx.load(tmp_path / "int8.onnx")


@pytest.mark.parametrize("size", [None, 8])
def test_dynamic_quantisation_runs_alone_whatever_its_declared_noise(dynamic, size):
    session = runtime.make_session(dynamic)
    noise = batch_noise(
        lambda feeds: {"y": session.run(None, feeds)[0]}, Feeder(dynamic, ["x"]), {"x": X[:8]}
    )
    assert 1e-3 < noise < 0.5
    dynamic.metadata_props.add(key=NOISE_KEY, value=json.dumps({"version": 1, "relative": noise}))
    assert RoundingBehaviour.of(dynamic).noise == noise
    with pytest.warns(UserWarning, match="DynamicQuantizeLinear.*each row runs alone"):
        outputs, _ = score(dynamic, X, size)
    np.testing.assert_array_equal(outputs, run_each_alone(dynamic, X))


def test_roundings_that_flip_with_the_batchs_shape_are_no_leak():
    def run(feeds):  # Its results shift with the batch's size, as a kernel's last bit might.
        return {"y": np.round(20 * feeds["x"] + 0.02 * len(feeds["x"])) / 20}

    feeder = Feeder(parsed(HEAD + "{ y = Neg(x) }"), ["x"])
    batch = feeder.batches({"x": X}, 8)[0]
    check = IndependenceCheck(run, feeder.outputs, batch, run(batch.feeds))
    assert check.are_independent(range(8), RoundingBehaviour(rounds=True))
    assert not check.are_independent(range(8), RoundingBehaviour(rounds=False))


def test_nan_and_outputs_near_zero_raise_no_alarm():
    w = RNG.normal(size=(512, 1)).astype(np.float32)
    rows = RNG.normal(size=(9, 512)).astype(np.float32)
    rows[0] -= (rows[0] @ w) * w[:, 0] / (w**2).sum()
    rows[-1] = np.nan
    model = parsed("(float[N,512] x) => (float[N,1] y) { y = MatMul(x, w) }", w=w)
    assert score(model, rows)[1] == 9
