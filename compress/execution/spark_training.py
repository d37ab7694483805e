"""Distillation on Spark. The training rows stay on the executors, and never reach the driver.

Executors run the teacher on their rows, and write its outputs to a shared folder. TorchDistributor
then starts a process on each executor, and those train together from that folder.
"""

import functools
import importlib.util
import logging
import os
import pickle
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType
from threadpoolctl import threadpool_limits

from ndspark.compress.execution.messages import RecordBatches
from ndspark.compress.execution.runner import timed
from ndspark.compress.execution.table import TableSource, decode_keyed_rows, distinct_columns
from ndspark.compress.execution.training import PartTask, TrainingRows, TrainingRowsRequest
from ndspark.compress.graph.partial import TASK_CORES
from ndspark.ml.feeding.feeder import Feeder
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, explain_spark_errors
from ndspark.spark_ext.spark import sessions, ship

_PROBE_SECONDS = 1.5  # To count the tasks that can run at once, each one sleeps this long.
_MAX_LIMIT = 2**31 - 1  # `DataFrame.limit` takes a 32-bit integer.
_IGNORE_SSL = "pytorch.spark.distributor.ignoreSsl"


class SparkBackend:
    """The `TrainingBackend` for the rows of a table."""

    def __init__(self, source: TableSource, driver_has_gpu: bool) -> None:
        self._source = source
        self._spark = source.spark
        self._is_local = sessions.is_local(self._spark)
        self._driver_has_gpu = driver_has_gpu
        gpu_amount = self._spark.conf.get("spark.task.resource.gpu.amount", None)
        self._gpus_per_task = int(float(gpu_amount or 0))

    def check(self, folder: str) -> None:
        """Refuse a cluster whose executors lack torch, or cannot see the folder."""
        if self._is_local:
            return

        def look_for_torch(batches: RecordBatches) -> Iterator[pa.RecordBatch]:
            for _ in batches:
                yield pa.record_batch({"found": [importlib.util.find_spec("torch") is not None]})

        with explain_spark_errors():
            on_every_core = self._spark.range(10_000)
            answers = on_every_core.mapInArrow(look_for_torch, "found boolean").collect()
        if not all(answer.found for answer in answers):
            raise UserError("distill needs torch on the executors too, and one of them lacks it.")
        try:
            if not files.is_remote(folder):
                ship.check_shared(self._spark, os.path.join(folder, "check"))
        except UserError:
            raise UserError(
                f"distill keeps the original's answers in {folder}, which the executors do not "
                "share with this machine. Give a cache on S3, or on a mount that has one path "
                "everywhere."
            ) from None

    def select_rows(self, feeder: Feeder, request: TrainingRowsRequest) -> TrainingRows:
        """Select the rows with the smallest keys, other than the held-out ones.

        Rows with no label are no part of the sample, but training needs no label, and so uses them.
        """
        inputs = list(feeder.columns.values())
        names = distinct_columns(inputs, None)
        held_out = self._held_out_keys(inputs, feeder.label, request)
        rows = self._source.keyed_rows(inputs, names, request.seed)
        rows = rows.join(F.broadcast(held_out), "key", "left_anti")
        keys = rows.select("key").distinct().orderBy("key").limit(min(request.limit, _MAX_LIMIT))
        with explain_spark_errors():
            summary = keys.agg(F.count("*"), F.max("key"), F.bit_xor("key"))
            ((count, last_key, fingerprint),) = summary.collect()
        selected = rows.where(F.col("key") <= last_key)
        run_on_parts = functools.partial(
            _run_on_parts, selected, self._source.types(names), feeder.pictures
        )
        return TrainingRows(count, str(fingerprint), run_on_parts)

    def available_processes(self, limit: int) -> int:
        """Return how many training processes Spark can start, or 0 if the driver should train."""
        # TorchDistributor refuses an encrypted cluster, as torch's own traffic is not encrypted.
        if self._is_on("spark.ssl.enabled") and not self._is_on(_IGNORE_SSL):
            return 0
        # It also needs a barrier stage, which Spark refuses under dynamic allocation.
        if self._is_on("spark.dynamicAllocation.enabled"):
            return 0
        only_driver_has_gpu = self._driver_has_gpu and not self._gpus_per_task
        if self._is_local and (limit == 1 or only_driver_has_gpu):
            return 0
        count = self._count_concurrent_tasks(limit)
        return 0 if self._is_local and count == 1 else count

    def launch(self, job: Callable[[], None], processes: int) -> None:
        """Run the job in so many processes on the executors, and wait for them."""
        pickled_job = pickle.dumps(job)

        # A training process is new, and cannot import the code that Spark shipped to its task until
        # it has the task's `sys.path`. This function is nested so that it is pickled by value, and
        # it unpickles the job only once the path is set.
        def run(task_path: list[str], threads: int) -> None:
            sys.path += task_path
            os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
            pickle.loads(pickled_job)()

        processes_per_task = max(self._gpus_per_task, 1)
        cores_per_task = int(self._spark.conf.get("spark.task.cpus", None) or 1)
        distributor = TorchDistributor(
            processes * processes_per_task, local_mode=False, use_gpu=bool(self._gpus_per_task)
        )
        distributor.logger.setLevel(logging.WARNING)
        with explain_spark_errors():
            distributor.run(run, _TaskSysPath(), max(cores_per_task // processes_per_task, 1))

    def _held_out_keys(
        self, inputs: Sequence[str], label: str | None, request: TrainingRowsRequest
    ) -> DataFrame:
        """Return the keys of the sample's held-out rows, by drawing the same sample again."""
        sample = self._source.keyed_rows(inputs, distinct_columns(inputs, label), request.seed)
        in_order = sample.select("key").distinct().orderBy("key")
        return in_order.limit(request.held_out.stop).offset(request.held_out.start)

    def _count_concurrent_tasks(self, limit: int) -> int:
        """Start so many tasks that sleep, and count those that are seen to run together.

        The processes of a training start all at once or not at all, so the count must be right.
        """

        # It is nested, and so pickled by value. Importing this module would delay some tasks.
        def sleep(batches: RecordBatches) -> Iterator[pa.RecordBatch]:
            list(batches)  # Spark does not reuse a Python worker that leaves its input unread.
            start = time.time()
            time.sleep(_PROBE_SECONDS)
            yield pa.record_batch({"host": [socket.gethostname()], "start": [start]})

        with explain_spark_errors():
            tasks = self._spark.range(limit, numPartitions=limit)
            started = tasks.mapInArrow(sleep, "host string, start double").collect()
        starts_by_host = defaultdict(list)  # The hosts' clocks differ.
        for host, start in started:
            starts_by_host[host].append(start)
        return sum(_most_overlapping(starts) for starts in starts_by_host.values())

    def _is_on(self, setting: str) -> bool:
        return str(self._spark.conf.get(setting, None)).lower() == "true"


def _most_overlapping(starts: Sequence[float]) -> int:
    """Return the most sleeping tasks that ran at once, given the times at which they started."""
    most = 0
    for first in starts:
        most = max(most, sum(0 <= start - first < _PROBE_SECONDS for start in starts))
    return most


def _run_on_parts(
    rows: DataFrame,
    types: Mapping[str, DataType],
    image_columns: Collection[str],
    task: PartTask,
    parts: int,
) -> list[float]:
    run = functools.partial(_run_on_partition, pickle.dumps(task), types, image_columns)
    partitioned = rows.repartition(parts, "key").dropDuplicates(["key"])
    with explain_spark_errors():
        return [row.seconds for row in partitioned.mapInArrow(run, "seconds double").collect()]


def _run_on_partition(
    pickled_task: bytes,
    types: Mapping[str, DataType],
    image_columns: Collection[str],
    batches: RecordBatches,
) -> Iterator[pa.RecordBatch]:
    """On an executor, run a task on the cells of one partition, and yield its seconds."""
    task = pickle.loads(pickled_task)
    context = TaskContext.get()
    batches = list(batches)
    if context is None or not batches:
        return
    TASK_CORES.set(ship.task_cores())
    with threadpool_limits(TASK_CORES.get()):
        cells = decode_keyed_rows(pa.Table.from_batches(batches), types, image_columns)
        _, seconds = timed(task, context.partitionId(), cells)
    yield pa.record_batch({"seconds": [seconds]})


class _TaskSysPath:
    """An argument that turns into the `sys.path` of the Spark task that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy_sys_path, ()


def _copy_sys_path() -> list[str]:
    return sys.path.copy()
