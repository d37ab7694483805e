"""Test accuracy of the reference model at several shares of its parameters, and blind."""

from benchmarks.common import MODEL
from benchmarks.compress_common import test_accuracy, training_rows
from compress import compress, sweep

if __name__ == "__main__":
    print(f"original: {test_accuracy(MODEL):.2f}")
    results = sweep(MODEL, [0.4, 0.2, 0.1, 0.05], data=training_rows(), label="label")
    for result in [*results, compress(MODEL, keep=0.25)]:
        report = result.report
        after, before = report["after"], report["before"]
        shares = ", ".join(f"{after[n] / before[n]:.3f} of the {n}" for n in ("parameters", "macs"))
        print(
            f"{report['mode']}, keep {report['keep']}: {test_accuracy(result.model):.2f}, {shares}"
        )
