"""All that the compressor knows of Spark: how to sample a table, and how to run a task."""

import functools
import inspect
import operator
import pickle
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Generic

import pyarrow as pa
from pyspark import SparkFiles, cloudpickle
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DataType
from threadpoolctl import threadpool_limits

from compress.network import CORES, Network
from compress.rows import Row, wanted_columns
from compress.workspace import SCRATCH, Parcel, Runner, T
from spark_ext import catalog, columns, convert, files, kinds, sessions, ship, tables
from spark_ext.arrays import NDArrayType
from spark_ext.errors import UserError, unwrapped

_JOBS = 128  # tasks in flight. Each is a job, as Spark Connect returns a job's results in order
_PAGE_BYTES = 2**26  # rows that the driver holds at once
_CELL_BYTES = 2**22  # a result returns in pieces, which the JVM's default heap copes with


@dataclass(frozen=True)
class Shipped(Generic[T]):
    shipment: ship.Shipment
    kept: bool  # whether a worker keeps it open between tasks

    def open(self) -> T:
        return (_kept if self.kept else _load)(self.shipment)


def _load(shipment: ship.Shipment) -> Any:
    with shipment.path().open("rb") as file:
        return pickle.load(file)


_kept = functools.lru_cache(maxsize=1)(_load)


class SparkRunner(Runner):
    def __init__(self, spark: SparkSession) -> None:
        super().__init__(_JOBS)
        sessions.register(spark)
        self._spark, self._tag = spark, f"ndspark-{uuid.uuid4().hex}"

    def send(self, value: T) -> Parcel[T]:
        data = _pickled_with_source(value) if callable(value) else pickle.dumps(value)
        return Shipped(ship.ship(self._spark, data), isinstance(value, Network))

    def run(self, task: Callable[[], T]) -> T:
        self._spark.addTag(self._tag)
        one_row = self._spark.range(1, numPartitions=1)
        with unwrapped():
            found = one_row.mapInArrow(_on_executor(pickle.dumps(task)), "piece binary").toArrow()
        return pickle.loads(b"".join(found.column(0).to_pylist()))

    def abandon(self) -> None:
        self._spark.interruptTag(self._tag)


def _on_executor(task: bytes) -> Callable[[Any], Iterator[pa.RecordBatch]]:
    def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        list(batches)  # a worker that leaves its input unread is not used again
        yield from _pieces(task)

    return run


def _pieces(task: bytes) -> Iterator[pa.RecordBatch]:
    function = pickle.loads(task)  # first, since limits reach only the libraries already loaded
    CORES.set(ship.task_cores())
    SCRATCH.set(Path(SparkFiles.getRootDirectory()))
    with threadpool_limits(CORES.get()):
        result = pickle.dumps(function())
    for start in range(0, len(result), _CELL_BYTES):
        yield pa.record_batch({"piece": [result[start : start + _CELL_BYTES]]})


def _pickled_with_source(function: Any) -> bytes:
    """Pickle a user's function with its module and those beside it, which executors lack."""
    inner = function.func if isinstance(function, functools.partial) else function
    scope = getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})
    home = scope.get("__file__")
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]

    def beside(module: ModuleType) -> bool:
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not home or not isinstance(file, str) or not file.endswith(".py"):
            return False
        ours = module.__name__.partition(".")[0] in ("compress", "ml", "spark_ext", "jobs")
        shared = ours or "site-packages" in file or file.startswith(tuple(installed))
        return not shared and Path(file).is_relative_to(Path(home).parent)

    already = cloudpickle.list_registry_pickle_by_value()
    local = {m for name, m in sys.modules.copy().items() if name not in already and beside(m)}
    local = {module for module in local if module.__name__ in sys.modules}
    for module in local:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"eval_func cannot be sent to executors: {error}. "
            "Open sessions and files inside it, not around it."
        ) from None
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)


def _empty(name: str, data_type: DataType) -> Column:
    """Say whether a stored cell holds no value, as the tokens of a blank line do."""
    if kinds.kind_of(data_type) == NDArrayType.kind:
        return F.array_contains(f"{name}.shape", 0)
    return F.size(name) == 0 if isinstance(data_type, ArrayType) else F.lit(False)


class TableSource:
    """Samples a table by the hash of each row's inputs, so its layout makes no difference."""

    def __init__(self, data: DataFrame | files.Location) -> None:
        self._data = data if isinstance(data, DataFrame) else catalog.open_table(data)
        self._schema = self._data.schema
        self.columns = list(self._schema.names)

    def start(self, spark: SparkSession | None) -> SparkSession:
        """Return the DataFrame's session, or the given one, or else one that suits the table."""
        if not isinstance(self._data, DataFrame):
            delta, s3 = self._data.format == "delta", files.is_s3(self._data.uri)
            self._data = tables.scan(spark or sessions.session(delta=delta, s3=s3), self._data)
        return self._data.sparkSession

    def sample(
        self, inputs: Sequence[str], label: str | None, limit: int, seed: int
    ) -> tuple[int, Iterator[Row]]:
        """Return a count of up to `limit` distinct rows, none null or empty, and then the rows."""
        names = wanted_columns(inputs, label)
        frame = self._data
        assert isinstance(frame, DataFrame)
        plain = [convert.unwrap(convert.column(n), self._schema[n].dataType) for n in names]
        frame = frame.select(*(value.alias(f"c{i}") for i, value in enumerate(plain)))
        for name in frame.columns:  # not `dropna`, which would hide NaN too
            frame = frame.where(F.col(name).isNotNull())
        hashed = [f"c{names.index(name)}" for name in inputs]
        empty = map(_empty, hashed, (self._schema[name].dataType for name in inputs))
        frame = frame.where(~functools.reduce(operator.and_, empty))
        frame = frame.withColumn("key", F.xxhash64(F.lit(seed).cast("long"), *hashed))
        with unwrapped():
            keys = frame.select("key").distinct().orderBy("key").limit(limit).toArrow()
        return len(keys), self._rows(frame, names, keys.column(0).to_pylist())

    def _rows(self, frame: DataFrame, names: list[str], keys: list[int]) -> Iterator[Row]:
        with unwrapped():
            step = max(_PAGE_BYTES // max(frame.limit(1).toArrow().nbytes, 1), 16)
        for start in range(0, len(keys), step):
            wanted = keys[start : start + step]
            rows = frame.where(F.col("key").between(wanted[0], wanted[-1]))
            # Of equal inputs, the one with the least label: any rule but Spark's own order.
            least = F.min(F.struct(*frame.columns[:-1])).alias("row")
            with unwrapped():
                page = rows.groupBy("key").agg(least).select("key", "row.*").toArrow()
            page = page.sort_by("key")
            values = {
                name: columns.to_numpy(page.column(f"c{index}"), self._schema[name].dataType)
                for index, name in enumerate(names)
            }
            yield from columns.rows(values)
