"""Write rows that this process holds as a new Parquet table, which spares starting a JVM."""

import itertools
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import types as T

from ndspark.jobs.sources.chunking import chunks
from ndspark.spark_ext.storage import schemas, targets
from ndspark.spark_ext.versions import bytes_of, to_arrow_schema

_ROW_GROUP_BYTES = 8 * 2**20  # This is the size that ndspark's sessions give to Spark's writer.


@dataclass(frozen=True)
class LocalRows:
    """The rows of a source as a stream of batches, with `ROW_NUMBER` as a last column."""

    schema: T.StructType
    batches: Iterator[pa.RecordBatch]
    count: int
    file_count: int
    notes: list[str]

    def write(self, target: targets.WriteTarget, columns: dict[str, str]) -> None:
        """Write a folder on disk whole or not at all. The caller holds its write lock.

        `columns` maps each name in the table to the column that fills it.
        """
        schema = T.StructType(
            [T.StructField(name, self.schema[source].dataType) for name, source in columns.items()]
        )
        schemas.check(schema)
        arrow_schema = to_arrow_schema(schema)
        sources = list(columns.values())
        batches = (
            pa.record_batch(batch.select(sources).columns, arrow_schema) for batch in self.batches
        )
        groups = map(pa.Table.from_batches, chunks(batches, bytes_of, max_size=_ROW_GROUP_BYTES))
        rows_written = 0

        def file_number(_: pa.Table) -> int:
            return rows_written * self.file_count // self.count

        with targets.parquet_commit(target) as folder:
            Path(folder).mkdir(exist_ok=True)
            for number, file_groups in itertools.groupby(groups, file_number):
                path = Path(folder, f"part-{number:05d}-{uuid.uuid4()}.parquet")
                options = {"store_schema": False, "write_page_checksum": True}
                with (
                    path.open("wb") as file,
                    pq.ParquetWriter(file, arrow_schema, **options) as writer,
                ):
                    writer.add_key_value_metadata({schemas.SPARK_SCHEMA: schema.json()})
                    for group in file_groups:
                        writer.write_table(group)
                        rows_written += len(group)
            Path(folder, "_SUCCESS").touch()
