"""Detect dates that old versions of Spark wrote by the Julian calendar.

Arrow reads every date as Gregorian, so it would shift such dates by several days.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ndspark.spark_ext.conform import is_list

_LEGACY_KEYS = (b"org.apache.spark.legacyDateTime", b"org.apache.spark.legacyINT96")
_LEGACY_VERSIONS = (b"1.", b"2.", b"3.0.")
# From these days on, both calendars give the same values.
_FIRST_SAFE_DATE = np.datetime64("1582-10-15")
_FIRST_SAFE_TIMESTAMP = np.datetime64("1900-01-01")


def uses_legacy_calendar(footer_metadata: Mapping[bytes, bytes]) -> bool:
    """Tell from a footer's key-value metadata whether Spark may have used its old calendar."""
    version = footer_metadata.get(b"org.apache.spark.version", b"")
    return version.startswith(_LEGACY_VERSIONS) or any(k in footer_metadata for k in _LEGACY_KEYS)


def has_early_dates(array: pa.Array) -> bool:
    """Tell whether any value, at any depth, lies where the two calendars differ."""
    if pa.types.is_struct(array.type):
        return any(map(has_early_dates, array.flatten()))
    if pa.types.is_map(array.type):
        return has_early_dates(array.values)
    if is_list(array.type):
        return has_early_dates(array.flatten())
    if pa.types.is_date(array.type):
        first_safe = _FIRST_SAFE_DATE
    elif pa.types.is_timestamp(array.type):
        first_safe = _FIRST_SAFE_TIMESTAMP
    else:
        return False
    return bool((array.drop_null().to_numpy(zero_copy_only=False) < first_safe).any())
