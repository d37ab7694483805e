"""Train a fitted model to match the original, and keep that only if it has become better.

torch is an extra, so the modules that need it are imported only once a job distils.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.score import WORST_SCORE
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data.sampling import TrainingSample
from ndspark.compress.data.sources import ArraySource, RowSource
from ndspark.compress.evaluate.quality import Figures
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.execution.training import TrainingBackend
from ndspark.compress.graph.network import Network
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.budgets import CostBaseline
from ndspark.compress.plan.trial import FittedModel, Trial
from ndspark.compress.stages.verify import Verifier
from ndspark.compress.techniques.applying import Fitter
from ndspark.compress.techniques.base import WorkingModel
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import require

if TYPE_CHECKING:
    from ndspark.compress.recover.distill.distiller import Distiller
    from ndspark.compress.recover.distill.setup import TrainingSetup

_ROUNDED_SHARE = 0.1  # After a cut, this share of the rows is for training through the rounding.


@contextmanager
def training_setup(
    options: CompressionOptions,
    sample: TrainingSample,
    working: WorkingModel,
    workspace: Workspace,
    baseline: CostBaseline,
    runner: TaskRunner,
    progress: Progress,
) -> Iterator["TrainingSetup | None"]:
    """Yield what training needs, if the job distils. Refuse now what could not be trained.

    Without a cache, the teacher's outputs and the checkpoints last as long as this context.
    """
    if not options.distill:
        yield None
        return
    torch = require("torch", "torch")
    from ndspark.compress.recover.distill.backend import LocalBackend
    from ndspark.compress.recover.distill.setup import TrainingSetup, TrainingSource
    from ndspark.compress.recover.distill.trainable import layer_constants

    def backend_of(source: RowSource) -> TrainingBackend:
        if isinstance(source, ArraySource):
            return LocalBackend(source)
        from ndspark.compress.execution.spark_training import SparkBackend
        from ndspark.compress.execution.table import TableSource

        assert isinstance(source, TableSource)
        return SparkBackend(source, torch.cuda.is_available())

    sources = [
        TrainingSource(backend_of(table.source), table.feeder, held_out)
        for table, held_out in sample.tables
    ]
    fixed_constants = {
        name
        for layer in working.layers
        if layer.name in working.fixed
        for name in layer_constants(working.network, layer)
    }
    with tempfile.TemporaryDirectory(prefix="ndspark-") as scratch:
        folder = files.join(scratch if options.cache is None else options.cache, "distill")
        setup = TrainingSetup(
            network=working.network,
            workspace=workspace,
            sources=sources,
            row=baseline.row,
            shapes=working.costs.shapes if working.costs else {},
            macs=baseline.macs or 0,
            held_out=sample.held_out,
            fixed_constants=fixed_constants,
            rows=options.distill,
            cache=MeasurementCache(files.normalize(folder), baseline.cache.key),
            is_resumable=options.cache is not None,
            runner=runner,
            progress=progress,
        )
        with runner.timings.stage("distill"):
            setup.check(working.network)
            for source in sources:
                source.backend.check(str(setup.cache.folder))
        yield setup


def make_distiller(setup: "TrainingSetup", influences: Mapping[str, Influence]) -> "Distiller":
    """Run the teacher on the training rows, and return what trains students on its outputs."""
    from ndspark.compress.recover.distill.distiller import Distiller
    from ndspark.compress.recover.distill.teaching import run_teacher

    return Distiller(setup, run_teacher(setup, influences))


def distil(
    ours: Trial,
    otherwise: Trial,
    limit: float,
    *,
    distiller: "Distiller",
    rounded_precision: str | None,
    fitter: Fitter,
    verifier: Verifier,
) -> Trial:
    """Train `ours`. Return that if it beats the model that would `otherwise` be the result.

    `otherwise` is `ours` itself, or the int8 baseline. `limit` is the budget for the result.
    `rounded_precision` is the precision whose rounding can be trained through, if any.
    """
    fitted = ours.fitted
    if ours.plan is None or fitted is None or not fitted.picks:
        return otherwise
    with fitter.runner.timings.stage("distill"):
        notes = list(ours.notes)
        if rounded_precision and (obstacle := distiller.setup.obstacle(fitted.final)):
            notes.append(
                f"It was not trained through {rounded_precision}'s rounding, as {obstacle}"
            )
            rounded_precision = None
        if not otherwise.is_int8_baseline:
            otherwise = replace(otherwise, notes=notes)
        if not (fitter.cuts(fitted.picks) or rounded_precision):
            return otherwise
        trained_model, facts = _train(fitted, distiller, rounded_precision, fitter)
        trained = verifier.verify(ours.plan, trained_model)
    # A timed cost is noisy, and training changes no shape, so only a counted cost can rule it out.
    within_limit = verifier.budget.is_timed or trained.cost <= max(limit, ours.cost)
    improved = facts["score"] < facts["score_before"]
    kept = within_limit and improved and _is_no_worse(trained, otherwise)
    facts |= {"undistilled": dict(otherwise.after), "kept": kept}
    if not kept:
        return replace(otherwise, distillation=facts)
    return replace(
        trained,
        warnings=ours.warnings,
        missed_latency=ours.missed_latency,
        returned_to_float=ours.returned_to_float,
        notes=notes,
        distillation=facts,
    )


def _train(
    fitted: FittedModel, distiller: "Distiller", rounded_precision: str | None, fitter: Fitter
) -> tuple[FittedModel, Figures]:
    """Train a cut model in float, round it, and train it through the rounding.

    Also return the facts for the report.
    """
    rows = distiller.setup.rows
    is_cut = bool(fitter.cuts(fitted.picks))
    rounded_rows = 0
    if rounded_precision:
        rounded_rows = int(rows * _ROUNDED_SHARE) if is_cut else rows
    float_rows = rows - rounded_rows
    shaped, final = fitted.shaped, fitted.final
    score_before = distiller.score(final)
    phases = []
    if is_cut:
        distiller.setup.check(shaped)
        shaped, phase = _train_phase(distiller, shaped, float_rows, 0, fitter.progress)
        phases.append({"precision": "float", **phase})
        final = fitter.finish(shaped, fitted.picks)
    if rounded_rows:
        final, phase = _train_phase(distiller, final, rounded_rows, float_rows, fitter.progress)
        phases.append({"precision": rounded_precision, **phase})
    fitter.progress("Distilling", rows, rows)
    facts = {
        "rows": int(rows),
        "distinct_rows": distiller.data.distinct_rows,
        "views": distiller.data.training.augmentations,
        "phases": phases,
        "score_before": score_before,
        "score": min(distiller.score(final), WORST_SCORE),
    }
    return replace(fitted, shaped=shaped, final=final), facts


def _train_phase(
    distiller: "Distiller", network: Network, rows: int, rows_before: int, progress: Progress
) -> tuple[Network, Figures]:
    """Train on so many rows, after `rows_before` in earlier phases. Also return its report."""
    trained = distiller.train(
        network, rows, lambda done: progress("Distilling", rows_before + done, distiller.setup.rows)
    )
    curve = [
        {"rows": rows_before + seen, "score": score if math.isfinite(score) else None}
        for seen, score in trained.curve
    ]
    return trained.network, {
        "rows": rows,
        "rate": trained.learning_rate,
        "processes": trained.processes,
        "resumed_at": trained.resumed_at,
        "curve": curve,
    }


def _is_no_worse(trained: Trial, other: Trial) -> bool:
    """Say whether the trained model is at least as good by the figures that the user reads."""
    if bool(trained.collapsed) != bool(other.collapsed):
        return not trained.collapsed
    new, old = trained.after, other.after
    # A metric is coarse, so it counts only where it is worse by more than its standard error.
    if _exceeds(new["drop"], old["drop"], new["drop_error"] or 0.0):
        return False
    if other.is_int8_baseline and _exceeds(trained.error, other.error):
        return False
    if old["eval_func"] is None:
        return True
    return new["eval_func"] is not None and new["eval_func"] >= old["eval_func"]


def _exceeds(new: float | None, old: float | None, slack: float = 0.0) -> bool:
    return new is not None and old is not None and new > old + slack
