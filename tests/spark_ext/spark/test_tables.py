import datetime
import json
import sys
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row
from pyspark.sql import functions as F

from ndspark.spark_ext import NDArrayType, UserError, array, read_table, write_table
from ndspark.spark_ext.spark import sessions
from ndspark.spark_ext.storage.catalog import open_table
from ndspark.spark_ext.storage.targets import check_target
from tests.conftest import DELTA_FORMAT, NEEDS_DELTA


def frame(spark, ids):
    rows = [Row(key=f"00{i % 2}", id=i, a=array([i, i], "f4")) for i in ids]
    return spark.createDataFrame(rows).coalesce(1)


def ids(spark, table):
    return sorted(row.id for row in read_table(spark, table).collect())


def write_with_schema(path, data_type):
    """Write one struct column, with Spark's record of its type set to `data_type`."""
    field = {"name": "v", "type": data_type, "nullable": True, "metadata": {}}
    recorded = json.dumps({"type": "struct", "fields": [field]})
    table = pa.table({"v": [{"x": 1}]})
    key = "org.apache.spark.sql.parquet.row.metadata"
    pq.write_table(table.replace_schema_metadata({key: recorded}), path)


def struct(**mark):
    metadata = {"ndspark": json.dumps(mark)} if mark else {}
    child = {"name": "x", "type": "long", "nullable": True, "metadata": metadata}
    return {"type": "struct", "fields": [child]}


def test_modes(spark, tmp_path):
    table = tmp_path / "t"
    write_table(frame(spark, [0, 1]), table, partition_by=["key"])
    with pytest.raises(UserError, match="already exists"):
        write_table(frame(spark, [9]), table)
    write_table(frame(spark, [2]).select("a", "id", "key"), table, mode="append")
    back = read_table(spark, table)
    assert back.columns == ["key", "id", "a"]
    assert sorted((row.id, row.key) for row in back.collect()) == [
        (0, "000"),
        (1, "001"),
        (2, "000"),
    ]

    write_table(back.where("id > 0"), table, mode="overwrite")  # from the table itself
    assert ids(spark, table) == [1, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["t"]


def test_partition_values_keep_their_types(spark, tmp_path):
    values = {"text": "a/b=é%20", "flag": True, "day": datetime.date(2020, 1, 2), "real": 1.5}
    rows = [Row(id=0, **values), Row(id=1, **dict.fromkeys(values))]
    write_table(spark.createDataFrame(rows), tmp_path / "t", partition_by=list(values))
    assert sorted(read_table(spark, tmp_path / "t").collect()) == rows
    partitions = [file.partition for file in open_table(tmp_path / "t").files]
    assert values in partitions
    assert dict.fromkeys(values) in partitions


@pytest.mark.parametrize("partition_by", [[], ["key"]])
def test_an_empty_table_keeps_its_schema(spark, tmp_path, partition_by):
    write_table(frame(spark, [0]).limit(0), tmp_path / "t", partition_by=partition_by)
    back = read_table(spark, tmp_path / "t")
    assert (back.count(), back.schema["a"].dataType) == (0, NDArrayType())


def test_other_tools_see_plain_structs(spark, tmp_path):
    write_table(frame(spark, [3]), tmp_path / "t")
    cell = {"dtype": "float32", "shape": [2], "data": np.float32([3, 3]).tobytes()}
    assert pq.read_table(tmp_path / "t")["a"].to_pylist() == [cell]
    assert duckdb.read_parquet(f"{tmp_path}/t/*.parquet").select("a").fetchall() == [(cell,)]
    assert spark.read.parquet(str(tmp_path / "t")).first().a.asDict() == cell


def test_mllib_vectors(spark, tmp_path):
    rows = [Row(id=0, v=Vectors.dense(1, 2)), Row(id=1, v=Vectors.sparse(2, {1: 5}))]
    write_table(spark.createDataFrame(rows), tmp_path / "t")
    assert sorted(read_table(spark, tmp_path / "t").collect()) == rows


def test_parquet_from_pyarrow(spark, tmp_path):
    data = pa.table({"n": pa.array([200, 1], pa.uint8()), "v": [[1.0], []], "part": [7, 8]})
    pq.write_to_dataset(data, tmp_path, ["part"])
    assert sorted(read_table(spark, tmp_path).collect()) == [(1, [], 8), (200, [1.0], 7)]


def test_a_class_that_a_file_names_is_not_imported(spark, tmp_path, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    udt = {"type": "udt", "pyClass": "named_by_a_file.Type", "sqlType": struct()}
    write_with_schema(tmp_path / "t.parquet", udt)
    assert read_table(spark, tmp_path / "t.parquet").first().v == Row(x=1)
    assert "named_by_a_file" not in sys.modules


def test_a_newer_format_is_refused(tmp_path):
    write_with_schema(tmp_path / "t.parquet", struct(kind="ndarray", version=2))
    with pytest.raises(UserError, match=r"version 2.*Upgrade"):
        open_table(tmp_path / "t.parquet")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "orc"}, "no format named 'orc'"),
        ({"mode": "apend"}, "Did you mean 'append'"),
        ({"partition_by": ["kye"]}, "There are: key, id, a"),
        ({"partition_by": ["a"]}, "'a' is ndarray"),
        ({"mode": "merge", "on": ["id"]}, "needs a Delta table"),
        ({"on": ["id"]}, "go together"),
    ],
)
def test_bad_options(spark, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        write_table(frame(spark, [0]), tmp_path / "t", **options)
    assert not list(tmp_path.iterdir())


@NEEDS_DELTA
def test_rows_that_cannot_be_written(spark, tmp_path):
    spaced = spark.range(1).toDF("taken by")
    for df, options, message in [
        (np.ones(2), {}, "expected a Spark DataFrame, found numpy"),
        (spaced, {"partition_by": ["taken by"]}, "names every column"),
        (spaced, {"format": "delta"}, "Rename taken by, or write Parquet"),
    ]:
        with pytest.raises(UserError, match=message):
            write_table(df, tmp_path / "t", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["parquet", DELTA_FORMAT])
def test_a_dynamic_overwrite_never_drops_partitions(spark, tmp_path, format):
    df = spark.range(1).selectExpr("id", "id AS key")
    spark.conf.set("spark.sql.sources.partitionOverwriteMode", "dynamic")
    try:
        write_table(df, tmp_path / "t", format=format, mode="overwrite", partition_by=["key"])
        with pytest.raises(UserError, match="is dynamic, but an overwrite replaces all"):
            write_table(df.limit(0), tmp_path / "t", mode="overwrite")
    finally:
        spark.conf.unset("spark.sql.sources.partitionOverwriteMode")
    assert open_table(tmp_path / "t").rows == 1


@pytest.mark.parametrize("name", ["notes.txt", "other/part-0.parquet", ".env", "_old/a.parquet"])
def test_overwrite_spares_a_folder_that_is_no_table(spark, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("precious")
    with pytest.raises(UserError, match=name):
        write_table(frame(spark, [0]), tmp_path, mode="overwrite")
    assert (tmp_path / name).read_text() == "precious"


def test_overwrite_takes_a_table_with_what_other_tools_left_in_it(tmp_path):
    for name in ("k=1/a.parquet", "k=1/.a.parquet.crc", ".DS_Store", "_metadata", "_rikai/a.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert check_target(tmp_path, None, "overwrite").format == "parquet"


def test_a_path_that_executors_do_not_share_is_refused(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "is_local", lambda spark: False)
    write_table(spark.range(1), tmp_path / "t")
    monkeypatch.setattr(Path, "touch", lambda path: None)  # the driver's file never reaches them
    with pytest.raises(UserError, match="executors do not share"):
        write_table(spark.range(1, 2), tmp_path / "t", mode="overwrite")
    assert open_table(tmp_path / "t").rows == len(list(tmp_path.iterdir())) == 1


def test_what_is_no_table_is_named(tmp_path):
    with pytest.raises(UserError, match="one path or URI, found list"):
        open_table([tmp_path])
    with pytest.raises(UserError, match="no table at"):
        open_table(tmp_path / "absent")
    with pytest.raises(UserError, match="no Parquet files"):
        open_table(tmp_path)
    (tmp_path / "part-0.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(UserError, match=r"part-0\.parquet is not a whole Parquet file"):
        open_table(tmp_path)
    with pytest.raises(UserError, match="no versions"):
        open_table(tmp_path, version=1)


@pytest.mark.parametrize(
    "uri", ["dbfs:/t", "hdfs:/t", Path("s3://bucket/t"), "s3:///t", "file://host/t"], ids=str
)
def test_a_remote_location_is_never_a_local_folder(spark, tmp_path, monkeypatch, uri):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="hdfs://" if uri == "hdfs:/t" else r"s3://|file:///"):
        write_table(spark.range(1), uri)
    assert not list(tmp_path.iterdir())


def test_partitions_that_spark_would_skip_are_refused(spark, tmp_path):
    df = spark.sql("SELECT 1 id, 2 `.fold`, 'a._COPYING_' name, 3 `_pending-x`")
    write_table(df, tmp_path / "t", partition_by=["_pending-x"])
    write_table(df, tmp_path / "t", mode="append")
    for column, message in [(".fold", "Rename the column"), ("name", "never read the folder")]:
        with pytest.raises(UserError, match=message):
            write_table(df, tmp_path / "t", mode="overwrite", partition_by=[column])
    with pytest.raises(UserError, match="fit in a name of 255 bytes"):
        long = df.withColumn("name", F.lit("x" * 300))
        write_table(long, tmp_path / "t", mode="overwrite", partition_by=["name"])
    assert ids(spark, tmp_path / "t") == [1, 1]


def test_an_existing_folder_is_offered_only_the_modes_that_work(spark, tmp_path):
    df = spark.range(1).selectExpr("id", "id AS key")
    (tmp_path / ".gitkeep").touch()
    with pytest.raises(UserError, match=r"exists\. Write to a new location"):
        write_table(df, tmp_path)
    df.write.mode("append").partitionBy("key").parquet(str(tmp_path))
    with pytest.raises(UserError, match=r"exists\. Choose the mode append\.$"):
        write_table(df, tmp_path)
    write_table(df, tmp_path, mode="append")  # though `key` reads back as int, not bigint
    assert ids(spark, tmp_path) == [0, 0]


def test_cells_of_50_mb(spark, tmp_path):
    grow = F.udf(lambda n: np.full(50 * 2**20, n, "u1"), NDArrayType())
    write_table(spark.range(4, numPartitions=2).withColumn("x", grow("id")), tmp_path / "t")
    last = F.udf(lambda x: int(x[-1]) + x.size, "long")
    found = read_table(spark, tmp_path / "t").select("id", last("x")).collect()
    assert sorted(found) == [(n, n + 50 * 2**20) for n in range(4)]


def test_mllib_fits_beside_an_array_column(spark):
    from pyspark.ml.regression import LinearRegression

    rows = [
        Row(label=2.0 * i, features=Vectors.dense(i), x=array([i]), nested=[array(i)])
        for i in range(4)
    ]
    df = spark.createDataFrame(rows).coalesce(1)
    row = LinearRegression().fit(df).transform(df).where("label = 6").first()
    assert (row.prediction, row.x.tolist()) == (pytest.approx(6), [3])


@pytest.mark.parametrize(
    ("format", "value"),
    [
        ("parquet", "''"),
        ("parquet", "'__HIVE_DEFAULT_PARTITION__'"),
        ("parquet", "X'FF'"),
        pytest.param("delta", "''", marks=NEEDS_DELTA),
    ],
)
def test_a_partition_value_that_would_change_is_refused(spark, tmp_path, format, value):
    df = spark.range(2, numPartitions=1).selectExpr("id", f"if(id = 1, {value}, null) site")
    with pytest.raises(UserError, match="partition column 'site'"):
        write_table(df, tmp_path / "t", format=format, partition_by=["site"])
    write_table(df.where("id = 0"), tmp_path / "t", format=format, partition_by=["site"])
    assert read_table(spark, tmp_path / "t").collect() == [(0, None)]
