"""Rounding against closed forms, and what onnxruntime makes of the graphs that we write."""

import math
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from scipy.special import ndtr

from ndspark.compress import compress
from ndspark.compress.analysis.ranges import ChannelRanges
from ndspark.compress.graph.prepare import prepare
from ndspark.compress.techniques.quantize import rounding, technique
from ndspark.compress.techniques.quantize.activations import min_max_params
from ndspark.compress.techniques.quantize.noise import NoiseModel, smoothquant_params
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo
from tests.compress.zoo import build, normal


def kernels(model, folder):
    """Count the operators that onnxruntime runs, once it has fused the model's nodes."""
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(folder / "fused.onnx")
    options.log_severity_level = 4
    ort.InferenceSession(model.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


def error(result, model, feeds):
    return zoo.relative_error(zoo.run(result.model, feeds)[0], zoo.run(model, feeds)[0])


def test_each_input_is_rounded_to_the_best_value_given_those_before():
    """The oracle solves for the remaining weights again after every rounding."""
    x = np.float64(normal(400, 150) @ normal(150, 150, seed=1) * np.linspace(3, 1, 150))
    covariance = x.T @ x / 400
    rows = np.float64(20 * normal(150, 3, seed=2))
    found = rounding._gptq_integers(rows.copy(), covariance, 63)  # This damps the covariance.
    aim = rows
    for index in range(150):
        np.testing.assert_array_equal(found[index], np.clip(np.rint(aim[0]), -63, 63))
        correction = covariance[index + 1 :, : index + 1] @ (rows - found)[: index + 1]
        aim = rows[index + 1 :] + np.linalg.solve(covariance[index + 1 :, index + 1 :], correction)


def test_gptq_beats_the_nearest_value_on_correlated_inputs():
    x = normal(2000, 8) @ normal(8, 64, seed=1) + 0.1 * normal(2000, 64, seed=2)
    weight = normal(1, 16, 64, seed=3)

    def output_error(rounded):
        return np.linalg.norm(x @ (weight - rounded.dequantise())[0].T)

    gptq_error = output_error(rounding.round_by_gptq(weight, 63, (x.T @ x)[None]))
    assert gptq_error < output_error(rounding.round_to_nearest(weight, 63)) / 2


@pytest.mark.parametrize("keep", [None, 0.5])
def test_convolutions_stay_on_integer_kernels_through_a_residual_sum(keep, tmp_path):
    x = normal(300, 3, 8, 8)
    result = compress(zoo.resnet(), keep=keep, data=x, int8=True)
    found = kernels(result.model, tmp_path)
    assert found["QLinearConv"] >= 4 and not found["Conv"] and found["QuantizeLinear"] <= 2
    assert error(result, zoo.resnet(), {"x": normal(50, 3, 8, 8, seed=1)}) < 0.06
    assert result.report["onnxruntime_only"] == []
    assert not any(node.domain for node in result.model.graph.node)
    assert (result.report["methods"] == []) == (keep is None)


def test_smoothing_leaves_room_for_neurons_that_no_calibration_row_excited():
    """Each row excites one neuron of 512, and 64 rows see few of them."""
    random = np.random.default_rng(0)
    x = np.abs(normal(264, 16, 512)) / 10
    x[np.arange(264), :4, random.integers(512, size=264)] = random.uniform(5, 20, (264, 1))
    halves = ChannelRanges(-1), ChannelRanges(-1)
    for ranges, rows in zip(halves, (x[:32], x[32:64]), strict=True):
        ranges.add(rows, np.ones(32, bool))
    ranges = halves[0].merge(halves[1])
    np.testing.assert_array_equal(ranges.second_peak, np.sort(x[:64].max(axis=1), axis=0)[-2])

    noise = NoiseModel(normal(1, 8, 1, 512), np.ones((1, 8), "f4"), ranges.mean_square[None])
    params = smoothquant_params([noise], ranges, 63)
    scales = params.scale * params.smoothing
    new = x[64:]
    errors = np.clip(np.rint(new / scales), 0, 255) * scales - new
    true_loss = np.mean(np.sum((errors @ noise.weight[0, :, 0].T) ** 2, axis=-1))
    predicted_loss = noise.static_loss(params, 63)
    assert true_loss / 2 < predicted_loss < 2 * true_loss
    assert noise.static_loss(min_max_params(ranges.low, ranges.high), 63) < predicted_loss


def test_a_pooling_between_a_float_layer_and_int8_ones_stays_in_float(tmp_path):
    model = build(
        """g (float[N, 3, 12, 12] x) => (float[N, 16, 4, 4] y) {
            stem = Conv(x, w1) a = Relu(stem)
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a) y = Conv(pooled, w2) }""",
        w1=(16, 3, 1, 1),
        w2=(16, 16, 3, 3),
    )
    result = compress(model, data=normal(200, 3, 12, 12), int8=True, skip=["stem"])
    assert kernels(result.model, tmp_path)["QLinearConv"] == 1
    producers = {node.output[0]: node for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    (pool,) = (node for node in producers.values() if node.op_type == "MaxPool")
    assert producers[pool.input[0]].op_type != "QuantizeLinear"
    assert error(result, model, {"x": normal(20, 3, 12, 12, seed=1)}) < 0.04


@pytest.mark.parametrize("format_name", ["static", "smoothed", "dynamic", "weights", "float16"])
@pytest.mark.parametrize("opset", [13, 20])
def test_each_format_of_a_matrix(format_name, opset, monkeypatch, tmp_path):
    monkeypatch.setattr(technique.Quantise, "allows", lambda self, name: name == format_name)
    monkeypatch.setattr(technique, "_WORTH", 1e3)
    model = build(
        """g (float[N, T, 32] x) => (float[N, T, 16] y) {
            p = MatMul(x, w1) q = Add(p, b1) k = MatMul(x, w2) h = Mul(q, k) y = MatMul(h, w3) }""",
        opset=opset,
        w1=(32, 24),
        b1=(24,),
        w2=(32, 24),
        w3=(24, 16),
    )
    result = compress(model, data=normal(400, 5, 32), precision=["int8", "float16"])
    found = kernels(result.model, tmp_path)
    x = normal(6, 9, 32, seed=1)
    integer = found["QGemm"] + found["MatMulIntegerToFloat"]
    assert integer == (0 if format_name in ("weights", "float16") else 3)
    stored = {a.dtype.name for a in zoo.stored(result.model).values() if a.size > 100}
    assert stored == {"float16" if format_name == "float16" else "int8"}
    max_error = {"float16": 1e-3, "weights": 0.02}.get(format_name, 0.12)
    assert error(result, model, {"x": x}) < max_error
    alone = np.concatenate([zoo.run(result.model, {"x": row[None]})[0] for row in x])
    np.testing.assert_allclose(alone, zoo.run(result.model, {"x": x})[0], rtol=1e-5, atol=1e-4)
    assert zoo.run(result.model, {"x": x[:, :0]})[0].shape == (6, 0, 16)


@pytest.mark.parametrize(
    ("opset", "axes", "gelu"),
    [
        (20, "N, T", "a = Gelu(h)"),
        (17, "N, 5", "s = Div(h, root) e = Erf(s) g = Add(e, one) m = Mul(h, g) a = Mul(m, half)"),
        (14, "N", "m = Mul(half, h) s = Div(h, root) e = Erf(s) g = Add(one, e) a = Mul(m, g)"),
    ],
)
def test_a_feed_forward_block_runs_on_two_integer_products_and_the_faster_gelu(
    opset, axes, gelu, tmp_path
):
    model = build(
        f"""g (float[{axes}, 32] x) => (float[{axes}, 32] y)
        <float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}>
        {{ p = MatMul(x, w1) h = Add(p, b1) {gelu} q = MatMul(a, w2) y = Add(q, x) }}""",
        opset=opset,
        w1=(32, 48),
        b1=(48,),
        w2=(48, 32),
    )
    converted = technique.convert_for_timing("static", prepare(model, 14)).to_model()
    found = kernels(converted, tmp_path)
    assert found["MatMulIntegerToFloat"] == 2 and found["FastGelu"] + found["Gelu"] == 1

    converted.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("a", "h"))
    _, a, h = zoo.run(converted, {"x": 2 * normal(*[5] * len(axes.split()), 32)})
    tanh_form = h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
    np.testing.assert_allclose(a, tanh_form, atol=1e-5)
    np.testing.assert_allclose(a, h * ndtr(h), atol=5e-4)


def test_a_channel_of_outliers_does_not_drown_the_others():
    sizes = np.float32([1000] + [1] * 31)
    model = build(
        "g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }",
        w=normal(32, 32) / sizes[:, None],
    )
    result = compress(model, data=normal(900, 32) * sizes, int8=True)
    assert "smoothed" in result.report["sites"][0]["choice"]
    assert error(result, model, {"x": normal(99, 32, seed=1) * sizes}) < 0.05


def test_a_layer_that_int8_would_hurt_computes_in_float():
    """The answer is a small difference of large inputs."""
    model = build(
        "g (float[N, 32] x) => (float[N, 16] y) { h = MatMul(x, a) y = MatMul(h, b) }",
        a=np.vstack([np.eye(16), -np.eye(16)]).astype("f4"),
        b=(16, 16),
    )
    x = np.tile(300 * normal(900, 16), 2) + normal(900, 32, seed=1)
    result = compress(model, data=x, int8=True)
    first, second = (site["choice"] or "float" for site in result.report["sites"])
    assert "float" in first and "float" not in second
    assert error(result, model, {"x": x}) < 0.05


def test_only_vnni_takes_the_eighth_bit():
    for vnni, peak, cpus in ((False, 63, "any x86 or ARM"), (True, 127, "x86 with VNNI, or ARM")):
        result = compress(zoo.mlp(), data=normal(600, 32), int8=True, vnni=vnni)
        weights = [a for a in zoo.stored(result.model).values() if a.ndim == 2]
        assert (max(np.abs(a).max() for a in weights), result.report["cpus"]) == (peak, cpus)
    with pytest.raises(UserError, match="vnni needs int8"):
        compress(zoo.mlp(), keep=0.5, vnni=True)


@pytest.mark.parametrize(
    "ending", ["out = Identity(normed)", "t = Transpose(table) out = MatMul(normed, t)"]
)
def test_a_table_is_stored_once_in_int8_and_a_mask_survives(ending):
    model = zoo.transformer(ending, 32 if "Identity" in ending else 100)
    result = compress(model, data=zoo.sentences(), int8=True)
    tables = [a.dtype for a in zoo.stored(result.model).values() if a.size == 3200]
    ids = np.array([[5, 6, 7, 0, 0]])
    assert tables == [np.int8]
    assert error(result, model, {"ids": ids, "attention_mask": np.int64(ids > 0)}) < 0.1


def test_a_skipped_layer_stays_in_float_bit_for_bit():
    result = compress(zoo.mlp(), data=normal(600, 32), int8=True, skip=["two"])
    np.testing.assert_array_equal(zoo.stored(result.model)["w2"], zoo.stored(zoo.mlp())["w2"])
    assert [layer["precision"] for layer in result.report["layers"]] == ["int8", None, "int8"]


def test_confidences_beside_boxes_survive():
    x = normal(300, 8, 6, 6)
    result = compress(zoo.detector(), data=x, int8=True)
    found, expected = (zoo.run(one, {"x": x})[0][:, 4:] for one in (result.model, zoo.detector()))
    assert zoo.relative_error(found, expected) < 0.02
    assert result.report["warnings"] == []


def test_a_layer_before_an_activation_and_a_float_layer_runs_in_integers(tmp_path):
    result = compress(zoo.mlp(), data=normal(300, 32), int8=True, only=["one"])
    assert kernels(result.model, tmp_path)["QGemm"] == 1


@pytest.mark.parametrize("format_name", ["static", "smoothed", "dynamic"])
def test_a_product_with_no_bias_before_a_relu_runs_in_integers(format_name, tmp_path):
    model = build(
        """g (float[N, T, 32] x) => (float[N, T, 32] y) {
            h = MatMul(x, w1) r = Relu(h) y = MatMul(r, w2) }""",
        w1=(32, 32),
        w2=(32, 32),
    )
    converted = technique.convert_for_timing(format_name, prepare(model, 14)).to_model()
    assert kernels(converted, tmp_path)["MatMulIntegerToFloat"] == 2


def test_channels_of_very_different_sizes_share_a_scale(monkeypatch):
    """The channels that pass through the residual sum are rescaled, to an equivalent model."""
    model, x = zoo.resnet(), normal(200, 3, 8, 8)
    sizes = np.float32([10] + [1] * 15)
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if tensor.name in ("w0", "b0", "w2", "b2"):
            array = (array.T * sizes).T
        elif tensor.name in ("w1", "w3"):
            array = array / sizes[:, None, None]
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    monkeypatch.setattr(technique, "_WORTH", 1e6)
    options = {"data": x, "int8": True, "skip": ["head"]}
    equalised = error(compress(model, **options), model, {"x": x})
    monkeypatch.setattr(technique, "equalise", lambda working, _: working.network)
    assert equalised < 0.6 * error(compress(model, **options), model, {"x": x})


def test_a_backbone_with_frozen_norms_stays_in_integers_and_keeps_its_small_tokens(
    monkeypatch, tmp_path
):
    """One channel of the tokens is 50 times as large as the others, and the head ignores it."""
    sizes = np.float32([50] + [1] * 15)
    model = build(
        """g (float[N, 8, 6, 6] x) => (float[N, 36, 8] y) <int64[3] flat = {0, 16, 36}> {
            c = Conv(x, w1) m = Mul(c, gain) n = Add(m, offset) r = Relu(n) map = Conv(r, w2)
            f = Reshape(map, flat) t = Transpose<perm=[0, 2, 1]>(f) y = MatMul(t, w3) }""",
        w1=(16, 8, 1, 1),
        gain=2 + normal(1, 16, 1, 1) / 4,
        offset=(1, 16, 1, 1),
        w2=normal(16, 16, 1, 1) * sizes[:, None, None, None],
        w3=normal(16, 8) * (sizes == 1)[:, None],
    )
    monkeypatch.setattr(technique, "_WORTH", 1e6)
    result = compress(model, data=normal(100, 8, 6, 6), int8=True, only=["c", "map"])
    found = kernels(result.model, tmp_path)
    assert (found["QLinearConv"], found["QuantizeLinear"], found["DequantizeLinear"]) == (2, 1, 1)
    assert error(result, model, {"x": normal(20, 8, 6, 6, seed=1)}) < 0.08


def test_a_shape_only_model_runs_on_the_kernels_of_the_fitted_model(monkeypatch, tmp_path):
    monkeypatch.setattr(technique, "_WORTH", 1e6)
    fitted = compress(zoo.resnet(), data=normal(100, 3, 8, 8), int8=True).model
    shape_only = technique.convert_for_timing("static", prepare(zoo.resnet(), 14)).to_model()
    assert kernels(shape_only, tmp_path)["QLinearConv"] == 4
    assert kernels(fitted, tmp_path)["QLinearConv"] == 4


def test_quantisation_never_reaches_what_a_branch_reads():
    """onnxruntime would abort the process, on plain int8 as on ours."""
    model = zoo.build(
        """g (float[N, 8, 6, 6] x, bool[1] flag) => (float[N, 16, 3, 3] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w1) r = Relu(a) b = Conv<pads=[1, 1, 1, 1]>(r, w2)
            pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
            y = If(flag) <
                then_branch = t () => (float[N, 16, 3, 3] negated) { negated = Neg(pooled) },
                else_branch = e () => (float[N, 16, 3, 3] same) { same = Identity(pooled) }> }""",
        w1=(16, 8, 3, 3),
        w2=(16, 16, 3, 3),
    )
    x = zoo.normal(100, 8, 6, 6)
    result = compress(model, data={"x": x, "flag": np.zeros(100, bool)}, int8=True)
    assert [layer["choices"] for layer in result.report["layers"]] == [
        ["int8, static"],
        ["int8 weights, float arithmetic"],
    ]
    feeds = {"x": x, "flag": np.array([True])}
    assert error(result, model, feeds) < 0.03


@pytest.mark.parametrize(
    "between",
    [
        "Pad(r, pads, low)",
        'Resize<mode="cubic">(r, "", scales)',
        "AveragePool<kernel_shape=[2, 2], dilations=[1, 1]>(r)",
        "AveragePool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>(r)",
    ],
)
def test_what_quantisation_would_change_between_convolutions_is_done_in_float(
    between, monkeypatch, tmp_path
):
    model = build(
        f"""g (float[N, 8, 6, 6] x) => (float[N, 8, H, W] y)
        <int64[8] pads = {{0, 0, 1, 1, 0, 0, 1, 1}}, float low = {{-2}},
         float[4] scales = {{1, 1, 2, 2}}>
        {{ a = Conv(x, w1) r = Relu(a) moved = {between} y = Conv(moved, w2) }}""",
        opset=19,
        w1=(8, 8, 1, 1),
        w2=(8, 8, 1, 1),
    )
    monkeypatch.setattr(technique, "_WORTH", 1e6)
    x = normal(60, 8, 6, 6)
    result = compress(model, data=x, int8=True, only=["a", "y"])
    assert kernels(result.model, tmp_path)["QLinearConv"] == 2
    assert error(result, model, {"x": x}) < 0.04


def test_a_matrix_whose_rows_are_also_looked_up_keeps_a_scale_for_each_column():
    model = build(
        """g (float[N, 16] x) => (float[N, 16] y) { h = MatMul(x, w)
            best = ArgMax<axis=1, keepdims=0>(x) row = Gather(w, best) y = Add(h, row) }""",
        w=normal(16, 16) * np.geomspace(0.1, 10, 16, dtype="f4"),
    )
    result = compress(model, data=normal(60, 16), int8=True, only=["h"])
    assert result.report["layers"][0]["precision"] == "int8"
    assert error(result, model, {"x": normal(16, 16, seed=1)}) < 0.01
