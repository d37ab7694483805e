"""A write that fails, or is killed at any step, leaves the old table or else the whole new one."""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from ndspark.spark_ext import UserError, files, read_table, write_table
from ndspark.spark_ext.storage import commit
from ndspark.spark_ext.storage.catalog import open_table
from ndspark.spark_ext.storage.targets import check_target
from tests.conftest import DELTA_FORMAT


def put(folder, *ids):
    for i in ids:
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"id": [i]}), sink)
        files.write_bytes(files.join(folder, f"part-{i}.parquet"), sink.getvalue().to_pybytes())


def ids(uri):
    tables = (pq.read_table(files.open_file(file.uri)) for file in open_table(uri).files)
    return sorted(i for table in tables for i in table["id"].to_pylist())


def write(uri, mode, *new):
    opened = commit.appending(uri) if mode == "append" else commit.creating(uri, replace=True)
    with opened as folder:
        put(folder, *new)


def dies_at(line, action):
    """Run `action` in a child that stops dead at its `line`-th line in the commit module."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 9
    count = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code.co_filename != commit.__file__:
            return None
        if event == "line" and next(count) == line:
            os._exit(9)
        return trace

    try:
        sys.settrace(trace)
        action()
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("mode", "after"), [("overwrite", [2, 3]), ("append", [1, 2, 3])])
def test_killed_at_every_line(tmp_path, mode, after):
    seen = []
    for line in itertools.count():
        uri = str(tmp_path / str(line) / "t")
        put(uri, 1)
        died = dies_at(line, lambda uri=uri: write(uri, mode, 2, 3))
        seen.append(ids(uri))
        assert seen[-1] in ([1], after)
        write(uri, mode, 4)  # and the next write clears up
        assert ids(uri) == ([*seen[-1], 4] if mode == "append" else [4])
        assert os.listdir(os.path.dirname(uri)) == ["t"]
        assert len(os.listdir(uri)) == len(ids(uri))
        if not died:
            break
    assert (seen[0], seen[-1]) == ([1], after)


def test_appends_at_once_lose_nothing(tmp_path):
    put(tmp_path / "t", 0)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: write(str(tmp_path / "t"), "append", i), range(1, 30)))
    assert ids(tmp_path / "t") == list(range(30))


def test_an_append_never_joins_a_table_that_took_its_place(tmp_path):
    put(uri := str(tmp_path / "t"), 0)
    with pytest.raises(UserError, match="replaced during"), commit.appending(uri) as folder:
        put(folder, 1)
        files.delete(uri)
        put(uri, 2)
    assert ids(uri) == [2]


def test_spark_too_leaves_out_an_unfinished_append(spark, tmp_path):
    put(tmp_path, 1, 2)
    (tmp_path / "_pending-0").write_text('["part-2.parquet", "part-3.parquet"]')
    assert read_table(spark, tmp_path).collect() == [(1,)]


@pytest.mark.parametrize("format", ["parquet", DELTA_FORMAT])
def test_a_failed_job_leaves_the_old_table(spark, tmp_path, format):
    failing = spark.range(4, numPartitions=2).where(F.assert_true(F.col("id") < 3).isNull())
    with pytest.raises(Exception, match="is not true"):
        write_table(failing, tmp_path / "t", format=format)
    with pytest.raises(UserError, match=r"no table|never finished"):
        open_table(tmp_path / "t")
    write_table(spark.range(7, 8), tmp_path / "t", format=format)
    before = {path for path in tmp_path.rglob("*") if path.is_file()}
    for mode in ("overwrite", "append"):
        with pytest.raises(Exception, match="is not true"):
            write_table(failing, tmp_path / "t", mode=mode)
        assert ids(tmp_path / "t") == [7]
        assert {path for path in tmp_path.rglob("*") if path.is_file()} == before


def test_an_append_that_fails_while_moving_in_takes_its_files_out(tmp_path, monkeypatch):
    table, move = tmp_path / "t", files.move
    put(table, 0)

    def move_only_one(source, target):
        if (table / "part-1.parquet").exists():
            raise OSError("No space left on device")
        move(source, target)

    monkeypatch.setattr(files, "move", move_only_one)
    with pytest.raises(OSError, match="No space"), commit.appending(str(table)) as folder:
        put(folder, 1, 2)
    assert [path.name for path in tmp_path.rglob("*")] == ["t", "part-0.parquet"]


def test_a_folder_that_spark_never_finished_is_not_read(tmp_path):
    put(tmp_path, 1)
    (tmp_path / "_temporary").mkdir()
    with pytest.raises(UserError, match="never finished"):
        open_table(tmp_path)


def test_on_s3(s3):
    uri = s3.uri()
    with commit.creating(uri, replace=False) as folder:
        put(folder, 1)
        with pytest.raises(UserError, match="never finished"):
            open_table(uri)
        assert check_target(uri, None, "overwrite").format == "parquet"  # nothing to lose yet
    with commit.appending(uri) as folder:
        put(folder, 2)
        assert ids(uri) == [1]
    assert ids(uri.replace("s3:", "s3a:")) == [1, 2]
    with pytest.raises(UserError, match="Use the Delta format"):
        check_target(uri, None, "overwrite")
