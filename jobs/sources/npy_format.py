"""Locate the arrays in a `.npy` or `.npz` file, and read any range of their rows.

`np.load` would read a whole array of an archive, and cannot seek in a remote file.
"""

import io
import math
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

# A ZIP member starts with a local header of this size. Its last four bytes give the lengths of the
# name and of the extra field that follow it, and then comes the content.
_ZIP_LOCAL_HEADER_BYTES = 30
_READ_BUFFER_BYTES = 2**16


@dataclass(frozen=True)
class NpyArray:
    """An array's header, and where its values lie."""

    name: str
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    offset: int  # The values start here: in the file, or in the ZIP member if that is compressed.
    available_bytes: int  # This many bytes follow `offset` in the file or member.
    member: str | None = None  # This is its name in an `.npz` archive.
    compressed: bool = False

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read_batches(self, file: pa.NativeFile, rows: range, size: int) -> Iterator[np.ndarray]:
        """Yield `rows` of the array, `size` at a time."""
        stream: IO[bytes] = io.BufferedReader(file, _READ_BUFFER_BYTES)
        if self.member and self.compressed:
            stream = zipfile.ZipFile(stream).open(self.member)  # noqa: SIM115
        row_count, *row_shape = self.shape
        values_per_row = math.prod(row_shape)

        if self.fortran_order:
            # The file has all rows' first values, then all their second values, and so on. So
            # every row that is wanted is gathered at once, in one pass over the file.
            strips = [
                self._read_values(stream, position * row_count + rows.start, len(rows))
                for position in range(values_per_row)
            ]
            block = np.array(strips).reshape(*row_shape[::-1], len(rows)).T
            for start in range(0, len(rows), size):
                yield block[start : start + size]
        else:
            for start in rows[::size]:
                count = min(size, rows.stop - start)
                values = self._read_values(stream, start * values_per_row, count * values_per_row)
                yield values.reshape(count, *row_shape)

    def _read_values(self, stream: IO[bytes], first: int, count: int) -> np.ndarray:
        stream.seek(self.offset + first * self.dtype.itemsize)
        return np.frombuffer(stream.read(count * self.dtype.itemsize), self.dtype, count)


def read_headers(file: pa.NativeFile, path: str) -> Iterator[NpyArray]:
    """Yield the one array of a `.npy` file, named after the file, or each array of an `.npz`."""
    if path.lower().endswith(".npy"):
        yield _read_header(file, PurePosixPath(path).stem, file.size())
        return
    archive = zipfile.ZipFile(file)
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        array = _read_header(archive.open(member), name, member.file_size)
        if member.compress_type == zipfile.ZIP_STORED:
            # zipfile seeks by reading all that it passes, so read this member from the file itself.
            offset = _content_offset(file, member) + array.offset
            yield replace(array, member=member.filename, offset=offset)
        else:
            yield replace(array, member=member.filename, compressed=True)


def verify_checksum(file: pa.NativeFile, member: str) -> None:
    """Read an archive's member to its end, where zipfile raises if the CRC is wrong."""
    with zipfile.ZipFile(file).open(member) as stream:
        while stream.read(8 * 2**20):
            pass


def _read_header(stream: IO[bytes], name: str, stream_size: int) -> NpyArray:
    major_version, _ = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    offset = stream.tell()
    return NpyArray(name, shape, fortran_order, dtype, offset, stream_size - offset)


def _content_offset(file: pa.NativeFile, member: zipfile.ZipInfo) -> int:
    header_end = member.header_offset + _ZIP_LOCAL_HEADER_BYTES
    file.seek(header_end - 4)
    name_length, extra_length = struct.unpack("<HH", file.read(4))
    return header_end + name_length + extra_length
