"""What a graph shows of its rows, against onnxruntime on each row alone."""

import numpy as np
import pytest

from ndspark import UserError
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.independence import RoundingBehaviour
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.running import runtime
from tests.ml.feeding.models import parsed

pytestmark = pytest.mark.filterwarnings("ignore:.*each row runs alone")
RNG = np.random.default_rng(0)
X = RNG.uniform(size=(12, 3, 4)).astype(np.float32)
X[5] *= 100
FLOATS = {"w": (4, 4), "lw": (1, 12, 4), "lr": (1, 12, 3), "three": (3,), "kernel": (3, 3, 1)}
WEIGHTS = {name: RNG.uniform(size=shape).astype(np.float32) for name, shape in FLOATS.items()} | {
    "two": np.float32(2),
    "s0": 0,
    "s1": 1,
    "zero": [0],
    "one": [1],
    "pair": [2],
    "last": [-1],
    "far": [-9999],
    "flat": [-1, 4],
    "cube": [-1, 3, 4],
    "by_step": [3, -1, 4],
    "shift": [1, 0, 0, -1, 0, 0],
    "twelve": 12,
}
COUNT = "n = Shape<end = 1>(x) count = Squeeze(n) numbers = Range(s0, count, s1) "
LSTM = "o = LSTM<hidden_size = 3>(x, lw, lr) "
BRANCHES = """y = If(flag) <then_branch = a () => (float[] p) { p = Neg(x) },
    else_branch = b () => (float[] q) { q = Relu(x) }>"""
SCAN = """s = ReduceSum<keepdims = 0>(x, %s) total, y = Scan(s, x) <num_scan_inputs = 1,
    scan_input_axes = [%d], scan_output_axes = [%d], body = b (float[] a, float[] e)
    => (float[] c, float[] d) { c = Add(a, e) d = Identity(c) }>"""
LOOP = """y = Loop(twelve, , x) <body = b (int64 i, bool go, float[] a) => (bool on, float[] c)
    { on = Identity(go) c = %s(a) }>"""


def score(model, cells):
    """Return the outputs, and the most rows that shared a run, with no check on real rows."""
    feeder = Feeder(model, list(cells))
    plan = RowPlan.of(feeder, list(feeder.results), RoundingBehaviour.of(model), None)
    plan.runner._choose_rows_to_check = lambda batch: []
    outputs, batches = plan.run(runtime.make_session(model), cells)
    return outputs, max(len(batch.rows) for batch in batches)


def assert_as_if_alone(body, signature="N,3,4", axis=0, copies=1):
    """Return the most rows that shared a run. The output's first axis of `copies` has the rows."""
    model = parsed(f"(float[{signature}] x) => (float[] y) {{ {body} }}", **WEIGHTS)
    outputs, largest_batch = score(model, {"x": X})
    session = runtime.make_session(model)
    for found, row in zip(outputs["y"], X, strict=True):
        (alone,) = session.run(None, {"x": np.stack([row] * copies, axis)})
        expected = alone.take(0, alone.shape.index(copies))
        np.testing.assert_allclose(np.ravel(found), expected.ravel(), rtol=1e-5, atol=1e-6)
    return largest_batch


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMax(x) s = Max(m, two) y = Div(x, s)",
        "m = ReduceMean<axes = [-3]>(x) y = Sub(x, m)",
        "y, a, b = BatchNormalization<training_mode = 1>(x, three, three, three, three)",
        "y = Slice(x, last, far, zero, last)",
        "y = Pad(x, shift)",
        "y = LpNormalization<axis = 0>(x)",
        "y = LayerNormalization<axis = 0>(x, two)",
        "y = MeanVarianceNormalization<axes = [0, 2]>(x)",
        "r = Reshape(x, flat) s = Softmax<axis = 0>(r) y = Reshape(s, cube)",
        "r = Reshape(x, by_step) y = Transpose<perm = [1, 0, 2]>(r)",
        "f = Flatten(x) t = Transpose(f) g = MatMul(f, t) y = MatMul(g, f)",
        'g = Einsum<equation = "abc,dbc->ad">(x, x) y = Einsum<equation = "ad,dbc->abc">(g, x)',
        "f = Gather(x, zero) y = Add(x, f)",
        "q, scale, offset = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, offset)",
        COUNT + "f = Cast<to = 1>(count) y = Min(x, f)",
        COUNT + "back = Neg(numbers) y = Gather(x, back)",
        "m = ReduceMax<keepdims = 0>(x) flag = Greater(m, two) " + BRANCHES,
        COUNT + "flag = Equal(count, s1) " + BRANCHES,
        "best = ArgMax<axis = 1, keepdims = 0>(x) m = SoftmaxCrossEntropyLoss(x, best) "
        "y = Mul(x, m)",
        SCAN % ("zero", 0, 0),
        LOOP % "Softmax<axis = 0>",
    ],
)
def test_rows_that_may_mix_run_alone(body):
    assert assert_as_if_alone(body) == 1


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMax<axes = [1, 2]>(x) y = Div(x, m)",
        "c = Conv(x, kernel) y = BatchNormalization(c, three, three, three, three)",
        "r = Reshape(x, flat) g = Gemm(r, w) y = Reshape(g, cube)",
        "t = Transpose<perm = [1, 0, 2]>(x) r = Reshape(t, flat) s = Softmax(r) "
        "u = Reshape(s, by_step) y = Transpose<perm = [1, 0, 2]>(u)",
        "t = Transpose<perm = [0, 2, 1]>(x) a = MatMul(x, t) s = Softmax(a) y = MatMul(s, x)",
        'y = Einsum<equation = "...i,ij">(x, w)',
        "t = Transpose<perm = [1, 0, 2]>(x) o, h = LSTM<hidden_size = 3>(t, lw, lr) "
        "y = Squeeze(h, zero)",
        "s = Shape(x) e = Expand(two, s) y = Concat<axis = 1>(e, x)",
        COUNT + "f = Reshape(x, last) starts = Mul(numbers, twelve) r = Flatten(x) "
        "best = ArgMax<axis = 1, keepdims = 0>(r) at = Add(starts, best) y = Gather(f, at)",
        COUNT + "r = Flatten(x) best = ArgMax<axis = 1>(r) own = Unsqueeze(numbers, one) "
        "at = Concat<axis = 1>(own, best) y = GatherND(r, at)",
        "width = Shape<start = 2>(x) flag = Equal(width, one) " + BRANCHES,
        "n = Shape<end = 1>(x) lengths = Expand(pair, n) "
        "y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, lengths)",
        "best = ArgMax<axis = 1, keepdims = 0>(x) "
        'y = SoftmaxCrossEntropyLoss<reduction = "none">(x, best)',
        SCAN % ("one", 1, 1),
        LOOP % "Softmax",
    ],
)
def test_rows_that_stay_apart_share_a_batch(body):
    assert assert_as_if_alone(body) == len(X)


@pytest.mark.parametrize("signature", ["N,T,4", ""])
def test_a_graph_that_takes_only_the_real_sizes_shares_a_batch(signature):
    assert assert_as_if_alone("r = Reshape(x, cube) y = Add(r, x)", signature) == len(X)


@pytest.mark.parametrize(
    ("signature", "copies", "largest_batch"),
    [
        ("seq,batch,4", 1, 12),
        ("T,N,4", 1, 12),
        ("?,?,4", 1, 12),
        ("a,c,4", 1, 12),
        ("3,?,4", 1, 12),
        ("?,1,4", 1, 1),
        ("3,5,4", 5, 5),
    ],
)
@pytest.mark.parametrize(
    "end", ["y = Squeeze(o, one)", "y = ReduceMax<axes = [0, 1], keepdims = 0>(o)"]
)
def test_a_sequence_first_model_takes_rows_on_its_batch_axis(signature, copies, largest_batch, end):
    assert assert_as_if_alone(LSTM + end, signature, 1, copies) == largest_batch


@pytest.mark.parametrize(("signature", "axis"), [("N,B,4", 1), ("B,N,4", 0)])
def test_b_counts_rows_where_n_counts_steps(signature, axis):
    assert_as_if_alone("y = CumSum(x, s0)", signature, axis)


def test_a_sequence_first_model_whose_rows_mix_runs_them_alone():
    body = LSTM + "s = Squeeze(o, one) m = ReduceMax(s) y = Div(s, m)"
    assert assert_as_if_alone(body, "?,?,4", axis=1) == 1


def test_a_fixed_batch_may_come_out_on_another_axis():
    model = parsed("(float[4,4] x) => (float[4,4] y) { y = Transpose(x) }")
    np.testing.assert_array_equal(score(model, {"x": X[:, 0]})[0]["y"], X[:, 0])


@pytest.mark.parametrize("batch", ["N", "?"])
def test_a_first_state_has_its_rows_on_the_second_axis(batch):
    model = parsed(
        f"""(float[{batch},3,4] x, float[2,{batch},3] h) => (float[] y) {{
        t = Transpose<perm = [1, 0, 2]>(x)
        o, s = RNN<hidden_size = 3, direction = "bidirectional">(t, w, r, , , h)
        y = Transpose<perm = [1, 0, 2]>(s) }}""",
        w=RNG.normal(size=(2, 3, 4)).astype(np.float32),
        r=RNG.normal(size=(2, 3, 3)).astype(np.float32),
    )
    states = RNG.normal(size=(12, 2, 3)).astype(np.float32)
    outputs, largest_batch = score(model, {"x": X, "h": states})
    session = runtime.make_session(model)
    for found, row, state in zip(outputs["y"], X, states, strict=True):
        (alone,) = session.run(None, {"x": row[None], "h": state[:, None]})
        np.testing.assert_allclose(found, alone[0], atol=1e-4)
    assert largest_batch == len(X)


def test_a_batch_axis_that_cannot_be_told_is_refused_unless_cells_fill_the_input():
    model = parsed("(float[?,?,4] x) => (float[?,?,4] y) { y = CumSum(x, s0) }", s0=0)
    with pytest.raises(UserError, match=r"which axis.*named 'batch'"):
        score(model, {"x": X})
    whole = X[:, :, None]
    np.testing.assert_allclose(score(model, {"x": whole})[0]["y"], whole.cumsum(1), rtol=1e-6)


@pytest.mark.parametrize("signature", [f"{2**44},4", f"{2**21},4", f"{2**20},L"])
def test_a_fixed_batch_too_large_to_fill_is_refused(signature):
    model = parsed(f"(float[{signature}] x) => (float[] y) {{ y = Neg(x) }}")
    with pytest.raises(UserError, match="the limit for a batch"):
        score(model, {"x": np.ones((3, 1000 if "L" in signature else 4), np.float32)})
