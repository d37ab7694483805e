"""A lock that keeps a table's writers from overlapping, across threads and processes.

On disk it is an `flock` on the hidden file `.TABLE.turn` beside the table. Other releases of
ndspark lock the same name, so it must not change. In a remote store, or on a mount without locks,
it is a lease: see `leases`.

`flock` lets new shared holders pass a writer that waits for an exclusive lock, for as long as they
overlap. So a writer also holds `.TABLE.next` while it waits, which keeps later writers behind it.
"""

import errno
import fcntl
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ndspark.spark_ext import files
from ndspark.spark_ext.storage.leases import lease

_log = logging.getLogger("ndspark")
_held: set[tuple[int, int, str]] = set()  # the process, thread and table of each lock that is held


@contextmanager
def write_lock(uri: files.Location, *, shared: bool = False) -> Iterator[None]:
    """Keep ndspark's other writers off a table, which need not exist. Readers are not blocked.

    The lock is reentrant, so its holder may call `write_table` from the same thread. `shared` locks
    may overlap with each other: they are for plain appends, whose order does not matter.
    """
    table = files.normalize(uri)
    is_remote = files.is_remote(table)
    if not is_remote:
        table = os.path.realpath(table)
    key = (os.getpid(), threading.get_ident(), table)
    if key in _held:
        yield
        return
    lock = lease(table, shared) if is_remote else _file_lock(Path(table), shared)
    with lock:
        _held.add(key)
        try:
            yield
        finally:
            _held.discard(key)


@contextmanager
def _file_lock(table: Path, shared: bool) -> Iterator[None]:
    """Lock a file beside the table. The lock ends if its holder dies."""
    table.parent.mkdir(parents=True, exist_ok=True)
    path = table.with_name(f".{table.name[:100]}.turn")
    queue = path.with_suffix(".next")
    if table.is_dir() and not os.access(table.parent, os.W_OK):
        # No file can be made beside the table. Nor can the table be renamed, so lock its folder.
        path, queue = table, table / queue.name
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with ExitStack() as stack:
        try:
            with _holding(queue, operation, table):
                stack.enter_context(_holding(path, operation, table))
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            queue.unlink(missing_ok=True)
            stack.enter_context(lease(str(table), shared))
        yield


@contextmanager
def _holding(path: Path, operation: int, table: Path) -> Iterator[None]:
    descriptor = _acquire(path, operation, table)
    try:
        yield
    finally:
        _release(descriptor, path)


def _acquire(path: Path, operation: int, table: Path) -> int:
    """Wait for the lock on `path`, and return the descriptor that holds it."""
    while True:
        descriptor = os.open(path, _open_flags(path), 0o666)
        try:
            try:
                fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                _log.warning("waiting for another writer of %s", table)
                fcntl.flock(descriptor, operation)
        except BaseException:
            os.close(descriptor)
            raise
        if _is_same_file(descriptor, path):
            return descriptor
        os.close(descriptor)  # The last holder removed the file while we waited, so start again.


def _open_flags(path: Path) -> int:
    """Open for writing where that is allowed, since NFS locks only files that are open so."""
    if path.is_dir():
        return os.O_RDONLY
    if path.exists() and not os.access(path, os.W_OK):  # It is another user's file.
        return os.O_RDONLY | os.O_CREAT
    return os.O_RDWR | os.O_CREAT


def _release(descriptor: int, path: Path) -> None:
    """Release the lock, and remove its file if nobody else shares it."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_same_file(descriptor, path):
            path.unlink()
    # Closing alone would not release the lock while a forked child still has the descriptor.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
