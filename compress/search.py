"""Turn a budget into a plan, and the plan into a model that is checked and measured."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import onnx

from compress import forms, latency, quality
from compress.analysis import Analysis, rounded_up
from compress.forms import Choice
from compress.prepare import check
from compress.quantize import quantize
from compress.refit import Fitter
from compress.rewrite import placeholder
from compress.sensitivity import Callback
from compress.study import Study
from compress.workspace import Parcel, Workspace
from ml.graph import runtime
from ml.graph.describe import count_parameters
from spark_ext.errors import UserError

Facts = dict[str, Any]

_MARGIN = 0.98  # of a latency budget, so that it also holds when it is timed again
_BISECTIONS = 6
_NOUNS = {"params": "parameters", "macs": "MACs", "latency": "latency"}


@dataclass
class Trial:
    """A plan that was built. `index` is its place on the frontier."""

    index: int
    model: onnx.ModelProto
    facts: Facts


def unreachable(keep: float, budget: str, least: float) -> UserError:
    advice = "Raise keep, or skip or force fewer layers."
    if least >= 1:
        advice = "Factorising these layers gains nothing, so choose another budget."
    return UserError(
        f"keep {keep} cannot be reached: the smallest reachable is {rounded_up(least)} of the "
        f"{_NOUNS[budget]}. {advice}"
    )


def _nothing_to_do(keep: float, reasons: Iterable[str]) -> UserError:
    left = "".join(f" Left {count}: {why}." for why, count in Counter(reasons).most_common(3))
    return UserError(
        f"keep {keep} cannot be reached: no layer can be factorised, so the smallest reachable "
        f"is 1.{left or ' The model has no Conv, Gemm, MatMul or embedding table with a weight.'}"
    )


def _quantized(work: Workspace, model: Parcel[bytes]) -> bytes:
    calibration = (batch.feeds for batch in work.batches(work.sizes.statistics[0]))
    return quantize(onnx.load_from_string(model.open()), calibration).SerializeToString()


def _scored(callback: Callback, model: Parcel[bytes]) -> float:
    return callback.score(onnx.load_from_string(model.open()))


class Search:
    """`of_layers` makes `keep` a share of the layers that may change, not of the whole model."""

    def __init__(self, study: Study, keeps: list[float], of_layers: bool) -> None:
        self.study, self._of_layers, settings = study, of_layers, study.settings
        self._prepared = study.network.to_model()
        self._parameters = count_parameters(self._prepared)
        by_int8 = settings.int8 and settings.budget == "latency"
        if not study.free and min(keeps, default=1) < 1 and not by_int8:
            raise _nothing_to_do(min(keeps), study.reasons.values())
        if settings.budget != "latency" and keeps and not settings.force and not of_layers:
            self._check_reachable(min(keeps))
        self._sent = study.runner.send(self._prepared.SerializeToString())
        self.trials: dict[int, Trial] = {}
        self.before: Facts = {}
        self.notes: list[str] = []
        self.plain: Facts | None = None
        with ThreadPoolExecutor(1) as beside:  # the analysis starts with a stage of one task
            plain = beside.submit(self._quantize_plain)
            self.analysis = Analysis(study)
        self._plain_model = plain.result()
        self._fitter = Fitter(study.network, study.work, study.runner, self.analysis.metrics)
        with study.stage("allocate"):
            self.whole, start = self._totals()
            self.frontier, self._free = self.analysis.frontier(start)
            self._rest = start - self._free

    def _quantize_plain(self) -> onnx.ModelProto | None:
        if not self.study.work.chunks:
            return None
        try:
            model = self._quantize(self._sent)
            runtime.make_session(model, threads=1)
        except UserError as error:
            if self.study.settings.int8:
                raise
            self.notes.append(f"Plain int8 is not shown: {error}")
            return None
        return model

    def _quantize(self, model: Parcel[bytes]) -> onnx.ModelProto:
        task = functools.partial(_quantized, self.study.work, model)
        return onnx.load_from_string(self.study.runner.run(task))

    def _totals(self) -> tuple[int, int]:
        """Return the original's cost, and the cost with no layer factorised."""
        study, settings = self.study, self.study.settings
        if settings.budget == "params":
            return count_parameters(study.original), self._parameters
        assert study.costs
        if settings.budget == "macs":
            return study.costs.total, study.costs.total
        plain = [self._plain_model] if self._plain_model and settings.int8 else []
        times = latency.race([self._prepared, *plain], study.timed, 1.0)
        return round(1e9 * times[0]), round(1e9 * times[-1])

    def _check_reachable(self, keep: float) -> None:
        """Refuse a hopeless budget before the layers are measured."""
        study, budget = self.study, self.study.settings.budget
        cost = study.costs.of if study.costs and budget == "macs" else forms.parameters
        whole, least = self._totals()
        for layer in study.free:
            smallest = [Choice(method, (1, 1)) for method in forms.methods(layer)]
            least -= cost(layer, None) - min(cost(layer, choice) for choice in [None, *smallest])
        if least > keep * whole:
            raise unreachable(keep, budget, least / whole)

    def largest(self) -> Trial:
        """Return the plan that loses least: the forced layers alone, or else VBMF's ranks."""
        return self.build(len(self.frontier.costs) - 1)

    def for_keep(self, keep: float) -> Trial:
        budget, least = self.study.settings.budget, int(self.frontier.costs[0])
        whole, rest = (self._free, self._rest) if self._of_layers else (self.whole, 0)
        if budget == "latency":
            return self._for_latency(keep, (keep * whole + rest) / self.whole)
        if least - rest > keep * whole:
            raise unreachable(keep, budget, (least - rest) / whole)
        return self.build(self.frontier.within(keep * whole + rest))

    def _for_latency(self, keep: float, share: float) -> Trial:
        """Layers' timings do not quite add up, so time whole models, and correct by the miss."""
        frontier, aim = self.frontier, share * _MARGIN
        last = len(frontier.costs) - 1
        if share >= 1 and not frontier.plan(last):
            return self.build(last)
        index, timed = frontier.within(aim * self.whole), dict[int, float]()
        with self.study.stage("allocate"):
            while index not in timed and len(timed) < 8:
                timed[index] = self._rehearse(index)
                index = frontier.within(frontier.costs[index] + (aim - timed[index]) * self.whole)
        index = max((index for index, found in timed.items() if found <= aim), default=index)
        while True:
            if index == 0 and (found := timed.get(0) or self._rehearse(0)) > share:
                raise unreachable(keep, "latency", found / _MARGIN)
            trial = self.build(index)
            if (found := 1 / trial.facts["speedup"]) <= share:
                return trial
            if index == 0:
                raise unreachable(keep, "latency", found / _MARGIN)
            index = frontier.within(frontier.costs[index] + (aim - found) * self.whole)

    def _rehearse(self, index: int) -> float:
        """Time a plan with random weights, which is much quicker than fitting it."""
        study, plan = self.study, self.frontier.plan(index)
        chosen = [layer for layer in study.free if layer.name in plan]
        edits = (placeholder(study.network, layer, plan[layer.name]) for layer in chosen)
        model = study.network.edited(*edits).to_model()
        model = quantize(model, [study.timed]) if study.settings.int8 else model
        before, after = latency.race([self._prepared, model], study.timed, 0.6)
        return after / before

    def for_drop(self, points: float) -> Trial:
        """Bisect on the cost. A model passes if its drop, plus one standard error, is allowed."""
        costs = self.frontier.costs
        low, high, best = -1, len(costs), None
        for _ in range(_BISECTIONS):
            if high - low > 1:
                middle = math.sqrt(
                    max(costs[max(low, 0)], 1) * max(costs[min(high, len(costs) - 1)], 1)
                )
                index = min(max(self.frontier.within(middle), low + 1), high - 1)
                trial = self.build(index)
                if trial.facts["drop"] + trial.facts["drop_error"] <= points:
                    high, best = index, trial
                else:
                    low = index
        if best:
            return best
        trial, rows = self.largest(), self.study.work.sizes.held_out
        if trial.facts["drop"] > points:
            raise UserError(
                f"no model is within {points} points: the largest loses {trial.facts['drop']:.2f}. "
                "Raise max_drop, or leave out int8 and force."
            )
        self.notes.append(f"{rows} held-out rows confirm no smaller model within {points} points.")
        return trial

    def build(self, index: int) -> Trial:
        if index in self.trials:
            return self.trials[index]
        study, plan = self.study, self.frontier.plan(index)
        with study.stage("fit"):
            model = self._fitter.build(study.free, plan, study.progress).to_model()
        chosen = [(layer, plan[layer.name]) for layer in study.free if layer.name in plan]
        facts: Facts = {"parameters": count_parameters(model), "macs": None}
        if costs := study.costs:
            saved = sum(costs.of(layer, None) - costs.of(layer, c) for layer, c in chosen)
            facts["macs"] = costs.total - saved
        if study.settings.int8:
            with study.stage("int8"):
                model = self._quantize(study.runner.send(model.SerializeToString()))
        check(model, "the compressed model")
        with study.stage("evaluate"):
            facts.update(self._measure(model))
        self.trials[index] = Trial(index, model, facts)
        return self.trials[index]

    def _measure(self, model: onnx.ModelProto) -> Facts:
        """Measure a model beside the original, and the first time beside plain int8 too."""
        study, runner = self.study, self.study.runner
        others = [model, *([self._plain_model] if self._plain_model and not self.plain else [])]
        sent = [self._sent, *(runner.send(other.SerializeToString()) for other in others)]
        totals: list[quality.Sums] = [{} for _ in sent]
        step = max(1024 // study.work.sizes.chunk, 1) if study.work.sizes.chunk > 64 else 2
        shards = [study.held_out[at : at + step] for at in range(0, len(study.held_out), step)]
        tasks = [
            functools.partial(quality.compare, sent, shard, study.output, study.task)
            for shard in shards
            if study.output
        ]
        for done, found in enumerate(runner.map(tasks), 1):
            study.progress("Evaluating", done, len(tasks))
            for total, more in zip(totals, found, strict=True):
                quality.add(total, more)
        facts = [quality.summary(total) | {"eval_func": None} for total in totals]
        if callback := self.analysis.callback:
            scores = runner.all([functools.partial(_scored, callback, one) for one in sent[1:]])
            for fact, score in zip(facts, [callback.baseline, *scores], strict=True):
                fact["eval_func"] = score if math.isfinite(score) else None
        if study.timed:
            times = latency.race([self._prepared, *others], study.timed, 1.0)
        else:
            runtime.make_session(model, threads=1)
        for at, (fact, one) in enumerate(zip(facts, [study.original, *others], strict=True)):
            fact["bytes"], fact["latency_ms"], fact["speedup"] = one.ByteSize(), None, None
            if study.timed:
                first = self.before.get("latency_ms") or 1e3 * times[0]
                speedup = times[0] / times[at]
                fact["latency_ms"], fact["speedup"] = first / speedup, speedup
        macs = study.costs.total if study.costs else None
        whole = {"parameters": count_parameters(study.original), "macs": macs}
        self.before = self.before or whole | facts[0] | {"drop_error": None}
        if facts[2:]:
            self.plain = {"parameters": self._parameters, "macs": macs} | facts[2]
        return facts[1]
