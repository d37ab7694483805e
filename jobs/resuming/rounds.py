"""Split a job's rows into rounds, each of which is one commit.

A round takes a range of keys, so that Spark can skip the files and row groups outside that range.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import convert

_SAMPLED_KEYS = 20_000  # Rounds start and end at keys from a sample of about this size.
_FIRST_ROWS_PER_TASK = 32  # The first round is short, and shows how fast the rows go.
_MAX_GROWTH = 4  # A round has at most this many times the rows of the one before.
_MIN_ROUND_SECONDS = 15.0
_MAX_ROUND_SECONDS = 600.0
_SHARE_OF_ELAPSED = 0.1  # A job that is killed repeats about this share of what it had done.
_MIN_TIMES_OVERHEAD = 5  # A round should take at least this many times what starting one does.


def sort_key(df: DataFrame, key: str) -> Column:
    """Return what ranges of keys are ordered by.

    A range's bounds pass through Python, which only integers and strings are sure to survive
    unchanged. Any other key is ordered by its hash.
    """
    if isinstance(df.schema[key].dataType, T.IntegralType | T.StringType):
        return convert.column(key)
    return F.xxhash64(convert.column(key))


def between(df: DataFrame, key: str, low: Any, high: Any) -> Column:
    """Return a condition that holds for every row with a `sort_key` from `low` to `high`."""
    if low is None:  # These are the bounds of no rows.
        return F.lit(False)
    if "\N{REPLACEMENT CHARACTER}" in f"{low}{high}":  # A bound may have lost bytes, if not UTF-8.
        return F.lit(True)
    return sort_key(df, key).between(low, high)


def split(rows: DataFrame, count: int, key: str, tasks: int) -> Iterator[tuple[DataFrame, int]]:
    """Yield each round of these `count` rows, with about how many are done after it.

    The time that the caller takes over a round decides the size of the next. There is always
    at least one round, so that a job with no rows still creates its table.
    """
    first_rows = _FIRST_ROWS_PER_TASK * tasks
    if count <= first_rows:
        yield rows, count
        return
    order = sort_key(rows, key)
    fraction = min(1.0, _SAMPLED_KEYS / count)
    keys = rows.select(order.alias("key")).sample(fraction=fraction, seed=0)
    bounds = [row[0] for row in keys.orderBy("key").collect()]

    job_started = time.monotonic()
    quickest = math.inf
    start = 0  # `start`, `end` and `step` count sampled keys, and not rows.
    step = max(1, int(first_rows * fraction))
    while start == 0 or start < len(bounds):
        round_started = time.monotonic()
        end = start + step
        # The first and the last range are open, to take the keys beyond the sample's.
        in_range = F.lit(True) if start == 0 else order >= bounds[start]
        if end < len(bounds):
            in_range &= order < bounds[end]
        yield rows.where(in_range), round(count * min(end / max(len(bounds), 1), 1.0))

        seconds = time.monotonic() - round_started
        quickest = min(quickest, seconds)
        target = _target_seconds(time.monotonic() - job_started, overhead=quickest)
        start = end
        step = max(1, int(step * min(_MAX_GROWTH, target / seconds)))


def _target_seconds(elapsed: float, overhead: float) -> float:
    """Return how long the next round should take. The quickest so far measures the `overhead`."""
    seconds = min(max(_SHARE_OF_ELAPSED * elapsed, _MIN_ROUND_SECONDS), _MAX_ROUND_SECONDS)
    return max(seconds, _MIN_TIMES_OVERHEAD * overhead)
