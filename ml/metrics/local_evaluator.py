"""Evaluate models by one metric in a single process, on batches that the caller runs.

The compressor uses this to check its candidates. It gives the same values and intervals as
`evaluate` and `compare`, with no Spark.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ndspark.ml.feeding import gathering
from ndspark.ml.feeding.feeder import Batch, Feeder
from ndspark.ml.feeding.pairs import SCORE, describe_pair_scoring
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.graph.running import axes
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.hub.card import Card
from ndspark.ml.metrics import intervals
from ndspark.ml.metrics.accumulator import ALL_ROWS, MetricAccumulator, MetricEstimate
from ndspark.ml.metrics.arrays import photo_size
from ndspark.ml.metrics.binding import bind_metric
from ndspark.ml.metrics.bound_metric import BoundMetric, RankingMetric
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.influence import influences
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.metrics.metric import Metric, MetricSource
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.metrics.predictions import PIXEL_MASK, Predictions, whole_texts_of
from ndspark.ml.tasks import Task
from ndspark.ml.tasks.base import PhotoSize
from ndspark.spark_ext.errors import UserError

__all__ = [
    "ChunkObservation",
    "Drop",
    "LocalEvaluator",
    "drop_between",
    "estimate",
    "gather_predictions",
]


@dataclass(frozen=True)
class ChunkObservation:
    """What one chunk of rows contributes to a metric. A list of them stands for all their rows."""

    rows: int
    seen: Observation


def estimate(
    bound_metric: BoundMetric, observed: Sequence[ChunkObservation]
) -> tuple[MetricEstimate, Contributions]:
    """Compute a metric over all the chunks. Also return their contributions, as one list."""
    accumulator = MetricAccumulator()
    for chunk in observed:
        accumulator.restrict_readings(list(chunk.seen))
    if not accumulator.readings:
        raise UserError("there are no rows to judge by.")
    reading = accumulator.readings[0]

    pieces = []
    first_row = 0
    for chunk in observed:
        pieces.append(chunk.seen[reading].numbered_from(first_row))
        first_row += chunk.rows
    contributions = Contributions.concatenate(pieces)

    if isinstance(bound_metric, RankingMetric):
        accumulator.add_ranked(bound_metric, reading, contributions)
    else:
        accumulator.update(bound_metric, {reading: contributions})
    return accumulator.estimate(bound_metric), contributions


def drop_between(
    bound_metric: BoundMetric,
    baseline: Sequence[ChunkObservation],
    candidate: Sequence[ChunkObservation],
) -> Drop:
    """Return the points that a candidate loses on the same rows, with a paired 95% interval."""
    rows = sum(chunk.rows for chunk in baseline)
    candidate_rows = sum(chunk.rows for chunk in candidate)
    if rows != candidate_rows:
        raise ValueError(f"the baseline saw {rows} rows and the candidate {candidate_rows}.")
    baseline_value, on_baseline = _value_and_row_influences(bound_metric, baseline, rows)
    candidate_value, on_candidate = _value_and_row_influences(bound_metric, candidate, rows)
    gradient = intervals.drop_gradient(bound_metric, baseline_value, candidate_value)
    with np.errstate(invalid="ignore"):
        on_drop = gradient[0] * on_baseline + gradient[1] * on_candidate
    (baseline_sums,) = intervals.power_sums(on_baseline)
    (drop_sums,) = intervals.power_sums(on_drop)
    return intervals.drop_interval(
        bound_metric, baseline_value, candidate_value, baseline_sums, drop_sums, rows
    )


def _value_and_row_influences(
    metric: BoundMetric, chunks: Sequence[ChunkObservation], rows: int
) -> tuple[float, np.ndarray]:
    overall, contributions = estimate(metric, chunks)
    groups = np.full(contributions.count, ALL_ROWS)
    by_contribution = influences(metric, contributions, groups, {ALL_ROWS: overall})
    return overall.value, np.bincount(contributions.rows, by_contribution, rows)


class LocalEvaluator:
    """Evaluates a model, and others with the same outputs, by one metric. It can be pickled.

    `metric` is by default that of the model's task. `label_names` names the table's class
    numbers, where it stores names. `label_example` is one row's label: with it, a loss that is a
    Python function is traced here, and need not be pickled. `task` is for a model with no card.

    The caller runs a model for the outputs named in `outputs`, and passes the results to `observe`.
    `value` and `drop` then take what that returned for every chunk.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        metric: MetricSource | Metric | None = None,
        *,
        output: str | None = None,
        label_names: Mapping[int, str] | None = None,
        label_example: Any = None,
        task: Task | None = None,
    ) -> None:
        outline = Weights().outline(model)
        outputs = axes.analyse(outline)
        card = Card.of(outline)
        paired_output = None
        if card and card.task and card.task.compares_text_pairs and output in (None, SCORE):
            # The feeder turns the outputs for a pair of texts into one score, which is evaluated.
            paired_output, outputs = describe_pair_scoring(card.task, outputs)
        info = ModelInfo(outline, outputs, task)
        if metric is None:
            metric = info.task_for(None, labelled=True).default_metric(info.card.classes)
        if not isinstance(metric, Metric):
            metric = Metric(metric)
        self.bound_metric = bind_metric(
            metric, info, output=output, label_names=label_names, label_example=label_example
        )
        if not self.bound_metric.gates:
            raise UserError(f"{metric.name} is no single number, so it cannot gate. Use accuracy.")
        self.name = metric.name
        self.needs_label = self.bound_metric.needs_label
        self.outputs = [paired_output] if paired_output else list(self.bound_metric.outputs)

    def observe(
        self,
        feeder: Feeder,
        batches: Sequence[Batch],
        results: Sequence[Mapping[str, Any]],
        labels: Rows | None,
    ) -> ChunkObservation:
        """Return what one chunk of rows contributes to the metric.

        `results` holds each batch's outputs by name, and `labels` has a cell for each row.
        """
        if labels is None and self.needs_label:
            raise UserError(f"{self.name} needs labels. Name their column, with --label or label=.")
        predictions = gather_predictions(feeder, batches, results, self.outputs, labels)
        if any(name not in predictions.outputs for name in self.bound_metric.outputs):
            raise UserError(
                f"{self.name} judges an embedder on pairs of texts. Give both: --input text=A "
                "--input text_pair=B. If the labels list relevant documents, give those with "
                "--corpus."
            )
        return ChunkObservation(predictions.count, self.bound_metric.observe(predictions))

    def check(self, observed: Sequence[ChunkObservation]) -> None:
        """Refuse the labels if the user's own model's answers show them to be misread."""
        overall, _ = estimate(self.bound_metric, observed)
        self.bound_metric.check_totals(overall.totals)

    def value(self, observed: Sequence[ChunkObservation]) -> float:
        """Return the metric as `evaluate` gives it, or NaN where it has no value."""
        overall, _ = estimate(self.bound_metric, observed)
        return overall.value

    def points(self, value: float) -> float:
        """Return a value for display: in hundredths, but a loss or a perplexity as it is."""
        return value if self.bound_metric.relative else 100 * value

    def drop(
        self, baseline: Sequence[ChunkObservation], candidate: Sequence[ChunkObservation]
    ) -> Drop:
        """Return the points lost, with a paired 95% interval. Both must hold the same rows."""
        self.check(baseline)
        return drop_between(self.bound_metric, baseline, candidate)

    @staticmethod
    def rows_needed(found: Drop, limit: float, rows: int) -> int | None:
        """Return about how many rows would show a drop to be within the limit, if any would."""
        return intervals.rows_needed(found, limit, rows)


def gather_predictions(
    feeder: Feeder,
    batches: Sequence[Batch],
    results: Sequence[Mapping[str, Any]],
    output_names: Sequence[str],
    labels: Rows | None = None,
) -> Predictions:
    """Return a chunk's predictions in the order of its rows, from each batch's outputs."""
    needed = [{name: result[name] for name in output_names} for result in results]
    outputs = feeder.gather(batches, needed)
    facts = feeder.facts(batches)
    return Predictions(
        len(facts),
        outputs,
        labels,
        facts,
        inputs=_token_inputs(feeder, batches),
        sizes=_photo_sizes(feeder, batches),
        whole_texts=whole_texts_of(feeder, outputs),
    )


def _token_inputs(feeder: Feeder, batches: Sequence[Batch]) -> dict[str, Rows]:
    """Return the rows of each input that the table feeds directly, and may be tokens or a mask."""
    inputs = {}
    for port in feeder.routing.direct:
        is_integer = port.dtype is not None and port.dtype.kind in "iub"
        may_be_a_matrix = not port.shape or len(port.shape) == 2
        if (is_integer and may_be_a_matrix) or port.name == PIXEL_MASK:
            cells = [_unpadded_cells(batch, port.name) for batch in batches]
            inputs[port.name] = gathering.in_order(batches, cells)
    return inputs


def _photo_sizes(feeder: Feeder, batches: Sequence[Batch]) -> list[PhotoSize | None]:
    """Return the size of each row's cell of the first input that the table feeds directly."""
    if not feeder.routing.direct:
        return []
    name = feeder.routing.direct[0].name
    sizes = [[photo_size(cell) for cell in _unpadded_cells(batch, name)] for batch in batches]
    return list(gathering.in_order(batches, sizes))


def _unpadded_cells(batch: Batch, name: str) -> Rows:
    """Return an input's cell for each real row of a batch, without its padding."""
    if not batch.stacked:
        return [batch.feeds[name]]
    rows = batch.feeds[name][: len(batch.rows)]
    if batch.lengths is None or rows.shape[1:2] != (batch.width,):
        return rows
    return [row[:length] for row, length in zip(rows, batch.lengths, strict=True)]
