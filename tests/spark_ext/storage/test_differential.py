"""`read_table`, a loader and plain Spark give the rows that were written, whoever wrote them."""

import datetime as dt
import os
import shutil
from importlib import metadata

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row

from ndspark.spark_ext import UserError, array, read_table, write_table
from ndspark.spark_ext.errors import explain_spark_errors
from ndspark.spark_ext.storage.catalog import open_table
from tests.conftest import DELTA_FORMAT, NEEDS_DELTA
from tests.spark_ext.storage.writers import WRITERS, agreed, of_arrow, of_loader, of_spark, put

SEEDS = int(os.environ.get("NDSPARK_SEEDS", "0"))  # for a longer run
STRAYS = ["_SUCCESS", ".DS_Store", "_notes.txt", "_old/1.parquet", "9.parquet._COPYING_"]
CASES = [
    pytest.param(
        write,
        seed,
        id=f"{write.__name__}-{seed}",
        marks=[NEEDS_DELTA] if "delta" in write.__name__ else [],
    )
    for write in WRITERS
    for seed in (range(SEEDS) or ([1] if "delta" in write.__name__ else [0, 1, 2]))
]


@pytest.mark.parametrize(("write", "seed"), CASES)
def test_every_writer(spark, tmp_path, write, seed):
    written = write(spark, seed, tmp_path / "t")
    (tmp_path / "t").rename(path := tmp_path / "a t%20é")
    for name in np.random.default_rng(seed).choice(STRAYS, 3):
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text("not Parquet")
    if seed % 2:
        (path / "z_$folder$").touch()
    assert agreed(spark, path) == of_arrow(written)


def test_partition_types_are_those_that_spark_infers(spark, tmp_path):
    texts = [
        ("007", "-1"), ("1", "3000000000"), ("1", "1.5"), ("1.5", "3000000000"), ("1", "1" * 25),
        ("1e3", "5"), ("7d", "1f"), ("Infinity", ".5"), ("true", "false"), ("1", "x"),
        ("2024-01-02", "__HIVE_DEFAULT_PARTITION__"), ("2024-1-2", "2024-01-03"),
        ("2024-02-30", "2024-01-03"), ("2024-01-02", "1"), ("1_0", "2"), ("%2B1", "2"),
        ("2024-01-02 03%3A04%3A05", "2024-01-02"), ("2024-01-02 03%3A04%3A05.5",) * 2,
        ("2024-01-02%2003%3A04%3A05.000000",) * 2, ("20240102", "1"),
    ]  # fmt: skip
    for row in range(2):
        folders = (f"c{n}={pair[row]}" for n, pair in enumerate(texts))
        put(tmp_path.joinpath(*folders, "0.parquet"), {"id": [row]})
    assert read_table(spark, tmp_path).dtypes == spark.read.parquet(str(tmp_path)).dtypes
    agreed(spark, tmp_path)


def test_where_spark_would_spoil_a_partition_the_written_value_is_kept(spark, tmp_path):
    put(tmp_path / "city=Z%C3%BCrich" / "code=007" / "0.parquet", {"id": [0], "code": ["007"]})
    put(tmp_path / "city=Genève" / "code=010" / "0.parquet", {"id": [1], "code": ["010"]})
    expected = [
        {"id": 0, "code": "007", "city": "Zürich"},
        {"id": 1, "code": "010", "city": "Genève"},
    ]
    assert of_arrow(read_table(spark, tmp_path).toArrow()) == of_loader(tmp_path) == expected


def test_folders_that_spark_cannot_take_apart(spark, tmp_path):
    """An escaped column name, an empty text, and a value that is not UTF-8, beside typed ones."""
    folders = ["/N=1/day=2024-01-02", "a+b %2F/n=__HIVE_DEFAULT_PARTITION__/day=2024-01-03"]
    for n, folder in enumerate([*folders, "%E9/n=3/day=2024-01-03"]):
        put(tmp_path / f"ann%C3%A9e={folder}" / "0.parquet", {"id": [n], "_metadata": [n]})
    values = [("", 1, 2), ("a+b /", None, 3), ("é", 3, 3)]
    expected = [
        {"id": n, "_metadata": n, "année": text, "n": number, "day": dt.date(2024, 1, day)}
        for n, (text, number, day) in enumerate(values)
    ]
    df = read_table(spark, tmp_path).withColumnRenamed("N", "n")
    assert of_arrow(df.toArrow()) == expected
    assert [list(row.values()) for row in of_loader(tmp_path)] == [[*e.values()] for e in expected]
    (tmp_path / "ann%C3%A9e=/N=1/day=2024-01-02/0.parquet").write_bytes(b"never read")
    assert df.where("`année` = 'é'").select("id").collect() == [(2,)]


@pytest.mark.parametrize("format", ["parquet", DELTA_FORMAT])
def test_timestamp_partitions_keep_their_instants_in_any_zone(spark, tmp_path, format):
    hours = [dt.datetime(2024, 11, 3, hour, 30) for hour in (8, 9)]  # both are 01:30 in Los Angeles
    own = spark.newSession()
    for n, zone in enumerate(["America/Los_Angeles", "Asia/Tokyo"]):
        own.conf.set("spark.sql.session.timeZone", zone)
        df = own.sql(f"SELECT {n} id, timestamp'{hours[n]}Z' t")
        options = {"format": format, "mode": "append", "partition_by": ["t"]}
        if format == "delta" and metadata.version("delta-spark").startswith("4.0."):
            with pytest.raises(UserError, match=f"shift the timestamps.*{zone}"):
                write_table(df, tmp_path / "t", **options)
            own.conf.set(
                "spark.sql.session.timeZone", own._jvm.java.time.ZoneId.systemDefault().getId()
            )
        write_table(df, tmp_path / "t", **options)
    expected = [{"id": n, "t": hour} for n, hour in enumerate(hours)]
    assert of_arrow(read_table(own, tmp_path / "t").toArrow()) == expected
    assert of_loader(tmp_path / "t") == expected


def test_a_loader_says_when_a_partition_has_no_time_zone(tmp_path, caplog):
    put(tmp_path / "t=2024-01-02 03%3A04%3A05" / "0.parquet", {"id": [0]})
    of_loader(tmp_path, columns=["id"])
    assert not caplog.messages
    of_loader(tmp_path)
    assert "time zone of its partition column 't'" in caplog.text


def test_a_streaming_sink(spark, tmp_path):
    source, sink, own = tmp_path / "source", tmp_path / "sink", spark.newSession()
    for n in range(3):
        put(source / f"{n}.parquet", {"id": [n], "p": ["a b"]})
    own.conf.set("spark.sql.streaming.fileSink.log.compactInterval", 2)
    stream = own.readStream.schema("id long, p string").option("maxFilesPerTrigger", 1)
    stream = stream.parquet(str(source)).writeStream.partitionBy("p").trigger(availableNow=True)
    stream.option("checkpointLocation", str(tmp_path / "state")).start(str(sink)).awaitTermination()
    shutil.copy(next(sink.glob("*/*.parquet")), sink / "p=a b" / "uncommitted.parquet")
    assert (sink / "_spark_metadata" / "1.compact").exists()
    rows = agreed(spark, sink)
    assert [row["id"] for row in rows] == [0, 1, 2]
    moved = sink.rename(tmp_path / "moved")
    assert of_arrow(read_table(spark, moved).toArrow()) == of_loader(moved) == rows
    with pytest.raises(UserError, match="streaming query's log"):
        write_table(read_table(spark, moved), moved, mode="append")
    with pytest.raises(UserError, match="part of the table"):
        open_table(moved / "p=a b")


@NEEDS_DELTA
def test_delta_features(spark, tmp_path):
    """Deletion vectors of every form, over files of one name, through a checkpoint and a clone."""
    path, name = tmp_path / "t", f"delta.`{tmp_path / 't'}`"
    for part in range(3):
        ids = np.arange(70_000 if part == 0 else 4, dtype="i4") + 100_000 * part
        put(path / f"part={part}" / "0.parquet", {"id": ids, "n": ids % 9})
    spark.sql(f"CONVERT TO DELTA parquet.`{path}` NO STATISTICS PARTITIONED BY (part int)")
    spark.sql(
        f"ALTER TABLE {name} SET TBLPROPERTIES ('delta.enableDeletionVectors' = true, "
        "'delta.checkpointPolicy' = 'v2', 'delta.checkpointInterval' = 2, "
        "'delta.enableTypeWidening' = true, 'delta.columnMapping.mode' = 'name')"
    )
    spark.sql(f"DELETE FROM {name} WHERE id < 65536 AND n < 7 OR id BETWEEN 66000 AND 69990")
    spark.sql(f"DELETE FROM {name} WHERE id IN (7, 100001)")
    assert list(path.glob("_delta_log/_sidecars/*.parquet"))
    spark.sql(f"CREATE TABLE delta.`{tmp_path / 'clone'}` SHALLOW CLONE {name}")
    spark.sql(f"ALTER TABLE {name} ALTER COLUMN n TYPE double")
    for old in sorted(path.glob("_delta_log/0000000000000000000[01].json")):
        old.unlink()
    ids = np.arange(70_000)
    gone = (ids < 65536) & (ids % 9 < 7) | (ids >= 66000) & (ids <= 69990) | (ids == 7)
    kept = [*ids[~gone], 100_000, 100_002, 100_003, *range(200_000, 200_004)]
    assert [row["id"] for row in agreed(spark, path)] == kept
    assert [row["id"] for row in of_loader(tmp_path / "clone")] == kept
    assert open_table(path, 2).rows == len(kept) + 2
    with pytest.raises(UserError, match=r"lacks 0+1\.json"):
        open_table(path, 1)
    for vector in path.glob("deletion_vector*"):
        vector.write_bytes(vector.read_bytes()[:20] + b"?" + vector.read_bytes()[21:])
    with pytest.raises(UserError, match=r"deletion_vector.* fails its checksum"):
        open_table(path)


@NEEDS_DELTA
def test_udts_from_deltas_own_writer(spark, tmp_path):
    def frame(n):
        row = Row(id=n, x=array([n, 1], "u1"), v=Vectors.sparse(3, {1: n}), held=[array(n)])
        return spark.createDataFrame([row]).coalesce(1)

    frame(1).write.format("delta").save(str(path := tmp_path / "t"))
    write_table(frame(2), path, mode="append")
    expected = [{"id": n, "x": [n, 1], "v": [0, n, 0], "held": [n]} for n in (1, 2)]
    assert of_loader(path) == expected
    for df in (read_table(spark, path), spark.read.format("delta").load(str(path))):
        found = [(r.id, r.x.tolist(), r.v, r.held[0].item()) for r in df.collect()]
        assert sorted(found) == [(n, [n, 1], Vectors.sparse(3, {1: n}), n) for n in (1, 2)]


def test_letter_case(spark, tmp_path):
    put(tmp_path / "t" / "a.parquet", {"id": [0], "s": [{"x": 1}]})
    put(tmp_path / "t" / "b.parquet", {"ID": [1], "S": [{"X": 2}]})
    expected = [{"id": 0, "s": {"x": 1}}, {"id": 1, "s": {"x": 2}}]
    assert agreed(spark, tmp_path / "t") == expected
    assert of_arrow(spark.read.format("rikai").load(str(tmp_path / "t")).toArrow()) == expected


def test_a_column_that_was_not_asked_for_stops_no_read(spark, tmp_path):
    for n, unit in enumerate(["ns", "us"]):
        clash = {"a": [1], "A": [2], "when": pa.array([1000], pa.timestamp(unit))}
        clash["within"] = [[{"b": 1, "B": 2}]]
        put(tmp_path / "t" / f"{n}.parquet", {"id": [n], **clash})
    df = read_table(spark, tmp_path / "t")
    expected = [{"id": 0}, {"id": 1}]
    assert (
        of_arrow(df.select("id").toArrow()) == of_loader(tmp_path / "t", columns=["id"]) == expected
    )
    message = r"^column 'when' is timestamp\[us\] in .*1.parquet"
    with pytest.raises(UserError, match=message), explain_spark_errors():
        df.select("when").collect()

    with pytest.raises(UserError, match=r"two fields named '[bB]'"), explain_spark_errors():
        df.select("within").collect()

    odd = "1 id, interval 1 month span, parse_json('1') v, interval 2 days p"
    spark.sql(f"SELECT {odd}").write.parquet(str(tmp_path / "u"))
    write_table(spark.sql(f"SELECT {odd}"), tmp_path / "v", partition_by=["p"])
    for name in "uv":
        assert of_loader(tmp_path / name, columns=["id"]) == [{"id": 1}]


def test_columns_that_arrow_or_a_dict_cannot_hold(spark, tmp_path):
    import polars

    (tmp_path / "t").mkdir()
    wide = polars.DataFrame({"id": [0], "wide": polars.Series([5], dtype=polars.Int128)})
    wide.write_parquet(tmp_path / "t" / "0.parquet")
    assert [row["id"] for row in agreed(spark, tmp_path / "t")] == [0]
    keyed = pa.array([[([1], 2)]], pa.map_(pa.list_(pa.int8()), pa.int8()))
    path = put(tmp_path / "u.parquet", pa.table([[0], [1], [2], keyed], ["id", "x", "x", "map"]))
    assert of_loader(path, columns=["id"]) == [{"id": 0}]
    for name, message in [("x", "two columns named 'x'"), ("map", "'map': a map's keys")]:
        with pytest.raises(UserError, match=message):
            of_loader(path, columns=[name])


def test_spark_is_not_left_to_believe_a_damaged_count_of_rows(spark, tmp_path):
    data = put(tmp_path / "0.parquet", {"id": [1, 2]}).read_bytes()
    (tmp_path / "1.parquet").write_bytes(data.replace(b"\x16\x04\x26\x08", b"\x16\x00\x26\x08"))
    assert spark.read.parquet(str(tmp_path)).count() == 2
    with pytest.raises(UserError, match=r"1\.parquet is damaged"):
        read_table(spark, tmp_path)


def test_files_that_spark_would_trip_on_are_named(spark, tmp_path):
    put(tmp_path / "t" / "0.parquet", {"id": [0]})
    for name in ("README.md", "more/1.parquet"):
        (stray := tmp_path / "t" / name).parent.mkdir(exist_ok=True)
        stray.write_text("words")
        with pytest.raises(UserError, match=name.partition("/")[0]):
            read_table(spark, tmp_path / "t")
        stray.unlink()
    assert of_spark(spark, tmp_path / "t") == of_loader(tmp_path / "t")
