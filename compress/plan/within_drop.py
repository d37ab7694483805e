"""Search for the cheapest plan that loses at most so many points. `max_drop` asks for this.

Plans are ordered by their predicted loss, but only a fitted model shows its drop in the metric. So
the search fits a few plans, and closes in on the loss at which the drop meets the limit. Choosing
among several models favours the lucky ones, so the choice must then be confirmed on other rows.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ndspark.compress.evaluate.quality import Figures
from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import Trial
from ndspark.spark_ext.errors import UserError

Confirm = Callable[[Trial], Figures]  # It measures a trial's drop on the confirming rows.

# By how many standard errors a drop must stay under the limit, on each set of rows.
CHOOSING_ERRORS, CONFIRMING_ERRORS = 1.5, 1.3

_LOSS_PER_POINT = 0.02  # The search starts from this guess at the loss that costs one point.
_LEAST_STEP = 1.6  # Each try changes the loss by at least this factor.
_CLOSE_ENOUGH = 1.15  # The search ends once a failing loss is within this factor of a passing one.
_MOST_CONFIRMATIONS = 4
_WORTH_A_FIT = 1.15  # A fallback that costs this many times what a new plan would is passed over.
_MOST_TRAININGS = 3
_LOSS_UNDONE = 3  # Training is first expected to make up for this many times the loss.

# A row or query that the sample missed may lose all its points. For that, each half of n held-out
# ones adds a margin of so many points over n: by its standard errors, or by its whole interval.
_UNSEEN_MARGIN, _UNSEEN_INTERVAL_MARGIN = 450, 740


class HeldOut(NamedTuple):
    """What decides how small a drop the held-out rows can confirm."""

    rows: int  # those that choose and those that confirm
    unseen_change: float  # as in `BoundMetric`


def within_drop(
    search: Search,
    points: float,
    tries: int,
    confirm: Confirm,
    held_out: HeldOut,
    int8_baseline: Trial | None,
    uncut: Callable[[], Trial],
) -> Trial:
    """Return the cheapest model that is confirmed to lose at most `points`, after `tries` fits.

    If none is, `uncut` gives the model to fall back on.
    """
    least_failed_loss = _close_in(search, points, tries)
    candidates = [
        trial
        for trial in search.trials.values()
        if _passes_choosing(trial, points) and _loss(search, trial) < least_failed_loss
    ]
    if int8_baseline and _passes_choosing(int8_baseline, points):
        candidates.append(int8_baseline)
    candidates.sort(key=lambda trial: trial.cost)

    for turns_left in reversed(range(_MOST_CONFIRMATIONS)):
        if not candidates:
            break
        trial = _with_confirmation(search, candidates.pop(0), confirm)
        if _is_confirmed(trial, points):
            return trial
        if trial.is_int8_baseline:  # Its failure says nothing about the plans.
            continue
        factor = _loss_factor(points, _confirming_drop(trial))
        loss = _loss(search, trial) * min(factor, 0.6)
        candidates = [other for other in candidates if _loss(search, other) <= loss]
        plan = search.planner.cheapest_within_loss(loss)
        has_spare_turn = turns_left > 1  # The fallback must still get its own turn afterwards.
        if not candidates or (
            has_spare_turn and _is_too_cautious(search, candidates[0], loss, plan)
        ):
            candidates.insert(0, search.build(plan))
    return _unconfirmed(search, uncut(), points, confirm, held_out)


def cheaper_by_training(
    search: Search, safe: Trial, points: float, train: Callable[[Trial], Trial], confirm: Confirm
) -> Trial:
    """Find a cheaper model than `safe` that training brings within the drop, or else train `safe`.

    `train` returns the model that it was given, with a note, if training made it no better.
    """
    passed = _train_deeper_cuts(search, safe, points, train)
    for trial in sorted(passed, key=lambda trial: trial.cost):
        if trial.cost < safe.cost:
            trial = _with_confirmation(search, trial, confirm)
            if _is_confirmed(trial, points):
                return trial
    trained = train(safe)
    if trained.model is safe.model:
        return trained
    trained = replace(trained, confirmation=confirm(trained))
    if _is_confirmed(trained, points):
        return trained
    return replace(safe, distillation={**(trained.distillation or {}), "kept": False})


def _close_in(search: Search, points: float, tries: int) -> float:
    """Fit up to `tries` plans near the limit. Return the least loss of those that failed."""
    planner = search.planner
    passing, failing = planner.loss(planner.least_loss), math.inf
    loss = passing + _LOSS_PER_POINT * points
    for _ in range(3 * tries):  # Several losses may lead to one plan, which is fitted only once.
        if len(search.trials) == tries or failing < _CLOSE_ENOUGH * passing:
            break
        plan = planner.cheapest_within_loss(loss)
        upper = choosing_drop(search.build(plan))
        if upper > points:
            failing = planner.loss(plan)
        elif plan == planner.cheapest:
            break
        else:
            passing = loss
        loss = _between(loss * _step(points, upper), passing, failing)
    return failing


def _train_deeper_cuts(
    search: Search, safe: Trial, points: float, train: Callable[[Trial], Trial]
) -> list[Trial]:
    """Fit and train a few plans that lose more than `safe`. Return those that then pass."""
    planner = search.planner
    passing, failing = _loss(search, safe), math.inf
    tried = {safe.plan or planner.least_loss}
    larger_losses = [planner.loss(plan) for plan in search.trials if planner.loss(plan) > passing]
    loss = max(_LOSS_UNDONE * passing, min(larger_losses, default=_LOSS_PER_POINT * points))
    passed = []
    for _ in range(3 * _MOST_TRAININGS):
        if len(tried) > _MOST_TRAININGS or failing < _CLOSE_ENOUGH * passing:
            break
        plan = planner.cheapest_within_loss(loss)
        if plan in tried:
            passing, factor = loss, 2.0
        else:
            tried.add(plan)
            trial = search.trials[plan] = train(search.build(plan))
            upper = choosing_drop(trial)
            factor = _step(points, upper)
            if upper <= points:
                passing = loss
                passed.append(trial)
            else:
                failing = planner.loss(plan)
        loss = _between(loss * factor, passing, failing)
    return passed


def _unconfirmed(
    search: Search, uncut: Trial, points: float, confirm: Confirm, held_out: HeldOut
) -> Trial:
    """Return the uncut model, with a warning that says how many rows would confirm a cut."""
    trial = _with_confirmation(search, uncut, confirm)
    assert trial.confirmation is not None
    drop = ((trial.after["drop"] or 0) + (trial.confirmation["drop"] or 0)) / 2
    if drop > points:
        raise UserError(
            f"no model is within {points} points: the largest loses {drop:.2f}. "
            "Raise max_drop, or leave out precision and force."
        )
    warning = f"{held_out.rows} held-out rows confirm no smaller model within {points} points."
    needed = _rows_needed(search, points, held_out, trial)
    if needed > held_out.rows:
        warning += f" About {needed:,.0f} would: give a larger table, or --held-out."
    return trial.with_warning(warning)


def _rows_needed(search: Search, points: float, held_out: HeldOut, uncut: Trial) -> float:
    """Estimate how many held-out rows would let one of the fitted models pass."""
    queries = uncut.after["queries"]  # A search's drop is a mean over these, in the choosing half.
    margin = _UNSEEN_INTERVAL_MARGIN if uncut.drop_is_search_agreement else _UNSEEN_MARGIN
    unseen = margin * held_out.unseen_change / (2 * queries if queries else held_out.rows)
    growths = []  # For each model, by what factor the rows must grow.
    for trial in search.trials.values():
        drop, upper = trial.after["drop"], _upper_drop(trial, trial.after, CHOOSING_ERRORS)
        if math.isfinite(upper) and drop < points:
            headroom = points - max(drop, points / 2)
            growths.append(((upper - drop) ** 2 - unseen**2) / headroom**2)
    # The variance shrinks in step with the rows, and so does the margin for unseen rows. However
    # few rows have changed so far, that margin must stay well within the limit.
    growth = max(min(growths, default=0), unseen / (0.75 * points))
    return float(f"{1.1 * held_out.rows * growth:.2g}")


def _with_confirmation(search: Search, trial: Trial, confirm: Confirm) -> Trial:
    """Return the trial with its drop on the confirming rows, which is measured only once."""
    if trial.confirmation is not None:
        return trial
    confirmed = replace(trial, confirmation=confirm(trial))
    if trial.plan is not None:
        search.trials[trial.plan] = confirmed
    return confirmed


def _is_too_cautious(search: Search, fallback: Trial, loss: float, plan: Plan) -> bool:
    """Say whether a fallback loses far less than `loss` allows, or costs far more than `plan`."""
    return _loss(
        search, fallback
    ) < loss / 4 or fallback.cost > _WORTH_A_FIT * search.expected_cost(plan)


def _loss(search: Search, trial: Trial) -> float:
    """Return a trial's predicted loss. The int8 baseline counts as the plan that loses least."""
    return search.planner.loss(trial.plan or search.planner.least_loss)


def _passes_choosing(trial: Trial, points: float) -> bool:
    return choosing_drop(trial) <= points


def choosing_drop(trial: Trial) -> float:
    """Return the drop that the search goes by. The metric sees one output, but all must hold."""
    if trial.collapsed:
        return math.inf
    judged = trial.losses[0].output if trial.losses else None
    of_others = [
        loss.points / loss.limit
        for loss in trial.losses
        if loss.counts_answers and loss.output != judged
    ]
    return max([_upper_drop(trial, trial.after, CHOOSING_ERRORS), *of_others])


def _confirming_drop(trial: Trial) -> float:
    return _upper_drop(trial, trial.confirmation, CONFIRMING_ERRORS)


def _is_confirmed(trial: Trial, points: float) -> bool:
    return not trial.collapsed and _confirming_drop(trial) <= points


def _upper_drop(trial: Trial, figures: Figures | None, standard_errors: float) -> float:
    """Return the drop plus so many standard errors, or infinity if either is unknown.

    A search's agreement is measured so finely that the result ends up right at the limit, where
    `compare` would often fail it. So its whole 95% interval must be within the limit, as there.
    """
    if figures is None or figures["drop"] is None or figures["drop_error"] is None:
        return math.inf
    upper = figures["drop"] + standard_errors * figures["drop_error"]
    return max(upper, figures["drop_high"]) if trial.drop_is_search_agreement else upper


def _loss_factor(points: float, drop: float) -> float:
    """Return the factor on the loss that would bring this drop to the limit, within bounds.

    A drop grows roughly with the square root of the loss.
    """
    return min(max((points / max(drop, 1e-9)) ** 2, 1 / 50), 8)


def _step(points: float, drop: float) -> float:
    """Return the factor on the loss for the next try, which must differ enough from this one."""
    factor = _loss_factor(points, drop)
    return max(factor, _LEAST_STEP) if drop <= points else min(factor, 1 / _LEAST_STEP)


def _between(loss: float, passing: float, failing: float) -> float:
    """Return `loss` if it lies well between the two bounds, and else their geometric mean."""
    if passing * 1.1 < loss < failing / 1.1:
        return loss
    return math.sqrt(max(passing, 1e-12) * failing)
