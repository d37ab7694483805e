"""Keep arrays in memory-mapped files, so that a process holds only the weights that it is using.

Pages of a mapped file count toward a process's memory from when they are first read. So readers
call `record_read`, which releases all pages at intervals.
"""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

LARGE_MODEL_BYTES = 2**29  # A model with this many bytes of weights is kept in files.
_ALIGNMENT = 64
_WRITE_CHUNK_BYTES = 2**25


class _MappedFile(mmap.mmap):
    """A read-only map of a whole file. It lives as long as any array that is a view of it."""

    path: str
    address: int  # where it starts in this process's memory


_mapped_files = weakref.WeakSet[_MappedFile]()
_lock = threading.RLock()
_bytes_read_since_release = 0


def map_file(path: str | Path, *, delete_when_unused: bool = False) -> np.ndarray:
    """Return a file's bytes as a read-only array, without reading them yet."""
    with open(path, "rb") as file:
        mapping = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = np.frombuffer(mapping, np.uint8)
    mapping.path = os.path.realpath(path)
    mapping.address = data.ctypes.data
    if delete_when_unused:
        weakref.finalize(mapping, _delete_file, mapping.path, os.getpid())
    with _lock:
        _mapped_files.add(mapping)
    return data


def map_temporary_file(write: Callable[[BinaryIO, str], None]) -> np.ndarray:
    """Map a new file that `write(file, path)` fills. It is deleted with the last view of it."""
    descriptor, path = tempfile.mkstemp(prefix="ndspark-", suffix=".data")
    try:
        with open(descriptor, "wb") as file:
            write(file, os.path.realpath(path))
            file.write(b"\0")  # An empty file cannot be mapped.
        return map_file(path, delete_when_unused=True)
    except BaseException:
        os.unlink(path)
        raise


def append_aligned(file: BinaryIO, data: memoryview) -> tuple[int, int]:
    """Write bytes at the next aligned offset, and return where they start and end."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    start = file.tell()
    for offset in range(0, len(data), _WRITE_CHUNK_BYTES):
        chunk = data[offset : offset + _WRITE_CHUNK_BYTES]
        record_read(len(chunk))  # The data may itself be mapped.
        file.write(chunk)
    return start, file.tell()


def spill_arrays(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return copies of the arrays that are views of one temporary file."""
    spans = []

    def write(file: BinaryIO, _path: str) -> None:
        for array in arrays:
            as_bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            spans.append(append_aligned(file, as_bytes.data))

    data = map_temporary_file(write)
    return [
        data[start:end].view(array.dtype).reshape(array.shape)
        for array, (start, end) in zip(arrays, spans, strict=True)
    ]


def locate(array: np.ndarray) -> tuple[str, int] | None:
    """Return the file and the offset of an array, if it is a contiguous view of a mapped file."""
    if not array.flags.c_contiguous:
        return None
    address = array.ctypes.data
    for mapping in _live_mappings():
        if mapping.address <= address < mapping.address + len(mapping):
            return mapping.path, address - mapping.address
    return None


def find_mapped_file(path: str) -> np.ndarray | None:
    """Return the bytes of a file, if this process has it mapped."""
    for mapping in _live_mappings():
        if mapping.path == path:
            return np.frombuffer(mapping, np.uint8)
    return None


def record_read(size: int) -> None:
    """Note that `size` mapped bytes are about to be read, and release all pages if many have been.

    Released pages stay in the system's cache, which all processes share, and come back when read.
    """
    global _bytes_read_since_release
    _bytes_read_since_release += size
    if _bytes_read_since_release <= LARGE_MODEL_BYTES // 2:
        return
    _bytes_read_since_release = size
    mappings = _live_mappings()
    if sum(map(len, mappings)) >= LARGE_MODEL_BYTES:
        for mapping in mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def _live_mappings() -> list[_MappedFile]:
    with _lock:
        return list(_mapped_files)


def _delete_file(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child must leave its parent's file alone.
        Path(path).unlink(missing_ok=True)
