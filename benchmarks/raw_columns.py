"""Time `ndspark predict`, from raw texts or JPEGs to a written table, against the usual ways.

Give it the folders of STS-B (train.csv, test.csv) and SST-2 (train.tsv), or a folder of JPEGs.
Every contender gets the same rows, and one thread on each core.
"""

import argparse
import csv
import functools
import io
import itertools
import tempfile
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions as F
from pyspark.sql import types as T

from benchmarks.predict import CORES, time_contenders
from ndspark.jobs.commands import predict
from ndspark.ml.graph.model.loading import load_model
from ndspark.ml.graph.running.runtime import make_session
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.sources import resolve
from ndspark.spark_ext import session
from ndspark.spark_ext.numeric.padding import stack_padded

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
VECTORS = T.ArrayType(T.FloatType())
TEXT_BATCH_SIZE = 32
PHOTO_BATCH_SIZE = 4


def read_sentences(stsb, sst2):
    """Return the distinct sentences of both data sets, shuffled."""
    sentences = []
    for name in ("train.csv", "test.csv"):
        with open(stsb / name, encoding="utf-8", newline="") as file:
            sentences += [text for row in csv.reader(file) for text in row[:2]]
    _header, *lines = (sst2 / "train.tsv").read_text("utf-8").splitlines()
    sentences += [line.partition("\t")[0] for line in lines]
    distinct = list(dict.fromkeys(sentences))
    return [distinct[i] for i in np.random.default_rng(0).permutation(len(distinct))]


@functools.cache
def open_model(path):
    """Return a model's card and a session for it, once in each process."""
    return Card.of(load_model(path)), make_session(path, threads=1)


def score_texts_in_memory(path, texts):
    """Tokenise the texts, sort them by length, and run them in padded batches, with no Spark."""
    card, ort_session = open_model(path)
    cells = card.text.encode(texts).cells
    order = np.argsort([len(row) for row in cells["input_ids"]])
    for start in range(0, len(order), TEXT_BATCH_SIZE):
        batch = order[start : start + TEXT_BATCH_SIZE]
        feeds = {name: stack_padded([rows[i] for i in batch]) for name, rows in cells.items()}
        ort_session.run(None, feeds)


def score_photos_in_memory(path, photos):
    """Decode and prepare the JPEG files' bytes, and run them in batches, with no Spark."""
    card, ort_session = open_model(path)
    for start in range(0, len(photos), PHOTO_BATCH_SIZE):
        batch = photos[start : start + PHOTO_BATCH_SIZE]
        rows = [card.image.prepare(PIL.Image.open(io.BytesIO(photo))) for photo in batch]
        ort_session.run(None, {name: np.stack([row[name] for row in rows]) for name in rows[0]})


def sentence_transformers_udf():
    """Return the UDF that a user of sentence-transformers would write."""

    def embed(texts: pd.Series) -> pd.Series:
        import builtins

        # Each task gets a new copy of this function, so the worker keeps the model in `builtins`.
        if not hasattr(builtins, "minilm"):
            import torch
            from sentence_transformers import SentenceTransformer

            torch.set_num_threads(1)
            builtins.minilm = SentenceTransformer(MINILM, device="cpu")
        return pd.Series(list(builtins.minilm.encode(texts.tolist())))

    return F.pandas_udf(embed, VECTORS)


def timm_udf():
    """Return the UDF that a user of timm would write."""

    def make_predict_fn():
        import timm
        import torch

        torch.set_num_threads(1)
        model = timm.create_model(f"hf_hub:{RESNET}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

        def run(files):
            pictures = (PIL.Image.open(io.BytesIO(file)).convert("RGB") for file in files)
            with torch.inference_mode():
                return model(torch.stack(list(map(transform, pictures)))).numpy()

        return run

    return predict_batch_udf(make_predict_fn, return_type=VECTORS, batch_size=16)


def benchmark(spark, hub_name, cells, score_in_memory, peer_name, peer_udf, options):
    """Time the job, the peer's UDF and a loop with no Spark on these texts or photos."""
    model = str(resolve(options.model or f"hf:{hub_name}"))
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(CORES, get_context("spawn")) as pool,
    ):

        def make_contenders(cells):
            # The table has a file for each core, or else the peer would run on only one.
            table = tempfile.mkdtemp(dir=folder)
            shares = [cells[core::CORES] for core in range(CORES)]
            for core, share in enumerate(shares):
                rows = pa.table({"id": range(core, len(cells), CORES), "x": share})
                pq.write_table(rows, f"{table}/{core}.parquet")

            def run_job():
                with redirect_stdout(io.StringIO()):
                    out = f"{folder}/{uuid.uuid4().hex}"
                    predict.command(model, table, out, inputs=["x"], columns=["id"])

            def run_peer():
                scored = spark.read.parquet(table).select("id", peer_udf("x").alias("y"))
                scored.write.parquet(f"{folder}/{uuid.uuid4().hex}")

            def run_loop():
                list(pool.map(functools.partial(score_in_memory, model), shares))

            return {
                "ndspark predict": run_job,
                peer_name: run_peer,
                "a bare loop, in memory": run_loop,
            }

        warm_up = make_contenders(cells[: 16 * CORES])
        time_contenders(hub_name, len(cells), make_contenders(cells), options.rounds, warm_up)


def repeat_to(cells, count):
    return list(itertools.islice(itertools.cycle(cells), count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--texts", nargs=2, type=Path, metavar=("STSB", "SST2"))
    data.add_argument("--photos", type=Path, metavar="FOLDER")
    parser.add_argument("--model", help="The model's export. By default it is made from the hub.")
    parser.add_argument("--rows", type=int, help="By default 20,000 texts or 5,000 photos.")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    quiet = {"spark.log.level": "OFF", "spark.ui.showConsoleProgress": "false"}
    one_tokenizer_thread = {"spark.executorEnv.RAYON_NUM_THREADS": 1}
    spark = session(f"local[{CORES}]", quiet | one_tokenizer_thread)
    if options.texts:
        texts = repeat_to(read_sentences(*options.texts), options.rows or 20_000)
        peer_name = "sentence-transformers in a pandas UDF"
        peer_udf = sentence_transformers_udf()
        benchmark(spark, MINILM, texts, score_texts_in_memory, peer_name, peer_udf, options)
    else:
        files = [path.read_bytes() for path in sorted(options.photos.rglob("*.jpg"))]
        photos = repeat_to(files, options.rows or 5_000)
        peer_name = "timm in predict_batch_udf"
        benchmark(spark, RESNET, photos, score_photos_in_memory, peer_name, timm_udf(), options)


if __name__ == "__main__":
    main()
