"""A `.npy` or `.npz` file as a source. The driver reads the headers, and each task its own rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ndspark.jobs.sources import npy_format
from ndspark.jobs.sources.npy_format import NpyArray
from ndspark.jobs.sources.source import ROW_NUMBER, SourceRows
from ndspark.spark_ext import NDArrayType, cells, files
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.spark import sessions, ship
from ndspark.spark_ext.storage.table import Table
from ndspark.spark_ext.versions import from_arrow_type

_BATCH_BYTES = 8 * 2**20
_TASK_BYTES = 128 * 2**20
_MAX_COMPRESSED_TASKS = 8  # Each task must decompress all that comes before its own rows.
_MAX_EMPTY_ROWS = 2**20  # If rows take no bytes, a tiny file can declare any number of them.
# Spark has no columns of these dtypes, so each is stored as one that holds its values. Nothing
# holds every uint64, so `_to_arrow` refuses a value that is too large.
_WIDER_DTYPES = {
    "uint8": "int16",
    "uint16": "int32",
    "uint32": "int64",
    "uint64": "int64",
    "float16": "float32",
}


class NumpyFile:
    """The arrays of one file, each a column, with the rows along their first axis."""

    def __init__(self, source: str, columns: Sequence[str] = ()) -> None:
        self._path = files.normalize(source)
        with _blame_file(self._path), files.open_file(self._path) as file:
            by_name = {array.name: array for array in npy_format.read_headers(file, self._path)}
        for name in columns:
            if name not in by_name:
                raise unknown("array", name, by_name)
        self._arrays = [by_name[name] for name in dict.fromkeys(columns or by_name)]
        for array in self._arrays:
            _check_array(array, source)
        self._row_count = _common_row_count(self._arrays, source)
        # An array in an .npz is a `member` of a zip file. Its checksum covers all of its rows, so
        # no task could check it.
        with _blame_file(self._path), files.open_file(self._path) as file:
            for array in self._arrays:
                if array.member:
                    npy_format.verify_checksum(file, array.member)

    def to_dataframe(self, spark: SparkSession) -> DataFrame:
        """Return the arrays as columns, without the rows' numbers."""
        return self.read(spark, None).df.drop(ROW_NUMBER)

    def read(self, spark: SparkSession, table: Table | None) -> SourceRows:
        """Return the numbered rows. Arrays have types of their own, so `table` is not needed."""
        arrays = self._arrays
        row_count = self._row_count
        source = self._path
        row_bytes = max(1, sum(array.row_bytes for array in arrays))
        batch_size = max(1, _BATCH_BYTES // row_bytes)
        # Even a small file gets two tasks, so that reading it uses more than one core.
        task_count = min(row_count, max(2, math.ceil(row_count * row_bytes / _TASK_BYTES)))
        if any(array.compressed for array in arrays):
            task_count = min(task_count, _MAX_COMPRESSED_TASKS)
        executors_can_open = files.is_remote(source) or sessions.is_local(spark)
        shipped = None if executors_can_open else ship.ship_file(spark, source)

        def read_tasks(id_batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            path = shipped.path() if shipped else source
            for ids in id_batches:
                for task in ids["id"].to_pylist():
                    start = row_count * task // task_count
                    stop = row_count * (task + 1) // task_count
                    with _blame_file(source):
                        yield from _read_rows(path, arrays, range(start, stop), batch_size)

        schema = T.StructType([_field_for(array) for array in arrays]).add(ROW_NUMBER, "long")
        df = spark.range(task_count, numPartitions=task_count).mapInArrow(read_tasks, schema)
        return SourceRows(df, row_count, self._notes())

    def _notes(self) -> list[str]:
        notes = []
        for array in self._arrays:
            if extra := array.available_bytes - self._row_count * array.row_bytes:
                notes.append(f"Passed over {extra:,} bytes that follow the array {array.name!r}.")
        return notes


@contextmanager
def _blame_file(source: str) -> Iterator[None]:
    """Turn any error in the block into a `UserError` that says the file is damaged."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # zipfile, its codecs and NumPy's parser each have their own errors.
        raise UserError(f"{source} is not a whole NumPy file: {error}") from None


def _read_rows(
    path: files.Location, arrays: list[NpyArray], rows: range, batch_size: int
) -> Iterator[pa.RecordBatch]:
    """Yield some rows of all the arrays. Each array is read through a file handle of its own."""
    with ExitStack() as stack:
        readers = [
            array.read_batches(stack.enter_context(files.open_file(path)), rows, batch_size)
            for array in arrays
        ]
        for first_row, *batches in zip(rows[::batch_size], *readers, strict=True):
            columns = {
                array.name: _to_arrow(array, batch)
                for array, batch in zip(arrays, batches, strict=True)
            }
            row_numbers = first_row + np.arange(len(batches[0]))
            yield pa.record_batch(columns | {ROW_NUMBER: row_numbers})


def _is_scalar_column(array: NpyArray) -> bool:
    """Tell whether an array becomes an ordinary Spark column, and not a column of ndarrays."""
    return len(array.shape) == 1 and array.dtype.kind != "c"


def _field_for(array: NpyArray) -> T.StructField:
    if not _is_scalar_column(array):
        return T.StructField(array.name, NDArrayType())
    arrow_type = _to_arrow(array, np.empty(0, array.dtype)).type
    return T.StructField(array.name, from_arrow_type(arrow_type))


def _to_arrow(array: NpyArray, rows: np.ndarray) -> pa.Array:
    """Convert some rows of an array to a type that Spark has."""
    if not _is_scalar_column(array):
        return cells.from_numpy(rows)
    if rows.dtype.kind == "M":
        return _timestamps(array.name, rows)
    if rows.dtype.kind in "SU":  # From NumPy, pyarrow would end each value at its first zero byte.
        return pa.array(rows.tolist(), pa.binary() if rows.dtype.kind == "S" else pa.string())
    if rows.dtype.name == "uint64" and (rows >= 2**63).any():
        raise UserError(f"array {array.name!r} holds {rows.max()}, too large for a bigint.")
    return pa.array(rows.astype(_WIDER_DTYPES.get(rows.dtype.name, rows.dtype.newbyteorder("="))))


def _timestamps(name: str, rows: np.ndarray) -> pa.Array:
    """Convert times to Spark's microseconds, or refuse those that would be cut or overflow."""
    converted = rows.astype("datetime64[us]")
    changed = (converted.astype(rows.dtype) != rows) & ~np.isnat(rows)
    if changed.any():
        raise UserError(
            f"array {name!r} holds {rows[changed][0]}, which a timestamp in microseconds cannot. "
            "Round it with astype('datetime64[us]'), or keep its ticks with astype('int64')."
        )
    return pa.array(converted)


def _check_array(array: NpyArray, source: str) -> None:
    """Refuse an array that is damaged, or that no column can hold."""
    # An element takes at least a byte, so no axis of a cell can be longer than a cell's limit.
    if min(array.shape, default=0) < 0 or max(array.shape[1:], default=0) > cells.MAX_BYTES:
        raise UserError(f"{source} is damaged: array {array.name!r} has the shape {array.shape}.")
    if not array.shape:
        raise UserError(f"array {array.name!r} is 0-d and has no rows. Omit it with --columns.")
    is_text_or_dates = _is_scalar_column(array) and array.dtype.kind in "USM"
    if array.dtype.name not in cells.DTYPES and not is_text_or_dates:
        raise UserError(
            f"array {array.name!r} has dtype {array.dtype} and shape {array.shape}. Only numbers, "
            "and 1-d text or dates, can be stored. Convert it, or omit it with --columns."
        )
    if array.row_bytes > cells.MAX_BYTES:
        raise UserError(
            f"a row of {array.name!r} is {array.row_bytes:,} bytes; the limit is 2 GiB."
        )
    if array.shape[0] * array.row_bytes > array.available_bytes:
        raise UserError(f"{source} is cut short: it ends within array {array.name!r}.")


def _common_row_count(arrays: list[NpyArray], source: str) -> int:
    """Return the number of rows, which must be the same in all arrays, and not zero."""
    lengths = {array.name: array.shape[0] for array in arrays}
    if len(set(lengths.values())) > 1:
        raise UserError(
            f"the arrays of {source} have different numbers of rows: {lengths}. "
            "Choose those that belong together with --columns."
        )
    row_count = max(lengths.values(), default=0)
    if not row_count:
        raise UserError(f"{source} has no rows.")
    if row_count > _MAX_EMPTY_ROWS and not any(array.row_bytes for array in arrays):
        raise UserError(f"{source} declares {row_count:,} rows, but they hold no values.")
    return row_count
