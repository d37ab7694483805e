"""Join two finished models into a cascade, and time it on real rows."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ndspark.compress.cascade.gate import gap
from ndspark.compress.data.rows import Sample
from ndspark.compress.evaluate.answers import ClassScores
from ndspark.compress.evaluate.evaluation_set import EvaluationSet
from ndspark.compress.evaluate.latency import Stopwatch
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.plan.trial import CascadeParts
from ndspark.ml.graph.authoring.expression import Expr
from ndspark.ml.graph.authoring.operators import op
from ndspark.ml.graph.composing.cascading import cascade_outline
from ndspark.ml.graph.model import mapped
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.graph.running import runtime, timing

_TIMED_SECONDS = 1.5  # The reference runs for about so long, at the least.
_FEWEST_TIMED_ROWS, _MOST_PASSES = 16, 3


def join(parts: CascadeParts, reference: LinkedModel, scores: Sequence[ClassScores]) -> LinkedModel:
    """Return one model, which has the reference's card and other metadata."""

    def is_sure(outputs: Mapping[str, Expr]) -> Expr:
        return op.GreaterOrEqual(gap(outputs, scores), parts.threshold)  # NaN is not sure.

    weights = Weights()
    first, second = (trial.model.outline(weights) for trial in (parts.first, parts.second))
    outline = cascade_outline(first, second, is_sure, weights)
    outline.metadata_props.extend(reference.model.metadata_props)
    if count_bytes(outline) >= mapped.LARGE_MODEL_BYTES:
        return LinkedModel.of_outline(outline, weights)
    return LinkedModel(weights.fill(outline))


def relative_time(
    model: LinkedModel,
    goes_on: np.ndarray,
    evaluation: EvaluationSet,
    stopwatch: Stopwatch,
    runner: TaskRunner,
) -> float:
    """Return a cascade's share of the reference's time, on some of the rows that choose.

    Timing all of them would take long. So it takes as many of the first as give the share of rows
    that go on which is nearest to that of all.
    """
    assert evaluation.check.reference is not None
    affordable = int(_TIMED_SECONDS * stopwatch.rows / stopwatch.reference_seconds)
    fewest = min(max(affordable, _FEWEST_TIMED_ROWS), len(goes_on))
    counts = np.arange(fewest, min(3 * fewest, len(goes_on)) + 1)
    shares = np.cumsum(goes_on)[counts - 1] / counts
    count = int(counts[np.argmin(abs(shares - goes_on.mean()))])
    rows = evaluation.held_out.first(count, evaluation.chunk_rows)
    with runner.broadcast_scope():
        models = [evaluation.check.reference, runner.broadcast(model)]
        before, after = runner.run(functools.partial(_time_on_rows, models, rows))
    return after / before


def _time_on_rows(models: Sequence[Broadcast[LinkedModel]], rows: Sample) -> list[float]:
    """Return each model's seconds for all the rows, in the batches that they come in."""
    batches = [batch.feeds for batch in rows.batches()]
    opened = [model.open() for model in models]
    sessions = [runtime.make_session(model.model, threads=1) for model in opened]
    for session in sessions:
        timing.thread_seconds(session, batches[0])  # The first run sets the session up.
    passes: list[list[list[float]]] = []
    while len(passes) < _MOST_PASSES and np.sum(passes) < _TIMED_SECONDS:
        passes.append(
            [[timing.thread_seconds(one, feeds) for one in sessions] for feeds in batches]
        )
    return np.min(passes, axis=0).sum(axis=0).tolist()
