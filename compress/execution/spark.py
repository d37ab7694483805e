"""Run the compressor's tasks on Spark, through the DataFrame API alone.

An independent task is a Spark job of its own, since Spark Connect returns a job's results in order,
and each result should be cached as soon as it exists. A tree aggregation is one job with shuffles.
Either way, the work is a function given to `mapInArrow`, and `messages` carries the values.
"""

import functools
import itertools
import math
import pickle
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyspark import SparkFiles, cloudpickle
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from threadpoolctl import threadpool_limits

from ndspark.compress.execution import messages, spark_broadcast
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.messages import RecordBatches, TaskMessage
from ndspark.compress.execution.runner import SCRATCH_FOLDER, AggregationOutcome, TaskRunner
from ndspark.compress.execution.shuffle import ShufflePlan
from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.graph.partial import TASK_CORES
from ndspark.spark_ext.errors import explain_spark_errors
from ndspark.spark_ext.spark import sessions, ship, traceless

T = TypeVar("T")

Step = Callable[[RecordBatches], Iterator[pa.RecordBatch]]  # what each task of a Spark stage runs

_CONCURRENT_JOBS = 128  # Each has a thread on the driver, which waits for it.
_MAX_CORES = 4096  # A range of this many rows has at least one for each core of any cluster.
_CLOSE_TIMEOUT_SECONDS = 20  # Executors may all be busy or gone, so `close` waits no longer.
_RECOUNT_SECONDS = 60  # Executors may come and go, so the cores are counted again after this.


class SparkRunner(TaskRunner):
    """Runs tasks on Spark's executors, and deletes its files there once they are not needed.

    A broadcast value is a file. Spark cannot take a file back from executors, so the files of each
    broadcast scope share a prefix, and every task is told the prefixes of the scopes that have
    ended. It deletes those files on its executor before it starts.
    """

    def __init__(self, spark: SparkSession, timings: StageTimings | None = None) -> None:
        super().__init__(_CONCURRENT_JOBS, timings)
        sessions.register(spark)
        self._spark = spark
        self._tag = f"ndspark-{uuid.uuid4().hex}"  # It marks this runner's jobs and files.
        self._serial_numbers = itertools.count()
        self._open_prefixes = [f"{self._tag}-"]  # from the whole job's scope to the innermost
        self._released_prefixes: list[str] = []
        self._shipped_files: list[
            ship.ShippedFile
        ] = []  # the broadcast files that the driver still has
        self._placement_frames: dict[int, DataFrame] = {}
        self._parallelism = 0
        self._counted_at = -math.inf
        # Workers take seconds to import the compressor, which they can do while the driver samples.
        self._warm_up = self._start_empty_job()

    @property
    def parallelism(self) -> int:
        if time.monotonic() > self._counted_at + _RECOUNT_SECONDS:
            self._parallelism = self._count_task_slots()
            self._counted_at = time.monotonic()
        return self._parallelism

    def broadcast(self, value: T) -> Broadcast[T]:
        name = f"{self._open_prefixes[-1]}{next(self._serial_numbers)}.bin"
        handle = spark_broadcast.send(self._spark, value, name)
        self._shipped_files.append(handle.shipped_file)
        return handle

    @contextmanager
    def broadcast_scope(self) -> Iterator[None]:
        self._open_prefixes.append(f"{self._tag}-{next(self._serial_numbers)}-")
        try:
            yield
        finally:
            self._released_prefixes.append(self._open_prefixes.pop())

    def close(self) -> None:
        """Release everything, and run one last job so that every executor deletes its files."""
        self._released_prefixes.append(self._open_prefixes[0])
        self._warm_up.join(_CLOSE_TIMEOUT_SECONDS)
        clean_up = self._start_empty_job()
        clean_up.join(_CLOSE_TIMEOUT_SECONDS)
        with suppress(Exception):  # If Spark has died, the error that it caused is the one to show.
            if clean_up.is_alive():
                self.cancel_running()
            for frame in self._placement_frames.values():
                frame.unpersist()
        super().close()

    def cancel_running(self) -> None:
        traceless.interrupt(self._spark, self._tag)

    def _count_task_slots(self) -> int:
        """Count the tasks that the cluster can run at once, which Spark Connect does not tell."""
        conf = self._spark.conf
        if str(conf.get("spark.dynamicAllocation.enabled", "false")).lower() == "true":
            return _CONCURRENT_JOBS  # Such a cluster grows only if tasks are waiting.
        # By default, Spark gives a range one partition for each core.
        (last_row,) = self._spark.range(_MAX_CORES).select(F.spark_partition_id()).tail(1)
        cores = last_row[0] + 1
        cores_per_task = float(
            conf.get("spark.task.cpus", None) or 1
        )  # Spark 4.3 allows fractions.
        return max(int(cores / cores_per_task), 1)

    def _start_empty_job(self) -> threading.Thread:
        """Start a task that does nothing on every core, and return the thread that waits for it."""

        def job() -> None:
            with suppress(Exception):  # If Spark fails, a job that matters will say why.
                traceless.tag(self._spark, self._tag)
                self._collect(self._with_step(self._spark.range(_MAX_CORES), _do_nothing))

        thread = threading.Thread(target=job, daemon=True)
        thread.start()
        return thread

    def _execute(self, task: Callable[[], T]) -> T:
        traceless.tag(self._spark, self._tag)
        one_row = self._spark.range(1, numPartitions=1)
        return self._collect(self._with_step(one_row, functools.partial(_run_task, task)))[0].value

    def _tree_aggregate(
        self, aggregation: TreeAggregation, result_tasks: Sequence[ResultTask[Any]]
    ) -> AggregationOutcome:
        plan = ShufflePlan.of(aggregation, result_tasks, self.parallelism)
        # The job is started from another thread, so that an interrupt of this one can cancel it.
        (received,) = self._on_threads([functools.partial(self._run_plan, plan, result_tasks)])
        results = {}
        summing_rounds: list[list[float]] = [[] for _ in range(1 + len(plan.merge_depths))]
        for message in received:
            if message.key == messages.RESULT:
                results[message.target] = message.value
            else:
                round_number, seconds = message.value
                summing_rounds[round_number] += seconds
        in_order = [results[index] for index in range(len(result_tasks))]
        return AggregationOutcome(in_order, summing_rounds)

    def _run_plan(
        self, plan: ShufflePlan, result_tasks: Sequence[ResultTask[Any]]
    ) -> list[TaskMessage]:
        """Run the steps of a tree aggregation as one Spark job."""
        traceless.tag(self._spark, self._tag)
        frame = self._with_step(self._placement_frame(2**plan.subtree_depth), plan.sum_shards)
        for depth in plan.merge_depths:
            frame = _partition_by_target(frame, plan.merge_task_count(depth))
            frame = self._with_step(frame, functools.partial(plan.merge_sums, depth))
        frame = _partition_by_target(frame, len(result_tasks))
        return self._collect(self._with_step(frame, functools.partial(plan.finish, result_tasks)))

    def _placement_frame(self, tasks: int) -> DataFrame:
        """Return a cached frame with one row in each of so many partitions.

        Spark prefers to run a task where its partition is cached. So in every aggregation that
        starts from this frame, a shard returns to the executor that has its spill files.
        """
        if tasks not in self._placement_frames:
            self._warm_up.join()  # On an idle cluster, the partitions spread evenly.
            # The tag makes the plan unique, so that no other runner shares or drops this cache.
            frame = self._spark.range(tasks, numPartitions=tasks).withColumn("of", F.lit(self._tag))
            self._placement_frames[tasks] = traceless.persist(frame)
            with explain_spark_errors():
                frame.collect()
        return self._placement_frames[tasks]

    def _with_step(self, frame: DataFrame, step: Step) -> DataFrame:
        """Return the messages that a step writes, when it is run on each partition of a frame."""
        # These are read here, since the function that Spark pickles must not refer to the runner.
        pickled_step = cloudpickle.dumps(step)
        scratch_name = f"{self._open_prefixes[0]}scratch"
        released_prefixes = tuple(self._released_prefixes)

        def run(batches: RecordBatches) -> Iterator[pa.RecordBatch]:
            yield from _run_on_executor(pickled_step, scratch_name, released_prefixes, batches)

        return frame.mapInArrow(run, messages.SCHEMA)

    def _collect(self, frame: DataFrame) -> list[TaskMessage]:
        """Run a job and return its messages. Then free the driver's copies of released files.

        Those are emptied only after a job, because a local executor must have seen each file whole.
        """
        prefixes = tuple(self._released_prefixes)
        released = [
            shipped_file
            for shipped_file in self._shipped_files
            if shipped_file.name.startswith(prefixes)
        ]
        with explain_spark_errors():
            table = frame.toArrow()
        for shipped_file in released:
            with suppress(ValueError):  # A job on another thread has removed it already.
                self._shipped_files.remove(shipped_file)
                ship.withdraw(shipped_file)
        received = []
        for message in messages.decode(table.to_batches()):
            if message.key == messages.TASK_SPAN:
                self.timings.task_spans.append(message.value)
            else:
                received.append(message)
        return received


def _partition_by_target(frame: DataFrame, tasks: int) -> DataFrame:
    """Shuffle messages so that each `target` has a partition to itself.

    A DataFrame can be partitioned only by a hash, under which two targets may collide. So each
    target is replaced by the first number whose hash falls in the partition with that index.
    """
    # With 50 numbers for each partition, the chance that one gets none is about e^-50.
    numbers = f"filter(sequence(0, {50 * tasks}), n -> pmod(hash(n), {tasks}) = target)"
    return frame.repartition(tasks, F.expr(f"{numbers}[0]"))


def _run_on_executor(
    pickled_step: bytes, scratch_name: str, released_prefixes: Sequence[str], batches: RecordBatches
) -> Iterator[pa.RecordBatch]:
    """Set up a Spark task as `TaskRunner` sets up a thread, run the step, and report its span."""
    start = time.time()
    folder = Path(SparkFiles.getRootDirectory())
    # Unpickling imports BLAS. It comes first, as a thread limit reaches only loaded libraries.
    step = pickle.loads(pickled_step)
    TASK_CORES.set(ship.task_cores())
    SCRATCH_FOLDER.set(folder / scratch_name)
    spark_broadcast.release(folder, released_prefixes)
    with threadpool_limits(TASK_CORES.get()):
        yield from step(batches)
    yield from messages.encode((socket.gethostname(), start, time.time()), messages.TASK_SPAN)


def _run_task(task: Callable[[], Any], batches: RecordBatches) -> Iterator[pa.RecordBatch]:
    list(batches)  # Spark does not reuse a Python worker that leaves its input unread.
    yield from messages.encode(task(), messages.RESULT)


def _do_nothing(batches: RecordBatches) -> Iterator[pa.RecordBatch]:
    list(batches)
    yield from ()
