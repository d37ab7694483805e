"""Follow the progress of other processes, which can report it only through the files they write."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

_SECONDS_BETWEEN_READS = 2


@contextmanager
def polling(read: Callable[[], int | None], report: Callable[[int], None]) -> Iterator[None]:
    """While the block runs, keep reading a count on another thread, and report it."""
    ended = Event()

    def poll() -> None:
        while not ended.wait(_SECONDS_BETWEEN_READS):
            if count := read():
                report(count)

    with ThreadPoolExecutor(1) as pool:
        poller = pool.submit(poll)
        try:
            yield
        finally:
            ended.set()
    poller.result()
