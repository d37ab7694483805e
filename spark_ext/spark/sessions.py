"""Start a Spark session, or prepare one that the user made."""

import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

from pyspark import SparkContext
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from ndspark.spark_ext import telemetry, versions
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._sql import register_functions
from ndspark.spark_ext.spark import connectors, gcs_jar, jvm, mllib, ship, site
from ndspark.spark_ext.spark.jvm import is_local_master as is_local_master

CATALOG_SETTING = "spark.sql.catalogImplementation"
_REGISTERED = "spark.ndspark.registered"  # is set on a session once `register` has prepared it
_DELTA_SETTINGS = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}

# Dependencies of Delta that Spark already has. Unless excluded, they are sent to every executor.
_DELTA_EXCLUDES = (
    "org.apache.hadoop:hadoop-client-api,org.apache.hadoop:hadoop-client-runtime,"
    "org.apache.parquet:parquet-hadoop,org.apache.logging.log4j:log4j-slf4j2-impl"
)

# These apply unless the site or the user has set them. Parquet's are set on the session, and not on
# each write, so that they also reach the files that UPDATE and MERGE rewrite.
_DEFAULTS = {
    # The writer checks its buffers every 100 rows by default, which exhausts the heap on big cells.
    "parquet.page.size.row.check.min": "1",
    "parquet.page.size.row.check.max": "8",
    # Small row groups bound a scan's batches, and let a loader mix many groups in little memory.
    "parquet.block.size": str(8 * 2**20),
    # This keeps whole cells out of the footer, where each column's minimum and maximum go.
    "parquet.statistics.truncate.length": "64",
    "parquet.page.verify-checksum.enabled": "true",
    # Through Arrow, toPandas stacks a list of arrays: it changes dtypes, and fails on ragged ones.
    "spark.sql.execution.arrow.pyspark.enabled": "false",
    **versions.SETTINGS,
}


def session(
    master: str | None = None,
    conf: Mapping[str, Any] | None = None,
    *,
    delta: bool = False,
    s3: bool = False,
    gcs: bool = False,
    azure: bool = False,
    hive: bool = False,
) -> SparkSession:
    """Return a session that is ready for ndspark's types, starting one unless one is running.

    `master` is a Spark master or an `sc://` address. By default it is spark-submit's, or else
    all local cores. `delta`, `s3`, `gcs` and `azure` add the jars and settings for those, and
    `hive` keeps the catalog in a Hive metastore. What the site has set stays, unless `conf`
    changes it, and lists of jars, extensions and secrets are joined.
    """
    versions.check_spark()
    settings = {name: str(value) for name, value in (conf or {}).items()}
    master_in_conf = settings.pop("spark.master", None)
    master = master or master_in_conf or os.environ.get("SPARK_REMOTE")
    running = SparkSession.getActiveSession()
    if master and master.startswith("sc://"):
        spark = SparkSession.Builder().remote(master).config(map=dict(settings)).getOrCreate()
    elif running:
        if hive and running.conf.get(CATALOG_SETTING) != "hive":
            raise UserError(
                "a session without a Hive metastore is running, and its catalog cannot change. "
                "Restart Python and call session(hive=True) first."
            )
        spark = _reuse(running, master, settings, delta)
    else:
        requested = {"s3": s3, "gcs": gcs, "azure": azure}
        stores = [name for name, is_requested in requested.items() if is_requested]
        spark = _start(master, settings, delta, stores, hive)
    if hive:
        _check_metastore(spark)
    register(spark)
    return spark


def register(spark: SparkSession) -> None:
    """Prepare a session: apply settings, ship ndspark, and add its SQL functions and "rikai"."""
    versions.check_spark()
    # This import would fail on Spark 3.5, so it comes after the check that explains the problem.
    from ndspark.spark_ext.rikai.source import register_source

    mllib.patch_estimator_fit()
    if spark.conf.get(_REGISTERED, None):
        return
    # With this on, a @udf over a Parquet scan of a UDT column fails or hangs (Spark 4.2).
    spark.conf.set("spark.sql.execution.arrow.pythonUDF.columnarInput.enabled", "false")
    for name, value in _DEFAULTS.items():
        # The site or the user may have given a Parquet setting with the prefix for Hadoop's.
        if all(spark.conf.get(key, None) is None for key in (name, f"spark.hadoop.{name}")):
            spark.conf.set(name, value)
    ship.ship_package(spark)
    register_functions(spark)
    register_source(spark)
    spark.conf.set(_REGISTERED, "true")


def submitted() -> bool:
    """Tell whether spark-submit started this process, and so has already chosen the jars."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def can_have_delta() -> bool:
    """Tell whether a session that starts now would find Delta's jars."""
    try:
        versions.delta_package()
    except UserError:
        return False
    # `session` can still add the jars, unless spark-submit has already chosen them.
    if not submitted():
        return True
    SparkContext._ensure_initialized()
    return "delta-spark" in site.read_from_jvm(SparkContext._jvm).get(site.PACKAGES, "")


def is_spark_connect(spark: SparkSession) -> bool:
    """Tell whether a session is a client of a Spark Connect server, with no JVM of its own."""
    return type(spark).__module__.startswith("pyspark.sql.connect")


def is_local(spark: SparkSession) -> bool:
    """Tell whether the session's tasks run on this machine, and so see its files."""
    return not is_spark_connect(spark) and is_local_master(spark.conf.get("spark.master") or "")


def cores(spark: SparkSession) -> int:
    """Return the number of tasks that run at once."""
    if not is_spark_connect(spark):
        return spark.sparkContext.defaultParallelism
    # Spark Connect has no setting that says, but by default a range gets a partition for each.
    tasks = spark.range(100_000).select(F.spark_partition_id().alias("task"))
    return tasks.agg(F.max("task")).collect()[0][0] + 1


def _start(
    master: str | None, user_settings: dict[str, str], delta: bool, stores: list[str], hive: bool
) -> SparkSession:
    """Start a session in two steps, since only a running JVM can tell all of the site's settings.

    The JVM is launched with what cannot change later. The rest is then merged with what it reports.
    """
    if master:
        user_settings = user_settings | {"spark.master": master}
    jar_settings = _jar_settings(delta, stores)
    _launch_jvm(jar_settings, user_settings, needs_gcs="gcs" in stores)
    site_settings = site.read_from_jvm(SparkContext._jvm)
    configured = site_settings | user_settings
    ours = jar_settings | connectors.executor_settings(stores, configured)
    ours |= connectors.hadoop_settings(stores, configured)
    ours |= telemetry.executor_settings()
    if delta:
        ours |= _DELTA_SETTINGS
    if hive:
        ours[CATALOG_SETTING] = "hive"
    master = configured.get("spark.master", "local")
    # This includes `local-cluster`. On a real cluster, the executors' Python may lie elsewhere.
    if master.startswith("local"):
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    if is_local_master(master):
        # By default, a task that runs out of memory ends the JVM with no message.
        ours["spark.executor.killOnFatalError.depth"] = "0"
    settings = site.merge_settings(ours, site_settings, user_settings)
    interrupt_handler = signal.getsignal(signal.SIGINT)
    spark = SparkSession.Builder().config(map=settings).getOrCreate()
    # pyspark installs its own handler for Ctrl-C, even over one that the program had chosen.
    is_programs_own = interrupt_handler not in (signal.default_int_handler, None)
    if is_programs_own and signal.getsignal(signal.SIGINT) is not interrupt_handler:
        signal.signal(signal.SIGINT, interrupt_handler)
    return spark


def _launch_jvm(
    jar_settings: dict[str, str], user_settings: dict[str, str], needs_gcs: bool
) -> None:
    if submitted():  # spark-submit has launched it, so only connect to it.
        SparkContext._ensure_initialized()
        return
    if needs_gcs and (jar := gcs_jar.fetch(site.read_before_launch() | user_settings)):
        jar_settings = jar_settings | {site.JARS: jar}
    jvm.launch(jar_settings, user_settings)


def _check_metastore(spark: SparkSession) -> None:
    """Report a metastore that cannot be opened.

    Otherwise `register` would try it again for each of its functions, and hide the cause.
    """
    try:
        spark.catalog.databaseExists("default")
    except AnalysisException as error:
        cause = str(error).splitlines()[0]  # A stack trace of the JVM may follow this line.
        raise UserError(
            f"cannot open the Hive metastore: {cause}. Check hive-site.xml. "
            "With none, it is metastore_db in this folder, which one process at a time can use."
        ) from None


def _reuse(
    spark: SparkSession, master: str | None, settings: dict[str, str], delta: bool
) -> SparkSession:
    """Return the running session with these settings, or refuse what it cannot be given now."""
    current = spark.conf.get("spark.master", None)
    if master and master != current:
        raise UserError(f"a session is running on {current}, not {master}. Stop it first.")
    if delta and "Delta" not in (spark.conf.get("spark.sql.extensions", None) or ""):
        raise UserError(
            "a session without Delta is running, and jars cannot be added to it. "
            "Restart Python and call session(delta=True) first."
        )
    if not settings:
        return spark
    return SparkSession.Builder().config(map=dict(settings)).getOrCreate()


def _jar_settings(delta: bool, stores: list[str]) -> dict[str, str]:
    """Return the settings that make Spark fetch the packages for Delta and these stores."""
    settings = {}
    packages = []
    if delta:
        packages.append(versions.delta_package())
        settings[site.EXCLUDES] = _DELTA_EXCLUDES
    packages += connectors.packages(stores)
    if packages:
        settings[site.PACKAGES] = ",".join(packages)
    return settings
