"""What a table is, with no JVM: its format, schema, files, row count and fingerprint."""

import functools
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import types as T

from spark_ext import commit, files, kinds
from spark_ext.errors import UserError, unknown


@dataclass(frozen=True)
class DataFile:
    """One Parquet file of a table. Plain data, so it can be sent to another process."""

    uri: str
    size: int
    partition: dict[str, object] = field(default_factory=dict)  # typed values, by column
    rows: int | None = None  # deleted ones too; None if only the footer knows
    deleted: np.ndarray | None = None  # the positions that a deletion vector removes, ascending

    def footer(self) -> pq.FileMetaData:
        with files.open_file(self.uri) as source:
            try:
                return pq.read_metadata(source)
            except (OSError, pa.ArrowException) as error:
                raise UserError(f"{self.uri} is not a whole Parquet file: {error}") from None

    def live_rows(self) -> int:
        rows = self.footer().num_rows if self.rows is None else self.rows
        return rows - (0 if self.deleted is None else len(self.deleted))


@dataclass(frozen=True)
class Table:
    """A table as it stood when it was opened."""

    uri: str
    format: str
    schema: T.StructType  # in stored form: see `kinds`
    partition_by: tuple[str, ...]
    files: tuple[DataFile, ...]
    version: int | None = None  # Delta's
    has_strays: bool = False  # its folder holds files of an unfinished append
    written_as: T.StructType | None = None  # the files' own types, where Rikai's differ from ours

    def __post_init__(self) -> None:
        kinds.describe(self.schema)  # reads every mark, and so refuses a newer format

    @functools.cached_property
    def rows(self) -> int:
        with ThreadPoolExecutor(16) as pool:
            return sum(pool.map(DataFile.live_rows, self.files))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Hash the version, the columns, and the files' names and sizes. A copy hashes alike."""
        names = [(file.uri.removeprefix(self.uri), file.size) for file in self.files]
        facts = json.dumps([self.version, self.schema.names, names])
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def column_type(self, name: str) -> T.DataType:
        if name not in self.schema.names:
            raise unknown("column", name, self.schema.names)
        return self.schema[name].dataType


def table_format(location: files.Location) -> str | None:
    """Return "delta" or "parquet" by the look of a location, or None if there is nothing."""
    commit.recover(files.normalize(location))
    if files.exists(files.join(location, "_delta_log")):
        return "delta"
    return "parquet" if files.exists(location) else None


def open_table(location: files.Location, version: int | None = None) -> Table:
    """Open a Delta table, a Parquet folder or one Parquet file."""
    from spark_ext import delta_log, parquet_folder  # they build this module's classes

    uri = files.normalize(location)
    try:
        found = table_format(uri)
    except OSError as error:  # no permission, wrong keys, or a server that does not answer
        raise UserError(f"cannot open {uri}: {error}") from None
    if found is None:
        raise UserError(f"there is no table at {uri}.")
    if found == "delta":
        return delta_log.open_delta(uri, version)
    if version is not None:
        raise UserError(f"{uri} is a Parquet table, which has no versions. Delta tables do.")
    return parquet_folder.open_parquet(uri)
