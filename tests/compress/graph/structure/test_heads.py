"""Attention heads, in each form that exporters write."""

import numpy as np
import pytest

from ndspark.compress.graph.structure import find_units
from tests.compress.graph.structure.graphs import build, check, probe

SIZES = "sx = Shape(x) n = Slice(sx, zero, one) s = Slice(sx, one, two)"
NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "four": [4], "end": [99]}
MERGE = "t = Transpose<perm=[0, 2, 1, 3]>(o) c = Reshape(t, flat)"


def model_of(body, opset=17, inputs="", width=24, **constants):
    """Wrap attention that goes from `x` to `c`. Heads have 4 values, and there are 6 by default."""
    text = f"""g (float[N, S, 8] x {inputs}) => (float[N, S, 8] y)
        {{ {SIZES} {body} y = MatMul(c, wo) }}"""
    weights = dict.fromkeys(("wq", "wk", "wv"), (8, 24))
    fixed = {"wo": (width, 8), "flat": [0, 0, width], "heads": [0, 0, 6, 4], "any": [0, 0, -1, 4]}
    return build(text, opset, **(weights | NUMBERS | fixed | constants))


def project(names="qkv", shape="heads"):
    return " ".join(
        f"""{n}0 = MatMul(x, w{n}) {n}1 = Reshape({n}0, {shape})
            {n} = Transpose<perm=[0, 2, 1, 3]>({n}1)"""
        for n in names
    )


def attend(q="q", k="k", v="v", bias="b = Identity(raw)"):
    return f"""kt = Transpose<perm=[0, 1, 3, 2]>({k}) raw = MatMul({q}, kt) {bias}
        p = Softmax<axis=3>(b) o = MatMul(p, {v}) {MERGE}"""


def repeat(name, times="three"):
    return f"""{name}u = Unsqueeze({name}, two) {name}s = Shape<end=2>({name})
        {name}z = Concat<axis=0>({name}s, {times}, s, four) {name}e = Expand({name}u, {name}z)
        {name}w = Concat<axis=0>(n, six, s, four) {name}r = Reshape({name}e, {name}w)"""


def rotate(name):
    return f"""{name}a = Slice({name}, zero, two, three) {name}b = Slice({name}, two, end, three)
        {name}n = Neg({name}b) {name}h = Concat<axis=3>({name}n, {name}a)
        {name}c = Mul({name}, cos) {name}i = Mul({name}h, sin) {name}r = Add({name}c, {name}i)"""


def transposed(source):
    return " ".join(f"{n} = Transpose<perm=[0, 2, 1, 3]>({n}{source})" for n in "qkv")


FORMS = {
    "constant shapes": (project() + attend(), {}),
    "heads given as -1": (project(shape="any") + attend(), {}),
    "shapes joined at run time": (
        "to = Concat<axis=0>(n, s, rest)" + project(shape="to") + attend(),
        {"rest": [6, 4]},
    ),
    "shapes of no plain form": (
        "j = Concat<axis=0>(n, s, rest) to = Max(j, lowest)" + project(shape="to") + attend(),
        {"rest": [-1, 4], "lowest": [-1]},
    ),
    "keys shaped like queries": (
        project("q") + "to = Shape(q1)" + project("kv", "to") + attend(),
        {},
    ),
    "fused, then split": (
        "f = MatMul(x, w) q0, k0, v0 = Split<axis=2>(f)"
        + " ".join(f"{n}1 = Reshape({n}0, heads)" for n in "qkv")
        + transposed("1")
        + attend(),
        {"w": (8, 72)},
    ),
    "fused, reshaped to three": (
        """f = MatMul(x, w) r = Reshape(f, to) m = Transpose<perm=[2, 0, 3, 1, 4]>(r)
           q = Gather(m, i) k = Gather(m, j) v = Gather(m, l)"""
        + attend(),
        {"w": (8, 72), "to": [0, 0, 3, 6, 4], "i": 0, "j": 1, "l": 2},
    ),
    "fused head by head": (
        "f = MatMul(x, w) r = Reshape(f, to) q1, k1, v1 = Split<axis=3>(r)"
        + transposed("1")
        + attend(),
        {"w": (8, 72), "to": [0, 0, 6, 12]},
    ),
    "heads merged with the batch": (
        project()
        + "nh = Mul(n, six) to = Concat<axis=0>(nh, s, four) back = Concat<axis=0>(n, six, s, four)"
        + " ".join(f"{n}m = Reshape({n}, to)" for n in "qkv")
        + f"""kt = Transpose<perm=[0, 2, 1]>(km) raw = MatMul(qm, kt) p = Softmax(raw)
              om = MatMul(p, vm) o = Reshape(om, back) {MERGE}""",
        {"six": [6]},
    ),
    "rotary positions": (
        project()
        + "angles = Slice(table, zero, s) cos = Cos(angles) sin = Sin(angles)"
        + rotate("q")
        + rotate("k")
        + attend("qr", "kr"),
        {"table": (16, 4)},
    ),
    "a norm on each head": (
        project() + "qn = LayerNormalization(q, w)" + attend("qn"),
        {"w": (4,)},
    ),
    "a scale for each head": (project() + attend(bias="b = Mul(raw, w)"), {"w": (6, 1, 1)}),
    "a bias looked up by distance": (
        project()
        + "ss = Concat<axis=0>(s, s) i = Slice(buckets, origin, ss) g = Gather(table, i)"
        + attend(bias="h = Transpose<perm=[2, 0, 1]>(g) u = Unsqueeze(h, zero) b = Add(raw, u)"),
        {"origin": [0, 0], "buckets": np.arange(144).reshape(12, 12) % 5, "table": (5, 6)},
    ),
    "a mask expanded to the scores": (
        project()
        + "m = ReduceMean<axes=[2]>(x) to = Concat<axis=0>(n, one, one, s) r = Reshape(m, to)"
        + attend(bias="like = Shape(raw) e = Expand(r, like) b = Add(raw, e)"),
        {},
    ),
    "one key head for all": (
        project("q") + project("kv", "any") + attend(),
        {"wk": (8, 4), "wv": (8, 4)},
    ),
    "one key head, repeated": (
        project("q") + project("kv", "any") + repeat("k", "six") + repeat("v", "six")
        + attend("q", "kr", "vr"),
        {"wk": (8, 4), "wv": (8, 4), "six": [6]},
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_every_head_is_found(form):
    body, constants = FORMS[form]
    assert check(model_of(body, **constants))[0] == [("heads", 6)]


def test_a_key_head_goes_with_its_queries():
    body = project("q") + project("kv", "any") + repeat("k") + repeat("v") + attend("q", "kr", "vr")
    model = model_of(body, wk=(8, 8), wv=(8, 8), six=[6])
    assert check(model)[0] == [("heads", 2)]
    (units,), _ = find_units(model, probe(model))
    assert units.readers[0].positions.tolist() == np.arange(24).reshape(2, 12).tolist()
    assert [link.positions.shape for link in units.writers] == [(2, 12), (2, 4), (2, 4)]


FLAT = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
GROUPED = {"wk": (8, 12), "wv": (8, 12)}
ANGLES = """i = Slice(steps, zero, s, one) ns = Concat<axis=0>(n, s) at = Expand(i, ns)"""
TABLES = {"steps": [list(range(16))], "cos": (16, 2), "sin": (16, 2)}
BIAS = "to = Concat<axis=0>(one, six, s, s) bias = Expand(slopes, to)"
SLOPES = {"six": [6], "slopes": (1, 6, 1, 1)}


@pytest.mark.parametrize(
    ("body", "constants", "count"),
    [
        (f"{FLAT} c = Attention<q_num_heads=6, kv_num_heads=6>(q, k, v)", {}, 6),
        (f"{FLAT} c = Attention<q_num_heads=6, kv_num_heads=3, is_causal=1>(q, k, v)", GROUPED, 3),
        (
            f"{FLAT} c = Attention<q_num_heads=6, kv_num_heads=1>(q, k, v)",
            {"wk": (8, 4), "wv": (8, 4)},
            6,
        ),
        (
            f"{project(shape='any')} {BIAS} o = Attention(q, k, v, bias) {MERGE}",
            GROUPED | SLOPES,
            3,
        ),
        (
            f"""{project()} {ANGLES} r = RotaryEmbedding(q, cos, sin, at)
                o = Attention(r, k, v) {MERGE}""",
            TABLES,
            6,
        ),
        (
            f"""{FLAT} {ANGLES} r = RotaryEmbedding<num_heads=6>(q, cos, sin, at)
                c = Attention<q_num_heads=6, kv_num_heads=6>(r, k, v)""",
            TABLES,
            6,
        ),
        (
            f"""{FLAT} {ANGLES} {BIAS} r = com.microsoft.RotaryEmbedding(q, at, cos, sin)
                c = com.microsoft.MultiHeadAttention<num_heads=6>(r, k, v, b, "", bias)""",
            TABLES | SLOPES | {"b": (72,)},
            6,
        ),
        ("c = com.microsoft.Attention<num_heads=6>(x, w, b)", {"w": (8, 72), "b": (72,)}, 6),
        (
            "c = com.microsoft.Attention<num_heads=3, qkv_hidden_sizes=[6, 6, 24]>(x, w, b)",
            {"w": (8, 36), "b": (36,)},
            3,
        ),
    ],
)
def test_heads_inside_operators(body, constants, count):
    assert check(model_of(body, 23, **constants))[0] == [("heads", count)]


def test_heads_under_a_mask_that_the_caller_gives_for_each_are_left():
    model = model_of(
        project() + attend(bias="b = Add(raw, given)"), inputs=", float[6, 1, 1] given"
    )
    found, left = find_units(model, probe(model))
    reason = "Add 'b' ties them to 'given', which cannot be cut"
    assert found == []
    assert [one[:3] for one in left[:3]] == [(name, "heads", reason) for name in ("q0", "k0", "v0")]


def test_heads_with_a_cache_are_left():
    body = f"""{project()} new, keys, values = Attention(q, k, v, "", past, past)
        both = Add(keys, values) top = ReduceMax(both) o = Add(new, top) {MERGE}"""
    found, left = check(model_of(body, 23, ", float[N, 6, 2, 4] past"), seeds=())
    assert (found, left["q0"]) == ([], "Attention 'new' keeps a cache of its heads")
