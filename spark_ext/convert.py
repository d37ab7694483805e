"""Column expressions that turn UDTs into the plain structs of a table, and back.

Delta refuses a UDT, so a table stores the UDT's underlying struct. Metadata on that struct, its
*mark*, says which UDT it stands for (see `kinds`).
"""

from collections.abc import Callable

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import kinds, versions
from ndspark.spark_ext.errors import UserError


def quoted(name: str) -> str:
    """Quote a name for SQL. Spark substitutes `${...}` even in quotes, so that is refused."""
    if "${" in name:
        raise UserError(f"{name!r} cannot be named in SQL, since it holds '${{'. Rename it.")
    return _in_backticks(name)


def column(name: str) -> Column:
    """Refer to a column by its exact name, even one with a dot or a backtick in it."""
    return F.col(_in_backticks(name))


def failing_column(message: str) -> Column:
    """Return a column that raises an error only in a query that uses it.

    The text imitates a Python traceback, so that `errors.explain_spark_errors` turns it into a
    `UserError`.
    """
    return F.raise_error(f"\n{UserError.__module__}.UserError: {message}\n\n").cast("string")


def check_frame(df: object) -> None:
    """Refuse a value that is not a Spark DataFrame, or a Spark that is not supported."""
    versions.check_spark()
    if not isinstance(df, DataFrame):
        raise UserError(
            f"expected a Spark DataFrame, found {type(df).__module__}.{type(df).__name__}. "
            "Make one with read_table(spark, uri) or spark.createDataFrame."
        )


def to_structs(df: DataFrame) -> DataFrame:
    """Return `df` as a table stores it, each UDT a plain struct: the form for Delta's own MERGE."""
    return _map_columns(df, unwrap)


def restore_udts(df: DataFrame) -> DataFrame:
    """Replace each marked struct of a known kind, nested ones too, with its UDT."""
    return _map_columns(df, lambda value, data_type: wrap(value, kinds.restored(data_type)))


def without_python_udts(df: DataFrame) -> DataFrame:
    """Return `df` with plain structs in each column that has a UDT unknown to the JVM."""
    changed = {
        field.name: without_udts(column(field.name), field.dataType)
        for field in df.schema
        if any(not udt.scalaUDT() for udt in kinds.udts(field.dataType))
    }
    return df.withColumns(changed) if changed else df


def unwrap(value: Column, data_type: T.DataType) -> Column:
    """Return a value of `data_type` in its stored form, with each UDT as a marked struct."""
    if not _has_udt(data_type):
        return value
    return without_udts(value, data_type).cast(kinds.stored(data_type))


def wrap(value: Column, data_type: T.DataType) -> Column:
    """Return a stored value as `data_type`, with UDTs in place of its marked structs.

    Spark has no cast to a UDT. A UDF that returns its input serves as one, and leaves the
    scan free to prune columns and push filters down.
    """
    if not _has_udt(data_type):
        return value
    return versions.as_udt(value.cast(unmarked(data_type)), data_type)


def unmarked(data_type: T.DataType) -> T.DataType:
    """Return the type with each UDT as its underlying struct, without a mark.

    Spark compares field metadata when it checks a UDF's result, so a value must have this type
    before a UDF can return it as a UDT.
    """
    if isinstance(data_type, T.UserDefinedType):
        return unmarked(data_type.sqlType())
    return kinds.map_children(data_type, unmarked)


def without_udts(value: Column, data_type: T.DataType) -> Column:
    """Return a value with each UDT, at any depth, as its underlying struct, without a mark."""
    if not _has_udt(data_type):
        return value
    if isinstance(data_type, T.UserDefinedType):
        return without_udts(F.unwrap_udt(value), data_type.sqlType())
    if isinstance(data_type, T.ArrayType):
        return F.transform(value, lambda item: without_udts(item, data_type.elementType))
    if isinstance(data_type, T.MapType):
        keys = without_udts(F.map_keys(value), T.ArrayType(data_type.keyType))
        items = without_udts(F.map_values(value), T.ArrayType(data_type.valueType))
        return F.map_from_arrays(keys, items)
    assert isinstance(data_type, T.StructType)
    children = [
        without_udts(value[field.name], field.dataType).alias(field.name) for field in data_type
    ]
    return F.when(value.isNotNull(), F.struct(*children))


def _map_columns(df: DataFrame, convert: Callable[[Column, T.DataType], Column]) -> DataFrame:
    """Apply `convert` to every column, keeping its name and its metadata."""
    columns = [
        convert(column(field.name), field.dataType).alias(field.name, metadata=field.metadata)
        for field in df.schema
    ]
    return df.select(*columns)


def _has_udt(data_type: T.DataType) -> bool:
    return any(kinds.udts(data_type))


def _in_backticks(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
