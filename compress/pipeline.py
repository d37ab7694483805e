"""A compression job: load, sample, analyse, plan, fit, distil, verify and report.

Each stage is a function in `stages/` from values to a value. Only the search loops: it fits and
verifies plans until one meets the user's goal.

Two models are kept apart. The *reference* is the user's own file, and every figure is measured
against it. The *working model* is a rewritten copy, which is analysed, cut and trained.
"""

import copy
import functools
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import onnx

from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.budgets import BUDGETS
from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import Trial
from ndspark.compress.progress import JobProgress
from ndspark.compress.report import facts, notes
from ndspark.compress.report.layers import LayerReporter
from ndspark.compress.stages.analyse import analyse, find_sites, int8_baseline_task
from ndspark.compress.stages.connect import connect
from ndspark.compress.stages.distil import distil, make_distiller, training_setup
from ndspark.compress.stages.fit import dry_run, fit, slow_fusions
from ndspark.compress.stages.load import LoadedModel, load
from ndspark.compress.stages.plan import plan, refuse_if_unreachable
from ndspark.compress.stages.sample import sample
from ndspark.compress.stages.search import search_for_drop, search_for_keeps
from ndspark.compress.stages.verify import Verifier
from ndspark.compress.techniques.applying import Fitter
from ndspark.compress.techniques.choosing import choose_techniques
from ndspark.ml import graph
from ndspark.ml.graph.model import linked, loading


class ResultWarning(UserWarning):
    """A result was made, but something is wrong with it. The report has the same warning."""


def run(
    model: loading.ModelSource,
    keeps: Sequence[Any],
    options: CompressionOptions,
    *,
    of_layers: bool = False,
) -> list[tuple[onnx.ModelProto, facts.Facts]]:
    """Return a model and a report for each of `keeps`, or a single pair if there is no `keep`.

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

    with connect(loaded, options, timings) as (data, runner), ExitStack() as cleanup:
        with timings.stage("sample"):
            working, workspace, original, evaluation, baseline = sample(
                loaded, data, options, techniques, runner, progress
            )
            budget = BUDGETS[options.budget](baseline)
            sites, skipped = find_sites(working, techniques)

        # Refuse whatever cannot succeed, before the long work starts.
        fitter = Fitter(working, techniques, workspace, runner, progress)
        training = cleanup.enter_context(
            training_setup(
                options, data, working, workspace, evaluation.held_out, baseline, runner, progress
            )
        )
        refuse_if_unreachable(keeps, sites, skipped, fitter, budget, options, of_layers=of_layers)

        int8_task = int8_baseline_task(original, workspace, baseline, asked)
        analysis = analyse(
            loaded.reference,
            working,
            sites,
            techniques,
            workspace,
            int8_task,
            options,
            baseline.cache,
            runner,
            progress,
        )

        with timings.stage("allocate"):
            planner = plan(working, techniques, analysis.curves, budget)
            fusions = slow_fusions(planner.picks(planner.least_loss), fitter, baseline.stopwatch)

        # The search repeats the next three stages: fit, distil and verify.
        fitter = replace(fitter, prevented_fusions=fusions)
        verifier = Verifier(
            loaded.reference, evaluation, baseline, budget, analysis.user_score, runner, progress
        )

        def fit_and_verify(tried: Plan) -> Trial:
            fitted = fit(planner.picks(tried), fitter, analysis.influences)
            trial = verifier.verify(tried, fitted)
            return replace(trial, fitted=fitted) if training else trial

        train = None
        if training is not None:
            with timings.stage("answers"):
                distiller = make_distiller(training, analysis.influences)
            train = functools.partial(
                distil,
                distiller=distiller,
                rounded_precision=asked.trainable_precision,
                fitter=fitter,
                verifier=verifier,
            )

        int8_baseline = verifier.verify_int8_baseline(analysis.int8_baseline)
        may_be_result = asked.allows_int8_baseline and not options.controls_layers
        contender = int8_baseline if may_be_result else None
        search = Search(planner, lambda picks: dry_run(picks, fitter, budget), fit_and_verify)
        with timings.stage("allocate"):
            if options.max_drop:
                results = [search_for_drop(search, options.max_drop, contender, verifier, train)]
            else:
                results = search_for_keeps(
                    search, keeps, budget, options, contender, train, of_layers=of_layers
                )
    progress.finish()

    job_facts = {
        **facts.request_facts(options, asked, techniques),
        **facts.measurement_facts(workspace, analysis, evaluation.check, baseline.stopwatch),
        **facts.int8_baseline_facts(int8_baseline, analysis),
        **facts.timing_facts(timings),
    }
    job_notes = notes.job_notes(options, loaded.reference, working, baseline, analysis)
    layers = LayerReporter(
        working,
        techniques,
        analysis.curves,
        skipped,
        planner,
        baseline.costs,
        is_timed=budget.is_timed,
        is_blind=job_facts["mode"] == "blind",
    )
    finished = []
    for index, result in enumerate(results):
        report = {**copy.deepcopy(job_facts), "keep": keeps[index] if keeps else None}
        report |= layers.facts(result)
        report |= facts.result_facts(result, report["sites"], fusions, vnni=asked.vnni)
        report |= facts.curve_facts(result, results, search, budget.whole)
        report["notes"] = [
            *result.warnings,
            *notes.result_notes(result, report, options),
            *job_notes,
        ]
        for warning in result.warnings:
            warnings.warn(warning, ResultWarning, stacklevel=3)
        finished.append((_whole_model(result, loaded, options), report))
    return finished


def _whole_model(
    result: Trial, loaded: LoadedModel, options: CompressionOptions
) -> onnx.ModelProto:
    """Return a result with its weights in memory, and its preprocessing if that was asked for."""
    model = linked.load_weights(result.model.model)
    if loaded.pre is not None and options.include_pre:
        return graph.merge(loaded.pre, model, loaded.pre_matches)
    return model
