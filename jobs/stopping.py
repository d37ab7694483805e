"""Stop a job on Ctrl-C, SIGTERM or SIGHUP: clean up as after an error, and print one line."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from rich.console import Console

from ndspark.spark_ext.spark import jvm

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STDERR = 2
# One request to stop often arrives twice, from a parent process and through the process group.
# Within this time, a second signal does not interrupt the cleaning up.
_GRACE_SECONDS = 10


class _StopHandler:
    """A signal handler that ends Spark's work, and then unwinds the job with an exception."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._grace_ends = 0.0
        self._real_stderr = _STDERR

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() < self._grace_ends:
            return
        self._grace_ends = time.monotonic() + _GRACE_SECONDS
        if self.received is None:
            self.received = signal.Signals(number)
            self._silence_stderr()
        jvm.stop_work()  # Otherwise its tasks would go on writing to the folders that we delete.
        raise KeyboardInterrupt

    def _silence_stderr(self) -> None:
        """Discard the tracebacks that Spark's threads and workers print when they are cut off."""
        self._real_stderr = os.dup(_STDERR)
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)

    def report(self, received: signal.Signals) -> None:
        # After SIGHUP, the terminal is gone.
        with suppress(OSError), open(self._real_stderr, "w") as stderr:
            Console(file=stderr).show_cursor()  # A progress bar may have hidden it.
            print(f"stopped by {received.name}.", file=stderr)


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Let a signal interrupt the block, and then exit with 128 plus its number, as shells do."""
    handler = _StopHandler()
    previous = {}
    if threading.current_thread() is threading.main_thread():  # Only it may set a handler.
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # `nohup` ignores SIGHUP, for one.
                previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        if handler.received:
            # Whatever the block raised is only an effect of the stop. The handlers stay, so that
            # a repeated signal does not cut short the cleaning up that Python does at exit.
            handler.report(handler.received)
            raise SystemExit(128 + handler.received)
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)
