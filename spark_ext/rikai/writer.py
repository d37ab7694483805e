"""Write a table from `format("rikai")`, whole or not at all.

Tasks write into a hidden folder beside the table. The commit takes from there only the files that
successful tasks name, so a retried task adds no rows twice.
"""

import io
import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext
from pyspark.sql import types as T
from pyspark.sql.datasource import DataSourceArrowWriter, WriterCommitMessage

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import schemas, targets
from ndspark.spark_ext.versions import bytes_of, to_arrow_schema


@dataclass
class _WrittenFile(WriterCommitMessage):
    """A task's report to the commit."""

    name: str | None  # None if the task had no rows


class RikaiWriter(DataSourceArrowWriter):
    """Writes one Parquet file for each task, in row groups of about `block_size` bytes."""

    def __init__(self, uri: str, schema: T.StructType, overwrite: bool, block_size: int) -> None:
        if files.is_bucket(uri):
            raise UserError(f"{uri} is a whole bucket. Name a folder in it.")
        self.uri = uri
        self.schema = schema
        self.mode = "overwrite" if overwrite else "append"
        self.block_size = block_size
        parent, _, name = uri.rpartition("/")
        self.staging = f"{parent}/.{name[:100]}.{uuid.uuid4().hex}.rikai"
        self._check(targets.check_target(uri, "parquet", self.mode))

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _WrittenFile:
        groups = _row_groups(iterator, self.block_size)
        first = next(groups, None)
        if first is None:
            return _WrittenFile(None)
        return _WrittenFile(self._write_file(itertools.chain([first], groups)))

    def commit(self, messages: list[Any]) -> None:
        try:
            names = [message.name for message in messages if message.name]
            if not names:  # A table with no rows still needs a file to hold its schema.
                names = [self._write_file([])]
            with targets.lock_target(self.uri, "parquet", self.mode) as target:
                self._check(target)  # The table may have changed while the tasks ran.
                with targets.parquet_commit(target) as folder:
                    for name in names:
                        files.move(f"{self.staging}/{name}", f"{folder}/{name}")
                    files.write_bytes(files.join(folder, "_SUCCESS"), b"")
        finally:
            files.delete(self.staging)

    def abort(self, messages: list[Any]) -> None:
        files.delete(self.staging)

    def _check(self, target: targets.WriteTarget) -> None:
        """Refuse what `write_table` would, and an append to a partitioned table."""
        targets.check_names(self.schema.names)
        schemas.check(self.schema)
        if table := target.appends_to:
            targets.check_append(self.schema, table)
            if table.partition_by:
                raise UserError(f"{self.uri} is partitioned. Append with ndspark.write_table.")

    def _write_file(self, groups: Iterable[pa.Table]) -> str:
        """Write these row groups as a new file in the staging folder, and return its name."""
        task = TaskContext.get()
        name = f"part-{task.partitionId() if task else 0:05d}-{uuid.uuid4()}.parquet"
        schema = to_arrow_schema(self.schema)
        filesystem, folder = files.filesystem(self.staging)
        if not files.is_remote(self.staging):
            filesystem.create_dir(folder)
        options = {"store_schema": False, "write_page_checksum": True, **_blob_options(schema)}
        with pq.ParquetWriter(f"{folder}/{name}", schema, filesystem, **options) as file:
            file.add_key_value_metadata({schemas.SPARK_SCHEMA: self.schema.json()})
            for group in groups:
                file.write_table(group.cast(schema))
        return name


def _row_groups(batches: Iterator[pa.RecordBatch], block_size: int) -> Iterator[pa.Table]:
    """Regroup batches into tables of about `block_size` bytes."""
    pending: list[pa.RecordBatch] = []
    pending_bytes = 0.0
    for batch in batches:
        row_bytes = bytes_of(batch) / max(len(batch), 1)
        # Slices of a quarter of a block keep a row group from passing its size by much.
        step = max(int(block_size / max(row_bytes, 1) / 4), 1)
        for start in range(0, len(batch), step):
            rows = batch.slice(start, step)
            pending.append(rows)
            pending_bytes += len(rows) * row_bytes
            if pending_bytes >= block_size:
                yield pa.Table.from_batches(pending)
                pending, pending_bytes = [], 0
    if pending:
        yield pa.Table.from_batches(pending)


def _blob_options(schema: pa.Schema) -> dict[str, Any]:
    """Return writer options that store blobs as they are, so that a loader can take them directly.

    `write_table` gives Spark's writer the same settings.
    """
    # The options name Parquet's leaf columns, and pyarrow tells those only from a written footer.
    footer = io.BytesIO()
    pq.write_metadata(schema, footer)
    leaves = pq.read_metadata(footer).schema
    not_blobs = [
        leaf.path
        for leaf in leaves
        if (leaf.physical_type, leaf.logical_type.type) != ("BYTE_ARRAY", "NONE")
    ]
    if len(not_blobs) == len(leaves):
        return {}
    return {"compression": "none", "use_dictionary": not_blobs, "write_statistics": not_blobs}
