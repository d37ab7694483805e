"""An opened table as plain data: its format, schema, files, row count and fingerprint."""

import functools
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import types as T

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.storage import schemas

PARQUET_MAGIC = b"PAR1"  # the first and last bytes of a Parquet file
TAIL_BYTES = 2**16  # are read from a file's end at once, which is enough for most footers


def footer_length(tail: bytes) -> int:
    """Return the size of a file's footer, with the length field and the magic that end the file."""
    return int.from_bytes(tail[-8:-4], "little") + 8


def parse_footer(footer: bytes) -> pq.FileMetaData:
    """Parse the footer that ends a Parquet file."""
    try:
        return pq.read_metadata(pa.BufferReader(PARQUET_MAGIC + footer))
    except pa.ArrowNotImplementedError:
        # The embedded Arrow schema has a type that pyarrow lacks, such as Polars's Int128. Renaming
        # its key makes pyarrow go by Parquet's own schema.
        edited = footer.replace(b"ARROW:schema", b"ARROW:unused")
        return pq.read_metadata(pa.BufferReader(PARQUET_MAGIC + edited))


@dataclass(frozen=True)
class DataFile:
    """One Parquet file of a table. It is plain data, so it can be sent to another process."""

    uri: str
    size: int
    partition: dict[str, object] = field(default_factory=dict)  # typed values, by column
    rows: int | None = None  # counts deleted rows too; None if only the footer knows
    deleted: np.ndarray | None = None  # the positions that a deletion vector removes, ascending

    def footer(self) -> pq.FileMetaData:
        """Read the footer, and refuse one whose row counts do not add up."""
        with files.open_file(self.uri) as source:
            try:
                tail = _read_last(source, TAIL_BYTES)
                length = footer_length(tail)
                if length > len(tail) and tail.endswith(PARQUET_MAGIC):
                    tail = _read_last(source, length)
                footer = parse_footer(tail[-length:])
            except (OSError, ValueError, pa.ArrowException) as error:
                raise UserError(
                    f"{self.uri} is not a whole Parquet file. Restore it, or move it out of the "
                    f"table. {error}"
                ) from None
        counts = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
        if footer.num_rows != sum(counts) or min(counts, default=0) < 0:
            raise UserError(
                f"{self.uri} is damaged: its row groups do not hold {footer.num_rows} rows. "
                "Restore it."
            )
        return footer

    def live_rows(self) -> int:
        """Count the rows that are not deleted."""
        rows = self.footer().num_rows if self.rows is None else self.rows
        return rows if self.deleted is None else rows - len(self.deleted)


@dataclass(frozen=True)
class Table:
    """A table as it stood when it was opened."""

    uri: str
    format: str  # "parquet" or "delta"
    schema: T.StructType  # in stored form, with each UDT as a marked struct: see `kinds`
    partition_by: tuple[str, ...]
    files: tuple[DataFile, ...]
    version: int | None = None  # of a Delta table
    # Whether a streaming query writes the table, so that only the files in its log count.
    is_stream_sink: bool = False
    # Whether the timestamps in the folders' names are known to be in UTC.
    utc_folders: bool = False
    # The timestamp partition columns whose time zone is not recorded.
    local_time_partitions: tuple[str, ...] = ()
    # The partition columns whose types were inferred from the folders' names.
    inferred_partitions: tuple[str, ...] = ()
    # The Arrow type of each column that Spark cannot read as it is: see the module `foreign`.
    foreign: dict[str, pa.DataType] = field(default_factory=dict)
    # The columns that Delta's log or Spark's catalog declares with UDTs, in place of our structs.
    udt_columns: T.StructType | None = None
    # The schema by which Spark must read the files, if Rikai wrote them in a layout of its own.
    rikai_schema: T.StructType | None = None

    def __post_init__(self) -> None:
        schemas.check(self.schema)

    @functools.cached_property
    def rows(self) -> int:
        with ThreadPoolExecutor(16) as pool:
            return sum(pool.map(DataFile.live_rows, self.files))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the version, the column names and the files. A copy has the same one."""
        identity = json.dumps([self.version, self.schema.names, self._file_identities()])
        return hashlib.sha256(identity.encode()).hexdigest()[:16]

    def column(self, name: str) -> T.StructField:
        """Return a column's stored field, or refuse a name that the table lacks."""
        if name not in self._fields_by_name:
            raise unknown("column", name, self.schema.names)
        return self._fields_by_name[name]

    def column_type(self, name: str) -> T.DataType:
        return self.column(name).dataType

    @functools.cached_property
    def _fields_by_name(self) -> dict[str, T.StructField]:
        """The first field of each name. A schema's own lookup searches through every field."""
        return {field.name: field for field in reversed(self.schema.fields)}

    def _file_identities(self) -> list:
        return [(file.uri.removeprefix(self.uri), file.size) for file in self.files]


def _read_last(source: pa.NativeFile, size: int) -> bytes:
    return bytes(source.read_at(min(size, source.size()), max(source.size() - size, 0)))
