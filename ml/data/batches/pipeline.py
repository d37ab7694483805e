"""Run a pass on threads, so that the next window loads while batches are made from this one.

Each window goes through three thread pools: one thread works out which rows it needs from which row
groups, several load those, and one merges the results. A fourth pool assembles blocks of batches
from the loaded windows, and a fifth helps to copy the arrays of large blocks.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from ndspark.ml.data.batches.assembly import merge_if_cheap
from ndspark.ml.data.parquet.loading import LoadedRows
from ndspark.ml.data.parquet.raw_cells import RunOnThreads
from ndspark.ml.data.sampling.order import EpochWindow

_WINDOWS_IN_MEMORY = 2


@dataclass(frozen=True)
class BatchPipeline:
    """The two steps of making batches, and how many threads each may use."""

    # Takes the number of a row group, some of its rows, and their positions in the epoch.
    load: Callable[[int, np.ndarray, np.ndarray], list[LoadedRows]]
    # Takes loaded rows and the positions of a block, and returns the block's batches.
    assemble: Callable[[list[LoadedRows], range, RunOnThreads], list[dict]]
    load_threads: int
    parallel_blocks: int
    threads_per_block: int

    def run(self, windows: list[EpochWindow], positions: range, block_rows: int) -> Iterator[dict]:
        """Yield the batches at these positions, assembled `block_rows` rows at a time.

        The threads belong to this one pass, so a forked process never inherits a pool.
        """
        run = _PipelineRun(self, windows, positions, block_rows)
        try:
            yield from run.batches()
        finally:
            run.shut_down()


class _PipelineRun:
    """The thread pools and the queues of one pass. Only the consumer's thread uses the queues."""

    def __init__(
        self, pipeline: BatchPipeline, windows: list[EpochWindow], positions: range, block_rows: int
    ) -> None:
        self._pipeline = pipeline
        self._positions = positions
        self._waiting_windows = deque(w for w in windows if _overlap(w.positions, positions))
        self._waiting_blocks = (
            positions[start : start + block_rows] for start in range(0, len(positions), block_rows)
        )
        self._started_windows: deque[tuple[EpochWindow, Future[list[LoadedRows]]]] = deque()
        self._started_blocks: deque[tuple[range, Future[list[dict]]]] = deque()
        self._planner = ThreadPoolExecutor(1)
        self._loaders = ThreadPoolExecutor(pipeline.load_threads)
        self._merger = ThreadPoolExecutor(1)
        self._assemblers = ThreadPoolExecutor(pipeline.parallel_blocks)
        self._copiers = ThreadPoolExecutor(max(pipeline.threads_per_block - 1, 1))

    def batches(self) -> Iterator[dict]:
        blocks_ahead = self._pipeline.parallel_blocks
        if self._pipeline.threads_per_block == 1:
            blocks_ahead += 1  # A spare block keeps the threads busy, and small ones cost little.
        for _ in range(blocks_ahead):
            self._start_block()
        while self._started_blocks:
            batches = self._finish_block()
            # Nothing here keeps a batch that was yielded, so it is freed when its user drops it.
            while batches:
                yield batches.popleft()

    def shut_down(self) -> None:
        if sys.is_finalizing():  # Python has already stopped the threads.
            return
        for pool in (self._planner, self._loaders, self._merger, self._assemblers, self._copiers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _finish_block(self) -> deque[dict]:
        """Wait for the next block, free the windows that it has used up, and start more work."""
        block, future = self._started_blocks.popleft()
        batches = deque(future.result())
        while self._started_windows and self._started_windows[0][0].positions.stop <= block.stop:
            self._started_windows.popleft()
        self._start_block()
        while self._waiting_windows and len(self._started_windows) < _WINDOWS_IN_MEMORY:
            self._start_window()
        return batches

    def _start_block(self) -> None:
        block = next(self._waiting_blocks, None)
        if block is None:
            return
        while self._waiting_windows and self._waiting_windows[0].positions.start < block.stop:
            self._start_window()
        needed = [
            rows for window, rows in self._started_windows if _overlap(window.positions, block)
        ]
        self._started_blocks.append((block, self._assemblers.submit(self._assemble, needed, block)))

    def _start_window(self) -> None:
        window = self._waiting_windows.popleft()
        loads = self._planner.submit(self._submit_loads, window)
        self._started_windows.append((window, self._merger.submit(_merge_loads, loads)))

    def _submit_loads(self, window: EpochWindow) -> list[Future[list[LoadedRows]]]:
        return [
            self._loaders.submit(self._pipeline.load, group, rows, positions)
            for group, rows, positions in window.rows_by_group(self._positions)
        ]

    def _assemble(self, windows: list[Future[list[LoadedRows]]], block: range) -> list[dict]:
        loaded = [rows for window in windows for rows in window.result()]
        return self._pipeline.assemble(loaded, block, self._run_on_threads)

    def _run_on_threads(self, task: Callable[[], None]) -> None:
        others = [self._copiers.submit(task) for _ in range(self._pipeline.threads_per_block - 1)]
        try:
            task()
        finally:
            wait(others)  # They may be using files that our caller is about to close.
        for other in others:
            other.result()


def _merge_loads(loads: Future[list[Future[list[LoadedRows]]]]) -> list[LoadedRows]:
    return merge_if_cheap([rows for load in loads.result() for rows in load.result()])


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)
