"""The reference model's speed-up and test accuracy under latency budgets.

    python -m benchmarks.compress_latency float32|int8 KEEP...

The results are timed again here, in turn with the original and the int8 baseline, at batch 32 on
one thread. That baseline is onnxruntime's own quantiser on the original, calibrated on 128 rows.
"""

import sys
import time

import numpy as np
import onnx

from benchmarks.common import MODEL
from benchmarks.compress_common import results_of, stage_seconds, test_accuracy, training_rows
from ndspark.compress import sweep
from ndspark.compress.evaluate.int8_baseline import quantize
from ndspark.ml.graph.running.runtime import make_session

ROUNDS = 60


def median_milliseconds(models, images):
    """Run some named models in turn, and return each one's median time."""
    sessions = {name: make_session(model, threads=1) for name, model in models.items()}
    times = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, session in sessions.items():
            start = time.perf_counter()
            session.run(None, {"image": images})
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * np.median(seconds) for name, seconds in times.items()}


def main(int8, keeps):
    rows = training_rows()
    original = onnx.load(MODEL)
    results = results_of(
        sweep, original, keeps, budget="latency", int8=int8, data=rows, label="label"
    )
    models = {"int8 baseline": quantize(original, [{"image": rows["image"][:128]}], vnni=False)}
    models |= {keep: result.model for keep, result in zip(keeps, results, strict=True)}
    times = median_milliseconds({"original": original, **models}, rows["image"][:32])
    print(f"original {times['original']:.2f} ms; stages: {stage_seconds(results[-1].report)}")
    for name, model in models.items():
        print(
            f"{name}: {times[name]:.2f} ms, {times['original'] / times[name]:.2f}x the original, "
            f"{times['int8 baseline'] / times[name]:.2f}x the int8 baseline, "
            f"accuracy {test_accuracy(model):.2f}"
        )


if __name__ == "__main__":
    main(int8=sys.argv[1] == "int8", keeps=[float(keep) for keep in sys.argv[2:]])
