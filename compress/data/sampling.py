"""Draw as many rows as the model can afford, and broadcast them to where the tasks run."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndspark.compress.data.rows import Cells, Chunk, RowCounts, Sample
from ndspark.compress.data.sources import Row, RowSource
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph import probing
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.example import varied_batches
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.ml.feeding.cells import check_finite
from ndspark.ml.feeding.feeder import Batch, Feeder
from ndspark.ml.graph.model import binding
from ndspark.spark_ext.errors import UserError

# The driver keeps this many rows, or fewer if their outputs would have more than so many values.
_FIRST_ROWS = 32
_MAX_FIRST_OUTPUT_VALUES = 2**24

_MIN_FIT_ROWS = 1024  # unless the model is too heavy to afford them
_PATCHES_PER_DIMENSION = 32  # A layer's fit should see this many patches for each of its inputs.
_MINOR_LAYER_DIVISOR = 200  # A layer with 1/200 of the weights or less does not ask for more rows.
_MAX_DROP_FACTOR = 6  # `max_drop` holds out this many times the usual rows, as a metric is coarse.


@dataclass(frozen=True)
class SampleOptions:
    """What the user's options ask of the sample."""

    rows: int | None  # to fit on
    held_out: int | None
    seed: int
    for_max_drop: bool  # Half the held-out rows are then set aside, to confirm the chosen model.
    needs_fingerprint: bool  # A cache must recognise the rows.
    label_may_be_mask: bool  # Its pixels are then classes, which decoding as colours would lose.

    def held_out_rows(self, usual: int) -> int:
        """Return how many rows to hold out, if the data has enough."""
        if self.held_out:
            return self.held_out
        return usual * _MAX_DROP_FACTOR if self.for_max_drop else usual


@dataclass(frozen=True)
class SampledRows:
    """The three samples of a job, and what the driver learnt from the first few rows."""

    feeder: Feeder
    first_rows: Cells  # These stay on the driver. They are also the first rows to fit on.
    first_batches: list[Batch]
    typical_row: Tensors  # the model's inputs for one row of the median length
    probed_shapes: list[dict[str, probing.Shape]]  # of every tensor: on that row, then on batches
    row_counts: RowCounts
    fit: Sample
    held_out: Sample
    confirming: Sample  # It is empty without `max_drop`.
    fingerprint: str  # a hash of the inputs to fit on, if one was asked for


def draw_sample(
    network: Network,
    layers: Sequence[Layer],
    source: RowSource,
    feeder: Feeder,
    runner: TaskRunner,
    options: SampleOptions,
) -> SampledRows:
    """Read the first rows to learn what a row costs, and then as many as the job should use."""
    available, rows = _open_rows(source, feeder, options)
    first_rows = list(itertools.islice(rows, _FIRST_ROWS))
    rows = itertools.chain(first_rows, rows)
    if _is_judged_on_whole_texts(feeder, first_rows[0], options):
        feeder.read_whole_texts()  # The metric then also sees the words past the model's limit.

    typical_row = _median_row(feeder, first_rows)
    probe_batches = varied_batches(typical_row, network.input_ports)
    shapes = probing.probe_shapes(network, typical_row, probe_batches)
    costs = Costs.from_shapes(network, shapes[0])
    affordable = RowCounts.affordable(costs.total_macs, costs.count_values(network.activations))
    counts = _choose_row_counts(affordable, costs, layers, available, options)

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

    broadcast_feeder = runner.broadcast(feeder)
    fingerprint = hashlib.sha256()

    def take(count: int, *, add_to_fingerprint: bool = False) -> Sample:
        """Broadcast the next rows a chunk at a time, so that the driver need not hold them all."""
        chunks = []
        for start in range(0, count, counts.chunk):
            cells = as_cells(list(itertools.islice(rows, min(counts.chunk, count - start))))
            if add_to_fingerprint:
                for name in feeder.columns.values():
                    for cell in cells[name]:
                        fingerprint.update(hashlib.sha256(cell_bytes(cell)).digest())
            chunks.append(Chunk(runner.broadcast(cells), broadcast_feeder, batch_size))
        return Sample(tuple(chunks), count)

    confirming_count = counts.held_out // 2 if options.for_max_drop else 0
    fit = take(counts.fit, add_to_fingerprint=options.needs_fingerprint)
    held_out = take(counts.held_out - confirming_count)
    confirming = take(confirming_count)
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
    )


def _open_rows(
    source: RowSource, feeder: Feeder, options: SampleOptions
) -> tuple[int, Iterator[Row]]:
    """Ask for the most rows that any model could use. Return how many there are, and the rows."""
    most = RowCounts.affordable(macs=0)
    limit = (options.rows or most.fit) + options.held_out_rows(most.held_out)
    image_columns = list(feeder.pictures)
    if options.label_may_be_mask and feeder.label:
        image_columns.append(feeder.label)
    inputs = list(feeder.columns.values())
    available, rows = source.sample(inputs, feeder.label, limit, options.seed, image_columns)
    if available < 2:
        amount = "one distinct row" if available else "no rows"
        raise UserError(
            f"the data is empty or too small: it has {amount} without nulls. "
            "At least one is needed to fit on, and one to measure on."
        )
    if options.held_out and options.held_out >= available:
        raise UserError(
            f"held_out is {options.held_out} and the data has {available} usable rows, which "
            "leaves none to fit on."
        )
    return available, rows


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


def _choose_row_counts(
    affordable: RowCounts,
    costs: Costs,
    layers: Sequence[Layer],
    available: int,
    options: SampleOptions,
) -> RowCounts:
    """Decide how many of the available rows to fit on, and how many to hold out."""
    fit = options.rows or min(_rows_needed_to_fit(costs, layers), affordable.fit)
    held_out = options.held_out_rows(affordable.held_out)
    if fit + held_out > available:
        # Unless the user said how many, hold out a third, or all that fitting leaves if more.
        held_out = options.held_out or max(available // 3, available - fit, 1)
        held_out = min(held_out, available - 1)
        fit = min(fit, available - held_out)
    return replace(affordable, fit=fit, held_out=held_out)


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


def cell_bytes(cell: Any) -> bytes:
    """Return bytes that identify a cell's value, for a hash."""
    if isinstance(cell, bytes):
        return cell
    if hasattr(cell, "to_pil"):  # It is an image that is not yet decoded.
        return cell.to_bytes()
    array = np.asarray(cell)
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return repr((array.shape, array.dtype.str)).encode() + content
