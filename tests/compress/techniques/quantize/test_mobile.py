"""Depthwise convolutions, gated activations and squeeze-and-excitation, in integers."""

import numpy as np
import onnx
import pytest

from ndspark.compress import compress
from ndspark.compress.graph.prepare import prepare
from ndspark.compress.techniques.quantize import technique
from ndspark.compress.techniques.quantize.gating import gated_activation_of
from tests.compress import zoo
from tests.compress.techniques.quantize.test_quantize import error, kernels
from tests.compress.zoo import build, normal

# Each computes `{y}` from `{x}`.
ACTIVATIONS = {
    "HardSwish": "{y} = HardSwish({x})",
    "HardSigmoid": "{y}g = HardSigmoid<alpha=0.16666667>({x}) {y} = Mul({x}, {y}g)",
    "written out": """{y}a = Add({x}, three) {y}c = Clip({y}a, zero, six)
        {y}m = Mul({x}, {y}c) {y} = Div({y}m, six)""",
    "SiLU": "{y}g = Sigmoid({x}) {y} = Mul({y}g, {x})",
    "ReLU6": "{y} = Clip({x}, zero, six)",
}
SCALARS = "<float zero = {0}, float three = {3}, float six = {6}>"
ROWS, NEW_ROWS = normal(120, 8, 6, 6), {"x": normal(40, 8, 6, 6, seed=1)}


def block(activation, excites=True, outputs=""):
    """Return an inverted residual block, in which two channels of 16 are 60 times the others."""
    sizes = np.float32([6] * 2 + [0.1] * 14)[:, None, None, None]
    later_sizes = np.float32([0.4] * 14 + [4] * 2)[:, None, None, None]
    excitation = """p = ReduceMean<axes=[2, 3]>(d) q = Conv(p, w3) r = Relu(q) s = Conv(r, w4)
        gate = HardSigmoid(s) e = Mul(d, gate)"""
    return build(
        f"""g (float[N, 8, 6, 6] x) => (float[N, 8, 6, 6] y{outputs}) {SCALARS} {{
            a = Conv(x, w1, b1) {ACTIVATIONS[activation].format(x="a", y="b")}
            c = Conv<group=16, pads=[1, 1, 1, 1]>(b, w2, b2)
            {ACTIVATIONS[activation].format(x="c", y="d")}
            {excitation if excites else ""} y = Conv({"e" if excites else "d"}, w5) }}""",
        w1=normal(16, 8, 1, 1) / 3 * sizes,
        b1=normal(16) * sizes.ravel() / 4,
        w2=normal(16, 1, 3, 3) / 3 / sizes * later_sizes,
        b2=normal(16, seed=1) * later_sizes.ravel() / 4,
        w3=normal(4, 16, 1, 1) / 4,
        w4=normal(16, 4, 1, 1) / 4,
        w5=normal(8, 16, 1, 1) / later_sizes.reshape(1, 16, 1, 1),
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_block_with_uneven_channels_stays_accurate_on_integer_kernels(activation, tmp_path):
    model = block(activation)
    result = compress(model, data=ROWS, int8=True)
    found = kernels(result.model, tmp_path)
    assert found["QLinearConv"] == 3 and found["QLinearGlobalAveragePool"] == 1
    assert found["QuantizeLinear"] == 2  # for the input and the gate
    assert error(result, model, NEW_ROWS) < 0.05
    assert result.report["returned_to_float"] == []
    assert not any(node.domain for node in result.model.graph.node)
    onnx.checker.check_model(result.model, full_check=True)


@pytest.mark.parametrize("skipped", ["a", "c", "y"])
def test_divisors_end_at_a_layer_in_float(skipped):
    model = block("SiLU")
    result = compress(model, data=ROWS, int8=True, skip=[skipped])
    assert any("smoothed" in (site["choice"] or "") for site in result.report["sites"])
    assert error(result, model, NEW_ROWS) < 0.05
    assert result.report["returned_to_float"] == []


def test_an_inner_tensor_that_is_also_an_output_keeps_its_values():
    model = block("HardSwish", outputs=", float[N, 16, 6, 6] b")
    found = zoo.run(compress(model, data=ROWS, int8=True).model, NEW_ROWS)
    for values, expected in zip(found, zoo.run(model, NEW_ROWS), strict=True):
        assert zoo.relative_error(values, expected) < 0.05


@pytest.mark.parametrize("format_name", ["static", "smoothed"])
def test_a_shape_only_block_runs_on_integer_kernels(format_name, tmp_path):
    network = prepare(block("HardSwish", excites=False), 14)
    found = kernels(technique.convert_for_timing(format_name, network).to_model(), tmp_path)
    assert (found["QLinearConv"], found["QLinearMul"], found["QuantizeLinear"]) == (3, 4, 1)


@pytest.mark.parametrize(
    "nodes",
    [
        "g = HardSigmoid(a) y = Mul(a, g)",  # The default slope is a fifth, not a sixth.
        "g = Sigmoid(a) m = Mul(a, g) y = Add(m, g)",
        "s = Mul(a, three) g = Sigmoid(s) y = Mul(a, g)",
        "m = HardSwish(a) y = Sub(m, a)",
    ],
)
def test_other_functions_are_not_taken_for_gated_activations(nodes):
    model = build(f"g (float[N] x) => (float[N] y) {SCALARS} {{ a = Neg(x) {nodes} }}")
    assert gated_activation_of(prepare(model), "a") is None


def test_depthwise_kernels_take_eight_bits_without_overflow(tmp_path):
    """The largest weights meet the largest inputs, which overflows other kernels without VNNI."""
    model = build(
        "g (float[N, 16, 6, 6] x) => (float[N, 16, 4, 4] y) { y = Conv<group=16>(x, w) }",
        w=np.ones((16, 1, 3, 3), "f4"),
    )
    x = np.float32(np.broadcast_to(np.random.default_rng(0).random((99, 16, 1, 1)), (99, 16, 6, 6)))
    result = compress(model, data=x, int8=True)
    assert kernels(result.model, tmp_path)["QLinearConv"] == 1
    assert max(a.max() for a in zoo.stored(result.model).values() if a.dtype == np.int8) == 127
    assert error(result, model, {"x": x}) < 0.01


@pytest.mark.parametrize("options", [{"keep": 0.8}, {"distill": 64}], ids=["cut", "trained"])
def test_a_block_in_integers_can_also_be(options, tmp_path):
    model = block("HardSwish")
    result = compress(model, data=ROWS, int8=True, **options)
    assert kernels(result.model, tmp_path)["QLinearMul"]
    assert error(result, model, NEW_ROWS) < (0.4 if "keep" in options else 0.05)
