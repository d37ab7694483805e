"""Recognise the UDTs among an Arrow UDF's arguments, which arrive as plain structs."""

from pyspark.sql import types as T

from ndspark.spark_ext import kinds


class VectorUDT(T.UserDefinedType):
    """A stand-in for MLlib's vector type, whose import would slow the start of every session.

    It must have the same name as MLlib's class, because Spark finds the real class by that name.
    """

    kind = kinds.VECTOR

    @classmethod
    def sqlType(cls) -> T.StructType:
        return (
            T.StructType()
            .add("type", T.ByteType(), nullable=False)
            .add("size", T.IntegerType())
            .add("indices", T.ArrayType(T.IntegerType(), containsNull=False))
            .add("values", T.ArrayType(T.DoubleType(), containsNull=False))
        )

    @classmethod
    def module(cls) -> str:
        return "pyspark.ml.linalg"

    @classmethod
    def scalaUDT(cls) -> str:
        return "org.apache.spark.ml.linalg.VectorUDT"

    def simpleString(self) -> str:
        return "vector"


def with_inferred_udts(data_type: T.DataType) -> T.DataType:
    """Return the type with a UDT in place of each struct that has exactly that UDT's fields."""
    udt_classes: list[type[T.UserDefinedType]] = [VectorUDT, *kinds.builtins().values()]
    for udt_class in udt_classes:
        if udt_class.sqlType().simpleString() == data_type.simpleString():
            return udt_class()
    return kinds.map_children(data_type, with_inferred_udts)
