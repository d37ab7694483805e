"""Fixtures for every test: one Spark session, and the command line run in this process."""

import json
import os
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest

from tests import emulators
from tests.s3_server import KEYS, s3_server

# No test may reach a real store: until the `s3` fixture runs, the endpoint is a closed port.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(KEYS, AWS_ENDPOINT_URL="http://127.0.0.1:1")
emulators.keep_from_real_stores()
# Nor may one reach a real MLflow server. By default MLflow uses a file in the working folder.
for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
    del os.environ[name]
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
# Tests are short, so the JVM's optimising compiler costs more than it saves.
os.environ["SPARK_SUBMIT_OPTS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
# `make test` saves Spark's classes in an archive, which halves the time that a JVM takes to start.
# A JVM with other jars goes without it, and must not say so in a job's output.
CLASS_ARCHIVE = Path(sys.prefix, "spark-classes.jsa")
if CLASS_ARCHIVE.exists():
    os.environ["SPARK_SUBMIT_OPTS"] += f" -XX:SharedArchiveFile={CLASS_ARCHIVE} -Xlog:disable"

# Delta has no jar for Spark 4.3, so `make test SPARK=4.3` goes without.
HAS_DELTA = not version("pyspark").startswith("4.3.")
NEEDS_DELTA = pytest.mark.skipif(not HAS_DELTA, reason="this Spark has no Delta")
DELTA_FORMAT = pytest.param("delta", marks=NEEDS_DELTA)
collect_ignore = [] if HAS_DELTA else ["spark_ext/storage/test_delta.py"]

SMALL_JOBS = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "OFF",
    "spark.sql.shuffle.partitions": "2",
    "spark.databricks.delta.snapshotPartitions": "1",
}


@pytest.fixture(scope="session", autouse=True)
def exports(tmp_path_factory):
    """Keep exports out of the user's cache, where an old one would hide a fault."""
    os.environ["NDSPARK_CACHE"] = str(tmp_path_factory.mktemp("exports"))


@pytest.fixture(scope="session")
def spark():
    from ndspark.spark_ext import session

    spark = session("local[2]", SMALL_JOBS, delta=HAS_DELTA)
    yield spark
    spark.stop()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real S3 server. The `spark` fixture has no S3 jars: tests/cluster joins the two."""
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    with emulators.gcs_server(tmp_path_factory.mktemp("gcs")) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    with emulators.azure_server(tmp_path_factory.mktemp("azure")) as bucket:
        yield bucket


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run `ndspark ARGUMENTS`. A job that uses Spark needs the `spark` fixture as well."""
    from ndspark.jobs.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
