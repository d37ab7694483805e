"""Find the class names of a column that has lost them, in the files that its numbers come from.

`spark.read.parquet` ignores the names of a Hugging Face `ClassLabel`, and even a cast drops those
that `read_table` found. But the user may also have renumbered the classes. So a file's names are
taken only if each number in the column is still the one that the file has in that place.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import pyarrow.parquet as pq
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.metrics.reading.label_names import DeclaredNames, LabelNames, UnprovenNames
from ndspark.spark_ext import convert, files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark.scans import normalize_input_file
from ndspark.spark_ext.storage import class_names
from ndspark.spark_ext.storage.table import DataFile


def recover(df: DataFrame, label: str) -> LabelNames:
    """Return the names for a column of class numbers, or of lists of them. There may be none."""
    label_type = df.schema[label].dataType
    is_list = isinstance(label_type, T.ArrayType)
    if not isinstance(getattr(label_type, "elementType", label_type), T.IntegralType):
        return {}
    # Spark may hold credentials for a store that Python lacks, so only local files are opened.
    uri = min((uri for uri in df.inputFiles() if uri.startswith("file:")), default=None)
    names = _names_in_file(uri, label) if uri else None
    if not names:
        return {}
    if not _knows_places(df):
        return UnprovenNames(enumerate(names))
    if _are_as_stored(_first_places(df, label, is_list), label, names):
        return DeclaredNames(enumerate(names))
    return {}


def _names_in_file(uri: str, label: str) -> list[str] | None:
    with suppress(UserError):  # The file need not be Parquet.
        path = normalize_input_file(uri)
        file = DataFile(path, files.info(path).size)
        return class_names.in_file(file, T.StructType().add(label, "long")).get((label,))
    return None


def _knows_places(df: DataFrame) -> bool:
    """Say whether Spark can tell each row's place in its file, as it cannot in Delta or a union."""
    with suppress(AnalysisException):
        (field,) = df.select(df["_metadata"]).schema
        return "row_index" in getattr(field.dataType, "names", ())
    return False


def _first_places(df: DataFrame, label: str, is_list: bool) -> list[Row]:
    """Return each distinct number, with the file, the row and the item at which it first stands."""
    labels = convert.column(label) if is_list else F.array(convert.column(label))
    rows = df.select(labels.alias("labels"), "_metadata.file_path", "_metadata.row_index")
    items = rows.select("file_path", "row_index", F.posexplode("labels").alias("item", "number"))
    place = F.min(F.struct("file_path", "row_index", "item")).alias("place")
    return (
        items.dropna(subset="number")
        .groupBy("number")
        .agg(place)
        .select("number", "place.*")
        .collect()
    )


def _are_as_stored(places: Sequence[Row], label: str, names: list[str]) -> bool:
    """Say whether the files have these numbers in these places, under the same names."""
    uris = {place.file_path for place in places}  # A row that an outer join added has none.
    if None in uris or any(_names_in_file(uri, label) != names for uri in uris):
        return False
    read = cache(lambda uri: pq.ParquetFile(normalize_input_file(uri)).read([label])[label])
    for place in places:
        cell = read(place.file_path)[place.row_index].as_py()
        stored = cell if isinstance(cell, list) else [cell]
        if stored[place.item : place.item + 1] != [place.number]:
            return False
    return True
