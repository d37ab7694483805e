"""Distil the reference model, from a table or from arrays.

    python -m benchmarks.compress_distill [--rows N] [--seeds 1] CASE...
    python -m benchmarks.compress_distill --in-process resnet14-0.05 resnet14-0.02

Each job's figures are added to `results.jsonl` in the working folder, and their means are printed.
"""

import argparse
import time
from pathlib import Path

from benchmarks.common import MODEL
from benchmarks.compress_common import (
    ingest,
    ndspark,
    print_means,
    record,
    results_of,
    test_accuracy,
    training_figures,
    training_rows,
)
from ndspark.compress import compress

# The rows that each case distils on, which take under 30 minutes on two cores. "resnet14" is the
# reference model, and the number after it is the share to keep.
ROWS = {
    "resnet14-0.05": 120_000,
    "resnet14-0.02": 240_000,
    "executors": 120_000,
    "steps": 90_000,
}


def distil_reference(folder, keep, rows, seed, *extra_flags):
    """Distil the reference model from a table."""
    table = ingest(folder / "fashion", **training_rows())
    out = folder / "small.onnx"
    flags = ["--keep", keep, "--distill", rows, "--seed", seed, "--out", out, "--overwrite"]
    report, seconds, peaks = ndspark("compress", MODEL, "--data", table, *flags, *extra_flags)
    figures = {"test": test_accuracy(out), "seconds": seconds, "peak MB": max(peaks.values())}
    return figures | training_figures(report)


def distil_in_process(keep, rows, seed):
    """Distil the reference model from arrays, with no Spark, and on a GPU if torch sees one."""
    import torch

    options = {"keep": float(keep), "data": training_rows(), "label": "label", "seed": seed}
    (undistilled,) = results_of(compress, MODEL, **options)
    start = time.perf_counter()
    (result,) = results_of(compress, MODEL, distill=rows, **options)
    figures = {
        "seconds": time.perf_counter() - start,
        "test": test_accuracy(result.model),
        "test undistilled": test_accuracy(undistilled.model),
        "device": torch.cuda.get_device_name() if torch.cuda.is_initialized() else "CPU",
    }
    return figures | training_figures(result.report)


def compare_steps(rows, seed):
    """Compare a deep cut at once with two shallower ones that share the same rows of training."""
    options = {"data": training_rows(), "label": "label", "seed": seed}
    (at_once,) = results_of(compress, MODEL, keep=0.02, distill=rows, **options)
    (halfway,) = results_of(compress, MODEL, keep=0.06, distill=rows // 3, **options)
    (in_steps,) = results_of(
        compress, halfway.model, keep=1 / 3, distill=rows - rows // 3, **options
    )
    results = {"at once": at_once, "halfway": halfway, "in steps": in_steps}
    return {name: test_accuracy(result.model) for name, result in results.items()}


def compare_executors(folder, rows, seed):
    """Time the teacher and the training, on one executor of one core and then on two."""
    on_one = distil_reference(folder, 0.05, rows, seed, "--master", "local-cluster[1,1,1024]")
    on_two = distil_reference(folder, 0.05, rows, seed, "--master", "local-cluster[2,1,1024]")
    slow, fast = (run["answering seconds"] + run["training seconds"] for run in (on_one, on_two))
    return {
        "seconds on one": slow,
        "on two": fast,
        "speed-up": slow / fast,
        "test on one": on_one["test"],
        "test on two": on_two["test"],
    }


def measure(options, case, seed):
    rows = options.rows or ROWS[case]
    if case == "steps":
        return compare_steps(rows, seed)
    if case == "executors":
        return compare_executors(options.work, rows, seed)
    keep = case.removeprefix("resnet14-")
    if options.in_process:
        return distil_in_process(keep, rows, seed)
    return distil_reference(options.work, keep, rows, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/distill"))
    parser.add_argument("cases", nargs="+", choices=ROWS)
    parser.add_argument("--rows", type=int, help="to distil on, in place of each case's own")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--in-process", action="store_true", help="call compress on arrays")
    options = parser.parse_args()
    if options.in_process and not all(case.startswith("resnet14") for case in options.cases):
        parser.error("--in-process is for the resnet14 cases")
    options.work.mkdir(parents=True, exist_ok=True)
    for case in options.cases:
        runs = []
        for seed in range(options.first_seed, options.seeds):
            runs.append(measure(options, case, seed))
            record(options.work, case, seed, runs[-1])
        print_means(case, runs)


if __name__ == "__main__":
    main()
