"""Blockwise weights: their rounding, the nodes that onnxruntime runs, and the choice of bits."""

import functools

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from ndspark.compress import compress
from ndspark.compress.graph.editor import apply_edits
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.prepare import prepare
from ndspark.compress.techniques.blockwise.covariance import FactoredCovariance
from ndspark.compress.techniques.blockwise.nodes import write_blockwise
from ndspark.compress.techniques.blockwise.rounding import one_bit_errors, round_in_blocks
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo
from tests.compress.zoo import build, normal


def correlated(count, width, seed=0):
    return normal(count, width, seed=seed) @ zoo.weight((width, width), decay=0.93)


def round_to_nearest(weight):
    """Round each block of 32 to the nearest of 16 even levels."""
    parts = weight.reshape(len(weight), -1, 32)
    low = parts.min(-1, keepdims=True)
    scale = np.ptp(parts, axis=-1, keepdims=True) / 15
    return (np.rint((parts - low) / scale) * scale + low).reshape(weight.shape)


def test_gptq_beats_plain_rounding_on_new_rows_and_its_error_is_predicted():
    weight = normal(40, 96)
    seen, new = correlated(2000, 96), correlated(2000, 96, seed=1)
    covariance = FactoredCovariance.of(seen.T @ seen / len(seen))

    def output_error(rounded):
        return np.mean((new @ (rounded - weight).T) ** 2)

    gptq_error = output_error(round_in_blocks(weight, 4, covariance).dequantise())
    assert gptq_error < 0.25 * output_error(round_to_nearest(weight))
    predicted = one_bit_errors(weight, covariance).mean() / 15**2
    # The prediction treats all errors as independent and uniform, and comes out 14% low here.
    assert 0.82 < predicted / gptq_error < 0.9


@pytest.mark.parametrize("size", [0.0, 1e-12, 1.0, 1e9])
def test_scales_in_float16_hold_weights_of_any_size_and_inputs_that_are_never_used(size):
    weight = normal(9, 70) * np.float32(size)
    rows = normal(200, 70)
    rows[:, ::3] = 0
    for covariance in (None, FactoredCovariance.of(np.float32(rows.T @ rows))):
        error = np.abs(round_in_blocks(weight, 8, covariance).dequantise() - weight).max()
        assert error <= 0.04 * size


@pytest.mark.parametrize(("bits", "width"), [(4, 64), (4, 75), (8, 75)])
def test_a_tied_table_is_looked_up_and_multiplied_as_it_was_rounded(bits, width):
    table = normal(50, width) * np.geomspace(0.3, 3, width, dtype="f4")
    model = build(
        """g (int64[N, T] ids) => (float[N, T, W] rows, float[N, T, 50] logits)
        { rows = Gather(table, ids) turned = Transpose(table) logits = MatMul(rows, turned) }""",
        table=table,
    )
    network = prepare(model)
    (layer,) = find_layers(network)
    rounded = round_in_blocks(table, bits)
    model = apply_edits(network, functools.partial(write_blockwise, layer, rounded)).to_model()
    onnx.checker.check_model(model, full_check=True)
    ids = np.array([[0, 49, -2], [7, 7, 31]])
    restored = rounded.dequantise()
    rows, logits = zoo.run(model, {"ids": ids})
    assert_allclose(rows, restored[ids], rtol=1e-6)
    assert zoo.relative_error(logits, restored[ids] @ restored.T) < 0.02  # its inputs get 8 bits
    assert zoo.relative_error(restored, table) < 1.5 / 2**bits
    with pytest.raises(Exception, match="out of data bounds"):
        zoo.run(model, {"ids": ids + 1})


def test_a_small_layer_that_decides_the_answer_gets_eight_bits():
    model = build(
        """g (float[N, 64] x) => (float[N, 8] y)
        { wide = MatMul(x, a) slight = MatMul(wide, b) main = MatMul(x, c)
          y = Add(slight, main) }""",
        a=normal(64, 512),
        b=normal(512, 8) / 1e4,
        c=normal(64, 8),
    )
    result = compress(model, precision=["int4"], data=normal(400, 64))
    found = {name: layer["precision"] for name, layer in zoo.layers(result).items()}
    assert found == {"wide": "int4", "slight": "int4", "main": "int8"}
    assert result.report["onnxruntime_only"] == ["com.microsoft.MatMulNBits"]
    assert result.report["after"]["relative_error"] < 0.015


def test_a_later_layer_makes_up_for_the_rounding_of_an_earlier_one():
    """The first gives 32 features in 256 noisy copies, so the second can average the noise away."""
    a, b = normal(32, 256), normal(256, 64)
    model = build(
        "g (float[N, 32] x) => (float[N, 64] y) { h = MatMul(x, a) y = MatMul(h, b) }", a=a, b=b
    )
    result = compress(model, precision=["int4"], data=normal(3000, 32))
    new = normal(99, 32, seed=1)
    assert {layer["precision"] for layer in result.report["layers"]} == {"int4"}
    first_alone = zoo.relative_error(new @ round_to_nearest(a.T).T @ b, new @ a @ b)
    assert zoo.relative_error(zoo.run(result.model, {"x": new})[0], new @ a @ b) < first_alone / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_biases_half_floats_and_factors_too_narrow_for_a_block(dtype):
    model = zoo.mlp(np.dtype(dtype).name.removesuffix("32"), dtype)
    x = dtype(normal(400, 32))
    result = compress(model, keep=0.6, methods=["factorise"], precision=["int4"], data=x)
    assert "MatMulNBits" in {node.op_type for node in result.model.graph.node}
    assert not any(
        a.dtype == np.float32 and a.ndim == 2 and min(a.shape) > 1
        for a in zoo.stored(result.model).values()
    )
    assert zoo.relative_error(zoo.run(result.model, {"x": x}), zoo.run(model, {"x": x})) < 0.15


def test_a_model_with_no_layer_to_round_is_told_why():
    graph = "g (float[N, 40, 3] x) => (float[N, 8, 3] y) { y = MatMul(w, x) }"
    model = zoo.build(graph, w=zoo.normal(8, 40))
    with pytest.raises(UserError, match="Left 1: its weight is its first operand"):
        compress(model, precision=["int4"], data=zoo.normal(20, 40, 3))
