"""Let a lazy DataFrame's tasks count something, and warn of the total on the driver.

The counts travel in an accumulator, which leaves the query as it is. An `Observation` would keep
Spark from dropping unused columns and from filtering rows early, and so would run a model on rows
that nobody asked for.

Spark Connect has no accumulators, so there each task warns in its executor's log.
"""

import functools
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from py4j.protocol import Py4JError
from pyspark import AccumulatorParam, TaskContext
from pyspark.sql import SparkSession

from ndspark.spark_ext.spark import sessions

_POLL_SECONDS = 0.5


class _CountedStage(NamedTuple):
    """One counter in one stage of a job. Each gets a warning of its own."""

    counter: str
    message: str
    stage: int


def reaches_driver(spark: SparkSession) -> bool:
    """Say whether this session's tasks can warn on the driver."""
    return not sessions.is_spark_connect(spark)


def warning_counter(spark: SparkSession, message: str) -> Callable[[int], None]:
    """Return a function that each task calls once, with its count. It can be pickled.

    Whenever a stage has run with a total above 0, the user is warned by `message.format(total)`.
    """
    if not reaches_driver(spark):
        return functools.partial(_warn_in_task, message)
    accumulator = _accumulator(spark.sparkContext)
    counter = uuid.uuid4().hex

    def add(count: int) -> None:
        task: Any = TaskContext.get()
        accumulator.add([(_CountedStage(counter, message, task.stageId()), count)])

    return add


def _warn_in_task(message: str, count: int) -> None:
    if count:
        warnings.warn(message.format(count), stacklevel=1)


@functools.lru_cache(maxsize=1)
def _accumulator(context: Any) -> Any:
    """Return the one accumulator of all counters, since pyspark never frees any."""
    return context.accumulator(_StageTotals(context.statusTracker()), _Extending())


class _Extending(AccumulatorParam[Any]):
    """Gathers counts in a list on an executor, and in `_StageTotals` on the driver."""

    def zero(self, value: Any) -> Any:
        return []

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        value1.extend(value2)
        return value1


class _StageTotals:
    """Adds up the counts of each stage's tasks as they finish, and warns at the stage's end."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker
        self._totals: Counter[_CountedStage] = Counter()
        self._tasks: Counter[_CountedStage] = Counter()
        self._registries: dict[str, dict[Any, Any]] = {}
        self._lock = threading.Lock()

    def extend(self, counts: list[tuple[_CountedStage, int]]) -> None:
        """Take a task's counts. Spark waits for this, so the last one warns before the job ends."""
        for counted, count in counts:
            with self._lock:
                self._totals[counted] += count
                self._tasks[counted] += 1
                finished_tasks = self._tasks[counted]
            stage = self._tracker.getStageInfo(counted.stage)
            if stage and finished_tasks == stage.numTasks:
                # A filter may make the warning an error, which must not end pyspark's own thread.
                warner = threading.Thread(target=self._warn_of, args=[counted])
                warner.start()
                warner.join()
            elif finished_tasks == 1:
                threading.Thread(target=self._warn_at_end, args=[counted], daemon=True).start()

    def _warn_at_end(self, counted: _CountedStage) -> None:
        """Wait for a stage in which some tasks may never count, as in a union or under a limit."""
        with suppress(Py4JError, OSError):  # The session has stopped.
            time.sleep(_POLL_SECONDS)
            while counted in self._tasks and counted.stage in self._tracker.getActiveStageIds():
                time.sleep(_POLL_SECONDS)
        self._warn_of(counted)

    def _warn_of(self, counted: _CountedStage) -> None:
        with self._lock:
            total = self._totals.pop(counted, 0)
            self._tasks.pop(counted, None)
        if total:
            # Python shows a warning once for each registry, so each counter needs its own.
            registry = self._registries.setdefault(counted.counter, {})
            message = counted.message.format(total)
            warnings.warn_explicit(message, UserWarning, "ndspark", 0, __name__, registry)
