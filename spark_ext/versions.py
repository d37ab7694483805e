"""What differs between versions of Spark. No other module asks which one it has.

A Spark session needs version 4.0 to 4.3. With pyspark 3.5 the package still imports, and whatever
needs no JVM works. The stand-ins for Arrow UDFs, which 4.0 lacks, are in `spark40_udfs`.
"""

from collections.abc import Callable
from importlib import metadata
from typing import Any

import pyarrow as pa
import pyspark
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas import types as arrow_types

from ndspark.spark_ext import spark40_udfs
from ndspark.spark_ext.errors import UserError, require


def _major_minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


SPARK = _major_minor(pyspark.__version__)
# The supported versions of Spark, each with the version of Hadoop that it bundles.
_HADOOP_VERSIONS: dict[tuple[int, ...], str] = {
    (4, 0): "3.4.1",
    (4, 1): "3.4.2",
    (4, 2): "3.5.0",
    (4, 3): "3.5.0",
}
# From 4.2, converting a type to Arrow needs a time zone. Earlier versions always use UTC.
_IN_UTC: dict[str, Any] = {"timezone": "UTC"} if SPARK >= (4, 2) else {}
# From 4.1, Spark reads Parquet's half floats, and its untyped fields that are always null.
READS_VOID_AND_HALVES = SPARK >= (4, 1)
# Every session needs these settings. Spark 4.0's vectorised reader fails on a nested UDT.
SETTINGS = (
    {"spark.sql.parquet.enableNestedColumnVectorizedReader": "false"} if SPARK < (4, 1) else {}
)


def check_spark() -> None:
    """Refuse a version of Spark that ndspark cannot run a session on."""
    if SPARK not in _HADOOP_VERSIONS:
        raise UserError(
            f"this needs Spark 4.0 to 4.3, and pyspark is {pyspark.__version__}. The loaders, the "
            "graph tools and compressing with arrays in memory work as it is. For the rest, run: "
            "pip install 'pyspark>=4,<4.4'"
        )


def hadoop_package(name: str) -> str:
    """Return the Maven coordinates of a Hadoop connector that matches the Hadoop inside Spark."""
    check_spark()
    return f"org.apache.hadoop:{name}:{_HADOOP_VERSIONS[SPARK]}"


def delta_package() -> str:
    """Return the Maven coordinates of the installed delta-spark's jar for this Spark."""
    from packaging.requirements import Requirement

    require("delta", "delta")
    delta_version = metadata.version("delta-spark")
    spark_version = f"{SPARK[0]}.{SPARK[1]}"
    requirements = map(Requirement, metadata.requires("delta-spark") or ())
    accepted = next(item.specifier for item in requirements if item.name == "pyspark")
    # The accepted range can start at a patch release, as `>=4.0.1` does.
    accepts_spark = f"{spark_version}.0" in accepted or f"{spark_version}.1" in accepted
    # Delta 4.0 and 4.1 declare no upper bound, but have no jar for a Spark newer than themselves.
    if not accepts_spark or _major_minor(delta_version) < SPARK:
        raise UserError(
            f"delta-spark {delta_version} has no jar for Spark {spark_version}. "
            "For a pair that fits, run: pip install 'delta-spark>=4.4.1'"
        )
    if _major_minor(delta_version) == (4, 0):  # It has one jar, with no Spark version in its name.
        return f"io.delta:delta-spark_2.13:{delta_version}"
    return f"io.delta:delta-spark_{spark_version}_2.13:{delta_version}"


def check_delta_zone(spark: SparkSession) -> None:
    """Refuse a session in which Delta would shift the values of a timestamp partition column.

    Delta 4.0 writes such a value in the session's time zone, and reads it back in the JVM's.
    """
    if SPARK > (4, 0) or not _has_jvm(spark):
        return
    jvm: Any = spark._jvm
    zone_name = spark.conf.get("spark.sql.session.timeZone")
    session_zone = jvm.org.apache.spark.sql.catalyst.util.DateTimeUtils.getZoneId(zone_name)
    java_zone = jvm.java.time.ZoneId.systemDefault()
    if session_zone.getRules().equals(java_zone.getRules()):
        return
    jar_version = getattr(getattr(jvm.io.delta, "package$"), "MODULE$").VERSION()
    if jar_version.startswith("4.0."):
        raise UserError(
            f"Delta {jar_version} would shift the timestamps of a partition, since the session's "
            f"time zone is {zone_name} and Java's is {java_zone.getId()}. Set "
            "spark.sql.session.timeZone to the latter, or run: pip install 'delta-spark>=4.4.1'"
        )


def to_arrow_type(data_type: T.DataType) -> pa.DataType:
    return arrow_types.to_arrow_type(data_type, **_IN_UTC)  # noqa: TID251


def to_arrow_schema(schema: T.StructType) -> pa.Schema:
    return arrow_types.to_arrow_schema(schema, **_IN_UTC)


def from_arrow_type(arrow_type: pa.DataType) -> T.DataType:
    return arrow_types.from_arrow_type(arrow_type, prefer_timestamp_ntz=True)


def bytes_of(rows: pa.Table | pa.RecordBatch) -> int:
    """Return the size of the rows' buffers. Use this in place of pyarrow's `nbytes`.

    Spark 4.0 sends an empty list of lists without its offsets, on which `nbytes` crashes Python.
    """
    return int(rows.get_total_buffer_size())


def to_objects(column: pa.Array, udt: T.UserDefinedType) -> list[Any]:
    """Return the objects that a column stores, as Spark's `collect` would."""
    if SPARK < (4, 0):
        return [spark40_udfs.deserialize_udts(value, udt) for value in column.to_pylist()]
    # This module imports pandas, which is slow, so it is loaded only when needed.
    from pyspark.sql.conversion import ArrowTableToRowsConversion

    table = pa.table({"value": column})
    schema = T.StructType().add("value", udt)
    return [row[0] for row in ArrowTableToRowsConversion.convert(table, schema)]


def from_rows(rows: list[Any], schema: T.StructType) -> pa.Table:
    """Convert Python rows, which may hold UDT values, to Arrow as `createDataFrame` would."""
    from pyspark.sql.conversion import LocalDataToArrowConversion  # Spark 3.5 lacks this module.

    use_large_var_types = False
    return LocalDataToArrowConversion.convert(rows, schema, use_large_var_types)


def arrow_udf(function: Callable[..., Any], returns: T.DataType | str) -> Callable[..., Column]:
    """Make a UDF of a function over Arrow arrays.

    Its type hints say whether it takes the arrays of one batch, or an iterator over all batches.
    """
    check_spark()
    if SPARK >= (4, 1):
        return F.arrow_udf(function, returns)  # type: ignore[call-overload]  # noqa: TID251
    return spark40_udfs.arrow_udf(function, returns)


def as_udt(value: Column, data_type: T.DataType) -> Column:
    """Cast a value of plain structs to `data_type`, which has UDTs in their places."""
    if SPARK < (4, 1):
        return spark40_udfs.deserializing_udf(data_type)(value)

    # Spark has no cast to a UDT, but it accepts a plain struct as a UDF's result of that type.
    def restore(values: pa.Array) -> pa.Array:
        return values

    return arrow_udf(restore, data_type)(value)


def register_udf(spark: SparkSession, name: str, udf: Any) -> None:
    """Make what `arrow_udf` returned callable from SQL."""
    spark.udf.register(name, udf)
    if isinstance(udf, spark40_udfs.TwoStepUdf) and _has_jvm(spark):
        spark40_udfs.chain_sql_function(spark, name, spark40_udfs.deserializing_udf(udf.returns))


def _has_jvm(spark: SparkSession) -> bool:
    """Tell whether Python can call into the session's JVM, which Spark Connect does not allow."""
    return hasattr(spark, "_jsparkSession")
