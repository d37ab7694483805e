"""Checksums, footers that contradict themselves, and sizes that a file only declares."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from ndspark.ml.data import Reader
from ndspark.ml.data.parquet import page_headers, scan, sources, thrift
from ndspark.spark_ext import NDArrayType, UserError, files
from tests.ml.data.tables import ids_of, numbered, pictures, write

SMALL, LARGE = (3, 2), (130, 130)  # large cells are read one by one
CHECKED = {"write_page_checksum": True, "write_statistics": False}


def flip(path, marker, offset=0, bits=1):
    data = bytearray(files.read_bytes(path))
    data[data.rindex(marker) + offset] ^= bits
    files.write_bytes(path, bytes(data))


def varint(number):
    """Return a Thrift integer."""
    number *= 2
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([128 | group for group in groups[:-1]] + groups[-1:])


def rewrite_footer(path, old, new):
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    assert old in data[start:]
    footer = data[start:-8].replace(old, new)
    path.write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("shape", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_page_version": "2.0"},
        {"data_page_size": 1, "write_batch_size": 1},
        {"use_dictionary": True},
        {"column_encoding": {"x.data": "DELTA_LENGTH_BYTE_ARRAY"}},
    ],
    ids=["one page", "v2", "a page a cell", "dictionary", "decoded"],
)
def test_no_damaged_row_is_given_out(tmp_path, monkeypatch, options, shape, streamed):
    if streamed:
        monkeypatch.setattr(scan, "STREAMING_THRESHOLD", 0)
        monkeypatch.setattr(scan, "_STREAMING_STEP_BYTES", 3 * pictures([0], shape).nbytes)
    table = numbered(tmp_path, [12], shape, **CHECKED | options)
    assert sorted(ids_of(Reader(table, shuffle=True, batch_size=2))) == list(range(12))
    flip(table / "part-0000.parquet", pictures([7], shape).tobytes(), 4)
    with pytest.raises(UserError, match=r"part-0000.parquet: .*checksum.* verify=False"):
        ids_of(Reader(table, shuffle=True, batch_size=2))
    (batch,) = Reader(table, verify=False)
    assert np.argwhere(batch["x"] != pictures(range(12), shape)).tolist() == [[7, 0, 1]]
    assert ids_of(Reader(table, columns=["id"])) == list(range(12))


@pytest.mark.parametrize("dictionary", [False, True], ids=["direct", "decoded"])
def test_a_file_that_is_written_to_is_checked_again(tmp_path, dictionary):
    table = numbered(tmp_path, [12], LARGE, **CHECKED, use_dictionary=dictionary)
    reader, path = Reader(table), table / "part-0000.parquet"
    assert ids_of(reader) == list(range(12))
    with open(path, "r+b") as file:
        file.seek(path.read_bytes().index(pictures([7], LARGE).tobytes()))
        file.write(b"\1")
    with pytest.raises(UserError, match="fails its checksum"):
        list(reader)


def test_a_column_that_only_the_filter_reads_is_checked(tmp_path):
    path = write(tmp_path / "t", {"id": range(3), "score": [1.5, 2.5, 3.5]}, **CHECKED)
    flip(path, np.float64(2.5).tobytes(), 7, 128)
    settings = {"columns": ["id"], "filter": pc.field("score") > 0}
    with pytest.raises(UserError, match="checksum"):
        Reader(path, **settings)
    assert ids_of(Reader(path, **settings, verify=False)) == [0, 2]


@pytest.mark.parametrize("dictionary", [False, True], ids=["direct", "decoded"])
def test_pages_from_s3_are_checked(s3, dictionary):
    table = numbered(s3.uri(), [12], LARGE, **CHECKED, use_dictionary=dictionary)
    flip(f"{table}/part-0000.parquet", pictures([7], LARGE).tobytes(), 4)
    with pytest.raises(UserError, match="fails its checksum"):
        list(Reader(table))


def test_every_loader_checks(tmp_path):
    import tensorflow as tf

    from ndspark.ml.tf import from_table
    from ndspark.ml.torch import Dataset

    path = write(tmp_path / "t", {"id": [1000, 2000]}, **CHECKED)
    flip(path, np.int64(2000).tobytes())
    for loader, error in [(Dataset, UserError), (from_table, tf.errors.InvalidArgumentError)]:
        with pytest.raises(error, match="checksum"):
            list(loader(path))
        assert ids_of(loader(path, verify=False)) == [1000, 2001]
    with pytest.raises(UserError, match="verify is 'no'"):
        Reader(path, verify="no")


@pytest.mark.parametrize(
    ("marker", "offset", "bits"),
    [
        pytest.param(b"\x25\x02\x18\x05label", 1, 2, id="optional to required"),
        pytest.param(b"\x25\x02\x18\x05label", 5, 1, id="a name"),
        pytest.param(b"\x15\x04\x25\x02\x18\x05label", 1, 6, id="int64 to int32"),
        pytest.param(b"\x05label\x15\x02", 7, 1, id="a codec that does not exist"),
        pytest.param(b"\x05label\x15\x02", 7, 2, id="snappy to uncompressed"),
        pytest.param(b"\x05label\x15\x02\x16", 9, 2, id="a chunk's values"),
        pytest.param(b"\x16\x64\x26\x08", 1, 1, id="rows below zero"),
        pytest.param(b"\x16\x64\x26\x08", 1, 4, id="fewer rows"),
    ],
)
def test_a_damaged_footer_is_refused_at_opening(tmp_path, marker, offset, bits):
    numbered(tmp_path, [50, 50], compression="snappy")
    flip(tmp_path / "part-0001.parquet", marker, offset, bits)
    with pytest.raises(UserError, match=r"part-0001\.parquet.* damaged"):
        Reader(tmp_path)


def test_damaged_statistics_neither_skip_rows_nor_abort(tmp_path):
    path, largest = write(tmp_path / "t", {"id": [1, 7000]}), b"\x08" + np.int64(7000).tobytes()
    flip(path, largest, 2, 16)  # one of its two copies
    assert ids_of(Reader(path, filter=pc.field("id") > 6000)) == [7000]
    rewrite_footer(write(path, {"id": [1, 7000]}), largest, b"\x01\x02")
    with pytest.raises(UserError, match="cannot read"):
        Reader(path, filter=pc.field("id") > 6000)


@pytest.mark.parametrize(("rows", "message"), [(2**30, "damaged"), (2**50, "the limit is")])
def test_rows_that_a_file_only_declares_are_refused(tmp_path, rows, message):
    path = write(tmp_path / "t", {"id": range(777)})
    rewrite_footer(path, b"\x16" + varint(777), b"\x16" + varint(rows))
    assert pq.read_metadata(path).row_group(0).column(0).num_values == rows
    with pytest.raises(UserError, match=message):
        Reader(path, shuffle=True)


def test_a_dense_chunk_that_is_true_opens(tmp_path):
    columns = {"id": np.zeros(9_000_000, np.int32)}
    options = {"use_dictionary": True, "row_group_size": 10**7, "compression": "zstd"}
    path = write(tmp_path / "t", columns, **options)
    assert os.path.getsize(path) < 2**16 and len(Reader(path, batch_size=10**6)) == 9


def test_padding_that_cannot_fit_is_refused(tmp_path):
    rows = [np.empty(shape, np.uint8) for shape in [(0, 2**30), (2**30, 0)]]
    with pytest.raises(UserError, match="do not fit in memory"):
        list(Reader(write(tmp_path / "t", {"x": rows}, {"x": NDArrayType()}), pad=["x"]))


def test_a_page_of_negative_size_ends_the_walk():
    class Source:
        def read(self, offset, size):
            return pa.py_buffer(b"\x15\x00\x15\x02\x15\x17\x2c\x15\x02\x15\x00\x00\x00" + bytes(9))

    assert thrift.parse_struct(bytes(Source().read(0, 0)), 0) == (
        {1: 0, 2: 1, 3: -12, 5: {1: 1, 2: 0}},
        13,
    )
    with pytest.raises(page_headers.UnreadableHeader):
        next(page_headers.walk(Source(), range(100)))


def test_seeded_fuzzing():
    # libFuzzer limits the peak of memory, and a direct child would start with pytest's peak.
    command = ["sh", "-c", '"$@"; exit', "sh"]
    command += [sys.executable, "-m", "tests.ml.data.fuzz", "-seed=1", "-runs=300"]
    root = Path(__file__).parents[4]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=250)
    assert result.returncode == 0 and "Done 300 runs" in result.stderr, result.stderr[-3000:]


def test_the_short_way_to_a_header_agrees_with_the_long(monkeypatch):
    rng, taken = np.random.default_rng(0), 0

    def parsed(data):
        source = sources.BufferedLocalSource(
            SimpleNamespace(file=None, read=lambda at, n: data[at:][:n])
        )
        with contextlib.suppress(page_headers.UnreadableHeader):
            return next(page_headers.walk(source, range(2**31)))

    for _ in range(500):
        size, stored, crc, values = (
            varint(int(rng.integers(2 ** rng.integers(32)))) for _ in "1234"
        )
        checksum = b"\x15" + crc + b"\x1c" if rng.integers(2) else b"\x2c"
        data = b"\x15\x00\x15%b\x15%b%b\x15%b" % (size, stored, checksum, values)
        data = bytearray(data + b"\x15\x00\x15\x06\x15\x08\x00\x00" + rng.bytes(8))
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        taken += page_headers._parse_common_header(bytes(data)) is not None
        found = parsed(data)
        with monkeypatch.context() as patch:
            patch.setattr(page_headers, "_parse_common_header", lambda _: None)
            assert found == parsed(data)
    assert taken > 100
