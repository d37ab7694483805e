"""Speed-up and test accuracy under a latency budget: `compress_latency float32|int8 KEEP...`.

The results are timed again here, in turn with the original and plain int8, at batch 32 on one
thread. Plain int8 is onnxruntime's own quantiser on the original, calibrated on 128 rows.
"""

import sys
import time

import numpy as np
import onnx

from benchmarks.common import MODEL
from benchmarks.compress_common import stages, test_accuracy, training_rows
from ndspark.compress import sweep
from ndspark.compress.evaluate.int8_baseline import quantize
from ndspark.ml.graph.running.runtime import make_session


def milliseconds(models, batch, rounds=60):
    sessions, times = [make_session(model, threads=1) for model in models], []
    for _ in range(rounds):
        for session in sessions:
            start = time.perf_counter()
            session.run(None, {"image": batch})
            times.append(time.perf_counter() - start)
    return 1e3 * np.median(np.reshape(times, (rounds, -1)), axis=0)


if __name__ == "__main__":
    int8, keeps = sys.argv[1] == "int8", [float(keep) for keep in sys.argv[2:]]
    rows, original = training_rows(), onnx.load(MODEL)
    results = sweep(original, keeps, budget="latency", int8=int8, data=rows, label="label")
    plain = quantize(original, [{"image": rows["image"][:128]}], vnni=False)
    models = [original, plain, *(result.model for result in results)]
    times = milliseconds(models, rows["image"][:32])
    print(f"original {times[0]:.2f} ms; stages: {stages(results[-1].report)}")
    for name, model, found in zip(["plain int8", *keeps], models[1:], times[1:], strict=True):
        ratios = f"{times[0] / found:.2f}x the original, {times[1] / found:.2f}x plain int8"
        print(f"{name}: {found:.2f} ms, {ratios}, accuracy {test_accuracy(model):.2f}")
