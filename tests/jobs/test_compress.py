"""`ndspark compress` and `ndspark demo`."""

import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.compress import zoo
from tests.compress.test_failures import full_rank
from tests.ml.metrics.measuring import drop

RAW = np.random.default_rng(0).integers(256, size=(400, 32), dtype=np.uint8)
SCALED = {"x": RAW / np.float32(128) - 1}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(zoo.mlp(), "model.onnx")
    pre = zoo.build(
        """pre (uint8[N, 32] raw) => (float[N, 32] scaled) <float k = {128}, float one = {1}>
        { real = Cast<to=1>(raw) small = Div(real, k) scaled = Sub(small, one) }"""
    )
    onnx.save(pre, "pre.onnx")
    labels = zoo.run(zoo.mlp(), SCALED)[0].argmax(axis=1)
    table = pa.table({"pixels": np.int64(RAW).tolist(), "label": labels})
    pq.write_table(table, "rows.parquet")
    pq.write_table(table.slice(0, 0), "empty.parquet")
    return tmp_path


def test_raw_columns_through_a_preprocessing_graph(spark, cli, folder):
    flags = "--data rows.parquet --input pixels --label label --pre pre.onnx --include-pre"
    more = "--keep 0.5 --out small.onnx --report report.html --skip logits --json"
    report = cli("compress", "model.onnx", *flags.split(), *more.split()).json
    assert report["before"]["parameters"] == zoo.parameters(zoo.mlp())
    assert report["before"]["accuracy"] == 100 and report["after"]["accuracy"] > 90
    (found,) = zoo.run(onnx.load("small.onnx"), {"raw": RAW})
    assert zoo.relative_error(found, zoo.run(zoo.mlp(), SCALED)[0]) < 0.05
    assert "it was skipped" in (folder / "report.html").read_text()


def test_the_printed_interval_is_that_of_compare(spark, cli, folder):
    rows = "--data rows.parquet --input pixels --label label --pre pre.onnx"
    job = "--keep 0.1 --held-out 100 --out small.onnx --report report.json"
    printed = cli("compress", "model.onnx", *rows.split(), *job.split()).out
    after = json.loads((folder / "report.json").read_text())["after"]

    # The original is always right, so the interval depends only on how many rows the result misses.
    missed = round(100 - after["accuracy"])
    assert missed > 0
    labels = np.zeros(100, int)
    answers = (np.arange(100) < missed).astype(int)
    expected = drop("accuracy", np.eye(2)[labels], np.eye(2)[answers], labels)
    assert (after["drop_low"], after["drop_high"]) == pytest.approx((expected.low, expected.high))
    low = f"{abs(expected.low):.2f} {'better' if expected.low < 0 else 'worse'}"
    assert f"(95% interval: {low} to {expected.high:.2f} worse)" in printed
    assert "Model  model.onnx\nData   rows.parquet\nLabel  label\n" in printed


def test_a_sweep_with_a_collapse_writes_every_result_and_exits_3(cli, folder):
    onnx.save(full_rank(), "full.onnx")
    outcome = cli("compress", "full.onnx", "--keep", "0.07,0.95", "--out", "small.onnx")
    assert outcome.code == 3 and outcome.out.startswith("This result has failed.")
    assert "error: the result for keep 0.07 has failed" in outcome.err
    assert "keep 0.95" not in outcome.err
    small, large = (zoo.parameters(onnx.load(f"small-{keep}.onnx")) for keep in (0.07, 0.95))
    assert small < large


def test_a_blind_sweep_with_layer_controls(cli, folder):
    flags = (
        "--keep 0.8,0.6 --out small.onnx --report r.json --only one --force two=0.25 --shape 5,32"
    )
    outcome = cli("compress", "model.onnx", *flags.split())
    assert outcome.code == 0 and "Parameters" in outcome.out and "small-0.6.onnx" in outcome.out
    for keep in (0.8, 0.6):
        report = json.loads((folder / f"r-{keep}.json").read_text())
        assert zoo.parameters(onnx.load(f"small-{keep}.onnx")) == report["after"]["parameters"]
        assert report["timed_shapes"] == {"x": [5, 32]}
        assert [layer["ranks"] for layer in report["layers"]][1:] == [[5], None]


def test_an_eval_func_from_a_file_that_imports_its_neighbour(spark, cli, folder):
    (folder / "neighbour_of_score.py").write_text("def count(m): return len(m.graph.node)")
    (folder / "score.py").write_text(
        "import neighbour_of_score\ndef few(model): return -neighbour_of_score.count(model)"
    )
    flags = "--keep 0.8 --only two --out small.onnx --eval-func score.py:few --json"
    report = cli("compress", "model.onnx", *flags.split()).json
    assert (report["before"]["eval_func"], report["after"]["eval_func"]) == (-6, -7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rows.parquet --keep 0.5", "not an ONNX model"),
        ("model.onnx --keep 20%", "--keep has '20%'"),
        ("model.onnx --keep 2", "expected a share in (0, 1]"),
        ("model.onnx --keep 0.5 --report pre.onnx", "already exists"),
        ("model.onnx --keep 0.5 --report pre.onnx/in/page.html", "pre.onnx is not a folder"),
        ("model.onnx --keep 0.5 --shape x=big", "--shape is 'x=big'"),
        ("model.onnx --keep 0.5 --data nowhere", "there is no table"),
        ("model.onnx --keep 0.5 --data rows.parquet --input image", "There are: pixels, label"),
        ("model.onnx --keep 0.5 --data rows.parquet --input pixels", "int64 [32] in each row"),
        ("model.onnx --keep 0.5 --data empty.parquet --input pixels", "empty"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(spark, cli, folder, arguments, message):
    before = sorted(folder.iterdir())
    outcome = cli("compress", *arguments.split(), "--out", "small.onnx")
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err and "Traceback" not in outcome.err
    assert sorted(folder.iterdir()) == before


def test_the_demo_checks_keep_before_it_writes_a_table(cli, tmp_path):
    outcome = cli("demo", "--keep", "2", "--table", tmp_path / "table")
    assert outcome.code == 2 and "expected a share" in outcome.err
    assert not list(tmp_path.iterdir())


def test_the_demo(spark, cli, tmp_path):
    """The default's plan depends on timings, so `.ci/check-install` runs that one."""
    report = cli("demo", "--keep", 0.2, "--out", tmp_path / "small.onnx", "--json").json
    assert (tmp_path / "small.onnx").stat().st_size < report["plain_int8"]["bytes"]
    assert report["after"]["macs"] < report["plain_int8"]["macs"] / 2
    assert report["rows"]["fit"] + report["rows"]["held_out"] == 3000
    assert report["after"]["accuracy"] > report["before"]["accuracy"] - 1.5 > 90.5
