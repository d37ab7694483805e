"""Search for the cascade with the least mean cost that loses at most so many points.

A few first models are fitted, at different depths. Each is paired with each second model, at the
least threshold that the choosing rows allow. The cheapest pair must then hold on the confirming
rows, which may raise its threshold but never lower it. At a threshold of 0 no row goes on, so a
plain model is one of the candidates.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.cascade import depths
from ndspark.compress.cascade.thresholds import MixedAnswers
from ndspark.compress.evaluate.answers import ChunkAnswers
from ndspark.compress.evaluate.check import QualityCheck
from ndspark.compress.evaluate.quality import Figures
from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import CascadeParts, Trial
from ndspark.compress.plan.within_drop import CHOOSING_ERRORS, CONFIRMING_ERRORS, choosing_drop
from ndspark.ml.graph.composing.cascading import row_layout
from ndspark.ml.graph.model.weights import Weights

_MOST_TRAININGS = 2
_MOST_CONFIRMATIONS = _MOST_BUILDS = 4
# Choosing among many on the confirming rows would favour the lucky. So a candidate is confirmed
# only if it promises to beat the confirmed ones by this factor.
_WORTH_CONFIRMING = 1.1
# Confirming can only send more rows on. So of two equal candidates, the shallower cut is tried.
_SHARE_GROWTH = 0.2
_WORTH_TWO_MODELS = 1.05  # A cascade must beat a plain model by this factor.
_CAUTIOUS_FACTOR, _CAUTIOUS_SHARE = 1.3, 0.05  # After a failed build, so many more rows go on.


@dataclass(frozen=True)
class CascadeRuns:
    """How the search has models run."""

    confirming_answers: Callable[[Trial], Sequence[ChunkAnswers]]
    # It builds and measures a cascade, given its first model's gaps on the rows that choose.
    build: Callable[[CascadeParts, np.ndarray], Trial]
    is_timed: bool  # A trial's cost is its time, and not its MACs.


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A cascade or a plain model, on its way from being chosen to being confirmed and built."""

    parts: CascadeParts
    answers: MixedAnswers  # on the rows that choose
    confirmation: Figures | None = None
    built: Trial | None = None

    @property
    def is_plain(self) -> bool:
        return self.parts.threshold == 0

    @property
    def cost(self) -> float:
        if self.built is not None:
            return self.built.cost
        return self.parts.first.cost + self.parts.second_runs * self.parts.second.cost

    @property
    def priority(self) -> float:
        cost = self.cost
        if self.confirmation is None:
            more_rows = _SHARE_GROWTH * (cost - self.parts.first.cost)
            cost = _WORTH_CONFIRMING * (cost + more_rows)
        return cost if self.is_plain else _WORTH_TWO_MODELS * cost

    def at(self, threshold: float) -> "_Candidate":
        parts = replace(self.parts, threshold=threshold, share=self.answers.share(threshold))
        return _Candidate(parts, self.answers)


class CascadeSearch:
    """Finds the cascade for one limit. `uncut` is the original in int8, as far as that is safe."""

    def __init__(
        self,
        search: Search,
        experiments: CascadeRuns,
        check: QualityCheck,
        points: float,
        original: Trial,
        uncut: Trial,
    ) -> None:
        self._search, self._experiments = search, experiments
        self._points, self._uncut, self._original = points, uncut, original
        self._check = check
        self._rows_together = row_layout(original.model.outline(Weights())).fixed_rows or 1
        self._confirming_answers: dict[int, Sequence[ChunkAnswers]] = {}  # by the id of a model
        self._candidates: list[_Candidate] = []
        self._firsts: list[tuple[Trial, float]] = []  # each cut, with its best cascade's cost

        is_quantised = uncut.plan != self._original.plan
        is_safe = is_quantised and choosing_drop(uncut) <= points
        self._seconds = [uncut] if is_quantised else []
        # MACs cannot show that int8 is faster, and would always favour the original.
        if not is_safe or experiments.is_timed:
            self._seconds.append(self._original)
        self._second_cost = min(uncut.cost if is_safe else math.inf, self._original.cost)
        if is_quantised:
            self._pair(uncut)

    def fit_depths(self, tries: int) -> None:
        """Fit up to so many first models."""
        for _ in range(tries):
            if (plan := self._next_plan()) is None:
                break
            trial = self._search.build(plan)
            self._firsts.append((trial, self._pair(trial)))

    def train(self, train: Callable[[Trial], Trial]) -> None:
        """Distil the best first model, and then one at the depth that suits a trained model."""
        if not self._firsts:
            return
        plan = min(self._firsts, key=lambda pair: pair[1])[0].plan
        self._firsts = []
        for _ in range(_MOST_TRAININGS):
            if plan is None:
                break
            trained = self._search.trials[plan] = train(self._search.build(plan))
            self._candidates = [
                one for one in self._candidates if one.parts.first.model is not trained.model
            ]
            self._firsts.append((trained, self._pair(trained)))
            plan = self._next_plan()

    def result(self) -> Trial | None:
        """Return the cheapest candidate that is confirmed, if any costs less than the original."""
        confirmations = builds = 0
        waiting = list(self._candidates)
        while waiting := [one for one in waiting if one.cost <= self._original.cost]:
            best = min(waiting, key=lambda candidate: candidate.priority)
            waiting.remove(best)
            if best.confirmation is None:
                confirmations += not best.is_plain
                if best.is_plain or confirmations <= _MOST_CONFIRMATIONS:
                    waiting += self._confirmed(best)
            elif best.is_plain:
                return replace(best.parts.first, confirmation=best.confirmation)
            elif best.built is not None:
                return replace(best.built, confirmation=best.confirmation)
            elif builds < _MOST_BUILDS:
                builds += 1
                waiting += self._built(best)
        return None

    def _next_plan(self) -> Plan | None:
        """Return the plan of the next first model, or None if no other depth is worth a fit."""
        planner, tried = self._search.planner, [trial for trial, _ in self._firsts]
        costs = [depths.FIRST_SHARE * self._second_cost]
        if tried:
            costs = depths.next_costs({max(one.cost, 1): total for one, total in self._firsts})
        for cost in costs:
            # Prices are only roughly costs, so start from the nearest model that was measured.
            near = min([self._uncut, *tried], key=lambda trial: abs(trial.cost - cost))
            assert near.plan is not None
            plan = planner.best_within(planner.price(near.plan) + cost - near.cost)
            if plan not in [planner.least_loss, *(trial.plan for trial in tried)]:
                return plan
        return None

    def _pair(self, first: Trial) -> float:
        """Add a first model's candidates, and return what the cheapest of them costs."""
        costs = [first.cost + self._second_cost]
        for second in self._seconds:
            if second is first:
                continue
            of_second = None if second.is_original else second.answers
            answers = MixedAnswers(self._check, first.answers, of_second)
            threshold = answers.least_threshold(self._points, CHOOSING_ERRORS)
            if threshold == 0 and choosing_drop(first) > self._points:  # Another output fails.
                threshold = _more_cautious(answers, threshold)
            if threshold is not None:
                parts = CascadeParts(first, second, 0.0, 0.0, self._rows_together)
                self._candidates.append(_Candidate(parts, answers).at(threshold))
                costs.append(self._candidates[-1].cost)
        return min(costs)

    def _confirmed(self, candidate: _Candidate) -> list[_Candidate]:
        """Return the candidate at the least threshold that the confirming rows also allow."""
        first, second = candidate.parts.first, candidate.parts.second
        of_first = self._answers_to_confirm(first)
        answers = MixedAnswers(self._check, of_first, None)
        threshold = answers.least_threshold(
            self._points, CONFIRMING_ERRORS, candidate.parts.threshold
        )
        if threshold != 0 and not second.is_original:
            answers = MixedAnswers(self._check, of_first, self._answers_to_confirm(second))
            threshold = answers.least_threshold(
                self._points, CONFIRMING_ERRORS, candidate.parts.threshold
            )
        if threshold is None:
            return []
        confirmation = {"rows": len(answers.gaps), "queries": None, **answers.drop(threshold)}
        return [replace(candidate.at(threshold), confirmation=confirmation)]

    def _answers_to_confirm(self, trial: Trial) -> Sequence[ChunkAnswers]:
        if id(trial.model) not in self._confirming_answers:
            self._confirming_answers[id(trial.model)] = self._experiments.confirming_answers(trial)
        return self._confirming_answers[id(trial.model)]

    def _built(self, candidate: _Candidate) -> list[_Candidate]:
        """Build a cascade. If it fails, as its other outputs may, try a higher threshold."""
        trial = self._experiments.build(candidate.parts, candidate.answers.gaps)
        if choosing_drop(trial) <= self._points:
            return [replace(candidate, built=trial)]
        threshold = _more_cautious(candidate.answers, candidate.parts.threshold)
        return [] if threshold is None else [candidate.at(threshold)]


def _more_cautious(answers: MixedAnswers, threshold: float) -> float | None:
    """Return a threshold at which clearly more rows go on, unless that would be all of them."""
    share = _CAUTIOUS_FACTOR * answers.share(threshold) + _CAUTIOUS_SHARE
    if share >= 1:
        return None
    gap = np.quantile(answers.gaps, share)
    return next((one for one in answers.thresholds_from(threshold) if one > gap), None)
