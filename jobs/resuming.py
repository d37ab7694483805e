"""`ndspark predict --key`: score the rows that the output lacks, and commit them in rounds.

The output table is the job's only state. Its keys say which rows are done, and its columns'
metadata says which model scored them. Each round takes a range of keys, so that Spark can skip the
files and row groups outside that range.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.jobs import output
from ndspark.ml.scoring.predictions import PROVENANCE_KEY, PredictionColumns
from ndspark.spark_ext import convert, kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import Table

_SAMPLED_KEYS = 20_000  # Rounds start and end at keys from a sample of about this size.
_FIRST_ROWS_PER_TASK = 32  # The first round is short, and shows how fast the rows go.
_MAX_GROWTH = 4  # A round has at most this many times the rows of the one before.
_MIN_ROUND_SECONDS = 15.0
_MAX_ROUND_SECONDS = 600.0
_SHARE_OF_ELAPSED = 0.1  # A job that is killed repeats about this share of what it had done.
_MIN_TIMES_OVERHEAD = 5  # A round should take at least this many times what starting one does.

_HOW_TO_REPLACE = "Pass --overwrite to replace it, or write elsewhere."


def check_key(table: Table, key: str) -> None:
    data_type = table.column_type(key)
    if not isinstance(data_type, T.AtomicType):
        raise UserError(
            f"column {key!r} is {kinds.describe(data_type)}, but a key must be plain, such as a "
            "number or a text. `ndspark ingest --id` numbers rows."
        )


def check_same_job(
    out: Table, new_columns: PredictionColumns, source: Mapping[str, Any], copied: list[str]
) -> None:
    """Refuse to add to a table that another model, other inputs or other columns went into.

    `source` is what this job records about its data, and `copied` names the columns that it copies.
    """
    # A copied column may hold an earlier model's output, which is no concern of this job.
    records = {
        field.name: field.metadata[PROVENANCE_KEY]
        for field in out.schema
        if PROVENANCE_KEY in field.metadata and field.name not in copied
    }
    if not records:
        raise UserError(f"{out.uri} already exists, and holds no model's output. {_HOW_TO_REPLACE}")
    for record in records.values():
        if difference := _describe_difference(record, {**new_columns.provenance, **source}):
            raise UserError(f"{out.uri} holds {difference}. {_HOW_TO_REPLACE}")

    expected = [*copied, *new_columns.all_column_names]
    outputs_moved = any(
        new_columns.column_names.get(record["output"]) != column
        for column, record in records.items()
    )
    if outputs_moved or set(out.schema.names) != set(expected):
        raise UserError(
            f"{out.uri} has the columns {', '.join(out.schema.names)}, and this job would write "
            f"{', '.join(expected)}. Give the --columns, --output and --errors of the "
            "job that began it, or pass --overwrite to start again."
        )


def _describe_difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Say what a column holds if its provenance differs from this job's, and else return None."""
    if stored.get("model_sha256") != current["model_sha256"]:
        return "another model's output"
    if stored.get("pre_sha256") != current.get("pre_sha256"):
        return "the output of other preprocessing"
    # A table from the first release has no record of its inputs.
    if "inputs" in stored and stored["inputs"] != current["inputs"]:
        return f"outputs for other inputs ({stored['inputs']})"
    return None


def check_count(out: Table, expected: int) -> None:
    """Refuse a finished output that has more or fewer rows than this job accounts for."""
    if out.rows != expected:
        raise UserError(
            f"{out.uri} has {out.rows:,} rows, expected {expected:,}, so it may hold a key twice. "
            "Another job wrote to it meanwhile, or --where chooses other rows each time. Run "
            "one job at a time, with --overwrite if keys are repeated."
        )


class RemainingRows:
    """The rows of `df` whose keys are not yet in `done`. It refuses null and repeated keys."""

    def __init__(self, df: DataFrame, key: str, done: DataFrame | None) -> None:
        self._df = df
        self._key = key
        self._done = done
        # The bounds of a round pass through Python, which only integers and strings are sure to
        # survive unchanged. Any other key is ordered by its hash.
        self._sort_key = convert.column(key)
        if not isinstance(df.schema[key].dataType, T.IntegralType | T.StringType):
            self._sort_key = F.xxhash64(self._sort_key)
        total = _count_unique_keys(df, key)
        self.count = total if done is None else self.rows().count()

    def rows(self, in_range: Column | None = None) -> DataFrame:
        """Return the remaining rows, or only those whose keys meet the condition `in_range`."""
        if in_range is None:
            in_range = F.lit(True)
        rows = self._df.where(in_range)
        if self._done is None:
            return rows
        done_keys = self._done.where(in_range).select(convert.column(self._key))
        remaining = rows.join(done_keys, self._key, "left_anti")
        return remaining.select(*map(convert.column, rows.columns))  # A join moves the key first.

    def write_in_rounds(
        self, write: Callable[[DataFrame, str], None], mode: str, tasks: int
    ) -> None:
        """Call `write` with each round's rows and a save mode: `mode` first, and then "append"."""
        with output.progress() as report:
            report("Scoring", 0, self.count)
            for rows, share_done in self._rounds(tasks):
                write(rows.repartition(tasks), mode)
                mode = "append"
                report("Scoring", round(share_done * self.count), self.count)

    def _rounds(self, tasks: int) -> Iterator[tuple[DataFrame, float]]:
        """Yield each round's rows, with the share of all rows that is done after it.

        The time that the caller takes over a round decides the size of the next. There is always
        at least one round, so that a job with no rows still creates its table.
        """
        fraction = min(1.0, _SAMPLED_KEYS / max(self.count, 1))
        keys = self.rows().select(self._sort_key.alias("key")).sample(fraction=fraction, seed=0)
        bounds = [row[0] for row in keys.orderBy("key").collect()]

        job_started = time.monotonic()
        quickest = math.inf
        start = 0  # `start`, `end` and `step` count sampled keys, and not rows.
        step = max(1, int(_FIRST_ROWS_PER_TASK * tasks * fraction))
        while start == 0 or start < len(bounds):
            round_started = time.monotonic()
            end = start + step
            # The first and the last range are open, to take the keys beyond the sample's.
            in_range = F.lit(True) if start == 0 else self._sort_key >= bounds[start]
            if end < len(bounds):
                in_range &= self._sort_key < bounds[end]
            yield self.rows(in_range), min(end / max(len(bounds), 1), 1.0)

            seconds = time.monotonic() - round_started
            quickest = min(quickest, seconds)
            target = _target_seconds(time.monotonic() - job_started, overhead=quickest)
            start = end
            step = max(1, int(step * min(_MAX_GROWTH, target / seconds)))


def _target_seconds(elapsed: float, overhead: float) -> float:
    """Return how long the next round should take. The quickest so far measures the `overhead`."""
    seconds = min(max(_SHARE_OF_ELAPSED * elapsed, _MIN_ROUND_SECONDS), _MAX_ROUND_SECONDS)
    return max(seconds, _MIN_TIMES_OVERHEAD * overhead)


def _count_unique_keys(df: DataFrame, key: str) -> int:
    """Return the number of rows, and in the same pass refuse a key that is null or repeated."""
    counts = df.groupBy(convert.column(key).alias("key")).count()
    is_bad = F.col("key").isNull() | (F.col("count") > 1)
    first_bad = F.min(F.when(is_bad, F.struct("key", "count")))
    total, bad = counts.agg(F.sum("count"), first_bad).collect()[0]
    if bad is not None:
        value, rows = bad
        shown = "null" if value is None else repr(value)
        raise UserError(
            f"the key {key!r} is {shown} in {rows:,} rows, expected a key that is never null "
            "and has no duplicates. Choose another, or leave those rows out with --where."
        )
    return total or 0  # The sum over no rows is null.
