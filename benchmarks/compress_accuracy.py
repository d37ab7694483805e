"""The test accuracy of the reference model at several shares of its parameters.

It is fitted on rows, with low rank alone and then with pruning too. The last result uses no rows.
"""

import tempfile

from benchmarks.common import MODEL
from benchmarks.compress_common import results_of, test_accuracy, training_rows
from ndspark.compress import compress, sweep


def print_result(result):
    report = result.report
    before, after = report["before"], report["after"]
    shares = ", ".join(
        f"{after[key] / before[key]:.3f} of the {key}" for key in ("parameters", "macs")
    )
    request = f"{report['mode']}, {'+'.join(report['methods'])}, keep {report['keep']}"
    print(f"{request}: {test_accuracy(result.model):.2f}, {shares}", flush=True)


def main():
    print(f"original: {test_accuracy(MODEL):.2f}")
    with tempfile.TemporaryDirectory() as cache:
        options = {"data": training_rows(), "label": "label", "cache": cache}
        keeps = [0.4, 0.2, 0.1, 0.05]
        for methods in (["factorise"], None):
            for result in results_of(sweep, MODEL, keeps, methods=methods, **options):
                print_result(result)
    print_result(compress(MODEL, keep=0.25))


if __name__ == "__main__":
    main()
