"""A compression job: load, sample, analyse, plan, fit, distil, verify and report.

Each stage is a function from values to a value, in `stages/` or `report/`. Only the search loops:
it fits and verifies plans until one meets the user's goal.

Two models are kept apart. The *reference* is the user's own file, and every figure is measured
against it. The *working model* is a rewritten copy, which is analysed, cut and trained.
"""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import onnx

from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.trial import Trial
from ndspark.compress.progress import JobProgress
from ndspark.compress.report.assembling import report
from ndspark.compress.result import CompressionFailed, Result, ResultWarning
from ndspark.compress.stages.analyse import analyse, int8_baseline_task
from ndspark.compress.stages.connect import connect
from ndspark.compress.stages.distil import training_setup
from ndspark.compress.stages.load import SourceModel, load
from ndspark.compress.stages.plan import plan, refuse_if_unreachable
from ndspark.compress.stages.sample import sample
from ndspark.compress.stages.search import search
from ndspark.compress.stages.verify import Verifier
from ndspark.compress.techniques.applying import Fitter
from ndspark.compress.techniques.choosing import choose_techniques
from ndspark.ml import graph, wording
from ndspark.ml.graph.model import linked, loading
from ndspark.ml.hub.card import Card


def run(
    model: loading.ModelSource,
    keeps: Sequence[Any],
    options: CompressionOptions,
    *,
    of_layers: bool = False,
) -> list[Result]:
    """Return a result for each of `keeps`, or a single one if there is no `keep`.

    If any has failed, raise `CompressionFailed`, but only once all are finished.
    `of_layers` makes `keep` a share of the layers that may change, and not of the whole model.
    """
    keeps = options.check_keeps(keeps)
    asked = options.for_techniques(has_keep=bool(keeps))
    techniques = choose_techniques(asked)
    timings = StageTimings()
    progress = JobProgress(
        options.progress,
        models=5 if options.max_drop else max(len(keeps), 1),
        fits=any(technique.fits_in_turn for technique in techniques.values()),
        distill=options.distill,
    )

    with timings.stage("load"):
        loaded = load(model, options, techniques)
    reference = loaded.reference
    card = Card.of(reference.model.model)
    options = options.with_prompts(card.prompts if card else None)

    with connect(loaded, options, timings) as (data, runner), ExitStack() as cleanup:
        with timings.stage("sample"):
            sampled = sample(loaded, data, options, techniques, runner, progress)
        working, workspace, original, evaluation, baseline, budget, sites, skipped = sampled
        fitter = Fitter(working, techniques, workspace, runner, progress)

        # Refuse whatever cannot succeed, before the long work starts.
        training = cleanup.enter_context(
            training_setup(
                options, evaluation.training, working, workspace, baseline, runner, progress
            )
        )
        refuse_if_unreachable(keeps, sites, skipped, fitter, budget, options, of_layers=of_layers)

        int8_task = int8_baseline_task(original, workspace, baseline, asked)
        analysis = analyse(reference, sampled, techniques, int8_task, options, runner, progress)

        with timings.stage("allocate"):
            planner = plan(working, techniques, analysis.curves, budget)
            # The search repeats fit, distil and verify, until a model meets the user's goal.
            verifier = Verifier(
                reference, evaluation, baseline, budget, analysis.user_score, runner, progress
            )
            outcome = search(
                planner, analysis, fitter, training, verifier, keeps, options, of_layers=of_layers
            )
    progress.finish()

    name = wording.model_name(model, card.source if card else None)
    reports = report(
        name, options, keeps, techniques, reference, sampled, analysis, outcome, timings
    )
    models = [_whole_model(trial, loaded, options) for trial in outcome.results]
    results = [Result(*pair) for pair in zip(models, reports, strict=True)]
    if any(trial.failures for trial in outcome.results):
        raise CompressionFailed(results)
    for trial in outcome.results:
        for warning in trial.warnings:
            warnings.warn(warning, ResultWarning, stacklevel=3)
    return results


def _whole_model(
    result: Trial, loaded: SourceModel, options: CompressionOptions
) -> onnx.ModelProto:
    """Return a result with its weights in memory, and its preprocessing if that was asked for."""
    model = linked.load_weights(result.model.model)
    if loaded.pre is not None and options.include_pre:
        return graph.merge(loaded.pre, model, loaded.pre_matches)
    return model
