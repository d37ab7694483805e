"""graph → rows → measure → plan → fit → distil → check → report. No stage calls an earlier one."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import onnx

from ndspark.compress import intake
from ndspark.compress.analysis import influence, scorers, sensitivity
from ndspark.compress.analysis.sensitivity import Measured
from ndspark.compress.distilling import Coach, coaching
from ndspark.compress.evaluate.int8_baseline import attempt
from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.graph.footprint import Site, Skipped, explain_skips
from ndspark.compress.intake import Ready
from ndspark.compress.options import CompressionOptions, size_in_bytes
from ndspark.compress.plan.budgets import BUDGETS, Budget
from ndspark.compress.plan.planner import Planner
from ndspark.compress.plan.search import Search, Trial, unreachable
from ndspark.compress.progress import JobProgress
from ndspark.compress.report.facts import Run, report
from ndspark.compress.techniques import TECHNIQUES
from ndspark.compress.techniques.applying import Fitter
from ndspark.compress.techniques.base import Option, Technique
from ndspark.compress.workshop import Workshop
from ndspark.ml import graph
from ndspark.ml.graph.model import linked, loading
from ndspark.spark_ext.errors import UserError

Keep = float | str
Techniques = Mapping[str, Technique]


class ResultWarning(UserWarning):
    """A result was made, and something is wrong with it. The report has it too."""


def run(
    model: loading.ModelSource,
    keeps: Sequence[Any],
    settings: CompressionOptions,
    *,
    of_layers: bool = False,
) -> list[tuple[onnx.ModelProto, dict[str, Any]]]:
    """Return a model and a report for each of `keeps`, or one if there is none.

    `of_layers` makes `keep` a share of the layers that may change, not of the whole model.
    """
    keeps, ledger = settings.check_keeps(keeps), StageTimings()
    stage, wishes = ledger.stage, settings.wishes(bool(keeps))
    fits = bool(wishes.methods) or "int4" in wishes.precision
    progress = JobProgress(
        settings.progress,
        len(keeps) or 1 + 4 * bool(settings.max_drop),
        fits=fits,
        distill=settings.distill,
    )
    techniques = {t.name: t for t in (kind(wishes) for kind in TECHNIQUES) if t.wanted}
    tuned = any(technique.needs_rows for technique in techniques.values())
    with stage("load"):
        loaded = intake.load(model, settings)
    with intake.connect(loaded, settings) as (source, feeder, start), ExitStack() as ending:
        with stage("spark"):
            runner = start()
            runner.timings = ledger
        with stage("sample"):
            progress("Sampling", 0, 1)
            ready = intake.take_rows(loaded, settings, source, feeder, runner, techniques.values())
            progress("Sampling", 1, 1)
            budget = BUDGETS[settings.budget](ready.baseline)
            builder = Fitter(ready.working, techniques, ready.work, runner, progress)
            workshop = Workshop(ready, builder, budget, stage, tuned=tuned)
            sites, left = _sites(ready, techniques)
        coach = ending.enter_context(coaching(settings, source, feeder, workshop))
        limits = [size_in_bytes(keep) or float(keep) * budget.whole for keep in keeps]
        if keeps and not (of_layers and sites):
            _refuse_hopeless(*min(zip(limits, keeps, strict=True)), sites, left, workshop, settings)
        measured, plain = _measure(workshop, sites, settings, stage)
        with stage("int8"):
            if isinstance(made := plain(), str):
                workshop.notes.append(f"Plain int8 is not shown: {made}")
            workshop.enter(None if isinstance(made, str) else made, measured)
        with stage("allocate"):
            options = {
                s: techniques[s.technique].options(s, measured.curves[s], ready.working)
                for s in sites
            }
            planner = Planner(ready.working, techniques, options, budget, measured.curves)
        search = Search(
            planner, budget, workshop.rehearse, functools.partial(workshop.build, planner)
        )
        if coach:
            coach.enter(measured, planner, search)
        with stage("allocate"):
            trials = _search(search, planner, keeps, limits, workshop, coach, settings, of_layers)
        workshop.plain()
    progress.finish()
    whole = Run(settings, ready, techniques, left, measured, planner, search, workshop, ledger)
    results = []
    for trial, keep in zip(trials, keeps or [None], strict=True):  # type: ignore[list-item]
        for warning in trial.warnings:
            warnings.warn(warning, ResultWarning, stacklevel=3)
        found = linked.load_weights(trial.model)
        if loaded.pre and settings.include_pre:
            found = graph.merge(loaded.pre, found, loaded.pre_matches)
        results.append((found, report(whole, trial, keep)))
    return results


def _sites(ready: Ready, techniques: Techniques) -> tuple[list[Site], list[Skipped]]:
    found = [technique.sites(ready.working) for technique in techniques.values()]
    return [site for sites, _ in found for site in sites], [
        one for _, left in found for one in left
    ]


def _refuse_hopeless(
    limit: float,
    keep: Keep,
    sites: Sequence[Site],
    left: Sequence[Skipped],
    workshop: Workshop,
    settings: CompressionOptions,
) -> None:
    """Refuse a budget that no candidates can meet, before they are measured."""
    budget = workshop.budget
    working = workshop.builder.working
    techniques = workshop.builder.techniques
    if not sites and keep != 1 and limit <= budget.whole:
        why = explain_skips(
            [*working.fixed.values(), *(x.reason for x in left if x.kind == "layer")]
        )
        raise UserError(
            f"keep {keep} cannot be reached: no layer can be cut, so the smallest reachable is 1."
            f"{why or ' The model has no Conv, Gemm, MatMul or embedding table with a weight.'}"
        )
    if budget.is_timed or settings.force or limit > budget.whole / 4:
        return
    options = {
        site: [
            Option(None, 0.0),
            *(Option(c, 1.0) for c in techniques[site.technique].smallest(site)),
        ]
        for site in sites
    }
    planner = Planner(working, techniques, options, budget)
    if (least := workshop.rehearse(planner.picks(planner.allocation.frontier[-1]))) > 2 * limit:
        raise unreachable(keep, budget, least / budget.whole)


def _measure(
    workshop: Workshop,
    sites: Sequence[Site],
    settings: CompressionOptions,
    stage: Callable[[str], Any],
) -> tuple[Measured, Callable[[], Any]]:
    """Plain int8 is one long task, so it is made beside the sites' many short ones."""
    ready, builder = workshop.ready, workshop.builder
    techniques, runner, progress = builder.techniques, builder.runner, builder.progress
    work, working, cache = ready.work, ready.working, ready.baseline.cache
    influences, blocked, callback = {}, [], None
    refits = any(technique.refits for technique in techniques.values())
    if work.rows.count and sites:
        with stage("influence"):
            progress("Weighing", 0, 1)
            blocked = influence.blocking(working.network, working.free, work)
            influences = influence.measure(work, working.free, runner, cache, pairs=refits)
            progress("Weighing", 1, 1)
    with stage("sensitivity"):
        if settings.eval_func:
            callback, cache = scorers.score_original(
                work, settings.eval_func, settings.score_key, runner, cache
            )
        plain: Callable[[], Any] = lambda: None  # noqa: E731
        stopwatch = ready.baseline.stopwatch
        if work.rows.count and stopwatch and "int4" not in settings.precisions:  # twice its size
            given = (ready.exam.original, work.rows, stopwatch.feeds, settings.vnni)
            plain = runner.later(functools.partial(attempt, *given))
        cut = [site for site in sites if techniques[site.technique].refits]
        light = working.costs and work.rows.count and sensitivity.can_run(work, cut, working.costs)
        with runner.broadcast_scope():
            measuring = sensitivity.Measuring(
                work, techniques, runner.send(influences), callback, bool(callback or light)
            )
            curves, counts = sensitivity.measure(
                measuring, influences, sites, working.costs, runner, cache, progress
            )
    return Measured(curves, influences, counts, blocked, callback, measuring.runs), plain


def _search(
    search: Search,
    planner: Planner,
    keeps: Sequence[Keep],
    limits: Sequence[float],
    workshop: Workshop,
    coach: Coach | None,
    settings: CompressionOptions,
    of_layers: bool,
) -> list[Trial]:
    budget: Budget = workshop.budget
    free = settings.precisions == ("int8",) and not (
        settings.skip or settings.force or settings.only is not None
    )
    rival = workshop.plain() if free else None
    if points := settings.max_drop:
        tries = 4 if (workshop.ready.baseline.macs or 0) > 3e8 else 6
        trial = search.for_drop(
            points, tries, workshop.confirm, workshop.ready.work.sizes.held_out, rival
        )
        return [search.beyond(trial, points, coach.improve, workshop.confirm) if coach else trial]

    def result(ours: Trial, limit: float) -> Trial:
        best = workshop.better(ours, rival, limit)
        return coach.improve(ours, best, limit) if coach else best

    if not keeps:
        return [result(search.best(), math.inf)]
    trials = []
    for keep, limit in zip(keeps, limits, strict=True):
        whole, rest = budget.whole, 0.0
        if of_layers:
            whole = planner.untouched
            rest = (budget.whole if budget.is_timed else workshop.rehearse([])) - whole
            limit = float(keep) * whole + rest
        find = functools.partial(search.for_keep, keep, limit, whole, rest)
        trials.append(result(coach.same_plan(keep, find) if coach else find(), limit))
    return trials
