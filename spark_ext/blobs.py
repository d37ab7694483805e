"""Parquet writer settings for binary columns, which hold arrays and images."""

from collections.abc import Iterator

from pyspark.sql import SparkSession
from pyspark.sql import types as T


def prepare(spark: SparkSession, schema: T.StructType) -> bool:
    """Have the session write this schema's blobs plainly, and tell whether it has any.

    Without a dictionary, a loader can take a cell straight from the file. Without statistics,
    the writer does not hold two whole cells of every row group until the file ends. They are set
    on the session because Delta passes no such option on, and so that they hold for UPDATE too.
    """
    paths = list(_paths(schema, ()))
    for path in paths:
        spark.conf.set(f"parquet.enable.dictionary#{path}", "false")
        spark.conf.set(f"parquet.column.statistics.enabled#{path}", "false")
    return bool(paths)


def _paths(data_type: T.DataType, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(data_type, T.BinaryType):
        yield ".".join(path)
    elif isinstance(data_type, T.ArrayType):
        yield from _paths(data_type.elementType, (*path, "list", "element"))
    elif isinstance(data_type, T.MapType):
        yield from _paths(data_type.valueType, (*path, "key_value", "value"))
    elif isinstance(data_type, T.StructType):
        for field in data_type:
            name = field.metadata.get("delta.columnMapping.physicalName", field.name)
            yield from _paths(field.dataType, (*path, name))
