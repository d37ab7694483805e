"""The stages that the search repeats: fit a plan, and check the model beside the original."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from ndspark.compress.analysis.scorers import UserScore
from ndspark.compress.analysis.sensitivity import Measured
from ndspark.compress.evaluate import latency, quality
from ndspark.compress.execution.runner import Broadcast
from ndspark.compress.graph import fusions
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.network import Network
from ndspark.compress.intake import Ready
from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.budgets import Budget, PlannedModel
from ndspark.compress.plan.planner import Planner
from ndspark.compress.plan.search import Facts, Trial
from ndspark.compress.techniques.applying import Fitter
from ndspark.compress.techniques.base import Pick
from ndspark.ml.graph.model import linked
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext.errors import UserError

_CLEARLY = 0.9  # of our error, and of our time, that plain int8 must reach to take our place


def _scored(callback: UserScore, model: Broadcast[linked.LinkedModel]) -> float:
    return callback.score(linked.load_weights(model.open().model))


class Workshop:
    """`tuned` lets it prevent the fusions that it finds slow, on the first model that it makes."""

    def __init__(
        self,
        ready: Ready,
        builder: Fitter,
        budget: Budget,
        stage: Callable[[str], Any],
        *,
        tuned: bool,
    ) -> None:
        self.ready, self.builder, self.budget, self.stage = ready, builder, budget, stage
        self.prevented: list[str] | None = None if tuned and ready.baseline.stopwatch else []
        self.before: Facts = {}
        self.notes: list[str] = []
        self.plain_kind: str | None = None
        self.keeps_networks = False  # in each trial, so that it can be trained
        self._plain: tuple[str, bytes] | None = None
        self._measured: Measured | None = None
        self._rival: Trial | None = None
        self._files: list[linked.LinkedModel] = []  # that the trials' models refer to

    def enter(self, plain: tuple[str, bytes] | None, measured: Measured) -> None:
        self._plain, self._measured = plain, measured

    def rehearse(self, picks: Sequence[Pick]) -> float:
        shaped = self.builder.sketch(picks)
        return self.budget.cost(
            PlannedModel(shaped, lambda: self.finish(shaped, picks, shape_only=True))
        )

    def build(self, planner: Planner, plan: Plan) -> Trial:
        assert self._measured
        picks = planner.picks(plan)
        with self.stage("fit"):
            shaped, refitted = self.builder.fit(picks, self._measured.influences)
        with self.stage("int8"):
            final = self.finish(shaped, picks, shape_only=False)
        networks = (shaped, final) if self.keeps_networks else None
        return replace(self.judge(plan, shaped, final), refitted=refitted, networks=networks)

    def judge(self, plan: Plan, shaped: Network, final: Network) -> Trial:
        baseline = self.ready.baseline
        with self.stage("evaluate"):
            draft = PlannedModel(shaped, lambda: final)
            macs = Costs.measure(shaped, baseline.row).total_macs if baseline.costs else None
            trial = self._checked(plan, draft, count_parameters(shaped.outline()[0]), macs)
        self._check_valid(trial)
        return trial

    def finish(self, shaped: Network, picks: Sequence[Pick], *, shape_only: bool) -> Network:
        final = self.builder.finish(shaped, picks, shape_only=shape_only)
        stopwatch = self.ready.baseline.stopwatch
        if self.prevented is None and stopwatch and (not shape_only or self.budget.is_timed):
            self.prevented = latency.slow_fusions(final, stopwatch.feeds)
        return fusions.prevent_fusions(final, self.prevented or ())

    def plain(self) -> Trial | None:
        if self._plain is None or self._rival:
            return self._rival
        with self.stage("evaluate"):
            self.plain_kind, data = self._plain
            original, model = self.ready.baseline.original, onnx.load_from_string(data)
            parameters = count_parameters(original.outline()[0])
            draft = PlannedModel(original, lambda: original, model)
            self._rival = self._checked(None, draft, parameters, self.ready.baseline.macs)
        return self._rival

    def better(self, ours: Trial, plain: Trial | None, limit: float) -> Trial:
        """Plain int8 wins if it meets the limit, and is clearly better in one way and no worse."""
        if plain is None or plain.cost > limit or plain.warnings:
            return ours
        errors = [t.facts["relative_error"] for t in (plain, ours)]
        if None in errors or not errors[1]:
            return ours
        error, time = errors[0] / errors[1], plain.facts["latency_ms"] / ours.facts["latency_ms"]
        timed = ours.facts["latency_ms"] > 1  # below a millisecond, a race tells nothing
        truer = error < _CLEARLY and (limit < math.inf or (timed and time <= 1))
        return plain if truer or (timed and error <= 1 and time < _CLEARLY) else ours

    def confirm(self, trial: Trial) -> Facts:
        with self.stage("evaluate"):
            rows = self.ready.confirming
            found = self._compare(trial.model, rows, "confirming").after
        return {"rows": rows.count, "drop": found["drop"], "drop_error": found["drop_error"]}

    def _compare(self, model: onnx.ModelProto, rows: Any, name: str) -> quality.Verdict:
        return quality.check(
            self.ready.exam, model, rows, name, self.builder.runner, self.builder.progress
        )

    def _checked(
        self, plan: Plan | None, draft: PlannedModel, parameters: int, macs: int | None
    ) -> Trial:
        assert self._measured
        model, baseline, runner = draft.model, self.ready.baseline, self.builder.runner
        self._files.append(draft.linked)
        verdict = self._compare(model, self.ready.held_out, "held")
        callback = self._measured.callback
        before: Facts = {name: getattr(baseline, name) for name in ("parameters", "macs", "bytes")}
        after: Facts = {"parameters": parameters, "macs": macs, "bytes": linked.saved_size(model)}
        before, after = before | verdict.before, after | verdict.after
        before["eval_func"], after["eval_func"] = callback and callback.baseline, None
        if callback:
            with runner.broadcast_scope():
                score = runner.run(functools.partial(_scored, callback, runner.send(draft.linked)))
            after["eval_func"] = score if math.isfinite(score) else None
        before |= {"latency_ms": None, "speedup": None}
        after |= {"latency_ms": None, "speedup": None}
        if stopwatch := baseline.stopwatch:
            # Spark has only just fallen quiet, and a chance miss of the budget costs a whole fit.
            races = 3 if self.budget.is_timed and plan is not None else 1
            share = min(stopwatch.share(model) for _ in range(races))
            before |= {"latency_ms": 1e3 * stopwatch.seconds, "speedup": 1.0}
            after |= {"latency_ms": 1e3 * stopwatch.seconds * share, "speedup": 1 / share}
        else:
            runtime.check_loads(model)
        self.before = self.before or before
        cost = (
            self.budget.whole / after["speedup"]
            if self.budget.is_timed
            else self.budget.cost(draft)
        )
        return Trial(
            plan, model, cost, after, warnings=[*verdict.collapsed], collapsed=verdict.collapsed
        )

    def _check_valid(self, trial: Trial) -> None:
        """The result must pass ONNX's checker if the original does. onnxruntime's own need not."""
        if (error := _fault(trial.model)) and not _fault(
            self.ready.baseline.original.to_linked_model().model
        ):
            raise UserError(f"the compressed model fails ONNX's checker: {error}")


def _fault(model: onnx.ModelProto) -> str | None:
    try:
        onnx.checker.check_model(linked.for_checker(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).split())
    return None
