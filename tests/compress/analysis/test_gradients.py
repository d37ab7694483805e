"""Each rule of the backward pass, against a finite difference on onnxruntime."""

import numpy as np
import pytest

from ndspark.compress.analysis.gradients.backward import BackwardPass
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.prepare import flatten
from tests.compress import zoo

CONSTANTS = {
    "w": (6, 4, 3, 2),
    "grouped": (6, 2, 3, 3),
    "depth": (4, 1, 3, 3),
    "right": (6, 5),
    "row": (6,),
    "four": 1 + zoo.weight((4,)),
    "half": np.array(0.5, np.float32),
    "one": np.array([1]),
    "three": np.array([3]),
    "pads": np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    "picks": np.array([2, 0, 2]),
    "scales": np.float32([1, 1, 2, 2]),
    "doubled": np.array([1, 1, 2, 2]),
    "flat": (120, 7),
}
GRAPHS = [
    "y = Conv<strides=[2, 1], pads=[1, 0, 2, 1], dilations=[1, 2]>(x, w)",
    'y = Conv<group=2, auto_pad="SAME_UPPER", strides=[2, 2]>(x, grouped)',
    "y = Conv<group=4>(x, depth)",
    "y = MaxPool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1>(x)",
    "y = AveragePool<kernel_shape=[2, 2], pads=[1, 1, 0, 0], count_include_pad=1>(x)",
    "y = GlobalAveragePool(x)",
    "y = ReduceMax<axes=[1], keepdims=0>(x)",
    "y = ReduceSum(x, three)",
    "n = ReduceL2<axes=[-1]>(x) y = Div(x, n)",
    "m = ReduceMean<axes=[2, 3]>(x) s = Sigmoid(m) y = Mul(x, s)",
    "y = MatMul(x, right)",
    "t = Transpose<perm=[0, 1, 3, 2]>(x) s = MatMul(x, t) y = Softmax(s)",
    "f = Flatten(x) g = Gemm<alpha=0.5>(f, flat) y = LogSoftmax(g)",
    "y = LayerNormalization(x, row)",
    "y = InstanceNormalization(x, four, four)",
    "y = BatchNormalization(x, four, four, four, four)",
    "a, b = Split<axis=1>(x) r = Relu(a) e = Erf(b) y = Concat<axis=2>(e, r, a)",
    "a, b = Split<axis=1>(x) y = HardSwish(b)",
    "s = Slice(x, one, three, three) y = Pad(s, pads)",
    "y = Gather<axis=1>(x, picks)",
    'y = Resize(x, "", scales)',
    's = Shape(x) z = Mul(s, doubled) y = Resize(x, "", "", z)',
    "p = Mul(x, x) q = Add(p, half) r = Sqrt(q) l = Log(r) c = Pow(x, three) y = Sub(l, c)",
    "a, b = Split<axis=1, num_outputs=2>(x) t = Tanh(b) y = Attention<is_causal=1>(x, a, t)",
    "c = Greater(x, half) t = Tanh(x) y = Where(c, t, x)",
]


def network_of(nodes):
    text = f"g (float[2, 4, 5, 6] input) => (float[] y) {{ x = Identity(input) {nodes} }}"
    return flatten(zoo.build(text, 23 if "Attention" in nodes else 17, **CONSTANTS))


@pytest.mark.parametrize("nodes", GRAPHS)
def test_the_gradient_predicts_a_small_change(nodes):
    network, x = network_of(nodes), zoo.normal(2, 4, 5, 6)
    backward = BackwardPass(network, ["x"], ["y"])
    values = PartialSession(network, backward.needed_tensors)({"input": x})
    probe, step = zoo.normal(*values["y"].shape, seed=1), 1e-3 * zoo.normal(*x.shape, seed=2)
    gradient = dict(backward(values, {"y": probe}))["x"]
    above, below = (
        PartialSession(network, ["y"])({"input": x + sign * step})["y"] for sign in (1, -1)
    )
    change = np.vdot(probe, np.float64(above) - below) / 2
    scale = np.linalg.norm(gradient * step)
    np.testing.assert_allclose(np.vdot(gradient, step), change, atol=5e-3 * scale)


def test_an_operator_with_no_rule_hides_what_is_before_it():
    network = network_of("odd = LRN<size=3>(x) after = Tanh(odd) y = Add(after, x)")
    backward = BackwardPass(network, ["x", "after"], ["y"])
    assert (backward.reachable, backward.blocking_operators) == ({"after"}, ["LRN"])


def test_a_part_may_start_between_a_shape_and_the_resize_that_it_sizes():
    network = network_of('s = Shape(x) z = Mul(s, doubled) y = Resize(x, "", "", z)')
    x = zoo.normal(2, 4, 5, 6)
    found = PartialSession(network, ["y"])({"x": x, "s": np.array(x.shape)})["y"]
    np.testing.assert_array_equal(found, x.repeat(2, axis=2).repeat(2, axis=3))
