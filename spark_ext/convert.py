"""Column expressions that turn UDTs into the plain structs of a table, and back."""

from collections.abc import Callable

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_ext import kinds
from spark_ext.errors import UserError


def quoted(name: str) -> str:
    """Quote a name for SQL. `${` would be substituted even within the quotes."""
    if "${" in name:
        raise UserError(f"{name!r} cannot be named in SQL, since it holds '${{'. Rename it.")
    return "`" + name.replace("`", "``") + "`"


def column(name: str) -> Column:
    """Refer to a column by its exact name, even one with a dot or a backtick in it."""
    return F.col("`" + name.replace("`", "``") + "`")


def check_frame(df: object) -> None:
    if not isinstance(df, DataFrame):
        raise UserError(
            f"expected a Spark DataFrame, found {type(df).__module__}.{type(df).__name__}. "
            "Make one with read_table(spark, uri) or spark.createDataFrame."
        )


def to_structs(df: DataFrame) -> DataFrame:
    """Return `df` as a table stores it, each UDT a plain struct: the form for Delta's own MERGE."""
    return _each_column(df, unwrap)


def to_restored(df: DataFrame) -> DataFrame:
    """Replace each marked struct of a known kind, nested ones too, with its UDT."""
    return _each_column(df, lambda value, data_type: wrap(value, kinds.restored(data_type)))


def unwrap(value: Column, data_type: T.DataType) -> Column:
    """Return a value of `data_type` in its stored form."""
    if not _has_udt(data_type):
        return value
    return _plain(value, data_type).cast(kinds.stored(data_type))


def wrap(value: Column, data_type: T.DataType) -> Column:
    """Return a stored value as `data_type`.

    Spark has no cast to a UDT. An Arrow UDF that returns its input serves as one, and leaves the
    scan free to prune columns and push filters down.
    """
    if not _has_udt(data_type):
        return value

    def restore(values: pa.Array) -> pa.Array:
        return values

    udf = F.arrow_udf(restore, data_type)  # type: ignore[call-overload]
    return udf(value.cast(_unmarked(data_type)))


def _each_column(df: DataFrame, change: Callable[[Column, T.DataType], Column]) -> DataFrame:
    return df.select(
        *(change(column(f.name), f.dataType).alias(f.name, metadata=f.metadata) for f in df.schema)
    )


def _has_udt(data_type: T.DataType) -> bool:
    if isinstance(data_type, T.StructType):
        return any(_has_udt(field.dataType) for field in data_type)
    if isinstance(data_type, T.ArrayType):
        return _has_udt(data_type.elementType)
    if isinstance(data_type, T.MapType):
        return _has_udt(data_type.keyType) or _has_udt(data_type.valueType)
    return isinstance(data_type, T.UserDefinedType)


def _unmarked(data_type: T.DataType) -> T.DataType:
    """Return the type that Spark expects back from the UDF: it compares field metadata too."""
    if isinstance(data_type, T.UserDefinedType):
        return _unmarked(data_type.sqlType())
    return kinds.map_children(data_type, _unmarked)


def _plain(value: Column, data_type: T.DataType) -> Column:
    if not _has_udt(data_type):
        return value
    if isinstance(data_type, T.UserDefinedType):
        return _plain(F.unwrap_udt(value), data_type.sqlType())
    if isinstance(data_type, T.ArrayType):
        return F.transform(value, lambda item: _plain(item, data_type.elementType))
    if isinstance(data_type, T.MapType):
        keys = _plain(F.map_keys(value), T.ArrayType(data_type.keyType))
        return F.map_from_arrays(
            keys, _plain(F.map_values(value), T.ArrayType(data_type.valueType))
        )
    assert isinstance(data_type, T.StructType)
    children = [_plain(value[f.name], f.dataType).alias(f.name) for f in data_type]
    return F.when(value.isNotNull(), F.struct(*children))
