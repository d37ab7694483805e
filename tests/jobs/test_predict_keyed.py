"""A keyed job leaves each key once, with the result for its current inputs, or is refused."""

import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import DataFrameWriter
from pyspark.sql import functions as F

from ndspark.jobs import scoring
from ndspark.jobs.commands import predict as job_module
from ndspark.jobs.resuming import spot_check
from ndspark.jobs.resuming.inputs import InputRecord
from ndspark.jobs.resuming.keys import StoredRows, compare_keys
from ndspark.spark_ext import Image, UserError, read_table, write_table
from ndspark.spark_ext.spark import tables
from ndspark.spark_ext.storage.catalog import open_table
from tests.conftest import DELTA_FORMAT
from tests.ml.feeding.models import parsed
from tests.servers import ROOT

FROZEN = ROOT / "tests" / "frozen" / "keyed_0.2"  # Release 0.2 wrote these. Never write them again.
FROZEN_ROWS = {0: [0, 1], 1: [1, 1], 2: [1], 3: [3, 1]}  # The model refuses the short one.
# The model gives x[0] + 10 * x[1], with the shape [N, 1].
JOB = ["predict", FROZEN / "model.onnx", "--data", "rows", "--out", "out", "--key", "id"]
JOB += ["--errors", "null", "--partitions", 1, "--json"]


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(rows):
    """Write the source again, under the same file name."""
    Path("rows").mkdir(exist_ok=True)
    x = pa.array(rows.values(), pa.list_(pa.float32()))
    pq.write_table(pa.table({"id": list(rows), "x": x}), "rows/0.parquet")


def results(spark):
    return sorted(map(tuple, read_table(spark, "out").select("id", "y").collect()))


@pytest.mark.parametrize(
    ("format", "columns"),
    [("parquet", "id"), pytest.param("delta", "id,x", marks=DELTA_FORMAT.marks)],
)
def test_rows_without_a_result_are_replaced_and_other_changes_refused(spark, cli, format, columns):
    job = [*JOB, "--format", format, "--columns", columns]
    put({0: [1, 2], 1: None, 2: [5], 3: [6], 9: [9, 9]})
    hashes = ["input_hash"] if columns == "id" else []
    assert cli(*job).json["columns"] == [*columns.split(","), "y", "error", *hashes]

    rows = {0: [1, 2], 1: [3, 4], 2: [5, 6], 3: [6], 4: [7, 8]}
    put(rows)
    facts = cli(*job).json
    assert (facts["added"], facts["retried"], facts["errors"]) == (1, 2, 1)
    assert results(spark) == [(0, 21), (1, 43), (2, 65), (3, None), (4, 87), (9, 99)]

    put(rows | {2: [6, 5], 5: [0, 0]})
    assert "other inputs than 1 of its keys now have, such as id = 2." in cli(*job).err
    assert open_table("out").rows == 6


def test_an_output_may_take_the_name_of_an_input_that_is_not_copied(spark, cli):
    job = [*JOB, "--columns", "id", "--output", "y=x"]
    put({0: [1, 2]})
    assert cli(*job).json["columns"] == ["id", "x", "error", "input_hash"]
    put({0: [1, 2], 1: [3, 4]})
    assert cli(*job).json["added"] == 1
    assert sorted(row.x for row in read_table(spark, "out").collect()) == [21, 43]


def test_photos_are_known_by_their_bytes_and_failed_ones_are_retried(spark, cli, tmp_path):
    def paint(number, shade):
        Image.from_array(np.full((1, 1, 3), shade, np.uint8), f"{number}.bmp")

    total = """(uint8[N,H,W,3] image) => (float[N] y)
        { f = Cast<to = 1>(image) y = ReduceSum<keepdims = 0>(f, axes) }"""
    onnx.save(parsed(total, axes=[1, 2, 3]), "model.onnx")
    photos = [(number, Image(tmp_path / f"{number}.bmp")) for number in range(3)]
    write_table(spark.createDataFrame(photos, ["id", "image"]).coalesce(1), "rows")
    job = ["predict", "model.onnx", *JOB[2:]]
    paint(0, 1)
    paint(1, 2)
    assert cli(*job).json["errors"] == 1

    paint(0, 1)  # A file that is written again with the same bytes has not changed.
    Path("1.bmp").unlink()
    paint(2, 3)
    facts = cli(*job, "--retry-errors").json
    assert (facts["added"], facts["retried"], facts["errors"]) == (0, 1, 0)
    assert results(spark) == [(0, 3), (1, 6), (2, 9)]
    paint(2, 4)
    assert "such as id = 2." in cli(*job).err


@pytest.mark.parametrize(("name", "columns"), [("all_columns", "id,x"), ("key_only", "id")])
def test_an_output_of_the_release_resumes_as_it_is(spark, cli, monkeypatch, name, columns):
    shutil.copytree(FROZEN / name, "out")
    schema = open_table("out").schema.simpleString()
    job = [*JOB, "--columns", columns, "--retry-errors"]
    put(FROZEN_ROWS | {3: [4, 1]})
    assert "such as id = 3." in cli(*job).err

    put(FROZEN_ROWS | {2: [2, 1], 4: [4, 1]})
    monkeypatch.setattr(spot_check, "_SAMPLE_ROWS", 2)
    assert len(cli(*job).json["warnings"]) == (name == "key_only")
    assert [(key, y.tolist()) for key, y in results(spark)] == [(n, [n + 10]) for n in range(5)]
    assert open_table("out").schema.simpleString() == schema


def test_mistakes_that_need_no_rows_are_refused(cli):
    shutil.copytree(FROZEN / "all_columns", "out")
    put({"0": [0, 1], "01": [1, 1]})
    assert "'id' is string in" in cli(*JOB).err
    assert "needs --key and --errors null" in cli(*JOB[:8], "--retry-errors").err
    assert "does not go with" in cli(*JOB, "--retry-errors", "--overwrite").err


def test_a_second_job_waits_and_a_failure_names_what_was_committed(spark, cli, monkeypatch):
    put({key: [key, 0] for key in range(40)})
    save, calls, is_waiting = DataFrameWriter.save, [], threading.Event()

    def second_job():
        is_waiting.set()
        with tables.turn(spark, "out"):
            return len(calls)

    def full_after_one(*arguments, **options):
        calls.append(pool.submit(second_job))
        is_waiting.wait()
        if len(calls) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(*arguments, **options)

    def write_if_still_locked(*arguments, **options):
        assert not any(call.done() for call in calls)
        write_table(*arguments, **options)

    monkeypatch.setattr(DataFrameWriter, "save", full_after_one)
    monkeypatch.setattr(job_module, "write_table", write_if_still_locked)
    with ThreadPoolExecutor(1) as pool:
        message = cli(*JOB).err
    assert calls[0].result() == 2
    assert "the disk is full" in message and "as it was before" not in message
    assert "committed 1 round" in message and "32 rows, of which 32 are new" in message


def test_a_source_that_counts_on_is_checked_too(spark):
    def compare(rows):
        df = spark.createDataFrame(rows, "id int, x int").coalesce(1)
        stored = StoredRows(
            "out", out, InputRecord.of(df, ["x"], ["x"], [], None), F.lit(True), True
        )
        found = compare_keys(df, "id", stored)
        return found.new_rows.collect(), found.shared_count, found.cells_differ

    out = spark.createDataFrame([(1, 10), (2, 20)], "id int, x int").coalesce(1)
    assert compare([(1, 20), (2, 10), (3, 30)]) == ([(3, 30)], 2, True)
    with pytest.raises(UserError, match="is null in 1 rows"):
        compare([(1, 10), (2, 20), (None, 30)])


def test_cells_that_sparks_hash_confuses_are_told_apart(spark):
    cells = [
        (1, None, None, None),
        (None, 1, None, None),
        *[(1, 1, v, None) for v in (None, [], [None], [1.0, None], [None, 1.0], [-127.0, None])],
        *[(1, 1, [None, -127.0], m) for m in (None, [[1], [2, 3]], [[1, 2], [3]], [[1, 2, 3]])],
    ]
    df = spark.createDataFrame(cells, "a int, b int, v array<float>, m array<array<int>>")
    hashes = df.select(InputRecord.of(df, df.columns, [], [], None).source_cells()).collect()
    assert len(set(hashes)) == len(cells)
    # Outputs store these hashes, so they must never change.
    assert hashes[-1][0] == -2840929150498777415


def test_a_fingerprint_follows_the_chosen_rows_or_is_absent(spark):
    def fingerprint(where, uri="rows"):
        return scoring.source_facts(tables.opened(spark, uri), where)["source_fingerprint"]

    put(FROZEN_ROWS)
    fixed = [fingerprint(where) for where in (None, "id < 2", "id in (1, 2) and not (id = 2)")]
    assert len(set(fixed) - {None}) == 3
    for where in ("rand() < 0.5", "id < day(now())", "d = CURRENT_DATE", "id in (select * from t)"):
        assert fingerprint(where) is None
    read_table(spark, "rows").createOrReplaceTempView("fingerprinted")
    assert fingerprint(None, "table:fingerprinted") is None
