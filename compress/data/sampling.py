"""Draw as many rows as the model can afford, and broadcast them to where the tasks run."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ndspark.compress.data.rows import IS_QUERY, Cells, Chunk, MixedChunk, RowCounts, Sample
from ndspark.compress.data.sources import FedTable, Row, row_digest
from ndspark.compress.data.splits import (
    CorpusSplit,
    RandomSplit,
    RowRun,
    SampleOptions,
    Split,
    SplitByQuery,
    TrainingTable,
)
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph import probing
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.example import varied_batches
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.ml.feeding.cells import check_finite
from ndspark.ml.feeding.feeder import Batch, Feeder
from ndspark.ml.graph.model import binding

# The driver keeps fewer of the first rows if their outputs would have more than so many values.
_MAX_FIRST_OUTPUT_VALUES = 2**24

_MIN_FIT_ROWS = 1024  # unless the model is too heavy to afford them
_PATCHES_PER_DIMENSION = 32  # A layer's fit should see this many patches for each of its inputs.
_MINOR_LAYER_DIVISOR = 200  # A layer with 1/200 of the weights or less does not ask for more rows.


class TrainingSample(NamedTuple):
    """Where distillation finds its rows, and the held-out rows that it checks its progress on."""

    tables: Sequence[TrainingTable] = ()
    held_out: Sample = Sample()


@dataclass(frozen=True)
class SampledRows:
    """The three samples of a job, and what the driver learnt from the first few rows."""

    feeder: Feeder  # With a corpus, this and the first rows are those of its documents.
    first_rows: Cells  # These stay on the driver.
    first_batches: list[Batch]
    typical_row: Tensors  # the model's inputs for one row of the median length
    probed_shapes: list[dict[str, probing.Shape]]  # of every tensor: on that row, then on batches
    row_counts: RowCounts
    fit: Sample
    held_out: Sample
    confirming: Sample  # It is empty without `max_drop`.
    fingerprint: str  # a hash of the inputs to fit on, if one was asked for
    is_whole_table: bool  # The data has no usable rows but those of the three samples.
    fitted_queries: int  # With a corpus, so many of the rows to fit on are not its documents.
    query_labels: Sequence[Any]  # With a corpus, those of the held-out and the confirming rows.
    training: TrainingSample


def draw_sample(
    network: Network,
    layers: Sequence[Layer],
    data: FedTable,
    corpus: FedTable | None,
    runner: TaskRunner,
    options: SampleOptions,
) -> SampledRows:
    """Read the first rows to learn what a row costs, and then as many as the job should use."""
    split = _split(data, corpus, options)
    feeder, first_rows = (corpus or data).feeder, split.first_rows
    if _is_judged_on_whole_texts(feeder, first_rows[0], options):
        feeder.read_whole_texts()  # The metric then also sees the words past the model's limit.

    typical_row = _median_row(feeder, first_rows)
    probe_batches = varied_batches(typical_row, network.input_ports)
    shapes = probing.probe_shapes(network, typical_row, probe_batches)
    costs = Costs.from_shapes(network, shapes[0])
    affordable = RowCounts.affordable(costs.total_macs, costs.count_values(network.activations))
    wanted = options.rows or min(_rows_needed_to_fit(costs, layers), affordable.fit)
    division = split.divide(wanted, affordable.held_out)
    counts = replace(
        affordable,
        fit=division.fit.size,
        held_out=division.held_out.size + division.confirming.size,
    )

    # Many exports name a batch axis and yet take only one row. Only the first probe ran on those.
    takes_batches = len(shapes) > 1 or binding.fixed_batch(network.input_ports)
    if not takes_batches:
        counts = replace(counts, batch=1)
    batch_size = None if takes_batches and feeder.routing.text else counts.batch

    if feeder.task.large_outputs:  # such as a language model's logits
        output_values = max(costs.count_values(network.main_outputs), 1)
        first_rows = first_rows[: max(_MAX_FIRST_OUTPUT_VALUES // output_values, 2)]
    first_cells = as_cells(first_rows)
    first_batches = feeder.batches(first_cells, batch_size)

    taker = _RowTaker(runner, counts.chunk, batch_size)
    of_data = runner.broadcast(data.feeder)
    of_documents = runner.broadcast(feeder) if corpus else of_data
    fingerprint, labels = hashlib.sha256(), list[Any]()
    fit_rows, held_out_rows, confirming_rows = division.fit, division.held_out, division.confirming
    if options.needs_fingerprint:
        columns = [*feeder.columns.values(), *([IS_QUERY] if corpus else [])]
        fit_rows = fit_rows._replace(rows=_hashed(fit_rows.rows, columns, fingerprint))
    if corpus and data.feeder.label:
        held_out_rows, confirming_rows = (
            run._replace(rows=_without_labels(run.rows, data.feeder, labels))
            for run in (held_out_rows, confirming_rows)
        )
    fit = taker.take(fit_rows, of_documents, of_data if corpus else None)
    held_out, confirming = taker.take(held_out_rows, of_data), taker.take(confirming_rows, of_data)
    documents = taker.take(division.validating_documents, of_documents)
    return SampledRows(
        feeder,
        first_cells,
        first_batches,
        typical_row,
        shapes,
        counts,
        fit,
        held_out,
        confirming,
        fingerprint.hexdigest(),
        division.is_whole_table,
        division.fitted_queries,
        labels,
        TrainingSample(division.training_tables, _in_turn(documents, held_out)),
    )


def _split(data: FedTable, corpus: FedTable | None, options: SampleOptions) -> Split:
    if corpus is not None:
        return CorpusSplit(data, corpus, options)
    if options.query_key is not None:
        return SplitByQuery(data, options.query_key, options)
    return RandomSplit(data, options)


@dataclass(frozen=True)
class _RowTaker:
    """Broadcasts rows a chunk at a time, so that the driver need not hold them all."""

    runner: TaskRunner
    chunk_size: int
    batch_size: int | None

    def take(
        self, run: RowRun, feeder: Broadcast[Feeder], query_feeder: Broadcast[Feeder] | None = None
    ) -> Sample:
        """With a `query_feeder`, the rows are documents mixed with queries."""
        chunks = []
        for start in range(0, run.size, self.chunk_size):
            rows = list(itertools.islice(run.rows, min(self.chunk_size, run.size - start)))
            cells = self.runner.broadcast(as_cells(rows))
            if query_feeder is None:
                chunks.append(Chunk(cells, feeder, self.batch_size))
            else:
                chunks.append(MixedChunk(cells, feeder, self.batch_size, query_feeder))
        return Sample(tuple(chunks), run.size)


def _hashed(rows: Iterator[Row], columns: Sequence[str], digest: Any) -> Iterator[Row]:
    """Yield the rows, and add these columns of each to a hash."""
    for row in rows:
        digest.update(row_digest(row, columns))
        yield row


def _without_labels(rows: Iterator[Row], feeder: Feeder, labels: list[Any]) -> Iterator[Row]:
    """Yield only the inputs of each row, and append its label to `labels`."""
    for row in rows:
        labels.append(row[feeder.label or ""])
        yield {name: row[name] for name in feeder.columns.values()}


def _in_turn(first: Sample, second: Sample) -> Sample:
    """Join two samples, with their chunks taking turns."""
    pairs = itertools.zip_longest(first.chunks, second.chunks)
    chunks = tuple(chunk for pair in pairs for chunk in pair if chunk is not None)
    return Sample(chunks, first.count + second.count)


def _is_judged_on_whole_texts(feeder: Feeder, row: Row, options: SampleOptions) -> bool:
    """Say whether a tagger is judged by its own entities, or by a label for each of its words."""
    if not feeder.can_read_whole_texts:
        return False
    if not feeder.label:
        return options.for_max_drop
    return not isinstance(row[feeder.columns[feeder.routing.text_inputs[0]]], str)


def _median_row(feeder: Feeder, rows: Sequence[Row]) -> Tensors:
    """Return the model's inputs for the row with the median number of tokens."""
    by_length = sorted(feeder.batches(as_cells(rows), 1), key=lambda batch: batch.mask.sum())
    return by_length[len(by_length) // 2].feeds


def _rows_needed_to_fit(costs: Costs, layers: Sequence[Layer]) -> int:
    """Return enough rows for every large layer. A row gives a patch at each of its positions."""
    minor_size = sum(layer.weight_size for layer in layers) / _MINOR_LAYER_DIVISOR
    needed = _MIN_FIT_ROWS
    for layer in layers:
        if not layer.skip_reason and layer.weight_size > minor_size:
            patches = _PATCHES_PER_DIMENSION * layer.patch_size
            needed = max(needed, patches // costs.count_positions(layer))
    return needed


def as_cells(rows: Sequence[Row]) -> dict[str, Any]:
    """Turn rows into columns. A column of numbers of one shape and type becomes one array."""
    cells: dict[str, Any] = {}
    for name in rows[0]:
        column = [row[name] for row in rows]
        if _can_stack(column):
            cells[name] = np.stack(column)
            check_finite(cells[name], f"column {name!r}")
        else:
            cells[name] = column
    return cells


def _can_stack(column: Sequence[Any]) -> bool:
    if not all(isinstance(cell, np.ndarray | np.number | int | float) for cell in column):
        return False
    return len({(np.shape(cell), np.result_type(cell)) for cell in column}) == 1
