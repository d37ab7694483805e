"""Tag jobs, interrupt them and cache rows, without side effects on the user's session.

Spark's own `addTag` and `persist` each leave a session in a state that breaks later work.
"""

from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession

from ndspark.spark_ext.spark import sessions
from ndspark.spark_ext.spark.overrides import override_settings

# To cache a plan, Spark turns these off in a clone of the session, unless they are off already.
_OFF_WHILE_CACHING = {
    "spark.sql.sources.bucketing.autoBucketedScan.enabled": "false",
    "spark.sql.adaptive.applyFinalStageShuffleOptimizations": "false",
}


def tag(spark: SparkSession, name: str) -> None:
    """Tag this thread's jobs.

    After `addTag`, a classic session cannot be serialised, and Delta then fails where it gathers
    a file's statistics. Its `interruptTag` also misses the tags of other threads.
    """
    if sessions.is_spark_connect(spark):
        spark.addTag(name)
    else:
        spark.sparkContext.addJobTag(name)


def interrupt(spark: SparkSession, name: str) -> None:
    """Stop the jobs that any thread has tagged."""
    if sessions.is_spark_connect(spark):
        spark.interruptTag(name)
    else:
        spark.sparkContext.cancelJobsWithTag(name)


def persist(frame: DataFrame) -> DataFrame:
    """Cache rows without making Spark clone the session.

    A clone of a Spark Connect session still refers to the original's artifacts. Once the original
    has closed, every new executor of the server fails to fetch them.
    """
    with override_settings(frame.sparkSession, _OFF_WHILE_CACHING):
        return frame.persist()


def checkpoint(frame: DataFrame) -> DataFrame:
    """Compute rows now, and keep them on the executors' disks until no DataFrame refers to them.

    Unlike cached rows, they are never computed again. So a cluster keeps two copies of each.
    """
    is_local = sessions.is_local_master(frame.sparkSession.conf.get("spark.master", None) or "")
    level = StorageLevel.DISK_ONLY if is_local else StorageLevel.DISK_ONLY_2
    return frame.localCheckpoint(storageLevel=level)
