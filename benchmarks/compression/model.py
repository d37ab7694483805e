"""A model under test, with its float answers and its baselines. Each is made once, and kept."""

import functools
import hashlib
import json
import sys
from typing import NamedTuple

import numpy as np
import onnx
from filelock import FileLock

from benchmarks.compress_common import ndspark
from benchmarks.compression import runtimes
from benchmarks.compression.cases import MODELS
from benchmarks.compression.peers import PEERS, PLAIN_INT8
from ndspark.ml.feeding.feeder import Feeder

FLOAT, RESULT = "float", "result"
MAX_DROP = 1  # A baseline may lose this many points.
UNUSABLE_ERROR = 0.5  # A model with a larger relative error on one batch is not worth a test.
PHOTOS_AT_ONCE = 200  # Decoded photos take much memory.


class Baseline(NamedTuple):
    """The best that one peer makes of a model."""

    file: str
    figures: dict[str, float]
    is_accurate: bool  # It says whether the score is within `MAX_DROP` of the float model's.


def kept_json(path, compute):
    """Return what a file holds. If it is not there, compute that and write it."""
    with FileLock(f"{path}.lock"):
        if not path.exists():
            path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def strongest(baselines, milliseconds):
    """Name the fastest of the accurate baselines. The float model is one, as a last resort."""
    accurate = [name for name, baseline in baselines.items() if baseline.is_accurate]
    return min([FLOAT, *accurate], key=milliseconds.get)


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

    @functools.cached_property
    def baselines(self):
        """The `Baseline` of each peer, by the peer's name."""
        return {peer: self._best_variant(peer) for peer in PEERS}

    def _best_variant(self, peer):
        """Return the first variant that is accurate, or else the one with the best score."""
        paths = (self._quantised(file, quantise) for file, quantise in PEERS[peer].items())
        if peer == PLAIN_INT8:  # Its variants differ in speed, whereas NNCF's do not.
            paths = self._usable_by_speed(list(paths))
        least_score = self.figures(self.path)["score"] - MAX_DROP
        tried = []
        for path in paths:
            figures = self.figures(path)
            is_accurate = round(figures["score"] - least_score, 6) >= 0
            tried.append(Baseline(path.name, figures, bool(is_accurate)))
            if is_accurate:
                break
        return max(tried, key=lambda baseline: baseline.figures["score"])

    def _quantised(self, file, quantise):
        path = self.folder / file
        with FileLock(f"{path}.lock"):
            if not path.exists():
                print(f"{self.name}: making {file}", file=sys.stderr)
                quantise(self, path)
        return path

    def _usable_by_speed(self, paths):
        """Sort files by their time. Leave out the useless ones, but keep one at least."""
        batches = self._timed_batches(self.path)[-1:]

        def check():
            runs = {path.name: runtimes.open_model(path, batches) for path in (self.path, *paths)}
            first = {name: next(iter(run(batches[0].feeds).values())) for name, run in runs.items()}
            times = runtimes.time_in_turn(runs, dict.fromkeys(runs, batches), duration=1)
            expected, float_time = first[self.path.name], times.pop(self.path.name)
            limit = UNUSABLE_ERROR * np.linalg.norm(expected)
            names = sorted(times, key=times.get)
            close = [name for name in names if np.linalg.norm(first[name] - expected) < limit]
            return [name for name in close if times[name] < float_time] or (close or names)[:1]

        return [self.folder / name for name in kept_json(self.folder / "usable.json", check)]

    def milliseconds(self, result=None, *, on_all_rows=False, batch_size=None):
        """Time the float model, the baselines and perhaps a result in turn, on the test's rows.

        `on_all_rows` runs the result on the whole test, for a time that depends on what rows hold.
        """
        paths = {FLOAT: self.path}
        paths |= {peer: self.folder / baseline.file for peer, baseline in self.baselines.items()}
        samples = dict.fromkeys(paths, self._timed_batches(self.path, batch_size))
        if result:
            paths[RESULT] = result
            if on_all_rows:
                samples[RESULT] = self._batches(result, self._test_cells, batch_size)
            else:
                samples[RESULT] = self._timed_batches(result, batch_size)
        runs = {name: runtimes.open_model(path, samples[name]) for name, path in paths.items()}
        return runtimes.time_in_turn(runs, samples, duration=10)

    def _timed_batches(self, path, batch_size=None):
        count = self.dataset.timed_batches
        if self.dataset.is_text:
            return runtimes.timed_sample(self._batches(path, self._test_cells, batch_size), count)
        return self._batches(path, self._test_cells[: 32 * count], batch_size)[:count]

    @functools.cached_property
    def baseline_times(self):
        """The times from which budgets are set. They are kept, so that every job gets the same."""
        kept = self.folder / f"milliseconds-{len(self._test_cells)}.json"
        return kept_json(kept, self.milliseconds)
