"""Give back the disk space that a failed write took.

Delta leaves the data files of a failed write in the table's folder until a VACUUM a week later, so
a write that fills the disk would leave it full. Another writer's uncommitted files look just the
same, and must stay. So each write puts a prefix of its own on its files' names.
"""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import jvm, sessions

# Delta's tasks look this up among the local properties of the thread that started their job.
_FILE_PREFIX_SETTING = "spark.databricks.delta.testOnly.dataFileNamePrefix"
_MAX_WAIT_SECONDS = 5


@contextmanager
def waiting_for_tasks(spark: SparkSession) -> Iterator[None]:
    """If the block fails, let its job's other tasks end, since they may still create files."""
    try:
        yield
    except BaseException:
        if not sessions.is_spark_connect(spark):
            with suppress(Py4JError, OSError):  # A JVM that has stopped runs no tasks.
                _wait_until_idle(spark)
        raise


@contextmanager
def deleting_delta_files(
    spark: SparkSession, folder: str | None, version: int | None
) -> Iterator[None]:
    """If the block fails, delete the data files that it wrote to the Delta table in `folder`.

    `version` is one that the table had before the block, if that is known.
    """
    if folder is None or not _has_local_properties(spark):
        yield
        return
    prefix = f"part-{uuid.uuid4().hex[:16]}-"
    context = spark.sparkContext
    context.setLocalProperty(_FILE_PREFIX_SETTING, prefix)
    try:
        with waiting_for_tasks(spark):
            yield
    except BaseException as error:
        # After any other error, such as Ctrl-C in a notebook, the JVM may yet commit the files.
        if isinstance(error, PySparkException | Py4JJavaError) or jvm.has_exited():
            with suppress(UserError, OSError):  # The write's own error is the one to report.
                _delete_unless_committed(folder, prefix, version)
        raise
    finally:
        with suppress(Py4JError, OSError):
            context.setLocalProperty(_FILE_PREFIX_SETTING, None)  # type: ignore[arg-type]


def _has_local_properties(spark: SparkSession) -> bool:
    """Tell whether a property that this thread sets reaches its own jobs, and no others."""
    threads_are_pinned = os.environ.get("PYSPARK_PIN_THREAD", "true").lower() == "true"
    return threads_are_pinned and not sessions.is_spark_connect(spark)


def _wait_until_idle(spark: SparkSession) -> None:
    """Wait until no task runs, but not for long, since other jobs may share the session."""
    tracker = spark.sparkContext._jsc.statusTracker()
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while any(executor.numRunningTasks() for executor in tracker.getExecutorInfos()):
        if time.monotonic() > deadline:
            return
        time.sleep(0.05)


def _delete_unless_committed(folder: str, prefix: str, version: int | None) -> None:
    """Delete the files whose names have the prefix, unless a commit after `version` names one.

    A write can fail after its commit, as when the disk fills during a checkpoint.
    """
    names = files.walk(folder)
    for name in names:
        is_commit = name.startswith("_delta_log/") and name.endswith(".json")
        number = name.rpartition("/")[2][:20]
        is_new = is_commit and number.isdigit() and (version is None or int(number) > version)
        if is_new and prefix.encode() in files.read_bytes(f"{folder}/{name}"):
            return
    for name in names:
        if prefix in name:
            files.delete(f"{folder}/{name}")
