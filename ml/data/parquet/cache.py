"""A disk cache for blocks of remote files, of bounded size, that many processes can share.

A block is a file that ends in a checksum, and gets its name only once it is complete. A counter
file records the cache's size before each block is written, so a kill can leave it too high but
never too low. Readers take no lock: a block that is missing or damaged is fetched again.
"""

import hashlib
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import DataFile

BLOCK_BYTES = 2**20
_CHECKSUM_BYTES = 4
_DISK_BLOCK_BYTES = 4096  # A file takes a multiple of this on disk.
_EVICTED_SHARE = 0.1  # Each eviction must list the folder, so it frees this much of the bound.
# These two files lie among the blocks. Existing caches have these names.
_COUNTER_FILE = "ledger"
_SCRATCH_FILE = "unfinished"

FetchBytes = Callable[[int, int], pa.Buffer]  # takes an offset and a size


class BlockCache:
    """The folder of blocks, as one loader sees it.

    It evicts only blocks that nobody has used since it was opened, the oldest first. Each epoch
    reads every block, so if a table exceeds the bound, evicting one of its own blocks would only
    make room for another that is needed no sooner.
    """

    def __init__(self, folder: files.Location, megabytes: float) -> None:
        self._folder = Path(files.join(folder, "blocks-1"))
        self._limit = int(megabytes * 2**20)
        self._opened_at = time.time_ns()
        self._is_full = False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with files.locked(self._folder):
                used = self._read_counter()
                if used > self._limit:
                    used = self._evict(self._limit, last_used_before=None)
                self._write_counter(used)
        except OSError as error:
            raise UserError(f"cannot use {folder} as a cache: {error}.") from None

    def attach(self, file: DataFile, tail: bytes) -> "CachedFile":
        """Give a file a key that changes with its size, its time or its last bytes."""
        identity = repr((file.uri, file.size, files.info(file.uri).mtime_ns, BLOCK_BYTES)).encode()
        key = hashlib.sha256(identity + tail).hexdigest()[:32]
        return CachedFile(**vars(file), cache=self, key=key)

    def get(self, name: str, size: int) -> pa.Buffer | None:
        """Return a block, or None if it is missing or damaged."""
        block = pa.allocate_buffer(size)
        checksum = bytearray(_CHECKSUM_BYTES)
        try:
            with open(self._folder / name, "rb", buffering=0) as file:
                count = os.preadv(file.fileno(), [block, checksum], 0)
                with suppress(OSError):  # The file may belong to another user.
                    _mark_as_used(file.fileno())
        except OSError:
            return None
        if count == size + _CHECKSUM_BYTES and checksum == _checksum(block):
            return block
        self.delete([name])
        return None

    def put(self, name: str, block: pa.Buffer) -> None:
        """Store a block, if there is room for it."""
        if self._is_full:
            return
        size = _size_on_disk(block.size + _CHECKSUM_BYTES)
        checksum = _checksum(block)
        try:
            with files.locked(self._folder):
                if not (self._folder / name).exists() and self._reserve(size):
                    scratch = self._folder / _SCRATCH_FILE
                    with open(scratch, "wb") as file:
                        file.writelines([block, checksum])
                    _mark_as_used(scratch)
                    os.replace(scratch, self._folder / name)
        except OSError as error:
            self._is_full = True
            warnings.warn(f"the cache {self._folder} takes no more: {error}.", stacklevel=1)

    def delete(self, names: Iterable[str]) -> None:
        with suppress(OSError), files.locked(self._folder):
            used = self._read_counter()
            for name in names:
                path = self._folder / name
                with suppress(FileNotFoundError):
                    size = path.stat().st_size
                    path.unlink()
                    used -= _size_on_disk(size)
            self._write_counter(max(used, 0))

    # The methods below need the folder's lock.

    def _reserve(self, size: int) -> bool:
        """Count `size` more bytes as used, evicting if need be. Return whether they fit."""
        used = self._read_counter()
        if used + size > self._limit:
            used = self._measure()  # A kill may have left the counter too high.
        if used + size > self._limit:
            goal = self._limit * (1 - _EVICTED_SHARE) - size
            used = self._evict(goal, last_used_before=self._opened_at)
        self._is_full = used + size > self._limit
        self._write_counter(used if self._is_full else used + size)
        return not self._is_full

    def _evict(self, goal: float, last_used_before: int | None) -> int:
        """Delete the oldest blocks until at most `goal` bytes are used, and return how many are."""
        blocks = self._list_blocks()
        used = sum(_size_on_disk(stat.st_size) for stat in blocks.values())
        for path, stat in sorted(blocks.items(), key=lambda item: item[1].st_mtime_ns):
            is_in_use = last_used_before is not None and stat.st_mtime_ns >= last_used_before
            if used <= goal or is_in_use:
                break
            os.unlink(path)
            used -= _size_on_disk(stat.st_size)
        return used

    def _measure(self) -> int:
        return sum(_size_on_disk(stat.st_size) for stat in self._list_blocks().values())

    def _list_blocks(self) -> dict[str, os.stat_result]:
        (self._folder / _SCRATCH_FILE).unlink(missing_ok=True)  # A killed writer leaves it.
        with os.scandir(self._folder) as entries:
            return {entry.path: entry.stat() for entry in entries if entry.name != _COUNTER_FILE}

    def _read_counter(self) -> int:
        """Return the bytes in use by the counter, or measure them if it is missing or damaged."""
        with suppress(FileNotFoundError):
            content = (self._folder / _COUNTER_FILE).read_bytes()
            number, checksum = content[:8], content[8:]
            if checksum == _checksum(number):
                return int.from_bytes(number, "little")
        return self._measure()

    def _write_counter(self, used: int) -> None:
        number = used.to_bytes(8, "little")
        # The file is overwritten in place, since truncating it first would flush the disk.
        descriptor = os.open(self._folder / _COUNTER_FILE, os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "wb") as file:
            file.write(number + _checksum(number))


@dataclass(frozen=True, kw_only=True)
class CachedFile(DataFile):
    """A remote file that is to be read through a cache."""

    cache: BlockCache = field(compare=False)
    key: str  # starts the names of its blocks


class CachedFileReader:
    """Reads ranges of one remote file from its cache, and fetches the blocks that are missing."""

    def __init__(self, file: CachedFile, fetch: FetchBytes) -> None:
        self._file = file
        self._fetch = fetch
        self._blocks_read: set[int] = set()
        # The last block stays in memory, since page headers are read a few bytes at a time.
        self._last_block: dict[int, pa.Buffer] = {}

    def read(self, offset: int, size: int) -> pa.Buffer:
        if offset < 0 or not 0 <= size <= self._file.size - offset:
            raise OSError("it ends early")
        result = pa.allocate_buffer(size)
        unfilled = memoryview(result).cast("B")
        end = offset + size
        numbers = range(offset // BLOCK_BYTES, (end + BLOCK_BYTES - 1) // BLOCK_BYTES)
        for number, block in self._blocks(numbers):
            block_start = number * BLOCK_BYTES
            piece = memoryview(block).cast("B")[max(offset - block_start, 0) : end - block_start]
            unfilled[: len(piece)] = piece
            unfilled = unfilled[len(piece) :]
            self._last_block = {number: block}
        return result

    def invalidate(self) -> None:
        """Delete the blocks that were read, in case they were damaged on their way to the cache."""
        self._file.cache.delete(map(self._block_name, self._blocks_read))

    def _blocks(self, numbers: range) -> Iterator[tuple[int, pa.Buffer]]:
        """Yield blocks in order. Neighbours that are missing are fetched in one request."""
        self._blocks_read.update(numbers)
        missing: list[int] = []
        for number in numbers:
            block = self._last_block.get(number)
            if block is None:
                size = min(BLOCK_BYTES, self._file.size - number * BLOCK_BYTES)
                block = self._file.cache.get(self._block_name(number), size)
            if block is None:
                missing.append(number)
            else:
                yield from self._fetch_and_store(missing)
                yield number, block
                missing = []
        yield from self._fetch_and_store(missing)

    def _fetch_and_store(self, numbers: list[int]) -> Iterator[tuple[int, pa.Buffer]]:
        if not numbers:
            return
        start = numbers[0] * BLOCK_BYTES
        data = self._fetch(start, min(len(numbers) * BLOCK_BYTES, self._file.size - start))
        for number in numbers:
            block = data[number * BLOCK_BYTES - start :][:BLOCK_BYTES]
            self._file.cache.put(self._block_name(number), block)
            yield number, block

    def _block_name(self, number: int) -> str:
        return f"{self._file.key}-{number}"


def _mark_as_used(file: int | Path) -> None:
    """Set a block's modification time, by which it is evicted, from this process's clock."""
    now = time.time_ns()
    os.utime(file, ns=(now, now))


def _checksum(data: pa.Buffer | bytes) -> bytes:
    return bytes(crc32(data).to_bytes(_CHECKSUM_BYTES, "little"))


def _size_on_disk(size: int) -> int:
    return (size + _DISK_BLOCK_BYTES - 1) // _DISK_BLOCK_BYTES * _DISK_BLOCK_BYTES
