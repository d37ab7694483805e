"""What is read from files and what is not, the direct path for arrays, and damaged files."""

import os
import pickle
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from ndspark.ml.data import Reader
from ndspark.ml.data.parquet import pages, scan
from ndspark.spark_ext import NDArrayType, UserError, cells
from tests.ml.data.tables import ids_of, numbered, pictures, write

SMALL, LARGE = (3, 2), (130, 130)  # large cells are read one by one


@pytest.fixture
def direct(monkeypatch):
    """Count the row groups that take the direct path."""
    calls, take = [], pages.take_cells
    monkeypatch.setattr(pages, "take_cells", lambda *arguments: calls.append(1) or take(*arguments))
    return calls


def wreck(path, chosen):
    """Overwrite the column chunks for which `chosen(row group, leaf)` is true."""
    footer = pq.read_metadata(path)
    with open(path, "r+b") as file:
        for group in range(footer.num_row_groups):
            for chunk in map(footer.row_group(group).column, range(footer.num_columns)):
                if chosen(group, chunk.path_in_schema):
                    file.seek(chunk.data_page_offset)
                    file.write(b"\xff" * chunk.total_compressed_size)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize(
    ("options", "recognised"),
    [
        ({"data_page_version": "1.0"}, True),
        ({"data_page_version": "2.0"}, True),
        ({"data_page_size": 100, "write_batch_size": 2}, True),
        ({"write_page_checksum": True, "write_page_index": True, "write_statistics": False}, True),
        ({"compression": "snappy"}, False),
        ({"use_dictionary": True}, False),
        ({"column_encoding": {"x.data": "DELTA_LENGTH_BYTE_ARRAY"}}, False),
    ],
)
def test_the_direct_path_agrees_or_stands_aside(tmp_path, direct, shape, options, recognised):
    settings = {"shuffle": True, "batch_size": 4, "filter": pc.field("label") != 3}
    table = numbered(tmp_path, [19, 8], shape, row_group_size=11, **options)
    expected = ids_of(Reader(table, columns=["id"], **settings))
    assert ids_of(Reader(table, **settings)) == expected
    assert len(expected) == 24 and len(direct) == (3 if recognised else 0)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_direct_and_general_groups_share_a_batch(tmp_path, direct, shape):
    x = list(pictures(range(9), shape))
    x[4], x[7] = None, x[7].reshape(-1)  # as many bytes, in another shape
    path = write(tmp_path / "t", {"id": range(9), "x": x}, {"x": NDArrayType()}, row_group_size=3)
    (batch,) = Reader(path, shuffle=True)
    for number, row in zip(batch["id"], batch["x"], strict=True):
        np.testing.assert_array_equal(row, x[number], strict=True)
    assert len(direct) == 1


@pytest.mark.parametrize("size", [8, 2**16])
def test_cells_of_the_wrong_length_are_refused_even_if_the_page_adds_up(tmp_path, size):
    rows = [("uint8", [size], bytes(size + extra)) for extra in (1, -1)]
    path = write(tmp_path / "t", {"x": pa.array(rows, cells.ARROW_TYPE)}, {"x": NDArrayType()})
    with pytest.raises(UserError, match="do not match its dtype and shape"):
        list(Reader(path))


@pytest.mark.parametrize("compression", ["none", "snappy"])
@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_large_row_groups_are_streamed_to_the_same_rows(tmp_path, monkeypatch, shape, compression):
    table = numbered(tmp_path, [40], shape, compression=compression)
    settings = {"shuffle": True, "batch_size": 7, "filter": pc.field("label") != 3}
    expected = ids_of(Reader(table, **settings))
    monkeypatch.setattr(scan, "STREAMING_THRESHOLD", 0)
    monkeypatch.setattr(scan, "_STREAMING_STEP_BYTES", 500)
    assert ids_of(Reader(table, **settings)) == expected


def test_repeated_blobs_count_at_their_decoded_size(tmp_path):
    """They take no room in a dictionary, and decoded all at once they may pass Arrow's 2 GiB."""
    blobs = pa.DictionaryArray.from_arrays(np.zeros(2200, np.int32), pa.array([bytes(2**20)]))
    path = write(tmp_path / "t", {"blob": blobs}, use_dictionary=True, store_schema=False)
    before = pa.total_allocated_bytes()
    batch = next(batches := iter(Reader(path, batch_size=2, memory_mb=8)))
    assert batch["blob"].tolist() == [bytes(2**20)] * 2
    assert pa.total_allocated_bytes() - before < 64 * 2**20
    batches.close()


def test_a_batch_past_arrows_offsets_is_joined_by_row(tmp_path, monkeypatch):
    path = write(tmp_path / "t", {"list": [[n, n] for n in range(6)]}, row_group_size=2)
    monkeypatch.setattr(cells, "MAX_BYTES", 10)
    assert next(iter(Reader(path)))["list"].tolist() == [[n, n] for n in range(6)]


def test_other_columns_are_not_read(tmp_path):
    wreck(numbered(tmp_path, [9]) / "part-0000.parquet", lambda _, leaf: leaf.startswith("x."))
    assert ids_of(Reader(tmp_path, columns=["id"], filter=pc.field("label") > 6)) == [7, 8]
    with pytest.raises(UserError, match=r"cannot read .*part-0000"):
        list(Reader(tmp_path))


def test_filters_skip_partitions_row_groups_and_blobs(tmp_path):
    path = numbered(tmp_path / "split=train", [30], row_group_size=10) / "part-0000.parquet"
    wreck(path, lambda group, leaf: group == 0 or (group == 1 and leaf.startswith("x.")))
    (tmp_path / "split=val").mkdir()
    (tmp_path / "split=val" / "part.parquet").write_bytes(b"never opened")
    wanted = (pc.field("split") == "train") & (pc.field("id") > 9) & (pc.field("id") * 2 > 55)
    assert ids_of(Reader(tmp_path, filter=wanted)) == [28, 29]


@pytest.mark.parametrize(
    "expression",
    [
        pc.field("score") != 1,
        ~(pc.field("score") < 5),
        pc.field("n").is_null() | (pc.field("n") > 7),
        pc.field("name").isin(["b", "z"]),
        pc.field("point", "x") >= 2,
        pc.scalar(True),
    ],
    ids=str,
)
def test_filters_agree_with_arrow(tmp_path, expression):
    columns = {
        "id": range(4),
        "score": [1.0, np.nan, 6.0, None],
        "n": [1, None, 8, 3],
        "name": ["a", "b", "c", "d"],
        "point": [{"x": n} for n in range(4)],
    }
    path = write(tmp_path / "t", columns, row_group_size=2)
    expected = pa.table(columns).filter(expression)["id"].to_pylist()
    assert ids_of(Reader(path, columns=["id"], filter=expression)) == expected


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_file_lost_in_the_middle_of_an_epoch_is_named(tmp_path, shape, damage):
    numbered(tmp_path, [4] * 12, shape)
    memory_mb = 8 * pictures([0], shape).nbytes / 2**20
    batches = iter(
        Reader(tmp_path, batch_size=100_000 if shape == SMALL else 40, memory_mb=memory_mb)
    )
    damage(tmp_path / "part-0011.parquet")
    with pytest.raises(UserError, match=r"part-0011.parquet (is missing|has 100 bytes)"):
        list(batches)


def test_a_table_that_fits_is_kept_but_still_checked_and_never_pickled(tmp_path, direct):
    reader = Reader(numbered(tmp_path, [500, 500]), shuffle=True)
    assert ids_of(reader) == ids_of(reader) and len(direct) == 2
    assert len(pickle.dumps(reader)) < 10_000
    os.truncate(tmp_path / "part-0001.parquet", 100)
    with pytest.raises(UserError, match=r"part-0001\.parquet has 100 bytes"):
        list(reader)


@pytest.mark.parametrize("size", [0, 5, 300])
def test_a_file_truncated_before_opening_is_named(tmp_path, size):
    os.truncate(numbered(tmp_path, [4, 4]) / "part-0001.parquet", size)
    with pytest.raises(UserError, match=r"part-0001\.parquet"):
        Reader(tmp_path)


def test_an_abandoned_pass_leaves_no_threads(tmp_path):
    batches = iter(Reader(numbered(tmp_path, [50] * 4), batch_size=2))
    before = set(threading.enumerate())
    next(batches)
    started = set(threading.enumerate()) - before
    del batches
    for thread in started:
        thread.join(30)
    assert started and not any(thread.is_alive() for thread in started)


def test_memory_stays_within_the_budget_over_epochs(tmp_path):
    numbered(tmp_path, [1000] * 64, (256,))  # 64 MB
    reader, before, held = (
        Reader(tmp_path, shuffle=True, memory_mb=16),
        pa.total_allocated_bytes(),
        [],
    )
    for epoch in range(2):
        reader.set_epoch(epoch)
        held += [pa.total_allocated_bytes() - before for _ in reader]
    assert max(held) < 40 * 2**20  # the budget, and the blocks that are assembled ahead
