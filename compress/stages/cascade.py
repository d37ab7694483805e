"""Part of the search: find a cascade, with the verifier to run its models."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ndspark.compress.cascade import building
from ndspark.compress.cascade.search import CascadeRuns, CascadeSearch
from ndspark.compress.options import held_out_rows_for_cascade
from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import CascadeParts, Trial
from ndspark.compress.stages.verify import Verifier


def find_cascade(
    search: Search,
    verifier: Verifier,
    points: float,
    uncut: Trial,
    tries: int,
    train: Callable[[Trial], Trial] | None,
) -> Trial:
    """Return the cheapest cascade within `points`, or a single model if that is as cheap.

    `uncut` is the original in int8, as far as that is safe. Up to `tries` first models are fitted.
    """
    budget, unchanged = verifier.budget, search.planner.only_at(search.planner.least_loss, ())
    # The original is not measured again, since every trial has its figures and its answers.
    figures = uncut.before
    original = Trial(
        unchanged, verifier.reference.model, budget.whole, figures, figures, is_original=True
    )
    experiments = CascadeRuns(
        lambda trial: verifier.held_out_quality(trial.model, confirming=True).answers,
        functools.partial(_build, verifier),
        budget.is_timed,
    )
    cascades = CascadeSearch(
        search, experiments, verifier.evaluation.check, points, original, uncut
    )
    cascades.fit_depths(tries)
    if train is not None:
        cascades.train(train)
    if result := cascades.result():
        return result
    warning = _why_original(verifier.held_out_rows, points)
    return verifier.verify_original(unchanged).with_warning(warning)


def _build(verifier: Verifier, parts: CascadeParts, gaps: np.ndarray) -> Trial:
    first, second, evaluation = parts.first, parts.second, verifier.evaluation
    assert verifier.stopwatch is not None
    with verifier.runner.timings.stage("evaluate"):
        model = building.join(parts, verifier.reference.model, evaluation.check.class_scores)
        time_share = building.relative_time(
            model, gaps < parts.threshold, evaluation, verifier.stopwatch, verifier.runner
        )
    macs = round(first.after["macs"] + parts.second_runs * second.after["macs"])
    trial = verifier.verify_cascade(first.plan, model, macs, time_share)
    return replace(trial, cascade=parts, distillation=first.distillation, notes=first.notes)


def _why_original(rows: int, points: float) -> str:
    warning = (
        f"{rows} held-out rows confirm no cheaper model within {points} points, so the result is "
        "the original. Raise max_drop"
    )
    wanted = held_out_rows_for_cascade(points)
    if rows < wanted:
        warning += f", or hold out about {wanted:,} rows: give a larger table, or --held-out"
    return f"{warning}."
