"""Arrays that lie in files, so that a process holds only the part of a model that it is using."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

LARGE_MODEL_BYTES = 2**29  # bytes of weights from which a model is kept in files
_ALIGNMENT = 64
_PIECE = 2**25


class _Map(mmap.mmap):
    path: str
    address: int


_maps = weakref.WeakSet[_Map]()
_lock = threading.RLock()
_touched = 0


def _open_maps() -> list[_Map]:
    with _lock:
        return list(_maps)


def map_file(path: str | Path, *, own: bool = False) -> np.ndarray:
    """Return a file's bytes, read-only. An `own` file is deleted once no array is left of it."""
    with open(path, "rb") as file:
        found = _Map(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = np.frombuffer(found, np.uint8)
    found.path, found.address = os.path.realpath(path), data.ctypes.data
    if own:
        weakref.finalize(found, _delete, found.path, os.getpid())
    with _lock:
        _maps.add(found)
    return data


def _delete(path: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        Path(path).unlink(missing_ok=True)


def scratch(write: Callable[[BinaryIO, str], None]) -> np.ndarray:
    """Return the bytes of a new temporary file. `write` is given it, and its path."""
    handle, path = tempfile.mkstemp(prefix="ndspark-", suffix=".data")
    try:
        with open(handle, "wb") as file:
            write(file, os.path.realpath(path))
            file.write(b"\0")  # an empty file cannot be mapped
        return map_file(path, own=True)
    except BaseException:
        os.unlink(path)
        raise


def append_aligned(file: BinaryIO, data: memoryview) -> tuple[int, int]:
    """Write bytes at an aligned place, and return where they start and end."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    start = file.tell()
    for at in range(0, len(data), _PIECE):
        record_read(len(piece := data[at : at + _PIECE]))
        file.write(piece)
    return start, file.tell()


def spill_arrays(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return equal arrays that lie in a temporary file."""
    spans: list[tuple[int, int]] = []
    raw = (np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays)
    data = scratch(lambda file, _: spans.extend(append_aligned(file, one) for one in raw))
    return [
        data[i:j].view(a.dtype).reshape(a.shape) for a, (i, j) in zip(arrays, spans, strict=True)
    ]


def locate(array: np.ndarray) -> tuple[str, int] | None:
    """Return the file and the offset at which an array lies, if it does."""
    address = array.ctypes.data
    for one in _open_maps() if array.flags.c_contiguous else ():
        if one.address <= address < one.address + len(one):
            return one.path, address - one.address
    return None


def contents(path: str) -> np.ndarray | None:
    """Return the bytes of a file, if this process has it mapped."""
    return next((np.frombuffer(one, np.uint8) for one in _open_maps() if one.path == path), None)


def record_read(size: int) -> None:
    """Say that so many mapped bytes are about to be read. Every so often, let go of all pages.

    They stay in the system's cache, which all processes share, and come back when they are read.
    """
    global _touched
    _touched += size
    if _touched > LARGE_MODEL_BYTES // 2:
        _touched, maps = size, _open_maps()
        for one in maps if sum(map(len, maps)) >= LARGE_MODEL_BYTES else ():
            one.madvise(mmap.MADV_DONTNEED)
