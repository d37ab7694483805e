"""Compress MiniLM on Cranfield's abstracts to twice plain int8's speed, and measure its search.

    python -m benchmarks.search_compress --data FOLDER [--scores auto squared]

`--data` holds documents.jsonl and queries.jsonl. The job sees only the abstracts: no queries and no
labels. `--scores squared` compresses with the plain squared error, for comparison.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx

from benchmarks.compress_common import ndspark
from benchmarks.pretrained import one_thread_session, time_in_turn
from ndspark.compress.evaluate.int8_baseline import quantize
from ndspark.ml.feeding.feeder import Feeder

BATCH_SIZE = 8


def timed_batch(model, documents):
    """Return a batch of copies of the abstract that has the median number of tokens."""
    texts = [json.loads(line)["text"] for line in documents.read_text().splitlines()]
    rows = Feeder(model, ["text"]).batches({"text": texts}, 1)
    median = sorted(rows, key=lambda row: row.mask.size)[len(rows) // 2]
    return {name: np.repeat(row, BATCH_SIZE, axis=0) for name, row in median.feeds.items()}


def milliseconds(models, batch):
    """Time the models in turn, and take a low quantile, as a latency budget does."""
    sessions = {name: one_thread_session(path) for name, path in models.items()}
    return time_in_turn(sessions, batch, seconds=8, quantile=0.2)


def ndcg(model, work):
    """Return nDCG@10 in points. Spark embeds the abstracts on every core."""
    search = ["--corpus", work / "documents", "--corpus-key", "doc_id", "--metric", "ndcg@10"]
    queries = ["--data", work / "queries", "--input", "text", "--label", "relevant"]
    return 100 * ndspark("evaluate", model, *queries, *search)[0]["ndcg@10"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("build/search_compress"))
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--speed", type=float, default=2.0, help="over plain int8")
    parser.add_argument("--scores", nargs="+", default=["auto"], choices=["auto", "squared"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    work = options.work
    work.mkdir(parents=True, exist_ok=True)
    for table in ("documents", "queries"):
        if not (work / table).exists():
            ndspark("ingest", options.data / f"{table}.jsonl", work / table)

    stem = options.model.rpartition("/")[2]
    models = {"float": work / f"{stem}.onnx", "plain int8": work / f"{stem}-int8.onnx"}
    if not models["float"].exists():
        ndspark("export", f"hf:{options.model}", "--out", models["float"])
    original = onnx.load(models["float"])
    onnx.save(quantize(original, calibration=None, vnni=False), models["plain int8"])
    batch = timed_batch(original, options.data / "documents.jsonl")
    times = milliseconds(models, batch)
    keep = times["plain int8"] / times["float"] / options.speed

    arguments = [models["float"], "--data", work / "documents", "--input", "text", "--int8"]
    arguments += ["--budget", "latency", "--keep", f"{keep:.3g}", "--seed", options.seed]
    arguments += [f"--shape={name}={BATCH_SIZE},{feed.shape[1]}" for name, feed in batch.items()]
    for score in options.scores:
        out = models[f"--score {score}"] = work / f"{stem}-{score}-{options.seed}.onnx"
        report, seconds, _ = ndspark(
            "compress", *arguments, "--score", score, "--out", out, "--overwrite"
        )
        share = report["after"]["macs"] / report["before"]["macs"]
        print(f"--keep {keep:.3g} --score {score}: {share:.2f} of the MACs, in {seconds:.0f} s")

    times = milliseconds(models, batch)
    print("| Model | nDCG@10 | ms for an abstract | Speed over plain int8 |\n|---|--:|--:|--:|")
    for name, model in models.items():
        row_time, speed = times[name] / BATCH_SIZE, times["plain int8"] / times[name]
        print(f"| {name} | {ndcg(model, work):.1f} | {row_time:.1f} | {speed:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
