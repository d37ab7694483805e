"""Part of the `sample` stage: count the MACs of the user's model, and time it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.data.rows import RowCounts
from ndspark.compress.data.sampling import SampledRows
from ndspark.compress.evaluate import lengths
from ndspark.compress.evaluate.latency import Stopwatch, TimedBatch
from ndspark.compress.evaluate.lengths import WeightedRow
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph import example
from ndspark.compress.graph.costs import Costs, MeanCosts
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.budgets import BUDGETS, CostBaseline, mean_costs
from ndspark.compress.stages.load import SourceModel
from ndspark.compress.techniques.base import WorkingModel
from ndspark.ml.feeding import batch_sizes
from ndspark.spark_ext.errors import UserError

_COUNTED_LENGTHS, _TIMED_LENGTHS = 6, 3
# A model with more MACs in a row is measured at one length, unless the budget is MACs or latency.
_HEAVY_MACS = 4e10
_TIMED_MACS = 4e10  # A timed batch has fewer rows than `predict`'s, if it would have more MACs.


class _Workload(NamedTuple):
    """The inputs that stand for the user's rows, and what they cost."""

    typical_row: Tensors
    counted_rows: Sequence[WeightedRow]
    timed_batches: Sequence[TimedBatch]
    costs: MeanCosts  # of the working model
    macs: int  # of the user's model


def cost_baseline(
    loaded: SourceModel,
    working: WorkingModel,
    rows: SampledRows | None,
    options: CompressionOptions,
    cache: MeasurementCache,
    runner: TaskRunner,
) -> CostBaseline:
    """Return what the user's model costs.

    With no rows and no `shape`, the inputs are made up, and the model may not run on them. That is
    an error only if the budget needs MACs or latency.
    """
    reference, needs_shapes = loaded.reference, BUDGETS[options.budget].needs_shapes
    workload = stopwatch = None
    try:
        if rows is None or options.shape:
            workload = _of_stated_shape(loaded.network, working.network, rows, options.shape)
        else:
            workload = _of_typical_row(loaded.network, working, rows)
            is_affordable = needs_shapes or workload.macs <= _HEAVY_MACS
            if is_affordable and lengths.lengths_differ(rows.first_batches):
                workload = _of_all_lengths(loaded.network, working.network, rows, runner)
        stopwatch = Stopwatch(reference.model, workload.timed_batches)
    except UserError:
        if rows is not None or options.shape or needs_shapes:
            raise
    return CostBaseline(
        parameters=reference.parameters,
        bytes=reference.bytes,
        macs=workload.macs if workload else None,
        original=loaded.network,
        network=working.network,
        row=workload.typical_row if workload else {},
        counted_rows=workload.counted_rows if workload else (),
        costs=workload.costs if workload else None,
        stopwatch=stopwatch,
        cache=cache,
    )


def _of_stated_shape(
    original: Network, working: Network, rows: SampledRows | None, shape: example.InputShapes
) -> _Workload:
    ports = original.input_ports
    row, batch = example.example_row(ports, shape, rows.typical_row if rows else None)
    if not row:
        listed = ", ".join(f"{port.name} ({port})" for port in ports)
        raise UserError(
            f"MACs and latency depend on the sizes of the inputs: {listed}. "
            "Give them with --shape, or give data."
        )
    costs, macs = _count(original, working, [WeightedRow(row)])
    timed = example.repeat_row(row, ports, batch or RowCounts.affordable(macs).batch)
    return _Workload(row, [WeightedRow(row)], [TimedBatch(timed)], costs, macs)


def _of_typical_row(original: Network, working: WorkingModel, rows: SampledRows) -> _Workload:
    assert working.costs
    row = rows.typical_row
    timed = example.repeat_row(row, original.input_ports, rows.row_counts.batch)
    macs = Costs.from_shapes(original, rows.probed_shapes[0]).total_macs
    return _Workload(row, [WeightedRow(row)], [TimedBatch(timed)], MeanCosts([working.costs]), macs)


def _of_all_lengths(
    original: Network, working: Network, rows: SampledRows, runner: TaskRunner
) -> _Workload:
    """Time a batch of each of a few lengths, as `predict` forms them once it has sorted a table."""
    counts = (_COUNTED_LENGTHS, _TIMED_LENGTHS)
    counted, timed = runner.run(functools.partial(lengths.representative_rows, rows.fit, counts))
    costs, macs = _count(original, working, counted)
    macs_per_token = max(macs, 1) / sum(row.weight * row.length for row in counted)
    takes_batches = len(rows.probed_shapes) > 1
    batches = []
    for feeds, weight, length in timed:
        affordable = int(_TIMED_MACS / macs_per_token / length)
        size = min(_texts_per_batch(length), affordable) if takes_batches else 1
        batches.append(
            TimedBatch(example.repeat_row(feeds, original.input_ports, size or 1), weight)
        )
    return _Workload(rows.typical_row, counted, batches, costs, macs)


def _texts_per_batch(length: int) -> int:
    """Return how many texts of one length `predict` puts into a batch."""
    plenty = 1024
    return batch_sizes.text_batch_starts([length] * plenty)[0]


def _count(
    original: Network, working: Network, rows: Sequence[WeightedRow]
) -> tuple[MeanCosts, int]:
    """Return the working model's costs, and the original's MACs."""
    costs = mean_costs(working, rows)
    return costs, (costs if working is original else mean_costs(original, rows)).total_macs
