"""The tables that models are fitted and tested on, and how a model's outputs on a test are scored.

Each dataset has a table to fit on, and one or two to test on. They are made by `ndspark ingest`,
once, and read back here without Spark. All scores are in points, and higher is better.
"""

import contextlib
import csv
import functools
import io
import json

import numpy as np
import pyarrow.parquet as pq
from filelock import FileLock
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pyspark.sql.types import StructType
from scipy.stats import spearmanr

from benchmarks.common import fashion, scaled
from benchmarks.compress_common import ingest, ndspark, training_rows
from ndspark.ml.answering.decoding import decode
from ndspark.spark_ext.storage.schemas import SPARK_SCHEMA

TOP = 10  # A search is judged by this many results.


def read_cells(table, column):
    """Return a column of an Arrow table as `predict` would feed it. Photos stay encoded."""
    schema = StructType.fromJson(json.loads(table.schema.metadata[SPARK_SCHEMA]))
    array = table[column].combine_chunks()
    cells, _ = decode([array], {column: schema[column].dataType}, pictures=[column])
    return list(cells[column])


def evenly_spaced(total, count):
    """Return the indices of `count` items out of `total`, each from the middle of its share."""
    count = min(count, total)
    return ((np.arange(count) + 0.5) * total / count).astype(int)


def unit_vectors(outputs):
    vectors = np.asarray(outputs["embedding"], np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def mean_cosine(outputs, original):
    return 100 * np.mean(np.sum(unit_vectors(outputs) * unit_vectors(original), axis=1))


def top_ten(similarities):
    return np.argsort(-similarities, axis=1, kind="stable")[:, :TOP]


def shared_results(found, expected):
    """Return the percentage of the expected results that each query still finds, on average."""
    counts = [len(set(new) & set(old)) for new, old in zip(found, expected, strict=True)]
    return 100 * np.mean(counts) / TOP


class Dataset:
    """Labelled rows for a classifier. `options` holds the paths from the command line."""

    name: str
    column = "image"  # This column of the tables feeds the model.
    is_text = False
    batch_size = None  # By default, batches have the size that `predict` gives them.
    calibration_rows = 64  # onnxruntime's static quantiser gets this many.
    timed_batches = 3

    def __init__(self, options, test_rows=None):
        self.options = options
        self._test_rows = test_rows

    def make_table(self, split, table):
        """Write the table of a split, such as "fit" or "test"."""
        raise NotImplementedError

    def table(self, split):
        """Return the folder of a split's table, which is made if it is not there."""
        table = self.options.work / "tables" / f"{self.name}-{split}"
        with FileLock(f"{table}.lock"):
            if not table.exists():
                self.make_table(split, table)
        return table

    def path(self, option):
        """Return the path that an option gives, such as `--photos`."""
        path = getattr(self.options, option)
        if path is None:
            raise SystemExit(f"This benchmark needs --{option.replace('_', '-')}.")
        return path

    @functools.cached_property
    def test(self):
        """The test's Arrow table, or an evenly spaced subset of it."""
        table = pq.read_table(self.table("test"))
        return table.take(evenly_spaced(len(table), self._test_rows or len(table)))

    def test_cells(self):
        """Return all that a model must be run on for `score`."""
        return read_cells(self.test, self.column)

    def fit_cells(self, count):
        """Return a random sample of the rows to fit on."""
        table = pq.read_table(self.table("fit"))
        rows = np.random.default_rng(0).permutation(len(table))[:count]
        return read_cells(table.take(rows), self.column)

    def score(self, outputs, original):
        """Return the test's own `score`, and other figures that compare with the original's."""
        classes, expected = (np.argmax(one["logits"], axis=1) for one in (outputs, original))
        return {
            "score": 100 * np.mean(classes == self.test["label"].to_numpy()),
            "agreement": 100 * np.mean(classes == expected),
        }


class TextDataset(Dataset):
    column = "text"
    is_text = True
    timed_batches = 6


class Sst2(TextDataset):
    name = "sst2"
    column = "sentence"

    def make_table(self, split, table):
        # DistilBERT was trained on train.tsv, and is surer of those sentences than of any others.
        file = {"fit": "train.tsv", "unseen": "test.tsv", "test": "dev.tsv"}[split]
        ndspark("ingest", self.path("data") / "sst2" / file, table)


class StsBenchmark(TextDataset):
    """Pairs of sentences with their similarity. A model is fitted on the sentences alone."""

    name = "stsb"

    def make_table(self, split, table):
        folder = self.path("data") / "stsb"
        if split == "test":
            ndspark("ingest", folder / "test.csv", table, "--names", "a,b,score")
            return
        with (folder / "train.csv").open(newline="") as file:
            sentences = [sentence for pair in csv.reader(file) for sentence in pair[:2]]
        lines = table.with_suffix(".txt")
        lines.write_text("\n".join(sentences))
        ndspark("ingest", lines, table)

    def test_cells(self):
        return read_cells(self.test, "a") + read_cells(self.test, "b")

    def score(self, outputs, original):
        first, second = np.split(unit_vectors(outputs), 2)
        correlation = spearmanr(np.sum(first * second, axis=1), self.test["score"].to_numpy())
        return {"score": 100 * correlation.statistic, "cosine": mean_cosine(outputs, original)}


class Cranfield(TextDataset):
    """A search, scored by nDCG@10. A model is fitted on the abstracts, and sees no query."""

    name = "cranfield"

    def make_table(self, split, table):
        file = {"fit": "documents.jsonl", "test": "queries.jsonl"}[split]
        ndspark("ingest", self.path("data") / "cranfield" / file, table)

    @functools.cached_property
    def documents(self):
        return pq.read_table(self.table("fit"))

    def test_cells(self):
        return read_cells(self.test, "text") + read_cells(self.documents, "text")

    def _search(self, outputs):
        queries, documents = np.split(unit_vectors(outputs), [len(self.test)])
        return self.documents["doc_id"].to_numpy()[top_ten(queries @ documents.T)]

    def score(self, outputs, original):
        found = self._search(outputs)
        discounts = 1 / np.log2(np.arange(TOP) + 2)
        gains = [
            discounts[np.isin(keys, relevant)].sum() / discounts[: len(relevant)].sum()
            for keys, relevant in zip(found, self.test["relevant"].to_pylist(), strict=True)
        ]
        kept = shared_results(found, self._search(original))
        return {"score": 100 * np.mean(gains), "top ten": kept}


class Photos(Dataset):
    """The NIPS 2017 development photos, with ImageNet's classes. Other photos are fitted on."""

    name = "photos"

    def make_table(self, split, table):
        source = self.path("photos") if split == "fit" else self.path("data") / "photos/labels.csv"
        ndspark("ingest", source, table)


class PhotoSearch(Photos):
    """The same photos, for an embedder. Each searches all the others, and none has a label."""

    def score(self, outputs, original):
        def search(vectors):
            similarities = vectors @ vectors.T
            np.fill_diagonal(similarities, -np.inf)
            return top_ten(similarities)

        kept = shared_results(search(unit_vectors(outputs)), search(unit_vectors(original)))
        return {"score": mean_cosine(outputs, original), "top ten": kept}


class Cifar100(Dataset):
    name = "cifar100"

    def make_table(self, split, table):
        folder = {"fit": "train", "test": "test"}[split]
        ndspark("ingest", self.path("cifar100") / folder, table, "--embed")


class FashionMnist(Dataset):
    name = "fashion"
    batch_size = 32

    def make_table(self, split, table):
        if split == "fit":
            ingest(table, **training_rows())
        else:
            images, labels = fashion("test")
            ingest(table, image=scaled(images), label=labels)


class Coco(Dataset):
    """COCO's photos, scored by pycocotools' mAP. The training photos are fitted on."""

    name = "coco"
    batch_size = 1
    calibration_rows = 8
    timed_batches = 2

    @property
    def _annotations(self):
        return self.path("coco") / "annotations/instances_val2017.json"

    def make_table(self, split, table):
        if split == "fit":
            ndspark("ingest", self.path("coco") / "train2017", table)
        else:
            ndspark("ingest", self._annotations, table, "--images", self.path("coco") / "val2017")

    def score(self, outputs, original):
        photo_ids = self.test["image_id"].to_pylist()
        detections = []
        for row, photo_id in enumerate(photo_ids):
            found = (outputs[name][row].tolist() for name in ("boxes", "scores", "labels"))
            for (left, top, right, bottom), score, label in zip(*found, strict=True):
                box = [left, top, right - left, bottom - top]
                detections.append(
                    {"image_id": photo_id, "bbox": box, "score": score, "category_id": label}
                )
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints each of its steps.
            truth = COCO(self._annotations)
            truth.dataset.setdefault("info", {})
            evaluator = COCOeval(truth, truth.loadRes(detections), "bbox")
            evaluator.params.imgIds = photo_ids
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
        return {"score": 100 * evaluator.stats[0]}
