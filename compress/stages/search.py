"""Fit, distil and verify plans until a model meets the user's goal. This is a job's only loop."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ndspark.compress.options import CompressionOptions, Keep
from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.budgets import Budget, CostBaseline
from ndspark.compress.plan.planner import Planner
from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import Trial
from ndspark.compress.plan.within_budget import judge_latency, within_budget
from ndspark.compress.plan.within_drop import HeldOut, cheaper_by_training, within_drop
from ndspark.compress.stages.analyse import Analysis
from ndspark.compress.stages.cascade import find_cascade
from ndspark.compress.stages.distil import distil, make_distiller
from ndspark.compress.stages.fit import dry_run, fit, slow_fusions
from ndspark.compress.stages.guard import QualityGuard
from ndspark.compress.stages.plan import cost_limit
from ndspark.compress.stages.verify import Verifier
from ndspark.compress.techniques.applying import Fitter

if TYPE_CHECKING:
    from ndspark.compress.recover.distill.setup import TrainingSetup

# Trains the first trial, and returns that if it beats the second and costs at most the limit.
Distil = Callable[[Trial, Trial, float], Trial]

_HEAVY_MACS = 3e8  # For a model with more MACs in a row, `max_drop` fits four plans and not six.
_CLEARLY_BETTER = 0.9  # The int8 baseline needs this share of our error or our time to replace us.


class SearchOutcome(NamedTuple):
    """The results, and what else the search built on its way to them."""

    results: list[Trial]  # one for each `keep`, or a single one
    search: Search
    int8_baseline: Trial | None
    prevented_fusions: Sequence[str]


def search(
    planner: Planner,
    analysis: Analysis,
    fitter: Fitter,
    training: "TrainingSetup | None",
    verifier: Verifier,
    keeps: Sequence[Keep],
    options: CompressionOptions,
    *,
    of_layers: bool,
) -> SearchOutcome:
    """Find a model for each of `keeps`, or the one that `max_drop` or a precision asks for."""
    asked, budget = options.for_techniques(has_keep=bool(keeps)), verifier.budget
    fusions = slow_fusions(planner.picks(planner.least_loss), fitter, verifier.stopwatch)
    fitter = replace(fitter, prevented_fusions=fusions)

    def fit_and_verify(plan: Plan) -> Trial:
        fitted = fit(planner.picks(plan), fitter, analysis.influences)
        trial = verifier.verify(plan, fitted)
        return trial if training is None else replace(trial, fitted=fitted)

    train = None
    if training is not None:
        with fitter.stage("answers"):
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
    tried = Search(planner, lambda picks: dry_run(picks, fitter, budget), fit_and_verify)
    # With `force` or int4, the user has chosen the size, and no layer may go back to float.
    guard = None
    if asked.precision and not (asked.int4 or options.force):
        # A cascade may fall back on the original itself, so int8 need only be sound.
        guard = QualityGuard(tried, fitter, verifier, None if options.cascade else options.max_drop)
    if options.max_drop and options.cascade:
        results = [_for_cascade(tried, options.max_drop, verifier, guard, train)]
    elif options.max_drop:
        results = [_for_drop(tried, options.max_drop, contender, verifier, guard, train)]
    elif keeps:
        results = _for_keeps(tried, keeps, budget, options, contender, train, of_layers=of_layers)
    elif guard is not None:
        results = [_for_precision(contender, guard, train)]
    else:
        results = [_finish(tried.build_least_loss(), contender, math.inf, train)]
    return SearchOutcome(results, tried, int8_baseline, fusions)


def _for_precision(int8_baseline: Trial | None, guard: QualityGuard, train: Distil | None) -> Trial:
    """Return the model with the most quantised layers that keeps the original's quality."""
    ours = guard.first_trial()
    best = _finish(ours, int8_baseline, math.inf, train)
    if guard.passes(best):
        return best
    if best.model is not ours.model and guard.passes(ours):
        return ours
    safe = guard.with_layers_in_float(ours)
    if int8_baseline is not None:
        is_preferred = safe.is_original or _is_faster(int8_baseline, safe)
        if is_preferred and guard.passes(int8_baseline):
            return int8_baseline
    if train is None or safe.is_original:
        return safe
    trained = train(safe, safe, math.inf)
    if trained.model is safe.model or guard.passes(trained):
        return trained
    return replace(safe, distillation={**(trained.distillation or {}), "kept": False})


def _for_drop(
    search: Search,
    points: float,
    int8_baseline: Trial | None,
    verifier: Verifier,
    guard: QualityGuard | None,
    train: Distil | None,
) -> Trial:
    """Return the cheapest model within `max_drop`."""
    tries = 4 if verifier.original_macs > _HEAVY_MACS else 6
    confirm = verifier.confirm
    uncut = functools.partial(_uncut, search, guard)
    held_out = HeldOut(verifier.held_out_rows, verifier.evaluation.unseen_change)
    trial = within_drop(search, points, tries, confirm, held_out, int8_baseline, uncut)
    if train is None:
        return trial
    return cheaper_by_training(
        search, trial, points, lambda one: train(one, one, math.inf), confirm
    )


def _for_cascade(
    search: Search,
    points: float,
    verifier: Verifier,
    guard: QualityGuard | None,
    train: Distil | None,
) -> Trial:
    """Return the cheapest cascade within `max_drop`, or a plain model if that is as cheap."""
    tries = 3 if verifier.original_macs > _HEAVY_MACS else 5
    train_alone = None if train is None else lambda one: train(one, one, math.inf)
    return find_cascade(search, verifier, points, _uncut(search, guard), tries, train_alone)


def _uncut(search: Search, guard: QualityGuard | None) -> Trial:
    """Return the model that is only quantised, in the layers where that is safe."""
    trial = search.build_least_loss()
    return trial if guard is None or guard.passes(trial) else guard.with_layers_in_float(trial)


def _for_keeps(
    search: Search,
    keeps: Sequence[Keep],
    budget: Budget,
    options: CompressionOptions,
    int8_baseline: Trial | None,
    train: Distil | None,
    *,
    of_layers: bool,
) -> list[Trial]:
    """Return a model for each of `keeps`."""
    baseline = budget.baseline
    whole, fixed_cost = budget.whole, 0.0
    if of_layers:
        whole = search.planner.changeable_cost
        fixed_cost = (budget.whole if budget.is_timed else search.cost_unchanged()) - whole
    results = []
    for keep in keeps:
        limit = float(keep) * whole + fixed_cost if of_layers else cost_limit(keep, budget)
        # Other timings would give a resumed job another plan, and make its checkpoints useless.
        is_remembered = train is not None and budget.is_timed
        entry = _plan_entry(search, keep, baseline, options) if is_remembered else None
        if entry and (saved := baseline.cache.get(entry)):
            ours = search.build(tuple(saved["plan"]))
            # A plan that stopped at a cliff is held to the latency that it had then.
            ours = judge_latency(ours, max(limit, saved.get("cost", 0)))
            ours = replace(ours, warnings=saved["warnings"] or ours.warnings)
        else:
            ours = within_budget(search, budget, keep, limit, whole, fixed_cost)
            if entry and not ours.missed_latency:
                plan = [int(index) for index in ours.plan or ()]
                baseline.cache.put(
                    entry, {"plan": plan, "warnings": ours.warnings, "cost": ours.cost}
                )
        results.append(_finish(ours, int8_baseline, limit, train))
    return results


def _finish(ours: Trial, int8_baseline: Trial | None, limit: float, train: Distil | None) -> Trial:
    """Return the best of our model, its trained form and the int8 baseline."""
    best = _better(ours, int8_baseline, limit)
    return best if train is None else train(ours, best, limit)


def _is_faster(trial: Trial, other: Trial) -> bool:
    """Say whether a model is clearly the faster of the two. Timings under 1 ms are unreliable."""
    other_time = other.after["batch_latency_ms"]
    return other_time > 1 and trial.after["batch_latency_ms"] < _CLEARLY_BETTER * other_time


def _plan_entry(
    search: Search, keep: Keep, baseline: CostBaseline, options: CompressionOptions
) -> str:
    """Name the entry in the cache that holds the plan for this latency."""
    offered = [
        (site.name, [str(option.candidate) for option in its_options])
        for site, its_options in search.planner.options.items()
    ]
    shapes = {name: array.shape for name, array in baseline.row.items()}
    key = [keep, options.vnni, str(options.shape), shapes, offered]
    return baseline.cache.entry_name("plan", ".json", *key)


def _better(ours: Trial, int8_baseline: Trial | None, limit: float) -> Trial:
    """Return the int8 baseline if it meets the limit and is clearly better, and else our model."""
    if int8_baseline is None or int8_baseline.cost > limit or int8_baseline.collapsed:
        return ours
    if ours.failures:
        return int8_baseline
    its_error, our_error = int8_baseline.error, ours.error
    if its_error is None or not our_error:
        return ours
    error_ratio = its_error / our_error
    time_ratio = int8_baseline.after["batch_latency_ms"] / ours.after["batch_latency_ms"]
    timing_is_reliable = ours.after["batch_latency_ms"] > 1
    # With a limit that both meet, only the error counts. With none, it must be no slower.
    is_fast_enough = limit < math.inf or (timing_is_reliable and time_ratio <= 1)
    is_more_accurate = error_ratio < _CLEARLY_BETTER and is_fast_enough
    is_faster = _is_faster(int8_baseline, ours) and error_ratio <= 1
    return int8_baseline if is_more_accurate or is_faster else ours
