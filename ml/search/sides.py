"""One of the two tables of a search: its columns, its size, and its pieces."""

import heapq
import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.search.decoding import ID, KEY, VECTOR, VectorColumn
from ndspark.ml.search.keys import key_type
from ndspark.ml.search.options import MemoryLimits
from ndspark.spark_ext import convert, kinds
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.spark import sessions, traceless

_LENGTH = "length"
_NUMBER_BYTES = "number_bytes"  # What one number takes in a task, which is 4 bytes or more.

# These costs are counted in the time that it takes to estimate one score.
_SHUFFLE_COST = 1500  # To shuffle one row.
_TASK_COST = 3000  # To start one more task, for each row of the piece.
_LONG_TASK_ROWS = 2**18  # A longer task gains nothing, and loses more if it has to be run again.


class PartitionSize(NamedTuple):
    """One partition of a side. Its rows' ids follow one another."""

    first_id: int
    rows: int
    width: int  # The length of its longest vector,
    widest_key: object  # and the key of the row that has it.
    number_bytes: int


@dataclass(frozen=True)
class Side:
    """A table, with a further column `id_name` that tells its rows apart."""

    frame: DataFrame
    id_name: str
    key: Column
    vector: Column
    column: VectorColumn
    limits: MemoryLimits

    @classmethod
    def of(
        cls, df: DataFrame, table: str, name: str, key_name: str | None, limits: MemoryLimits
    ) -> "Side":
        """Check the columns' types. Without a key, errors name a row by its first plain column."""
        if df.isStreaming:
            raise UserError(f"{table} is a stream. Search each of its batches, in foreachBatch.")
        vector, data_type = _vector_and_type(
            name, table, column_field(df.schema, name, table).dataType
        )
        if key_name is not None:
            wanted_type = key_type(key_name, column_field(df.schema, key_name, table).dataType)
            key = convert.column(key_name).cast(wanted_type)
        elif key_name := _first_plain_column(df.schema):
            key = convert.column(key_name)
            if isinstance(df.schema[key_name].dataType, T.StringType):
                key = F.substring(key, 1, 60).cast("string")
        else:
            key = F.lit(0)
        id_name = f"row_{uuid.uuid4().hex}"  # No column of the table has this name.
        numbered = df.withColumn(id_name, F.monotonically_increasing_id())
        column = VectorColumn(name, table, data_type, key_name)
        return cls(numbered, id_name, key, vector, column, limits)

    @property
    def arguments(self) -> list[Column]:
        """What a task needs of each row."""
        return [F.col(self.id_name).alias(ID), self.key.alias(KEY), self.vector.alias(VECTOR)]

    def narrowed(self) -> "Side":
        """Return the side with only the columns that a search reads."""
        frame = self.frame.select(*self.arguments)
        return replace(self, frame=frame, id_name=ID, key=F.col(KEY), vector=F.col(VECTOR))

    def stored(self) -> "Side":
        """Compute the rows now, so that every later job sees the same rows, with the same ids."""
        return replace(self, frame=traceless.checkpoint(self.frame))

    @cached_property
    def _measured(self) -> DataFrame:
        length, number_bytes = _length_and_number_bytes(self.vector, self.column.data_type)
        sizes = {_LENGTH: length, _NUMBER_BYTES: F.greatest(number_bytes, F.lit(4))}
        return self.frame.select(*self.arguments, *(v.alias(name) for name, v in sizes.items()))

    @cached_property
    def _whole(self) -> pa.Table | None:
        """All the rows of a stored side, if one short job shows that they are few and small."""
        most_bytes = self.limits.piece_bytes // self.limits.few_rows
        is_small = F.col(_LENGTH).cast("long") * F.col(_NUMBER_BYTES) <= most_bytes
        rows = self._measured.withColumn(VECTOR, F.when(is_small, F.col(VECTOR)))
        table = rows.coalesce(1).limit(self.limits.few_rows + 1).toArrow()
        has_all_vectors = table[VECTOR].null_count == table[_LENGTH].null_count
        return table if len(table) <= self.limits.few_rows and has_all_vectors else None

    @cached_property
    def partitions(self) -> list[PartitionSize]:
        """The partitions of a stored side that have rows, in order. Few rows count as one."""
        if (table := self._whole) is not None:
            if not len(table):
                return []
            lengths = table[_LENGTH].fill_null(0).to_numpy()
            widest_key = table[KEY][lengths.argmax()].as_py()
            number_bytes = int(table[_NUMBER_BYTES].to_numpy().max())
            return [PartitionSize(0, len(table), int(lengths.max()), widest_key, number_bytes)]
        sizes = self._measured.groupBy(F.spark_partition_id()).agg(
            F.min(ID),
            F.count(ID),
            F.coalesce(F.max(_LENGTH), F.lit(0)),
            F.max_by(KEY, _LENGTH),
            F.max(_NUMBER_BYTES),
        )
        return sorted((PartitionSize(*row[1:]) for row in sizes.collect()), key=lambda p: p[0])

    @property
    def rows(self) -> int:
        return sum(partition.rows for partition in self.partitions)

    @property
    def widest(self) -> PartitionSize | None:
        """The partition with the longest vector, or None if no row has a vector."""
        return max((p for p in self.partitions if p.width), key=lambda p: p.width, default=None)

    @property
    def piece_rows(self) -> int:
        """The most rows in a piece. Some row must have a vector."""
        row_bytes = max(partition.width * partition.number_bytes for partition in self.partitions)
        return max(1, min(self.limits.piece_bytes // row_bytes, self.limits.rows))

    def pieces(self, count: int) -> Iterator[pa.Table]:
        """Read a stored side on the driver, in so many pieces of equal size."""
        bounds = list(pairwise(self.rows * piece // count for piece in range(count + 1)))
        if self._whole is not None:
            yield from (self._whole[first:end] for first, end in bounds)
            return
        rows = self.narrowed().frame
        if count > 1:  # Each piece takes a scan, which should not read the other columns.
            rows = traceless.checkpoint(rows)
        starts = np.cumsum([0, *(partition.rows for partition in self.partitions)])

        def id_of(row: int) -> int:
            index = int(np.searchsorted(starts, row, "right")) - 1
            return self.partitions[index].first_id + row - int(starts[index])

        for first, end in bounds:
            yield rows.where(F.col(ID).between(id_of(first), id_of(end - 1))).toArrow()

    def spread(self, piece_rows: int, *, keeps_order: bool) -> "Side":
        """Return a stored side in even partitions, if that saves more time than it takes."""
        cores = sessions.cores(self.frame.sparkSession)
        tasks = cores * math.ceil(self.rows / cores / _LONG_TASK_ROWS)
        now = _duration([partition.rows for partition in self.partitions], cores) * piece_rows
        even = _duration([self.rows // tasks] * tasks, cores) * piece_rows
        if now <= even + _SHUFFLE_COST * self.rows / cores:
            return self
        if not keeps_order:
            return replace(self, frame=self.frame.repartition(tasks, self.id_name))
        shuffled = self.frame.repartitionByRange(tasks, self.id_name)
        return replace(self, frame=shuffled.sortWithinPartitions(self.id_name))


def column_field(schema: T.StructType, name: str, table: str) -> T.StructField:
    """Return the one column of this name, or refuse."""
    fields = [field for field in schema if field.name == name]
    if not fields:
        raise unknown(f"column of {table}", str(name), schema.names)
    if len(fields) > 1:
        raise UserError(f"{len(fields)} columns of {table} are named {name!r}. Rename all but one.")
    return fields[0]


def _duration(task_rows: list[int], cores: int) -> int:
    """Return the work of the busiest core, if each task goes to the first core that is free."""
    loads = [0] * cores
    for rows in task_rows:
        heapq.heapreplace(loads, loads[0] + rows + _TASK_COST)
    return max(loads)


def _first_plain_column(schema: T.StructType) -> str | None:
    names = [name.lower() for name in schema.names]
    for field in schema:
        is_plain = isinstance(field.dataType, T.IntegralType | T.StringType)
        if is_plain and names.count(field.name.lower()) == 1:
            return field.name
    return None


def _vector_and_type(name: str, table: str, data_type: T.DataType) -> tuple[Column, T.DataType]:
    """Return a column of vectors as plain structs or lists, and the type to decode it as."""
    value = convert.column(name)
    if kinds.kind_of(data_type) == "pyspark.mllib.linalg.VectorUDT":  # It has the same fields.
        from pyspark.ml.linalg import VectorUDT

        return convert.unwrap(value, data_type), kinds.stored(VectorUDT())
    if kinds.kind_of(data_type) in ("ndarray", kinds.VECTOR):
        return convert.unwrap(value, data_type), kinds.stored(data_type)
    element_type = data_type.elementType if isinstance(data_type, T.ArrayType) else None
    if isinstance(element_type, T.DecimalType):
        return value.cast("array<double>"), T.ArrayType(T.DoubleType())
    if isinstance(element_type, T.NumericType | T.BooleanType):
        return value, data_type
    way_out = ""
    if isinstance(element_type, T.StructType):
        way_out = " To search a document's chunks, first give each its own row, with F.inline."
    raise UserError(
        f"column {name!r} of {table} is {kinds.describe(data_type)}, expected vectors: "
        f"arrays, lists of numbers, or MLlib vectors.{way_out}"
    )


def _length_and_number_bytes(vector: Column, data_type: T.DataType) -> tuple[Column, Column]:
    """Return how many numbers a vector has, and the bytes that each takes."""
    if isinstance(data_type, T.ArrayType):
        is_float = isinstance(data_type.elementType, T.FloatType)
        return F.array_size(vector), F.lit(4 if is_float else 8)
    if kinds.kind_of(data_type) == kinds.VECTOR:
        return F.coalesce(vector["size"], F.array_size(vector["values"])), F.lit(8)
    length = F.aggregate(vector["shape"], F.lit(1).cast("long"), lambda total, size: total * size)
    return length, F.try_divide(F.octet_length(vector["data"]), length).cast("int")
