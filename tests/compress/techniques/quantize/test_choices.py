"""Rounding does not upset a discrete choice, and float16 loses no weight to its narrow range."""

import numpy as np
import pytest

from ndspark.compress import compress
from ndspark.compress.techniques.blockwise.rounding import round_in_blocks
from tests.compress import zoo
from tests.compress.techniques.quantize.test_quantize import error, kernels
from tests.compress.zoo import build, normal

ROWS, NEW_ROWS = normal(300, 8, 8, 8), {"x": normal(40, 8, 8, 8, seed=1)}
WINDOW = "kernel_shape=[2, 2], strides=[2, 2]"
# Each computes `e` from `b`.
CHOICES = {
    "unpooling": f"p, places = MaxPool<{WINDOW}>(b) e = MaxUnpool<{WINDOW}>(p, places)",
    "peaks": """p = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(b) is_peak = Equal(p, b)
        mask = Cast<to=1>(is_peak) e = Mul(b, mask)""",
    "winner": "mask = Hardmax<axis=1>(b) e = Mul(b, mask)",
    "fraction": "whole = Floor(b) e = Sub(b, whole)",
    "truncation": "n = Cast<to=7>(b) whole = Cast<to=1>(n) e = Sub(b, whole)",
}


def convolutions(ending, output="float[N, 8, 8, 8] y"):
    return build(
        f"""g (float[N, 8, 8, 8] x) => ({output}) {{
            first = Conv(x, u) a = Relu(first) b = Conv(a, w) {ending} }}""",
        u=normal(16, 8, 1, 1) / 3,
        w=normal(16, 16, 1, 1) / 3,
        v=normal(8, 16, 1, 1) / 4,
    )


@pytest.mark.parametrize("choice", CHOICES)
def test_layers_before_a_choice_keep_it_and_later_ones_are_in_int8(choice, tmp_path):
    model = convolutions(f"{CHOICES[choice]} y = Conv(e, v)")
    result = compress(model, data=ROWS, int8=True)
    assert kernels(result.model, tmp_path)["QLinearConv"] == 1
    assert error(result, model, NEW_ROWS) < 0.05
    assert result.report["returned_to_float"] == []


def test_a_final_choice_is_made_from_floats_and_leaves_earlier_layers_in_int8():
    model = convolutions("y = ArgMax<axis=1>(b)", "int64[N, 1, 8, 8] y")
    choices = [
        site["choice"] or "float" for site in compress(model, data=ROWS, int8=True).report["sites"]
    ]
    assert "float" not in choices[0] and "float" in choices[1]


def test_a_choice_without_a_jump_costs_no_integer_kernel(tmp_path):
    """This is a leaky ReLU."""
    model = convolutions(
        """zero = Constant<value_float=0.0>() slope = Constant<value_float=0.1>()
        above = Greater(b, zero) low = Mul(b, slope) e = Where(above, b, low) y = Conv(e, v)"""
    )
    assert kernels(compress(model, data=ROWS, int8=True).model, tmp_path)["QLinearConv"] == 3


@pytest.mark.parametrize("size", [1e-12, 1e-7, 1e9])
def test_float16_keeps_the_digits_of_weights_outside_its_range(size):
    model = build(
        "g (float[N, 32] x) => (float[N, 8] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }",
        w=normal(32, 64) * np.float32(size),
        v=normal(64, 8) / np.float32(size),
    )
    result = compress(model, data=normal(200, 32), precision=["float16"])
    assert [layer["precision"] for layer in result.report["layers"]] == ["float16"] * 2
    assert error(result, model, {"x": normal(50, 32, seed=1)}) < 1e-3
    assert result.report["returned_to_float"] == []


def test_weights_that_span_more_than_float16_does_stay_in_float32():
    sizes = np.float32([1e7] + [1e-7] * 31)
    model = build(
        "g (float[N, 32] x) => (float[N, 8] y) { a = MatMul(x, w) y = MatMul(a, v) }",
        w=normal(32, 16) * sizes[:, None],
        v=normal(16, 8),
    )
    x = normal(200, 32) / sizes
    result = compress(model, data=x, precision=["float16"])
    assert [layer["precision"] for layer in result.report["layers"]] == [None, "float16"]
    assert error(result, model, {"x": x}) < 1e-3
    assert result.report["returned_to_float"] == []


@pytest.mark.parametrize("size", [1e-20, 1e-7, 1e12])
def test_the_float16_scales_of_blocks_hold_rows_of_any_size(size):
    weight = normal(16, 64) * np.float32(size) * np.geomspace(1, 1e-5, 16, dtype="f4")[:, None]
    for found, row in zip(round_in_blocks(weight, 8).dequantise(), weight, strict=True):
        assert zoo.relative_error(found, row) < 0.01
