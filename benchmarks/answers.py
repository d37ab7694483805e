"""Time what answers add to `predict`, `nd.load` against transformers' pipeline, and its start.

`--data` holds the folders sst2 (train.tsv), stsb (train.csv, test.csv), cranfield (documents.jsonl)
and photos/images. Every contender gets the same rows and all the cores.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ndspark as nd
from benchmarks.predict import CORES, seconds_of
from benchmarks.raw_columns import read_sentences
from ndspark.ml.answering.new_columns import NewColumns
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model.buffered import BufferedModel
from ndspark.ml.graph.running.runtime import make_session
from ndspark.ml.hub.sources import resolve

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
DETECTOR = "facebook/detr-resnet-50"
PIPELINE_BATCH_SIZES = (1, 4, 8, 16, 32, 64)
SEARCH_SHARE = 16  # The pipeline's batch sizes are tried on one in this many of the sentences.


@functools.cache
def exported(name):
    return resolve(f"hf:{name}")


@dataclass(frozen=True)
class Case:
    """A model and its rows, to score with answers and without."""

    title: str
    model: str
    cells: list
    threshold: float = 0.5


class RecordedSession:
    """Gives a session's outputs again at no cost, so that only the work around it is timed."""

    def __init__(self, session):
        self._session = session
        self._recorded = {}

    def run(self, outputs, feeds):
        key = (*outputs, *((feed.shape, hash(feed.tobytes())) for feed in feeds.values()))
        if key not in self._recorded:
            self._recorded[key] = self._session.run(outputs, feeds)
        return self._recorded[key]


def answer_cpu_seconds(case, raw_outputs):
    """Return the CPU time that computing the answers takes, with no model and no Spark."""
    model = BufferedModel.read(exported(case.model))
    outline, session = ModelOutline(model.outline), RecordedSession(make_session(model))
    quickest = []
    for outputs, threshold in [(None, case.threshold), (raw_outputs, 0.5)]:
        options = ScoringOptions(inputs="cell", threshold=threshold)
        feeder = outline.make_feeder(["cell"], options)
        new = NewColumns.choose(outline, feeder, outputs, [], options)
        times = []
        for _ in range(5):
            start = time.thread_time()
            list(new.compute(session, [[case.cells]], as_cells, new.schema()))
            times.append(time.thread_time() - start)
        quickest.append(min(times))
    return quickest[0] - quickest[1]


def as_cells(columns):
    return {"cell": columns[0]}, None


def time_answers(spark, case, rounds, folder):
    """Time whole jobs, from a table to a written table, that differ only in the answers."""
    path = exported(case.model)
    raw_outputs = [output.name for output in BufferedModel.read(path).outline.graph.output]
    rows = spark.createDataFrame([(cell,) for cell in case.cells], ["cell"])
    nd.write_table(rows.repartition(CORES), folder / "rows", mode="overwrite")
    rows = nd.read_table(spark, folder / "rows")
    frames = [
        nd.predict(rows, path, inputs="cell", threshold=case.threshold),
        nd.predict(rows, path, inputs="cell", outputs=raw_outputs),
    ]
    times = np.zeros((rounds + 1, 2))
    for round_number in range(rounds + 1):
        for side in (0, 1) if round_number % 2 else (1, 0):
            write = functools.partial(nd.write_table, frames[side], mode="overwrite")
            times[round_number, side] = seconds_of(functools.partial(write, folder / f"out{side}"))
    with_answers, without = times[1:].min(axis=0)  # The first round warms up.
    alone = answer_cpu_seconds(case, raw_outputs)
    print(
        f"  {case.title:<22}{len(case.cells):>5} rows {without:7.2f} s, with answers "
        f"{with_answers:7.2f} s ({with_answers / without - 1:+.1%}). The answers alone: "
        f"{1e3 * alone / len(case.cells):.3f} ms a row ({alone / CORES / without:.2%})",
        flush=True,
    )


def run_answers(options, sentences):
    def first(rows, count):
        return rows[: max(count * options.rows // 2000, CORES)]

    lines = (options.data / "cranfield" / "documents.jsonl").read_text("utf-8").splitlines()
    abstracts = [json.loads(line)["text"] for line in lines]
    long_texts = [" ".join(abstracts[start : start + 5]) for start in range(0, len(abstracts), 5)]
    photos = sorted((options.data / "photos" / "images").glob("*.jpg"))
    cases = [
        Case("short texts", SENTIMENT, first(sentences, 400)),
        Case("long texts", SENTIMENT, first(long_texts, 16)),
        Case("entities", NER, first(sentences, 200)),
        Case("100 boxes a photo", DETECTOR, [photo.read_bytes() for photo in first(photos, 2)], 0),
    ]
    print(f"predict: the best of {options.rounds} jobs")
    spark = nd.session(f"local[{CORES}]", {"spark.ui.showConsoleProgress": "false"})
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            time_answers(spark, case, options.rounds, Path(folder))
    spark.stop()


def time_against_pipeline(name, task, sentences, **settings):
    """Return both results, after printing both speeds."""
    import torch
    import transformers

    torch.set_num_threads(CORES)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pipeline = transformers.pipeline(task, name, device="cpu", **settings)
    model = nd.load(exported(name))
    sample = sentences[::SEARCH_SHARE]
    pipeline(sample[:8], batch_size=8)
    model(sample)
    rates = {
        size: len(sample) / seconds_of(functools.partial(pipeline, sample, batch_size=size))
        for size in PIPELINE_BATCH_SIZES
    }
    best = max(rates, key=rates.get)
    start = time.perf_counter()
    theirs = pipeline(sentences, batch_size=best)
    middle = time.perf_counter()
    ours = model(sentences)
    their_rate, our_rate = len(sentences) / np.diff([start, middle, time.perf_counter()])
    one_row = [
        1e3 * np.median([seconds_of(functools.partial(call, text)) for text in sample[:25]])
        for call in (pipeline, model)
    ]
    print(f"{name}, {len(sentences):,} sentences")
    print("  the pipeline's rows/s by batch size:", {s: round(r, 1) for s, r in rates.items()})
    print(f"  pipeline, batches of {best:<3}{their_rate:7.1f} rows/s, one row {one_row[0]:.1f} ms")
    print(f"  nd.load                 {our_rate:7.1f} rows/s, one row {one_row[1]:.1f} ms")
    print(f"  {our_rate / their_rate:.2f}× the pipeline's speed", flush=True)
    return ours, theirs


def run_sentiment(options, _sentences):
    _header, *lines = (options.data / "sst2" / "train.tsv").read_text("utf-8").splitlines()
    reviews = [line.partition("\t")[0] for line in lines[: options.rows]]
    ours, theirs = time_against_pipeline(SENTIMENT, "text-classification", reviews)
    equal = np.sum(ours.prediction == [row["label"] for row in theirs])
    gap = np.abs(ours.confidence - [row["score"] for row in theirs]).max()
    print(f"  {equal:,} equal labels, whose confidences differ by at most {gap:.1e}")


def run_entities(options, sentences):
    ours, theirs = time_against_pipeline(
        NER, "token-classification", sentences[: options.rows], aggregation_strategy="first"
    )
    our_spans = [[(e["type"], e["start"], e["end"]) for e in row] for row in ours.entities]
    their_spans = [[(e["entity_group"], e["start"], e["end"]) for e in row] for row in theirs]
    equal = sum(a == b for a, b in zip(our_spans, their_spans, strict=True))
    print(f"  {equal:,} sentences have equal entities")


def run_ready(_options, _sentences):
    script = """import sys, time; import ndspark as nd; nd.load(sys.argv[1])("A fine film.")
print(time.time())"""
    print("From the start of a process to its first answer: the median of five")
    for name in (SENTIMENT, NER):
        path, seconds = exported(name), []
        for _ in range(5):
            start = time.time()
            seconds.append(float(subprocess.check_output([sys.executable, "-c", script, path])))
            seconds[-1] -= start
        megabytes = Path(path).stat().st_size / 1e6
        print(f"  {name}, {megabytes:.0f} MB: {np.median(seconds):.2f} s", flush=True)


PARTS = {
    "ready": run_ready,
    "sentiment": run_sentiment,
    "entities": run_entities,
    "answers": run_answers,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rows", type=int, default=2000, help="the other parts scale with it")
    parser.add_argument("--rounds", type=int, default=3, help="of each job of `predict`")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*cut at the model's limit")
    sentences = read_sentences(options.data / "stsb", options.data / "sst2")
    for part in options.parts:
        PARTS[part](options, sentences)


if __name__ == "__main__":
    main()
