"""Keep the JVM's start-up chatter, and Ivy's, off the terminal and out of a job's JSON."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held_back() -> Iterator[None]:
    """Capture a JVM started within the block. Its output so far is shown only if the block fails.

    All that it prints afterwards, Spark's progress bar for one, goes to stderr.
    """
    source, sink = os.pipe()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    started = threading.Event()
    held: list[bytes] = []

    def relay() -> None:
        while data := os.read(source, 2**16):
            if started.is_set():
                os.write(2, data)
            else:
                held.append(data)
        os.close(source)

    threading.Thread(target=relay, daemon=True).start()
    for descriptor in saved:
        os.dup2(sink, descriptor)
    try:
        yield
        started.set()
    finally:
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
        os.close(sink)
        if not started.is_set():
            sys.stderr.write(b"".join(held).decode(errors="replace"))
