"""Run tasks in this process, and the handles through which tasks get large values."""

import functools
import os
import pickle
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from ndspark.compress.execution.aggregation import ROOT, PartialSums, ResultTask, TreeAggregation
from ndspark.compress.execution.broadcast import Broadcast, LocalBroadcast
from ndspark.compress.execution.stage_timings import StageTimings

T = TypeVar("T")
Progress = Callable[[str, int, int], None]

SCRATCH_FOLDER: ContextVar[Path] = ContextVar(
    "SCRATCH"
)  # a folder that later tasks on this host may see


def timed(task: Callable[..., T], *given: Any) -> tuple[T, float]:
    start = time.perf_counter()
    return task(*given), time.perf_counter() - start


def alone(task: Callable[[], T]) -> ResultTask[T]:
    """Return a finish that needs no sums."""
    return ResultTask((), functools.partial(_without_sums, task))


def _without_sums(task: Callable[[], T], _: Any) -> T:
    return task()


Folded = tuple[list[tuple[Any, float]], list[list[float]]]  # timed results, and earlier rounds


class TaskRunner:
    """Runs tasks on this machine's cores, one core each, as executors do."""

    def __init__(self, width: int | None = None, timings: StageTimings | None = None) -> None:
        self.width = width or os.cpu_count() or 1
        self.timings = timings or StageTimings()
        self._scratch = tempfile.TemporaryDirectory(prefix="ndspark-")
        self._later: dict[Future[Any], Callable[[], Any]] = {}

    @property
    def parallelism(self) -> int:
        """How many tasks run at once. No result may depend on it."""
        return self.width

    def close(self) -> None:
        self._scratch.cleanup()

    def broadcast(self, value: T) -> Broadcast[T]:
        return LocalBroadcast(value)

    @contextmanager
    def broadcast_scope(self) -> Iterator[None]:
        """Release, at its end, what was sent within. All else lasts until `close`."""
        yield

    def run(self, task: Callable[[], T]) -> T:
        return self.run_all([task])[0]

    def run_all(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        return list(self.map(tasks))

    def map(
        self,
        tasks: Iterable[Callable[[], T]],
        arrived: Callable[[int, T], Any] | None = None,
        window: int = 2**20,
    ) -> Iterator[T]:
        """Yield the results in order, holding at most `window`. `arrived` sees each at once."""
        seconds = []

        def run(index: int, task: Callable[[], T]) -> T:
            result, spent = self._execute(functools.partial(timed, task))
            seconds.append(spent)
            if arrived:
                arrived(index, result)
            return result

        yield from self._threads((functools.partial(run, *t) for t in enumerate(tasks)), window)
        self.timings.record_round(seconds, self.parallelism)

    def tree_aggregate(self, tree: TreeAggregation, finishes: Sequence[ResultTask[T]]) -> list[T]:
        """Sum over the shards, and return what each finish makes of its totals.

        The sums pass between executors, and never reach the driver. Give the longest finish first.
        """
        later, self._later = self._later, {}
        found, rounds = self._tree_aggregate(tree, [*map(alone, later.values()), *finishes])
        for seconds in (*rounds, [seconds for _, seconds in found]):
            self.timings.record_round(seconds, self.parallelism)
        for future, (result, _) in zip(later, found, strict=False):
            future.set_result(result)
        return [result for result, _ in found[len(later) :]]

    def defer(self, task: Callable[[], T]) -> Callable[[], T]:
        """Let a task run among the finishes of the next fold, or else when its result is wanted."""
        self._later[future := Future[T]()] = task

        def result() -> T:
            if self._later.pop(future, None):
                future.set_result(self.run(task))
            return future.result()

        return result

    def cancel_running(self) -> None:
        """Stop the tasks that have started, if that is possible."""

    def _execute(self, task: Callable[[], T]) -> T:
        SCRATCH_FOLDER.set(Path(self._scratch.name))
        return task()

    def _threads(self, jobs: Iterable[Callable[[], T]], window: int = 2**20) -> Iterator[T]:
        pool, waiting = ThreadPoolExecutor(self.width), deque[Future[T]]()

        def first() -> T:
            with self.timings.waiting():
                waiting[0].result()
            return waiting.popleft().result()

        with threadpool_limits(1):
            try:
                for job in jobs:
                    if len(waiting) == window:
                        yield first()
                    waiting.append(pool.submit(job))
                while waiting:
                    yield first()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                if waiting:
                    self.cancel_running()
                pool.shutdown()

    def _tree_aggregate(self, tree: TreeAggregation, finishes: Sequence[ResultTask[Any]]) -> Folded:
        """The branches' sums wait on disk, as together they may be larger than the model."""
        width, seconds = 1 << tree.depth(self.parallelism), Counter[int]()
        saved: dict[Hashable, list[tuple[int, Path]]] = {}

        def branch(node: int) -> None:
            for index, (key, value) in enumerate(tree.climb(node, seconds)):
                with (path := Path(folder, f"{node}-{index}")).open("wb") as file:
                    pickle.dump(value, file, protocol=5)
                saved.setdefault(key, []).append((node, path))

        def finish(one: ResultTask[Any]) -> Any:
            sums = PartialSums(tree, ROOT)
            for key in dict.fromkeys(one.needs):
                for node, path in sorted(saved.get(key, ())):
                    with path.open("rb") as file:
                        sums.add(key, node, pickle.load(file))
            return one.run(sums.totals())

        def each(task: Callable[[Any], Any], given: Iterable[Any]) -> list[Any]:
            tasks = (functools.partial(timed, task, one) for one in given)
            return list(self._threads(functools.partial(self._execute, one) for one in tasks))

        with tempfile.TemporaryDirectory(dir=self._scratch.name) as folder:
            each(branch, range(width, 2 * width))
            return each(finish, finishes), [list(seconds.values())]
