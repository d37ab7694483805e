"""Compress pretrained models through the command line, and time the results against int8 baselines.

    python -m benchmarks.compress_pretrained --data FOLDER --photos FOLDER [--seeds 3] CASE...

A case is one of `CASES`, or MODEL:TOOL for another tool's result. Each job's figures are added to
`results.jsonl` in the working folder, and their means are printed.
"""

import json
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import other_tools
from benchmarks.compress_common import ndspark
from benchmarks.pretrained import (
    PretrainedModel,
    argument_parser,
    one_thread_session,
    start_spark,
    time_in_turn,
)


class CompressionCase(NamedTuple):
    """A model, and what `ndspark compress` is asked to do with it."""

    model: str
    flags: tuple[str, ...]
    speed: float | None = None  # The least speed-up over the int8 baseline, which sets --keep.


INT8_LATENCY = ("--int8", "--budget", "latency")
CASES = {
    "distilbert": CompressionCase("distilbert", INT8_LATENCY, speed=2.7),
    "distilbert-drop": CompressionCase(
        "distilbert", (*INT8_LATENCY, "--max-drop", "1", "--label", "label")
    ),
    "distilbert-bytes": CompressionCase(
        "distilbert", ("--int8", "--budget", "bytes", "--keep", "25MB")
    ),
    "minilm": CompressionCase("minilm", INT8_LATENCY, speed=2.4),
    "minilm-int8": CompressionCase("minilm", ("--int8",)),
    "resnet18": CompressionCase("resnet18", INT8_LATENCY, speed=1.5),
    "resnet18-int8": CompressionCase("resnet18", ("--int8",)),
    "resnet50": CompressionCase("resnet50", ("--keep", "0.5")),
    "vit-int8": CompressionCase("vit", ("--int8", "--rows", "64", "--held-out", "16")),
    "detr-int8": CompressionCase("detr", ("--int8", "--rows", "8", "--held-out", "4")),
}


def speeds(pretrained, baseline, model):
    """Return a model's speed over the int8 baseline, with and without a fusion that slows that."""
    sessions = {
        "baseline": one_thread_session(baseline),
        "unfused": one_thread_session(baseline, ["SkipLayerNormFusion"]),
        "model": one_thread_session(model),
    }
    one_row = {name: rows[:1] for name, rows in pretrained.timed_batch.items()}
    on_batch = time_in_turn(sessions, pretrained.timed_batch)
    on_one_row = time_in_turn(sessions, one_row, seconds=1)
    return {
        "speed": on_batch["baseline"] / on_batch["model"],
        "at batch 1": on_one_row["baseline"] / on_one_row["model"],
        "over unfused": on_batch["unfused"] / on_batch["model"],
        "MB": model.stat().st_size / 1e6,
    }


def compress_arguments(pretrained, baseline, case, seed):
    """Return the arguments of `ndspark compress`. Only a case with a speed needs the baseline."""
    batch = pretrained.timed_batch
    arguments = [pretrained.path, "--data", pretrained.fit_table]
    arguments += ["--input", pretrained.dataset.fit_input, "--seed", seed, *case.flags]
    if case.speed:
        sessions = {
            "baseline": one_thread_session(baseline),
            "original": one_thread_session(pretrained.path),
        }
        times = time_in_turn(sessions, batch, seconds=5, quantile=0.2)  # as a latency budget does
        arguments += ["--keep", f"{times['baseline'] / times['original'] / case.speed:.3g}"]
    for name, array in batch.items():
        arguments.append(f"--shape={name}={','.join(map(str, array.shape))}")
    return arguments


def measure_case(pretrained, baseline, case, name, seed):
    """Run one job, keep its model and its report as `NAME-SEED`, and return its figures."""
    out = pretrained.path.with_name(f"{name}-{seed}.onnx")
    arguments = compress_arguments(pretrained, baseline, case, seed)
    report, seconds, peaks = ndspark("compress", *arguments, "--out", out, "--overwrite")
    out.with_suffix(".json").write_text(json.dumps(report))
    figures = {"keep": report["keep"], "seconds": seconds, "peak MB": max(peaks.values())}
    return figures | speeds(pretrained, baseline, out) | pretrained.compare_with(out)


def measure_tool(pretrained, baseline, tool, _seed):
    model, seconds = other_tools.run_tool(pretrained, tool)
    figures = {"seconds": seconds}
    return figures | speeds(pretrained, baseline, model) | pretrained.compare_with(model)


def repeat(folder, name, measure, seeds):
    """Measure with each seed, keep every run's figures, and print their means."""
    runs = []
    for seed in seeds:
        runs.append(measure(seed))
        with (folder / "results.jsonl").open("a") as results:
            print(json.dumps({"case": name, "seed": seed, **runs[-1]}), file=results)
    numeric = [key for key, value in runs[0].items() if isinstance(value, int | float)]
    means = ", ".join(f"{key} {np.mean([run[key] for run in runs]):.4g}" for key in numeric)
    print(f"{name}, mean of {len(runs)}: {means}", flush=True)


def main():
    parser = argument_parser(__doc__)
    tools = list(other_tools.TOOLS)
    parser.add_argument("cases", nargs="+", help=f"{list(CASES)}, or MODEL:{tools}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0, help="to go on from an earlier run")
    options = parser.parse_args()
    spark = start_spark()
    for name in options.cases:
        model, _, tool = name.partition(":")
        pretrained = PretrainedModel(model if tool else CASES[name].model, options, spark)
        baseline = other_tools.int8_baseline(pretrained)
        if tool:
            repeat(options.work, name, partial(measure_tool, pretrained, baseline, tool), [None])
        else:
            measure = partial(measure_case, pretrained, baseline, CASES[name], name)
            repeat(options.work, name, measure, range(options.first_seed, options.seeds))


if __name__ == "__main__":
    main()
