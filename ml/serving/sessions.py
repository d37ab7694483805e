"""Spread a loaded model's work over the cores.

A few rows finish soonest if each operator uses all the cores. Many rows finish sooner if each core
takes whole rows of its own, from their preprocessing on, since no core then waits for another.
onnxruntime fixes a session's threads when it opens it, so each of the two ways has its own session.
"""

import ctypes
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnxruntime as ort

from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.model import binding, linked
from ndspark.ml.graph.model.buffered import BufferedModel
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.ml.graph.running import runtime
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.graph.running.slice_pushdown import push_slices_down
from ndspark.ml.hub.shrinking import accepting_small_pictures
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.hub.tokenizer_versions import library_errors
from ndspark.spark_ext.errors import UserError

_PARTS_PER_THREAD = 2  # Each part is this many times smaller than a thread's share of the rest.
_MIN_RAW_ROWS = 8  # A part has at least this many texts or photos.
_MIN_TENSOR_ROWS = 64  # Other rows may cost so little that handing them to a thread costs more.

# With more weights than this for each thread, full batches save more than counting tokens costs.
_SLOW_MODEL_BYTES = 2**25
_MAX_COUNTED_CHARACTERS = 1000  # A longer text fills a batch by itself.
_CHARACTERS_PER_TOKEN = 4

_Result = TypeVar("_Result")

_main_sessions = weakref.WeakSet[ort.InferenceSession]()


def _never_close_inherited_sessions() -> None:
    """Keep a forked child, such as a web server's worker, from hanging when it exits.

    A session runs there without its threads, but closing it would wait for them for ever.
    """
    for session in _main_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


os.register_at_fork(after_in_child=_never_close_inherited_sessions)


class Sessions:
    """The sessions of one model. Any number of threads may use them at once."""

    def __init__(self, model: BufferedModel, threads: int, provider: str | None) -> None:
        outline = accepting_small_pictures(push_slices_down(model.outline))
        self._model = replace(model, outline=outline)
        self._threads = threads
        providers = (provider,) if provider else ()
        self._is_cpu = runtime.is_cpu(provider)
        self.main = runtime.make_session(
            self._model, threads=threads, providers=providers, shares_cores=True
        )
        _main_sessions.add(self.main)
        self._one_thread: ort.InferenceSession | None = None
        self._lock = threading.Lock()

    def divide(self, plan: RowPlan, columns: Sequence[Rows]) -> list[np.ndarray]:
        """Return the rows of each part, or no parts if the rows had better run on `main`."""
        feeder = plan.feeder
        count = len(columns[0])
        is_raw = feeder.routing.text or feeder.routing.image
        smallest = _MIN_RAW_ROWS if is_raw else _MIN_TENSOR_ROWS
        batch_size = binding.fixed_batch(feeder.ports) or plan.runner.batch_size or 1
        smallest += -smallest % batch_size
        shares = self._threads * _PARTS_PER_THREAD
        if count < smallest * shares or not self._open_one_thread():
            return []
        costs = np.ones(count, np.int64)
        if feeder.routing.text:
            is_slow = count_bytes(self._model.outline) > self._threads * _SLOW_MODEL_BYTES
            for cells in columns:
                costs += [_count_tokens(cell, feeder.routing.text, is_slow) for cell in cells]
        return shrinking_parts(costs, shares, smallest)

    def _open_one_thread(self) -> bool:
        """Open the second session if it is of use, and say whether it is there.

        It holds the weights once more, and must get the same ones as the first.
        """
        if self._threads == 1 or not self._is_cpu or linked.is_huge(self._model.outline):
            return False
        with self._lock:
            if self._one_thread is None and not self._model.changed_file():
                self._one_thread = runtime.make_session(self._model, threads=1)
            return self._one_thread is not None

    def side_by_side(
        self,
        work: Callable[[ort.InferenceSession, Iterator[np.ndarray]], _Result],
        parts: Sequence[np.ndarray],
    ) -> list[_Result]:
        """Call `work` on each thread, with an iterator that gives the next part that is left."""
        waiting = queue.SimpleQueue[np.ndarray]()
        for part in parts:
            waiting.put(part)
        session = _CancellableSession(self._one_thread)
        results = []

        def next_parts() -> Iterator[np.ndarray]:
            with suppress(queue.Empty):
                while True:
                    yield waiting.get_nowait()

        def run() -> None:
            try:
                with suppress(_Cancelled):
                    results.append(work(session, next_parts()))
            except BaseException:  # This includes the user's interrupt.
                session.is_cancelled = True
                raise

        # The threads last for one call, so that none is lost if the process forks later.
        with ThreadPoolExecutor(self._threads - 1, "ndspark") as pool:
            others = [pool.submit(run) for _ in range(self._threads - 1)]
            run()
            for other in others:
                other.result()
        return results


class _Cancelled(BaseException):
    """Ends a thread's work. It is no `Exception`, which scoring would take for a bad row."""


class _CancellableSession:
    """Stands in for a session, so that all threads stop at their next batch once one has failed."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session
        self.is_cancelled = False

    def run(self, outputs: Any, feeds: Any) -> Any:
        if self.is_cancelled:
            raise _Cancelled
        return self._session.run(outputs, feeds)


def _count_tokens(cell: object, prep: TextPrep, exactly: bool) -> int:
    """Return about how many tokens a cell has. If that fails, scoring reports the row's error."""
    if not isinstance(cell, str):
        return len(cell) if isinstance(cell, list) else 0
    if exactly and len(cell) <= _MAX_COUNTED_CHARACTERS:
        with suppress(UserError), library_errors("the model's tokeniser failed"):
            return len(prep.load().tokenizer.ids(cell))
    return len(cell) // _CHARACTERS_PER_TOKEN


def shrinking_parts(costs: np.ndarray, shares: int, step: int) -> list[np.ndarray]:
    """Sort rows by falling cost, and cut them into parts whose sizes are multiples of `step`.

    Each part is one of `shares` of what is left, by cost and by rows. In the large parts many texts
    have one length and can share a batch, and the small ones let the threads finish together.
    """
    rows = np.argsort(-costs, kind="stable")
    totals = np.concatenate([[0], np.cumsum(costs[rows])])
    parts = []
    start = 0
    while start < len(rows):
        fair_total = totals[start] + (totals[-1] - totals[start]) // shares
        size = min(int(np.searchsorted(totals, fair_total)) - start, (len(rows) - start) // shares)
        end = start + max(size // step, 1) * step
        parts.append(rows[start:end])
        start = end
    return parts
