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
from ndspark.compress.recover.distill.checkpoint import TrainingCheckpoint
from ndspark.compress.recover.distill.losses import output_loss
from ndspark.compress.recover.distill.polling import polling
from ndspark.compress.recover.distill.process_group import ProcessGroup
from ndspark.compress.recover.distill.setup import TrainingSetup
from ndspark.compress.recover.distill.teaching import TrainingData, digest_arrays
from ndspark.compress.recover.distill.torch_module import as_tensor
from ndspark.compress.recover.distill.training import TrainingRun, train
from ndspark.ml.graph.model import loading
from ndspark.spark_ext import files

_MOST_EVALUATIONS = 20  # The held-out rows are scored at most so often in one training run.
_MACS_PER_THREAD = 5e6  # If a row gives each thread less work, they mostly wait for one another.

_TRIAL_STEPS = 24
_SHORT_JOB_ROWS = 2**15  # With fewer rows to train on, a trial is in proportion to its run.
_STEPS_PER_TRIAL_STEP, _FEWEST_TRIAL_STEPS = 20, 4


class TrainedNetwork(NamedTuple):
    """The best checkpoint of a training run, and how the run went."""

    network: Network
    curve: list[tuple[int, float]]  # the rows seen and the held-out score, at each evaluation
    learning_rate: float
    processes: int  # It is 0 if an earlier job had already finished the training.
    resumed_at: int  # how many rows an earlier job had trained on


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
        session = PartialSession(network, self.setup.scored)
        losses = []
        for batch in self.data.held_out.read_once():
            arrays = session(batch.feeds)
            tensors = {name: as_tensor(array, "cpu") for name, array in arrays.items()}
            loss = output_loss(self.data.targets, tensors, batch.teacher_outputs)
            losses.append((float(loss), batch.row_count))
        return ProcessGroup().weighted_mean(losses)

    def train(self, network: Network, rows: int, report: Callable[[int], None]) -> TrainedNetwork:
        """Train on so many rows, or go on from a checkpoint. `report` is told the rows done."""
        trainable = self.setup.trainable(network)
        if not trainable:  # This happens if only an embedding table is rounded.
            return TrainedNetwork(network, [(0, self.score(network))], 0.0, 0, 0)
        run = self._describe_run(network, trainable, rows)
        steps = run.steps
        first_step = TrainingCheckpoint.load(run.cache, run.checkpoint_name).step
        processes = 0
        if first_step < steps:
            processes = self._execute(run, lambda step: report(rows * step // steps))
        saved = TrainingCheckpoint.load(run.cache, run.checkpoint_name)
        best = apply_edits(network, functools.partial(set_constants, saved.best))
        curve = [(rows * step // steps, score) for step, score in saved.curve]
        resumed_at = rows * first_step // steps
        return TrainedNetwork(best, curve, saved.learning_rate, processes, resumed_at)

    def _describe_run(self, network: Network, trainable: list[str], rows: int) -> TrainingRun:
        """Describe one training run. Its checkpoint is named by all that decides the result."""
        data = self.data
        epochs = rows / data.distinct_rows
        steps = max(round(epochs * data.records / data.records_per_step), 1)
        constants = digest_arrays({name: network.array(name) for name in network.constants})
        folders = [stored.folder.rpartition("/")[2] for stored in (data.training, data.held_out)]
        key = [constants, sorted(trainable), steps, data.records_per_step, *folders]
        # Between two evaluations, train on at least four times as many rows as one of them scores.
        evaluations = min(max(rows // (4 * data.held_out_rows), 2), _MOST_EVALUATIONS, steps)
        return TrainingRun(
            student=LocalBroadcast(network),
            trainable=trainable,
            targets=data.targets,
            training=data.training,
            held_out=data.held_out,
            mirror_error=data.mirror_error,
            steps=steps,
            trial_steps=self._trial_steps(steps),
            records_per_step=data.records_per_step,
            evaluations=evaluations,
            seed=self.setup.workspace.seed,
            cache=self.setup.cache,
            checkpoint_name=self.setup.cache.entry_name("checkpoint", ".npz", *key),
        )

    def _trial_steps(self, steps: int) -> int:
        """Return the length of a learning rate's trial. It must not outweigh a short job."""
        if self.setup.rows >= _SHORT_JOB_ROWS:
            return min(_TRIAL_STEPS, steps)
        return min(max(steps // _STEPS_PER_TRIAL_STEP, _FEWEST_TRIAL_STEPS), _TRIAL_STEPS, steps)

    def _execute(self, run: TrainingRun, report: Callable[[int], None]) -> int:
        """Run the training, and return how many processes took part."""
        backend = self.setup.backend
        runner = self.setup.runner
        available = backend.available_processes(
            min(run.records_per_step, self.data.records, runner.parallelism)
        )
        if not available:
            with _torch_threads(self.setup.macs), torch.enable_grad():
                train(run, ProcessGroup.alone(), report)
            return 1
        # Each process must take the same number of a step's records.
        processes = max(
            count for count in range(1, available + 1) if run.records_per_step % count == 0
        )
        path = files.join(str(self.setup.cache.folder), f"{run.checkpoint_name}.onnx")
        loading.save_model(run.student.open().to_model(), path)
        try:
            with polling(run.read_progress, report), runner.timings.waiting():
                job = replace(run, student=_SavedNetwork(path)).train_in_group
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
