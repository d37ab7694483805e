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
from ndspark.compress.plan.within_budget import within_budget
from ndspark.compress.plan.within_drop import cheaper_by_training, within_drop
from ndspark.compress.stages.analyse import Analysis
from ndspark.compress.stages.distil import distil, make_distiller
from ndspark.compress.stages.fit import dry_run, fit, slow_fusions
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
    if options.max_drop:
        results = [_for_drop(tried, options.max_drop, contender, verifier, train)]
    else:
        results = _for_keeps(tried, keeps, budget, options, contender, train, of_layers=of_layers)
    return SearchOutcome(results, tried, int8_baseline, fusions)


def _for_drop(
    search: Search,
    points: float,
    int8_baseline: Trial | None,
    verifier: Verifier,
    train: Distil | None,
) -> Trial:
    """Return the cheapest model within `max_drop`."""
    tries = 4 if verifier.original_macs > _HEAVY_MACS else 6
    confirm = verifier.confirm
    trial = within_drop(search, points, tries, confirm, verifier.held_out_rows, int8_baseline)
    if train is None:
        return trial
    return cheaper_by_training(
        search, trial, points, lambda one: train(one, one, math.inf), confirm
    )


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
    """Return a model for each of `keeps`. With none, return the model that loses least."""

    def finish(ours: Trial, limit: float) -> Trial:
        best = _better(ours, int8_baseline, limit)
        return best if train is None else train(ours, best, limit)

    if not keeps:
        return [finish(search.build_least_loss(), math.inf)]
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
            ours = replace(search.build(tuple(saved["plan"])), search_warnings=saved["warnings"])
        else:
            ours = within_budget(search, budget, keep, limit, whole, fixed_cost)
            if entry:
                plan = [int(index) for index in ours.plan or ()]
                baseline.cache.put(entry, {"plan": plan, "warnings": ours.search_warnings})
        results.append(finish(ours, limit))
    return results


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
    if int8_baseline is None or int8_baseline.cost > limit or int8_baseline.warnings:
        return ours
    its_error, our_error = int8_baseline.after["relative_error"], ours.after["relative_error"]
    if its_error is None or not our_error:
        return ours
    error_ratio = its_error / our_error
    time_ratio = int8_baseline.after["latency_ms"] / ours.after["latency_ms"]
    timing_is_reliable = ours.after["latency_ms"] > 1
    # With a limit that both meet, only the error counts. With none, it must be no slower.
    is_fast_enough = limit < math.inf or (timing_is_reliable and time_ratio <= 1)
    is_more_accurate = error_ratio < _CLEARLY_BETTER and is_fast_enough
    is_faster = timing_is_reliable and time_ratio < _CLEARLY_BETTER and error_ratio <= 1
    return int8_baseline if is_more_accurate or is_faster else ours
