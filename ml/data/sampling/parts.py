"""The option `part`, which splits a table by a hash of each row's key: that of Spark's `xxhash64`.

Users rely on a row never changing its part, so the arithmetic here must never change.
"""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T
from xxhash import xxh64_intdigest

from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import partitions
from ndspark.spark_ext.storage.table import DataFile, Table

_SPARK_SEED = 42
_BYTE_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
# These are the constants of the XXH64 algorithm.
_PRIME_1 = 0x9E3779B185EBCA87
_PRIME_2 = 0xC2B2AE3D27D4EB4F
_PRIME_3 = 0x165667B19E3779F9
_PRIME_4 = 0x85EBCA77C2B2AE63
_PRIME_5 = 0x27D4EB2F165667C5


@dataclass(frozen=True)
class TablePart:
    """The rows whose key hashes to a number from `low` up to, but not including, `high`."""

    key: LoaderColumn
    low: float
    high: float

    def contains(self, keys: pa.Array) -> np.ndarray:
        """Return whether each key falls in this part."""
        if pa.types.is_decimal(keys.type):
            keys = self._decimals_to_int64(keys)
        if pa.types.is_integer(keys.type):
            hashes = _xxh64_of_integers(keys.to_numpy().astype(np.uint64))
        else:
            blobs = keys.cast(pa.large_binary()).to_pylist()
            hashes = np.array([xxh64_intdigest(blob, _SPARK_SEED) for blob in blobs], np.uint64)
        fractions = (hashes >> 11) / 2**53  # A double holds the top 53 bits exactly.
        return (self.low <= fractions) & (fractions < self.high)

    def _decimals_to_int64(self, decimals: pa.Array) -> pa.Array:
        try:
            return decimals.cast(pa.int64())
        except pa.ArrowInvalid:
            raise UserError(
                f"the key {self.key.name!r} has a number past 64 bits. Cast the column to text."
            ) from None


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
    if not _is_hashable(key.arrow_type):
        raise UserError(
            f"the key {key.name!r} is {kinds.describe(key.data_type)}, expected "
            "whole numbers, text or bytes. Name such a column with key=."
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


def _is_hashable(key_type: pa.DataType) -> bool:
    if pa.types.is_decimal(key_type):
        return bool(key_type.scale == 0)
    is_bytes = key_type in _BYTE_TYPES or pa.types.is_fixed_size_binary(key_type)
    return bool(is_bytes or pa.types.is_integer(key_type))


def _xxh64_of_integers(values: np.ndarray) -> np.ndarray:
    """Return XXH64 of each number's eight bytes. The xxhash package cannot hash an array."""
    x = _rotate_left(values * _PRIME_2, 31) * _PRIME_1
    x = _rotate_left(x ^ (_SPARK_SEED + _PRIME_5 + 8), 27) * _PRIME_1 + _PRIME_4
    x = (x ^ (x >> 33)) * _PRIME_2
    x = (x ^ (x >> 29)) * _PRIME_3
    return x ^ (x >> 32)


def _rotate_left(x: np.ndarray, bits: int) -> np.ndarray:
    return (x << bits) | (x >> (64 - bits))
