"""Start a Spark session, or prepare one that the user made."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyspark
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from spark_ext import files, ship
from spark_ext.errors import UserError, require
from spark_ext.functions._sql import register_functions
from spark_ext.rikai.source import register_source

HADOOP_AWS = "org.apache.hadoop:hadoop-aws:3.5.0"  # must equal the Hadoop inside pyspark
_IVY = "~/.ivy2.5.2"  # where Spark keeps the jars that it fetches
_REGISTERED = "spark.ndspark.registered"
_LISTS = ("spark.jars.packages", "spark.jars.excludes", "spark.sql.extensions")
_DELTA_EXTENSION = "io.delta.sql.DeltaSparkSessionExtension"

# Delta's own copies of what Spark already has. They would be sent to every executor, unused.
_IN_SPARK = (
    "org.apache.hadoop:hadoop-client-api,org.apache.hadoop:hadoop-client-runtime,"
    "org.apache.parquet:parquet-hadoop,org.apache.logging.log4j:log4j-slf4j2-impl"
)

# Parquet's are set on the session, so that they reach the files that UPDATE and MERGE rewrite.
_DEFAULTS = {
    # The writer checks its buffers every 100 rows by default, which exhausts the heap on big cells.
    "parquet.page.size.row.check.min": "1",
    "parquet.page.size.row.check.max": "8",
    # Small row groups bound a scan's batches, and let a loader mix many groups in little memory.
    "parquet.block.size": str(8 * 2**20),
    "parquet.statistics.truncate.length": "64",
    # Through Arrow, toPandas stacks a list of arrays: it changes dtypes, and fails on ragged ones.
    "spark.sql.execution.arrow.pyspark.enabled": "false",
}


def session(
    master: str | None = None,
    conf: Mapping[str, Any] | None = None,
    *,
    delta: bool = False,
    s3: bool = False,
) -> SparkSession:
    """Return a session that is ready for ndspark's types, starting one unless one is running.

    `master` is a Spark master or an `sc://` address. By default it is spark-submit's, or else
    all local cores. `delta` and `s3` add the jars and settings for those.
    """
    settings = {name: str(value) for name, value in (conf or {}).items()}
    configured = settings.pop("spark.master", None)
    master = master or configured or os.environ.get("SPARK_REMOTE")
    running = SparkSession.getActiveSession()
    if master and master.startswith("sc://"):
        spark = SparkSession.Builder().remote(master).config(map=dict(settings)).getOrCreate()
    elif running:
        spark = _reuse(running, master, settings, delta)
    else:
        for needs in (_delta_settings() if delta else {}, _s3_settings() if s3 else {}):
            settings = _merged(needs, settings)
        spark = _start(master, _merged(_executor_settings(), settings))
    register(spark)
    return spark


def register(spark: SparkSession) -> None:
    """Prepare a session: apply settings, ship ndspark, and add its SQL functions and "rikai"."""
    if spark.conf.get(_REGISTERED, None):
        return
    # With this on, a @udf over a Parquet scan of a UDT column fails or hangs (Spark 4.2).
    spark.conf.set("spark.sql.execution.arrow.pythonUDF.columnarInput.enabled", "false")
    for name, value in _DEFAULTS.items():
        if spark.conf.get(name, None) is None:
            spark.conf.set(name, value)
    ship.ship_package(spark)
    register_functions(spark)
    register_source(spark)
    spark.conf.set(_REGISTERED, "true")


def submitted() -> bool:
    """Tell whether spark-submit started this process, and so has already chosen the jars."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def is_local_master(master: str) -> bool:
    return master.partition("[")[0] == "local"


def is_local(spark: SparkSession) -> bool:
    """Tell whether the session's tasks run on this machine, and so see its files."""
    connected = type(spark).__module__.startswith("pyspark.sql.connect")
    return not connected and is_local_master(spark.conf.get("spark.master") or "")


def delta_package() -> str:
    require("delta", "delta")
    spark_line = ".".join(pyspark.__version__.split(".")[:2])
    return f"io.delta:delta-spark_{spark_line}_2.13:{version('delta-spark')}"


def _start(master: str | None, settings: dict[str, Any]) -> SparkSession:
    builder = SparkSession.Builder().config(map=settings)
    if master:
        builder.master(master)
    if submitted():
        master = master or launch_gateway().jvm.System.getProperty("spark.master")
    else:
        _check_java()
    if not master or master.startswith("local"):  # a cluster's Python may lie elsewhere
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        if not submitted() and "spark.driver.host" not in settings:
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")  # nobody else needs to call
    packages = settings.get("spark.jars.packages")
    if submitted() or not packages:
        return builder.getOrCreate()
    with _fetching(packages, settings.get("spark.jars.ivy", _IVY)):
        try:
            return builder.getOrCreate()
        except PySparkRuntimeError as error:
            if error.getCondition() != "JAVA_GATEWAY_EXITED":
                raise
            raise UserError(
                f"Spark did not start, and its output says why. It had to fetch {packages} from "
                "Maven Central: for a mirror, set spark.jars.repositories."
            ) from None


@contextmanager
def _fetching(packages: str, ivy: str) -> Iterator[None]:
    """Let one process at a time download jars: two at once spoil each other's files."""
    home = Path(ivy).expanduser()
    names = ("{}_{}-{}.jar".format(*p.split(":")) for p in packages.split(",") if p.count(":") == 2)
    if all((home / "jars" / name).exists() for name in names):
        yield
        return
    home.mkdir(parents=True, exist_ok=True)
    with files.locked(home):
        yield


def _reuse(
    spark: SparkSession, master: str | None, settings: dict[str, str], delta: bool
) -> SparkSession:
    current = spark.conf.get("spark.master", None)
    if master and master != current:
        raise UserError(f"a session is running on {current}, not {master}. Stop it first.")
    if delta and "Delta" not in (spark.conf.get("spark.sql.extensions", None) or ""):
        raise UserError(
            "a session without Delta is running, and jars cannot be added to it. "
            "Restart Python and call session(delta=True) first."
        )
    return SparkSession.Builder().config(map=dict(settings)).getOrCreate() if settings else spark


def _check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    if java is None:
        where = f"in JAVA_HOME ({home})" if home else "on the PATH"
        raise UserError(f"Spark needs Java 17 or later, and there is no java {where}.")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    found = re.search(r'version "(?:1\.)?(\d+)', banner)
    if not found or int(found[1]) < 17:
        what = f"is Java {found[1]}" if found else "does not run"
        raise UserError(f"Spark needs Java 17 or later, and {java} {what}.")


def _merged(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, Any]:
    """Let the user's settings win, but join those that are lists."""
    joined = {k: f"{ours[k]},{theirs[k]}" for k in _LISTS if k in ours and k in theirs}
    return ours | theirs | joined


def _delta_settings() -> dict[str, str]:
    return {
        "spark.jars.packages": delta_package(),
        "spark.jars.excludes": _IN_SPARK,
        "spark.sql.extensions": _DELTA_EXTENSION,
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    }


def _s3_settings() -> dict[str, str]:
    """Point hadoop-aws at the endpoint and region that pyarrow uses. It finds the keys itself."""
    settings = {
        "spark.jars.packages": HADOOP_AWS,
        "spark.hadoop.fs.s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem",
        "spark.hadoop.fs.s3a.endpoint.region": files.s3_region(),
        "spark.hadoop.fs.s3a.aws.credentials.provider": (
            "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider"
        ),
    }
    if endpoint := files.s3_endpoint():
        settings["spark.hadoop.fs.s3a.endpoint"] = endpoint
        settings["spark.hadoop.fs.s3a.path.style.access"] = "true"
    return settings


def _executor_settings() -> dict[str, str]:
    """Give executors the driver's AWS variables, and hide them from Spark's UI and logs."""
    settings = {f"spark.executorEnv.{name}": v for name, v in files.aws_settings().items()}
    return settings | {"spark.redaction.regex": "(?i)secret|password|token|access[._]?key"}
