"""The predict job, with the reference model."""

import hashlib
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from ndspark.spark_ext import view, write_table
from tests.conftest import NEEDS_DELTA

DEMO = Path(__file__).parents[2] / "jobs" / "demo"
MODEL = DEMO / "fashion_resnet14.onnx"
SAMPLE = np.load(DEMO / "fashion_sample.npz")
IMAGES, LABELS = SAMPLE["image"][:40, None].astype(np.float32) / 127.5 - 1, SAMPLE["label"][:40]


@pytest.fixture(scope="module")
def logits():
    return ort.InferenceSession(MODEL).run(None, {"image": IMAGES})[0]


@pytest.fixture(scope="module")
def table(spark, tmp_path_factory):
    """Version 0 holds the first 30 rows, and version 1 all 40."""
    path = tmp_path_factory.mktemp("scoring") / "table"
    rows = [(i, view(IMAGES[i]), int(LABELS[i])) for i in range(40)]
    for part in (rows[:30], rows[30:]):
        df = spark.createDataFrame(part, ["id", "pixels", "label"])
        write_table(df, path, format="delta", mode="append")
    return path


@NEEDS_DELTA
def test_predict_writes_chosen_rows_and_records_their_origin(cli, table, logits, tmp_path):
    job = ["predict", MODEL, "--data", table, "--input", "pixels", "--json"]
    chosen = ["--where", "id >= 10", "--version", 0, "--columns", "id", "--output", "logits=z"]
    assert cli(*job, *chosen, "--out", tmp_path / "p", "--partitions", 3).json["rows"] == 20
    assert len(list(tmp_path.glob("p/*.parquet"))) == 3
    rows = pq.read_table(tmp_path / "p").sort_by("id").to_pydict()
    assert (list(rows), rows["id"]) == (["id", "z"], list(range(10, 30)))
    found = [np.frombuffer(cell["data"], cell["dtype"]) for cell in rows["z"]]
    np.testing.assert_allclose(found, logits[10:30], atol=1e-5)
    assert "--overwrite" in cli(*job, "--out", tmp_path / "p").err

    assert cli(*job, "--out", tmp_path / "d", "--format", "delta").json["rows"] == 40
    in_parquet = cli("inspect", tmp_path / "p", "--json").json["columns"][-1]["metadata"]
    in_delta = DeltaTable(tmp_path / "d").schema().fields[-1].metadata
    for metadata, version in ((in_parquet, 0), (in_delta, 1)):
        record = metadata["ndspark.prediction"]
        assert record["model_sha256"] == hashlib.sha256(MODEL.read_bytes()).hexdigest()
        assert (record["source"], record["source_version"]) == (str(table), version)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--input image=COLUMN"),
        (["--input", "pixels", "--where", "idd > 3"], "idd"),
        (["--input", "pixels", "--where", "id >"], "--where"),
        (["--input", "pixels", "--where", "concat('a', id) > 3"], "--where"),
        (["--input", "pixels", "--output", "logits=a", "--output", "logits=b"], "twice"),
        (["--input", "pixels", "--columns", "id,lable"], "mean 'label'"),
        (["--input", "label"], "int64 [] in each row"),
    ],
)
@NEEDS_DELTA
def test_a_mistake_is_short_and_writes_nothing(cli, table, tmp_path, flags, message):
    outcome = cli("predict", MODEL, "--data", table, "--out", tmp_path / "out", *flags)
    assert outcome.code == 2
    assert message in outcome.err.rpartition("error: ")[2][:400]
    assert not list(tmp_path.iterdir())


@NEEDS_DELTA
def test_the_output_may_not_lie_in_the_source(cli, table):
    outcome = cli("predict", MODEL, "--data", table, "--input", "pixels", "--out", table / "out")
    assert (outcome.code, (table / "out").exists()) == (2, False)
