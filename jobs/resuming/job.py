"""The steps of a keyed job, from comparing the two tables to its last commit."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from ndspark.jobs import output
from ndspark.jobs.resuming import keys, rounds, same_job, spot_check
from ndspark.jobs.resuming.inputs import InputRecord
from ndspark.jobs.resuming.keys import StoredRows
from ndspark.ml.answering.choosing import ERROR_COLUMN
from ndspark.ml.scoring.cut_texts import count_cut_texts
from ndspark.ml.scoring.predictions import PredictionColumns
from ndspark.spark_ext import convert, files
from ndspark.spark_ext.errors import UserError, explain_spark_errors
from ndspark.spark_ext.spark import named, tables
from ndspark.spark_ext.storage import replacing
from ndspark.spark_ext.storage.table import Table
from ndspark.spark_ext.storage.targets import WriteTarget

_MAX_BROADCAST_KEYS = 1_000_000


class KeyedCounts(NamedTuple):
    """The numbers of rows that one run worked on."""

    added: int
    retried: int
    cut: int


@dataclass(frozen=True, kw_only=True)
class KeyedJob:
    """One run on an output that has passed `same_job`'s checks. The caller holds its write lock."""

    key: str
    target: WriteTarget
    source_fingerprint: str | None
    copied: Sequence[str]
    new_columns: PredictionColumns
    expressions: Sequence[Column]  # These compute the new columns from the source.
    write: Callable[..., None]  # It takes rows, and `write_table`'s `mode` and `on`.
    retries_errors: bool
    has_other_model: bool  # The output's model was another file, which may give equal results.
    tolerance: float  # See `spot_check.tolerance_of`.
    tasks: int

    def run(self, df: DataFrame) -> KeyedCounts:
        """Bring the output up to date with `df`. Every refusal comes before the first commit."""
        spark, out = df.sparkSession, self.target.appends_to
        feeder = self.new_columns.plan.feeder
        computed = self.new_columns.all_column_names
        record = InputRecord.of(df, feeder.columns.values(), self.copied, computed, out)
        selected = [*map(convert.column, self.copied), *self.expressions, *record.new_columns()]

        def score(rows: DataFrame) -> DataFrame:
            return rows.select(*selected)

        rows_before = out.rows if out else 0
        stored = self._stored_rows(spark, out, record) if out else None
        found = keys.compare_keys(df, self.key, stored)
        added, retried, cut = found.new_count, 0, 0
        if out and self.has_other_model and not found.shared_count:
            raise same_job.other_model_error(out.uri)
        with self._reporting_commits(spark, rows_before) as commits:
            if out and stored and found.shared_count:
                self._check_results(df, stored, found, score)
                retry_rows, retried = self._rows_to_retry(df, stored, found.cells_differ)
                if retried:
                    cut += count_cut_texts(retry_rows, feeder)
                    self._replace(out, stored, retry_rows, retried, score, commits)
                    # The files that the comparison read may be gone now.
                    stored = self._stored_rows(spark, tables.opened(spark, out.uri), record)
                    found = keys.compare_keys(df, self.key, stored) if added else found
            if added or not out:  # A new table is written even if it has no rows.
                cut += count_cut_texts(found.new_rows, feeder)
                mode = self.target.mode
                for rows in self._rounds("Scoring", found.new_rows, added):
                    self.write(score(rows), mode=mode)
                    commits.append(mode)
                    mode = "append"
        _check_count(tables.opened(spark, self.target.uri), rows_before + added)
        return KeyedCounts(added, retried, cut)

    def _stored_rows(self, spark: SparkSession, out: Table, record: InputRecord) -> StoredRows:
        if _is_parquet_in_store(out):
            replacing.finish_killed_writes(out.uri)
        records = same_job.provenance_records(out, self.copied)
        fingerprints = {origin.get("source_fingerprint") for origin in records.values()}
        return StoredRows(
            uri=out.uri,
            df=tables.scan(spark, out),
            record=record,
            has_result=convert.column(next(iter(records))).isNotNull(),
            has_unique_keys=all(origin.get("key") == self.key for origin in records.values()),
            has_same_source=None not in fingerprints and fingerprints == {self.source_fingerprint},
        )

    def _check_results(
        self,
        df: DataFrame,
        stored: StoredRows,
        found: keys.KeyComparison,
        score: Callable[[DataFrame], DataFrame],
    ) -> None:
        keys.check_inputs(df, self.key, stored, found.cells_differ)
        if stored.record.misses_cells or stored.record.misses_files or self.has_other_model:
            spot_check.check_results(
                df,
                self.key,
                stored,
                found.shared_count,
                score=score,
                new_columns=self.new_columns,
                tolerance=self.tolerance,
                has_other_model=self.has_other_model,
            )

    def _rows_to_retry(
        self, df: DataFrame, stored: StoredRows, cells_differ: bool
    ) -> tuple[DataFrame, int]:
        """Return the source's rows that got no result and are to be scored again, with a count."""
        key_sets = []
        if cells_differ:
            key_sets.append(keys.changed_keys_without_result(df, self.key, stored))
        if self.retries_errors:
            failed = stored.df.where(convert.column(ERROR_COLUMN).isNotNull())
            key_sets.append(failed.select(convert.column(self.key)))
        if not key_sets:
            return df.limit(0), 0
        chosen = functools.reduce(DataFrame.union, key_sets)
        if chosen.count() <= _MAX_BROADCAST_KEYS:  # Spark cannot tell, and would shuffle `df`.
            chosen = F.broadcast(chosen)
        rows = keys.join_on_key(df, chosen, self.key, "left_semi")
        return rows, rows.count()

    def _replace(
        self,
        out: Table,
        stored: StoredRows,
        rows: DataFrame,
        count: int,
        score: Callable[[DataFrame], DataFrame],
        commits: list[str],
    ) -> None:
        """Score these rows, and put each in the place of the output's row with one atomic write."""
        if out.format == "delta":
            for part in self._rounds("Retrying", rows, count):
                self.write(score(part), mode="merge", on=[self.key])
                commits.append("merge")
            return
        scored = convert.to_structs(score(rows.repartition(self.tasks)))
        whole_table = _with_rows_replaced(stored, scored, self.key)
        if _is_parquet_in_store(out) and not out.partition_by:
            with replacing.replacing_files(out) as folder:
                tables.write_table(whole_table, folder)
        else:
            self.write(whole_table, mode="overwrite", partition_by=out.partition_by)
        commits.append("rewrite")

    def _rounds(self, stage: str, rows: DataFrame, count: int) -> Iterator[DataFrame]:
        """Yield the rows of each commit, and show the progress."""
        with output.progress() as report:
            report(stage, 0, count)
            for part, done in rounds.split(rows, count, self.key, self.tasks):
                yield part.repartition(self.tasks)
                report(stage, done, count)

    @contextmanager
    def _reporting_commits(self, spark: SparkSession, rows_before: int) -> Iterator[list[str]]:
        """Yield a list for the block's commits. If it fails after any, say that those stay."""
        commits: list[str] = []
        try:
            with explain_spark_errors():
                yield commits
        except BaseException as error:
            if not commits:
                raise
            note = self._describe_commits(spark, len(commits), rows_before)
            if isinstance(error, UserError | OSError):
                cause = str(error).replace(tables.UNCHANGED_NOTE, "")
                raise UserError(f"{cause}\n{note}") from None
            print(note, file=sys.stderr)
            raise

    def _describe_commits(self, spark: SparkSession, commits: int, rows_before: int) -> str:
        done = "1 round" if commits == 1 else f"{commits:,} rounds"
        note = f"The job had committed {done} to {self.target.uri}, and that work is kept."
        with suppress(Exception):  # Whatever ended the job may also keep the table from opening.
            rows = tables.opened(spark, self.target.uri).rows
            note += f" The table has {rows:,} rows, of which {rows - rows_before:,} are new."
        without = " without --overwrite" if self.target.mode == "overwrite" else ""
        return f"{note} Run the job again{without} to go on from there."


def _is_parquet_in_store(table: Table) -> bool:
    is_folder = not isinstance(table, named.CatalogTable)
    return table.format == "parquet" and is_folder and files.is_remote(table.uri)


def _with_rows_replaced(stored: StoredRows, scored: DataFrame, key: str) -> DataFrame:
    """Return all of the output, with `scored` in place of its rows that have no result.

    It is an outer join, so each stored row comes out once whichever keys `scored` has.
    """
    schema = stored.df.schema

    def packed(rows: DataFrame, alias: str) -> DataFrame:
        row = F.struct(*map(convert.column, schema.names))
        return rows.select(convert.column(key).alias("key"), row.alias(alias))

    unscored = packed(stored.df.where(~stored.has_result), "old")
    pairs = unscored.join(packed(scored, "new"), "key", "left")
    newest = pairs.select(F.coalesce("new", "old").alias("row"))
    replaced = newest.select(*(F.col("row")[name].alias(name) for name in schema.names))
    # A union takes its columns' metadata from the first table.
    return stored.df.where(stored.has_result).union(replaced)


def _check_count(out: Table, expected: int) -> None:
    """Refuse a finished output that has more or fewer rows than this job accounts for."""
    if out.rows != expected:
        raise UserError(
            f"{out.uri} has {out.rows:,} rows, expected {expected:,}. Another tool wrote to it "
            "meanwhile, or --data and --where give other rows each time that they are read. "
            "Run the job again to check each key."
        )
