"""A table that gives any rows of any epoch as NumPy batches, for `Reader`, torch and TensorFlow.

An epoch is read one *window* at a time, which is a set of rows that fits in memory: see
`sampling.order`. A *live* row is one that is neither deleted nor filtered out. A *rank* is one of
the processes that train together, and its *shard* is its share of an epoch.
"""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from ndspark.ml.data.batches import assembly, specs
from ndspark.ml.data.batches.pipeline import BatchPipeline
from ndspark.ml.data.classes import TableClasses
from ndspark.ml.data.dataframes import TableOrDataFrame, TemporaryTable, temporary_table
from ndspark.ml.data.options import LoaderOptions
from ndspark.ml.data.parquet.loading import LoadedRows, RowGroupLoader
from ndspark.ml.data.parquet.raw_cells import RunOnThreads
from ndspark.ml.data.parquet.scan import STREAMING_THRESHOLD
from ndspark.ml.data.plan import open_plan
from ndspark.ml.data.query_plans import CopyDifference
from ndspark.ml.data.resources import thread_count
from ndspark.ml.data.sampling import order
from ndspark.ml.data.sampling.shards import EpochShard, Spans
from ndspark.ml.data.sampling.state import PassTracker
from ndspark.ml.data.sampling.state_format import PassPosition, TableIdentity
from ndspark.ml.trainers import CallingTrainer
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.catalog import open_table

# Small batches are assembled together, in blocks of this size, to spread the cost of Python.
_BLOCK_BYTES = 2 * 2**20
_DECODED_BLOCK_ROWS = 16  # Images are slow to decode, so small blocks spread them over threads.
_MAX_ROWS_TO_SPLIT = 256  # in a batch that is only made to be handed out row by row
_MAX_REMOTE_REQUESTS = 64
_LARGE_BATCH_BYTES = 4 * _BLOCK_BYTES
_MAX_READS_WITHOUT_WARNING = 2  # how often an epoch reads the table's bytes, on average


class TableLoader:
    """A table, opened with a loader's options. It keeps no position: a `PassTracker` does."""

    def __init__(self, source: TableOrDataFrame, options: LoaderOptions) -> None:
        self.options = options
        self.has_dataframe = isinstance(source, DataFrame)
        self._temporary_table: TemporaryTable | None = None
        if isinstance(source, DataFrame):
            # The table is deleted once no loader holds this reference.
            self._temporary_table = temporary_table(source, options)
            table = open_table(self._temporary_table.uri)
            self.plan = open_plan(table, options, is_temporary=True)
            self.classes = TableClasses.of_dataframe(source, table, options.verify)
        elif isinstance(source, str | os.PathLike):
            table = open_table(source, options.version)
            self.plan = open_plan(table, options)
            self.classes = TableClasses.of_table(table, options.verify)
        else:
            raise UserError(
                "expected a table's path or URI, or a Spark DataFrame, found "
                f"{type(source).__module__.partition('.')[0]}.{type(source).__name__}."
            )
        columns, groups = self.plan.columns, self.plan.groups
        self.column_names = [column.name for column in columns]
        self.rows = sum(self.plan.live_rows)
        self._row_bytes = sum(self.plan.live_bytes) // max(self.rows, 1) + 1  # It is never 0.
        # The memory holds two windows: the one in use, and the one that is loading.
        self._window_bytes = max(1, int(options.memory_mb * 2**20) // 2)
        self._needs_decoding = any(specs.needs_decoding(column.data_type) for column in columns)
        # A cached cell also takes 8 bytes for its offset.
        fits_in_window = sum(group.size + 8 * group.rows for group in groups) <= self._window_bytes
        cache_arrays = fits_in_window and not files.is_remote(self.plan.uri)
        self._group_loader = RowGroupLoader(columns, cache_arrays, options.verify)
        self._specs: dict[str, specs.ColumnSpec] | None = None
        if options.shuffle:
            self._warn_of_large_groups()

    def set_rank(self, rank: int, world_size: int) -> None:
        """Read another share of each epoch from now on."""
        self.options = replace(self.options, rank=rank, world_size=world_size)

    def compare_copies(self) -> CopyDifference:
        """Say how other ranks' rows may differ from ours, if each computes a DataFrame."""
        if self._temporary_table is None:
            return CopyDifference()
        file_count = len({group.file.uri for group in self.plan.groups})
        return self._temporary_table.compare_copies(self.options, file_count)

    def check_copies(self) -> None:
        """Refuse a DataFrame that several ranks cannot share out."""
        if refusal := self.compare_copies().refusal:
            raise UserError(refusal)

    def shard(self, batch_size: int | None = None, evaluates: bool = False) -> EpochShard:
        """Return this rank's shard, for a pass with no worker processes."""
        options = self.options
        drops_remainder = options.remainder != "uneven"
        if options.remainder == "drop" and evaluates and options.world_size > 1:
            drops_remainder = False
        return EpochShard(options.rank, options.world_size, drops_remainder, batch_size)

    def epoch_length(self, batch_size: int | None, trainer: CallingTrainer) -> int:
        """Return the batches, or else the rows, of this rank in a whole epoch.

        A last row that is split off counts as one more, so that a `DataLoader` expects its step.
        """
        whole = PassPosition(0, self.shard(batch_size, trainer.evaluates))
        length = len(whole.share(self.rows)[:: batch_size or 1])
        return length + self.splits_off_last_row(whole, trainer)

    def splits_off_last_row(self, position: PassPosition, trainer: CallingTrainer) -> bool:
        """Tell whether a pass must end on a step of one row, to take as many as the other ranks."""
        shard = position.shard
        return (
            trainer.needs_equal_steps
            and position.remaining is None
            and shard.is_a_step_short(self.rows, shard.batch_size or trainer.items_per_step)
            and shard.rank_share(self.rows)[-1] in shard.share(self.rows)
        )

    def pass_batches(
        self, position: PassPosition, batch_size: int, trainer: CallingTrainer
    ) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield the batches that are left of a pass, each with its number of rows."""
        unread = position.share(self.rows)[position.rows_done :]
        is_split = self.splits_off_last_row(position, trainer)
        for span in (unread[:-1], unread[-1:]) if is_split else (unread,):
            rows_left = len(span)
            for batch in self.batches(position.epoch, span, batch_size, position.remaining):
                yield batch, min(batch_size, rows_left)
                rows_left -= batch_size

    def new_tracker(self) -> PassTracker:
        plan = self.plan
        table = TableIdentity(
            plan.uri, plan.fingerprint, plan.version, self.column_names, self.rows
        )
        return PassTracker(table, self.options)

    def column_specs(self, sample_scale: int = 1) -> dict[str, specs.ColumnSpec]:
        """Return each column's dtype and shape.

        The first call samples the table to learn them. `sample_scale` multiplies the sample's size.
        """
        if self._specs is None:
            plan, verify = self.plan, self.options.verify
            self._specs = specs.infer_specs(plan.groups, plan.columns, sample_scale, verify)
        return self._specs

    def block_rows(self, batch_size: int) -> int:
        """Return how many rows are best assembled at once, as a multiple of `batch_size`."""
        rows = _DECODED_BLOCK_ROWS if self._needs_decoding else _BLOCK_BYTES // self._row_bytes
        return max(1, rows // batch_size) * batch_size

    def batch_size_for_rows(self) -> int:
        """Return a good batch size for a caller that hands the rows out one by one."""
        return min(self.block_rows(1), _MAX_ROWS_TO_SPLIT)

    def epoch_key(self, epoch: int) -> str:
        """Return the text that seeds all that is random in an epoch."""
        return f"{self.options.seed}/{epoch}"

    def batches(
        self, epoch: int, positions: range, batch_size: int, remaining: Spans | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows at these positions of an epoch.

        If the epoch was resumed with only `remaining` left, the positions count within that.
        """
        if not positions:
            return
        plan = self.plan
        # Structs are listed too, since any of their fields may be ragged.
        maybe_ragged = {
            name: spec
            for name, spec in self.column_specs().items()
            if not isinstance(spec, specs.RowSpec) or spec.is_ragged
        }
        epoch_key = self.epoch_key(epoch)
        # To balance the classes, each epoch draws its own rows, which may repeat or be left out.
        draw = plan.balancer.draw(epoch_key) if plan.balancer else None
        windows = self._windows(epoch_key, draw.rows_per_group if draw else plan.live_rows)
        if remaining is not None:
            windows = order.restrict_windows(windows, remaining)

        def load(group: int, rows: np.ndarray, row_positions: np.ndarray) -> list[LoadedRows]:
            if draw:
                rows = draw.rows(group)[rows]
            return self._group_loader.load(group, plan.groups[group], rows, row_positions)

        def assemble(loaded: list[LoadedRows], block: range, run: RunOnThreads) -> list[dict]:
            columns = plan.scaler.measuring_columns
            batches = assembly.assemble(loaded, columns, block, batch_size, run)
            for batch in batches:
                plan.scaler.scale(batch)
                for name, spec in maybe_ragged.items():
                    batch[name] = specs.keep_ragged(batch[name], spec)
            return batches

        is_large = batch_size * self._row_bytes > _LARGE_BATCH_BYTES
        if is_large and not self._needs_decoding and not maybe_ragged:
            # To hold few large batches in memory, fill two at a time, each on half of the threads.
            parallel_blocks, threads_per_block = 2, thread_count() // 2
        else:
            parallel_blocks, threads_per_block = thread_count(), 1
        pipeline = BatchPipeline(
            load, assemble, self._load_threads(), parallel_blocks, threads_per_block
        )
        yield from pipeline.run(windows, positions, self.block_rows(batch_size))

    def _windows(self, epoch_key: str, drawn_rows: list[int]) -> list[order.EpochWindow]:
        """Return an epoch's windows, given how many rows it draws from each row group."""
        plan = self.plan
        drawn_bytes = [
            size * drawn // live
            for size, drawn, live in zip(plan.live_bytes, drawn_rows, plan.live_rows, strict=True)
        ]
        if not self.options.shuffle:
            return order.sequential_windows(drawn_rows, drawn_bytes, self._window_bytes)
        is_balanced = plan.balancer is not None
        return order.shuffled_windows(
            drawn_rows, drawn_bytes, self._window_bytes, epoch_key, separate_slices=is_balanced
        )

    def _load_threads(self) -> int:
        """Return how many row groups to load at once.

        For a remote table that is a window's worth, so that the waits for its requests overlap.
        """
        if not files.is_remote(self.plan.uri):
            return thread_count()
        # A group above the threshold is decoded in steps, so it counts as no larger than that.
        largest = min(max(group.size for group in self.plan.groups), STREAMING_THRESHOLD)
        return min(max(self._window_bytes // (largest + 1), thread_count()), _MAX_REMOTE_REQUESTS)

    def _warn_of_large_groups(self) -> None:
        """Warn if shuffling within the memory bound means reading large row groups many times."""
        sizes = self.plan.live_bytes
        slices = order.slice_counts(self.plan.live_rows, sizes, self._window_bytes)
        mean_reads = np.dot(slices, sizes) / max(sum(sizes), 1)
        if mean_reads > _MAX_READS_WITHOUT_WARNING and max(sizes) > STREAMING_THRESHOLD:
            # No row group is sliced if a window holds enough of them, or the whole table.
            window_bytes = min(order.MIN_SLICES_PER_WINDOW * max(sizes), sum(sizes))
            enough_mb = 2 * window_bytes // 2**20 + 1
            warnings.warn(
                f"{self.plan.uri} has row groups of up to {max(sizes) // 2**20} MB. To mix them "
                f"in memory_mb={self.options.memory_mb}, each is read {mean_reads:.0f} times an "
                f"epoch. Pass memory_mb={enough_mb}, or rewrite the table with write_table.",
                stacklevel=4,  # This points at the line where the user made the loader.
            )
