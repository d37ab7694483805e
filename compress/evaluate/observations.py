"""The task that runs a model beside the reference on some rows, and what it keeps of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from ndspark.compress.data.rows import Chunk, Sample
from ndspark.compress.evaluate.answers import ChunkAnswers
from ndspark.compress.evaluate.check import QualityCheck
from ndspark.compress.evaluate.judged_output import JudgedOutput
from ndspark.compress.evaluate.output_losses import OutputSums
from ndspark.compress.evaluate.reference import lazy_runner
from ndspark.compress.evaluate.searches.held_out import SearchRows
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.spill_file import ActivationSpillFile
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.metrics.kinds.similarity import output_cosine
from ndspark.ml.metrics.local_evaluator import (
    ChunkObservation,
    gather_predictions,
)
from ndspark.ml.metrics.predictions import Predictions

METRIC = "metric"  # the key of the user's metric, beside "agreement" and "divergence"


@dataclass
class Observations:
    """What has been seen of both models on some rows. Those of different rows merge."""

    sums: Counter[str] = field(default_factory=Counter)  # for the cosine and the relative error
    outputs: OutputSums = field(default_factory=OutputSums)
    pairs: dict[str, list[tuple[ChunkObservation, ChunkObservation]]] = field(
        default_factory=dict
    )  # by metric
    searched: list[tuple[SearchRows, SearchRows]] = field(default_factory=list)  # by chunk
    answers: list[ChunkAnswers] = field(default_factory=list)

    def merged(self, other: "Observations") -> "Observations":
        self.sums.update(other.sums)
        self.outputs.merge(other.outputs)
        self.searched += other.searched
        self.answers += other.answers
        for name, pairs in other.pairs.items():
            self.pairs.setdefault(name, []).extend(pairs)
        return self


def observe_shards(
    check: QualityCheck,
    model: Broadcast[LinkedModel],
    shards: Sequence[Sample],
    rows_name: str,
    numbers: range,
) -> Iterator[tuple[int, str, Observations]]:
    """Run both models on some shards. This is one task."""
    assert check.reference is not None
    run_reference = lazy_runner(check.reference, check.output_names)
    run_model, search = lazy_runner(model, check.output_names), check.search
    for number in numbers:
        spill = ActivationSpillFile(f"{check.spill_prefix}-{rows_name}-{number}")
        spilled = iter(spill) if spill.exists() else None
        should_spill = check.spill_prefix is not None and spilled is None
        seen = Observations()
        with spill.writing() if should_spill else nullcontext() as record:
            for place, chunk in enumerate(shards[number].chunks):
                batches = chunk.batches()
                queries = search.query_batches(chunk) if search else []
                before = run_reference(batches + queries) if spilled is None else next(spilled)
                if record is not None:
                    record(before)
                after, count = run_model(batches + queries), len(batches)
                _observe_chunk(seen, check, chunk, batches, before[:count], after[:count])
                if check.class_scores:
                    sides = (_answers(check, chunk, batches, one) for one in (before, after))
                    seen.answers.append(ChunkAnswers(place * len(shards) + number, *sides))
                if search is not None:
                    old, new = (
                        search.observe(chunk, batches, queries, one) for one in (before, after)
                    )
                    seen.searched.append((old, new))
        yield number, rows_name, seen


def _observe_chunk(
    seen: Observations,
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
    if check.row_agreement is not None and check.output and not seen.outputs.not_finite:
        # A long text or a pair is several of the model's rows, so this needs more than one batch.
        feeder, name = chunk.feeder.open(), check.output.name
        masked = ([{name: _mask_nan(result[name])} for result in one] for one in (before, after))
        sides = (gather_predictions(feeder, batches, one, [name]) for one in masked)
        _observe_similarities(seen, check, *sides)
    if check.evaluator is not None:
        feeder = chunk.feeder.open()
        labels = chunk.cells.open().get(feeder.label or "")
        reference = check.evaluator.observe(feeder, batches, before, labels)
        if seen.outputs.not_finite:  # Metrics refuse NaN, and the model has failed anyway.
            return
        model = check.evaluator.observe(feeder, batches, after, labels)
        seen.pairs.setdefault(METRIC, []).append((reference, model))


def _answers(
    check: QualityCheck, chunk: Chunk, batches: Sequence[Batch], results: Sequence[Tensors]
) -> Predictions:
    """Return all that a classifier's drop and a cascade's gate are computed from."""
    feeder = chunk.feeder.open()
    names = {*check.drop_metric.outputs, *(scores.name for scores in check.class_scores)}
    masked = [{name: _mask_nan(result[name]) for name in names} for result in results]
    labels = chunk.cells.open().get(feeder.label or "")
    return gather_predictions(feeder, batches, masked, sorted(names), labels)


def _observe_output(
    seen: Observations,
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
    # The variance of numbers with a NaN among them is unknown, and the model has failed anyway.
    has_values = output.agrees_on_values and np.isfinite(new).all() and np.isfinite(old).all()
    if output.has_agreement or has_values:
        sides = (_as_predictions(output, values, batch) for values in (old, new))
        _observe_similarities(seen, check, *sides)


def _observe_similarities(
    seen: Observations, check: QualityCheck, reference: Predictions, model: Predictions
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
