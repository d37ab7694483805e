"""Keep what the JVM and Ivy print at start-up off the terminal, and out of a job's JSON."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ndspark.spark_ext.redaction import redact

_STDOUT = 1
_STDERR = 2


@contextmanager
def hide_startup() -> Iterator[None]:
    """Hide what a JVM prints while it starts within the block, unless the block fails.

    The JVM inherits a pipe as its stdout and stderr, and keeps that after ours are restored. All
    that it prints after the block, such as Spark's progress bar, is passed on to our stderr.
    """
    read_end, write_end = os.pipe()
    originals = {descriptor: os.dup(descriptor) for descriptor in (_STDOUT, _STDERR)}
    started = threading.Event()
    startup_output: list[bytes] = []

    def relay() -> None:
        while data := os.read(read_end, 2**16):
            if started.is_set():
                os.write(_STDERR, redact(data.decode(errors="replace")).encode())
            else:
                startup_output.append(data)
        os.close(read_end)

    threading.Thread(target=relay, daemon=True).start()
    for descriptor in originals:
        os.dup2(write_end, descriptor)
    try:
        yield
        started.set()
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        os.close(write_end)
        if not started.is_set():
            sys.stderr.write(b"".join(startup_output).decode(errors="replace"))
