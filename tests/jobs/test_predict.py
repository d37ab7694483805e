"""The predict job on raw columns, with bad rows, and stopped and run again."""

import datetime

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from ndspark.jobs.commands import predict as job_module
from ndspark.spark_ext import Image, write_table
from tests.conftest import NEEDS_DELTA
from tests.ml.feeding import models
from tests.ml.feeding.models import TABLE, ids, parsed

pytestmark = pytest.mark.usefixtures("spark")
ROWS = 400
TEXTS = models.sentences(ROWS)
KEYS = np.random.default_rng(0).permutation(ROWS)


@pytest.fixture
def job(tmp_path):
    """A table of one row group, as pyarrow writes it."""
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(int(key)) for key in KEYS]
    columns = {"id": KEYS, "the.name": [f"é{key}" for key in KEYS], "day": days, "sentence": TEXTS}
    columns |= {"twice": KEYS // 2, "gaps": pa.array(KEYS, mask=KEYS == 7)}
    (tmp_path / "t").mkdir()
    pq.write_table(pa.table(columns), tmp_path / "t" / "rows.parquet")
    onnx.save(models.text("embed"), tmp_path / "model.onnx")
    tables = ["--data", tmp_path / "t", "--out", tmp_path / "out"]
    return ["predict", tmp_path / "model.onnx", *tables, "--output", "embedding", "--json"]


def check_vectors(rows):
    found = [np.frombuffer(cell["data"], cell["dtype"]) for cell in rows["embedding"]]
    expected = [TABLE[ids(text)].mean(0) for text in rows["sentence"]]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_one_file_is_spread_over_the_cores_in_order_and_cut_texts_are_counted(cli, job, tmp_path):
    facts = cli(*job, "--input", "sentence").json
    assert facts["cut"] == sum(len(text.split()) >= models.LIMIT for text in TEXTS) > 0
    parts = [pq.read_table(file) for file in sorted(tmp_path.glob("out/*.parquet"))]
    assert [abs(len(part) - ROWS / 2) < 50 for part in parts] == [True, True]
    rows = pa.concat_tables(parts).to_pydict()
    assert rows["sentence"] == TEXTS
    check_vectors(rows)


@pytest.mark.parametrize("column", ["text", "words"])
def test_a_text_that_is_not_utf8_is_one_bad_row(cli, job, tmp_path, column):
    long = b"w1 " * 20
    texts = pa.array([b"w1", b"\xff" + long, long, None], pa.binary()).view(pa.string())
    words = pa.ListArray.from_arrays([0, 1, 2, 3, 3], texts, mask=texts.is_null())
    rows = pa.table({"id": range(4), "text": texts, "words": words})
    pq.write_table(rows, tmp_path / "t" / "rows.parquet", write_statistics=False)
    facts = cli(*job, "--input", column, "--columns", "id", "--errors", "null").json
    assert (facts["errors"], facts["cut"]) == (1, 1)
    rows = pq.read_table(tmp_path / "out").sort_by("id").to_pydict()
    assert [cell is not None for cell in rows["embedding"]] == [True, False, True, False]
    assert "not UTF-8" in rows["error"][1]


def test_bad_rows_are_counted_and_a_graph_runs_first(cli, spark, tmp_path):
    photos = [Image.from_array(np.full((2, 1 + i, 3), i, np.uint8)) for i in range(5)]
    photos[2], photos[3] = Image(b"broken"), Image(tmp_path / "missing.png")
    write_table(spark.createDataFrame(enumerate(photos), ["id", "photo"]), tmp_path / "t")
    pre = parsed(
        """(uint8[N,H,W,3] image) => (float[N] sum) { f = Cast<to = 1>(image)
        sum = ReduceSum<keepdims = 0>(f, axes) }""",
        axes=[1, 2, 3],
    )
    leaky = parsed("(float[N] x) => (float[N] y) { m = ReduceMax(x) y = Add(x, m) }")
    onnx.save(pre, tmp_path / "pre.onnx")
    onnx.save(leaky, tmp_path / "model.onnx")
    job = ["predict", tmp_path / "model.onnx", "--pre", tmp_path / "pre.onnx", "--input", "photo"]
    outcome = cli(*job, "--data", tmp_path / "t", "--out", tmp_path / "out", "--errors", "null")
    assert "could not be scored: 2." in outcome.out
    assert "rows affect each other at its ReduceMax node" in outcome.err
    rows = pq.read_table(tmp_path / "out").sort_by("id").to_pydict()
    assert rows["y"] == [0, 24, None, None, 240]
    assert "corrupt" in rows["error"][2]
    assert "missing.png" in rows["error"][3]


@pytest.mark.parametrize(
    ("format", "key"), [("parquet", "the.name"), pytest.param("delta", "day", marks=NEEDS_DELTA)]
)
def test_a_stopped_job_goes_on_and_ends_with_each_key_once(
    cli, job, tmp_path, monkeypatch, format, key
):
    def written():
        out = tmp_path / "out"
        files = DeltaTable(out).file_uris() if format == "delta" else out
        return pq.read_table(files).to_pydict()

    def once(*arguments, **options):
        if (tmp_path / "out").exists():
            raise OSError("stopped")
        write_table(*arguments, **options)

    job += ["--input", "sentence", "--key", key, "--columns", "id,sentence", "--format", format]
    with monkeypatch.context() as patch:
        patch.setattr(job_module, "write_table", once)
        assert cli(*job).code == 2
    assert len(written()["id"]) == 64
    facts = cli(*job).json
    assert (facts["added"], facts["rows"]) == (ROWS - 64, ROWS)
    assert sorted(written()["id"]) == list(range(ROWS))
    check_vectors(written())
    assert cli(*job).json["added"] == 0


def test_keys_and_outputs_that_cannot_be_trusted_are_refused(cli, job, tmp_path, monkeypatch):
    text = ["--input", "sentence", "--where", "id < 30"]
    assert "'twice' is 0 in 2 rows" in cli(*job, *text, "--key", "twice").err
    assert "'gaps' is null in 1 rows" in cli(*job, *text, "--key", "gaps").err
    assert not (tmp_path / "out").exists()
    job += ["--key", "id"]
    assert cli(*job, *text).json["rows"] == 30
    assert "other inputs (text=sentence)" in cli(*job, "--input", "the.name").err
    assert "Give the --columns" in cli(*job, *text, "--errors", "null").err
    onnx.save(models.text("classify"), tmp_path / "model.onnx")
    assert "another model's output. Pass --overwrite" in cli(*job, *text).err
    assert cli(*job, "--input", "sentence", "--where", "id < 70", "--overwrite").json["rows"] == 70

    def twice(*arguments, **options):  # as if another tool wrote beside this job
        write_table(*arguments, **options)
        write_table(*arguments, **options)

    monkeypatch.setattr(job_module, "write_table", twice)
    assert "80 rows, expected 75" in cli(*job, "--input", "sentence", "--where", "id < 75").err
    assert "'id' is 70 in 2 rows of" in cli(*job, "--input", "sentence", "--where", "id < 9").err
