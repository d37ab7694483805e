"""Residual branches: finding them, and dropping them with or without a cut before."""

import pickle

import numpy as np
import pytest

from ndspark.compress.graph.structure import cut_units, drop_branch, find_branches, find_units
from tests.compress.graph.structure.graphs import assert_same, build, choose, probe, zero, zeroed

WEIGHTS = {"up1": (6, 8), "down1": (8, 6), "up2": (6, 8), "down2": (8, 6), "side": (6, 6)}


def model_of(body, **constants):
    text = f"g (float[N, S, 6] x) => (float[N, S, 6] y) {{ {body} }}"
    return build(text, **WEIGHTS, **constants)


def block(n, source):
    return f"h{n} = MatMul({source}, up{n}) a{n} = Relu(h{n}) o{n} = MatMul(a{n}, down{n}) "


FIRST, SECOND = ("h1", "o1"), ("h2", "o2")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            f"{block(1, 'x')} r = Add(o1, x) {block(2, 'r')} y = Sum(r, o2)",
            [("r", "x", "o1", FIRST), ("y", "r", "o2", SECOND)],
        ),
        (f"s = MatMul(x, side) {block(1, 'x')} y = Add(s, o1)", [("y", "s", "o1", FIRST)]),
        (
            f"n = Softmax(x) {block(1, 'n')} {block(2, 'n')} r = Add(x, o1) y = Add(o2, r)",
            [("r", "x", "o1", FIRST), ("y", "r", "o2", SECOND)],
        ),
        (
            f"{block(1, 'x')} {block(2, 'x')} r = Add(o1, o2) y = Add(r, x)",
            [("y", "x", "r", FIRST + SECOND)],
        ),
        (
            f"""{block(1, "x")} h2 = MatMul(x, up2) g = Mul(a1, h2) o2 = MatMul(g, down2)
                r = Add(x, o2) y = Mul(r, o1)""",
            [("r", "x", "o2", SECOND)],
        ),
        (f"{block(1, 'x')} r = Add(x, o1) y = Mul(r, o1)", []),
        ("a = Relu(x) y = Add(x, a)", []),
        (f"{block(1, 'x')} m = ReduceMean<axes=[1]>(x) y = Add(m, o1)", []),
    ],
)
def test_branches_are_found(body, expected):
    model = model_of(body)
    found = pickle.loads(pickle.dumps(find_branches(model, probe(model))))
    assert [(one.result, one.skip, one.value, one.layers) for one in found] == expected


BORROWING = f"""{block(1, "x")} b = Add(o1, bias) r = Add(x, b) like = Shape(h1)
    h2 = MatMul(r, up2) f = Relu(h2) a2 = Reshape(f, like) o2 = MatMul(a2, down2)
    y = Add(r, o2)"""


@pytest.mark.parametrize("with_cut", [False, True])
@pytest.mark.parametrize("mean", [None, np.arange(6.0)])
def test_a_dropped_branch_equals_its_constant_though_it_lent_its_shape(mean, with_cut):
    bias = np.zeros(6, np.float32) if mean is None else mean.astype(np.float32)
    model = model_of(BORROWING, bias=bias)
    shapes = probe(model)
    keep = choose(find_units(model, shapes)[0], 1) if with_cut else {}
    assert len(keep) == (2 if with_cut else 0)
    first, _ = find_branches(model, shapes)
    expected = zeroed(model, keep)
    zero(expected, "down1", 0, np.arange(8))
    cut_units(model, keep)
    drop_branch(model, first, mean)
    assert_same(model, expected)
    assert not {"up1", "down1", "bias"} & set(model.graph.initializers)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_branch_inside_another_can_be_dropped_in_any_order(order):
    model = model_of(f"{block(1, 'x')} {block(2, 'o1')} r = Add(o1, o2) y = Add(x, r)")
    found = find_branches(model, probe(model))
    for index in order:
        drop_branch(model, found[index], None)
    assert_same(model, model_of("y = Identity(x)"))
    assert (len(model.graph), len(model.graph.initializers)) == (1, 0)
