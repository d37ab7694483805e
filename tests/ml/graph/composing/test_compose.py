"""Merged graphs against their parts run in turn."""

import cProfile
import pstats
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

from ndspark.ml.graph import concat, join, merge, split
from ndspark.spark_ext.errors import UserError
from tests import outside
from tests.ml.graph.models import model, run

ROOT = Path(__file__).parents[4]
REFERENCE = ROOT / "jobs/demo/fashion_resnet14.onnx"
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def names(values):
    return [value.name for value in values]


def dims(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


NEG, ABS = model("[n] y = Neg(x)"), model("[n] y = Abs(x)")
SUB = model("y = Sub(a, b)", "float[N,3] a, float[N,3] b")
TWO = model("p = Neg(x)  q = Abs(x)", outputs="float[N,3] p, float[N,3] q")


def random_model(rng):
    """Return a model from x to y. All such models draw their inner names from one small pool."""
    opset = int(rng.choice([11, 13, 17, 18, 21]))
    pool = list(rng.permutation(["a", "b", "c", "a_1", "x_1", "y_1", "y_2"]))
    known, lines = ["x"], []
    for name in [*pool[: rng.integers(0, 5)], "y"]:
        u, v = known[-1], rng.choice(known)
        steps = [
            f"{name} = Sub({u}, {v})",
            f"{name} = Softmax({u})",
            f"{name} = local.f({u})",
            f"w{name} = Constant<value = float[3] {{{rng.random()}, 2, -1}}>() "
            f"{name} = Mul({u}, w{name})",
            f"m{name} = ReduceMax({u}) {name} = Add({v}, m{name})",
            f"k{name} = Constant<value = bool {{{rng.integers(2)}}}>() {name} = If(k{name}) <"
            f"then_branch = t () => (float[N,3] {pool[-1]}) {{ {pool[-1]} = Add({u}, {v}) }},"
            f"else_branch = e () => (float[N,3] {pool[-1]}) {{ {pool[-1]} = Neg({u}) }}>",
            f'n{name} = Constant<value = int64 {{2}}>() {name} = Loop(n{name}, "", {u}) <body = '
            f"l (int64 i, bool go, float[N,3] {pool[-2]}) => (bool on, float[N,3] {pool[-1]}) "
            f"{{ on = Identity(go) {pool[-1]} = Add({pool[-2]}, {v}) }}>",
        ]
        lines.append(steps[rng.integers(len(steps))])
        known.append(name)
    head = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    functions = (
        f"{head} f (x) => (y) {{ y = local.h(x) }} "
        f"{head} h (x) => (y) {{ y = {rng.choice(['Tanh', 'Sin', 'Relu'])}(x) }}"
    )
    return model("\n".join(lines), opset=opset, ir=int(rng.choice([8, 10])), more=functions)


@pytest.mark.parametrize("seed", range(40))
def test_the_whole_equals_its_parts_run_in_turn(seed):
    rng = np.random.default_rng(seed)
    parts = f, g, h = [random_model(rng) for _ in range(3)]
    before = [part.SerializeToString() for part in parts]

    def y(part, x):
        return run(part, x=x)["y"]

    cases = [
        (merge(merge(f, g), h), [y(h, y(g, y(f, X)))]),
        (merge(f, f), [y(f, y(f, X))]),
        (split(f, g, h), [y(g, y(f, X)), y(h, y(f, X))]),
        (join(f, g, SUB, [("y", "a")], [("y", "b")], share_inputs=["x"]), [y(f, X) - y(g, X)]),
    ]
    for whole, expected in cases:
        onnx.checker.check_model(whole, full_check=True)
        assert (names(whole.graph.input), whole.graph.output[0].name) == (["x"], "y")
        np.testing.assert_allclose(list(run(whole, x=X).values()), expected, rtol=1e-5, atol=1e-6)
    assert [part.SerializeToString() for part in parts] == before


@pytest.mark.parametrize("path", [REFERENCE, *outside.params("onnx/*.onnx")])
def test_real_exports_merge_with_a_newer_opset(path):
    export = onnx.load(path)
    weights = names(export.graph.initializer)
    feeds = {
        value.name: np.random.default_rng(0)
        .uniform(0, 4, [1 if isinstance(size, str) else size for size in dims(value)])
        .astype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
        for value in export.graph.input
        if value.name not in weights
    }
    child = model("y = Cast<to = 11>(x)", outputs="double[] y", opset=21, ir=10)
    child.graph.input[0].type.CopyFrom(export.graph.output[0].type)
    whole = merge(path, child)
    assert names(whole.graph.input) == list(feeds)
    (expected,) = run(export, **feeds).values()
    np.testing.assert_allclose(run(whole, **feeds)["y"], expected, rtol=1e-5, atol=1e-5)


def test_equal_names_draw_no_edge():
    child = model("z = Sub(x, y)", "float[N,3] x, float[N,3] y", "float[N,3] z")
    whole = merge(NEG, child, [("y", "x")])
    assert names(whole.graph.input) == ["x", "y"]
    np.testing.assert_array_equal(run(whole, x=X, y=X * 2)["z"], -X - X * 2)
    both = concat(NEG, ABS, complete=True)
    found = run(both, x=X, x_1=X * 2)
    np.testing.assert_array_equal([found["y"], found["y_1"]], [-X, abs(X * 2)])


def test_one_output_feeds_several_inputs_and_is_kept():
    add = model("y = Add(a, b)", "float[N,3] a, float[N,3] b")
    match = [("p", "a"), ("p", "b")]
    assert names(merge(TWO, add, match).graph.output) == ["q", "y"]
    found = run(merge(TWO, add, match, keep_outputs=["p"]), x=X)
    np.testing.assert_array_equal([found[name] for name in "pqy"], [-X, abs(X), -2 * X])
    found = run(merge(NEG, ABS, keep_outputs=["y"]), x=X)
    np.testing.assert_array_equal([found["y_1"], found["y"]], [-X, abs(X)])


def test_an_input_that_is_also_an_output():
    through = model("", outputs="float[N,3] x")
    np.testing.assert_array_equal(run(merge(through, NEG), x=X)["y"], -X)
    found = run(split(NEG, through, through), x=X)
    np.testing.assert_array_equal(list(found.values()), [-X, -X])


def test_join_finds_the_only_match_and_shares_inputs_of_two_names():
    index = model("i = ArgMax<axis = 1>(u)", "float[M,3] u", "int64[M,1] i")
    pick = model("y = GatherElements<axis = 1>(a, b)", "float[K,3] a, int64[K,1] b", "float[K,1] y")
    whole = join(NEG, index, pick, share_inputs=[("x", "u")])
    np.testing.assert_array_equal(run(whole, x=X)["y"], -X.max(1, keepdims=True))
    assert dims(whole.graph.output[0]) == ["N", 1]
    assert names(join(NEG, index, pick).graph.input) == ["x", "u"]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: merge(TWO, NEG), r"more than one match.*'p'.*'q'.*'x'"),
        (lambda: join(NEG, ABS, SUB), "more than one match"),
        (lambda: merge(NEG, model("y = Neg(x)", "double[N,3] x")), r"float32 .*float64 \[N, 3\]"),
        (lambda: merge(NEG, model("y = Neg(x)", "float[N,4] x")), r"\[N, 3\].*\[N, 4\]"),
        (lambda: merge(TWO, model("y = Neg(x)", "float[3] x")), r"no output fits.*\[N, 3\].*\[3\]"),
        (lambda: merge(NEG, ABS, [("yy", "x")]), "no output of the parent named 'yy'.*'y'"),
        (lambda: merge(TWO, NEG, [("p", "x"), ("q", "x")]), "matched twice"),
        (lambda: merge(NEG, ABS, ("yx",)), r"expected \[\(output, input\)"),
        (lambda: merge(NEG, ABS, []), "concat"),
        (lambda: merge(NEG, ABS, keep_outputs=["z"]), "output to keep"),
        (lambda: merge(NEG, model("y = Add(x, lost)")), "'lost'"),
        (lambda: merge(NEG, model("y = Nope(x)")), "Nope"),
        (lambda: merge(NEG, 3), "found int"),
        (lambda: concat(NEG, ABS, rename_nodes=False, complete=True), "two nodes are named 'n'"),
        (lambda: concat(model("y = Add(x, b)"), model("b = Neg(y)", "", "float[N,3] b")), "cycle"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(UserError, match=message):
        attempt()


IMAGE, ANY = "float[2,4,4,6] x", "float[?,?,?,?]"
SCALES = "s = Constant<value = float[4] {{1, 1, {}, 2.5}}>()"


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Softmax(x)"),
        (11, "y = Hardmax<axis = 2>(x)"),
        (9, "y = Clip<min = 0.1>(x)"),
        (9, SCALES.format(1.5) + "y = Upsample(x, s)"),
        (10, SCALES.format(0.6) + 'y = Resize<mode = "linear">(x, s)'),
        (10, SCALES.format(0.6) + "y = Resize(x, s)"),
        (13, "y, z = Split<axis = 1>(x)"),
        (11, "y = ReduceSum<axes = [1]>(x)"),
    ],
)
def test_old_operators_keep_their_meaning(opset, body):
    x = np.random.default_rng(0).normal(size=(2, 4, 4, 6)).astype(np.float32)
    old = model(body, IMAGE, f"{ANY} y", opset, ir=4)
    whole = merge(old, model("y = Neg(x)", f"{ANY} x", f"{ANY} y", opset=21, ir=10))
    assert (whole.ir_version, whole.opset_import[0].version) == (10, 21)
    np.testing.assert_allclose(run(whole, x=x)["y"], -run(old, x=x)["y"], atol=1e-6)


@pytest.mark.parametrize(
    ("opset", "body", "operator"),
    [
        (18, "y = GroupNormalization<num_groups = 2>(x, x, x)", "GroupNormalization"),
        (7, "y = BatchNormalization<spatial = 0>(x, x, x, x, x)", "BatchNormalization"),
    ],
)
def test_an_operator_that_cannot_be_converted_is_named(opset, body, operator):
    old = model(f"{body} r = Relu(x)", f"{ANY} x", f"{ANY} y", opset)
    with pytest.raises(UserError, match=f"the parent from opset {opset} to 21: its {operator} "):
        merge(old, model("y = Neg(x)", f"{ANY} x", f"{ANY} y", opset=21))


def test_other_domains_are_raised_or_refused():
    def custom(domain, operator, version, **attributes):
        part = model("y = Neg(x)")
        part.graph.node[0].CopyFrom(
            helper.make_node(operator, ["x"], ["y"], domain=domain, **attributes)
        )
        part.opset_import.add(domain=domain, version=version)
        return part

    scalers = [custom("ai.onnx.ml", "Scaler", v, scale=[2.0], offset=[0.0]) for v in (1, 3)]
    np.testing.assert_array_equal(run(merge(*scalers), x=X)["y"], X * 4)
    with pytest.raises(UserError, match="version 1 of acme, and its Twist"):
        merge(custom("acme", "Twist", 1), custom("acme", "Twist", 2))


def test_bare_graphs_and_the_newest_stamps_run():
    old = model("m = ReduceSum<axes = [1]>(x) y = Sub(x, m)", opset=12).graph
    for child in (ABS.graph, ABS, helper.make_model(ABS.graph)):
        found = run(merge(old, child), x=X)["y"]
        np.testing.assert_allclose(found, abs(X - X.sum(1, keepdims=True)), atol=1e-6)


def test_weights_listed_as_inputs_sparse_weights_and_stale_shapes():
    listed = model("y = Mul(x, w)", "float[N,3] x, float[3] w", opset=7, ir=3)
    listed.graph.initializer.append(numpy_helper.from_array(X[0], "w"))
    sparse = model("t = Add(x, w) y = Neg(t)", "float[-1,3] x")
    values, where = numpy_helper.from_array(X[0, :1], "w"), numpy_helper.from_array(np.array([2]))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(values, where, [3]))
    sparse.graph.value_info.append(helper.make_tensor_value_info("t", TensorProto.FLOAT, [1, 7]))
    whole = merge(merge(listed, listed), sparse)
    assert names(whole.graph.input) == ["x"]
    expected = -(X * X[0] * X[0] + [0, 0, X[0, 0]])
    np.testing.assert_allclose(run(whole, x=X)["y"], expected, rtol=1e-6)


def test_axes_share_a_name_only_through_a_link():
    both = concat(NEG, ABS)
    assert [dims(value) for value in both.graph.input] == [["N", 3], ["N_1", 3]]
    other = model("y = Sub(a, b)", "float[B,3] a, float[B,3] b", "float[B,3] y")
    assert [dims(v) for v in merge(NEG, other, {"y": "a"}).graph.input] == [["N", 3]] * 2
    fixed = model("y = Abs(x)", "float[1,3] x", "float[1,3] y")
    assert dims(merge(NEG, fixed).graph.input[0]) == [1, 3]


def test_concat_connects_inner_edges_and_dangling_names():
    first = model("t = Abs(x) y = Neg(t)")
    found = run(concat(first, SUB, edge_match=[("t", "a")], io_match=[("y", "b")]), x=X)
    np.testing.assert_array_equal(found["y"], 2 * abs(X))
    with pytest.raises(UserError, match=r"'t' \(float32 \[N, 3\]\).*int64"):
        concat(first, model("y = Neg(x)", "int64[N,3] x"), edge_match=[("t", "x")])

    tail = model("z = Add(t, late)", "", "float[N,3] z").graph
    partial = concat(first, tail, rename_edges=True)
    assert names(partial.graph.input) == ["x"]
    with pytest.raises(UserError, match="'late'"):
        concat(first, tail, complete=True)
    whole = concat(partial, model("late = Neg(u)", "float[N,3] u", ""), complete=True)
    np.testing.assert_array_equal(run(whole, x=X, u=X)["z"], abs(X) - X)


def test_concat_renames_as_told():
    first, second = (
        model("[n] t = Abs(x) y = Neg(t)"),
        model("[n] s = Abs(u) y = Neg(s)", "float[3] u", "float[3] y"),
    )

    def seen(**style):
        graph = concat(first, second, **style).graph
        nodes = [node.name for node in graph.node if node.name]
        return nodes, names(graph.input), [node.output[0] for node in graph.node]

    assert seen() == (["n", "n_1"], ["x", "u"], ["t", "y", "s", "y_1"])
    assert seen(rename_nodes=False)[0] == ["n", "n"]
    assert seen(rename_io=True)[1:] == (["x_1", "u_2"], ["t", "y_1", "s", "y_2"])
    assert seen(rename_edges=True)[1:] == (["x", "u"], ["t_1", "y", "s_2", "y_1"])


def test_deep_graphs_take_linear_work():
    def calls(depth):
        body = " ".join(f"[n{i}] v{i + 1} = Neg(v{i})" for i in range(depth))
        chain = model(body, "float[3] v0", f"float[3] v{depth}")
        with cProfile.Profile() as profile:
            whole = merge(chain, chain)
        assert len(whole.graph.node) == 2 * depth
        return pstats.Stats(profile).total_calls

    assert calls(5000) < 11 * calls(500)


def test_scikit_learns_maps_pass_through():
    head = '<ir_version: 8, opset_import: ["": 12, "ai.onnx.ml": 1]> g '
    classifier = onnx.parser.parse_model(f"""{head}
        (float[N,3] x) => (float[N,3] s, seq(map(int64, float)) odds)
        {{ s = Softmax(x) odds = ai.onnx.ml.ZipMap<classlabels_int64s = [4,5,6]>(s) }}""")
    negate = model("y = Neg(x)")
    whole = merge(merge(negate, classifier), negate)
    assert whole.graph.output[0] == classifier.graph.output[1]
    expected = ort.InferenceSession(classifier.SerializeToString()).run(None, {"x": -X})
    odds, y = ort.InferenceSession(whole.SerializeToString()).run(None, {"x": X})
    assert odds == expected[1]
    np.testing.assert_array_equal(y, -expected[0])
    with pytest.raises(UserError, match=r"'odds' \(maps\).*float32 \[N, 3\]"):
        merge(classifier, negate, [("odds", "x")])
