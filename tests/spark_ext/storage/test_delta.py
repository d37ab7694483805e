from concurrent.futures import ThreadPoolExecutor

import deltalake
import pyarrow as pa
import pytest
from delta.tables import DeltaTable
from pyspark.errors import PySparkException
from pyspark.sql import DataFrameWriter, Row
from pyspark.sql import functions as F

from ndspark.spark_ext import Box2d, Image, UserError, array, read_table, to_structs, write_table
from ndspark.spark_ext.storage.catalog import open_table


def row(i, scale=1):
    objects = [Row(box=Box2d(0, 0, i + 1, scale), name="cat")]
    return Row(id=i, part=i % 2, a=array(i * scale), image=Image(f"{i}.png"), objects=objects)


def rows(spark, table, **options):
    return sorted(read_table(spark, table, **options).collect(), key=lambda row: row.id)


@pytest.fixture
def table(spark, tmp_path):
    df = spark.createDataFrame(map(row, range(3))).coalesce(1)
    write_table(df, tmp_path / "t", format="delta", partition_by=["part"])
    return tmp_path / "t"


def test_append_overwrite_and_time_travel(spark, table):
    write_table(spark.createDataFrame([row(3)]), table, mode="append")
    write_table(read_table(spark, table).where("id > 1"), table, mode="overwrite")
    assert rows(spark, table) == [row(2), row(3)]
    assert rows(spark, table, version=0) == list(map(row, range(3)))
    with pytest.raises(UserError, match="versions 0 to 2, not 3"):
        read_table(spark, table, version=3)
    with pytest.raises(UserError, match="not 'latest'"):
        read_table(spark, table, version="latest")

    other = deltalake.DeltaTable(table)
    assert other.metadata().partition_columns == ["part"]
    images = sorted(pa.table(other.scan())["image"].to_pylist(), key=str)
    assert images == [{"data": None, "uri": "2.png"}, {"data": None, "uri": "3.png"}]


def test_delete_update_and_merge(spark, table):
    delta = DeltaTable.forPath(spark, str(table))
    delta.delete("id = 0")
    delta.update("id = 1", {"id": F.lit(11)})
    write_table(spark.createDataFrame([row(2, 5), row(4)]), table, mode="merge", on=["id"])
    source = to_structs(spark.createDataFrame([row(4, 9), row(6)])).alias("s")
    delta.alias("t").merge(source, "t.id = s.id").whenNotMatchedInsertAll().execute()
    assert rows(spark, table) == [row(2, 5), row(4), row(6), (11, *row(1)[1:])]


def test_the_scan_is_still_pruned(spark, table, capsys):
    read_table(spark, table).where("id > 0 AND part = 1").select("a").explain("formatted")
    plan = capsys.readouterr().out
    assert "GreaterThan(id,0)" in plan
    assert "PartitionFilters" in plan
    assert (
        "ReadSchema: struct<id:bigint,a:struct<dtype:string,shape:array<int>,data:binary>>" in plan
    )


def test_a_conflicting_append_is_refused(spark, table):
    good = spark.createDataFrame([row(5)])
    lookalike = F.struct(F.lit(b"").alias("data"), F.lit("").alias("uri"))
    conflicts = {
        "'image' is struct<data:binary,uri:string> in the new rows and image": good.withColumn(
            "image", lookalike
        ),
        "'id' is string": good.withColumn("id", F.lit("5")),
        "'a' is missing": good.drop("a"),
        "'more' is int in the new rows and missing": good.withColumn("more", F.lit(1)),
    }
    for message, df in conflicts.items():
        with pytest.raises(UserError, match=message):
            write_table(df, table, mode="append")
    with pytest.raises(UserError, match="is a delta table, not parquet"):
        write_table(good, table, mode="overwrite", format="parquet")
    assert deltalake.DeltaTable(table).version() == 0


def test_two_writers_append_at_once(spark, table):
    frames = [spark.createDataFrame([row(i)]).coalesce(1) for i in (3, 4)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda df: write_table(df, table, mode="append"), frames))
    assert rows(spark, table) == list(map(row, range(5)))


def test_a_failed_merge_deletes_its_own_files_and_no_others(spark, table):
    others = table / "part=0/part-00000-uncommitted.parquet"

    @F.udf("long")
    def fails_at_the_end(number):
        others.touch()  # Another tool is in the middle of a write.
        return 1 // (999 - number)

    before = set(table.rglob("*.parquet*"))
    spark.sql(f"ALTER TABLE delta.`{table}` ADD CONSTRAINT small CHECK (id < 1000)")
    new = spark.createDataFrame(map(row, [5, 6, 7, 1000])).coalesce(1)
    with pytest.raises(Exception, match="small"):
        write_table(new, table, mode="merge", on=["id"])
    assert set(table.rglob("*.parquet*")) == before
    failing = new.withColumn("id", fails_at_the_end(F.least("id", F.lit(999))))
    with pytest.raises(Exception, match="ZeroDivisionError"):
        write_table(failing, table, mode="append")
    assert set(table.rglob("*.parquet*")) == before | {others}


def test_a_failure_after_the_commit_deletes_nothing(spark, table, monkeypatch):
    save = DataFrameWriter.save

    def fails_afterwards(writer, path):
        save(writer, path)
        raise PySparkException("the checkpoint failed")

    monkeypatch.setattr(DataFrameWriter, "save", fails_afterwards)
    with pytest.raises(PySparkException, match="checkpoint"):
        write_table(spark.createDataFrame([row(3)]), table, mode="append")
    assert rows(spark, table) == [row(number) for number in range(4)]


def test_an_empty_checkpoint_is_passed_over(tmp_path):
    for number in range(3):
        deltalake.write_deltalake(tmp_path, pa.table({"id": [number]}), mode="append")
    (tmp_path / f"_delta_log/{1:020d}.checkpoint.parquet").touch()
    assert [open_table(tmp_path, version).rows for version in (1, 2)] == [2, 3]
