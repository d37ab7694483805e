"""A model that onnxruntime's optimiser saved is prepared as standard ONNX with the same outputs."""

import onnx
import onnxruntime as ort
import pytest

from ndspark.compress import compress
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.prepare import prepare
from tests.compress import zoo
from tests.compress.zoo import build, normal

EXTENDED = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
ALL = ort.GraphOptimizationLevel.ORT_ENABLE_ALL


def optimised(model, level, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    options.log_severity_level = 4
    ort.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "optimised.onnx")


def assert_prepared_whole(model, saved, x):
    assert any(node.domain for node in saved.graph.node)
    network = prepare(saved)
    assert {node.op_type for node in network.nodes if node.domain} <= {"Gelu"}
    layers = find_layers(network)
    assert [layer.skip_reason for layer in layers] == [None] * len(find_layers(prepare(model)))
    (found,), (expected,) = (zoo.run(one, {"x": x}) for one in (network.to_model(), model))
    assert found.shape == expected.shape and zoo.relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("level", [EXTENDED, ALL])
@pytest.mark.parametrize(
    "activation",
    [
        "b = Relu(a)",
        "b = Clip(a, low, high)",
        "b = LeakyRelu<alpha=0.3>(a)",
        "b = HardSigmoid<alpha=0.3, beta=0.4>(a)",
        "b = HardSwish(a)",
        "s = Sigmoid(a) b = Mul(a, s)",
    ],
)
def test_convolutions(activation, level, tmp_path):
    model = build(
        f"""g (float[N, 3, 8, 6] x) => (float[N, 8, 6, 5] y)
        <float low = {{-0.5}}, float high = {{2}}, float[4] twice = {{1, 1, 2, 2}}> {{
            a = Conv<pads=[1, 1, 1, 0]>(x, w1, b1) {activation}
            c = Conv<group=32, pads=[1, 1, 1, 1]>(b, w2) d = Add(c, b) e = Relu(d)
            mean = GlobalAveragePool(e) q = Conv(mean, w3) gate = Sigmoid(q) f = Mul(e, gate)
            h = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(f) i = Conv(h, w4) j = Tanh(i)
            k = Softplus(j) l = Conv(k, w5)
            m = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">
                (l, "", twice)
            y = Transpose<perm=[0, 2, 3, 1]>(m) }}""",
        w1=(32, 3, 3, 2),
        b1=(32,),
        w2=normal(32, 1, 3, 3),
        w3=(32, 32, 1, 1),
        w4=(20, 32, 1, 1),
        w5=(5, 20, 1, 1),
    )
    assert_prepared_whole(model, optimised(model, level, tmp_path), normal(3, 3, 8, 6))


@pytest.mark.parametrize(
    "nodes",
    [
        "f = Flatten<axis=2>(x) a = Gemm<transB=1>(f, w, b) y = LeakyRelu<alpha=0.3>(a)",
        "f = Flatten<axis=2>(x) a = Gemm(f, w, b) y = HardSigmoid<alpha=0.3, beta=0.4>(a)",
        "a = MatMul(x, w) y = Mul(a, half)",
        "a = MatMul(x, w) t = Transpose<perm=[0, 2, 1]>(a) p = MatMul(x, t) y = Div(p, half)",
        "t = Transpose<perm=[1, 2, 0]>(x) u = Transpose<perm=[1, 0, 2]>(x) y = MatMul(t, u)",
        "a = MatMul(x, w) c = Add(a, b) y = Gelu(c)",
        "a = MatMul(x, w) c = Add(a, b) d = Add(c, x) y = LayerNormalization(d, b, b)",
    ],
)
def test_matrices(nodes, tmp_path):
    text = f"g (float[N, 5, 16] x) => (float[] y) <float half = {{0.5}}> {{ {nodes} }}"
    model = build(text, opset=20, w=(16, 16), b=(16,))
    assert_prepared_whole(model, optimised(model, EXTENDED, tmp_path), normal(3, 5, 16))


@pytest.mark.parametrize("options", [{"keep": 0.6}, {"int8": True}])
@pytest.mark.parametrize("level", [EXTENDED, ALL])
def test_a_saved_model_compresses(level, options, tmp_path):
    saved, x = optimised(zoo.resnet(), level, tmp_path), normal(150, 3, 8, 8)
    result = compress(saved, data=x, **options)
    assert result.model.ByteSize() < 0.7 * saved.ByteSize()
    (found,), (expected,) = (zoo.run(one, {"x": x}) for one in (result.model, zoo.resnet()))
    assert zoo.relative_error(found, expected) < 0.06
    assert result.report["onnxruntime_only"] == []
