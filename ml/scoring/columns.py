"""Send a DataFrame's columns to Python through Arrow."""

from collections.abc import Iterable

from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ndspark.ml.answering.decoding import decimals_as_doubles, decoding_type
from ndspark.spark_ext import convert


def feed(df: DataFrame, names: Iterable[str]) -> tuple[list[Column], dict[str, T.DataType]]:
    """Return the expressions that send these columns to Python, and the types to decode them as.

    A column that is named twice is sent once. The expressions are called c0, c1 and so on.
    """
    selected: list[Column] = []
    types = {}
    for name in dict.fromkeys(names):
        data_type = df.schema[name].dataType
        types[name] = decoding_type(name, data_type)
        value = convert.column(name)  # A UDT reaches Arrow as its struct, with no conversion.
        sent_type = decimals_as_doubles(data_type)
        if sent_type != data_type:
            value = value.cast(sent_type)
        selected.append(value.alias(f"c{len(selected)}"))
    return selected, types
