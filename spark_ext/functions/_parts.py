"""Select the rows that a loader's `part` reads. `spark_ext.part_hash` defines which those are."""

import numbers
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import convert, part_hash
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._kernels import (
    ColumnOrName,
    as_column,
    batch_kernel,
    parameter_names,
)

_WRONG_TYPE = f"part needs a key of {part_hash.KEY_TYPES}, as the loaders do."
_TOO_LARGE = "part got a key past 64 bits. Cast the column to text, for the loader too."


def part(key: ColumnOrName, low: float, high: float) -> Column:
    """Return whether a row is one that a loader reads with `part=(low, high)` and this `key`.

    The key holds whole numbers, text or bytes. A null key gives null, and so is in no part.
    """
    _check_bounds(low, high)
    key = as_column(key)
    dropped_bits = 64 - part_hash.FRACTION_BITS
    fraction = F.shiftrightunsigned(_hash(key), dropped_bits) / 2.0**part_hash.FRACTION_BITS
    is_in_part = (fraction >= float(low)) & (fraction < float(high))
    return F.when(key.isNotNull(), is_in_part).alias("part")


def _hash(key: Column) -> Column:
    """Hash a key of any type, which is not known until Spark analyses the query.

    Spark keeps only the branch for that type. But it first checks the casts in all of them, and
    text is the only type that every other can be cast to.
    """
    type_name = F.typeof(key)
    text = key.cast("string")
    decimal = text.try_cast("decimal(38,0)")
    # Spark reads a uint64 column as decimals, whereas a loader hashes its 64 bits.
    signed = F.when(decimal >= F.lit(Decimal(2**63)), decimal - F.lit(Decimal(2**64)))
    bits = F.when(decimal < F.lit(Decimal(2**64)), F.coalesce(signed, decimal).try_cast("long"))
    checked_bits = F.coalesce(bits, convert.failing_column(_TOO_LARGE).cast("long"))
    return (
        F.when(
            type_name.isin("tinyint", "smallint", "int", "bigint"), F.xxhash64(text.cast("long"))
        )
        .when(type_name.like("decimal(%,0)"), F.xxhash64(checked_bits))
        .when(type_name == "binary", F.xxhash64(key))
        # As bytes, text has the same hash under any collation.
        .when(type_name.rlike("^(string|char|varchar)"), F.xxhash64(text.cast("binary")))
        .otherwise(convert.failing_column(_WRONG_TYPE).cast("long"))
    )


def _check_bounds(low: Any, high: Any) -> None:
    are_numbers = all(
        isinstance(bound, numbers.Real | Decimal) and not isinstance(bound, bool)
        for bound in (low, high)
    )
    if not are_numbers or not 0 <= low < high <= 1:
        raise UserError(
            f"part got the bounds {low} and {high}, expected two rising numbers from 0 to 1, "
            "such as 0.8 and 1."
        )


@batch_kernel("part", T.BooleanType())
def _part(*columns: pa.Array) -> pa.Array:
    """The form for SQL, in which the bounds are columns too."""
    parameter_names(part, "part", columns)
    keys, lows, highs = columns
    rows = pa.table({"key": keys, "low": lows, "high": highs, "row": np.arange(len(keys))})
    rows = rows.drop_null()
    results = np.ma.masked_all(len(keys), bool)
    if len(rows):
        for bounds in rows.group_by(["low", "high"]).aggregate([]).to_pylist():
            _check_bounds(**bounds)
        fractions = _fractions(rows["key"].combine_chunks())
        is_in_part = (fractions >= _as_doubles(rows["low"])) & (
            fractions < _as_doubles(rows["high"])
        )
        results[rows["row"].to_numpy()] = is_in_part
    return pa.array(results)


def _fractions(keys: pa.Array) -> np.ndarray:
    if not part_hash.is_hashable(keys.type):
        raise UserError(_WRONG_TYPE)
    try:
        return part_hash.fractions(keys)
    except OverflowError:
        raise UserError(_TOO_LARGE) from None


def _as_doubles(bounds: pa.ChunkedArray) -> np.ndarray:
    """In SQL, 0.8 is a decimal. Through text, it becomes the same double as it is in Python."""
    return np.asarray(bounds.cast(pa.string()).cast(pa.float64()))
