"""Feed-forward neurons, what a cut returns and leaves alone, and each reason to leave a layer."""

import pickle

import numpy as np
import onnx_ir as ir
import pytest

from ndspark.compress.graph.structure import cut_units, find_units
from tests.compress.graph.structure.graphs import assert_same, build, check, probe, zeroed


def block(middle, wide=12, narrow=12, opset=17, **constants):
    text = f"""g (float[N, S, 8] x) => (float[N, S, 4] y)
        {{ h = MatMul(x, up) {middle} y = MatMul(a, down) }}"""
    return build(text, opset, up=(8, wide), down=(narrow, 4), **constants)


@pytest.mark.parametrize(
    ("opset", "middle", "constants"),
    [
        (7, "g, u = Split<axis=2>(h)", {}),
        (11, "g, u = Split<axis=-1, split=[6, 6]>(h)", {}),
        (13, "g, u = Split<axis=-1>(h, halves)", {"halves": [6, 6]}),
        (18, "g, u = Split<axis=-1, num_outputs=2>(h)", {}),
        (
            9,
            """g = Slice<starts=[0], ends=[6], axes=[2]>(h)
               u = Slice<starts=[-6], ends=[99], axes=[2]>(h)""",
            {},
        ),
        (
            17,
            """s = Shape<start=-1>(h) half = Div(s, two)
               g = Slice(h, zero, half, two) u = Slice(h, half, s, two)""",
            {"zero": [0], "two": [2]},
        ),
        (
            17,
            "g = Slice(h, zero, end, two, two) u = Slice(h, one, end, two, two)",
            {"zero": [0], "one": [1], "two": [2], "end": [2**63 - 1]},
        ),
        (
            17,
            "g = Slice(h, first, half, axes) u = Slice(h, second, end, axes)",
            {
                name: np.int32(values)
                for name, values in {
                    "first": [0, 0],
                    "half": [999, 6],
                    "second": [0, 6],
                    "end": [999, 12],
                    "axes": [1, 2],
                }.items()
            },
        ),
        (
            17,
            "r = Reshape(h, to) g = Gather<axis=2>(r, zero) u = Gather<axis=2>(r, one)",
            {"to": [0, 0, 2, 6], "zero": 0, "one": 1},
        ),
    ],
)
def test_a_fused_gate_and_its_value_are_one_neuron(opset, middle, constants):
    model = block(f"{middle} t = Sigmoid(g) a = Mul(t, u)", 12, 6, opset, **constants)
    assert check(model)[0] == [("neurons", 6)]


@pytest.mark.parametrize("kind", ["float", "float16", "double"])
def test_links_and_constants_of_a_gated_block(kind):
    model = build(
        f"""g ({kind}[N, 8] x) => ({kind}[N, 4] y) {{
            g = Gemm<transB=1>(x, gate, b) t = Transpose(up) u = MatMul(x, t)
            s = Sigmoid(g) a = Mul(s, u) y = Gemm(a, down, c) }}""",
        dtype={"float": np.float32, "float16": np.float16, "double": np.float64}[kind],
        gate=(6, 8),
        b=(6,),
        up=(6, 8),
        down=(6, 4),
        c=(4,),
    )
    check(model)
    (units,), _ = pickle.loads(pickle.dumps(find_units(model, probe(model))))
    assert [link[:3] for link in units.writers] == [("g", "x", "gate"), ("u", "x", "up")]
    assert [link[:3] for link in units.readers] == [("y", "a", "down")]
    assert units.readers[0].positions.tolist() == [[0], [1], [2], [3], [4], [5]]
    assert {name: axis for name, axis, _ in units.constants} == dict.fromkeys(
        ["gate", "b", "up", "down"], 0
    )
    before, clone = ir.to_proto(model), model.clone()
    kept = cut_units(clone, {units: np.array([1, 4])})
    assert {name: axes[0].tolist() for name, axes in kept.items()} == {
        name: [1, 4] for name in ("gate", "b", "up", "down")
    }
    assert clone.graph.initializers["up"].const_value.shape == (2, 8)
    assert ir.to_proto(model) == before


def test_a_size_that_is_read_as_a_number_keeps_its_value():
    middle = "s = Shape(h) n = Gather(s, two) f = Cast<to=1>(n) a = Div(h, f)"
    assert check(block(middle, two=2))[0] == [("neurons", 12)]


def chain(second, **constants):
    return build(
        f"""g (float[N, 6] x) => (float[N, 6] y) {{
            h = Gemm(x, w1, b) a = Relu(h) m = MatMul(a, w2) n = Softmax(m)
            i = Gemm(n, {second[0]}, b) c = Relu(i) o = MatMul(c, {second[1]}) y = Softmax(o) }}""",
        **dict.fromkeys(["w1", "w2", *second], (6, 6)),
        b=(6,),
        **constants,
    )


def test_layers_that_share_their_weights_lose_the_same_neurons():
    model = chain(["w1", "w2"])
    assert check(model)[0] == [("neurons", 6)]
    (units,), _ = find_units(model, probe(model))
    assert set(cut_units(model, {units: np.arange(2)})) == set(model.graph.initializers)


def test_a_shared_bias_ties_nothing_and_sets_can_be_cut_in_turn():
    model = chain(["w3", "w4"])
    assert check(model)[0] == [("neurons", 6)] * 2
    first, second = find_units(model, probe(model))[0]
    keep = {first: np.array([0, 3]), second: np.array([1, 2, 5])}
    expected = zeroed(model, keep)
    assert set(cut_units(model, {first: keep[first]})) == {"w1", "b/cut", "w2"}
    assert set(cut_units(model, {second: keep[second]})) == {"w3", "b", "w4"}
    assert_same(model, expected)
    with pytest.raises(ValueError, match="has 2 positions, expected 6: the model has changed"):
        cut_units(model, {first: np.array([0])})


@pytest.mark.parametrize("indices", [[], [12], [-1], [True] * 12])
def test_bad_indices_are_refused(indices):
    model = block("a = Relu(h)")
    (units,), _ = find_units(model, probe(model))
    with pytest.raises(ValueError, match="expected at least one index from 0 to 11"):
        cut_units(model, {units: np.array(indices)})


BRANCH = "g () => (float[N, S, 12] {0}) {{ {0} = {1}(h) }}"


@pytest.mark.parametrize(
    ("middle", "constants", "reason"),
    [
        ("a = Softmax(h)", {}, "Softmax 'a' mixes them"),
        ("a = LayerNormalization(h, w)", {"w": (12,)}, "LayerNormalization 'a' mixes them"),
        ("m = ReduceMax<axes=[-1]>(h) a = Sub(h, m)", {}, "ReduceMax 'm' mixes them"),
        ("a = CumSum(h, two)", {"two": 2}, "CumSum 'a' mixes them"),
        ("a = Pad(h, shift)", {"shift": [0, 0, 1, 0, 0, -1]}, "Pad 'a' mixes them"),
        (
            "a = Slice(h, last, end, last, last)",
            {"last": [-1], "end": [-99]},
            "Slice 'a' mixes them",
        ),
        (
            "a = Gather<axis=2>(h, i)",
            {"i": list(range(12))[::-1]},
            "Gather 'a' picks them by number",
        ),
        ("a, i = TopK(h, k)", {"k": [12]}, "they cannot be followed through TopK 'a'"),
        ("a = Squeeze(h)", {}, "they cannot be followed through Squeeze 'a'"),
        (
            "n = Size(h) f = Cast<to=1>(n) a = Div(h, f)",
            {},
            "they cannot be followed through Size 'n'",
        ),
        (
            "p = Pad(x, more) a = Add(h, p)",
            {"more": [0, 0, 0, 0, 0, 4]},
            "Add 'a' ties them to 'p', which cannot be cut",
        ),
        (
            "m = ReduceL1<keepdims=0>(up) a = Mul(h, m)",
            {},
            "ReduceL1 'm' also uses the weight 'up'",
        ),
        (
            f"""c = If<then_branch={BRANCH.format("t", "Relu")},
                       else_branch={BRANCH.format("e", "Neg")}>(flag)
                m = ReduceMax(c) a = Add(h, m)""",
            {"flag": True},
            "a branch or loop of the graph uses 'h'",
        ),
    ],
)
def test_neurons_are_left_with_the_reason(middle, constants, reason):
    found, left = check(block(middle, **constants), seeds=())
    assert (found, left) == ([], {"h": reason, "y": "they are part of the output 'y'"})


def test_only_the_part_that_is_mixed_stays():
    middle = "p, q = Split<axis=2>(h, parts) s = Softmax(p) a = Concat<axis=2>(s, q)"
    assert check(block(middle, parts=[5, 7]))[0] == [("neurons", 7)]


def test_mixing_along_another_axis_is_no_obstacle():
    middle = "s = Softmax<axis=1>(h) m = ReduceMean<axes=[1]>(s) c = CumSum(h, one) a = Mul(c, m)"
    assert check(block(middle, one=1))[0] == [("neurons", 12)]
    assert check(block("a = Softmax<axis=1>(h)", opset=11))[0] == []  # then, all axes from 1 on
