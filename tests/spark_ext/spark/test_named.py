"""Tables in the catalog. Plain Spark is the oracle for what was stored."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from pyspark.sql import Row
from pyspark.sql import functions as F

import ndspark as nd
from ndspark.spark_ext import files
from ndspark.spark_ext.spark import named
from tests.conftest import NEEDS_DELTA, SMALL_JOBS
from tests.servers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:this session has no metastore")


@pytest.fixture
def db(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = f"db_{uuid.uuid4().hex[:8]}"
    spark.sql(f"CREATE SCHEMA {name} LOCATION '{tmp_path}/ware house'")
    yield name
    spark.sql(f"DROP SCHEMA {name} CASCADE")


def rows(spark, *ids):
    made = [Row(id=i, x=nd.array([i, 1], "int16"), k=f"k{i % 2}") for i in ids]
    return spark.createDataFrame(made).coalesce(1)


def ids(spark, uri, **options):
    found = nd.read_table(spark, uri, **options).collect()
    for row in found:
        np.testing.assert_array_equal(row.x, np.int16([row.id, 1]), strict=True)
    return sorted(row.id for row in found)


def failing(spark):
    return rows(spark, 9).withColumn("id", F.raise_error(F.col("k")).cast("long"))


def test_parquet_is_appended_to_and_replaced_from_itself_but_not_by_a_failure(spark, db):
    uri = f"table:spark_catalog.{db}.t"
    with pytest.warns(UserWarning, match="will end with it"):
        nd.write_table(rows(spark, 0, 1), uri, partition_by=["k"])
    nd.write_table(rows(spark, 2).select("k", "x", "id"), uri, mode="append")
    with pytest.raises(Exception, match="k1"):
        nd.write_table(failing(spark), uri, mode="overwrite")
    nd.write_table(nd.read_table(spark, uri).where("id > 0"), uri, mode="overwrite")
    assert ids(spark, f"table:{db}.T") == [1, 2]
    assert [table.name for table in spark.catalog.listTables(db) if table.namespace] == ["t"]
    assert os.listdir("ware house") == ["t"]
    spark.sql(f"ALTER TABLE {db}.t DROP PARTITION (k='k0')")
    spark.sql(f"ALTER TABLE {db}.t ADD COLUMNS (Provider int)")
    assert nd.read_table(spark, uri).drop("x").collect() == [Row(id=1, Provider=None, k="k1")]


@NEEDS_DELTA
def test_delta_merges_and_keeps_its_versions(spark, db):
    uri = f"table:{db}.t"
    nd.write_table(rows(spark, 0), uri, format="delta")
    nd.write_table(rows(spark, 0, 1), uri, mode="merge", on=["id"])
    nd.write_table(rows(spark, 2), uri, mode="append")
    nd.write_table(nd.read_table(spark, uri).where("id > 0").drop("k"), uri, mode="overwrite")
    assert (ids(spark, uri), ids(spark, uri, version=1)) == ([1, 2], [0, 1])
    with pytest.raises(nd.UserError, match="versions up to 3, and no 4"):
        nd.read_table(spark, uri, version=4)


def test_sparks_own_tables_open_and_an_external_one_stays_where_it_is(spark, db, tmp_path):
    uri, folder = f"table:{db}.t", tmp_path / "outside"
    rows(spark, 0).write.bucketBy(2, "id").saveAsTable(f"{db}.t", path=str(folder))
    nd.write_table(rows(spark, 1), uri, mode="append")
    assert ids(spark, uri) == ids(spark, folder) == [0, 1]
    nd.write_table(nd.read_table(spark, uri).where("id = 1"), uri, mode="overwrite")
    spark.sql(f"CREATE VIEW {db}.v AS SELECT * FROM {db}.t")
    assert ids(spark, f"table:{db}.v") == ids(spark, folder) == [1]
    (folder / "notes.txt").touch()
    with pytest.raises(nd.UserError, match=r"it holds notes\.txt"):
        nd.write_table(rows(spark, 2), uri, mode="overwrite")


@NEEDS_DELTA
def test_delta_keeps_the_order_of_its_partitions_and_its_clustering(spark, db):
    df = spark.sql("SELECT 1 a, 2 b, 3 c")
    nd.write_table(df, f"table:{db}.p", format="delta", partition_by=["b", "a"])
    nd.write_table(df, f"table:{db}.p", mode="append")
    assert len(list(Path("ware house/p").glob("b=2/a=1/*.parquet"))) == 2
    spark.sql(f"CREATE TABLE {db}.c (a int, b int, c int) USING delta CLUSTER BY (c, a)")
    nd.write_table(df, f"table:{db}.c", mode="overwrite")
    assert spark.sql(f"DESCRIBE DETAIL {db}.c").first().clusteringColumns == ["c", "a"]
    with pytest.warns(UserWarning, match="no longer clustered"):
        nd.write_table(df.drop("c"), f"table:{db}.c", mode="overwrite")


def test_timestamp_partitions_are_the_same_in_any_zone(spark, db, tmp_path):
    own, uri = spark.newSession(), f"table:{db}.t"
    own.conf.set("spark.sql.session.timeZone", "America/New_York")
    seconds = [1_730_611_800, 1_730_615_400]  # both are 01:30 there
    df = own.range(seconds[0], seconds[1] + 1, 3600, 1)
    df = df.select("id", F.timestamp_seconds("id").alias("t"), F.lit(b"blob").alias("b"))
    df.limit(1).write.saveAsTable(f"{db}.t", path=str(tmp_path / "outside"))
    own.conf.set("spark.sql.sources.partitionOverwriteMode", "dynamic")
    with pytest.raises(nd.UserError, match="is dynamic"):
        nd.write_table(df, uri, mode="overwrite", partition_by=["t"])
    own.conf.unset("spark.sql.sources.partitionOverwriteMode")
    nd.write_table(df, uri, mode="overwrite", partition_by=["t"])
    nd.write_table(df, uri, mode="append")
    nd.write_table(df, f"table:{db}.new", partition_by=["t"])
    own.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    for name, copies in (("t", 2), ("new", 1)):
        found = own.table(f"{db}.{name}").select("id", F.unix_seconds("t")).collect()
        assert sorted(found) == sorted([(second, second) for second in seconds] * copies)
    footers = map(pq.read_metadata, Path("outside").rglob("*.parquet"))
    assert {footer.row_group(0).column(1).compression for footer in footers} == {"UNCOMPRESSED"}


def test_an_overwrite_spares_a_table_in_its_schemas_own_folder(spark, db):
    rows(spark, 0).write.saveAsTable(f"{db}.t", path=os.path.abspath("ware house"))
    with pytest.raises(nd.UserError, match="holds that of its schema"):
        nd.write_table(rows(spark, 1), f"table:{db}.t", mode="overwrite")
    assert ids(spark, f"table:{db}.t") == [0]


def test_another_catalog_is_read_and_appended_to(spark, tmp_path):
    own, plugin = spark.newSession(), "org.apache.spark.sql.execution.datasources.v2.jdbc"
    spark._jvm.System.setProperty("derby.stream.error.file", str(tmp_path / "derby.log"))
    own.conf.set("spark.sql.catalog.other", f"{plugin}.JDBCTableCatalog")
    own.conf.set("spark.sql.catalog.other.url", "jdbc:derby:memory:other;create=true")
    own.sql("CREATE TABLE other.APP.T (a int, b int)")
    nd.write_table(own.sql("SELECT 2 b, 1 a"), "table:other.APP.T", mode="append")
    assert nd.read_table(own, "table:other.APP.T").collect() == [Row(a=1, b=2)]
    own.conf.set("spark.sql.catalog.ice", "org.apache.iceberg.spark.SparkCatalog")
    with pytest.raises(
        nd.UserError, match=r"Cannot (find catalog|load catalog .*) plugin.*iceberg"
    ):
        nd.read_table(own, "table:ice.a.b")


def test_a_class_that_the_catalog_names_is_not_imported(spark, db, monkeypatch):
    Path("named_by_a_table.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(".")
    rows(spark, 0).write.parquet(folder := os.path.abspath("files"))
    schema = rows(spark, 0).schema.json().replace("spark_ext.", "named_by_a_table.")
    parsed = spark._jvm.org.apache.spark.sql.types.DataType.fromJson(schema)
    spark._jsparkSession.catalog().createTable(f"{db}.t", "parquet", parsed, {"path": folder})
    assert nd.read_table(spark, f"table:{db}.t").first().x.dtype == "int16"


def test_mistakes_are_refused_by_name(spark, db):
    df = rows(spark, 0)
    spark.sql(f"CREATE TABLE {db}.orc (id long, x string, k string) USING orc")
    spark.sql(f"CREATE VIEW {db}.v AS SELECT 1 id")
    files.write_bytes("ware house/taken/notes.txt", b"")
    for name, options, message in [
        (f"{db}.orc", {}, "already exists"),
        (f"{db}.orc", {"mode": "append"}, "'x' is ndarray in the new rows and string"),
        (f"{db}.orc", {"mode": "overwrite"}, "overwrites only Parquet and Delta"),
        (f"{db}.orc", {"mode": "append", "format": "delta"}, "orc table, not delta"),
        (f"{db}.orc", {"mode": "merge", "on": ["id"]}, "needs a Delta table"),
        (f"{db}.v", {"mode": "overwrite"}, "is a view"),
        (f"{db}.taken", {}, "remove the existing location"),
        ("delta.`/a/b`", {}, "Give the path alone: /a/b"),
        ("nowhere.t", {}, "no schema nowhere"),
        ("no.such.t", {}, r"no\W+such"),
        (f"{db}.`a b`", {}, "not a valid name"),
        (f"{db}.t; DROP TABLE orc", {}, "names no table"),
        ("", {}, "names no table"),
    ]:
        with pytest.raises(nd.UserError, match=message):
            nd.write_table(df, f"table:{name}", **options)
    with pytest.raises(nd.UserError, match=r"has no table:\w+\.t\. .*hive=True"):
        nd.read_table(spark, f"table:{db}.t")
    with pytest.raises(nd.UserError, match="is orc, which has no versions"):
        nd.read_table(spark, f"table:{db}.orc", version=0)
    assert named.parse("table:a-b.`c.``d`") == ("a-b", "c.`d")


def test_a_name_without_the_prefix_is_refused_if_it_could_be_the_catalogs(spark, db):
    name = f"spark_catalog.{db}.t"
    with pytest.raises(nd.UserError, match=f"read 'table:{name}'"):
        nd.read_table(spark, name)
    with pytest.raises(nd.UserError, match=f"Write to 'table:{name}' or to './{name}'"):
        nd.write_table(spark.range(1), name)
    nd.write_table(spark.range(1), f"./{name}")
    nd.write_table(spark.range(1), name, mode="append")  # The folder now settles it.
    assert Path(name).is_dir() and not spark.catalog.tableExists(name)
    nd.write_table(spark.range(1), "a.b.c")
    assert not named.looks_like_catalog_name(spark, f"./{db}.t")


def test_every_job_takes_a_name(spark, db, cli):
    x = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
    np.savez("rows.npz", x=x, label=x.argmin(1))
    graph = (
        "m (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {-1, 0, 0, -1}> {y = MatMul(x, w)}"
    )
    onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + graph), "m.onnx")
    data, out = f"table:{db}.rows", f"table:{db}.out"
    assert cli("ingest", "rows.npz", data, "--id", "id", "--json").json["rows"] == 40
    assert cli("inspect", data, "--json").json["columns"][1]["sampled"] == [
        {"dtype": "float32", "shape": [2]}
    ]
    predict = ["predict", "m.onnx", "--data", data, "--json", "--out"]
    assert cli(*predict, out, "--where", "id < 30").json["rows"] == 30
    assert cli(*predict, out, "--key", "id").json["added"] == 10
    assert cli("ingest", out, "copy", "--json").json["rows"] == 40
    found = sorted(nd.read_table(spark, "copy").select("id", "y").collect())
    np.testing.assert_array_equal([row.y for row in found], -x)
    for same in (f"table:spark_catalog.{db}.ROWS", "ware house/rows"):
        assert "are one table" in cli(*predict, same, "--overwrite").err
    spark.sql(f"CREATE VIEW {db}.v AS SELECT id, x FROM {db}.out")
    viewed = cli("predict", "m.onnx", "--data", f"table:{db}.v", "--out", out, "--overwrite")
    assert "reads the files of --out" in viewed.err
    judged = ["--data", data, "--label", "label", "--json"]
    assert cli("evaluate", "m.onnx", *judged).json["accuracy"] == 1
    assert cli("compare", "m.onnx", "m.onnx", *judged).json["source"].endswith(f"{db}.rows")
    assert cli("compress", "m.onnx", *judged, "--int8", "--out", "small.onnx").json
    assert "expected a path" in cli("compress", "m.onnx", "--int8", "--out", out).err


NEXT_SESSION = """
import contextlib, json, sys
import ndspark as nd

hasty = {"spark.hadoop.hive.hmshandler.retry.interval": "1ms"}
spark = nd.session("local[1]", json.loads(sys.argv[1]) | hasty, hive=True)
name = "table:spark_catalog.default.t"
nd.write_table(nd.read_table(spark, name).where("id > 0"), name, mode="overwrite")
alike = spark.sql("SELECT * FROM VALUES (1, 'a'), (2, 'a ') t(id, k)")  # to the metastore's Derby
with contextlib.suppress(nd.UserError):
    nd.write_table(alike, "table:half", partition_by=["k"])
rows = {row.id: row.x.tolist() for row in nd.read_table(spark, name).collect()}
json.dump([rows, [table.name for table in spark.catalog.listTables()]], open("found.json", "w"))
"""


def test_a_hive_metastore_keeps_a_jobs_table_for_the_next_session(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.arange(6).reshape(3, 2))
    job = [ROOT / "jobs" / "submit.py", "ingest", "rows.npz", "table:default.t", "--id", "id"]
    for arguments in (job, ["-c", NEXT_SESSION, json.dumps(SMALL_JOBS)]):
        # Reading the pipes to their end waits for the JVM, which holds the metastore until then.
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
    found = json.loads((tmp_path / "found.json").read_text())
    assert found == [{"1": [2, 3], "2": [4, 5]}, ["t"]]
