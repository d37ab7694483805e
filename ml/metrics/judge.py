"""Judge models by one metric in one process, on batches that the caller runs. No Spark."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from ndspark.ml.feeding import gathering
from ndspark.ml.feeding.feeder import SCORE, Batch, Feeder
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.graph.running import axes
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.hub.card import Card
from ndspark.ml.metrics import catalog, intervals
from ndspark.ml.metrics.answered import Answered, picture_size
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.metrics.measure import Items, Measure, Observation, Ranked
from ndspark.ml.metrics.metric import Metric, Named
from ndspark.ml.metrics.subject import Subject
from ndspark.ml.metrics.tally import ALL, Estimate, Tally, influence
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError

__all__ = ["Drop", "Judge", "Observed", "drop_between", "estimate"]


@dataclass(frozen=True)
class Observed:
    """What one model made of some rows. A list of them stands for all their rows, in order."""

    rows: int
    seen: Observation


def estimate(measure: Measure, observed: Sequence[Observed]) -> tuple[Estimate, Items]:
    """Return a measure over all the rows, and their items with the rows numbered through."""
    readings = Tally()
    for part in observed:
        readings.merge(Tally(list(part.seen)))
    if not readings.readings:
        raise UserError("there are no rows to judge by.")
    reading, starts = readings.readings[0], np.cumsum([0, *(part.rows for part in observed)])
    pieces = [part.seen[reading] for part in observed]
    items = Items.joined(
        [replace(p, rows=p.rows + at) for p, at in zip(pieces, starts, strict=False)]
    )
    tally = Tally()
    tally.update(measure, {reading: items}, None)
    if isinstance(measure, Ranked):
        tally.rank(measure, reading, items, None)
    return tally.estimate(measure), items


def drop_between(
    measure: Measure, baseline: Sequence[Observed], candidate: Sequence[Observed]
) -> Drop:
    rows, others = (sum(part.rows for part in side) for side in (baseline, candidate))
    if rows != others:
        raise ValueError(f"the baseline saw {rows} rows and the candidate {others}.")
    values, moves = [], []
    for side in (baseline, candidate):
        found, items = estimate(measure, side)
        each = influence(measure, items, np.full(len(items.rows), ALL), {ALL: found})
        values.append(found.value)
        moves.append(np.bincount(items.rows, each, rows))
    first, second = intervals.slopes(measure, *values)
    with np.errstate(invalid="ignore"):
        own, paired = map(intervals.powers, (moves[0], first * moves[0] + second * moves[1]))
    return intervals.drop(measure, values[0], values[1], own[0], paired[0], rows)


class Judge:
    """One metric that can gate, fitted to a model and to others with its outputs. It pickles.

    `metric` is by default that of the model's task. `label_names` names the table's class
    numbers, where it stores names. `label_example` is one row's label: with it, a loss that is a
    Python function is traced here, and need not be pickled. `task` is for a model with no card.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        metric: Named | Metric | None = None,
        *,
        output: str | None = None,
        label_names: Mapping[int, str] | None = None,
        label_example: Any = None,
        task: Task | None = None,
    ) -> None:
        outline = Weights().outline(model)
        outputs, card = axes.analyse(outline), Card.of(outline)
        paired_output = None
        if card and card.task and card.task.compares_text_pairs and output in (None, SCORE):
            main_output = card.task.outputs[0]
            paired_output = main_output if main_output in outputs else next(iter(outputs))
            outputs = {SCORE: axes.Output(Port(SCORE, np.dtype("f4"), ("N",)), 1, True, False)}
        subject = Subject(outline, outputs, task)
        if metric is None:
            metric = subject.task_for(None, labelled=True).default_metric(subject.card.classes)
        if not isinstance(metric, Metric):
            metric = Metric(metric)
        self.measure = catalog.measure_for(
            metric, subject, output=output, stored=label_names, example=label_example
        )
        if not self.measure.gates:
            raise UserError(f"{metric.name} is no single number, so it cannot gate. Use accuracy.")
        self.name, self.needs_label = metric.name, self.measure.needs_label
        self.outputs = [paired_output] if paired_output else list(self.measure.outputs)

    def observe(
        self,
        feeder: Feeder,
        batches: Sequence[Batch],
        results: Sequence[Mapping[str, Any]],
        labels: Rows | None,
    ) -> Observed:
        """`results` holds each batch's outputs by name, and `labels` a cell for each row."""
        if labels is None and self.needs_label:
            raise UserError(f"{self.name} needs labels. Name their column, with --label or label=.")
        outputs = feeder.gather(batches, [{n: r[n] for n in self.outputs} for r in results])
        if any(name not in outputs for name in self.measure.outputs):
            raise UserError(
                f"{self.name} judges an embedder on pairs of texts. Give both: --input text=A "
                "--input text_pair=B."
            )
        facts, first = feeder.facts(batches), [batch for batch in batches if not batch.side]
        inputs = {
            port.name: gathering.in_order(first, [_real(batch, port.name) for batch in first])
            for port in feeder.wiring.direct
            if port.dtype is not None and port.dtype.kind in "iub" and len(port.shape or "..") == 2
        }
        shown = feeder.wiring.direct[0].name if feeder.wiring.direct else None
        sizes: list[Any] = []
        if shown:
            each = [[picture_size(cell) for cell in _real(batch, shown)] for batch in first]
            sizes = list(gathering.in_order(first, each))
        answered = Answered(len(facts), outputs, labels, facts, inputs, sizes)
        return Observed(answered.count, self.measure.observe(answered))

    def value(self, observed: Sequence[Observed]) -> float:
        """Return the metric as `evaluate` gives it, or NaN where it has no value."""
        return estimate(self.measure, observed)[0].value

    def points(self, value: float) -> float:
        """Return a value for display: in hundredths, but a loss or a perplexity as it is."""
        return value if self.measure.relative else 100 * value

    def drop(self, baseline: Sequence[Observed], candidate: Sequence[Observed]) -> Drop:
        """Return the points lost, with a paired 95% interval. Both must hold the same rows."""
        return drop_between(self.measure, baseline, candidate)

    @staticmethod
    def rows_needed(found: Drop, limit: float, rows: int) -> int | None:
        """Return about how many rows would show a drop to be within the limit, if any would."""
        return intervals.rows_needed(found, limit, rows)


def _real(batch: Batch, name: str) -> Rows:
    """Return an input's cell for each real row, with no padding."""
    if not batch.stacked:
        return [batch.feeds[name]]
    rows = batch.feeds[name][: len(batch.rows)]
    if batch.lengths is None or rows.shape[1:2] != (batch.width,):
        return rows
    return [row[:length] for row, length in zip(rows, batch.lengths, strict=True)]
