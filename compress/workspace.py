"""What a task is given, and how tasks are run in this process. `distribute` runs them on Spark."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from compress.network import Network, Tensors
from compress.score import Term

T = TypeVar("T")
Opened = TypeVar("Opened", covariant=True)
Progress = Callable[[str, int, int], None]

SCRATCH: ContextVar[Path] = ContextVar("SCRATCH")  # a folder that later tasks on this host may see


@dataclass(frozen=True)
class Batch:
    """Rows as the model takes them. `mask`, `(rows,)` or `(rows, tokens)`, is false on padding."""

    feeds: Tensors
    mask: np.ndarray
    labels: np.ndarray | None = None

    @property
    def real(self) -> np.ndarray:
        """Which rows are real. The others fill up a fixed batch size."""
        return np.asarray(self.mask.reshape(len(self.mask), -1).any(axis=1))


class Parcel(Protocol[Opened]):
    """A small handle on something that reaches each executor once."""

    def open(self) -> Opened: ...


@dataclass(frozen=True)
class Held(Generic[T]):
    value: T

    def open(self) -> T:
        return self.value


@dataclass(frozen=True)
class Sizes:
    """How many rows each stage uses. They follow from the model, never from the cluster."""

    batch: int = 32
    chunk: int = 256  # rows that are shipped together
    fit: int = 0
    held_out: int = 0
    influence: int = 0
    statistics: tuple[int, int] = (0, 0)  # the least and the most for a layer's ladder
    score: int = 0

    @classmethod
    def affordable(cls, macs: int) -> "Sizes":
        def rows(total: float, least: int, most: int) -> int:
            return int(np.clip(2 ** np.floor(np.log2(total / max(macs, 1))), least, most))

        return cls(
            batch=rows(2e10, 4, 32),
            chunk=rows(2e11, 32, 256),
            fit=rows(1.2e12, 256, 4096),
            held_out=rows(6e11, 128, 2048),
            influence=rows(4e10, 32, 1024),
            statistics=(rows(1.2e10, 32, 2048), rows(3e11, 32, 2048)),
            score=rows(1e10, 8, 256),
        )


@dataclass(frozen=True)
class Workspace:
    network: Parcel[Network]
    chunks: tuple[Parcel[list[Batch]], ...] = ()  # the rows to fit on, in random order
    terms: tuple[Term, ...] = ()
    sizes: Sizes = Sizes()
    seed: int = 0

    def batches(self, rows: int, *, last: bool = False) -> Iterator[Batch]:
        """Yield the first or last batches, until they hold that many rows."""
        step = -1 if last else 1
        for chunk in self.chunks[::step]:
            for batch in chunk.open()[::step]:
                if rows <= 0:
                    return
                rows -= int(batch.real.sum())
                yield batch


class Runner:
    """Runs tasks on this machine's cores, one core each, as executors do."""

    def __init__(self, width: int | None = None) -> None:
        self.width = width or os.cpu_count() or 1
        self._scratch = tempfile.TemporaryDirectory(prefix="ndspark-")

    def close(self) -> None:
        self._scratch.cleanup()

    def send(self, value: T) -> Parcel[T]:
        return Held(value)

    def run(self, task: Callable[[], T]) -> T:
        SCRATCH.set(Path(self._scratch.name))
        return task()

    def map(
        self,
        tasks: Iterable[Callable[[], T]],
        arrived: Callable[[int, T], Any] | None = None,
        window: int = 2**20,
    ) -> Iterator[T]:
        """Yield the results in order, holding at most `window`. `arrived` sees each at once."""

        def run(index: int, task: Callable[[], T]) -> T:
            result = self.run(task)
            if arrived:
                arrived(index, result)
            return result

        pool, waiting = ThreadPoolExecutor(self.width), deque[Future[T]]()
        with threadpool_limits(1):
            try:
                for index, task in enumerate(tasks):
                    if len(waiting) == window:
                        yield waiting.popleft().result()
                    waiting.append(pool.submit(run, index, task))
                while waiting:
                    yield waiting.popleft().result()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                if waiting:
                    self.abandon()
                pool.shutdown()

    def abandon(self) -> None:
        """Stop the tasks that have started, if that is possible."""

    def all(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        return list(self.map(tasks))
