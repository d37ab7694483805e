"""What must be alike on every Spark. `make test SPARK=4.0` takes these through the other paths."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyspark
import pytest
from pyspark.sql import functions as F
from pyspark.sql import types as T

import ndspark as nd
from ndspark.spark_ext import convert, versions
from ndspark.spark_ext.spark import site


def identity(returns):
    def same(values: pa.Array) -> pa.Array:
        return values

    return versions.arrow_udf(same, returns)


def test_a_udf_keeps_what_pandas_would_lose(spark):
    schema = "big long, odd float, pair struct<a:long>, items array<long>, late timestamp"
    late = datetime(9000, 1, 1, tzinfo=UTC)
    rows = [
        (2**62 + 1, float("nan"), (None,), [2**62 + 1, None], late),
        (None, None, None, None, None),
    ]
    df = spark.createDataFrame(rows, schema).coalesce(1)
    same = df.select(*(identity(f.dataType)(f.name).alias(f.name) for f in df.schema))
    assert repr(same.collect()) == repr(df.collect())


def test_a_udf_chains_with_a_users_pandas_udf(spark):
    @F.pandas_udf("long")
    def doubled(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        return map(lambda series: pd.Series(series.to_numpy("int64") * 2), batches)  # noqa: C417

    same = identity(T.LongType())
    values = doubled(same("id")), same(doubled("id")), same(same("id")), same(doubled(same("id")))
    assert spark.range(3, 4, numPartitions=1).select(*values).first() == (6, 6, 3, 6)


def test_sql_gives_kinds_and_sees_the_true_types(spark):
    def boxed(values: pa.Array) -> pa.Array:
        return nd.spark_ext.cells.from_numpy(values.to_numpy()[:, None])

    versions.register_udf(spark, "boxed", versions.arrow_udf(boxed, nd.NDArrayType()))
    (cell,) = spark.sql("SELECT boxed(CAST(1.5 AS FLOAT))").first()
    np.testing.assert_array_equal(cell, np.float32([1.5]), strict=True)


def test_a_timestamp_beside_a_kind_stays_as_it_is(spark):
    wanted = T.StructType().add("at", "timestamp").add("point", nd.PointType())
    second = 1_730_615_400  # the second 01:30 of that night in New York
    value = F.expr(f"struct(timestamp_seconds({second}), struct(1D, 2D, 3D))")
    row = spark.range(1).select(convert.wrap(value, wanted).alias("v"))
    assert row.select(F.unix_seconds("v.at"), "v.point").first() == (second, nd.Point(1, 2, 3))


def test_connectors_are_as_old_as_sparks_own_hadoop():
    version = versions.hadoop_package("hadoop-aws").rpartition(":")[2]
    assert (
        Path(pyspark.__file__)
        .with_name("jars")
        .joinpath(f"hadoop-client-api-{version}.jar")
        .exists()
    )


@pytest.mark.parametrize(
    ("spark_line", "delta", "needs", "expected"),
    [
        ((4, 0), "4.0.1", "pyspark>=4.0.0", "io.delta:delta-spark_2.13:4.0.1"),
        ((4, 0), "4.4.1", "pyspark<=4.2.0,>=4.0.1", "io.delta:delta-spark_4.0_2.13:4.4.1"),
        ((4, 2), "4.4.1", "pyspark<=4.2.0,>=4.0.1", "io.delta:delta-spark_4.2_2.13:4.4.1"),
        ((4, 3), "4.4.1", "pyspark<=4.2.0,>=4.0.1", None),
        ((4, 1), "4.0.1", "pyspark>=4.0.0", None),
        ((4, 1), "4.1.0", "pyspark>=4.0.1", "io.delta:delta-spark_4.1_2.13:4.1.0"),
        ((4, 2), "4.1.0", "pyspark>=4.0.1", None),
    ],
)
def test_deltas_jar_follows_both_versions(monkeypatch, spark_line, delta, needs, expected):
    monkeypatch.setattr(versions, "SPARK", spark_line)
    monkeypatch.setattr(versions, "require", lambda *_: None)
    monkeypatch.setattr(versions.metadata, "version", lambda _: delta)
    monkeypatch.setattr(versions.metadata, "requires", lambda _: ["other>=9", needs])
    if expected:
        assert versions.delta_package() == expected
    else:
        with pytest.raises(nd.UserError, match=rf"{delta} has no jar for Spark 4\.{spark_line[1]}"):
            versions.delta_package()


def test_a_sites_delta_counts_under_either_name():
    theirs = {site.PACKAGES: "io.delta:delta-spark_2.13:4.0.0"}
    assert (
        site.merge_settings({site.PACKAGES: "io.delta:delta-spark_4.0_2.13:4.4.1"}, theirs, {})
        == theirs
    )
