"""Run a task as a Spark job of its own, and a fold as one job with shuffles."""

import functools
import itertools
import pickle
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyspark import SparkFiles, cloudpickle
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from threadpoolctl import threadpool_limits

from ndspark.compress.execution import shuffle, spark_broadcast
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import SCRATCH_FOLDER, Folded, T, TaskRunner
from ndspark.compress.execution.shuffle import Batches, Route
from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.graph.partial import TASK_CORES
from ndspark.spark_ext.errors import unwrapped
from ndspark.spark_ext.spark import sessions, ship, traceless

Step = Callable[[Batches], Iterator[pa.RecordBatch]]

_JOBS = 128  # tasks in flight. Each is a job, as Spark Connect returns a job's results in order
_MOST_SLOTS = 4096
_PATIENCE = 20  # seconds that closing waits for executors, which may all be busy or gone
_RECOUNT = 60  # seconds, after which executors may have come or gone


class SparkRunner(TaskRunner):
    def __init__(self, spark: SparkSession, timings: StageTimings | None = None) -> None:
        super().__init__(_JOBS, timings)
        sessions.register(spark)
        self._spark, self._tag = spark, f"ndspark-{uuid.uuid4().hex}"
        self._numbers, self._counted = itertools.count(), (0, -float("inf"))
        self._lent = [f"{self._tag}-"]  # how the names of each open scope's files start
        self._released: list[str] = []
        self._shipped: list[ship.Shipment] = []
        self._anchors: dict[int, DataFrame] = {}
        # Workers take seconds to import the compressor, which they can do while the driver samples.
        self._warming = self._visit()

    @property
    def parallelism(self) -> int:
        """Spark cuts a range into one part for each core. One that adds executors needs tasks."""
        if time.monotonic() > self._counted[1] + _RECOUNT:
            conf, count = self._spark.conf, _JOBS
            if str(conf.get("spark.dynamicAllocation.enabled", "false")).lower() != "true":
                last = self._spark.range(_MOST_SLOTS).select(F.spark_partition_id()).tail(1)
                cpus = float(conf.get("spark.task.cpus", None) or 1)  # a fraction, from Spark 4.3
                count = max(int((last[0][0] + 1) / cpus), 1)
            self._counted = count, time.monotonic()
        return self._counted[0]

    def broadcast(self, value: T) -> Broadcast[T]:
        sent = spark_broadcast.send(
            self._spark, value, f"{self._lent[-1]}{next(self._numbers)}.bin"
        )
        self._shipped.append(sent.shipment)
        return sent

    @contextmanager
    def broadcast_scope(self) -> Iterator[None]:
        """Each executor deletes its copies as it starts its next task."""
        self._lent.append(f"{self._tag}-{next(self._numbers)}-")
        try:
            yield
        finally:
            self._released.append(self._lent.pop())

    def close(self) -> None:
        self._released.append(self._lent[0])
        self._warming.join(_PATIENCE)
        (sweeping := self._visit()).join(_PATIENCE)
        with suppress(Exception):  # Spark may have died, and that error is the one to show
            if sweeping.is_alive():
                self.cancel_running()
            for anchor in self._anchors.values():
                anchor.unpersist()
        super().close()

    def cancel_running(self) -> None:
        traceless.interrupt(self._spark, self._tag)

    def _visit(self) -> threading.Thread:
        """Start an empty task on every core. If Spark fails, a job that matters will say why."""

        def job() -> None:
            with suppress(Exception):
                traceless.tag(self._spark, self._tag)
                self._collect(self._step(self._spark.range(_MOST_SLOTS), _nothing))

        (thread := threading.Thread(target=job, daemon=True)).start()
        return thread

    def _execute(self, task: Callable[[], T]) -> T:
        traceless.tag(self._spark, self._tag)
        one_row = self._spark.range(1, numPartitions=1)
        return self._collect(self._step(one_row, functools.partial(_single, task)))[0][-1]

    def _tree_aggregate(self, tree: TreeAggregation, finishes: Sequence[ResultTask[Any]]) -> Folded:
        route = Route.of(tree, finishes, self.parallelism)
        steps = [(route.tasks(at), functools.partial(route.add, at)) for at in route.middle]
        steps.append((len(finishes), functools.partial(route.finish, finishes)))

        def job() -> list[tuple[int, int, int, Any]]:
            traceless.tag(self._spark, self._tag)
            frame = self._step(self._anchor(1 << route.depth), route.gather)
            for tasks, step in steps:
                frame = self._step(_dealt(frame, tasks), step)
            return self._collect(frame)

        results, rounds = {}, [list[float]() for _ in steps]
        (found,) = self._threads([job])
        for target, key, _, value in found:
            if key == shuffle.RESULT:
                results[target] = value
            else:
                rounds[value[0] + 1] += value[1]
        return [results[index] for index in range(len(finishes))], rounds

    def _anchor(self, tasks: int) -> DataFrame:
        """Spark runs a task near its cached row, so a shard returns to where its tapes are."""
        if tasks not in self._anchors:
            self._warming.join()  # on an idle cluster, the rows spread evenly
            rows = self._spark.range(tasks, numPartitions=tasks).withColumn("of", F.lit(self._tag))
            self._anchors[tasks] = traceless.persist(rows)
            with unwrapped():
                rows.collect()
        return self._anchors[tasks]

    def _step(self, frame: DataFrame, step: Step) -> DataFrame:
        given = (cloudpickle.dumps(step), f"{self._lent[0]}scratch", tuple(self._released))

        def run(batches: Batches) -> Iterator[pa.RecordBatch]:
            yield from _on_executor(*given, batches)

        return frame.mapInArrow(run, shuffle.SCHEMA)

    def _collect(self, frame: DataFrame) -> list[tuple[int, int, int, Any]]:
        """A released file is emptied only after a job: a local executor must have seen it whole."""
        gone = [one for one in self._shipped if one.name.startswith(tuple(self._released))]
        with unwrapped():
            found = frame.toArrow()
        for shipment in gone:
            with suppress(ValueError):  # a job on another thread did it
                self._shipped.remove(shipment)
                ship.withdraw(shipment)
        values = list(shuffle.values(found.to_batches()))
        self.timings.task_spans.extend(
            [value for _, key, _, value in values if key == shuffle.SPAN]
        )
        return [row for row in values if row[1] != shuffle.SPAN]


def _dealt(frame: DataFrame, tasks: int) -> DataFrame:
    """Give each target a task to itself, through a number that Spark's hash sends there."""
    numbers = f"filter(sequence(0, {50 * tasks}), n -> pmod(hash(n), {tasks}) = target)"
    return frame.repartition(tasks, F.expr(f"{numbers}[0]"))


def _on_executor(
    step: bytes, scratch: str, released: Sequence[str], batches: Batches
) -> Iterator[pa.RecordBatch]:
    folder, start = Path(SparkFiles.getRootDirectory()), time.time()
    function = pickle.loads(step)  # first, since limits reach only the libraries already loaded
    TASK_CORES.set(ship.task_cores())
    SCRATCH_FOLDER.set(folder / scratch)
    spark_broadcast.release(folder, released)
    with threadpool_limits(TASK_CORES.get()):
        yield from function(batches)
    yield from shuffle.rows((socket.gethostname(), start, time.time()), shuffle.SPAN, 0, [0])


def _single(task: Callable[[], Any], batches: Batches) -> Iterator[pa.RecordBatch]:
    list(batches)  # a worker that leaves its input unread is not used again
    yield from shuffle.rows(task(), shuffle.RESULT, 0, [0])


def _nothing(batches: Batches) -> Iterator[pa.RecordBatch]:
    list(batches)
    yield from ()
