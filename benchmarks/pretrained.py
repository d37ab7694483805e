"""The pretrained models and labelled tables that the compression benchmarks share."""

import argparse
import functools
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import InferenceSession, SessionOptions

import ndspark as nd
from benchmarks.compress_common import ndspark
from ndspark.ml.answering.decoding import decode
from ndspark.ml.feeding.feeder import Feeder


@dataclass(frozen=True)
class BenchmarkDataset:
    """The rows that a model is fitted on, and the labelled rows that it is tested on."""

    # These two are the arguments of `ndspark ingest`. `{data}` and the like stand for the options.
    fit_source: tuple[str, ...]
    test_source: tuple[str, ...]
    fit_input: str
    test_input: str | dict[str, str]
    label: str | None
    metric: str
    batch_size: int  # at which models are timed


DATASETS = {
    "sst2": BenchmarkDataset(
        fit_source=("{data}/sst2/train.tsv",),
        test_source=("{data}/sst2/dev.tsv",),
        fit_input="sentence",
        test_input="sentence",
        label="label",
        metric="accuracy",
        batch_size=16,
    ),
    "stsb": BenchmarkDataset(
        fit_source=("{data}/stsb/train.csv", "--names", "a,b,score"),
        test_source=("{data}/stsb/test.csv", "--names", "a,b,score"),
        fit_input="a",
        test_input={"text": "a", "text_pair": "b"},
        label="score",
        metric="spearman",
        batch_size=16,
    ),
    "photos": BenchmarkDataset(
        fit_source=("{photos}",),
        test_source=("{data}/photos/labels.csv",),
        fit_input="image",
        test_input="image",
        label="label",
        metric="accuracy",
        batch_size=4,
    ),
    "coco": BenchmarkDataset(
        fit_source=("{photos}",),
        test_source=("{coco}", "--images", "{coco.parent.parent}/val2017"),
        fit_input="image",
        test_input="image",
        label="annotations",
        metric="map",
        batch_size=1,
    ),
}

# Each model's name on the Hugging Face hub, and its dataset.
MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "stsb"),
    "resnet18": ("timm/resnet18.a1_in1k", "photos"),
    "resnet50": ("timm/resnet50.a1_in1k", "photos"),
    "vit": ("google/vit-base-patch16-224", "photos"),
    "detr": ("facebook/detr-resnet-50", "coco"),
}


def argument_parser(description, needs_data=True):
    """Return a parser with the options that `PretrainedModel` reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, required=needs_data, help="holds sst2, stsb and photos"
    )
    parser.add_argument("--photos", type=Path, help="other photos, to fit on")
    parser.add_argument("--coco", type=Path, help="COCO's annotations/instances_val2017.json")
    parser.add_argument("--work", type=Path, default=Path("build/pretrained"))
    parser.add_argument("--test-rows", type=int, help="measure on only so many")
    return parser


def start_spark():
    return nd.session("local[2]", {"spark.ui.showConsoleProgress": "false"})


class PretrainedModel:
    """An exported model with its tables. Each is made once, and kept in the working folder."""

    def __init__(self, name, options, spark):
        hub_name, dataset = MODELS[name]
        self.name = name
        self.dataset = DATASETS[dataset]
        self._options = options
        self._spark = spark
        options.work.mkdir(parents=True, exist_ok=True)
        self.path = options.work / f"{name}.onnx"
        if not self.path.exists():
            ndspark("export", f"hf:{hub_name}", "--out", self.path)
        self.fit_table = self._ingest(self.dataset.fit_source)
        self.test_table = self._ingest(self.dataset.test_source)

    def _ingest(self, arguments):
        source, *flags = (text.format(**vars(self._options)) for text in arguments)
        source = Path(source)
        table = self._options.work / f"{source.parent.name}-{source.stem}"
        if not table.exists():
            ndspark("ingest", source, table, *flags)
        return table

    def first_rows(self, table, count):
        """Return the model's inputs for the first rows of a table, each as a batch of one."""
        column = self.dataset.fit_input
        frame = nd.read_table(self._spark, table)
        feeder = Feeder(onnx.load(self.path), [column], column)
        stored = nd.to_structs(frame.select(column)).limit(count).toArrow()
        types = {column: frame.schema[column].dataType}
        cells, _ = decode([stored.column(0).combine_chunks()], types, feeder.pictures)
        return [batch.feeds for batch in feeder.batches(cells, 1)]

    @functools.cached_property
    def timed_batch(self):
        """A batch of test rows that all have the median size, and so need no padding."""
        size = self.dataset.batch_size
        is_text = self.dataset.fit_input != "image"  # Texts vary in length, so many must be read.
        rows = self.first_rows(self.test_table, 1000 if is_text else size)
        value_counts = [sum(array.size for array in row.values()) for row in rows]
        median = rows[np.argsort(value_counts)[len(rows) // 2]]
        same_size = [row for row in rows if all(row[n].shape == median[n].shape for n in row)]
        return {name: np.concatenate([row[name] for row in same_size[:size]]) for name in median}

    def compare_with(self, model):
        """Return both models' test metric, and their agreement or cosine, all in points."""
        dataset = self.dataset
        frame = nd.read_table(self._spark, self.test_table)
        if self._options.test_rows:
            frame = frame.limit(self._options.test_rows).repartition(2)
        compare = functools.partial(nd.compare, frame, self.path, model)
        labelled = {"inputs": dataset.test_input, "label": dataset.label}
        if dataset.metric == "spearman":
            similarity = "cosine"  # of the first texts' embeddings
            metrics = compare(**labelled, metrics=[dataset.metric]).report["metrics"]
            metrics |= compare(inputs=dataset.fit_input).report["metrics"]
        else:
            similarity = "agreement"
            metrics = compare(**labelled, metrics=[dataset.metric, similarity]).report["metrics"]
        return {
            "original": 100 * metrics[dataset.metric]["baseline"],
            "test": 100 * metrics[dataset.metric]["candidate"],
            similarity: 100 * metrics[similarity]["candidate"],
        }


def one_thread_session(model, disabled_fusions=()):
    """Open a path or a model's bytes with onnxruntime's own settings, and not with ndspark's."""
    options = SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # errors only
    source = model if isinstance(model, bytes) else str(model)
    return InferenceSession(source, options, disabled_optimizers=list(disabled_fusions))


def time_in_turn(sessions, feeds, seconds=4, quantile=0.5):
    """Run some named sessions in turn, and return each one's milliseconds of this thread's CPU."""
    rounds = []
    end = time.perf_counter() + seconds
    while len(rounds) < 6 or time.perf_counter() < end:
        times = []
        for session in sessions.values():
            start = time.thread_time()
            session.run(None, feeds)
            times.append(time.thread_time() - start)
        rounds.append(times)
    milliseconds = 1e3 * np.quantile(rounds[1:], quantile, axis=0)  # The first round warms up.
    return dict(zip(sessions, milliseconds, strict=True))
