"""Broadcast a value to executors as a file that they map into memory.

Spark Connect has no broadcast variables, and each Python worker would hold its own copy of one.
The workers of a host share a mapped file, and a task reads only the weights that it uses.

The file holds the value's pickle, and then each of its arrays as an out-of-band buffer (pickle
protocol 5). It ends with an index of where those parts lie, and the offset of that index.
"""

import functools
import pickle
import shutil
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from pyspark.sql import SparkSession

from ndspark.compress.execution.user_functions import pickle_with_local_modules
from ndspark.ml.graph.model import mapped
from ndspark.spark_ext.spark import ship

T = TypeVar("T")

_INDEX_OFFSET = struct.Struct("<Q")

_deleted_prefixes: set[str] = set()  # those whose files this worker process has already deleted


@dataclass(frozen=True)
class SparkBroadcast(Generic[T]):
    """The handle on a value that Spark distributes as a file."""

    shipped_file: ship.ShippedFile

    def open(self) -> T:
        return _load(self.shipped_file)


def send(spark: SparkSession, value: T, name: str) -> SparkBroadcast[T]:
    """Write a value to a file of this name, and have Spark distribute it."""
    buffers: list[pickle.PickleBuffer] = []
    if callable(value):  # The only function that is broadcast is the user's `eval_func`.
        pickled = pickle_with_local_modules(value)
    else:
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)

    def write(file: BinaryIO) -> None:
        parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        index = [mapped.append_aligned(file, part) for part in parts]
        index_offset = file.tell()
        file.write(pickle.dumps(index) + _INDEX_OFFSET.pack(index_offset))

    return SparkBroadcast(ship.lend(spark, name, write))


def release(folder: Path, prefixes: Iterable[str]) -> None:
    """On an executor, unmap and delete all in the folder whose name has one of these prefixes."""
    new_prefixes = tuple(set(prefixes) - _deleted_prefixes)
    if not new_prefixes:
        return
    _deleted_prefixes.update(new_prefixes)
    _load.cache_clear()
    for path in folder.iterdir():
        if not path.name.startswith(new_prefixes):
            continue
        with suppress(OSError):  # Another of the executor's workers may be deleting it too.
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


@functools.lru_cache(maxsize=64)
def _load(shipped_file: ship.ShippedFile) -> Any:
    """Unpickle a broadcast value. Its arrays are views of the mapped file."""
    content = mapped.map_file(shipped_file.path()).data
    (index_offset,) = _INDEX_OFFSET.unpack(content[-_INDEX_OFFSET.size :])
    index = pickle.loads(content[index_offset:])
    pickled, *buffers = (content[start:end] for start, end in index)
    return pickle.loads(pickled, buffers=buffers)
