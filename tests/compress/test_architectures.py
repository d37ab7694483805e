"""Every kind of model comes out valid and close to the original, or is left with the reason."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image as PIL

from ndspark.compress import compress
from ndspark.compress.analysis.moments import Moments
from ndspark.compress.graph.layers import MAX_COVARIANCE_WIDTH
from ndspark.ml.graph.model.binding import model_inputs
from ndspark.spark_ext.errors import UserError
from tests import outside
from tests.compress import zoo
from tests.compress.zoo import build, normal


def in_constants():
    model = zoo.mlp()
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    nodes += model.graph.node
    graph = helper.make_graph(nodes, "g", model.graph.input, model.graph.output)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)


def old():
    """IR 3, a fixed batch, and weights listed as inputs."""
    model = build(
        """g (float[4, 32] x, float[32, 48] w1, float[48] b1, float[48, 16] w2, float[16] b2)
        => (float[4, 16] y) { h = Gemm(x, w1, b1) a = Relu(h) y = Gemm(a, w2, b2) }""",
        opset=7,
        w1=(32, 48),
        b1=(48,),
        w2=(48, 16),
        b2=(16,),
    )
    model.ir_version = 3
    return model


def unsorted():
    model = zoo.mlp()
    model.graph.node.reverse()
    return model


def functions():
    return build(
        """g (float[N, 32] x) => (float[N, 16] y) { h = local.Dense(x, w1) y = local.Dense(h, w2) }
        <domain: "local", opset_import: ["": 17]>
        Dense (a, w) => (c) { b = MatMul(a, w) c = Tanh(b) }""",
        opset='17, "local": 1',
        w1=(32, 48),
        w2=(48, 16),
    )


def graph(signature, nodes, **weights):
    return lambda: build(f"g {signature} {{ {nodes} }}", **weights)


VECTORS = {"x": normal(203, 32)}
IDS = {"ids": np.random.default_rng(0).integers(100, size=(203, 8))}
MODELS = {
    "residual": (zoo.resnet, {"x": normal(120, 3, 8, 8)}),
    "float16": (lambda: zoo.mlp("float16", np.float16), {"x": np.float16(VECTORS["x"])}),
    "float64": (lambda: zoo.mlp("double", np.float64), {"x": np.float64(VECTORS["x"])}),
    "constants": (in_constants, VECTORS),
    "unsorted": (unsorted, VECTORS),
    "old": (old, VECTORS),
    "functions": (functions, VECTORS),
    "transformer": (zoo.transformer, {**IDS, "attention_mask": np.ones((203, 8), np.int64)}),
    "tied": (
        lambda: zoo.transformer("back = Transpose(table) out = MatMul(normed, back)", 100),
        {**IDS, "attention_mask": np.ones((203, 8), np.int64)},
    ),
    "shared": (
        graph(
            "(float[N, 32] x, float[N, 32] z) => (float[N, 32] y, float[N, 32] other)",
            "same = Identity(w) a = MatMul(x, w) y = Tanh(a) other = Gemm<transB=1>(z, same)",
            w=(32, 32),
        ),
        {**VECTORS, "z": normal(203, 32, seed=1)},
    ),
    "siamese": (
        graph(
            "(float[N, 16, 9] x) => (float[N, 16, 5] y)",
            "a = Conv(x, w, b) r = Relu(a) y = Conv(r, w, b)",
            w=(16, 16, 3),
            b=(16,),
        ),
        {"x": normal(100, 16, 9)},
    ),
    "channels_last": (
        graph(
            "(float[N, 6, 6, 16] x) => (float[N, 6, 6, 16] y)",
            """first = Transpose<perm=[0, 3, 1, 2]>(x) w = Transpose<perm=[3, 2, 0, 1]>(kernel)
            c = Conv<auto_pad="SAME_UPPER">(first, w) last = Transpose<perm=[0, 2, 3, 1]>(c)
            y = Add(last, b)""",
            kernel=zoo.weight((16, 16, 3, 3)).transpose(2, 3, 1, 0).copy(),
            b=(16,),
        ),
        {"x": normal(100, 6, 6, 16)},
    ),
    "grouped_3d": (
        graph(
            "(float[N, 32, 4, 4, 4] x) => (float[N, 32, 2, 2, 2] y)",
            "y = Conv<group=2>(x, w, b)",
            w=(32, 16, 3, 3, 3),
            b=(32,),
        ),
        {"x": normal(100, 32, 4, 4, 4)},
    ),
    "scaled_gemm": (
        graph(
            "(float[N, 32] x) => (float[N, 24] y)",
            "t = Transpose(x) y = Gemm<transA=1, transB=1, alpha=0.5, beta=3.0>(t, w, b)",
            w=(24, 32),
            b=(24,),
        ),
        VECTORS,
    ),
    "sequence": (
        graph(
            "(float[N, 32] x) => (float[N, 32] y)",
            """h = MatMul(x, w1) both = SequenceConstruct(h, x) a = MatMul(h, w2) b = MatMul(a, w3)
            back = SequenceAt(both, one) y = Add(b, back)""",
            w1=(32, 32),
            w2=(32, 32),
            w3=(32, 32),
            one=np.array(1),
        ),
        VECTORS,
    ),
}


BOUNDS = {  # on the relative error at 0.7: fitted on rows, and blind
    "residual": (0.005, 0.14),
    "float16": (0.0012, 0.07),
    "float64": (0.0012, 0.07),
    "constants": (0.0012, 0.07),
    "unsorted": (0.0012, 0.07),
    "old": (0.004, 0.007),
    "functions": (0.004, 0.014),
    "transformer": (0.0002, 0.0006),
    "tied": (0.00005, 0.0006),
    "shared": (0.008, 0.008),
    "siamese": (0.035, 0.4),
    "channels_last": (0.025, 0.34),
    "grouped_3d": (0.006, 0.006),
    "scaled_gemm": (0.011, 0.01),
    "sequence": (0.0006, 0.008),
}


def interface(model):
    return [model_inputs(model), list(model.graph.output), list(model.metadata_props)]


@pytest.mark.parametrize("mode", ["params", "macs", "blind"])
@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_valid_small_and_close(name, mode):
    make, data = MODELS[name]
    model = make()
    helper.set_model_props(model, {"classes": "a,b"})
    before = model.SerializeToString()
    options = {} if mode == "blind" else {"data": data, "budget": mode}
    result = compress(model, keep=0.7, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result.model, full_check=True)
    assert interface(result.model) == interface(model)
    measure = "macs" if mode == "macs" else "parameters"
    assert result.report["after"][measure] <= 0.7 * result.report["before"][measure]
    assert result.report["after"]["parameters"] == zoo.parameters(result.model)
    bound_with_rows, blind_bound = BOUNDS[name]
    bound = blind_bound if mode == "blind" else bound_with_rows
    feeds = {key: column[:4] for key, column in data.items()}
    for found, expected in zip(zoo.run(result.model, feeds), zoo.run(model, feeds), strict=True):
        assert found.dtype == expected.dtype
        assert zoo.relative_error(found, expected) < bound


def test_a_shared_weight_is_one_layer_and_stays_shared():
    make, data = MODELS["shared"]
    result = compress(make(), keep=0.5, data=data)
    (layer,) = result.report["layers"]
    assert len(result.model.graph.initializer) == 2
    assert zoo.parameters(result.model) == 64 * layer["ranks"][0]


def test_external_data(tmp_path):
    onnx.save(zoo.mlp(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    found, expected = (compress(m, keep=0.5).model for m in (tmp_path / "m.onnx", zoo.mlp()))
    np.testing.assert_equal(zoo.stored(found), zoo.stored(expected))


def test_layers_that_are_left_say_why():
    model = build(
        """g (float[N, 16, 4, 4] x, bool flag) => (float[N, 16] y) {
            depthwise = Conv<group=16, pads=[1, 1, 1, 1]>(x, w1)
            up = ConvTranspose(depthwise, w2)
            pooled = GlobalAveragePool(up)
            flat = Flatten(pooled)
            plain = MatMul(flat, w3)
            exposed = MatMul(plain, w4)
            total = ReduceSum(w4)
            summed = Add(exposed, total)
            w5 = DequantizeLinear(bytes, scale)
            quantised = MatMul(summed, w5)
            y = If(flag) <
                then_branch = a () => (float[N, 16] inner) { inner = MatMul(quantised, w6) },
                else_branch = b () => (float[N, 16] same) { same = Identity(plain) }>
        }""",
        w1=(16, 1, 3, 3),
        w2=(16, 16, 2, 2),
        w3=(16, 16),
        w4=(16, 16),
        w6=(16, 16),
        bytes=np.ones((16, 16), np.int8),
        scale=np.array(0.1, "f"),
    )
    result = compress(model, keep=0.99)
    assert {name: layer["reason"] for name, layer in zoo.layers(result).items()} == {
        "depthwise": "it has fewer than 8 channels in each group (1 in, 1 out)",
        "up": "there is no factorisation for ConvTranspose",
        "plain": None,
        "exposed": "its weight is also read by another kind of node",
        "quantised": "its weight is computed or quantised",
        "inner": "it is inside the body of If",
    }
    for flag in (True, False):
        feeds = {"x": normal(2, 16, 4, 4), "flag": np.array(flag)}
        assert zoo.run(result.model, feeds)[0].shape == (2, 16)


def test_a_layer_too_wide_for_a_covariance_is_fitted_on_its_outputs(monkeypatch):
    """Its weight has full rank. Only statistics can show that the rows span four dimensions."""
    channels = MAX_COVARIANCE_WIDTH // 9 + 1
    model = build(
        f"g (float[N, {channels}, 3, 3] x) => (float[N, 16, 1, 1] y) {{ y = Conv(x, w, b) }}",
        w=normal(16, channels, 3, 3),
        b=(16,),
    )
    x = np.tensordot(normal(320, 4, seed=1), normal(4, channels, 3, 3, seed=2), axes=1)
    covariance_widths = set()
    from_patches = Moments.from_patches

    def record_width(patches, *rest):
        covariance_widths.add(patches.shape[-1])
        return from_patches(patches, *rest)

    monkeypatch.setattr(Moments, "from_patches", record_width)
    result = compress(model, keep=0.3, data=x[:300])
    layer = zoo.layers(result)["y"]
    assert covariance_widths == {16}
    assert (layer["method"], layer["ranks"]) == ("svd", [4])
    # With 300 rows, regularisation enlarges the covariance's diagonal by 1%, so the fit is inexact.
    assert result.report["after"]["relative_error"] < 0.01
    new_rows = {"x": x[300:]}
    assert zoo.relative_error(zoo.run(result.model, new_rows), zoo.run(model, new_rows)) < 0.01


def test_masked_positions_count_in_neither_statistics_nor_scores():
    rows = zoo.sentences()
    results = []
    mask = np.array([np.arange(12) < len(row) for row in rows["ids"]], np.int64)
    for filler in (0, 57):
        ids = np.array([np.pad(r, (0, 12 - len(r)), constant_values=filler) for r in rows["ids"]])
        results.append(
            compress(zoo.transformer(), keep=0.4, data={"ids": ids, "attention_mask": mask})
        )
    results.append(compress(zoo.transformer(), keep=0.4, data=rows))
    first, other, ragged = (result.report for result in results)
    assert first["layers"] == other["layers"]
    assert results[0].model == results[1].model
    assert ragged["after"]["cosine"] == pytest.approx(first["after"]["cosine"], abs=1e-3)


def test_images_of_several_sizes():
    images = [normal(3, size, size + 1, seed=seed) for seed, size in enumerate([6, 8, 9] * 40)]
    assert compress(zoo.resnet(), keep=0.5, data=images).report["after"]["agreement"] > 90


def test_a_model_that_outputs_only_a_class():
    model = zoo.mlp()
    model.graph.node.append(helper.make_node("ArgMax", ["logits"], ["best"], axis=1, keepdims=0))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("best", 7, ["N"]))
    report = compress(model, keep=0.6, data=zoo.labelled(zoo.mlp()), label="y").report
    assert report["score"] == "kl"
    assert report["before"]["accuracy"] == 100 and report["after"]["accuracy"] > 90


def test_a_regressor_is_scored_on_its_values():
    model = MODELS["scaled_gemm"][0]()
    data = {**VECTORS, "target": zoo.run(model, VECTORS)[0] + 2}
    report = compress(model, keep=0.5, data=data, label="target").report
    assert (report["score"], report["after"]["accuracy"]) == ("squared", None)
    assert report["before"]["rmse"] == pytest.approx(2, rel=1e-5)


SHIPPED = Path(__file__).parents[2] / "jobs/demo/fashion_resnet14.onnx"
# Each export with the error that it may have at 0.6, or with the whole of its refusal.
REFUSED = "keep 0.6 cannot be reached: no layer can be cut"
EXPORTS = {
    "fashion_resnet14": 0.1,
    "cifar10-resnet20": 0.1,
    "tf-keras-dynamic": 0.0015,
    "tf-keras-static": 0.0015,
    "resize-image-450x600-300x400": REFUSED,
    "check-container": REFUSED,
    "add-scalars": REFUSED,
}


def rows_for(path):
    if path == SHIPPED:
        with np.load(SHIPPED.with_name("fashion_sample.npz")) as sample:
            return (np.float32(sample["image"][:100, None]) / 255 - 0.5) / 0.5
    if "cifar" in path.name:
        horse = np.float32(PIL.open(outside.path("media/horse5.png")).convert("RGB")) / 255
        horse = (horse - np.float32([0.4914, 0.4822, 0.4465])) / np.float32([0.2023, 0.1994, 0.201])
        moved = [np.roll(horse, np.divmod(n, 10), axis=(0, 1)) for n in range(100)]
        return np.stack(moved).transpose(0, 3, 1, 2)
    return normal(600, 10)


@pytest.mark.parametrize("name", EXPORTS)
def test_real_exports(name):
    path = SHIPPED if name == SHIPPED.stem else outside.path(f"onnx/{name}.onnx")
    expected = EXPORTS[name]
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            compress(path, keep=0.6)
        return
    methods = ["prune"] if "resnet" in name else None  # factorising them takes long
    rows, original = rows_for(path), onnx.load(path)
    result = compress(path, keep=0.6, data=rows[4:], held_out=8, methods=methods)
    onnx.checker.check_model(result.model, full_check=True)
    assert "<h1>" in result._repr_html_()
    assert zoo.parameters(result.model) <= 0.6 * result.report["before"]["parameters"]
    fresh = [{model_inputs(original)[0].name: row[None]} for row in rows[:4]]
    outputs = [zoo.run(result.model, feeds)[0] for feeds in fresh]
    original_outputs = [zoo.run(original, feeds)[0] for feeds in fresh]
    assert zoo.relative_error(outputs, original_outputs) < expected
