"""A write lock for remote stores, which have no locks but list every object written so far.

A writer puts an empty lease file beside the table, and then lists the folder. If it sees another
writer's lease, it waits and tries again. Of two writers that overlap, at least one sees the other.
The holder keeps rewriting its lease, so one that has grown old by the store's clock belongs to a
dead writer.

A lease is named `.TABLE.turn-ID`, with `.shared` after it if other shared leases may overlap it.
Other releases of ndspark look for the same names, so they must not change.
"""

import logging
import random
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ndspark.spark_ext import files

LEASE_SECONDS = 60.0  # after which a lease that was not renewed expires
_SHARED = ".shared"
_log = logging.getLogger("ndspark")


def is_lease_file(name: str) -> bool:
    return bool(re.fullmatch(r"\..*\.turn-[0-9a-f]{32}(\.shared)?", name))


@contextmanager
def lease(table: str, shared: bool) -> Iterator[None]:
    """Wait for a table's lease, and hold it for the block.

    Credentials may allow writing only inside the table, so the lease can lie there too. A writer
    takes it in both places if it can, since it cannot know what another writer's credentials allow.
    """
    parent, _, table_name = table.rpartition("/")
    name = f".{table_name[:100]}.turn-{uuid.uuid4().hex}{_SHARED if shared else ''}"
    with ExitStack() as stack:
        is_held_beside = False
        if not files.is_bucket(table):
            try:
                stack.enter_context(_holding(table, parent, name))
                is_held_beside = True
            except OSError as error:
                if not files.store_of(table).is_denial(error):
                    raise
        if not is_held_beside or (files.is_remote(table) and files.exists(table)):
            stack.enter_context(_holding(table, table, name))
        yield


@contextmanager
def _holding(table: str, folder: str, name: str) -> Iterator[None]:
    """Take a lease in one folder, and keep renewing it until the block ends."""
    path = f"{folder}/{name}"
    released = threading.Event()

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with suppress(OSError):
                files.write_bytes(path, b"")

    renewer = threading.Thread(target=renew, daemon=True)
    try:
        _acquire(table, folder, name)
        renewer.start()
        yield
    finally:
        released.set()
        if renewer.is_alive():
            renewer.join()
        with suppress(OSError):  # A lease that cannot be deleted expires by itself.
            files.delete(path)


def _acquire(table: str, folder: str, name: str) -> None:
    # The global generator will not do for the pauses: a program may seed it alike in every process.
    jitter = random.Random()
    is_shared = name.endswith(_SHARED)
    has_warned = False
    while True:
        files.write_bytes(f"{folder}/{name}", b"")
        others = _other_live_leases(folder, name)
        exclusive = [other for other in others if not other.endswith(_SHARED)]
        if not (exclusive if is_shared else others):
            return
        # Of the writers that want the table to themselves, the first by name leaves its lease in
        # place while it waits. Otherwise appends that overlap could keep it waiting for ever.
        if is_shared or any(other < name for other in exclusive):
            files.delete(f"{folder}/{name}")
        if not has_warned:
            _log.warning("waiting for another writer of %s", table)
            has_warned = True
        time.sleep(jitter.uniform(0, LEASE_SECONDS / 30))


def _other_live_leases(folder: str, ours: str) -> list[str]:
    """Return other writers' leases on the same table, and delete those that have expired."""
    prefix = ours.rpartition("-")[0]
    written_at = {
        name: info.mtime_ns / 1e9
        for name, info in files.files_in(folder).items()
        if is_lease_file(name) and name.rpartition("-")[0] == prefix
    }
    if ours not in written_at:
        raise OSError(f"the store does not list what was just written in {folder}")
    now = written_at.pop(ours)  # Ours was just written, so it tells the time by the store's clock.
    live = []
    for name, seconds in written_at.items():
        if now - seconds > LEASE_SECONDS:
            with suppress(OSError):
                files.delete(f"{folder}/{name}")
        else:
            live.append(name)
    return live
