"""Parts and balanced classes."""

from collections import Counter
from decimal import Decimal
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyspark.sql import functions as F

from ndspark.ml.data import Reader
from ndspark.spark_ext import UserError
from tests.ml.data.tables import ids_of, numbered, pictures, write


def test_parts_never_overlap_and_keep_their_rows_as_the_table_grows(tmp_path):
    def parts():
        shares = [(0, 0.7), (0.7, 0.9), (0.9, 1)]
        return [set(ids_of(Reader(tmp_path, part=share, shuffle=True))) for share in shares]

    numbered(tmp_path, [400, 600], row_group_size=150)
    before = parts()
    assert sorted(n for part in before for n in part) == list(range(1000))
    np.testing.assert_allclose(list(map(len, before)), [700, 200, 100], atol=4 * 1000**0.5 / 2)
    numbered(tmp_path, [100, 1500, 300])
    assert [part & set(range(1000)) for part in parts()] == before


def test_a_part_is_the_one_that_sparks_hash_gives(spark, tmp_path):
    numbers = np.random.default_rng(0).integers(-(2**63), 2**63, 200) >> np.arange(200) % 64
    columns = {
        "id": range(200),
        "long": numbers,
        "small": numbers.astype(np.int16),
        "decimal": pa.array(map(Decimal, numbers.tolist()), pa.decimal128(38, 0)),
        "text": ["é" * (n % 40) + str(n // 3) for n in range(200)],
        "blob": [bytes([n]) * n for n in range(200)],
    }
    path = write(tmp_path / "t.parquet", columns)
    longs = {name: F.col(name).cast("long") for name in ("small", "decimal")}
    df = spark.read.parquet(str(path)).withColumns(longs)
    keys = ["long", "small", "decimal", "text", "blob"]
    places = [(F.shiftrightunsigned(F.xxhash64(key), 11) / 2**53).alias(key) for key in keys]
    rows = df.select("id", *places).collect()
    for key in keys:
        found = ids_of(Reader(path, columns=["id"], part=(0.25, 0.6), key=key))
        assert found == [row.id for row in rows if 0.25 <= row[key] < 0.6]


def test_a_partition_can_be_the_key_or_the_class(tmp_path):
    for n in range(8):
        write(tmp_path / f"site={n}" / "a.parquet", {"id": range(10 * n, 11 * n + 1)})
    train, test = (
        set(next(iter(Reader(tmp_path, part=part, key="site")))["site"])
        for part in [(0, 0.5), (0.5, 1)]
    )
    assert train and test and sorted([*train, *test]) == list(range(8))
    assert set(np.bincount(next(iter(Reader(tmp_path, balance="site")))["site"])) == {4, 5}


@pytest.mark.parametrize("newcomer", ["A%2F1", "1.5", "2024-01-02"])
def test_a_folder_of_another_type_moves_no_row(tmp_path, newcomer):
    def half(path, **settings):
        return set(ids_of(Reader(path, part=(0, 0.5), key="site", **settings)))

    table, names = tmp_path / "t", [f"{n:02}" for n in range(20)]
    for n, name in enumerate(names):
        write(table / f"site={name}" / "a.parquet", {"id": [n] * 2})
    as_numbers = half(write(tmp_path / "numbers", {"id": range(20), "site": range(20)}))
    texts = {"id": range(21), "site": [*names, unquote(newcomer)]}
    as_text = half(write(tmp_path / "texts", texts))
    assert half(table) == as_numbers != as_text - {20} == half(table, key_type="text")

    write(table / f"site={newcomer}" / "a.parquet", {"id": [20]})
    with pytest.raises(UserError, match=f"such as '00', and other names, such as '{newcomer}'"):
        half(table)
    assert half(table, key_type="number") == as_numbers | (as_text & {20})
    assert half(table, key_type="text") == as_text


@pytest.mark.parametrize(("key", "message"), [(2**63, "past 64 bits"), ("1.5", "whole numbers")])
def test_a_decimal_key_must_fit_a_long(tmp_path, key, message):
    with pytest.raises(UserError, match=message):
        Reader(write(tmp_path / "t", {"id": [Decimal(key)]}), part=(0, 1))


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Sorted by its classes, of which the rarest lies in one row group."""
    labels = np.repeat(["cat", "dog", "owl"], [900, 93, 7])
    columns = {"id": range(1000), "label": labels, "x": pictures(range(1000))}
    return write(tmp_path_factory.mktemp("t") / "t", columns, row_group_size=30), labels


@pytest.mark.parametrize("memory_mb", [256, 0.03])
def test_classes_come_equally_often_and_their_rows_evenly(skewed, memory_mb):
    (path, labels), orders = skewed, []
    reader = Reader(path, columns=["id", "x"], balance="label", batch_size=100, memory_mb=memory_mb)
    for epoch in range(6):
        reader.set_epoch(epoch)
        orders.append(ids := ids_of(reader))
        assert sorted(Counter(labels[ids]).values()) == [333, 333, 334]
        times = np.bincount(ids, minlength=1000)
        assert [np.ptp(times[labels == name]) for name in ("cat", "dog", "owl")] == [1, 1, 1]
        assert all(len(set(labels[ids[at : at + 100]])) == 3 for at in range(0, 1000, 100))
    assert ids_of(reader) == orders[-1] and len(set(map(tuple, orders))) == 6
    cats = {n for ids in orders for n in ids if n < 900}
    assert len(cats) > 900 * (1 - (1 - 333 / 900) ** 6) - 30  # other ones in each epoch


def test_balanced_ranks_are_even_and_share_out_one_draw(skewed):
    path, labels = skewed
    settings = {"balance": "label", "filter": pc.field("id") >= 50, "part": (0, 0.8), "seed": 2}
    whole = ids_of(Reader(path, **settings))
    shares = [ids_of(Reader(path, rank=rank, world_size=7, **settings)) for rank in range(7)]
    assert {len(ids) for ids in shares} == {len(whole) // 7}
    assert [n for ids in shares for n in ids] == whole[: len(whole) // 7 * 7]
    live = ids_of(Reader(path, **settings | {"balance": None}))
    assert set(whole) <= set(live) and len(whole) == len(live)
    assert np.ptp(list(Counter(labels[whole]).values())) <= 1
    assert ids_of(Reader(path, **settings | {"seed": 3})) != whole
    assert not list(Reader(path, balance="label", filter=pc.field("id") < 0))


@pytest.mark.parametrize("settings", [{"balance": "n"}, {"part": (0, 1), "key": "n"}], ids=str)
def test_a_null_is_refused_unless_it_is_filtered_out(tmp_path, settings):
    path = write(tmp_path / "t", {"id": range(3), "n": pa.array([1, None, 2])})
    with pytest.raises(UserError, match=r"'n' has a null .* filter=.*field\('n'\).is_valid"):
        Reader(path, **settings)
    assert sorted(ids_of(Reader(path, filter=pc.field("n").is_valid(), **settings))) == [0, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"part": 0.8}, "two rising numbers"),
        ({"part": (0.8, 0.2)}, "two rising numbers"),
        ({"part": (0, 80)}, "two rising numbers"),
        ({"part": (0, float("nan"))}, "two rising numbers"),
        ({"key": "id"}, "Pass one"),
        ({"part": (0, 1), "key": "di"}, "key='di': no column"),
        ({"part": (0, 1), "key": "x"}, "expected whole numbers, text or bytes"),
        ({"part": (0, 1), "key_type": "text"}, "the table records the type of 'id'"),
        ({"part": (0, 1), "key_type": "int"}, "expected 'number' or 'text'"),
        ({"key_type": "text"}, "Pass one"),
        ({"balance": True}, "a column's name"),
        ({"balance": "lable"}, "Did you mean 'label'"),
        ({"balance": "x"}, "one class for each row"),
    ],
)
def test_bad_settings_are_refused(skewed, settings, message):
    with pytest.raises(UserError, match=message):
        Reader(skewed[0], **settings)
