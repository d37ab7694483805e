"""A graph that computes only the first position gives the outputs of the one that computes all."""

import numpy as np
import onnx
import pytest

from ndspark.ml.graph.running import runtime
from ndspark.ml.graph.running.slice_pushdown import push_slices_down
from tests.ml.feeding.models import parsed

WEIGHTS = {
    name: np.random.default_rng(ord(name)).normal(size=(6, 6)).astype("f4") for name in "qkvof"
}
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "gain": np.linspace(0.5, 2, 6, dtype="f4"),
    "heads": [0, 0, 2, 3],
    "joined": [0, 0, 6],
}
BLOCK = """
    qs = MatMul(x, q)  qh = Reshape(qs, heads)  qt = Transpose<perm = [0,2,1,3]>(qh)
    ks = MatMul(x, k)  kh = Reshape(ks, heads)  kt = Transpose<perm = [0,2,3,1]>(kh)
    vs = MatMul(x, v)  vh = Reshape(vs, heads)  vt = Transpose<perm = [0,2,1,3]>(vh)
    scores = MatMul(qt, kt)  shares = Softmax(scores)  mixed = MatMul(shares, vt)
    back = Transpose<perm = [0,2,1,3]>(mixed)  flat = Reshape(back, joined)
    projected = MatMul(flat, o)  summed = Add(projected, x)
    normal = LayerNormalization(summed, gain)  hidden = MatMul(normal, f)
"""

# The first steps treat each position alone, and the others mix positions or move them.
STEPS = [
    "{y} = MatMul({x}, q)",
    "{y} = Tanh({x})",
    "{y} = Add({x}, {other})",
    "{y} = Mul(gain, {x})",
    "{y} = LayerNormalization({x}, gain)",
    "{y} = Softmax({x})",
    "{y}m = ReduceMean<axes = [-1]>({x}) {y} = Sub({x}, {y}m)",
    "{y}h = Reshape({x}, heads) {y}s = Softmax({y}h) {y} = Reshape({y}s, joined)",
    "{y}m = ReduceMean<axes = [1]>({x}) {y} = Sub({x}, {y}m)",
    "{y} = Softmax<axis = 1>({x})",
    "{y} = CumSum<reverse = 1>({x}, one)",
    "{y}t = Transpose<perm = [0,2,1]>({x}) {y}s = Softmax({y}t) "
    "{y} = Transpose<perm = [0,2,1]>({y}s)",
    "{y}t = Transpose<perm = [0,2,1]>({x}) {y}p = MatMul(k, {y}t) "
    "{y} = Transpose<perm = [0,2,1]>({y}p)",
    "{y}t = Transpose<perm = [0,2,1]>({x}) {y}s = Shape({x}) {y} = Reshape({y}t, {y}s)",
]


def model_of(nodes, outputs="float[N,6] y"):
    return parsed(f"(float[N,T,6] x) => ({outputs}) {{ {nodes} }}", **WEIGHTS, **CONSTANTS)


def assert_same_outputs(model, rewritten):
    sessions = [runtime.make_session(one, threads=1) for one in (model, rewritten)]
    for shape in [(3, 5, 6), (1, 1, 6)]:
        feeds = {"x": np.random.default_rng(1).normal(size=shape).astype("f4")}
        for expected, found in zip(*(s.run(None, feeds) for s in sessions), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_of_a_block_only_the_keys_and_values_are_computed_for_every_token():
    model = model_of(BLOCK + "y = Gather<axis = -2>(hidden, zero)")
    rewritten = push_slices_down(model)
    assert_same_outputs(model, rewritten)
    rewritten.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("qs", "ks", "hidden"))
    outputs = runtime.make_session(rewritten).run(None, {"x": np.ones((3, 5, 6), "f4")})
    assert [output.shape[1] for output in outputs[1:]] == [1, 5, 1]


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ("y = Gather<axis = 1>(hidden, one)", "float[N,6] y"),
        ("y = Gather<axis = 2>(hidden, zero)", "float[N,T] y"),
        ("y = Gather<axis = 1>(hidden, zero)", "float[N,6] y, float[N,T,6] hidden"),
        ("y = Gather<axis = 1>(hidden, zero) z = Shape(hidden)", "float[N,6] y, int64[3] z"),
        (
            """y = Gather<axis = 1>(hidden, zero)  yes = Equal(one, one)
            z = If(yes) <then_branch = a () => (float[N,T,6] t) { t = Neg(hidden) },
                         else_branch = b () => (float[N,T,6] e) { e = Abs(hidden) }>""",
            "float[N,6] y, float[N,T,6] z",
        ),
    ],
)
def test_a_graph_that_reads_other_positions_stays_as_it_is(nodes, outputs):
    model = model_of(BLOCK + nodes, outputs)
    assert push_slices_down(model) is model


def test_random_graphs_keep_their_outputs():
    rng = np.random.default_rng(0)
    changed = 0
    for _ in range(120):
        names, nodes = ["x"], []
        for step in rng.choice(STEPS, 5):
            name = f"n{len(names)}"
            nodes.append(step.format(x=names[-1], other=rng.choice(names), y=name))
            names.append(name)
        nodes.append(f"last = MatMul({names[-1]}, o) y = Gather<axis = 1>(last, zero)")
        model = model_of("\n".join(nodes))
        rewritten = push_slices_down(model)
        changed += rewritten is not model
        assert_same_outputs(model, rewritten)
    assert changed > 60
