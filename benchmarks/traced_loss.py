"""Time traced losses against graphs built by hand from the fewest ONNX operators.

The two graphs of a loss run in sessions with the same settings, in turns, on the same arrays. The
result is a Markdown table of their median times.
"""

import argparse
import time

import numpy as np
from onnx import helper, numpy_helper
from scipy.special import expit

from ndspark.ml import losses
from ndspark.ml.graph import trace
from ndspark.ml.graph.running.runtime import make_session

VALUES_PER_ROW = 10
# The hand-built graphs can read these constants by name.
CONSTANTS = {"zero": 0, "half": 0.5, "one": 1, "low": 1e-6, "high": 1 - 1e-6}


@trace
def squared_error(x, y):
    return np.sum((x - y) ** 2, keepdims=True)


@trace
def clipped_log_loss(y, s, eps=1e-6):
    p = np.clip(expit(-s), eps, 1 - eps)
    return np.sum((1 - y) * np.log(1 - p) + y * np.log(p), keepdims=True)


# The hand-built graph of each loss, with a line `result = Operator operand...` for each node.
HAND_BUILT = {
    squared_error: """
        difference = Sub x y
        square = Mul difference difference
        loss = ReduceSum square
    """,
    clipped_log_loss: """
        minus_s = Neg s
        sigmoid = Sigmoid minus_s
        p = Clip sigmoid low high
        not_y = Sub one y
        not_p = Sub one p
        log_not_p = Log not_p
        negative_term = Mul not_y log_not_p
        log_p = Log p
        positive_term = Mul y log_p
        terms = Add negative_term positive_term
        loss = ReduceSum terms
    """,
    losses.squared: """
        difference = Sub prediction label
        square = Mul difference difference
        loss = ReduceMean square
    """,
    losses.huber: """
        difference = Sub prediction label
        error = Abs difference
        capped = Min error one
        half_capped = Mul capped half
        rest = Sub error half_capped
        terms = Mul capped rest
        loss = ReduceMean terms
    """,
    losses.log_loss: """
        softplus = Softplus prediction
        product = Mul prediction label
        terms = Sub softplus product
        loss = ReduceMean terms
    """,
    losses.cross_entropy: "loss = SoftmaxCrossEntropyLoss prediction label",
}


def build_by_hand(listing, feed):
    """Build the model for a listing of `HAND_BUILT`, with the arrays of `feed` as its inputs."""
    nodes = []
    for line in listing.strip().splitlines():
        result, _, op_type, *operands = line.split()
        nodes.append(helper.make_node(op_type, operands, [result]))
    inputs = []
    for name, array in feed.items():
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        inputs.append(helper.make_tensor_value_info(name, element_type, [None] * array.ndim))
    constants = [
        numpy_helper.from_array(np.float32(value), name) for name, value in CONSTANTS.items()
    ]
    output = helper.make_tensor_value_info("loss", helper.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "by_hand", inputs, [output], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def make_feeds(rows):
    """Return random inputs of this many rows for each loss."""
    rng = np.random.default_rng(0)
    scores, targets = rng.normal(size=(2, rows, VALUES_PER_ROW)).astype(np.float32)
    binary_labels = (targets > 0).astype(np.float32)
    return {
        squared_error: {"x": scores, "y": targets},
        clipped_log_loss: {"y": binary_labels, "s": scores},
        losses.squared: {"prediction": scores, "label": targets},
        losses.huber: {"prediction": scores, "label": targets},
        losses.log_loss: {"prediction": scores, "label": binary_labels},
        losses.cross_entropy: {"prediction": scores, "label": targets.argmax(1)},
    }


def median_microseconds(sessions, feed, seconds):
    """Run the sessions in turns for some seconds, and return each one's median time for a run."""
    rounds = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        times = []
        for session in sessions:
            start = time.perf_counter()
            session.run(None, feed)
            times.append(time.perf_counter() - start)
        rounds.append(times)
    warm_up_rounds = len(rounds) // 5
    return np.median(rounds[warm_up_rounds:], axis=0) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[256, 10_000, 100_000])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each line of the table")
    arguments = parser.parse_args()
    print("| Loss | Rows | Traced, µs | By hand, µs | Ratio |\n|---|--:|--:|--:|--:|")
    for rows in arguments.rows:
        for loss, feed in make_feeds(rows).items():
            models = [loss.to_onnx(**feed), build_by_hand(HAND_BUILT[loss], feed)]
            sessions = [make_session(model, threads=1) for model in models]
            # The times compare only if both graphs compute the same loss.
            results = [session.run(None, feed)[0].item() for session in sessions]
            np.testing.assert_allclose(*results, rtol=1e-3)
            traced, hand = median_microseconds(sessions, feed, arguments.seconds)
            print(f"| {loss.name} | {rows:,} | {traced:,.0f} | {hand:,.0f} | {traced / hand:.2f} |")


if __name__ == "__main__":
    main()
