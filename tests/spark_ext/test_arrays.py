"""NumPy arrays as values in Spark rows."""

import numpy as np
import pytest
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import NDArrayType, UserError, cells, read_table, view, write_table
from tests.conftest import DELTA_FORMAT

GRID = np.random.default_rng(0).uniform(0, 100, (4, 6))
CASES = [
    *(GRID.astype(name) for name in cells.DTYPES),
    GRID + 1j * GRID[::-1],
    np.array([np.nan, -np.inf, -0.0]),
    np.array([2**64 - 1], np.uint64),
    np.array(7, np.int16),
    np.empty((3, 0, 2), np.float32),
    np.asfortranarray(GRID),
    GRID[::-2, 1::3],
    GRID.astype(">f4"),
    None,
]
SCHEMA = (
    T.StructType()
    .add("id", "long")
    .add("a.b", NDArrayType())
    .add("list", T.ArrayType(NDArrayType()))
    .add("struct", T.StructType().add("n", "long").add("inner", T.ArrayType(NDArrayType())))
    .add("map", T.MapType(T.StringType(), NDArrayType()))
)


@pytest.fixture(scope="module")
def df(spark):
    values = [None if case is None else view(case) for case in CASES]
    rows = [
        (i, a, [a, values[i - 1]], None if a is None else (i, [a]), {"k": a})
        for i, a in enumerate(values)
    ]
    return spark.createDataFrame(rows, SCHEMA)


def assert_same(found, expected):
    if expected is None:
        assert found is None
    else:
        np.testing.assert_array_equal(found, expected.astype(expected.dtype.name), strict=True)
        assert found.flags.writeable


def assert_all_cases(rows):
    assert sorted(row[0] for row in rows) == list(range(len(CASES)))
    for i, top, (first, second), struct, mapping in rows:
        for found in (top, first, struct and struct["inner"][0], mapping["k"]):
            assert_same(found, CASES[i])
        assert_same(second, CASES[i - 1])
        assert (struct is None) == (CASES[i] is None)


def test_collect_after_a_shuffle_and_a_join(spark, df):
    assert_all_cases(df.repartition(3).join(spark.range(100).hint("merge"), "id").collect())


def test_to_pandas(df):
    assert_all_cases(list(df.toPandas().itertuples(index=False)))


def test_from_pandas(spark, df):
    assert_all_cases(spark.createDataFrame(df.toPandas(), SCHEMA).collect())


@pytest.mark.parametrize("format", ["parquet", DELTA_FORMAT])
def test_through_a_table_and_then_a_udf(spark, df, tmp_path, format):
    write_table(df, tmp_path / "a table [é]", format=format)
    back = read_table(spark, tmp_path / "a table [é]")
    assert back.schema == SCHEMA
    assert_all_cases(back.collect())

    transposed = F.udf(lambda a: None if a is None else np.asarray(a).T, NDArrayType())
    for i, found in back.select("id", transposed("`a.b`")).collect():
        assert_same(found, None if CASES[i] is None else CASES[i].T)


def test_a_bare_parquet_write_opens(spark, df, tmp_path):
    df.write.parquet(str(tmp_path / "t"))
    assert_all_cases(read_table(spark, tmp_path / "t").collect())


def test_an_object_array_from_a_udf_is_refused(spark, tmp_path):
    objects = F.udf(lambda i: np.array([{}]), NDArrayType())
    with pytest.raises(UserError, match="dtype is object"):
        write_table(spark.range(1).select(objects("id")), tmp_path / "t")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["parquet", DELTA_FORMAT])
def test_6_mb_cells_at_the_default_heap(spark, tmp_path, format):
    count = 200 if format == "parquet" else 120  # past the 100 rows that Spark buffers by default

    def cell(i):
        return np.arange(i, i + 1_500_000, dtype=np.int32)

    rows = spark.range(count, numPartitions=1).select("id", F.udf(cell, NDArrayType())("id"))
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 4)  # for the UDF's own output
    try:
        write_table(rows.toDF("id", "a"), tmp_path / "t", format=format)
    finally:
        spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")
    is_whole = F.udf(lambda i, a: np.array_equal(a, cell(i)), "boolean")
    assert read_table(spark, tmp_path / "t").where(is_whole("id", "a")).count() == count
