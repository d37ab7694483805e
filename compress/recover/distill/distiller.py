"""Make the lessons once, and train any network that stands for the original on them."""

import functools
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from threading import Event
from typing import NamedTuple

import numpy as np
import torch

from ndspark.compress.analysis.cache import MeasurementCache, digest
from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data.rows import Chunk, Sample
from ndspark.compress.execution.runner import LocalBroadcast, Progress, Runner, timed
from ndspark.compress.graph.editor import apply_edits, set_constants
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.prepare import flatten
from ndspark.compress.recover.distill import form, states, views, weights
from ndspark.compress.recover.distill.backend import LocalBackend, TrainingBackend, TrainingRows
from ndspark.compress.recover.distill.checkpoint import Checkpoint
from ndspark.compress.recover.distill.lessons import Teacher, TeacherOutputs
from ndspark.compress.recover.distill.objective import divergence
from ndspark.compress.recover.distill.ranks import Team
from ndspark.compress.recover.distill.targets import Targets
from ndspark.compress.recover.distill.training import Course, train
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.graph.model import loading
from ndspark.spark_ext import files

_METHOD = 1  # raise it when a change to lessons or training outdates those in a cache
_STEPS, _STEP_ROWS = 2000, 64  # more rows than both allow make a step larger
_VIEWS = (8, 32)  # each pass has its own view up to the first, and two share one up to the second
_HELD_OUT, _CHECKS = 2048, 20
_THREAD_MACS = 5e6  # of a row. With fewer for each, threads mostly wait for one another
_TASK_ROWS, _TASK_BYTES = 2048, 2**26


@dataclass(frozen=True)
class Material:
    """The original, and what is known of its rows."""

    network: Network
    work: Workspace
    feeder: Feeder
    row: Tensors
    macs: int  # of that row
    held_out: Sample
    runner: Runner
    fixed: Collection[str]  # the constants that must stay


class Taught(NamedTuple):
    """A trained network. Its `curve` has the rows seen and the held-out score at each check."""

    network: Network
    curve: list[tuple[int, float]]
    rate: float
    processes: int  # 0 if there was nothing left to do
    resumed_at: int  # rows


@dataclass(frozen=True)
class _Saved:
    path: str

    def open(self) -> Network:
        return flatten(loading.load_model(self.path))


class Distiller:
    def __init__(
        self,
        material: Material,
        rows: int,
        room: TrainingBackend,
        cache: MeasurementCache,
        progress: Progress,
    ) -> None:
        """Refuse what cannot be trained. The `cache` must have a folder."""
        self._material, self._rows, self._room = material, rows, room
        self._cache, self._progress, self._folder = cache, progress, str(cache.folder)
        self._targets = Targets(material.work.terms)
        self.check(material.network)
        room.check(self._folder)

    def _trained(self, network: Network) -> list[str]:
        return weights.trainable(network, self._material.fixed, self._targets.outputs)

    @contextmanager
    def _threads(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(min(math.ceil(self._material.macs / _THREAD_MACS) or 1, before))
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def check(self, network: Network) -> None:
        form.check(network, self._trained(network), self._targets.outputs, self._material.row)

    def prepare(self, influences: Mapping[str, Influence], *, hashed: bool) -> None:
        """Have the original answer the rows, unless the cache has that. `hashed` lets it know."""
        material, work, runner = self._material, self._material.work, self._material.runner
        sizes = work.sizes
        self._progress("Answering", 0, 1)
        wanted = TrainingRows(
            self._rows, range(sizes.fit, sizes.fit + sizes.held_out), work.seed, hashed
        )
        self.distinct, fingerprint = self._room.choose(material.feeder, wanted)
        layers = states.ending_blocks(material.network, self._targets.outputs)
        known = {x.name: influences[x.name] for x in layers if x.name in influences}
        inner = runner.run(functools.partial(states.measure, work, layers, known)) if layers else []
        self._targets = Targets(work.terms, inner)

        step_rows = max(_STEP_ROWS, 2 ** int(math.log2(self._rows / _STEPS)))
        rows, batch = min(step_rows // 2, 2 * sizes.batch), work.rows.chunks[0].batch_size
        passes = round(self._rows / self.distinct) if views.varies(material.row) else 1
        self.views = min(max(min(passes, _VIEWS[0]), passes // 2, 1), _VIEWS[1])
        network = (
            LocalBroadcast(material.network)
            if isinstance(self._room, LocalBackend)
            else work.network
        )
        batch = batch and (rows if batch > 1 else 1)
        teacher = Teacher(
            network, material.feeder, self._targets, batch, rows, self.views, work.seed
        )
        self._width = step_rows // rows
        self._held_out = self._answer_held_out(teacher, runner)

        size = sum(array.nbytes for array in material.row.values())
        task_rows = min(_TASK_ROWS // min(self.views, 4), 16 * sizes.chunk)
        task_rows = max(min(task_rows, _TASK_BYTES // max(size, 1)), 1)
        tasks = -(-self.distinct // task_rows)
        directions = _digest({state.tensor: state.directions for state in inner})
        facts = [_METHOD, fingerprint, self.distinct, tasks, batch, rows, self.views, directions]
        folder = files.join(self._folder, name := self._cache.name("lessons", "", *facts))
        if not self._cache.get(f"{name}.json"):
            done = functools.partial(self._progress, "Answering")
            with (
                _watching(lambda: _count_files(folder), lambda count: done(count, tasks)),
                runner.timings.waiting(),
            ):
                seconds = self._room.deal(functools.partial(teacher.write, folder), tasks)
            runner.timings.record(seconds, runner.slots)
            self._cache.put(f"{name}.json", True)
        self._progress("Answering", tasks, tasks)
        self._lessons = TeacherOutputs(folder, self.views)
        self._count = len(self._lessons)

    def _answer_held_out(self, teacher: Teacher, runner: Runner) -> TeacherOutputs:
        work, rows = self._material.work, self._material.held_out
        teacher = replace(teacher, network=work.network, targets=Targets(work.terms), views=1)
        chunks = rows.chunks[: max(_HELD_OUT // work.sizes.chunk, 1)]
        self._held_rows = min(rows.count, _HELD_OUT)
        made = runner.all([functools.partial(_file, teacher, *pair) for pair in enumerate(chunks)])
        folder = files.join(self._folder, f"held-{hashlib.sha256(b''.join(made)).hexdigest()[:40]}")
        for index, data in enumerate(made):
            if not files.exists(path := files.join(folder, f"{index}.parquet")):
                files.write_bytes(path, data)
        return TeacherOutputs(folder)

    def score(self, network: Network) -> float:
        """Return a network's divergence from the original on held-out rows, on onnxruntime."""
        run, scores = PartialSession(network, self._targets.outputs), []
        for x in self._held_out.once():
            tensors = {name: form.as_tensor(a, "cpu") for name, a in run(x.feeds).items()}
            scores.append((float(divergence(self._targets, tensors, x.answers)), x.rows))
        return Team(device="cpu").mean(scores)

    def train(self, network: Network, rows: int, tell: Callable[[int], None]) -> Taught:
        """Train on so many rows, and return the best checkpoint. `tell` hears of the rows done."""
        if not (trained := self._trained(network)):  # as when only a table is in int8
            return Taught(network, [(0, self.score(network))], 0.0, 0, 0)
        steps = max(round(rows / self.distinct * self._count / self._width), 1)
        constants = _digest({name: network.array(name) for name in network.constants})
        places = [
            folder.rpartition("/")[2] for folder in (self._lessons.folder, self._held_out.folder)
        ]
        facts = [constants, sorted(trained), steps, self._width, *places]
        name = self._cache.name("checkpoint", ".npz", *facts)
        course = Course(
            network=LocalBroadcast(network),
            trained=trained,
            targets=self._targets,
            lessons=self._lessons,
            held_out=self._held_out,
            steps=steps,
            width=self._width,
            checks=min(max(rows // (4 * self._held_rows), 2), _CHECKS, steps),
            seed=self._material.work.seed,
            cache=self._cache,
            name=name,
        )
        start = Checkpoint.load(self._cache, name).step
        processes = self._run(course, lambda n: tell(rows * n // steps)) if start < steps else 0
        saved = Checkpoint.load(self._cache, name)
        best = apply_edits(network, functools.partial(set_constants, saved.best))
        curve = [(rows * step // steps, score) for step, score in saved.curve]
        return Taught(best, curve, saved.rate, processes, rows * start // steps)

    def _run(self, course: Course, tell: Callable[[int], None]) -> int:
        runner = self._material.runner
        if not (ranks := self._room.ranks(min(course.width, self._count, runner.slots))):
            with self._threads(), torch.enable_grad():
                train(course, Team(), tell)
            return 1
        ranks = max(n for n in range(1, ranks + 1) if not course.width % n)
        path = files.join(self._folder, f"{course.name}.onnx")
        loading.save_model(course.network.open().to_model(), path)
        try:
            with _watching(course.step_reached, tell), runner.timings.waiting():
                job = replace(course, network=_Saved(path)).on_rank
                runner.timings.record([timed(self._room.launch, job, ranks)[1]] * ranks, ranks)
        finally:
            files.delete(path)
        return ranks


def _file(teacher: Teacher, index: int, chunk: Chunk) -> bytes:
    return teacher.file(index, chunk.cells.open())


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    hashes = (
        hashlib.sha256(np.ascontiguousarray(a).tobytes()).hexdigest() for a in arrays.values()
    )
    return digest(*arrays, *hashes)


def _count_files(folder: str) -> int:
    return (
        sum(n.endswith(".parquet") for n in files.children(folder)) if files.exists(folder) else 0
    )


@contextmanager
def _watching(read: Callable[[], int | None], tell: Callable[[int], None]) -> Iterator[None]:
    """Pass on how far other processes have got, by what they leave in the folder."""
    ended = Event()

    def watch() -> None:
        while not ended.wait(2):
            if count := read():
                tell(count)

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            ended.set()
    watcher.result()
