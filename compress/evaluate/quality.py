"""Run a model beside the reference on rows that were not used for fitting, and compare the two."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ndspark.compress.analysis.shards import MAX_SHARDS
from ndspark.compress.data.rows import Chunk, Sample
from ndspark.compress.evaluate.judged_output import JudgedOutput
from ndspark.compress.evaluate.measures.base import Measure, OutputLoss
from ndspark.compress.evaluate.output_losses import OutputSums
from ndspark.compress.evaluate.reference import run_batches
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.execution.spill_file import ActivationSpillFile
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.partial import TASK_CORES
from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.running import runtime
from ndspark.ml.metrics.bound_metric import BoundMetric
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.metrics.kinds.entity_agreement import EntityAgreement
from ndspark.ml.metrics.kinds.similarity import Similarity, VectorReader, output_cosine
from ndspark.ml.metrics.local_evaluator import (
    ChunkObservation,
    LocalEvaluator,
    drop_between,
    estimate,
    gather_predictions,
)
from ndspark.ml.metrics.predictions import Predictions
from ndspark.spark_ext.errors import UserError

Figures = dict[str, Any]  # by the report's keys

_FIGURES = (
    "accuracy",
    "agreement",
    "drop",
    "drop_error",
    "drop_low",
    "drop_high",
    "cosine",
    "relative_error",
    "rmse",
    "value",
    "divergence",
)
_METRIC = "metric"  # the key of the user's metric, beside "agreement" and "divergence"


@dataclass(frozen=True)
class QualityCheck:
    """What is measured of each model. It is small, and travels with the tasks."""

    reference: Broadcast[LinkedModel] | None  # It is not sent if there are no rows.
    output: JudgedOutput | None = None
    evaluator: LocalEvaluator | None = None  # It measures the user's metric, or the task's.
    evaluator_gives_rmse: bool = False  # The labels are values and no metric was named.
    stable_outputs: Sequence[Port] = ()  # the float outputs that can be compared entry by entry
    spill_prefix: str | None = None  # With this, the reference's outputs are kept for reuse.
    measures: Sequence[Measure] = ()  # These estimate the loss of every output, without labels.
    entity_agreement: EntityAgreement | None = None  # It is a tagger's agreement, for `max_drop`.

    @property
    def output_names(self) -> list[str]:
        names = [self.output.name] if self.output else []
        names += self.evaluator.outputs if self.evaluator else []
        names += [port.name for port in self.stable_outputs]
        names += [name for measure in self.measures for name in measure.outputs]
        return list(dict.fromkeys(names))

    @property
    def measures_a_drop(self) -> bool:
        """Whether the figures say how many points a model loses, which `max_drop` needs."""
        if self.evaluator is not None:
            return not self.evaluator_gives_rmse
        return "agreement" in self.similarities

    @property
    def similarities(self) -> dict[str, BoundMetric]:
        """The metrics of `compare` that hold the judged output against the reference's."""
        if self.entity_agreement is not None:
            return {"agreement": self.entity_agreement}
        output = self.output
        if output is None or not output.has_agreement:
            return {}
        reader = VectorReader(output.name, output.best_first)
        names = ["agreement", "divergence"] if output.holds_scores else ["agreement"]
        return {name: Similarity(name, output.task, reader, reader, None) for name in names}


@dataclass(frozen=True)
class Quality:
    """The figures of the reference and of a model, on the same rows."""

    before: Figures
    after: Figures
    collapsed: Sequence[str]  # a sentence for each output that no longer follows the reference's
    losses: Sequence[OutputLoss]

    @property
    def worst_loss(self) -> OutputLoss | None:
        """The loss that is largest beside its limit. An output's first measure says most."""
        firsts = list({loss.output: loss for loss in reversed(self.losses)}.values())
        over_limit = [loss for loss in self.losses if loss.points > loss.limit]
        candidates = [loss for loss in firsts if loss in over_limit] or over_limit or firsts
        return max(candidates, key=lambda loss: loss.points / loss.limit, default=None)


def measure_quality(
    check: QualityCheck, model: LinkedModel, rows: Sample, rows_name: str, runner: TaskRunner
) -> Quality:
    """Compare a model with the reference. `rows_name` tells these rows from other samples."""
    if not (rows.count and check.output_names):
        return _quality(check, {})
    with runner.broadcast_scope():
        shards = rows.split(MAX_SHARDS)
        observe = functools.partial(
            _observe_shards, check, runner.broadcast(model), shards, rows_name
        )
        tree = TreeAggregation(len(shards), observe, _Observations.merged)
        (quality,) = runner.tree_aggregate(
            tree, [ResultTask([rows_name], functools.partial(_quality, check))]
        )
    return quality


@dataclass
class _Observations:
    """What has been seen of both models on some rows. Those of different rows merge."""

    sums: Counter[str] = field(default_factory=Counter)  # for the cosine and the relative error
    outputs: OutputSums = field(default_factory=OutputSums)
    pairs: dict[str, list[tuple[ChunkObservation, ChunkObservation]]] = field(
        default_factory=dict
    )  # by metric

    def merged(self, other: "_Observations") -> "_Observations":
        self.sums.update(other.sums)
        self.outputs.merge(other.outputs)
        for name, pairs in other.pairs.items():
            self.pairs.setdefault(name, []).extend(pairs)
        return self


def _observe_shards(
    check: QualityCheck,
    model: Broadcast[LinkedModel],
    shards: Sequence[Sample],
    rows_name: str,
    numbers: range,
) -> Iterator[tuple[int, str, _Observations]]:
    """Run both models on some shards. This is one task."""
    assert check.reference is not None
    run_reference, run_model = _runner_of(check.reference, check), _runner_of(model, check)
    for number in numbers:
        spill = ActivationSpillFile(f"{check.spill_prefix}-{rows_name}-{number}")
        spilled = iter(spill) if spill.exists() else None
        should_spill = check.spill_prefix is not None and spilled is None
        seen = _Observations()
        with spill.writing() if should_spill else nullcontext() as record:
            for chunk in shards[number].chunks:
                batches = chunk.batches()
                before = run_reference(batches) if spilled is None else next(spilled)
                if record is not None:
                    record(before)
                _observe_chunk(seen, check, chunk, batches, before, run_model(batches))
        yield number, rows_name, seen


def _runner_of(
    model: Broadcast[LinkedModel], check: QualityCheck
) -> Callable[[Sequence[Batch]], list[Tensors]]:
    """Return a function that runs a model on batches. It opens a session only if it is called."""

    @functools.cache
    def session() -> Any:
        return runtime.low_memory_session(model.open().model, threads=TASK_CORES.get())

    return lambda batches: list(run_batches(session(), check.output_names, batches))


def _observe_chunk(
    seen: _Observations,
    check: QualityCheck,
    chunk: Chunk,
    batches: Sequence[Batch],
    before: Sequence[Tensors],
    after: Sequence[Tensors],
) -> None:
    """Add one chunk's rows to `seen`. `before` and `after` are the models' outputs by batch."""
    for batch, old, new in zip(batches, before, after, strict=True):
        seen.outputs.add_batch(check.measures, check.stable_outputs, old, new, batch)
        if check.output is not None:
            _observe_output(seen, check, check.output, batch, old, new)
    if check.entity_agreement is not None:
        # An entity may span the windows of a long text, so this needs whole rows, and not batches.
        names = check.entity_agreement.outputs
        masked = (
            [{name: _mask_nan(result[name]) for name in names} for result in results]
            for results in (before, after)
        )
        sides = (gather_predictions(chunk.feeder.open(), batches, one, names) for one in masked)
        _observe_similarities(seen, check, *sides)
    if check.evaluator is not None:
        feeder = chunk.feeder.open()
        labels = chunk.cells.open().get(feeder.label or "")
        reference = check.evaluator.observe(feeder, batches, before, labels)
        if seen.outputs.not_finite:  # Metrics refuse NaN, and the model has failed anyway.
            return
        model = check.evaluator.observe(feeder, batches, after, labels)
        seen.pairs.setdefault(_METRIC, []).append((reference, model))


def _observe_output(
    seen: _Observations,
    check: QualityCheck,
    output: JudgedOutput,
    batch: Batch,
    before: Tensors,
    after: Tensors,
) -> None:
    """Add how similar the two models' judged outputs are on one batch."""
    old, new = before[output.name], after[output.name]
    if new.shape != old.shape or len(new) != len(batch.mask):
        return
    seen.sums.update(_distance_sums(old, new, batch))
    if output.has_agreement:
        sides = (_as_predictions(output, values, batch) for values in (old, new))
        _observe_similarities(seen, check, *sides)


def _observe_similarities(
    seen: _Observations, check: QualityCheck, reference: Predictions, model: Predictions
) -> None:
    model.baseline = reference
    for name, similarity in check.similarities.items():
        pair = (
            ChunkObservation(reference.count, similarity.observe(reference)),
            ChunkObservation(model.count, similarity.observe(model)),
        )
        seen.pairs.setdefault(name, []).append(pair)


def _as_predictions(output: JudgedOutput, values: np.ndarray, batch: Batch) -> Predictions:
    rows = _mask_nan(values[batch.real])
    photo_sizes = [facts.size for facts in batch.facts]
    return Predictions(len(rows), output.task.postprocess({output.name: rows}, photo_sizes))


def _mask_nan(values: np.ndarray) -> np.ndarray:
    """Metrics refuse NaN. Here it must only make a trial fail, so it counts as a masked score."""
    return np.where(np.isnan(values), -np.inf, values) if values.dtype.kind == "f" else values


def _distance_sums(old: np.ndarray, new: np.ndarray, batch: Batch) -> dict[str, float]:
    """Return the sums behind the mean cosine of the rows, and behind the relative L2 error."""
    counted = np.isfinite(old)
    if old.ndim > 2:  # With two axes, the second holds features, even if its size fits the mask.
        counted &= unpadded_positions(old.shape, batch.mask)
    old, new = (
        np.where(counted, values, 0).reshape(len(values), -1)[batch.real].astype(float)
        for values in (old, new)
    )
    return {
        "rows": float(len(old)),
        "cosine": float(output_cosine(old, new).sum()),
        "squared_error": float(((new - old) ** 2).sum()),
        "squared_reference": float((old**2).sum()),
    }


def _quality(check: QualityCheck, totals: Mapping[str, _Observations]) -> Quality:
    """Turn the observations of all rows into figures. A figure that does not apply is None."""
    seen = next(iter(totals.values()), _Observations())
    before, after = dict.fromkeys(_FIGURES), dict.fromkeys(_FIGURES)
    if rows := seen.sums["rows"]:
        before |= {"cosine": 1.0, "relative_error": 0.0}
        after["cosine"] = seen.sums["cosine"] / rows
        squared_share = seen.sums["squared_error"] / (seen.sums["squared_reference"] or 1)
        after["relative_error"] = math.sqrt(squared_share)
    sides = {name: list(zip(*pairs, strict=True)) for name, pairs in seen.pairs.items()}
    if "divergence" in sides:
        divergence, _ = estimate(check.similarities["divergence"], sides["divergence"][1])
        before["divergence"], after["divergence"] = 0.0, divergence.value
    drop = None
    if "agreement" in sides:
        of_reference, _ = estimate(check.similarities["agreement"], sides["agreement"][0])
        if check.entity_agreement is not None and not of_reference.weight:
            raise UserError(
                "without labels, max_drop counts the entities that change, and the model finds "
                "none in the held-out rows. Give rows that name some, or use keep."
            )
        drop = drop_between(check.similarities["agreement"], *sides["agreement"])
        before["agreement"], after["agreement"] = 100.0, 100 - drop.drop
    if check.evaluator is not None and seen.outputs.not_finite:
        drop = None
    elif check.evaluator is not None and _METRIC in sides:
        for figures, observed in zip((before, after), sides[_METRIC], strict=True):
            figures["value"] = value = check.evaluator.points(check.evaluator.value(observed))
            figures["accuracy"] = value if check.evaluator.name == "accuracy" else None
            figures["rmse"] = value**0.5 if check.evaluator_gives_rmse else None
        if not check.evaluator_gives_rmse:
            drop = check.evaluator.drop(*sides[_METRIC])
    if drop is not None:
        before["drop"], after["drop"], after["drop_error"] = 0.0, drop.drop, _standard_error(drop)
        after["drop_low"], after["drop_high"] = drop.low, drop.high
    collapsed, losses = seen.outputs.collapses(check.measures), seen.outputs.losses(check.measures)
    return Quality(_finite(before), _finite(after), collapsed, losses)


def _standard_error(drop: Drop) -> float:
    """Return the drop's standard error, but no less than its interval implies.

    Where few rows change, the plain standard error is too small, and may be 0. The interval allows
    for that. An ordinary one reaches about 2 standard errors out, so 2.5 leaves that case as it is.
    """
    return max(drop.error, (drop.high - drop.drop) / 2.5)


def _finite(figures: Figures) -> Figures:
    """Replace NaN and infinity, which JSON cannot hold, by None."""
    return {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in figures.items()
    }
