"""Record where each stage's time went, and estimate what the stage would take on more cores.

A stage's time has three parts: the driver's own work, the running of tasks, and overhead, which is
any further time that the driver spent waiting for them. Only the second shrinks with more cores.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_ESTIMATED_CORES = (1, 10, 100)  # The report estimates each stage's time on so many cores.


class _TaskRound(NamedTuple):
    """Tasks of which none waits for another."""

    task_seconds: Sequence[float]
    cores: int  # how many the runner counted

    def seconds_on(self, cores: int) -> float:
        """Estimate the round's time: that of its longest task, or of all tasks shared evenly."""
        return max(*self.task_seconds, sum(self.task_seconds) / cores)


@dataclass
class _StageRecord:
    """The time of one stage, added up over all the times that it was entered."""

    seconds: float = 0.0
    waiting_seconds: float = 0.0  # the part of `seconds` in which the driver waited for tasks
    rounds: list[_TaskRound] = field(default_factory=list)

    def facts(self, peak_concurrency: int) -> dict[str, Any]:
        """Return the stage's entry in the report. `peak_concurrency` is 0 if it is unknown."""
        running = 0.0
        for tasks in self.rounds:
            cores = min(tasks.cores, peak_concurrency) if peak_concurrency else tasks.cores
            running += tasks.seconds_on(cores)
        driver = self.seconds - self.waiting_seconds
        overhead = max(self.waiting_seconds - running, 0)
        estimates = {}
        for cores in _ESTIMATED_CORES:
            estimated_running = sum(tasks.seconds_on(cores) for tasks in self.rounds)
            estimates[str(cores)] = round(driver + overhead + estimated_running, 3)
        task_seconds = [seconds for tasks in self.rounds for seconds in tasks.task_seconds]
        return {
            "driver_seconds": round(driver, 3),
            "overhead_seconds": round(overhead, 3),
            "task_seconds": round(sum(task_seconds), 3),
            "tasks": len(task_seconds),
            "longest_task": round(max(task_seconds, default=0), 3),
            "estimate": estimates,
        }


class StageTimings:
    """The timings of a job's stages. Only the driver's main thread may open a stage or wait.

    Stages may nest, and a stage's time leaves out that of the stages within it.
    """

    def __init__(self) -> None:
        self._stages: dict[str, _StageRecord] = {}
        self._open_stages = [_StageRecord()]  # The first takes what happens outside any stage.
        self.task_spans: list[
            tuple[str, float, float]
        ] = []  # each Spark task's host, start and end

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Count the time within this context toward a stage."""
        self._open_stages.append(self._stages.setdefault(name, _StageRecord()))
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self._open_stages.pop().seconds += seconds
            self._open_stages[-1].seconds -= seconds

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the time within this context as waiting for tasks, and not as the driver's work."""
        start = time.perf_counter()
        yield
        self._open_stages[-1].waiting_seconds += time.perf_counter() - start

    def record_round(self, task_seconds: Sequence[float], cores: int) -> None:
        """Record the seconds of some tasks, none of which waited for another."""
        if task_seconds:
            self._open_stages[-1].rounds.append(_TaskRound(task_seconds, cores))

    @property
    def seconds(self) -> dict[str, float]:
        return {name: stage.seconds for name, stage in self._stages.items()}

    @property
    def peak_concurrency(self) -> int:
        """The most Spark tasks that were seen to run at once. Spark may claim more cores.

        Each host's peak is found on its own, since the hosts' clocks differ.
        """
        events_by_host = defaultdict[str, list[tuple[float, int]]](list)
        for host, start, end in self.task_spans:
            events_by_host[host] += [(start, +1), (end, -1)]
        total = 0
        for events in events_by_host.values():
            running_tasks = itertools.accumulate(change for _, change in sorted(events))
            total += max(running_tasks)
        return total

    def facts(self) -> dict[str, dict[str, Any]]:
        """Return the report's `stages`."""
        peak_concurrency = self.peak_concurrency
        return {name: stage.facts(peak_concurrency) for name, stage in self._stages.items()}
