"""A model under test. It scores and times any file that stands for that model, on the same rows."""

import functools
import hashlib
import json
import sys

import numpy as np
import onnx
from filelock import FileLock

from benchmarks.compress_common import ndspark
from benchmarks.compression import runtimes
from benchmarks.compression.cases import MODELS
from ndspark.ml.feeding.feeder import Feeder

FLOAT, RESULT = "float", "result"
PHOTOS_AT_ONCE = 200  # Decoded photos take much memory.


def kept_json(path, compute):
    """Return what a file holds. If it is not there, compute that and write it."""
    with FileLock(f"{path}.lock"):
        if not path.exists():
            path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


class BenchmarkModel:
    """One of `MODELS`. Its files are in a folder of its own, within the working folder."""

    def __init__(self, name, options):
        spec = MODELS[name]
        self.name = name
        self.is_transformer = spec.is_transformer
        self.dataset = spec.dataset(options, options.test_rows or spec.test_rows)
        self.folder = options.work / name
        self.path = self.folder / "float.onnx"
        with FileLock(f"{self.path}.lock"):
            if not self.path.exists():
                source = spec.source or self.dataset.path("cifar100_model")
                ndspark("export", source, "--out", self.path)
        self._feeders = {}

    def _feeder(self, path):
        """Return what feeds a model's file. OpenVINO's files have no card, so the original does."""
        path = path if path.suffix == ".onnx" else self.path
        if path not in self._feeders:
            column = self.dataset.column
            self._feeders[path] = Feeder(onnx.load(path), [column], column)
        return self._feeders[path]

    def _batches(self, path, cells, size=None):
        size = size or self.dataset.batch_size
        return self._feeder(path).batches({self.dataset.column: cells}, size)

    def calibration_rows(self, count):
        """Return the feeds of some rows to fit on, each as a batch of one."""
        return [batch.feeds for batch in self._batches(self.path, self.dataset.fit_cells(count), 1)]

    @functools.cached_property
    def _test_cells(self):
        return self.dataset.test_cells()

    def outputs(self, path):
        """Return a file's outputs for the test's rows. They are kept under its content's hash."""
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        kept = self.folder / f"outputs-{path.stem}-{digest}-{len(self._test_cells)}.npz"
        with FileLock(f"{kept}.lock"):
            if not kept.exists():
                print(f"{self.name}: testing {path.name}", file=sys.stderr)
                np.savez(kept, **self._run_test(path))
        return dict(np.load(kept))

    def _run_test(self, path):
        cells, feeder = self._test_cells, self._feeder(path)
        step = len(cells) if self.dataset.is_text else PHOTOS_AT_ONCE
        chunks = []
        for start in range(0, len(cells), step):
            batches = self._batches(path, cells[start : start + step])
            run = runtimes.open_model(path, batches)
            results = (run(batch.feeds) for batch in batches)
            named = [{name: result[name] for name in feeder.outputs} for result in results]
            chunks.append(feeder.gather(batches, named))
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def figures(self, path):
        """Return a file's `score` on the test, and how well it agrees with the float model."""
        return self.dataset.score(self.outputs(path), self.outputs(self.path))

    def milliseconds(self, paths, on_all_rows=()):
        """Time some named files in turn, on a sample of the test's rows.

        Those named in `on_all_rows` run the whole test, since their time depends on the rows.
        """
        samples = {
            name: self._batches(path, self._test_cells)
            if name in on_all_rows
            else self.timed_batches(path)
            for name, path in paths.items()
        }
        runs = {name: runtimes.open_model(path, samples[name]) for name, path in paths.items()}
        return runtimes.time_in_turn(runs, samples, duration=10)

    def timed_batches(self, path):
        """Return a few of the test's batches. For texts, they have the test's spread of lengths."""
        count = self.dataset.timed_batches
        if self.dataset.is_text:
            return runtimes.timed_sample(self._batches(path, self._test_cells), count)
        return self._batches(path, self._test_cells[: 32 * count])[:count]
