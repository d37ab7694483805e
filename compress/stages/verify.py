"""Run a finished model, as it will be saved, beside the reference, and measure both."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import onnx

from ndspark.compress.analysis.scorers import UserScore
from ndspark.compress.data.rows import Sample
from ndspark.compress.evaluate.evaluation_set import EvaluationSet
from ndspark.compress.evaluate.int8_baseline import Int8Baseline
from ndspark.compress.evaluate.latency import Stopwatch
from ndspark.compress.evaluate.quality import Figures, Quality
from ndspark.compress.evaluate.reference import Reference
from ndspark.compress.evaluate.without_data import collapses_on_noise
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.budgets import Budget, CostBaseline, PlannedModel
from ndspark.compress.plan.trial import FittedModel, Trial
from ndspark.compress.stages.outputs import stable_outputs
from ndspark.compress.stages.working_model import draws_random_numbers
from ndspark.ml.graph.model import linked
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext.errors import UserError

_KEPT_SCORE = 0.9  # With this share of its `eval_func` left, a model is not tried on noise.


@dataclass(frozen=True)
class Verifier:
    """Turns a finished model into a `Trial`, which holds its figures beside the reference's."""

    reference: Reference
    evaluation: EvaluationSet
    baseline: CostBaseline
    budget: Budget
    user_score: UserScore | None
    runner: TaskRunner
    progress: Progress

    @property
    def stopwatch(self) -> Stopwatch | None:
        return self.baseline.stopwatch

    @property
    def original_macs(self) -> int:
        return self.baseline.macs or 0

    @property
    def held_out_rows(self) -> int:
        """How many rows choose and confirm, together."""
        return self.evaluation.held_out.count + self.evaluation.confirming.count

    def verify(self, plan: Plan, fitted: FittedModel) -> Trial:
        with self.runner.timings.stage("evaluate"):
            macs = None
            if self.baseline.costs is not None:
                macs = self.baseline.count_macs(fitted.shaped)
            trial = self._measure(plan, PlannedModel(fitted.shaped, lambda: fitted.final), macs)
        self._check_valid(trial.model)
        return replace(trial, refitted=fitted.refitted)

    def verify_cascade(
        self, plan: Plan | None, model: LinkedModel, macs: int, time_share: float
    ) -> Trial:
        """Measure a cascade, whose MACs and share of the original's time are means over rows."""
        with self.runner.timings.stage("evaluate"):
            trial = self._figures(plan, model, macs, [time_share])
        self._check_valid(model)
        return replace(trial, cost=self.budget.whole * time_share if self.budget.is_timed else macs)

    def _check_valid(self, model: LinkedModel) -> None:
        # Models with onnxruntime's own operators fail ONNX's checker before and after.
        error = _checker_error(model)
        if error and not _checker_error(self.reference.model):
            raise UserError(f"the compressed model fails ONNX's checker: {error}")

    def verify_int8_baseline(self, int8_baseline: Int8Baseline | None) -> Trial | None:
        """Measure onnxruntime's own int8, if it was made. It has the layers of the original."""
        if int8_baseline is None or int8_baseline.model is None:
            return None
        with self.runner.timings.stage("evaluate"):
            original, model = self.baseline.original, onnx.load_from_string(int8_baseline.model)
            planned = PlannedModel(original, lambda: original, model)
            return self._measure(None, planned, self.baseline.macs)

    def verify_original(self, plan: Plan) -> Trial:
        """Measure the user's own file as a result. `plan` is the one that changes nothing."""
        with self.runner.timings.stage("evaluate"):
            original = self.baseline.original
            planned = PlannedModel(
                original, lambda: original, copy.copy(self.reference.model.model)
            )
            return replace(self._measure(plan, planned, self.baseline.macs), is_original=True)

    def confirm(self, trial: Trial) -> Figures:
        """Measure a trial's drop again, on rows that took no part in choosing it."""
        after = self.held_out_quality(trial.model, confirming=True).after
        keys = ("queries", "drop", "drop_error", "drop_low", "drop_high")
        return {"rows": self.evaluation.confirming.count, **{key: after[key] for key in keys}}

    def held_out_quality(self, model: LinkedModel, *, confirming: bool) -> Quality:
        """Measure a model on the rows that confirm, or on those that choose."""
        with self._evaluating():
            return self.evaluation.measure(model, self.runner, confirming=confirming)

    def _measure(self, plan: Plan | None, planned: PlannedModel, macs: int | None) -> Trial:
        model = planned.linked
        shares = self._relative_times(
            model, decides_budget=self.budget.is_timed and plan is not None
        )
        trial = self._figures(plan, model, macs, shares)
        if self.budget.is_timed:  # It has just been timed, so do not let the budget time it again.
            return replace(trial, cost=self.budget.whole / trial.after["speedup"])
        return replace(trial, cost=self.budget.cost(planned))

    def _figures(
        self, plan: Plan | None, model: LinkedModel, macs: int | None, shares: list[float]
    ) -> Trial:
        """Return a trial that has no cost yet. `shares` are its timings, over the original's."""
        quality = self.held_out_quality(model, confirming=False)
        scores = self._user_scores(model)
        latencies = self._latencies(shares)
        before = {
            "parameters": self.reference.parameters,
            "macs": self.baseline.macs,
            "bytes": self.reference.bytes,
            **quality.before,
            "eval_func": scores[0],
            **latencies[0],
        }
        after = {
            "parameters": count_parameters(model.model),
            "macs": macs,
            "bytes": linked.saved_size(model.model),
            **quality.after,
            "eval_func": scores[1],
            **latencies[1],
        }
        collapsed = quality.collapsed or self._collapses_without_rows(model, *scores)
        spread = max(shares) / min(shares) - 1 if shares else 0.0
        trial = Trial(plan, model, math.nan, before, after, collapsed, quality.losses, spread)
        return replace(trial, answers=quality.answers)

    def quality(self, model: LinkedModel, rows: Sample, rows_name: str) -> Quality:
        """Measure a model on rows that it was fitted on. Each name stands for one set of rows."""
        with self._evaluating():
            return self.evaluation.measure_on_fitted(model, rows, rows_name, self.runner)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.progress("Evaluating", 0, 1)
        with self.runner.timings.stage("evaluate"):
            yield
        self.progress("Evaluating", 1, 1)

    def _collapses_without_rows(
        self, model: LinkedModel, original_score: float | None, score: float | None
    ) -> list[str]:
        """In a job with no rows, try the model on noise, unless the user's score vouches for it."""
        original = self.baseline.original
        if self.held_out_rows or self.stopwatch is None or draws_random_numbers(original):
            return []
        if original_score is not None and score is not None:
            least_score = original_score - (1 - _KEPT_SCORE) * abs(original_score)
            if score >= least_score:
                return []
        outputs = [port.name for port in stable_outputs(original)]
        return collapses_on_noise(self.reference.model, model, self.stopwatch.feeds, outputs)

    def _user_scores(self, model: LinkedModel) -> tuple[float | None, float | None]:
        """Return what the user's `eval_func` gives the original and this model."""
        if self.user_score is None:
            return None, None
        score = self.user_score.score_in_task(self.runner, model)
        return self.user_score.original_score, score if math.isfinite(score) else None

    def _relative_times(self, model: LinkedModel, *, decides_budget: bool) -> list[float]:
        """Time a model, as a share of the original's time. There are no timings without shapes."""
        if self.stopwatch is None:
            runtime.check_loads(model.model)  # Nothing else may have run it.
            return []
        # Executors may still be using the CPU, and a chance miss of the budget costs a whole fit.
        # So where the budget depends on it, take the best of three timings.
        return [
            self.stopwatch.relative_time(model.model) for _ in range(3 if decides_budget else 1)
        ]

    def _latencies(self, shares: list[float]) -> tuple[Figures, Figures]:
        if self.stopwatch is None:
            keys = ("latency_ms", "batch_latency_ms", "speedup")
            return dict.fromkeys(keys), dict.fromkeys(keys)
        batch_ms, rows = 1e3 * self.stopwatch.reference_seconds, self.stopwatch.rows
        before, after = (
            {
                "latency_ms": batch_ms * share / rows,
                "batch_latency_ms": batch_ms * share,
                "speedup": 1 / share,
            }
            for share in (1.0, min(shares))
        )
        return before, after


def _checker_error(model: LinkedModel) -> str | None:
    try:
        onnx.checker.check_model(linked.for_checker(model.model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).split())
    return None
