"""The training loop, as each rank runs it."""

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
from ndspark.compress.recover.distill import ranks
from ndspark.compress.recover.distill.checkpoint import Checkpoint
from ndspark.compress.recover.distill.form import Form
from ndspark.compress.recover.distill.lessons import Exercise, TeacherOutputs
from ndspark.compress.recover.distill.objective import Readouts, divergence
from ndspark.compress.recover.distill.ranks import SharedOptimiser, Team
from ndspark.compress.recover.distill.targets import Targets

_RATES = 0.02 / 2.5 ** np.arange(8)  # of a tensor's size, in one step
_TRIAL_STEPS, _TRIAL_BATCHES = 24, 6
# Times the score at the start, after a trial of a rate. Rounded weights start near their best.
_TOLERATED, _TOLERATED_ROUNDED = 1.5, 1.1
_WARMING = 30
_INNER = 1.0  # the inner states' part of the loss at the start, beside the outputs'
_READOUT_LESSONS = 32


@dataclass(frozen=True)
class Course:
    """One training. A step takes `width` lessons, which the ranks share."""

    network: Broadcast[Network]
    trained: Sequence[str]
    targets: Targets
    lessons: TeacherOutputs
    held_out: TeacherOutputs
    steps: int
    width: int
    checks: int
    seed: int
    cache: MeasurementCache
    name: str  # of its checkpoint

    def on_rank(self) -> None:
        """Train among the processes that `torchrun` has started, and leave word of the step."""
        told = 0.0

        def tell(step: int) -> None:
            nonlocal told
            if not team.rank and time.monotonic() > told + 2:
                self.cache.put(f"{self.name}.json", step)
                told = time.monotonic()

        with ranks.joined() as team:
            train(self, team, tell)

    def step_reached(self) -> int | None:
        return self.cache.get(f"{self.name}.json")


class _Learner:
    def __init__(self, course: Course, team: Team, saved: Checkpoint) -> None:
        network, self._course, self._team = course.network.open(), course, team
        self._each = -(-course.width // team.size)
        wanted = [name for name in course.targets.tensors if name in network.producers]
        self.form = Form(network, course.trained, wanted, team.device)
        self.form.load(saved.last)
        with torch.no_grad():
            count = min(max(_READOUT_LESSONS // team.size, 1), course.steps)
            first = itertools.chain(*itertools.islice(self._lessons(0), count))
            seen = [(self.form(x.feeds), x.answers) for x in first if course.targets.states]
            self._readouts = Readouts(course.targets, seen, team)
            inner = team.mean(
                [(float(self._readouts.error(*pair)), 1) for pair in seen] or [(0, 1)]
            )
            outer = team.mean(
                [(float(divergence(course.targets, *pair)), 1) for pair in seen] or [(0, 1)]
            )
        self._inner = _INNER * outer / inner if inner > 0 else 0.0
        self._tensors = [*self.form.parameters.values(), *self._readouts.parameters]

    def _lessons(self, step: int) -> Iterator[list[Exercise]]:
        course, team = self._course, self._team
        return course.lessons.endless(step * self._each, team.rank, team.size, course.seed)

    @torch.no_grad()
    def score(self, exercises: Iterable[Exercise]) -> float:
        targets = self._course.targets
        score = self._team.mean(
            (float(divergence(targets, self.form(x.feeds), x.answers)), x.rows) for x in exercises
        )
        return score if math.isfinite(score) else math.inf

    def steps(self, done: int, rate_at: Callable[[int], float]) -> Iterator[int]:
        """Train on from that step without end, and yield the count after each."""
        course, lessons = self._course, self._lessons(done)
        optimiser = SharedOptimiser(self._tensors, self._team)
        for step in itertools.count(done):
            exercises = list(itertools.chain(*itertools.islice(lessons, self._each)))
            rows, inner = sum(x.rows for x in exercises), self._inner * (1 - step / course.steps)
            for x in exercises:
                tensors = self.form(x.feeds)
                loss = divergence(course.targets, tensors, x.answers)
                loss = loss + max(inner, 0) * self._readouts.error(tensors, x.answers)
                (loss * (x.rows / max(rows, 1))).backward()
            optimiser.step(rate_at(step))
            yield step + 1

    def choose_rate(self) -> float:
        """Return the highest rate whose first steps do the held-out score no great harm."""
        held_out = self._course.held_out.once(self._team.rank, self._team.size)
        probe = list(itertools.islice(held_out, -(-_TRIAL_BATCHES // self._team.size)))
        start, before = [tensor.detach().clone() for tensor in self._tensors], self.score(probe)
        limit = before * (_TOLERATED_ROUNDED if self.form.is_rounded else _TOLERATED)
        for rate in map(float, _RATES):
            for step in self.steps(0, lambda step: rate * min((step + 1) / 16, 1)):  # noqa: B023
                if step == min(_TRIAL_STEPS, self._course.steps):
                    break
            after = self.score(probe)
            for tensor, value in zip(self._tensors, start, strict=True):
                tensor.data.copy_(value)
            if after <= limit:
                break
        return rate


def train(course: Course, team: Team, tell: Callable[[int], None]) -> None:
    """Go on from the checkpoint to the last step. Rank 0 saves a checkpoint at each check."""
    saved = Checkpoint.load(course.cache, course.name)
    learner, start = _Learner(course, team, saved), saved.step

    def check(step: int) -> None:
        score = learner.score(course.held_out.once(team.rank, team.size))
        if saved.curve and score < min(earlier for _, earlier in saved.curve):
            saved.best = learner.form.arrays()
        saved.curve.append((step, score))
        saved.last = learner.form.state() if 0 < step < course.steps else {}
        if not team.rank:
            saved.save(course.cache, course.name)

    def rate_at(step: int) -> float:
        """Rise while the optimiser's averages fill, as after resuming too, and then fall to 0."""
        return saved.rate * min((step - start + 1) / _WARMING, 1) * (1 - step / course.steps)

    if not saved.curve:
        saved.rate = learner.choose_rate()
        check(0)
    checks = {course.steps * (n + 1) // course.checks for n in range(course.checks)}
    for step in learner.steps(start, rate_at):
        if step in checks:
            check(step)
        tell(step)
        if step == course.steps:
            break
