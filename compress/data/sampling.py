"""Decide how many rows a model can afford, and send them to where the tasks run."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndspark.compress.data.rows import Cells, Chunk, RowCounts, Sample
from ndspark.compress.data.sources import Row, RowSource
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph import costs as counting
from ndspark.compress.graph import probing
from ndspark.compress.graph.example import varied_batches
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.ml.feeding.cells import check_finite
from ndspark.ml.feeding.feeder import Batch, Feeder
from ndspark.ml.graph.model import binding
from ndspark.spark_ext.errors import UserError

_PROBE_ROWS = 32
_PROBE_VALUES = 2**24
_LEAST_ROWS = 1024
_FOR_A_DROP = 6  # this many times the usual rows are held out: half to choose, half to confirm


@dataclass(frozen=True)
class SampleOptions:
    """What the user asked of the sample."""

    rows: int | None
    held_out: int | None
    seed: int
    for_max_drop: bool
    needs_fingerprint: bool
    label_may_be_mask: (
        bool  # a label that is a picture holds classes, which decoding as colours would lose
    )


@dataclass(frozen=True)
class SampledRows:
    feeder: Feeder
    first_rows: Cells  # a few rows, on the driver
    first_batches: list[Batch]  # of those
    typical_row: Tensors  # a typical one
    probed_shapes: list[dict[str, probing.Shape]]
    row_counts: RowCounts
    fit: Sample
    held_out: Sample
    confirming: Sample
    fingerprint: str


def draw_sample(
    network: Network,
    layers: Sequence[Layer],
    source: RowSource,
    feeder: Feeder,
    runner: TaskRunner,
    asked: SampleOptions,
) -> SampledRows:
    more, most = _FOR_A_DROP if asked.for_max_drop else 1, RowCounts.affordable(0)
    limit = (asked.rows or most.fit) + (asked.held_out or more * most.held_out)
    inputs = list(feeder.columns.values())
    pictures = [*feeder.pictures, *[feeder.label or ""] * asked.label_may_be_mask]
    count, rows = source.sample(inputs, feeder.label, limit, asked.seed, pictures)
    _check_count(count, asked)
    first = list(itertools.islice(rows, _PROBE_ROWS))
    singles = sorted(feeder.batches(as_cells(first), 1), key=lambda batch: batch.mask.sum())
    row = singles[len(singles) // 2].feeds
    probes = probing.probe_shapes(network, row, varied_batches(row, network.input_ports))
    costs = counting.Costs.from_shapes(network, probes[0])
    sizes = _sizes(costs, layers, count, asked, more)
    # Many exports name a batch axis and yet take only one row. Texts are batched by their tokens.
    batched = len(probes) > 1 or binding.fixed_batch(network.input_ports)
    sizes = sizes if batched else replace(sizes, batch=1)
    size = None if batched and feeder.wiring.text else sizes.batch
    # A language model's logits are so large that the driver holds those of only a few rows.
    few = max(_PROBE_VALUES // max(costs.count_values(network.main_outputs), 1), 2)
    shown = as_cells(first[:few] if feeder.task.large_outputs else first)
    batches = feeder.batches(shown, size)
    rows, sent, digest = itertools.chain(first, rows), runner.broadcast(feeder), hashlib.sha256()

    def take(count: int, needs_fingerprint: bool = False) -> Sample:
        chunks = []
        for cells in _chunks(rows, count, sizes.chunk):
            for cell in (cell for name in inputs if needs_fingerprint for cell in cells[name]):
                digest.update(hashlib.sha256(cell_bytes(cell)).digest())
            chunks.append(Chunk(runner.broadcast(cells), sent, size))
        return Sample(tuple(chunks), count)

    confirming = sizes.held_out // 2 * asked.for_max_drop
    samples = (
        take(sizes.fit, asked.needs_fingerprint),
        take(sizes.held_out - confirming),
        take(confirming),
    )
    return SampledRows(feeder, shown, batches, row, probes, sizes, *samples, digest.hexdigest())


def _check_count(count: int, asked: SampleOptions) -> None:
    if count < 2:
        found = "one distinct row" if count else "no rows"
        raise UserError(
            f"the data is empty or too small: it has {found} without nulls. "
            "At least one is needed to fit on, and one to measure on."
        )
    if (asked.held_out or 0) >= count:
        raise UserError(
            f"held_out is {asked.held_out} and the data has {count} usable rows, which "
            "leaves none to fit on."
        )


def _sizes(
    costs: counting.Costs, layers: Sequence[Layer], count: int, asked: SampleOptions, more: int
) -> RowCounts:
    sizes = RowCounts.affordable(costs.total_macs)
    # Enough rows for 32 patches to each dimension of every layer of some weight.
    slight = sum(layer.weight_size for layer in layers) / 200
    usable = [layer for layer in layers if not layer.skip_reason and layer.weight_size > slight]
    needed = [32 * layer.patch_size // costs.count_positions(layer) for layer in usable]
    fit = asked.rows or min(max([_LEAST_ROWS, *needed]), sizes.fit)
    held_out = asked.held_out or more * sizes.held_out
    if fit + held_out > count:
        held_out = min(asked.held_out or max(count // 3, count - fit, 1), count - 1)
        fit = min(fit, count - held_out)
    return replace(sizes, fit=fit, held_out=held_out)


def _chunks(rows: Iterator[Row], count: int, size: int) -> Iterator[Cells]:
    for start in range(0, count, size):
        yield as_cells(list(itertools.islice(rows, min(size, count - start))))


def as_cells(rows: Sequence[Row]) -> dict[str, Any]:
    """Turn rows into columns, stacked where they are numbers of one shape."""
    cells: dict[str, Any] = {}
    for name in rows[0]:
        column = [row[name] for row in rows]
        plain = all(isinstance(cell, np.ndarray | np.number | int | float) for cell in column)
        alike = plain and len({(np.shape(cell), np.result_type(cell)) for cell in column}) == 1
        cells[name] = np.stack(column) if alike else column
        if alike:
            check_finite(cells[name], f"column {name!r}")
    return cells


def cell_bytes(cell: Any) -> bytes:
    if isinstance(cell, bytes) or hasattr(cell, "to_pil"):  # an image that is not yet decoded
        return cell if isinstance(cell, bytes) else cell.to_bytes()
    array = np.asarray(cell)
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return repr((array.shape, array.dtype.str)).encode() + data
