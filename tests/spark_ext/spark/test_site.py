"""`session` adds to a site's settings. One session of its own also shows what memory does."""

import json
import os
import subprocess
import sys

import pytest

from ndspark.spark_ext.spark import connectors, site
from ndspark.spark_ext.stores import s3
from tests.conftest import NEEDS_DELTA, SMALL_JOBS

S3A = "spark.hadoop.fs.s3a."
PROGRAM = """
import json, sys
from pyspark.sql import functions as F
import ndspark as nd
from ndspark.spark_ext.errors import explain_spark_errors
from ndspark.spark_ext.spark import connectors, site

spark = nd.session(conf=json.loads(sys.argv[1]), delta=True)
facts = spark.conf.getAll | {"hadoop": site.read_from_jvm(spark._jvm)}
try:
    nd.write_table(spark.range(1).select(F.expr("repeat('x', id + 1e9)").alias("x")), "t")
except nd.UserError as error:
    facts["error"] = str(error)
facts["alive"] = spark.range(3).count()
spark.sparkContext._gateway.proc.kill()
spark.sparkContext._gateway.proc.wait()
try:
    with explain_spark_errors():
        spark.range(3).count()
except nd.UserError as error:
    facts["dead"] = str(error)
json.dump(facts, open("facts.json", "w"))
"""


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "spark-defaults.conf").write_text(
        "# spark.master spark://elsewhere\n"
        "spark.master local[1]\n"
        "spark.driver.memory=600m\n"
        "spark.sql.extensions com.example.Site\n"
        "spark.jars.excludes com.example:one,\\\n  com.example:two\n"
        "spark.redaction.regex Account.Key\n"
        "spark.executorEnv.AWS_ACCESS_KEY_ID sites-own\n"
        "spark.hadoop.parquet.block.size 12345678\n"
    )
    (folder / "core-site.xml").write_text(
        "<configuration><property><name>fs.s3a.aws.credentials.provider</name>"
        "<value>com.example.Provider</value></property></configuration>"
    )
    conf = json.dumps(SMALL_JOBS | {"spark.sql.extensions": "com.example.User"})
    variables = {"SPARK_CONF_DIR": str(folder), "PYSPARK_SUBMIT_ARGS": "--name own pyspark-shell"}
    command = [sys.executable, "-c", PROGRAM, conf]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, timeout=200)
    return json.loads((folder / "facts.json").read_text())


@NEEDS_DELTA
def test_a_sites_settings_stay(facts):
    assert facts["spark.sql.extensions"].split(",") == [
        "com.example.Site",
        "com.example.User",
        "io.delta.sql.DeltaSparkSessionExtension",
    ]
    assert facts["spark.redaction.regex"].startswith("(?:Account.Key)|(?:(?i)secret|")
    assert facts["spark.jars.excludes"].startswith("com.example:one,com.example:two,org.apache")
    assert "delta-spark" in facts["spark.jars"]
    assert (facts["spark.master"], facts["spark.driver.memory"]) == ("local[1]", "600m")
    assert facts["spark.executorEnv.AWS_ACCESS_KEY_ID"] == "sites-own"
    assert "spark.executorEnv.AWS_SECRET_ACCESS_KEY" not in facts
    assert "parquet.block.size" not in facts
    hadoop = {name: value for name, value in facts["hadoop"].items() if name.startswith(S3A)}
    assert hadoop == {S3A + "aws.credentials.provider": "com.example.Provider"}


@NEEDS_DELTA
def test_a_lack_of_memory_names_the_setting(facts):
    assert facts["error"].startswith("Spark ran out of memory. Raise spark.driver.memory")
    assert facts["alive"] == 3
    assert "JVM has stopped" in facts["dead"] and "spark.driver.memory" in facts["dead"]


def test_s3_settings_give_way(monkeypatch):
    own = {S3A + "aws.credentials.provider": "com.example.P", S3A + "endpoint.region": "eu-north-1"}
    given = site.merge_settings(connectors.hadoop_settings(["s3"], own), own, {})
    assert not own.keys() & given.keys()
    assert given[S3A + "endpoint"] == os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.setattr(s3, "region", lambda: None)
    assert S3A + "endpoint.region" not in connectors.hadoop_settings(
        ["s3"], {S3A + "endpoint": "store.example"}
    )


def test_the_region_of_a_profile(tmp_path, monkeypatch):
    config = "[default]\nregion = eu-west-1\n[profile lab]\ns3 =\n  a = b\nregion = ap-south-1\n"
    (tmp_path / "config").write_text(config)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert s3.region() == "us-east-1"  # the variable comes first
    monkeypatch.delenv("AWS_REGION")
    assert s3.region() == "eu-west-1"
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert connectors.hadoop_settings(["s3"], {})[S3A + "endpoint.region"] == "ap-south-1"
    assert connectors.executor_settings(["s3"], {})["spark.executorEnv.AWS_REGION"] == "ap-south-1"


def test_packages_are_joined_with_those_of_submit_args(monkeypatch):
    monkeypatch.setenv("PYSPARK_SUBMIT_ARGS", "--packages=a:b:1,c:d:1 --conf x=y=z pyspark-shell")
    found = site.read_before_launch()
    assert found["x"] == "y=z"
    assert site.merge_settings({site.PACKAGES: "c:d:2,e:f:2"}, found, {}) == {
        site.PACKAGES: "a:b:1,c:d:1,e:f:2"
    }
