"""The training loop. Every process of a group runs it, on its own share of the records."""

import bisect
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.graph.network import Network
from ndspark.compress.recover.distill.checkpoint import TrainingCheckpoint
from ndspark.compress.recover.distill.losses import HiddenStateLoss, StudentAndTeacher, output_loss
from ndspark.compress.recover.distill.mirroring import mirror, mirror_back
from ndspark.compress.recover.distill.pairing import matchable_states
from ndspark.compress.recover.distill.process_group import ProcessGroup, join_process_group
from ndspark.compress.recover.distill.sharded_optimiser import ShardedOptimiser
from ndspark.compress.recover.distill.targets import DistillationTargets
from ndspark.compress.recover.distill.teacher_outputs import TeacherOutputs, TrainingBatch
from ndspark.compress.recover.distill.torch_module import TorchModule

_WARMUP_STEPS = 30  # A run whose trials are short warms up for twice their length.

# The learning rate is one of these. Each is a share of a tensor's own scale.
_LEARNING_RATES = 0.02 / 2.5 ** np.arange(8)
_TRIAL_WARMUP_SHARE = 2 / 3
_TRIAL_BATCHES = 6  # This many held-out batches score a trial.

# A rate passes if its trial makes the score at most so many times worse. Quantised weights start
# near their best values, so less harm is tolerated there.
_TOLERATED_HARM, _TOLERATED_HARM_QUANTISED = 1.5, 1.1

_ADAPTER_RECORDS = 32  # The hidden states' adapters are first fitted on this many records.

_SECONDS_BETWEEN_PROGRESS_WRITES = 2


@dataclass(frozen=True)
class TrainingRun:
    """Describes the training of one student. It is pickled for the processes that train."""

    student: Broadcast[Network]
    trainable: Sequence[str]  # the names of the constants to train
    targets: DistillationTargets
    training: TeacherOutputs
    held_out: TeacherOutputs
    mirror_error: float  # Mirror images are trained on while the held-out score is above this.
    steps: int
    trial_steps: int  # Each learning rate is tried for so many steps.
    records_per_step: int  # The processes share them equally.
    evaluations: int  # how often the held-out rows are scored, each time with a checkpoint
    seed: int
    cache: MeasurementCache
    checkpoint_name: str

    def train_in_group(self) -> None:
        """Train as one of the processes that `torchrun` has started.

        They have no connection to the driver, so rank 0 writes its progress into the cache.
        """
        last_write = 0.0

        def write_progress(step: int) -> None:
            nonlocal last_write
            if group.rank == 0 and time.monotonic() > last_write + _SECONDS_BETWEEN_PROGRESS_WRITES:
                self.cache.put(self._progress_name, step)
                last_write = time.monotonic()

        with join_process_group() as group:
            train(self, group, write_progress)

    def read_progress(self) -> int | None:
        """Return the step that `train_in_group` last wrote, if it has written any."""
        return self.cache.get(self._progress_name)

    @property
    def _progress_name(self) -> str:
        return f"{self.checkpoint_name}.json"


def train(run: TrainingRun, group: ProcessGroup, report_step: Callable[[int], None]) -> None:
    """Train from the run's checkpoint, or from the start. The result is left in the checkpoint."""
    checkpoint = TrainingCheckpoint.load(run.cache, run.checkpoint_name)
    first_step = checkpoint.step
    trainer = _StudentTrainer(run, group, checkpoint)

    def evaluate_and_save(step: int) -> None:
        score = trainer.score(run.held_out.read_once(group.rank, group.size))
        if checkpoint.curve and score < min(earlier for _, earlier in checkpoint.curve):
            checkpoint.best = trainer.student.trained_constants()
        checkpoint.curve.append((step, score))
        checkpoint.last = trainer.student.parameter_arrays() if 0 < step < run.steps else {}
        if group.rank == 0:
            checkpoint.save(run.cache, run.checkpoint_name)

    def scheduled_rate(step: int) -> float:
        """Warm up, and decay linearly to 0. A resumed run's new optimiser warms up again."""
        warmup = min((step - first_step + 1) / min(_WARMUP_STEPS, 2 * run.trial_steps), 1)
        return checkpoint.learning_rate * warmup * (1 - step / run.steps)

    if not checkpoint.curve:
        checkpoint.learning_rate = trainer.choose_learning_rate()
        evaluate_and_save(0)
    evaluated_steps = {
        run.steps * (index + 1) // run.evaluations for index in range(run.evaluations)
    }
    for steps_done in trainer.take_steps(range(first_step, run.steps), scheduled_rate):
        if steps_done in evaluated_steps:
            evaluate_and_save(steps_done)
        report_step(steps_done)


class _StudentTrainer:
    """One process's copy of the student and of its losses.

    Its methods exchange values with the other processes, so all must call them in the same order.
    """

    def __init__(
        self, run: TrainingRun, group: ProcessGroup, checkpoint: TrainingCheckpoint
    ) -> None:
        self._run = run
        self._group = group
        self._curve = checkpoint.curve
        self._records_per_process = math.ceil(run.records_per_step / group.size)  # in one step

        network = run.student.open()
        self._states = states = matchable_states(run.targets, network)
        scored = [one.tensor for one in run.targets.scored_tensors]
        wanted = [*scored, *(state.tensor for state in states)]
        self.student = TorchModule(network, run.trainable, wanted, group.device)
        self.student.load_parameters(checkpoint.last)

        # The residual sums together count as much as what is pooled does alone.
        sums = [state for state in states if not state.is_pooled]
        pooled = [state for state in states if state.is_pooled]
        with torch.no_grad():
            samples = self._sample_hidden_states() if states else []
            self._hidden_losses = [
                HiddenStateLoss(run.targets, kind, samples, group)
                for kind in (sums, pooled)
                if kind
            ]
        adapters = [matrix for loss in self._hidden_losses for matrix in loss.parameters]
        self._parameters = [*self.student.parameters.values(), *adapters]

    def _records(self, first_step: int) -> Iterator[list[TrainingBatch]]:
        """Yield this process's records, beginning with those of `first_step`."""
        skip = first_step * self._records_per_process
        group = self._group
        return self._run.training.read_endlessly(skip, group.rank, group.size, self._run.seed)

    def _sample_hidden_states(self) -> list[StudentAndTeacher]:
        """Run the student on the first few records."""
        count = min(max(_ADAPTER_RECORDS // self._group.size, 1), self._run.steps)
        batches = _next_batches(self._records(0), count)
        return [(self.student(batch.feeds), batch.teacher_outputs) for batch in batches]

    @torch.no_grad()
    def score(self, batches: Iterable[TrainingBatch]) -> float:
        """Return the mean loss on the outputs over all processes' batches, or infinity for NaN."""
        losses = []
        for batch in batches:
            loss = output_loss(self._run.targets, self.student(batch.feeds), batch.teacher_outputs)
            losses.append((float(loss), batch.row_count))
        score = self._group.weighted_mean(losses)
        return score if math.isfinite(score) else math.inf

    def take_steps(self, steps: range, rate_at: Callable[[int], float]) -> Iterator[int]:
        """Take these steps with a new optimiser. After each, yield how many are done in all."""
        records = self._records(steps.start)
        optimiser = ShardedOptimiser(self._parameters, self._group)
        for step in steps:
            # The hidden states only guide the student. By the end, the outputs alone count.
            hidden_weight = 1 - step / self._run.steps
            batches = _next_batches(records, self._records_per_process)
            self._accumulate_gradients(batches, hidden_weight)
            optimiser.step(rate_at(step))
            yield step + 1

    def _accumulate_gradients(self, batches: Sequence[TrainingBatch], hidden_weight: float) -> None:
        """Back-propagate the mean loss of the rows in these batches, one batch at a time."""
        total_rows = max(sum(batch.row_count for batch in batches), 1)
        for batch in batches:
            if batch.may_be_mirrored and self._learns_from_mirror_images:
                tensors = mirror_back(self.student(mirror(batch.feeds)), self._states)
            else:
                tensors = self.student(batch.feeds)
            loss = output_loss(self._run.targets, tensors, batch.teacher_outputs)
            for hidden_loss in self._hidden_losses:
                loss = loss + hidden_weight * hidden_loss(tensors, batch.teacher_outputs)
            (loss * (batch.row_count / total_rows)).backward()

    @property
    def _learns_from_mirror_images(self) -> bool:
        """Whether the student's latest error exceeds that of the teacher's outputs for them."""
        return bool(self._curve) and self._curve[-1][1] > self._run.mirror_error

    def choose_learning_rate(self) -> float:
        """Return the highest rate at which a few steps do the held-out score no great harm.

        If every rate does, return the lowest. The parameters are left as they were.
        """
        held_out = self._run.held_out.read_once(self._group.rank, self._group.size)
        batches = list(itertools.islice(held_out, math.ceil(_TRIAL_BATCHES / self._group.size)))
        harm = _TOLERATED_HARM_QUANTISED if self.student.is_quantised else _TOLERATED_HARM
        worst_score = harm * self.score(batches)

        def passes(rate: float) -> bool:
            return self._score_after_trial(rate, batches) <= worst_score

        highest, *lower = map(float, _LEARNING_RATES)
        if not lower or passes(highest):  # It usually passes after a deep cut.
            return highest
        return lower[bisect.bisect_left(lower[:-1], True, key=passes)]

    def _score_after_trial(self, rate: float, batches: Sequence[TrainingBatch]) -> float:
        """Take a few steps at this rate, score these batches, and then undo the steps."""
        originals = [parameter.detach().clone() for parameter in self._parameters]
        steps = self._run.trial_steps
        for _ in self.take_steps(range(steps), functools.partial(_trial_rate, rate, steps)):
            pass
        score = self.score(batches)
        for parameter, original in zip(self._parameters, originals, strict=True):
            parameter.data.copy_(original)
        return score


def _trial_rate(peak_rate: float, steps: int, step: int) -> float:
    return peak_rate * min((step + 1) / (_TRIAL_WARMUP_SHARE * steps), 1)


def _next_batches(records: Iterator[list[TrainingBatch]], count: int) -> list[TrainingBatch]:
    """Return all the batches of the next `count` records."""
    return [batch for record in itertools.islice(records, count) for batch in record]
