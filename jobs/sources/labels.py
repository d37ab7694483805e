"""Number the classes of a source, in agreement with the table that it is appended to."""

import unicodedata
from collections.abc import Iterable

from pyspark.sql import SparkSession
from pyspark.sql import types as T

from spark_ext import tables
from spark_ext.catalog import Table

CLASS_FIELDS = (T.StructField("label", T.LongType()), T.StructField("category", T.StringType()))


def canonical(name: str) -> str:
    """Spell a class name one way: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def known_classes(spark: SparkSession, table: Table | None) -> dict[str, int]:
    if table is None or not {"label", "category"} <= set(table.schema.names):
        return {}
    pairs = tables.scan(spark, table).select("category", "label").dropna().distinct().collect()
    return dict(map(tuple, pairs))


def number(names: Iterable[str], known: dict[str, int]) -> dict[str, int]:
    """Keep the known numbers, and give the other names the next ones, in sorted order."""
    new = sorted(set(names) - set(known))
    return known | {name: n for n, name in enumerate(new, max(known.values(), default=-1) + 1)}
