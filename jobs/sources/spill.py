"""Pass rows from the driver to the executors through a file, so that they never fill its memory."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ndspark.jobs.sources.source import ROW_NUMBER
from ndspark.spark_ext.spark import sessions, ship

_TASK_BYTES = 64 * 2**20


class SpillFile:
    """A temporary Arrow file of batches of text columns, with `ROW_NUMBER` as a last column.

    The file is deleted with this object, so keep the object until its DataFrame has been written.
    """

    def __init__(self, batches: Iterable[Sequence[pa.Array]], column_count: int) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="ndspark-")  # noqa: SIM115
        self.row_count = 0
        self.batch_count = 0
        self._byte_count = 0
        text_fields = [(str(index), pa.string()) for index in range(column_count)]
        schema = pa.schema([*text_fields, (ROW_NUMBER, pa.int64())])
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_file(self._file.name, schema, options=options) as writer:
            for columns in batches:
                row_numbers = np.arange(self.row_count, self.row_count + len(columns[0]))
                batch = pa.record_batch([*columns, row_numbers], schema)
                writer.write_batch(batch)
                self.row_count += len(batch)
                self.batch_count += 1
                self._byte_count += batch.nbytes

    @classmethod
    def of_texts(cls, chunks: Iterable[list[str]]) -> "SpillFile":
        """Spill one column, with a batch for each chunk of texts."""
        return cls(([pa.array(chunk, pa.string())] for chunk in chunks), column_count=1)

    @property
    def task_count(self) -> int:
        """The number of shares to write the rows in, each of which becomes a file."""
        return min(self.batch_count, math.ceil(self._byte_count / _TASK_BYTES))

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield each batch in this process."""
        with pa.OSFile(self._file.name) as file:
            yield from map(pa.ipc.open_file(file).get_batch, range(self.batch_count))

    def map(
        self,
        spark: SparkSession,
        transform: Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]],
        schema: T.StructType | str,
        task_count: int | None = None,
    ) -> DataFrame:
        """Run `transform` on the executors, in tasks that each take consecutive batches."""
        local_path = self._file.name
        shipped = None if sessions.is_local(spark) else ship.ship_file(spark, local_path)

        def task(id_batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            indices = (index for ids in id_batches for index in ids["id"].to_pylist())
            with pa.OSFile(str(shipped.path() if shipped else local_path)) as file:
                reader = pa.ipc.open_file(file)
                yield from transform(reader.get_batch(index) for index in indices)

        task_count = task_count or self.task_count
        return spark.range(self.batch_count, numPartitions=task_count).mapInArrow(task, schema)

    def to_dataframe(
        self,
        spark: SparkSession,
        fields: Sequence[T.StructField],
        convert: Callable[[list[pa.Array]], list[pa.Array]] = list,
    ) -> DataFrame:
        """Return the rows and their numbers. `convert` turns the text columns into `fields`."""
        schema = T.StructType(list(fields)).add(ROW_NUMBER, "long")
        names = schema.names

        def transform(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                *texts, row_numbers = batch.columns
                yield pa.record_batch([*convert(texts), row_numbers], names)

        return self.map(spark, transform, schema)
