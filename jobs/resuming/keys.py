"""Compare the source's keys and inputs with the output's, at less cost than a join.

A join shuffles every key, which takes longer than a small model does. So checksums settle most
rows. Often the output is simply the source up to some key, and one checksum of each table shows it.
Otherwise the keys are hashed into buckets, with a checksum for each, and only the keys of buckets
that differ are compared one by one.
"""

from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.jobs.resuming import rounds
from ndspark.jobs.resuming.inputs import InputRecord, hash_files
from ndspark.jobs.resuming.same_job import HOW_TO_REPLACE
from ndspark.spark_ext import convert
from ndspark.spark_ext.errors import UserError

_BUCKETS = 2**14
_MAX_LISTED_BUCKETS = _BUCKETS // 4  # If more differ, all keys are compared one by one.


@dataclass(frozen=True)
class StoredRows:
    """An output as it was when the job began."""

    uri: str
    df: DataFrame
    record: InputRecord
    has_result: Column  # It is false for a row that failed, or that had a null input.
    has_unique_keys: bool  # It is true if a job with this key wrote it, and so checked them.
    has_same_source: bool = False  # It is true if it recorded the source's present fingerprint.


@dataclass(frozen=True)
class KeyComparison:
    """How the source's rows relate to the output's."""

    new_rows: DataFrame  # These are the source's rows whose keys the output lacks.
    new_count: int
    shared_count: int
    cells_differ: bool  # It is true if the input cells of any shared key have changed.


def compare_keys(df: DataFrame, key: str, stored: StoredRows | None) -> KeyComparison:
    """Compare a source with its output, if it has one yet. Refuse null and repeated keys."""
    buckets, source_range = None, F.lit(True)
    if stored and stored.has_unique_keys:
        if comparison := _compare_as_prefix(df, key, stored):
            return comparison
        buckets, source_range = _compare_buckets(df, stored.df, key)

    rows = _side(df, key, True, stored.record.source_cells() if stored else F.lit(0))
    if stored:
        # A key outside the source's range is not shared, so its inputs need not be read.
        inside, outside = stored.df.where(source_range), stored.df.where(~source_range)
        rows = rows.union(_side(inside, key, False, stored.record.stored_cells()))
        rows = rows.union(_side(outside, key, False, F.lit(0)))
    found = _summarise(rows, _in_buckets(F.col("key"), buckets))
    _check_unique(found, key, stored)

    new_rows = df
    if stored:
        may_be_new = _in_buckets(convert.column(key), buckets)
        may_be_new &= rounds.between(df, key, found.first_new, found.last_new)
        stored_keys = stored.df.where(may_be_new).select(convert.column(key))
        new_rows = join_on_key(df.where(may_be_new), stored_keys, key, "left_anti")
    # An aggregate over no rows is null.
    return KeyComparison(new_rows, found.new or 0, found.shared or 0, bool(found.cells_differ))


def _compare_as_prefix(df: DataFrame, key: str, stored: StoredRows) -> KeyComparison | None:
    """Compare an output that has exactly the source's keys up to its last, or else return None.

    A job that was stopped leaves such an output, and so does a source whose new keys count on.
    """
    if not isinstance(df.schema[key].dataType, T.IntegralType):
        return None
    keys = convert.column(key)

    def checksum(rows: DataFrame, *values: Column) -> Row:
        totals = F.max(keys), F.count("*"), F.bit_xor(F.xxhash64(keys, *values))
        return rows.agg(*totals).collect()[0]

    stored_keys = checksum(stored.df)
    last, count, _ = stored_keys
    shared = df.where(keys <= last)
    if last is None or tuple(checksum(shared)) != tuple(stored_keys):
        return None
    added = compare_keys(df.where((keys > last) | keys.isNull()), key, None)
    now = checksum(shared, stored.record.source_cells())
    before = checksum(stored.df, stored.record.stored_cells())
    return KeyComparison(added.new_rows, added.new_count, count, tuple(now) != tuple(before))


def join_on_key(rows: DataFrame, keys: DataFrame, key: str, how: str) -> DataFrame:
    """Filter `rows` by a semi or an anti join, without moving the key to the front."""
    return rows.join(keys, key, how).select(*map(convert.column, rows.columns))


def check_inputs(df: DataFrame, key: str, stored: StoredRows, cells_differ: bool) -> None:
    """Refuse an output that holds a result for other inputs than its key now has.

    The key may name another row altogether, so scoring it again could destroy a result.
    """
    record = stored.record
    if not cells_differ and not record.file_column:
        return
    pairs = _pairs(df, key, stored, stored.has_result)
    changed = F.col("cells") != F.col("stored_cells")
    if record.file_column:
        # A file that cannot be read gives a null. Its result stands, as that of a deleted row does.
        changed |= hash_files(F.col("uris")) != F.col("stored_files")
    count, first = pairs.where(changed).agg(F.count("*"), F.min("key")).collect()[0]
    if count:
        raise UserError(
            f"{stored.uri} holds results for other inputs than {count:,} of its keys now have, "
            f"such as {key} = {first!r}. {HOW_TO_REPLACE} Or delete those keys from it, and "
            "they are scored again."
        )


def changed_keys_without_result(df: DataFrame, key: str, stored: StoredRows) -> DataFrame:
    """Return the keys that got no result, and whose input cells have changed since."""
    pairs = _pairs(df, key, stored, ~stored.has_result)
    return pairs.where(F.col("cells") != F.col("stored_cells")).select(F.col("key").alias(key))


def _pairs(df: DataFrame, key: str, stored: StoredRows, chosen: Column) -> DataFrame:
    """Join the inputs' hashes of the source to those of the output's `chosen` rows."""
    record = stored.record
    keys = convert.column(key).alias("key")
    now = [keys, record.source_cells().alias("cells")]
    before = [keys, record.stored_cells().alias("stored_cells")]
    if record.file_column:
        now.append(record.source_uris().alias("uris"))
        before.append(convert.column(record.file_column).alias("stored_files"))
    return df.select(*now).join(stored.df.where(chosen).select(*before), "key")


def _side(df: DataFrame, key: str, is_source: bool, cells: Column) -> DataFrame:
    """Return one table's rows as a key, a count for each table, and a hash of the key and cells."""
    return df.select(
        convert.column(key).alias("key"),
        F.lit(int(is_source)).alias("in_source"),
        F.lit(int(not is_source)).alias("in_output"),
        F.xxhash64(convert.column(key), cells).alias("hash"),
    )


def _bucket(key: Column) -> Column:
    return F.pmod(F.xxhash64(key), F.lit(_BUCKETS))


def _in_buckets(key: Column, buckets: list[int] | None) -> Column:
    """Return whether a key is in one of these buckets. None stands for all of them."""
    if buckets is None:
        return F.lit(True)
    # One literal takes one call to the JVM, where `isin` would take several for each bucket.
    flags = bytearray(_BUCKETS)
    for bucket in buckets:
        flags[bucket] = 1
    return F.substring(F.lit(bytes(flags)), _bucket(key).cast("int") + 1, 1) == F.lit(b"\x01")


def _compare_buckets(df: DataFrame, out: DataFrame, key: str) -> tuple[list[int] | None, Column]:
    """Return the buckets whose keys differ, and a condition that every source key meets."""
    rows = _side(df, key, True, F.lit(0)).union(_side(out, key, False, F.lit(0)))
    # The least of some texts would make Spark aggregate by sorting, so only integers get a range.
    is_integer = isinstance(df.schema[key].dataType, T.IntegralType)
    source_key = F.when(F.col("in_source") == 1, F.col("key") if is_integer else F.lit(0))
    buckets = rows.groupBy(_bucket(F.col("key")).alias("bucket")).agg(
        F.sum(F.col("in_source") - F.col("in_output")).alias("surplus"),
        F.bit_xor("hash").alias("checksum"),
        F.min(source_key).alias("low"),
        F.max(source_key).alias("high"),
    )
    differs = (F.col("surplus") != 0) | (F.col("checksum") != 0)
    summary = buckets.agg(
        F.collect_list(F.when(differs, F.col("bucket"))), F.min("low"), F.max("high")
    )
    differing, low, high = summary.collect()[0]
    in_range = rounds.between(df, key, low, high) if is_integer else F.lit(True)
    # The condition is negated later, so a null key must not make it null.
    source_range = convert.column(key).isNotNull() & in_range
    return differing if len(differing) <= _MAX_LISTED_BUCKETS else None, source_range


def _summarise(rows: DataFrame, is_single: Column) -> Row:
    """Total the rows of both tables. Each key that `is_single` is a group, and the rest are one."""
    groups = rows.groupBy(
        is_single.alias("is_single"), F.when(is_single, F.col("key")).alias("key")
    )
    totals = groups.agg(
        F.sum("in_source").alias("in_source"),
        F.sum("in_output").alias("in_output"),
        F.bit_xor("hash").alias("checksum"),
    )
    is_new = F.col("in_output") == 0
    is_shared = (F.col("in_source") > 0) & ~is_new
    new_key = F.when(is_new, rounds.sort_key(totals, "key"))

    def first_bad(count: str) -> Column:
        most_allowed = F.col("key").isNotNull().cast("int")
        is_bad = F.col("is_single") & (F.col(count) > most_allowed)
        return F.min(F.when(is_bad, F.struct("key", count)))

    return totals.agg(
        F.count_if(is_new).alias("new"),
        F.sum(F.when(is_shared, F.col("in_source"))).alias("shared"),
        F.bool_or(is_shared & (F.col("checksum") != 0)).alias("cells_differ"),
        F.min(new_key).alias("first_new"),
        F.max(new_key).alias("last_new"),
        first_bad("in_source").alias("bad_in_source"),
        first_bad("in_output").alias("bad_in_output"),
    ).collect()[0]


def _check_unique(found: Row, key: str, stored: StoredRows | None) -> None:
    if found.bad_in_source:
        raise UserError(
            f"{_describe_bad_key(key, *found.bad_in_source)}, expected a key that is never null "
            "and has no duplicates. Choose another, or leave those rows out with --where."
        )
    if stored and found.bad_in_output:
        raise UserError(
            f"{_describe_bad_key(key, *found.bad_in_output)} of {stored.uri}, expected each key "
            f"once. Write that table again after dropna(subset=[{key!r}]) and "
            f"dropDuplicates([{key!r}]), or pass --overwrite to start again."
        )


def _describe_bad_key(key: str, value: Any, rows: int) -> str:
    return f"the key {key!r} is {'null' if value is None else repr(value)} in {rows:,} rows"
