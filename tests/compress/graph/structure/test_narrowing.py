"""Computing only the token that is read."""

import pytest

from ndspark.compress.graph.structure import find_branches, narrow_sequences
from tests.compress.graph.structure.graphs import assert_same, build, check, probe

PLAIN = """to = Concat<axis=0>(ns, heads) q1 = Reshape(q0, to) like = Shape(q1)
    k1 = Reshape(k0, like) v1 = Reshape(v0, like) q = Transpose<perm=[0, 2, 1, 3]>(q1)
    k = Transpose<perm=[0, 2, 3, 1]>(k1) v = Transpose<perm=[0, 2, 1, 3]>(v1) raw = MatMul(q, k)
    b = Add(raw, bias) p = Softmax(b) o = MatMul(p, v) t = Transpose<perm=[0, 2, 1, 3]>(o)
    c = Reshape(t, flat)"""
OPERATOR = "c = Attention<q_num_heads=2, kv_num_heads=2 {}>(q0, k0, v0, bias)"
PICKS = [
    "y = Gather<axis=1>(z, zero)",
    "y = Gather<axis=-2>(z, last)",
    "y = Slice(z, two, three, one)",
    "y = Slice(z, last, end, one)",
]


def encoder(attention=PLAIN, pick=PICKS[0]):
    return build(
        f"""g (float[N, S, 8] x, float[N, 1, S, S] bias) => (float[N, T, 8] y) {{
            ns = Shape<end=2>(x) q0 = MatMul(x, wq) k0 = MatMul(x, wk) v0 = MatMul(x, wv)
            {attention} a = MatMul(c, wo) r = Add(x, a) n = LayerNormalization(r, scale)
            rows = Reshape(n, merged) h = Gemm(rows, up) g = Relu(h) d = Gemm(g, down)
            whole = Shape(n) f = Reshape(d, whole) z = Add(n, f) {pick} }}""",
        23,
        **dict.fromkeys(["wq", "wk", "wv", "wo"], (8, 8)),
        zero=[0],
        one=[1],
        two=[2],
        three=[3],
        last=[-1],
        end=[2**63 - 1],
        scale=(8,),
        up=(8, 12),
        down=(12, 8),
        heads=[2, 4],
        flat=[0, -1, 8],
        merged=[-1, 8],
    )


def narrowed(model):
    """Narrow a model, and return which of its layers then see one row of each sequence."""
    original = model.clone()
    assert narrow_sequences(model, probe(model))
    assert_same(model, original)
    shapes = probe(model)
    assert not narrow_sequences(model, shapes)
    names = ("q0", "k0", "v0", "a", "h", "d")
    return [name for name in names if shapes[name][0][:-1] in ((2, 1), (2,))]


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize("attention", [PLAIN, OPERATOR.format("")], ids=["plain", "operator"])
def test_only_keys_and_values_are_computed_for_all_tokens(attention, pick):
    model = encoder(attention, pick)
    assert narrowed(model) == ["q0", "a", "h", "d"]
    assert check(model)[0] == [("heads", 2), ("neurons", 12)]
    layers = [branch.layers for branch in find_branches(model, probe(model))]
    assert layers == [("q0", "k0", "v0", "a"), ("h", "d")]


def test_causal_attention_keeps_all_its_queries():
    assert narrowed(encoder(OPERATOR.format(", is_causal=1"), PICKS[1])) == ["a", "h", "d"]


@pytest.mark.parametrize(
    "pick",
    [
        "y = Identity(z)",
        "y = Slice(z, zero, two, one)",
        "s = Softmax<axis=1>(z) y = Gather<axis=1>(s, zero)",
        "i = Gather<axis=1>(z, zero) j = Gather<axis=1>(z, one) y = Add(i, j)",
        "i = Gather<axis=1>(z, zero) m = ReduceMean(z, one) y = Add(i, m)",
        "s = Shape<start=1, end=2>(x) i = Sub(s, two) y = Gather<axis=1>(z, i)",
    ],
)
def test_nothing_changes_where_other_tokens_count(pick):
    model = encoder(pick=pick)
    assert not narrow_sequences(model, probe(model))
