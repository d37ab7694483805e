"""Every job on a standalone cluster with S3 gives what it gives on local cores and local files."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ndspark.ml.data import Reader
from ndspark.spark_ext import files
from tests.cluster import work
from tests.cluster.standalone import job, kill_executor, other_process, standalone, start_session
from tests.conftest import HAS_DELTA, SMALL_JOBS
from tests.s3_server import KEYS
from tests.servers import ROOT, free_ports, wait_for

EXECUTORS = {
    "spark.executor.cores": 1,
    "spark.executor.extraJavaOptions": os.environ["SPARK_SUBMIT_OPTS"],
    "spark.executor.memory": "1g",
}
AS_DELTA = "--format=delta" if HAS_DELTA else "--format=parquet"
COMPRESS = ["--label", "label", "--keep", 0.4]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with standalone(tmp_path_factory.mktemp("cluster")) as cluster:
        work.make_inputs(cluster.private)
        yield cluster


@pytest.fixture(scope="module")
def local(spark, cluster):
    """What a clean run on local cores gives."""
    here = cluster.private
    job("ingest", here / "rows.npz", here / "rows")
    on_rows = [here / "model.onnx", "--data", here / "rows"]
    job("predict", *on_rows, "--out", here / "scored")
    return {
        "compress": job("compress", *on_rows, *COMPRESS, "--out", here / "small.onnx"),
        "evaluate": job("evaluate", *on_rows, "--label", "label"),
        "api": work.use_the_api(None, here, here / "rows"),
    }


def contents(table):
    batch = next(iter(Reader(table, batch_size=10_000)))
    order = np.argsort(batch["id"])
    return {name: values[order] for name, values in batch.items()}


def test_spark_submit_ships_the_package_and_the_model(cluster, local, tmp_path):
    """It comes first: the driver of the other tests takes the cluster's cores."""
    job("ingest", cluster.private / "rows.npz", tmp_path / "shared")  # as on a shared mount
    command = [Path(sys.executable).with_name("spark-submit"), "--master", cluster.master]
    for name, value in (SMALL_JOBS | EXECUTORS).items():
        command += ["--conf", f"{name}={value}"]
    command += [ROOT / "jobs" / "submit.py", "compress", "model.onnx", *COMPRESS, "--json"]
    command += ["--data", tmp_path / "shared", "--out", "submitted.onnx"]
    env = os.environ | {"PYSPARK_PYTHON": str(cluster.python)}
    env["PYSPARK_DRIVER_PYTHON"] = env["PYSPARK_PYTHON"]
    done = subprocess.run(
        list(map(str, command)), cwd=cluster.private, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert work.plan(json.loads(done.stdout)) == work.plan(local["compress"])
    assert cluster.state()["completedapps"]


@pytest.fixture(scope="module")
def connect_port():
    return free_ports(1)


@pytest.fixture(scope="module")
def driver(cluster, s3, connect_port):
    """A driver on the cluster, which serves Spark Connect too."""
    conf = SMALL_JOBS | EXECUTORS | {"spark.log.level": "WARN"}
    # Spark's fetch cache would give each executor three copies of the 700 MB of jars for S3.
    conf["spark.files.useFetchCache"] = "false"
    conf["spark.plugins"] = "org.apache.spark.sql.connect.SparkConnectPlugin"
    conf["spark.connect.grpc.binding.address"] = "127.0.0.1"
    conf["spark.connect.grpc.binding.port"] = connect_port
    # The driver is killed at the end, so its copies of the jars go where pytest removes them.
    variables = {"PYSPARK_PYTHON": cluster.python, "SPARK_LOCAL_DIRS": cluster.logs / "driver"}
    with other_process(cluster.logs / "driver.log", **variables) as submit:
        submit(start_session, cluster.master, conf, delta=HAS_DELTA, s3=True).result()
        yield submit


@pytest.fixture(scope="module")
def bucket(cluster, s3, driver):
    """A folder on S3 with the model, and the rows as a Parquet table."""
    uri = s3.uri()
    files.write_bytes(f"{uri}/model.onnx", (cluster.private / "model.onnx").read_bytes())
    driver(job, "ingest", cluster.private / "rows.npz", f"{uri}/rows").result()
    return uri


def test_the_jobs(cluster, local, driver, bucket):
    hadoop = bucket.replace("s3:", "s3a:")
    driver(job, "ingest", cluster.private / "rows.npz", f"{hadoop}/d", AS_DELTA).result()
    for name in ("rows", "d"):
        np.testing.assert_equal(contents(f"{bucket}/{name}"), contents(cluster.private / "rows"))

    on_rows = [f"{hadoop}/model.onnx", "--data", f"{bucket}/d"]
    metrics = driver(job, "evaluate", *on_rows, "--label", "label").result()
    assert metrics["accuracy"] == local["evaluate"]["accuracy"]
    driver(job, "predict", *on_rows, "--out", f"{hadoop}/scored", AS_DELTA).result()
    np.testing.assert_equal(contents(f"{bucket}/scored"), contents(cluster.private / "scored"))

    outputs = ["--out", f"{bucket}/small.onnx", "--report", f"{hadoop}/report.html"]
    outputs += ["--cache", f"{hadoop}/cache"]
    report = driver(job, "compress", *on_rows, *COMPRESS, *outputs).result()
    assert work.plan(report) == work.plan(local["compress"])
    small = (cluster.private / "small.onnx").read_bytes()
    assert files.read_bytes(f"{bucket}/small.onnx") == small
    assert b"Before and after" in files.read_bytes(f"{bucket}/report.html")
    assert files.walk(f"{bucket}/cache")


def test_images_on_s3(cluster, driver, bucket):
    for path in cluster.private.glob("pictures/*/*"):
        files.write_bytes(f"{bucket}/{path.relative_to(cluster.private)}", path.read_bytes())
    driver(job, "ingest", f"{bucket}/pictures", f"{bucket}/images").result()
    (batch,) = Reader(f"{bucket}/images")
    found = zip(batch["image"][:, 0, 0, 0], batch["label"], strict=True)
    assert sorted(found) == [(n, n % 2) for n in range(6)]


def test_the_python_api_over_spark_connect(cluster, local, bucket, connect_port):
    with other_process(cluster.logs / "client.log") as submit:
        address = f"sc://127.0.0.1:{connect_port}"
        found = submit(work.use_the_api, address, cluster.private, f"{bucket}/rows").result()
    assert found == local["api"]


@pytest.mark.parametrize("name", ["ingest", "predict", "compress"])
def test_an_executor_is_killed(cluster, local, driver, bucket, name):
    here, log = cluster.private, cluster.logs / "driver.log"
    for attempt in range(5):  # until the kill lands on a task that is running
        out = f"{bucket}/after-{name}-{attempt}"
        on_rows = [here / "model.onnx", "--data", f"{bucket}/rows", "--out", out]
        arguments = {"ingest": [here / "rows.npz", out], "predict": on_rows}
        start = log.stat().st_size
        cache = here / f"cache-{attempt}"
        running = driver(job, name, *arguments.get(name, [*on_rows, *COMPRESS, "--cache", cache]))
        if name == "compress":
            wait_for(lambda cache=cache: list(cache.glob("*.json")))  # measuring has begun
        while not running.done() and not (busy := cluster.busy_executors()):
            time.sleep(0.002)
        if not running.done():
            kill_executor(busy[0])
        result = running.result()
        if b"Lost task" in log.read_bytes()[start:]:
            break
        assert attempt < 4

    if name == "compress":
        assert work.plan(result) == work.plan(local["compress"])
        assert files.read_bytes(out) == (here / "small.onnx").read_bytes()
    else:
        clean = here / ("rows" if name == "ingest" else "scored")
        np.testing.assert_equal(contents(out), contents(clean))


def test_no_key_is_in_any_log_or_report(cluster, bucket):
    logs = [*cluster.logs.glob("*.log"), *cluster.logs.glob("*/work/*/*/std*")]
    assert len(logs) > 5
    texts = [log.read_bytes() for log in logs]
    names = [name for name, item in files.walk(bucket).items() if item.is_file]
    texts += [files.read_bytes(f"{bucket}/{name}") for name in names]
    for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert not any(KEYS[key].encode() in text for text in texts)
