"""Parts and balanced classes."""

from collections import Counter
from decimal import Decimal
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyspark.errors import PySparkException
from pyspark.sql import functions as F

from ndspark.ml.data import Reader
from ndspark.spark_ext import UserError
from ndspark.spark_ext.functions import part
from tests.ml.data.tables import ids_of, numbered, pictures, write


def test_parts_never_overlap_and_keep_their_rows_as_the_table_grows(tmp_path):
    def parts():
        shares = [(0, 0.7), (0.7, 0.9), (0.9, 1)]
        return [set(ids_of(Reader(tmp_path, part=share, shuffle=True))) for share in shares]

    numbered(tmp_path, [400, 600], row_group_size=150)
    before = parts()
    assert sorted(n for ids in before for n in ids) == list(range(1000))
    np.testing.assert_allclose(list(map(len, before)), [700, 200, 100], atol=4 * 1000**0.5 / 2)
    numbered(tmp_path, [100, 1500, 300])
    assert [ids & set(range(1000)) for ids in parts()] == before


def test_spark_selects_the_rows_of_a_part(spark, tmp_path):
    random = np.random.default_rng(0)
    numbers = random.integers(-(2**63), 2**63, 200) >> np.arange(200) % 64
    numbers[:2] = -(2**63), 2**63 - 1
    texts = ["é😀e\u0301 A"[: n % 7] * (n % 11) + str(n // 3) * (n % 5) for n in range(200)]
    integers = ["int8", "int16", "int32", "int64", "uint8", "uint32", "uint64"]
    keys = {name: pa.array(numbers.astype(name)) for name in integers} | {
        "whole": pa.array(map(Decimal, numbers.tolist()), pa.decimal128(38, 0)),
        "words": pa.array(texts),
        "numerals": pa.array(map(str, numbers)),
        "blob": pa.array([random.bytes(n) for n in range(200)]),
        "fixed": pa.array([random.bytes(3) for _ in range(200)], pa.binary(3)),
    }
    is_null = np.arange(200) % 17 == 5
    keys = {name: pc.if_else(is_null, None, values) for name, values in keys.items()}
    path = write(tmp_path / "t.parquet", {"id": range(200), **keys})
    bounds = {name: (random.uniform(0, 0.4), random.uniform(0.6, 1)) for name in keys}
    bounds |= {"int8": (0, 0.3), "words": (0.7, 1)}
    df = spark.read.parquet(str(path))
    in_python = [part(name, *bounds[name]) for name in keys]
    in_sql = [F.expr("part({}, {}, {})".format(name, *bounds[name])) for name in keys]
    collated = part(F.collate("words", "UTF8_LCASE"), *bounds["words"])
    rows = df.select(F.array(in_python), F.array(in_sql), collated).collect()
    for index, name in enumerate(keys):
        options = {"part": bounds[name], "key": name, "filter": pc.field(name).is_valid()}
        ids = ids_of(Reader(path, columns=["id"], **options))
        expected = [None if is_null[n] else n in ids for n in range(200)]
        assert [row[0][index] for row in rows] == expected, name
        assert [row[1][index] for row in rows] == expected, name
    assert [row[2] for row in rows] == [row[0][list(keys).index("words")] for row in rows]
    assert "Python" not in df.select(in_python)._jdf.queryExecution().executedPlan().toString()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("current_timestamp()", "needs a key of whole numbers"),
        ("1.5", "needs a key of whole numbers"),
        (str(2**64), "past 64 bits"),
    ],
)
def test_spark_refuses_the_keys_that_loaders_refuse(spark, key, message):
    for column in (part(F.expr(key), 0, 1), F.expr(f"part({key}, 0, 1)")):
        with pytest.raises(PySparkException, match=message):
            spark.range(1, numPartitions=1).select(column).collect()


@pytest.mark.parametrize("bounds", [(0.8, 0.2), (0, 80), (0, "1"), (float("nan"), 1)])
def test_the_bounds_of_a_part_in_spark_must_rise_from_0_to_1(bounds):
    with pytest.raises(UserError, match="two rising numbers"):
        part("id", *bounds)


def test_a_partition_can_be_the_key_or_the_class(tmp_path):
    for n in range(8):
        write(tmp_path / f"site={n}" / "a.parquet", {"id": range(10 * n, 11 * n + 1)})
    train, test = (
        set(next(iter(Reader(tmp_path, part=half, key="site")))["site"])
        for half in [(0, 0.5), (0.5, 1)]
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


@pytest.mark.parametrize(("key", "message"), [(2**64, "past 64 bits"), ("1.5", "whole numbers")])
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
