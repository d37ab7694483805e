"""Ingesting `.npy` and `.npz` files."""

import datetime
import io
import zipfile

import numpy as np
import pytest

from ndspark.jobs.sources import arrays
from ndspark.spark_ext import UserError, read_table
from tests.conftest import NEEDS_DELTA

RNG = np.random.default_rng(0)
ARRAYS = {
    "id": np.arange(9),
    "image": RNG.integers(0, 255, (9, 4, 3), np.uint8),
    "fortran": np.asfortranarray(RNG.normal(size=(9, 2, 3))),
    "big": RNG.normal(size=(9, 2)).astype(">f4"),
    "none": np.empty((9, 0)),
    "label": np.arange(247, 256).astype(np.uint8),
    "half": RNG.normal(size=9).astype(">f2"),
    "flag": RNG.random(9) > 0.5,
    "name é": np.array([f"ünï\0{i}" for i in range(9)]),
    "digest": np.array([bytes([i, 0, 1]) for i in range(9)]),
    "wave": RNG.normal(size=9) + 1j,
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_array_becomes_a_column(spark, cli, tmp_path, monkeypatch, save):
    monkeypatch.setattr(arrays, "_BATCH_BYTES", 400)  # several batches in each of several tasks
    save(tmp_path / "data.npz", **ARRAYS, day=np.arange(9).astype("datetime64[D]"))
    assert (
        cli("ingest", tmp_path / "data.npz", tmp_path / "t", "--id=n", "--json").json["rows"] == 9
    )

    df = read_table(spark, tmp_path / "t")
    assert dict(df.dtypes)["label"] == "smallint"
    rows = df.orderBy("id").collect()
    assert [row.n for row in rows] == list(range(9))
    for name, expected in ARRAYS.items():
        found = [row[name] for row in rows]  # Spark 4.0 gives bytes as bytearray
        np.testing.assert_array_equal([*map(bytes, found)] if name == "digest" else found, expected)
    assert (rows[0].image.dtype, rows[0].big.dtype) == (np.uint8, np.float32)
    assert rows[2].day == datetime.datetime(1970, 1, 3)

    facts = cli("inspect", tmp_path / "t", "--json").json
    assert (facts["format"], facts["rows"]) == ("parquet", 9)
    assert facts["columns"][2] == {
        "name": "image",
        "type": "ndarray",
        "sampled": [{"dtype": "uint8", "shape": [4, 3]}],
    }
    assert "uint8 [4, 3]" in cli("inspect", tmp_path / "t").out


@NEEDS_DELTA
def test_npy_appended_to_delta(spark, cli, tmp_path):
    np.save(tmp_path / "x.npy", ARRAYS["image"])
    np.savez(tmp_path / "more.npz", x=ARRAYS["image"][:2], other=np.zeros(5))
    assert cli("ingest", tmp_path / "x.npy", tmp_path / "t", "--format", "delta").code == 0
    flags = ["--mode", "append", "--columns", "x,x"]
    assert cli("ingest", tmp_path / "more.npz", tmp_path / "t", *flags).code == 0
    assert cli("inspect", tmp_path / "t", "--json").json["rows"] == 11
    assert cli("inspect", tmp_path / "t", "--version", 0, "--json").json["rows"] == 9


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ({"x": np.zeros(3), "y": np.zeros(2)}, [], "{'x': 3, 'y': 2}"),
        ({"x": np.array([{}, {}])}, [], "dtype object"),
        ({"x": np.float32(1)}, [], "0-d"),
        ({"x": np.zeros((0, 3))}, [], "no rows"),
        ({"x": np.zeros(3)}, ["--columns", "z"], "There are: x"),
        ({"x": np.zeros(3)}, ["--embed"], "--embed does not apply"),
        (b"not a zip", [], "not a whole NumPy file"),
    ],
)
def test_bad_input(cli, tmp_path, content, flags, message):
    if isinstance(content, bytes):
        (tmp_path / "data.npz").write_bytes(content)
    else:
        np.savez(tmp_path / "data.npz", **content)
    outcome = cli("ingest", tmp_path / "data.npz", tmp_path / "t", *flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert not (tmp_path / "t").exists()


@pytest.mark.parametrize(
    ("time", "is_kept"),
    [
        (np.datetime64("2024-01-02T03:04:05.000006", "ns"), True),
        (np.datetime64("2024-01-02T03:04:05.000006007", "ns"), False),
        (np.datetime64("400000-01-01", "D"), False),
    ],
)
def test_a_time_is_kept_whole_or_refused(tmp_path, time, is_kept):
    times = np.array([time, "NaT"], time.dtype)
    np.save(tmp_path / "at.npy", times)
    [array] = arrays.NumpyFile(str(tmp_path / "at.npy"))._arrays
    if is_kept:
        expected = [datetime.datetime(2024, 1, 2, 3, 4, 5, 6), None]
        assert arrays._to_arrow(array, times).to_pylist() == expected
    else:
        with pytest.raises(UserError, match="microseconds cannot"):
            arrays._to_arrow(array, times)


def test_a_truncated_npy_is_refused(cli, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((5, 5)))
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    assert "cut short" in cli("ingest", tmp_path / "x.npy", tmp_path / "t").err


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_flipped_bit_changes_an_archive_unseen(tmp_path, save):
    """It is refused, unless NumPy still reads the same values: a zip has dates and padding."""
    x, path = np.arange(1200.0).reshape(4, 300), tmp_path / "x.npz"
    save(path, x=x)
    whole = path.read_bytes()
    for position in [*range(200), *range(200, len(whole), 97), *range(-100, 0)]:
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            arrays.NumpyFile(str(path))
        except UserError:
            continue
        np.testing.assert_array_equal(np.load(io.BytesIO(zipfile.ZipFile(path).read("x.npy"))), x)


@pytest.mark.parametrize(
    "shape", [(2**40, 8), (-1, 2), (2**60, 0), (1, 0, 2**40), (1, 2**20, 2**20)]
)
def test_a_declared_shape_is_not_believed(cli, tmp_path, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    (tmp_path / "x.npy").write_bytes(header.getvalue() + bytes(64))
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    for name in ("x.npy", "x.npz"):
        assert cli("ingest", tmp_path / name, tmp_path / "t").code == 2
