"""Small models of many architectures, written in ONNX's text syntax, and rows to feed them."""

import numpy as np
import onnx
from onnx import numpy_helper

from ndspark.compress import CompressionFailed, compress
from ndspark.ml.graph.running.runtime import make_session


def weight(shape, seed=0, decay=0.6):
    """Return a weight whose singular values fall off, as a trained one's do."""
    random = np.random.default_rng([seed, *shape])
    matrix = random.normal(size=(shape[0], int(np.prod(shape[1:]))))
    if len(shape) == 1:
        return (0.1 * matrix[:, 0]).astype(np.float32)
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    matrix = (u * decay ** np.arange(len(s))) @ vt
    return (matrix.reshape(shape) * min(matrix.shape) ** 0.5).astype(np.float32)


def build(text, opset=17, dtype=np.float32, **weights):
    """Parse a graph. A weight is an array, or a shape to fill."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    for seed, (name, value) in enumerate(weights.items()):
        array = weight(value, seed).astype(dtype) if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def run(model, feeds):
    return make_session(model, threads=1).run(None, dict(feeds))


def even_if_failed(model, **options):
    """Compress a model, for a test whose cut is so deep that the result may collapse."""
    try:
        return compress(model, **options)
    except CompressionFailed as failure:
        return failure.results[0]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def relative_error(found, expected):
    found, expected = np.float64(found), np.float64(expected)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def stored(model):
    return {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}


def parameters(model):
    arrays = stored(model).values()
    return sum(array.size for array in arrays if array.dtype.kind == "f" and array.ndim)


def layers(result):
    return {layer["name"]: layer for layer in result.report["layers"]}


def mlp(kind="float", dtype=np.float32):
    return build(
        f"""mlp ({kind}[N, 32] x) => ({kind}[N, 10] logits) {{
            one = Gemm<transB=1>(x, w1, b1)
            a = Relu(one)
            two = MatMul(a, w2)
            biased = Add(two, b2)
            b = Relu(biased)
            logits = Gemm(b, w3, b3)
        }}""",
        dtype=dtype,
        w1=(48, 32),
        b1=(48,),
        w2=(48, 40),
        b2=(40,),
        w3=(40, 10),
        b3=(10,),
    )


def labelled(model, count=600):
    x = normal(count, 32)
    return {"x": x, "y": run(model, {"x": x})[0].argmax(axis=1)}


def resnet():
    norm = {name: 1 + weight((16,), seed) for seed, name in enumerate(("g", "h", "m", "v"))}
    return build(
        """resnet (float[N, 3, H, W] x) => (float[N, 10] chances) {
            stem = Conv<pads=[1, 1, 1, 1]>(x, w0, b0)
            a = Relu(stem)
            one = Conv<pads=[1, 1, 1, 1]>(a, w1)
            normed = BatchNormalization(one, g, h, m, v)
            b = Relu(normed)
            two = Conv<pads=[1, 1, 1, 1]>(b, w2, b2)
            summed = Add(two, a)
            c = Relu(summed)
            three = Conv<strides=[2, 2]>(c, w3, b3)
            d = Relu(three)
            pooled = GlobalAveragePool(d)
            flat = Flatten(pooled)
            head = Gemm<transB=1>(flat, w4)
            chances = Softmax(head)
        }""",
        w0=(16, 3, 3, 3),
        b0=(16,),
        w1=(16, 16, 3, 3),
        w2=(16, 16, 3, 3),
        **{"b2": (16,), "w3": (24, 16, 3, 3), "b3": (24,), "w4": (10, 24), **norm},
    )


def transformer(ending="out = Identity(normed)", width=32):
    return build(
        f"""encoder (int64[N, T] ids, int64[N, T] attention_mask) => (float[N, T, {width}] out)
        <int64[1] one = {{1}}, float big = {{1e9}}, float unit = {{1}}> {{
            tokens = Gather(table, ids)
            q = MatMul(tokens, wq)
            k = MatMul(tokens, wk)
            kt = Transpose<perm=[0, 2, 1]>(k)
            scores = MatMul(q, kt)
            real = Cast<to=1>(attention_mask)
            below = Sub(real, unit)
            penalty = Mul(below, big)
            spread = Unsqueeze(penalty, one)
            masked = Add(scores, spread)
            attention = Softmax(masked)
            mixed = MatMul(attention, tokens)
            up = MatMul(mixed, wu)
            biased = Add(bu, up)
            bent = Tanh(biased)
            down = MatMul(bent, wd)
            summed = Add(down, tokens)
            normed = LayerNormalization(summed, gain)
            {ending}
        }}""",
        table=(100, 32),
        wq=(32, 16),
        wk=(32, 16),
        wu=(32, 64),
        bu=(64,),
        wd=(64, 32),
        gain=np.ones(32, np.float32),
    )


def sentences(count=300):
    random = np.random.default_rng(0)
    ids = [random.integers(1, 100, random.integers(3, 12)) for _ in range(count)]
    return {"ids": ids, "attention_mask": [np.ones_like(row) for row in ids]}


def detector():
    """Boxes in pixels and confidences from 0 to 1, side by side in one output."""
    return build(
        """g (float[N, 8, 6, 6] x) => (float[N, 12, 36] y)
        <int64[3] s = {0, 12, 36}, float side = {640}> {
            a = Conv<pads=[1, 1, 1, 1]>(x, w) r = Relu(a)
            box = Conv(r, wb) unit = Sigmoid(box) pixels = Mul(unit, side)
            classes = Conv(r, wc) chances = Sigmoid(classes)
            both = Concat<axis=1>(pixels, chances) y = Reshape(both, s) }""",
        w=normal(16, 8, 3, 3) / 8,
        wb=normal(4, 16, 1, 1) / 4,
        wc=normal(8, 16, 1, 1, seed=1) / 4,
    )
