"""Spark writes and reads on the emulators, through Hadoop's connectors, and how those are set up.

Signing in to the real services is tested only as far as the settings go.
"""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from ndspark.ml.data import Reader
from ndspark.spark_ext import UserError, files, read_table, versions
from ndspark.spark_ext.spark import connectors, gcs_jar
from tests.emulators import KEY
from tests.ml.data.tables import ids_of, numbered

ACCOUNT, GS = "spark.hadoop.fs.azure.account.", "spark.hadoop.fs.gs."
PROGRAM = """
import json, sys
import ndspark as nd
from ndspark.jobs.options import start_spark

tables = sys.argv[1:]
spark = start_spark("local[1]", *tables)
facts = {"shown": str(spark.sql("SET").collect())}
for table in tables:
    rows = spark.range(4, numPartitions=1).selectExpr("id", "id % 2 AS k")
    keys = ["k"] if table.startswith("gs") else []  # the connector cannot commit those on Azurite
    nd.write_table(rows.where("id < 2"), table, partition_by=keys)
    nd.write_table(rows.where("id = 3"), table, mode="append")
    facts[table] = sorted(nd.read_table(spark, table).collect())
json.dump(facts, open("facts.json", "w"))
"""


def test_spark_writes_appends_and_reads(gcs, azure, tmp_path):
    tables = [gcs.uri() + "/t"]
    if versions.SPARK > (4, 0):  # that one's connector speaks only DFS, and Azurite only Blob
        tables.append(azure.uri() + "/t")
    command = [sys.executable, "-c", PROGRAM, *tables]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    facts = json.loads((tmp_path / "facts.json").read_text())
    for table in tables:
        assert facts[table] == [[0, 0], [1, 1], [3, 1]]
        assert sorted(ids_of(Reader(table))) == [0, 1, 3]
        assert {n for n in files.children(table) if n[0] in "._"} <= {"_SUCCESS", "_ndspark.json"}
    assert "AZURE_STORAGE_KEY" in facts["shown"] and KEY not in facts["shown"]


@pytest.mark.parametrize("name", ["gcs", "azure"])
def test_a_missing_jar_is_named(spark, request, name):
    table = numbered(request.getfixturevalue(name).uri(), [1])
    with pytest.raises(UserError, match=rf"session\({name}=True\)"):
        read_table(spark, table)


def test_each_location_asks_for_its_own_connector():
    assert connectors.needed("/t", Path("gs"), "hdfs://node/t", "table:a.b") == {}
    assert connectors.needed("s3a://b/t", "gs://b/t") == {"s3": True, "gcs": True}


def test_googles_credentials_give_way(monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/of/the/driver.json")
    ours = connectors.hadoop_settings(["gcs"], {})
    assert ours[GS + "auth.type"] == "APPLICATION_DEFAULT" and GS + "storage.root.url" not in ours
    sites = {GS + "auth.service.account.json.keyfile": "/of/the/site.json"}
    assert GS + "auth.type" not in connectors.hadoop_settings(["gcs"], sites)
    assert "driver.json" not in str(connectors.executor_settings(["gcs"], {}))


@pytest.mark.parametrize(
    ("variable", "kind", "expected"),
    [
        ("AZURE_UNUSED", "Msi", {}),
        ("AZURE_FEDERATED_TOKEN_FILE", "WorkloadIdentity", {"token.file": "hush"}),
        (
            "AZURE_CLIENT_SECRET",
            "ClientCreds",
            {
                "client.secret": "${env.AZURE_CLIENT_SECRET}",
                "client.endpoint": "https://login.microsoftonline.com/tenant/oauth2/token",
            },
        ),
    ],
)
def test_azures_credentials(monkeypatch, variable, kind, expected):
    """The key is for its own account, and the identity for the others."""
    monkeypatch.delenv("AZURE_STORAGE_SERVICE_ENDPOINT")
    for name, value in {"AZURE_TENANT_ID": "tenant", "AZURE_CLIENT_ID": "me"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv(variable, "hush")
    ours = connectors.hadoop_settings(["azure"], {})
    expected = expected | {"client.id": "me", "msi.tenant": "tenant"}
    assert {name.partition(".oauth2.")[2]: ours[name] for name in ours if ".oauth2." in name} == (
        expected
    )
    assert ours[ACCOUNT + "oauth.provider.type"].endswith(f".oauth2.{kind}TokenProvider")
    assert ours[ACCOUNT + "auth.type"] == "OAuth"
    assert ours[ACCOUNT + "auth.type.dummy.dfs.core.windows.net"] == "SharedKey"
    assert (
        connectors.hadoop_settings(["azure"], {ACCOUNT + "key.own.dfs.core.windows.net": "x"}) == {}
    )
    given = connectors.executor_settings([], {"spark.executorEnv.AZURE_CLIENT_ID": "sites"})
    assert "spark.executorEnv.AZURE_TENANT_ID" not in given


def test_googles_jar_is_checked_and_kept(tmp_path, monkeypatch):
    def repository(name, data):
        folder = tmp_path / name / "com/google/cloud/bigdataoss/gcs-connector/4.0.4"
        files.write_bytes(folder / gcs_jar.NAME, data)
        return (tmp_path / name).as_uri()

    monkeypatch.setattr(gcs_jar, "_SHA256", hashlib.sha256(b"jar").hexdigest())
    monkeypatch.setattr(gcs_jar, "_CENTRAL", repository("central", b"cut short"))
    known = {"spark.jars.ivy": str(tmp_path / "ivy")}
    assert gcs_jar.fetch(known | {"spark.jars": "/opt/gcs-connector.jar"}) == ""
    with pytest.raises(UserError, match="another checksum"):
        gcs_jar.fetch(known)
    mirrors = f"{(tmp_path / 'absent').as_uri()}, {repository('mirror', b'jar')}/"
    path = gcs_jar.fetch(known | {"spark.jars.repositories": mirrors})
    assert files.read_bytes(path) == b"jar" and gcs_jar.fetch(known) == path
