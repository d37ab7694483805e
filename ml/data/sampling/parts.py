"""The option `part`, which splits a table by a hash of its key: see `spark_ext.part_hash`."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.spark_ext import kinds, part_hash
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import partitions
from ndspark.spark_ext.storage.table import DataFile, Table


@dataclass(frozen=True)
class TablePart:
    """The rows whose key hashes to a number from `low` up to, but not including, `high`."""

    key: LoaderColumn
    low: float
    high: float

    def contains(self, keys: pa.Array) -> np.ndarray:
        """Return whether each key falls in this part."""
        try:
            fractions = part_hash.fractions(keys)
        except OverflowError:
            raise UserError(
                f"the key {self.key.name!r} has a number past 64 bits. Cast the column to text."
            ) from None
        return (self.low <= fractions) & (fractions < self.high)


def check_key(table: Table, key: LoaderColumn, key_type: str | None) -> None:
    """Refuse a key that has no hash, or whose hashes a new folder may have changed.

    A type that is inferred from folders' names turns from numbers to text when one name is text.
    Nothing says whether such a table was split before that or after, so the user must.
    """
    is_inferred = key.name in table.inferred_partitions
    if key_type is not None:
        if not is_inferred:
            raise UserError(
                f"key_type is for a key that only the folders' names hold, but the table records "
                f"the type of {key.name!r}. Leave it out."
            )
        return
    if is_inferred:
        names = {_folder_name(table, file, key.name) for file in table.files}
        texts = {name for name in names if name is not None}
        numbers = set(filter(_is_whole_number, texts))
        if numbers and texts - numbers:
            raise UserError(
                f"the folders of the key {key.name!r} have whole numbers, such as "
                f"{min(numbers)!r}, and other names, such as {min(texts - numbers)!r}. A number "
                "and its text fall in different parts, so say which is meant: key_type='number' "
                "keeps the split from when all the names were numbers, and key_type='text' keeps "
                "the split from when some were not."
            )
    if not part_hash.is_hashable(key.arrow_type):
        raise UserError(
            f"the key {key.name!r} is {kinds.describe(key.data_type)}, expected "
            f"{part_hash.KEY_TYPES}. Name such a column with key=."
        )


def folder_key(table: Table, file: DataFile, key: str, key_type: str) -> pa.Array:
    """Return the one key of a file's rows, from its folder's name and regardless of the others."""
    name = _folder_name(table, file, key)
    if key_type == "number" and name is not None and _is_whole_number(name):
        return pa.array([Decimal(name)], pa.decimal128(38, 0))
    return pa.array([name and partitions.unescape(name)], pa.string())


def _folder_name(table: Table, file: DataFile, column: str) -> str | None:
    """Return a file's value of a partition column as its folder spells it, still escaped."""
    names = partitions.in_path(table.uri, file.uri.removeprefix(f"{table.uri}/"))
    return list(names.values())[table.partition_by.index(column)]


def _is_whole_number(folder_name: str) -> bool:
    return isinstance(partitions.infer_type([folder_name]), T.IntegralType | T.DecimalType)
