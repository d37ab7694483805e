"""Where each stage's time went, and what it would take on more cores."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

_CORES = (1, 10, 100)  # that the report has estimates for


@dataclass
class _Stage:
    seconds: float = 0.0
    waited: float = 0.0
    rounds: list[tuple[Sequence[float], int]] = field(default_factory=list)

    def facts(self, peak_concurrency: int) -> dict[str, Any]:
        """A round takes as long as its longest task, or as its tasks shared evenly."""
        rounds = [(tasks, min(had, peak_concurrency or had)) for tasks, had in self.rounds]

        def running(cores: int | None) -> float:
            return sum(max(*tasks, sum(tasks) / (cores or had)) for tasks, had in rounds)

        tasks = [seconds for some, _ in self.rounds for seconds in some]
        driver, overhead = self.seconds - self.waited, max(self.waited - running(None), 0)
        return {
            "driver_seconds": round(driver, 3),
            "overhead_seconds": round(overhead, 3),
            "task_seconds": round(sum(tasks), 3),
            "tasks": len(tasks),
            "longest_task": round(max(tasks, default=0), 3),
            "estimate": {str(n): round(driver + overhead + running(n), 3) for n in _CORES},
        }


class StageTimings:
    """The driver's own thread keeps it. A stage's time leaves out that of the stages within it."""

    def __init__(self) -> None:
        self._stages: dict[str, _Stage] = {}
        self._open = [_Stage()]
        self.task_spans: list[
            tuple[str, float, float]
        ] = []  # each remote task's host, start and end

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._open.append(self._stages.setdefault(name, _Stage()))
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self._open.pop().seconds += seconds
            self._open[-1].seconds -= seconds

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._open[-1].waited += time.perf_counter() - start

    def record_round(self, tasks: Sequence[float], cores: int) -> None:
        """Note the seconds of a round of tasks, none of which waits for another."""
        if tasks:
            self._open[-1].rounds.append((tasks, cores))

    @property
    def seconds(self) -> dict[str, float]:
        return {name: stage.seconds for name, stage in self._stages.items()}

    @property
    def peak_concurrency(self) -> int:
        """The most remote tasks seen to run together. Spark may name more cores than it has."""
        changes = defaultdict[str, list[tuple[float, int]]](list)  # by host, as their clocks differ
        for host, start, end in self.task_spans:
            changes[host] += [(start, 1), (end, -1)]
        return sum(max(itertools.accumulate(n for _, n in sorted(own))) for own in changes.values())

    def facts(self) -> dict[str, dict[str, Any]]:
        peak_concurrency = self.peak_concurrency
        return {name: stage.facts(peak_concurrency) for name, stage in self._stages.items()}
