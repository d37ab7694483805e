"""Give a table's rows to executors, and start a training on them with TorchDistributor."""

import functools
import importlib.util
import logging
import os
import pickle
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import functions as F
from threadpoolctl import threadpool_limits

from ndspark.compress.execution.runner import timed
from ndspark.compress.execution.table import TableSource
from ndspark.compress.execution.training import PartTask, TrainingRows, TrainingRowsRequest
from ndspark.compress.graph.partial import TASK_CORES
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.scoring.chunks import Types, decode
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unwrapped
from ndspark.spark_ext.spark import sessions, ship

Batches = Iterable[pa.RecordBatch]

_PROBE_SECONDS = 1.5
_IGNORE_SSL = "pytorch.spark.distributor.ignoreSsl"


class SparkBackend:
    """A classroom whose rows never reach the driver."""

    def __init__(self, source: TableSource, has_gpu: bool) -> None:
        """`has_gpu` is of this machine."""
        self._source, self._spark = source, source.spark
        self._is_local, self._has_gpu = sessions.is_local(self._spark), has_gpu
        self._gpus = int(float(self._spark.conf.get("spark.task.resource.gpu.amount", None) or 0))

    def _is_on(self, setting: str) -> bool:
        return str(self._spark.conf.get(setting, None)).lower() == "true"

    def check(self, folder: str) -> None:
        if self._is_local:
            return

        def look(batches: Batches) -> Iterator[pa.RecordBatch]:
            for _ in batches:
                yield pa.record_batch({"found": [importlib.util.find_spec("torch") is not None]})

        with unwrapped():
            answers = self._spark.range(10_000).mapInArrow(look, "found boolean").collect()
        if not all(answer.found for answer in answers):
            raise UserError("distill needs torch on the executors too, and one of them lacks it.")
        try:
            if not files.is_remote(folder):
                ship.check_shared(self._spark, os.path.join(folder, "lessons"))
        except UserError:
            raise UserError(
                f"distill keeps the original's answers in {folder}, which the executors do not "
                "share with this machine. Give a cache on S3, or on a mount that has one path "
                "everywhere."
            ) from None

    def select_rows(self, feeder: Feeder, request: TrainingRowsRequest) -> TrainingRows:
        """Rows with no label are no part of the sample, but they can be learnt from."""
        names = list(dict.fromkeys(inputs := list(feeder.columns.values())))
        labelled = list(dict.fromkeys(filter(None, [*names, feeder.label])))
        sample = self._source.keyed(inputs, labelled, request.seed).select("key").distinct()
        held = sample.orderBy("key").limit(request.held_out.stop).offset(request.held_out.start)
        rows = self._source.keyed(inputs, names, request.seed)
        rows = rows.join(F.broadcast(held), "key", "left_anti")
        keys = rows.select("key").distinct().orderBy("key").limit(min(request.limit, 2**31 - 1))
        with unwrapped():
            ((count, last, mixed),) = keys.agg(
                F.count("*"), F.max("key"), F.bit_xor("key")
            ).collect()
        selected, types = rows.where(F.col("key") <= last), self._source.types(names)

        def run_on_parts(task: PartTask, parts: int) -> list[float]:
            run = functools.partial(_on_part, pickle.dumps(task), types, feeder.pictures)
            split = selected.repartition(parts, "key").dropDuplicates(["key"])
            with unwrapped():
                return [row.seconds for row in split.mapInArrow(run, "seconds double").collect()]

        return TrainingRows(count, str(mixed), run_on_parts)

    def available_processes(self, limit: int) -> int:
        """Ranks start only all together, so count the tasks that are seen to run at once."""
        bare = self._is_on("spark.ssl.enabled") and not self._is_on(_IGNORE_SSL)
        if bare or self._is_on("spark.dynamicAllocation.enabled"):  # Spark would refuse ranks
            return 0
        if self._is_local and (limit == 1 or (self._has_gpu and not self._gpus)):
            return 0

        def wait(batches: Batches) -> Iterator[pa.RecordBatch]:
            list(batches)
            start = time.time()
            time.sleep(_PROBE_SECONDS)
            yield pa.record_batch({"host": [socket.gethostname()], "start": [start]})

        with unwrapped():
            tasks = self._spark.range(limit, numPartitions=limit)
            starts = defaultdict(list)  # by host, as their clocks differ
            for host, start in tasks.mapInArrow(wait, "host string, start double").collect():
                starts[host].append(start)
        count = sum(
            max(sum(0 <= other - start < _PROBE_SECONDS for other in own) for start in own)
            for own in starts.values()
        )
        return 0 if self._is_local and count == 1 else count

    def launch(self, job: Callable[[], None], processes: int) -> None:
        sent = pickle.dumps(job)

        def run(path: list[str], cores: int) -> None:
            """A rank is a new process, which has not the files that Spark gave its task."""
            sys.path += path
            os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(cores)
            pickle.loads(sent)()

        cores = int(self._spark.conf.get("spark.task.cpus", None) or 1)
        distributor = TorchDistributor(
            processes * max(self._gpus, 1), local_mode=False, use_gpu=bool(self._gpus)
        )
        distributor.logger.setLevel(logging.WARNING)
        with unwrapped():
            distributor.run(run, _PathOfTask(), max(cores // max(self._gpus, 1), 1))


def _on_part(
    task: bytes, types: Types, pictures: Collection[str], batches: Batches
) -> Iterator[pa.RecordBatch]:
    function, context = pickle.loads(task), TaskContext.get()
    if context and (parts := list(batches)):
        table = pa.Table.from_batches(parts).sort_by("key")
        arrays = [table[f"c{index}"].combine_chunks() for index in range(len(types))]
        TASK_CORES.set(ship.task_cores())
        with threadpool_limits(TASK_CORES.get()):
            _, seconds = timed(function, context.partitionId(), decode(arrays, types, pictures)[0])
        yield pa.record_batch({"seconds": [seconds]})


def _path() -> list[str]:
    return sys.path.copy()


class _PathOfTask:
    """It becomes the `sys.path` of the task that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _path, ()
