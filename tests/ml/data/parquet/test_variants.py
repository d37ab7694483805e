"""Shredded variants, decoded again by pyspark's own reader of the encoding."""

import datetime as dt
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql.types import VariantVal

from ndspark.ml.data import Reader
from ndspark.spark_ext import UserError, columns, write_table
from tests.conftest import NEEDS_DELTA
from tests.ml.data.tables import write

NO_KEYS = b"\x01\x00\x00"


def value_of(cell):
    return None if cell is None else VariantVal(**cell).toPython()


def rows_of(table):
    return [row for batch in Reader(table) for row in columns.rows(batch)]


@pytest.mark.parametrize("format", ["parquet", pytest.param("delta", marks=NEEDS_DELTA)])
def test_files_that_spark_shredded_differently_keep_their_values(spark, tmp_path, format):
    table = tmp_path / "t"
    if format == "delta":
        spark.sql(f"""CREATE TABLE delta.`{table}` (id INT, v VARIANT, s STRUCT<w: VARIANT>)
            USING delta TBLPROPERTIES
            ('delta.enableVariantShredding' = 'true', 'delta.columnMapping.mode' = 'id')""")
    common = [{"b": n, "list": [{"x": "é" * n}, None], "o": {"t": True}} for n in range(30)]
    rare = [{"a": None, "b": "text", "c": [1], "o": {"z": 1, "t": False}}, {"list": []}, {}, None]
    expected = []
    for values in ([*common, *rare], ["other", "texts"]):
        rows = list(enumerate(map(json.dumps, values), len(expected)))
        df = spark.createDataFrame(rows, "id int, j string").coalesce(1)
        df = df.selectExpr("id", "parse_json(j) v", "named_struct('w', parse_json(j)) s")
        write_table(df, table, format=format, mode="append")
        expected += values
    found = sorted(rows_of(table), key=lambda row: row["id"])
    assert [value_of(row["v"]) for row in found] == expected
    assert [value_of(row["s"]["w"]) for row in found] == expected


@pytest.mark.parametrize(
    "typed",
    [
        *(pa.array([-100], t) for t in ("int8", "int16", "int32", "int64", "float32", "float64")),
        *(pa.array([Decimal("-" + "7" * n + ".25")]) for n in (1, 12, 24)),
        pa.array([False]),
        pa.array([b"\0\xff"]),
        pa.array([dt.date(1969, 5, 4)]),
        pa.array([dt.datetime(2020, 1, 2, 3, 4, 5, 6)]),
        pa.array([dt.datetime(2020, 1, 2, 3, 4, 5, 6, dt.UTC)]),
    ],
    ids=lambda typed: str(typed.type),
)
def test_each_type_is_kept_in_lists_and_maps_of_another_tools_file(tmp_path, typed):
    variant = pa.StructArray.from_arrays([pa.array([NO_KEYS]), typed], ["metadata", "typed_value"])
    pair = variant.take([0, None])
    lists, maps = (
        pa.ListArray.from_arrays([0, 2], pair),
        pa.MapArray.from_arrays([0, 2], ["a", "b"], pair),
    )
    (row,) = rows_of(write(tmp_path / "t", {"list": lists, "map": maps}))
    for cells in (row["list"], row["map"].values()):
        assert list(map(value_of, cells)) == [typed[0].as_py(), None]


def test_a_shredded_file_follows_a_whole_one(tmp_path):
    whole = VariantVal.parseJson('"first"')
    write(tmp_path / "0.parquet", {"v": [{"metadata": whole.metadata, "value": whole.value}]})
    write(tmp_path / "1.parquet", {"v": [{"metadata": NO_KEYS, "typed_value": "second"}]})
    assert [value_of(row["v"]) for row in rows_of(tmp_path)] == ["first", "second"]


def test_a_field_that_the_metadata_lacks_is_an_error(tmp_path):
    cell = {"metadata": NO_KEYS, "typed_value": {"a": {"typed_value": 1}}}
    pq.write_table(pa.table({"v": [cell]}), tmp_path / "0.parquet")
    with pytest.raises(UserError, match=r"0\.parquet.*variant is damaged"):
        rows_of(tmp_path)
