"""Train a student network on the teacher's stored outputs, in this process or on executors."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ndspark.compress.execution.broadcast import LocalBroadcast
from ndspark.compress.execution.runner import timed
from ndspark.compress.graph.editor import apply_edits, set_constants
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.prepare import flatten
from ndspark.compress.recover.distill import form
from ndspark.compress.recover.distill.checkpoint import Checkpoint
from ndspark.compress.recover.distill.objective import divergence
from ndspark.compress.recover.distill.polling import polling
from ndspark.compress.recover.distill.ranks import Team
from ndspark.compress.recover.distill.setup import TrainingSetup
from ndspark.compress.recover.distill.teaching import TrainingData, digest_arrays
from ndspark.compress.recover.distill.training import Course, train
from ndspark.ml.graph.model import loading
from ndspark.spark_ext import files

_MOST_CHECKS = 20  # of the held-out score, in one training
_MACS_PER_THREAD = 5e6  # If a row gives each thread less work, they mostly wait for one another.


class TrainedNetwork(NamedTuple):
    """The best checkpoint of a training, and how the training went."""

    network: Network
    curve: list[tuple[int, float]]  # the rows seen and the held-out score, at each check
    rate: float  # the learning rate
    processes: int  # It is 0 if an earlier run had already finished the training.
    resumed_at: int  # how many rows an earlier run had trained on


@dataclass(frozen=True)
class _SavedNetwork:
    """A network in a file, which serves as a broadcast for the processes that train it."""

    path: str

    def open(self) -> Network:
        return flatten(loading.load_model(self.path))


@dataclass(frozen=True)
class Distiller:
    """Trains and scores any network that is meant to stand in for the teacher."""

    setup: TrainingSetup
    data: TrainingData

    def score(self, network: Network) -> float:
        """Return a network's loss against the teacher on the held-out rows, on onnxruntime."""
        run, scores = PartialSession(network, self.setup.scored), []
        for batch in self.data.held_out.once():
            results = run(batch.feeds)
            tensors = {name: form.as_tensor(array, "cpu") for name, array in results.items()}
            scores.append(
                (float(divergence(self.data.targets, tensors, batch.answers)), batch.rows)
            )
        return Team(device="cpu").mean(scores)

    def train(self, network: Network, rows: int, report: Callable[[int], None]) -> TrainedNetwork:
        """Train on so many rows, or go on from a checkpoint. `report` is told the rows done."""
        trainable = self.setup.trainable(network)
        if not trainable:  # This happens if only an embedding table is rounded.
            return TrainedNetwork(network, [(0, self.score(network))], 0.0, 0, 0)
        course = self._course(network, trainable, rows)
        steps, cache = course.steps, self.setup.cache
        first_step = Checkpoint.load(cache, course.name).step
        processes = 0
        if first_step < steps:
            processes = self._run(course, lambda step: report(rows * step // steps))
        saved = Checkpoint.load(cache, course.name)
        best = apply_edits(network, functools.partial(set_constants, saved.best))
        curve = [(rows * step // steps, score) for step, score in saved.curve]
        return TrainedNetwork(best, curve, saved.rate, processes, rows * first_step // steps)

    def _course(self, network: Network, trainable: list[str], rows: int) -> Course:
        """Describe one training. Its checkpoint is named by all that decides the result."""
        data = self.data
        passes = rows / data.distinct_rows
        steps = max(round(passes * data.batches / data.batches_per_step), 1)
        constants = digest_arrays({name: network.array(name) for name in network.constants})
        folders = [stored.folder.rpartition("/")[2] for stored in (data.training, data.held_out)]
        key = [constants, sorted(trainable), steps, data.batches_per_step, *folders]
        # Between two checks, train on at least four times as many rows as a check scores.
        checks = min(max(rows // (4 * data.held_out_rows), 2), _MOST_CHECKS, steps)
        return Course(
            network=LocalBroadcast(network),
            trained=trainable,
            targets=data.targets,
            lessons=data.training,
            held_out=data.held_out,
            steps=steps,
            width=data.batches_per_step,
            checks=checks,
            seed=self.setup.workspace.seed,
            cache=self.setup.cache,
            name=self.setup.cache.entry_name("checkpoint", ".npz", *key),
        )

    def _run(self, course: Course, report: Callable[[int], None]) -> int:
        """Run the training, and return how many processes took part."""
        backend, runner = self.setup.backend, self.setup.runner
        available = backend.available_processes(
            min(course.width, self.data.batches, runner.parallelism)
        )
        if not available:
            with _torch_threads(self.setup.macs), torch.enable_grad():
                train(course, Team(), report)
            return 1
        # Each process must take the same number of a step's batches.
        processes = max(count for count in range(1, available + 1) if course.width % count == 0)
        path = files.join(str(self.setup.cache.folder), f"{course.name}.onnx")
        loading.save_model(course.network.open().to_model(), path)
        try:
            with polling(course.step_reached, report), runner.timings.waiting():
                job = replace(course, network=_SavedNetwork(path)).on_rank
                _, seconds = timed(backend.launch, job, processes)
                runner.timings.record_round([seconds] * processes, processes)
        finally:
            files.delete(path)
        return processes


@contextmanager
def _torch_threads(macs: int) -> Iterator[None]:
    """Let torch use only as many threads as a model of this size can keep busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(max(math.ceil(macs / _MACS_PER_THREAD), 1), before))
    try:
        yield
    finally:
        torch.set_num_threads(before)
