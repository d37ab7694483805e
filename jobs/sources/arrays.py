"""`.npy` and `.npz` files as rows. The driver reads the headers, and each task its own rows."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from spark_ext import NDArrayType, cells, files, sessions, ship
from spark_ext.errors import UserError, unknown

_BATCH_BYTES = 8 * 2**20
_TASK_BYTES = 128 * 2**20
_MAX_COMPRESSED_TASKS = 8  # each must inflate all that precedes its rows
_WIDENED = {"uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_WIDENED |= {"float16": "float32"}  # Spark has no column of these types


@dataclass(frozen=True)
class _Array:
    name: str
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    offset: int  # of its first value: in the file, or in the member if that is compressed
    member: str | None = None  # its name in the archive, if it is compressed

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def is_plain(self) -> bool:
        return len(self.shape) == 1 and self.dtype.kind != "c"

    def to_arrow(self, rows: np.ndarray) -> pa.Array:
        if not self.is_plain:
            return cells.from_numpy(rows)
        if rows.dtype.kind == "M":
            return pa.array(rows.astype("datetime64[us]"))
        if rows.dtype.kind in "SU":  # pyarrow would end each value at its first zero byte
            return pa.array(rows.tolist(), pa.binary() if rows.dtype.kind == "S" else pa.string())
        if rows.dtype.name == "uint64" and (rows >= 2**63).any():
            raise UserError(f"array {self.name!r} holds {rows.max()}, too large for a bigint.")
        return pa.array(rows.astype(_WIDENED.get(rows.dtype.name, rows.dtype.newbyteorder("="))))

    def field(self) -> T.StructField:
        if not self.is_plain:
            return T.StructField(self.name, NDArrayType())
        arrow = self.to_arrow(np.empty(0, self.dtype)).type
        return T.StructField(self.name, from_arrow_type(arrow, prefer_timestamp_ntz=True))

    def batches(self, stream: IO[bytes], rows: range, step: int) -> Iterator[np.ndarray]:
        def read(first: int, count: int) -> np.ndarray:
            stream.seek(self.offset + first * self.dtype.itemsize)
            return np.frombuffer(stream.read(count * self.dtype.itemsize), self.dtype, count)

        total, *cell = self.shape
        width = math.prod(cell)
        if self.fortran:  # a row is scattered over the file, so gather the task's rows in one pass
            strips = np.array([read(j * total + rows.start, len(rows)) for j in range(width)])
            block = strips.reshape(*cell[::-1], len(rows)).T
            yield from (block[start : start + step] for start in range(0, len(rows), step))
            return
        for start in rows[::step]:
            count = min(step, rows.stop - start)
            yield read(start * width, count * width).reshape(count, *cell)


class ArrayFile:
    """The arrays of one file, each a column, with rows along the first axis."""

    def __init__(self, source: str, columns: Sequence[str] = ()) -> None:
        self.source = files.normalize(source)
        with _readable(self.source), files.open_file(self.source) as file:
            found = {array.name: array for array in _headers(file, self.source)}
            size = file.size()
        for name in columns:
            if name not in found:
                raise unknown("array", name, found)
        self.arrays = [found[name] for name in dict.fromkeys(columns or found)]
        for array in self.arrays:
            _check(array, size)
        lengths = {array.name: array.shape[0] for array in self.arrays}
        if len(set(lengths.values())) > 1:
            raise UserError(
                f"the arrays of {source} have different numbers of rows: {lengths}. "
                "Choose those that belong together with --columns."
            )
        self.rows = max(lengths.values(), default=0)
        if not self.rows:
            raise UserError(f"{source} has no rows.")

    def frame(self, spark: SparkSession) -> DataFrame:
        arrays, total, source = self.arrays, self.rows, self.source
        row_bytes = max(1, sum(array.row_bytes for array in arrays))
        tasks = min(total, max(2, math.ceil(total * row_bytes / _TASK_BYTES)))
        if any(array.member for array in arrays):
            tasks = min(tasks, _MAX_COMPRESSED_TASKS)
        step = max(1, _BATCH_BYTES // row_bytes)
        reachable = files.is_s3(source) or sessions.is_local(spark)
        shipped = None if reachable else ship.ship_file(spark, source)

        def read(numbers: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            path = shipped.path() if shipped else source
            for task in (n for batch in numbers for n in batch["id"].to_pylist()):
                rows = range(total * task // tasks, total * (task + 1) // tasks)
                with _readable(source), ExitStack() as stack:
                    parts = [a.batches(_open(stack, path, a), rows, step) for a in arrays]
                    for batch in zip(*parts, strict=True):
                        named = zip(arrays, batch, strict=True)
                        yield pa.record_batch({a.name: a.to_arrow(part) for a, part in named})

        schema = T.StructType([array.field() for array in arrays])
        return spark.range(tasks, numPartitions=tasks).mapInArrow(read, schema)


@contextmanager
def _readable(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{source} is not a whole NumPy file: {error}") from None


def _open(stack: ExitStack, path: files.Location, array: _Array) -> IO[bytes]:
    file = io.BufferedReader(stack.enter_context(files.open_file(path)), 2**16)
    return zipfile.ZipFile(file).open(array.member) if array.member else file


def _header(stream: IO[bytes], name: str) -> _Array:
    major, _ = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    return _Array(name, *read(stream), stream.tell())


def _headers(file: IO[bytes], source: str) -> Iterator[_Array]:
    if source.lower().endswith(".npy"):
        yield _header(file, PurePosixPath(source).stem)
        return
    archive = zipfile.ZipFile(file)
    for item in archive.infolist():
        array = _header(archive.open(item), item.filename.removesuffix(".npy"))
        if item.compress_type != zipfile.ZIP_STORED:
            yield replace(array, member=item.filename)
        else:  # zipfile seeks by reading, so find the member in the file: after its local header
            file.seek(item.header_offset + 26)
            start = item.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            yield replace(array, offset=start + array.offset)


def _check(array: _Array, file_size: int) -> None:
    if not array.shape:
        raise UserError(f"array {array.name!r} is 0-d and has no rows. Omit it with --columns.")
    if array.dtype.name not in cells.DTYPES and not (array.is_plain and array.dtype.kind in "USM"):
        raise UserError(
            f"array {array.name!r} has dtype {array.dtype} and shape {array.shape}. Only numbers, "
            "and 1-d text or dates, can be stored. Convert it, or omit it with --columns."
        )
    if array.row_bytes > cells.MAX_BYTES:
        raise UserError(
            f"a row of {array.name!r} is {array.row_bytes:,} bytes; the limit is 2 GiB."
        )
    if not array.member and array.offset + array.shape[0] * array.row_bytes > file_size:
        raise UserError(f"the file is cut short: it ends within array {array.name!r}.")
