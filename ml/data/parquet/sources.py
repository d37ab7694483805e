"""Read byte ranges of a table's file, from disk or a store. Whatever goes wrong names the file.

Files are read, never memory-mapped: touching a mapping of a truncated file would kill the process.
Within `open_source`, code reports damage as an `OSError` whose text continues "cannot read FILE:".
"""

import functools
import io
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from ndspark.ml.data.parquet.cache import CachedFile, CachedFileReader
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import PARQUET_MAGIC, TAIL_BYTES, DataFile, footer_length

_MAX_GAP = 2**18  # Ranges that are closer than this are fetched in one request.
_RETRY_PAUSES = (0.1, 1.0)  # seconds before each new try, after the store client's own retries
_READ_ERRORS = (OSError, pa.ArrowException, UnicodeDecodeError)


class LocalSource:
    """An open file on disk."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.stream = pa.OSFile(file.uri)  # for pyarrow's Parquet reader
        if self.stream.size() != file.size:
            raise OSError("its size has changed")
        # Older versions of pyarrow do not give the stream's own descriptor.
        self._descriptor = os.open(file.uri, os.O_RDONLY)

    def change_time(self) -> int:
        return change_time(self._descriptor)

    def prefetch(self, ranges: Iterable[range]) -> None:
        """Do nothing: a read from disk costs too little to plan for."""

    def release(self) -> None:
        """Do nothing, since nothing was prefetched."""

    def read(self, offset: int, size: int) -> pa.Buffer:
        if offset < 0 or not 0 <= size <= self.file.size - offset:
            raise OSError("it ends early")
        buffer = pa.allocate_buffer(size)
        if os.preadv(self._descriptor, [buffer], offset) != size:
            raise OSError("it ends early")
        return buffer

    def warm_page_cache(self, span: range) -> None:
        """Bring a range into Linux's page cache, without copying it into this process.

        Sending it to /dev/null fills large pages, which later reads copy from up to twice as fast
        as from the small ones of `posix_fadvise`.
        """
        if sys.platform != "linux":
            return
        try:
            # Sending a range that is cached already costs a tenth of reading it. So first probe its
            # middle, with a read that fails if it would have to wait for the disk.
            os.preadv(self._descriptor, [bytearray(1)], span[len(span) // 2], os.RWF_NOWAIT)
        except OSError:
            with suppress(OSError), open(os.devnull, "wb", buffering=0) as sink:
                os.sendfile(sink.fileno(), self._descriptor, span.start, len(span))

    def close(self) -> None:
        os.close(self._descriptor)
        self.stream.close()


class _BufferedSource(ABC):
    """A file that serves reads from memory, within the ranges that it has prefetched."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self._buffers: list[tuple[int, pa.Buffer]] = []  # each with its offset in the file

    @property
    def stream(self) -> pa.NativeFile:
        return pa.PythonFile(_SourceAsFile(self), "r")

    def prefetch(self, ranges: Iterable[range]) -> None:
        """Read these ranges into memory, in as few requests as is worthwhile."""
        merged: list[range] = []
        for span in sorted(ranges, key=lambda span: span.start):
            if merged and span.start - merged[-1].stop < _MAX_GAP:
                merged[-1] = range(merged[-1].start, max(span.stop, merged[-1].stop))
            else:
                merged.append(span)
        self._buffers += [(span.start, self.read(span.start, len(span))) for span in merged]

    def read(self, offset: int, size: int) -> pa.Buffer:
        for start, buffer in self._buffers:
            if start <= offset and offset + size <= start + buffer.size:
                return buffer.slice(offset - start, size)
        return self._read_unbuffered(offset, size)

    def release(self) -> None:
        """Free what was prefetched."""
        self._buffers = []

    def close(self) -> None:
        self.release()

    @abstractmethod
    def _read_unbuffered(self, offset: int, size: int) -> pa.Buffer: ...


class BufferedLocalSource(_BufferedSource):
    """A file on disk, for ranges that are needed twice: for their checksums, and to decode."""

    def __init__(self, source: LocalSource) -> None:
        super().__init__(source.file)
        self._source = source

    def _read_unbuffered(self, offset: int, size: int) -> pa.Buffer:
        return self._source.read(offset, size)


class RemoteSource(_BufferedSource):
    """An object in a store, read through a cache if its file has one."""

    _cached_reader: CachedFileReader | None = None

    def invalidate_cache(self) -> None:
        if self._cached_reader:
            self._cached_reader.invalidate()

    def close(self) -> None:
        self.release()
        self._cached_reader = None

    def _read_unbuffered(self, offset: int, size: int) -> pa.Buffer:
        if not isinstance(self.file, CachedFile):
            return self._fetch_with_retries(offset, size)
        if self._cached_reader is None:
            self._cached_reader = CachedFileReader(self.file, self._fetch_with_retries)
        return self._cached_reader.read(offset, size)

    def _fetch_with_retries(self, offset: int, size: int) -> pa.Buffer:
        for pause in _RETRY_PAUSES:
            try:
                return self._fetch(offset, size)
            except OSError:
                if _describe_change(self.file):  # No retry brings back a file that is gone.
                    raise
                _open_object.cache_clear()
                time.sleep(pause)
        return self._fetch(offset, size)

    def _fetch(self, offset: int, size: int) -> pa.Buffer:
        settings = tuple(files.store_of(self.file.uri).settings().items())
        remote = _open_object(os.getpid(), settings, self.file.uri, self.file.size)
        buffer = remote.get_stream(offset, size).read_buffer(size)
        if buffer.size != size:
            raise OSError("it ends early")
        return buffer


FileSource = LocalSource | BufferedLocalSource | RemoteSource


@contextmanager
def open_source(file: DataFile) -> Iterator[FileSource]:
    """Open a file, and turn any failure to read or decode it into a `UserError` with its name."""
    try:
        source = RemoteSource(file) if files.is_remote(file.uri) else LocalSource(file)
        try:
            yield source
        except _READ_ERRORS:
            if isinstance(source, RemoteSource):
                source.invalidate_cache()
            raise
        finally:
            source.close()
    except _READ_ERRORS as error:
        raise read_error(file, error) from None


def read_footer(source: FileSource) -> tuple[bytes, bytes]:
    """Return the file's footer, and the last bytes that were read to find it."""
    size = source.file.size
    tail = bytes(source.read(max(0, size - TAIL_BYTES), min(size, TAIL_BYTES)))
    length = footer_length(tail)
    if not tail.endswith(PARQUET_MAGIC) or length > size:
        raise UserError(f"{source.file.uri} is not a whole Parquet file: it has no footer.")
    footer = tail[-length:] if length <= len(tail) else bytes(source.read(size - length, length))
    return footer, tail


def change_time(descriptor: int) -> int:
    """Return an open file's ctime, which any write changes, and which no program can set back."""
    return os.fstat(descriptor).st_ctime_ns


def read_error(file: DataFile, error: Exception) -> UserError:
    """Return the error to show for a failed read, with its likely cause and the way out."""
    if change := _describe_change(file):
        return UserError(change)
    advice = ""
    if "checksum" in str(error):
        advice = " Restore the file, or pass verify=False to take its rows as they are."
    elif "is damaged" in str(error):
        advice = " Restore the file."
    return UserError(f"cannot read {file.uri}: {str(error).rstrip('.')}.{advice}")


def _describe_change(file: DataFile) -> str | None:
    """Say how a file differs from the one that the table listed, if that can be told."""
    try:
        info = files.info(file.uri)
    except OSError:
        return None
    advice = "Restore the file, or open the table again if it was rewritten."
    if not info.is_file:
        return f"{file.uri} is missing. {advice}"
    if info.size != file.size:
        return f"{file.uri} has {info.size:,} bytes, expected {file.size:,}. {advice}"
    return None


@functools.lru_cache(maxsize=4096)
def _open_object(pid: int, settings: tuple, uri: str, size: int) -> pa.NativeFile:
    """Open a remote object. That costs a request, so it is cached by process and store settings."""
    remote = files.open_ranges(uri)
    if remote.size() != size:
        raise OSError("its size has changed")
    return remote


class _SourceAsFile(io.RawIOBase):
    """A buffered source as the file object that pyarrow's Parquet reader takes."""

    def __init__(self, source: _BufferedSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._source.file.size
        self._position = offset
        return offset

    def read_buffer(self, size: int) -> pa.Buffer:
        """Read without a copy. pyarrow prefers this method to `read`."""
        start = self._position
        size = min(size, self._source.file.size - start)
        self._position += size
        return self._source.read(start, size)

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._source.file.size if size < 0 else size))
