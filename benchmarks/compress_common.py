"""What the compression benchmarks share: tables, the command as a user runs it, and accuracy."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.common import PeakMemory, fashion, scaled
from ndspark.compress import CompressionFailed
from ndspark.ml.graph.running.runtime import make_session

FAILED_RESULT = 3


def ndspark(*arguments):
    """Run the command. Return its JSON, its seconds, and the peak MB of each kind of process.

    A result that has collapsed or missed its latency is still measured. The command says so.
    """
    command = [Path(sys.executable).with_name("ndspark"), *map(str, arguments), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job, PeakMemory(job.pid) as memory:
        output = job.stdout.read()
    if job.returncode not in (0, FAILED_RESULT):
        raise SystemExit(job.returncode)
    return json.loads(output), time.perf_counter() - start, memory.peaks


def results_of(job, *arguments, **options):
    """Call `compress` or `sweep`, and return a list of the results, even of those that failed."""
    try:
        results = job(*arguments, **options)
    except CompressionFailed as failure:
        print(failure, file=sys.stderr)
        return failure.results
    return results if isinstance(results, list) else [results]


def ingest(table, **columns):
    """Make a table of these arrays, unless an earlier run left it."""
    if not Path(table).exists():
        np.savez(f"{table}.npz", **columns)
        ndspark("ingest", f"{table}.npz", table)
        Path(f"{table}.npz").unlink()
    return table


def training_rows(count=60_000):
    """Return Fashion-MNIST's first training images, scaled for the reference model, and labels."""
    images, labels = fashion("train")
    return {"image": scaled(images[:count]), "label": labels[:count]}


def test_accuracy(model):
    """Return the percentage of the 10,000 test images that the model gets right."""
    images, labels = fashion("test")
    session = make_session(str(model) if isinstance(model, Path) else model)
    logits = [session.run(None, {"image": batch})[0] for batch in np.split(scaled(images), 200)]
    return 100 * np.mean(np.concatenate(logits).argmax(axis=1) == labels)


def stage_seconds(report):
    """List the seconds of each of a report's stages on one line."""
    return ", ".join(f"{name} {seconds:.1f}" for name, seconds in report["seconds"].items())


def training_figures(report):
    facts, seconds = report["distillation"], report["seconds"]
    return {
        "rows": facts["rows"],
        "answering seconds": seconds["answers"],
        "training seconds": seconds["distill"],
        "divergence before": facts["score_before"],
        "divergence": facts["score"],
    }


def record(folder, name, seed, figures):
    """Add one run's figures to the folder's `results.jsonl`, and print them."""
    with (folder / "results.jsonl").open("a") as results:
        print(json.dumps({"case": name, "seed": seed, **figures}), file=results)
    print(f"{name}, seed {seed}: {_listed(figures)}", flush=True)


def print_means(name, runs):
    """Print the mean of each number in the figures of several runs."""
    if len(runs) > 1:
        numeric = [key for key, value in runs[0].items() if not isinstance(value, str)]
        means = {key: np.mean([run[key] for run in runs]) for key in numeric}
        print(f"{name}, mean of {len(runs)}: {_listed(means)}", flush=True)


def _listed(figures):
    return ", ".join(
        f"{key} {value if isinstance(value, str) else format(value, '.4g')}"
        for key, value in figures.items()
    )
