"""The interface for running tasks, and its implementation on the threads of this process."""

import functools
import os
import pickle
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from threadpoolctl import threadpool_limits

from ndspark.compress.execution.aggregation import (
    ROOT,
    PartialSums,
    ResultTask,
    TreeAggregation,
    nodes_at,
)
from ndspark.compress.execution.broadcast import Broadcast, LocalBroadcast
from ndspark.compress.execution.stage_timings import StageTimings

T = TypeVar("T")

Progress = Callable[
    [str, int, int], None
]  # It is told a step's name, the work done, and the total.

# Inside a task, this is a folder that the job's later tasks on the same host can see too.
SCRATCH_FOLDER: ContextVar[Path] = ContextVar("SCRATCH_FOLDER")


class AggregationOutcome(NamedTuple):
    """What a tree aggregation gave, and how long its tasks took."""

    results: list[tuple[Any, float]]  # each result task's value, and its seconds
    summing_rounds: list[list[float]]  # the seconds of the tasks in each round before those


def timed(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """Call a function, and return its result and the seconds that it took."""
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


class TaskRunner:
    """Runs tasks on threads. Each task gets one core, as it would on an executor.

    `SparkRunner` overrides `_execute` and `_tree_aggregate`, which decide where the work happens.
    """

    def __init__(self, threads: int | None = None, timings: StageTimings | None = None) -> None:
        self.timings = timings or StageTimings()
        self._threads = threads or os.cpu_count() or 1
        self._scratch = tempfile.TemporaryDirectory(prefix="ndspark-")
        self._deferred: dict[Future[Any], Callable[[], Any]] = {}

    @property
    def parallelism(self) -> int:
        """How many tasks run at once. No result may depend on it."""
        return self._threads

    def close(self) -> None:
        """Delete all that the tasks left behind."""
        self._scratch.cleanup()

    def broadcast(self, value: T) -> Broadcast[T]:
        """Make a value available to tasks, until the innermost `broadcast_scope` ends."""
        return LocalBroadcast(value)

    @contextmanager
    def broadcast_scope(self) -> Iterator[None]:
        """Release, at its end, what was broadcast within it. All else lasts until `close`."""
        yield

    def run(self, task: Callable[[], T]) -> T:
        return self.run_all([task])[0]

    def run_all(
        self, tasks: Iterable[Callable[[], T]], on_result: Callable[[int, T], Any] | None = None
    ) -> list[T]:
        """Run independent tasks, and return their results in order.

        `on_result` is given each task's index and result as soon as it ends, on that task's thread.
        """
        task_seconds = []

        def run_one(index: int, task: Callable[[], T]) -> T:
            result, seconds = self._execute(functools.partial(timed, task))
            task_seconds.append(seconds)
            if on_result:
                on_result(index, result)
            return result

        calls = [functools.partial(run_one, index, task) for index, task in enumerate(tasks)]
        results = self._on_threads(calls)
        self.timings.record_round(task_seconds, self.parallelism)
        return results

    def tree_aggregate(
        self, aggregation: TreeAggregation, result_tasks: Sequence[ResultTask[T]]
    ) -> list[T]:
        """Sum over the shards, and return what each result task makes of its totals.

        The sums can be far larger than the results, so on Spark they pass between executors, and
        never reach the driver. Result tasks start in the given order, so put the longest first.
        """
        deferred, self._deferred = self._deferred, {}
        extra_tasks = [
            ResultTask((), functools.partial(_ignoring_totals, task)) for task in deferred.values()
        ]
        outcome = self._tree_aggregate(aggregation, [*extra_tasks, *result_tasks])
        for task_seconds in outcome.summing_rounds:
            self.timings.record_round(task_seconds, self.parallelism)
        self.timings.record_round([seconds for _, seconds in outcome.results], self.parallelism)
        results = [result for result, _ in outcome.results]
        for future, result in zip(deferred, results, strict=False):
            future.set_result(result)
        return results[len(deferred) :]

    def defer(self, task: Callable[[], T]) -> Callable[[], T]:
        """Put off a long task, and return a function that gives its result.

        Run alone, the task would leave all other cores idle. So it joins the result tasks of the
        next tree aggregation. If its result is asked for before there is one, it runs then.
        """
        future = Future[T]()
        self._deferred[future] = task

        def result() -> T:
            if future in self._deferred:
                del self._deferred[future]
                future.set_result(self.run(task))
            return future.result()

        return result

    def cancel_running(self) -> None:
        """Stop the tasks that have started, if that is possible. A thread cannot be stopped."""

    def _execute(self, task: Callable[[], T]) -> T:
        """Run one task, and wait for it. This is called on one of the runner's threads."""
        SCRATCH_FOLDER.set(Path(self._scratch.name))
        return task()

    def _on_threads(self, calls: Iterable[Callable[[], T]]) -> list[T]:
        """Return the results of these calls in order. An error or an interrupt cancels the rest."""
        pool = ThreadPoolExecutor(self._threads)
        unfinished: deque[Future[T]] = deque()
        results = []
        with threadpool_limits(1):  # Otherwise BLAS would use every core in each task.
            try:
                for call in calls:
                    unfinished.append(pool.submit(call))
                while unfinished:
                    with self.timings.waiting():
                        results.append(unfinished[0].result())
                    unfinished.popleft()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                if unfinished:
                    self.cancel_running()
                pool.shutdown()
        return results

    def _tree_aggregate(
        self, aggregation: TreeAggregation, result_tasks: Sequence[ResultTask[Any]]
    ) -> AggregationOutcome:
        """Sum a subtree on each thread, and then let each result task add up those that it needs.

        Between the two, the sums wait on disk, as together they may be larger than the model.
        """
        shard_seconds: defaultdict[int, float] = defaultdict(float)
        saved: dict[Hashable, list[tuple[int, Path]]] = {}  # each key's nodes, with their files

        def save_subtree(folder: str, node: int) -> None:
            for index, (key, value) in enumerate(aggregation.sum_subtree(node, shard_seconds)):
                path = Path(folder, f"{node}-{index}")
                with path.open("wb") as file:
                    pickle.dump(value, file, protocol=5)
                saved.setdefault(key, []).append((node, path))

        def finish(task: ResultTask[Any]) -> Any:
            sums = PartialSums(aggregation, ROOT)
            for key in dict.fromkeys(task.keys):
                for node, path in sorted(saved.get(key, ())):
                    with path.open("rb") as file:
                        sums.add(key, node, pickle.load(file))
            return task.run(sums.totals())

        def execute_all(tasks: Iterable[Callable[[], Any]]) -> list[Any]:
            return self._on_threads(functools.partial(self._execute, task) for task in tasks)

        subtrees = nodes_at(aggregation.task_depth(self.parallelism))
        with tempfile.TemporaryDirectory(dir=self._scratch.name) as folder:
            execute_all(functools.partial(save_subtree, folder, node) for node in subtrees)
            results = execute_all(functools.partial(timed, finish, task) for task in result_tasks)
        return AggregationOutcome(results, [list(shard_seconds.values())])


def _ignoring_totals(task: Callable[[], T], _totals: Any) -> T:
    return task()
