"""`ndspark predict` from raw texts and JPEGs to a written table, against peers on the same cores.

Give it the folders of STS-B (train.csv, test.csv) and SST-2 (train.tsv), or a folder of JPEGs.
Every contender gets the same rows, and one thread on each core.
"""

import argparse
import csv
import io
import itertools
import tempfile
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cache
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

from benchmarks.predict import CORES, race
from ndspark.jobs.commands import predict
from ndspark.ml.graph.model.loading import load_model
from ndspark.ml.graph.running.runtime import make_session
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.sources import resolve
from ndspark.spark_ext import session

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"
VECTORS = T.ArrayType(T.FloatType())


def sentences(stsb, sst2):
    found = []
    for name in ("train.csv", "test.csv"):
        with open(stsb / name, encoding="utf-8", newline="") as file:
            found += [text for row in csv.reader(file) for text in row[:2]]
    lines = (sst2 / "train.tsv").read_text("utf-8").splitlines()[1:]
    found = list(dict.fromkeys(found + [line.partition("\t")[0] for line in lines]))
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))]


@cache
def opened(path):
    return Card.of(load_model(path)), make_session(path, threads=1)


def bare_texts(path, texts):
    """Tokenise, sort by length, and run 32 at a time."""
    card, runner = opened(path)
    cells = card.text.encode(texts).cells
    order = np.argsort([len(row) for row in cells["input_ids"]])
    for start in range(0, len(order), 32):
        rows = order[start : start + 32]
        feeds = {
            name: np.zeros((len(rows), len(cells[name][rows[-1]])), np.int64) for name in cells
        }
        for name, (place, row) in itertools.product(cells, enumerate(rows)):
            feeds[name][place, : len(cells[name][row])] = cells[name][row]
        runner.run(None, feeds)


def bare_photos(path, photos):
    card, runner = opened(path)
    for start in range(0, len(photos), 4):
        rows = [
            card.image.prepare(PIL.Image.open(io.BytesIO(f))) for f in photos[start : start + 4]
        ]
        runner.run(None, {name: np.stack([row[name] for row in rows]) for name in rows[0]})


def sentence_transformers_udf():
    def embed(texts: pd.Series) -> pd.Series:
        import builtins

        if not hasattr(builtins, "minilm"):  # once in each worker
            import torch
            from sentence_transformers import SentenceTransformer

            torch.set_num_threads(1)
            builtins.minilm = SentenceTransformer(MINILM, device="cpu")
        return pd.Series(list(builtins.minilm.encode(texts.tolist())))

    return F.pandas_udf(embed, VECTORS)


def timm_udf():
    def make():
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

    return predict_batch_udf(make, return_type=VECTORS, batch_size=16)


def contest(spark, name, cells, bare, peer_name, peer, options):
    model = str(resolve(options.model or f"hf:{name}"))
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(CORES, get_context("spawn")) as pool,
    ):

        def contenders(cells):
            table, shares = tempfile.mkdtemp(dir=folder), [cells[i::CORES] for i in range(CORES)]
            for core, share in enumerate(shares):  # a file for each core, which the peer needs
                rows = pa.table({"id": range(core, len(cells), CORES), "x": share})
                pq.write_table(rows, f"{table}/{core}.parquet")

            def ours():
                with redirect_stdout(io.StringIO()):
                    out = f"{folder}/{uuid.uuid4().hex}"
                    predict.command(model, table, out, inputs=["x"], columns=["id"])

            def theirs():
                scored = spark.read.parquet(table).select("id", peer("x").alias("y"))
                scored.write.parquet(f"{folder}/{uuid.uuid4().hex}")

            return {
                "ndspark predict": ours,
                peer_name: theirs,
                "a bare loop, in memory": lambda: list(pool.map(bare, [model] * CORES, shares)),
            }

        race(name, len(cells), contenders(cells), options.rounds, contenders(cells[: 16 * CORES]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--texts", nargs=2, type=Path, metavar=("STSB", "SST2"))
    given.add_argument("--photos", type=Path, metavar="FOLDER")
    parser.add_argument("--model", help="The model's export. By default it is made from the hub.")
    parser.add_argument("--rows", type=int, help="By default 20,000 texts or 5,000 photos.")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    quiet = {"spark.log.level": "OFF", "spark.ui.showConsoleProgress": "false"}
    spark = session(f"local[{CORES}]", quiet | {"spark.executorEnv.RAYON_NUM_THREADS": 1})
    if options.texts:
        cells, rows = sentences(*options.texts), options.rows or 20_000
        name, bare = MINILM, bare_texts
        peer = "sentence-transformers in a pandas UDF", sentence_transformers_udf()
    else:
        cells = [path.read_bytes() for path in sorted(options.photos.rglob("*.jpg"))]
        rows, name, bare = options.rows or 5_000, RESNET, bare_photos
        peer = "timm in predict_batch_udf", timm_udf()
    contest(spark, name, list(itertools.islice(itertools.cycle(cells), rows)), bare, *peer, options)


if __name__ == "__main__":
    main()
