"""Sample the rows of a table or a DataFrame."""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DataType, StringType, StructType

from ndspark.ml.evaluation.survey import classes
from ndspark.ml.scoring.chunks import decode
from ndspark.spark_ext import convert, files, kinds
from ndspark.spark_ext.arrays import NDArrayType
from ndspark.spark_ext.errors import unwrapped
from ndspark.spark_ext.spark import connectors, named, sessions, tables
from ndspark.spark_ext.storage import catalog
from ndspark.spark_ext.versions import bytes_of

Row = Mapping[str, Any]

_PAGE_BYTES = 2**26  # rows that the driver holds at once


def _empty(name: str, data_type: DataType) -> Column:
    """Say whether a stored cell holds no value, as the tokens of a blank line do."""
    if kinds.kind_of(data_type) == NDArrayType.kind:
        return F.array_contains(f"{name}.shape", 0)
    if isinstance(data_type, StringType):
        return F.trim(name) == ""
    return F.size(name) == 0 if isinstance(data_type, ArrayType) else F.lit(False)


class UserTable:
    """The user's table or DataFrame. Its columns are known before Spark has started."""

    def __init__(self, data: DataFrame | files.Location, spark: Any = None) -> None:
        """`spark`, a session or what starts one, is needed now only for a catalog's table."""
        if named.is_name(data):
            spark = spark() if callable(spark) else spark
            spark = spark or sessions.session(None, None, **named.session_options(data))
            data = tables.scan(spark, tables.opened(spark, data))
        self._data = data if isinstance(data, DataFrame) else catalog.open_table(data)
        self.columns = list(self._data.schema.names)

    def scan(self, spark: SparkSession | None) -> "TableSource":
        """Read it on the DataFrame's session, or the given one, or else one that suits it."""
        if isinstance(self._data, DataFrame):
            return TableSource(self._data, self._data.schema)
        needs = connectors.needed(self._data.uri) | {"delta": self._data.format == "delta"}
        frame = tables.scan(spark or sessions.session(None, None, **needs), self._data)
        return TableSource(frame, self._data.schema)


class TableSource:
    """Samples a table by the hash of each row's inputs, so its layout makes no difference."""

    def __init__(self, frame: DataFrame, schema: StructType) -> None:
        self._data, self._schema = frame, schema
        self.spark = frame.sparkSession
        self.columns = list(schema.names)

    def sample(
        self,
        inputs: Sequence[str],
        label: str | None,
        limit: int,
        seed: int,
        pictures: Collection[str] = (),
    ) -> tuple[int, Iterator[Row]]:
        """Return a count of up to `limit` distinct rows, none null or empty, and then the rows."""
        names = list(dict.fromkeys(inputs if label is None else [*inputs, label]))
        frame = self.keyed(inputs, names, seed)
        with unwrapped():
            keys = frame.select("key").distinct().orderBy("key").limit(limit).toArrow()
        return len(keys), self._rows(frame, names, keys.column(0).to_pylist(), pictures)

    def keyed(self, inputs: Sequence[str], names: Sequence[str], seed: int) -> DataFrame:
        """Return the usable rows as `c0`, `c1` and so on, with the `key` that orders a sample."""
        frame = self._data
        plain = [convert.unwrap(convert.column(n), self._schema[n].dataType) for n in names]
        frame = frame.select(*(value.alias(f"c{i}") for i, value in enumerate(plain)))
        for name in frame.columns:  # not `dropna`, which would hide NaN too
            frame = frame.where(F.col(name).isNotNull())
        hashed = [f"c{names.index(name)}" for name in inputs]
        empty = map(_empty, hashed, (self._schema[name].dataType for name in inputs))
        frame = frame.where(~functools.reduce(operator.and_, empty))
        return frame.withColumn("key", F.xxhash64(F.lit(seed).cast("long"), *hashed))

    def types(self, names: Sequence[str]) -> dict[str, DataType]:
        return {name: kinds.restored(self._schema[name].dataType) for name in names}

    def _rows(
        self, frame: DataFrame, names: list[str], keys: list[int], pictures: Collection[str]
    ) -> Iterator[Row]:
        with unwrapped():
            step = max(_PAGE_BYTES // max(bytes_of(frame.limit(1).toArrow()), 1), 16)
        for start in range(0, len(keys), step):
            wanted = keys[start : start + step]
            rows = frame.where(F.col("key").between(wanted[0], wanted[-1]))
            # Of equal inputs, the one with the least label: any rule but Spark's own order.
            least = F.min(F.struct(*frame.columns[:-1])).alias("row")
            with unwrapped():
                page = rows.groupBy("key").agg(least).select("key", "row.*").toArrow()
            page = page.sort_by("key")
            arrays = [page.column(f"c{index}").combine_chunks() for index in range(len(names))]
            cells, _ = decode(arrays, self.types(names), pictures)
            yield from (
                dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)
            )

    def class_names(self, label: str) -> Mapping[int, str] | None:
        has_names = "category" in self.columns or isinstance(
            self._schema[label].dataType, ArrayType
        )
        return classes(self._data, label).stored if has_names else None
