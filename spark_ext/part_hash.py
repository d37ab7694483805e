"""The hash that splits a table into parts, for the loaders and for `functions.part`.

It is Spark's `xxhash64`, with any whole number taken as a long. Users rely on a row never changing
its part, so the arithmetic here must never change.
"""

from decimal import Decimal

import numpy as np
import pyarrow as pa
from xxhash import xxh64_intdigest

KEY_TYPES = "whole numbers, text or bytes"  # These are the keys that have a hash, for messages.
FRACTION_BITS = 53  # A double holds so many of a hash's top bits exactly.

_SPARK_SEED = 42
_BYTE_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
# These are the constants of the XXH64 algorithm.
_PRIME_1 = 0x9E3779B185EBCA87
_PRIME_2 = 0xC2B2AE3D27D4EB4F
_PRIME_3 = 0x165667B19E3779F9
_PRIME_4 = 0x85EBCA77C2B2AE63
_PRIME_5 = 0x27D4EB2F165667C5


def is_hashable(key_type: pa.DataType) -> bool:
    if pa.types.is_decimal(key_type):
        return bool(key_type.scale == 0)
    is_bytes = key_type in _BYTE_TYPES or pa.types.is_fixed_size_binary(key_type)
    return bool(is_bytes or pa.types.is_integer(key_type))


def fractions(keys: pa.Array) -> np.ndarray:
    """Hash each key, which must not be null, to a number from 0 up to 1.

    A decimal that fits neither an int64 nor a uint64 raises `OverflowError`.
    """
    if pa.types.is_decimal(keys.type):
        keys = _decimals_to_int64(keys)
    if pa.types.is_integer(keys.type):
        hashes = _xxh64_of_integers(keys.to_numpy().astype(np.uint64))
    else:
        blobs = keys.cast(pa.large_binary()).to_pylist()
        hashes = np.array([xxh64_intdigest(blob, _SPARK_SEED) for blob in blobs], np.uint64)
    return (hashes >> (64 - FRACTION_BITS)) / 2**FRACTION_BITS


def _decimals_to_int64(decimals: pa.Array) -> pa.Array:
    """Return each number's 64 bits. Spark reads a uint64 column as decimals, so those fit too."""
    try:
        return decimals.cast(pa.int64())
    except pa.ArrowInvalid:
        numbers: list[Decimal] = decimals.to_pylist()
        if max(numbers) >= 2**64:
            raise OverflowError from None
        return pa.array([int(n - 2**64 if n >= 2**63 else n) for n in numbers], pa.int64())


def _xxh64_of_integers(values: np.ndarray) -> np.ndarray:
    """Return XXH64 of each number's eight bytes. The xxhash package cannot hash an array."""
    x = _rotate_left(values * _PRIME_2, 31) * _PRIME_1
    x = _rotate_left(x ^ (_SPARK_SEED + _PRIME_5 + 8), 27) * _PRIME_1 + _PRIME_4
    x = (x ^ (x >> 33)) * _PRIME_2
    x = (x ^ (x >> 29)) * _PRIME_3
    return x ^ (x >> 32)


def _rotate_left(x: np.ndarray, bits: int) -> np.ndarray:
    return (x << bits) | (x >> (64 - bits))
