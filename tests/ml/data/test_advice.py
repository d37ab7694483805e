"""Do what an error says, and the error goes away."""

import decimal
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from ndspark.ml.data import Reader, loader
from ndspark.ml.data.batches import specs
from ndspark.spark_ext import NDArrayType, UserError
from tests.ml.data.tables import numbered, write


def advised_filter(error):
    path = re.search(r"filter=pyarrow\.compute\.field\((.*?)\)\.is_valid\(\)", str(error.value))
    return pc.field(*re.findall("'(.*?)'", path[1])).is_valid()


@pytest.fixture(scope="module")
def from_table():
    from ndspark.ml.tf import from_table

    return from_table


@pytest.mark.parametrize("entry_point", ["Reader", "from_table"])
@pytest.mark.parametrize(
    "rows", [[[1], None, [2, 3]], [{"a.b": [1]}, {"a.b": None}, {"a.b": [2, 3]}]], ids=str
)
def test_the_filter_that_is_named_removes_the_null(tmp_path, from_table, entry_point, rows):
    path = write(tmp_path / "t", {"id": range(3), "v": rows})
    load = from_table if entry_point == "from_table" else Reader
    with pytest.raises(Exception, match="has a null") as error:
        list(load(path, batch_size=3, pad=["v"]))
    (batch,) = load(path, batch_size=3, pad=["v"], filter=advised_filter(error))
    assert list(batch["id"]) == [0, 2]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[1], [2], [3, None]]),
        pa.array([{"a": 1}, {"a": 1}, {"b": 2}], pa.map_(pa.string(), pa.int64())),
        pa.array([{"a": 1}, {"a": 1}, {"a": 1, "b": 2}], pa.map_(pa.string(), pa.int64())),
    ],
    ids=["a null in a list", "another key", "one more key"],
)
def test_what_no_filter_can_remove_is_left_out_by_column(tmp_path, from_table, monkeypatch, column):
    monkeypatch.setattr(specs, "_SAMPLE_ROWS", 0)  # the sample has two rows
    path = write(tmp_path / "t", {"id": range(3), "v": column})
    with pytest.raises(Exception, match=r"'v' has a .* Leave it out with columns="):
        list(from_table(path))
    assert len(list(from_table(path, columns=["id"]))) == len(next(iter(Reader(path)))["v"]) == 3


def test_nested_decimals_need_no_signature(tmp_path, from_table):
    price = decimal.Decimal("1.5")
    (row,) = from_table(write(tmp_path / "t", {"s": [{"p": price}], "l": [[price]]}))
    assert row["s"]["p"].numpy() == 1.5 and row["l"].numpy().tolist() == [1.5]


def test_a_signature_mends_rows_of_several_dtypes(tmp_path, from_table):
    import tensorflow as tf

    rows = [np.ones(2, np.int8), np.ones(2, np.float32)]
    path = write(tmp_path / "t", {"x": rows}, {"x": NDArrayType()})
    with pytest.raises(UserError, match="Pass an output_signature"):
        from_table(path)
    (batch,) = from_table(path, output_signature=tf.TensorSpec([2], tf.float32), batch_size=2)
    assert batch.numpy().tolist() == [[1, 1], [1, 1]]


def test_the_memory_that_is_named_ends_the_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "STREAMING_THRESHOLD", 100)
    table = numbered(tmp_path, [200], (50, 50))
    with pytest.warns(UserWarning) as caught:
        Reader(table, shuffle=True, memory_mb=0.5)
    enough = int(re.search(r"Pass memory_mb=(\d+)", str(caught[0].message))[1])
    with warnings.catch_warnings(action="error"):
        Reader(table, shuffle=True, memory_mb=enough)
