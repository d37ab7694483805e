"""A graph run in torch, against onnxruntime and against finite differences on it."""

import numpy as np
import pytest
import torch

from ndspark.compress import compress
from ndspark.compress.graph.prepare import flatten
from ndspark.compress.recover.distill.operators import OPERATORS
from ndspark.compress.recover.distill.torch_check import check_trainable
from ndspark.compress.recover.distill.torch_module import TorchModule
from ndspark.compress.recover.distill.trainable import trainable_constants
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


UNARY = """Abs Neg Exp Erf Sin Cos Tanh Sigmoid Relu Floor Ceil Sign Round Reciprocal
    Softplus Softsign HardSwish Mish Identity Dropout LeakyRelu Elu Selu HardSigmoid Gelu
    Softmax LogSoftmax Transpose Flatten GlobalAveragePool GlobalMaxPool LpNormalization"""
REDUCTIONS = [name for name in OPERATORS if name.startswith("Reduce")]
CHANNELS = {name: 1 + zoo.weight((4,), seed) for seed, name in enumerate("ghmv")}
ROTARY = {
    "c": zoo.normal(9, 3),
    "s": zoo.normal(9, 3, seed=1),
    "p": ints([3, 1, 4, 1, 5, 8, 2]).repeat(2, 0),
}
# Each case has nodes that compute y from x and h, both (2, 4, 7, 6), an opset, and constants.
CASES = [
    *((f"y = {op}(h)", 22, {}) for op in UNARY.split()),
    *((f"y = {op}(h, x)", 17, {}) for op in ("Add", "Sub", "Div", "Sum", "Mean", "Max", "Min")),
    *((f"y = {op}<keepdims=0>(h, a)", 18, {"a": ints(1, -1)}) for op in REDUCTIONS),
    *(
        (f"m = {op}(h, x) n = Not(m) y = Where(n, h, x)", 17, {})
        for op in ("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual")
    ),
    ("a = Less(h, x) b = IsNaN(h) c = Or(a, b) d = And(c, a) y = Cast<to=1>(d)", 17, {}),
    ("a = Abs(h) b = Sqrt(a) c = Log(b) y = Pow(c, p)", 17, {"p": np.float32(2)}),
    ("a = Cast<to=11>(h) y = CastLike(a, x)", 17, {}),
    ("y = ReduceMean<axes=[2]>(h)", 13, {}),
    ("y = Softmax<axis=2>(h)", 11, {}),
    ('y = Gelu<approximate="tanh">(h)', 20, {}),
    ("y = Swish<alpha=0.5>(h)", 24, {}),
    ("y = PRelu(h, s)", 17, {"s": zoo.normal(4, 1, 1)}),
    ('y = Clip(h, "", high)', 17, {"high": np.float32(0.5)}),
    ("y = Clip<min=-0.5, max=1.0>(h)", 9, {}),
    ('y = Einsum<equation="abij,abkj->aik">(h, x)', 17, {}),
    ("y = MatMul(h, m)", 17, {"m": (6, 3)}),
    (
        "f = Flatten<axis=3>(h) y = Gemm<transA=1, alpha=2.0, beta=0.5>(f, m, c)",
        17,
        {"m": (56, 3), "c": (3,)},
    ),
    ("y = Concat<axis=-2>(x, h)", 17, {}),
    ("y = Tile(h, r)", 17, {"r": ints(1, 2, 1, 3)}),
    ("y = Expand(h, s)", 17, {"s": ints(3, 1, 1, 1, 1)}),
    ("s = Shape<start=2>(h) t = Concat<axis=0>(k, s) y = Reshape(h, t)", 17, {"k": ints(0, 2, -1)}),
    ("n = Size(h) f = Cast<to=1>(n) y = Div(h, f)", 17, {}),
    ("u = Unsqueeze(h, a) y = Squeeze(u, b)", 17, {"a": ints(-1, 1), "b": ints(1)}),
    ("u = Unsqueeze<axes=[0]>(h) y = Squeeze(u)", 11, {}),
    (
        "y = Slice(h, s, e, a, t)",
        17,
        {"s": ints(-1, 1), "e": ints(-99, 2**62), "a": ints(-1, 2), "t": ints(-2, 2)},
    ),
    (  # A backward slice that starts before the first element.
        "y = Slice(h, s, e, a, t)",
        17,
        {"s": ints(-50), "e": ints(-99), "a": ints(2), "t": ints(-1)},
    ),
    ("y = Slice<starts=[0, 1], ends=[1, 3]>(h)", 9, {}),
    ("a, b, y = Split<axis=2, num_outputs=3>(h)", 18, {}),
    ("a, y = Split<axis=1>(h, s)", 17, {"s": ints(1, 3)}),
    ("y = Gather<axis=2>(h, i)", 17, {"i": ints([0, -1], [3, 3])}),
    ("y = Gather<axis=1>(h, i)", 17, {"i": np.int64(0)}),
    ("y = GatherElements<axis=3>(h, i)", 17, {"i": np.arange(-3, 5).reshape(2, 4, 1, 1)}),
    ("y = GatherND<batch_dims=1>(h, i)", 17, {"i": ints([[0, 1], [3, 2]], [[1, 6], [2, 0]])}),
    *(  # Rounding makes ties, which must be broken as onnxruntime breaks them.
        (f"r = Round(h) {choice} f = Cast<to=1>(i) y = Add(f, h)", 18, {"k": ints(1)})
        for choice in (
            "i = ArgMax<axis=2>(r)",
            "i = ArgMin<axis=-1, select_last_index=1, keepdims=1>(r)",
            "v, i = TopK<axis=1, largest=0>(r, k)",
        )
    ),
    (
        "r = Round(h) v, i = TopK(r, k) g = GatherElements<axis=3>(h, i) y = Add(g, v)",
        17,
        {"k": ints(4)},
    ),
    (
        "r = Round(h) i = Cast<to=7>(r) y = OneHot<axis=1>(i, d, v)",
        17,
        {"d": np.int64(2), "v": floats(-1, 3)},
    ),
    *(
        (f"y = CumSum{attributes}(h, a)", 17, {"a": np.int64(2)})
        for attributes in ("", "<exclusive=1, reverse=1>")
    ),
    *(
        (f'y = ScatterElements<axis=3, reduction="{reduction}">(x, i, h)', 18, {"i": indices})
        for reduction, indices in (
            ("none", np.tile(ints(2, -1, 0, 1, 4, 3), (2, 4, 7, 1))),
            ("add", np.tile(ints(2, 2, 0, -4, 4, 0), (2, 4, 7, 1))),
        )
    ),
    ("y = Mod<fmod=1>(h, m)", 17, {"m": np.float32(0.7)}),
    ("i = Cast<to=7>(h) r = Mod(i, m) y = Cast<to=1>(r)", 17, {"m": np.int64(2)}),
    ("y = DepthToSpace<blocksize=2>(h)", 17, {}),
    ('y = Pad<mode="reflect">(h, p)', 17, {"p": ints(0, 0, 1, 2, 0, 0, 3, 0)}),
    ("y = Pad(h, p, v, a)", 18, {"p": ints(1, 0, 2, 3), "v": np.float32(2), "a": ints(1, -1)}),
    (
        "y = Conv<pads=[0, 1, 2, 1], group=2, dilations=[2, 1]>(h, k, b)",
        17,
        {"k": (6, 2, 3, 2), "b": (6,)},
    ),
    ('y = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(h, k)', 17, {"k": (3, 4, 3, 3)}),
    (
        "y = ConvTranspose<strides=[2, 2], pads=[1, 0, 1, 1], output_padding=[1, 0]>(h, k)",
        17,
        {"k": (4, 2, 3, 3)},
    ),
    ("y = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1]>(h)", 17, {}),
    ("y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(h)", 17, {}),
    (
        "y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1], ceil_mode=1>(h)",
        17,
        {},
    ),
    ("y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(h)", 17, {}),
    ('y = Resize(h, "", s)', 17, {"s": floats(1, 1, 2, 0.5)}),
    ('y = Resize<mode="linear">(h, "", "", s)', 17, {"s": ints(2, 4, 10, 4)}),
    (
        'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(h, "", s)',
        17,
        {"s": floats(1, 1, 2, 3)},
    ),
    ("y = Resize(h, s)", 10, {"s": floats(1, 1, 2, 2)}),
    # In opset 10, an axis that shrinks rounds up, and one that grows rounds down.
    ("y = Resize(h, s)", 10, {"s": floats(1, 1, 0.6, 1.5)}),
    ("y = LayerNormalization<epsilon=0.1>(h, g, b)", 17, {"g": (6,), "b": (6,)}),
    ("y = RMSNormalization(h, g)", 23, {"g": (6,)}),
    ("y = SimplifiedLayerNormalization(h, g)", 17, {"g": (6,)}),
    (
        "y = BatchNormalization(h, g, b, m, v)",
        17,
        dict(zip("gbmv", CHANNELS.values(), strict=True)),
    ),
    ("y = InstanceNormalization(h, g, b)", 17, {"g": (4,), "b": (4,)}),
    ("y = GroupNormalization<num_groups=2>(h, g, b)", 21, {"g": (4,), "b": (4,)}),
    ("a, b = Split<axis=1, num_outputs=2>(h) y = Attention<is_causal=1>(h, a, b)", 23, {}),
    ("y = Attention<scale=0.3>(h, x, h, m)", 23, {"m": zoo.normal(7, 7) > -0.5}),
    ("y = RotaryEmbedding(h, c, s, p)", 23, ROTARY),
    ("y = RotaryEmbedding<interleaved=1>(h, c, s, p)", 23, ROTARY),
    (
        "q = QuantizeLinear(h, s, z) y = DequantizeLinear(q, s, z)",
        17,
        {"s": floats(0.1, 0.01, 0.3, 1), "z": np.uint8([1, 9, 128, 250])},
    ),
]


def test_every_operator_gives_what_onnxruntime_does():
    feeds = {"x": zoo.normal(2, 4, 7, 6)}
    seen = set()
    for text, opset, constants in CASES:
        graph = f"g (float[N, 4, 7, 6] x) => (y) {{ h = Mul(x, w) {text} }}"
        model = zoo.build(graph, opset, w=1 + zoo.normal(6, seed=3), **constants)
        network = flatten(model)
        seen.update(node.op_type for node in network.nodes)
        actual = TorchModule(network, ["w"], ["y"])(feeds)["y"].detach().numpy()
        (expected,) = zoo.run(model, feeds)
        np.testing.assert_allclose(
            actual, expected, rtol=2e-5, atol=2e-6, err_msg=text, strict=True
        )
    assert seen >= OPERATORS.keys()


def test_gradients_match_differences_on_onnxruntime():
    model = zoo.transformer()
    ids = np.random.default_rng(0).integers(1, 100, (3, 5))
    feeds = {"ids": ids, "attention_mask": (ids > 20).astype(np.int64)}
    along = zoo.normal(3, 5, 32)  # The loss is the output's product with this direction.
    network = flatten(model)
    trained = trainable_constants(network, ["wk"], ["out"])
    assert sorted(trained) == ["bu", "gain", "wd", "wq", "wu"]  # no table, and no scalar
    module = TorchModule(network, trained, ["out"])
    (module(feeds)["out"] * torch.from_numpy(along)).sum().backward()
    for tensor in (t for t in model.graph.initializer if t.name in trained):
        start, gradient = network.array(tensor.name), module.parameters[tensor.name].grad.numpy()
        ends = []
        for step in (1e-3, -1e-3, 0):
            tensor.raw_data = (start + step * gradient / np.linalg.norm(gradient)).tobytes()
            ends.append(np.sum(zoo.run(model, feeds)[0] * along, dtype=float))
        assert (ends[0] - ends[1]) / 2e-3 == pytest.approx(np.linalg.norm(gradient), rel=0.01)


def model_with(text):
    graph = f"g (float[N, 32] x) => (float[N, 32] y) {{ {text} }}"
    return zoo.build(graph, w=(32, 32), v=(32, 32))


def test_a_missing_operator_is_named_before_any_measuring():
    steps = []
    model = model_with("a = MatMul(x, w) b = Atan(a) c = Sinh(b) y = MatMul(c, v)")
    with pytest.raises(UserError, match="no torch form of Atan, Sinh, which"):
        compress(
            model,
            keep=0.5,
            data=zoo.normal(99, 32),
            distill=99,
            progress=lambda *a: steps.append(a[0]),
        )
    assert set(steps) == {"Whole job", "Sampling"}


def test_any_operator_will_do_where_no_gradient_passes():
    network = flatten(model_with("a = Atan(x) b = MatMul(a, w) c = Sinh(b) y = MatMul(c, v)"))
    check_trainable(network, ["v"], ["y"], {"x": zoo.normal(2, 32) / 9})


def test_a_disagreement_with_onnxruntime_is_refused_and_names_its_node():
    text = """g (float[N, 4, 7, 6] x) => (z) {
        h = Mul(x, w) y = Resize<mode="cubic">(h, "", s) z = Relu(y) }"""
    network = flatten(zoo.build(text, w=(6,), s=floats(1, 1, 2, 2)))
    with pytest.raises(UserError, match="different results from the Resize 'y' on"):
        check_trainable(network, ["w"], ["z"], {"x": zoo.normal(2, 4, 7, 6)})
