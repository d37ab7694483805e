"""How often a result loses more than `max_drop` on fresh rows.

    python -m benchmarks.compress_drop [SEEDS]

A perceptron is trained on half of Fashion-MNIST's training images. Each seed compresses it against
another sample of the other half, and the result is judged on the 10,000 test images.
"""

import sys
import warnings
from functools import partial

import numpy as np
import onnx
from sklearn.metrics import accuracy_score, f1_score, log_loss
from sklearn.neural_network import MLPClassifier

from benchmarks.common import fashion
from ndspark.compress import compress
from ndspark.ml.graph.running.runtime import make_session

HALF = 30_000

# Each case is a metric, the points of it that may be lost, and how many rows the job is given.
CASES = [
    ("accuracy", 1, 12_000),
    ("accuracy", 2, 3_000),
    ("cross_entropy", 5, 6_000),
    ("f1_macro", 2, 6_000),
]
CLASS_METRICS = {"accuracy": accuracy_score, "f1_macro": partial(f1_score, average="macro")}


def small_images(split):
    """Return a split's images at 14 by 14 pixels, flat and from 0 to 1, and their labels."""
    images, labels = fashion(split)
    halved = images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4), dtype="f4")
    return halved.reshape(-1, 196) / 255, labels


def train_perceptron(x, y):
    network = MLPClassifier((128, 96), max_iter=12, random_state=0).fit(x, y)
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[N, 196] x) => (float[N, 10] chances) {
            a = Gemm(x, w0, b0) b = Relu(a) c = Gemm(b, w1, b1) d = Relu(c)
            logits = Gemm(d, w2, b2) chances = Softmax(logits) }""")
    for prefix, arrays in (("w", network.coefs_), ("b", network.intercepts_)):
        for index, array in enumerate(arrays):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"{prefix}{index}"))
    return model


def points_lost(metric, original, model, x, y):
    """Measure a drop with scikit-learn. For cross-entropy, a point is a rise of one percent."""
    before = make_session(original).run(None, {"x": x})[0]
    after = make_session(model).run(None, {"x": x})[0]
    if metric == "cross_entropy":
        return 100 * (log_loss(y, after) / log_loss(y, before) - 1)
    score = CLASS_METRICS[metric]
    return 100 * (score(y, before.argmax(axis=1)) - score(y, after.argmax(axis=1)))


def main(seeds):
    warnings.simplefilter("ignore")
    x, y = small_images("train")
    test_x, test_y = small_images("test")
    model = train_perceptron(x[:HALF], y[:HALF])
    for metric, max_drop, count in CASES:
        drops, shares = [], []
        for seed in range(seeds):
            chosen = HALF + np.random.default_rng(seed).permutation(HALF)[:count]
            data = {"x": x[chosen], "y": y[chosen]}
            result = compress(
                model, max_drop=max_drop, metric=metric, data=data, label="y", seed=seed
            )
            drops.append(points_lost(metric, model, result.model, test_x, test_y))
            report = result.report
            shares.append(report["after"]["parameters"] / report["before"]["parameters"])
        over = sum(drop > max_drop for drop in drops)
        print(
            f"{metric} within {max_drop} on {count} rows: over the limit in {over} of {seeds}, "
            f"mean drop {np.mean(drops):.2f}, most {max(drops):.2f}, "
            f"{np.mean(shares):.2f} of the parameters",
            flush=True,
        )


if __name__ == "__main__":
    main(seeds=int(sys.argv[1]) if len(sys.argv) > 1 else 10)
