"""A small text encoder in the forms that exporters write, and the same with merges in NumPy."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

WIDTH, HEADS, BLOCKS, WORDS, POSITIONS = 48, 3, 3, 60, 160


def _weights():
    random = np.random.default_rng(0)
    shapes = {"words": (WORDS, WIDTH), "places": (POSITIONS, WIDTH)}
    for block in range(BLOCKS):
        shapes |= {f"{name}{block}": (WIDTH, WIDTH) for name in ("wq", "wk", "wv", "wo")}
        shapes |= {f"up{block}": (WIDTH, 4 * WIDTH), f"down{block}": (4 * WIDTH, WIDTH)}
    found = {name: random.normal(size=shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    found["words"] *= WORDS**0.5
    found["places"] *= 2
    return {name: array.astype(np.float32) for name, array in found.items()}


WEIGHTS = _weights()

# Each leaves the scores `s` masked in `m`. The graph has the additive mask `penalty`.
MASKINGS = {
    "added": "m# = Add(s#, penalty)",
    "filled": """size# = Shape(s#) hidden# = Expand(is_padding, size#)
        m# = Where(hidden#, lowest, s#)""",
    "causal": """later# = Less(down, across) hidden# = Or(later#, is_padding)
        m# = Where(hidden#, lowest, s#)""",
    "windowed": """far# = Greater(distance, nine) hidden# = Or(far#, is_padding)
        m# = Where(hidden#, lowest, s#)""",
    "biased": "near# = Sub(s#, bias) m# = Add(near#, penalty)",
    "biased mask": "both# = Sub(penalty, bias) m# = Add(both#, s#)",
    "biased window": """far# = Greater(distance, nine) near# = Where(far#, lowest, bias)
        both# = Add(penalty, near#) m# = Add(both#, s#)""",
    # No row of up to 81 tokens shows this window.
    "wide": """far# = Greater(distance, eighty) hidden# = Or(far#, is_padding)
        m# = Where(hidden#, lowest, s#)""",
    "softened": "soft# = Div(penalty, big) m# = Add(s#, soft#)",
}
_SPLIT_HEADS = """q4# = Reshape(q#, split) k4# = Reshape(k#, split) v4# = Reshape(v#, split)
    qh# = Transpose<perm=[0, 2, 1, 3]>(q4#) kh# = Transpose<perm=[0, 2, 3, 1]>(k4#)
    vh# = Transpose<perm=[0, 2, 1, 3]>(v4#)"""
_JOIN_HEADS = "t# = Transpose<perm=[0, 2, 1, 3]>(heads#) a# = Reshape(t#, joined)"
ATTENTIONS = {
    "plain": f"""{_SPLIT_HEADS} raw# = MatMul(qh#, kh#) s# = Mul(raw#, scale) MASKING
        p# = Softmax<axis=3>(m#) heads# = MatMul(p#, vh#) {_JOIN_HEADS}""",
    "flattened": f"""{_SPLIT_HEADS} raw# = MatMul(qh#, kh#) s# = Mul(raw#, scale) MASKING
        whole# = Shape(m#) flat# = Flatten<axis=3>(m#) f# = Softmax<axis=1>(flat#)
        p# = Reshape(f#, whole#) heads# = MatMul(p#, vh#) {_JOIN_HEADS}""",
    "einsum": """q4# = Reshape(q#, split) k4# = Reshape(k#, split) v4# = Reshape(v#, split)
        raw# = Einsum<equation="bqhd,bkhd->bhqk">(q4#, k4#) s# = Mul(raw#, scale) MASKING
        p# = Softmax<axis=3>(m#) t# = Einsum<equation="bhqk,bkhd->bqhd">(p#, v4#)
        a# = Reshape(t#, joined)""",
    "fused": """square# = Expand(penalty, squares)
        a# = Attention<q_num_heads=3, kv_num_heads=3>(q#, k#, v#, square#)""",
    "onnxruntime": """narrow# = Cast<to=6>(attention_mask)
        a# = com.microsoft.MultiHeadAttention<num_heads=3>(q#, k#, v#, "", narrow#)""",
    "rotary": f"""qt# = Mul(q#, at) kt# = Mul(k#, at)
        {_SPLIT_HEADS.replace("(q#", "(qt#").replace("(k#", "(kt#")}
        s# = MatMul(qh#, kh#) MASKING p# = Softmax<axis=3>(m#) heads# = MatMul(p#, vh#)
        {_JOIN_HEADS}""",
}
ENDINGS = {
    "mean": """column = Transpose<perm=[0, 2, 1]>(real_row) shape = Shape(x3)
        spread = Expand(column, shape) kept = Mul(x3, spread) sums = MatMul(real_row, kept)
        counts = MatMul(real_row, column) least = Max(counts, unit) means = Div(sums, least)
        out = Gather<axis=1>(means, zero)""",
    "first": "out = Gather<axis=1>(x3, zero)",
    "last": "out = Gather<axis=1>(x3, minus_one)",
    "tokens": "out = Identity(x3)",
}


def _norm(source, result):
    return f"""{result}_square = Mul({source}, {source})
        {result}_mean = MatMul({result}_square, averaging) {result}_root = Sqrt({result}_mean)
        {result}_safe = Add({result}_root, tiny) {result} = Div({source}, {result}_safe)"""


@dataclass(frozen=True)
class Encoder:
    attention: str = "plain"
    masking: str = "added"
    ending: str = "mean"
    pre_norm: bool = False
    opset: int = 17

    def model(self):
        """Every Reshape takes the length from the input's shape, which a merge does not change."""
        attention = ATTENTIONS[self.attention].replace("MASKING", MASKINGS[self.masking])
        pre = self.pre_norm
        block = f"""{_norm("x#", "n#") if pre else "n# = Identity(x#)"}
            q# = MatMul(n#, wq#) k# = MatMul(n#, wk#) v# = MatMul(n#, wv#) {attention}
            o# = MatMul(a#, wo#) sum# = Add(o#, x#) {_norm("sum#", "y#")}
            wide# = MatMul(y#, up#) bent# = Relu(wide#) back# = MatMul(bent#, down#)
            z# = Add(back#, {"sum#" if pre else "y#"})
            {"xNEXT = Identity(z#)" if pre else _norm("z#", "xNEXT")}"""
        blocks = (block.replace("#", str(n)).replace("NEXT", str(n + 1)) for n in range(BLOCKS))
        out = f"float[N, {'T, ' * (self.ending == 'tokens')}{WIDTH}] out"
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["": {self.opset}, "com.microsoft": 1]>
            encoder (int64[N, T] ids, int64[N, T] attention_mask) => ({out})
            <int64 zero = {{0}}, int64 minus_one = {{-1}}, int64 one = {{1}}, float unit = {{1}},
             float nine = {{9}}, float big = {{1e4}}, float lowest = {{-1e4}},
             float tiny = {{1e-6}}, float eighty = {{80}},
             float scale = {{0.25}}, int64[2] by_head = {{3, 16}}, int64[1] width = {{48}},
             int64[4] keys = {{0, 1, 1, -1}}, int64[3] row = {{0, 1, -1}}, int64[1] second = {{1}},
             int64[2] upright = {{-1, 1}}, int64[2] ones = {{1, 1}}> {{
                sizes = Shape(ids) split = Concat<axis=0>(sizes, by_head)
                joined = Concat<axis=0>(sizes, width) length = Gather(sizes, second)
                squares = Concat<axis=0>(ones, length, length)
                real = Cast<to=1>(attention_mask) real_row = Reshape(real, row)
                real_keys = Reshape(real, keys) is_padding = Less(real_keys, unit)
                below = Sub(real_keys, unit) penalty = Mul(below, big)
                count = Gather(sizes, one) steps = Range(zero, count, one)
                across = Cast<to=1>(steps) down = Reshape(across, upright)
                offsets = Sub(across, down) distance = Abs(offsets) bias = Div(distance, eighty)
                numbers = CumSum(attention_mask, one) at = Gather(places, numbers)
                embedded = Gather(words, ids) x0 = Add(embedded, at)
                {" ".join(blocks)} {ENDINGS[self.ending]}
            }}""")
        constants = WEIGHTS | {"averaging": np.full((WIDTH, 1), 1 / WIDTH, np.float32)}
        for name, array in constants.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def expected(self, ids, shares, rule):
        """Run one row with no padding. After a block in `shares`, that share of it stays."""
        weights = {name: array.astype(np.float64) for name, array in WEIGHTS.items()}
        x = weights["words"][ids] + weights["places"][1 : len(ids) + 1]
        sizes, positions = np.ones(len(ids)), np.arange(len(ids))
        protected = len(ids) - 1 if self.ending == "last" else 0
        for block in range(BLOCKS):
            source = _rms_norm(x) if self.pre_norm else x
            q, k, v = (
                (source @ weights[f"w{name}{block}"]).reshape(len(x), HEADS, -1).swapaxes(0, 1)
                for name in "qkv"
            )
            bias = -np.abs(positions[:, None] - positions) / 80 * self.masking.startswith("biased")
            attention = np.exp(q @ k.swapaxes(1, 2) / 4 + bias) * sizes
            attention /= attention.sum(axis=2, keepdims=True)
            x = x + np.hstack(attention @ v) @ weights[f"wo{block}"]
            if block in shares:
                count = max(min(len(ids), 32), math.ceil(shares[block] * len(ids)))
                seen = None if self.attention in ("fused", "onnxruntime") else attention.mean(0)
                x, sizes, kept = _merged(x, sizes, seen, protected, count, rule)
                positions, protected = positions[kept], 0
            normed = _rms_norm(x)
            change = np.maximum(normed @ weights[f"up{block}"], 0) @ weights[f"down{block}"]
            x = x + change if self.pre_norm else _rms_norm(normed + change)
        return sizes @ x / len(ids) if self.ending == "mean" else x[protected]


def _rms_norm(x):
    return x / (np.sqrt((x**2).mean(axis=1, keepdims=True)) + 1e-6)


def _unit(x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-10)


def _merged(x, sizes, attention, protected, count, rule):
    directions = _unit(x)
    if rule == "attention":
        directions = _unit(directions - directions.mean(axis=0))
    cosines = directions @ directions.T
    novelty = np.maximum(1 - cosines @ sizes / sizes.sum(), 1e-4)
    if attention is None:
        importance = sizes * novelty ** (1 if rule == "attention" else 4)
    elif rule == "attention":
        importance = attention[protected] * sizes.sum() + sizes @ attention
    else:
        importance = (sizes * attention[protected] * sizes.sum()) ** 0.5 * novelty**3

    rank = importance * (1 - np.cumsum(sizes) * 2.0**-21)
    others = sorted(set(range(len(x))) - {protected}, key=lambda token: -rank[token])
    claims = {
        token: rank[token] * (1 - cosines[token, others[:place]].max(initial=0))
        for place, token in enumerate(others)
    }
    groups = {token: [token] for token in sorted(others, key=claims.get)[::-1][: count - 1]}
    for token in set(others) - set(groups):
        groups[max(groups, key=lambda kept: cosines[token, kept])].append(token)
    members = [[protected], *groups.values()]
    norms = np.linalg.norm(x, axis=1)
    means = [
        _unit(importance[group] @ x[group]) * np.average(norms[group], weights=importance[group])
        for group in members
    ]
    merged_sizes = np.array([sizes[group].sum() for group in members])
    return np.array(means), merged_sizes, [group[0] for group in members]


def texts(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(1, WORDS, length) for length in lengths]


def padded(rows, *, left=False, extra=0):
    length = max(map(len, rows)) + extra
    sides = [(length - len(row), 0) if left else (0, length - len(row)) for row in rows]
    ids = np.array([np.pad(row, side) for row, side in zip(rows, sides, strict=True)])
    return {"ids": ids, "attention_mask": (ids > 0).astype(np.int64)}
