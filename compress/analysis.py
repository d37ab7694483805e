"""Measure every layer once, through the cache, and price its options for the budget."""

import functools
import math
import threading
from dataclasses import asdict

from compress import blind, forms, influence, sensitivity
from compress.allocate import Frontier, Option
from compress.cache import Cache, digest
from compress.forms import Choice
from compress.latency import LayerTimer
from compress.layers import Layer
from compress.sensitivity import Callback, Ladder
from compress.study import Study
from compress.whiten import Metric
from compress.workspace import Workspace
from spark_ext.errors import UserError

_METHOD = 1  # raise it when a change to the solver or the score changes what is measured
_WORTHWHILE = 0.97  # a factorisation must take at most this share of its layer's time


def _baseline(work: Workspace, callback: Callback) -> float:
    return callback.score(work.network.open().to_model())


class Analysis:
    def __init__(self, study: Study) -> None:
        self.study, settings = study, study.settings
        self.cache = Cache(settings.cache)
        self.metrics: dict[str, Metric] = {}
        self.ladders: dict[str, Ladder] = {}
        self.ceilings: dict[str, Choice] = {}  # VBMF's, in blind mode
        self.counts = {"measured": 0, "cached": 0}
        self.callback: Callback | None = None
        self.blind = settings.data is None and settings.eval_func is None
        work = study.work
        sizes = {**asdict(work.sizes), "held_out": None}
        self._key = [_METHOD, study.fingerprint, str(work.terms), sizes, work.seed]
        if work.chunks:
            with study.stage("influence"):
                self._weigh_outputs()
        with study.stage("sensitivity"):
            self._estimate() if self.blind else self._measure()

    def _weigh_outputs(self) -> None:
        study = self.study
        names = {layer.name: f"metric-{digest(self._key, layer.name)}.npz" for layer in study.free}
        groups = []
        for group in influence.tasks(study.free):
            saved = {layer.name: self.cache.get(names[layer.name]) for layer in group}
            if any(arrays is None for arrays in saved.values()):
                groups.append(group)
            else:
                self.metrics.update({name: Metric(**a) for name, a in saved.items() if a})

        def arrived(index: int, found: dict[str, Metric]) -> None:
            for layer in groups[index]:
                metric = found.get(layer.name)
                self.cache.put(names[layer.name], vars(metric) if metric else {})

        tasks = [functools.partial(influence.measure, study.work, group) for group in groups]
        for found in study.runner.map(tasks, arrived):
            self.metrics.update(found)

    def _estimate(self) -> None:
        study = self.study
        tasks = [functools.partial(blind.estimate, study.network, layer) for layer in study.free]
        for layer, (ladder, ceiling) in zip(study.free, study.runner.map(tasks), strict=True):
            self.ladders[layer.name] = ladder
            if ceiling:
                self.ceilings[layer.name] = ceiling

    def _measure(self) -> None:
        study, settings, cache = self.study, self.study.settings, self.cache
        if settings.eval_func:
            cache = cache if settings.score_key else Cache(None)
            callback = Callback(study.runner.send(settings.eval_func))
            name = f"baseline-{digest(self._key, settings.score_key)}.json"
            if (baseline := cache.get(name)) is None:
                (baseline,) = study.runner.all([functools.partial(_baseline, study.work, callback)])
                if not math.isfinite(baseline):
                    raise UserError(f"eval_func gives the original {baseline}, expected a number.")
                cache.put(name, baseline)
            self.callback = Callback(callback.function, baseline)
        names, missing, lock = {}, [], threading.Lock()
        for layer in study.free:
            names[layer.name] = f"ladder-{digest(self._key, settings.score_key, layer.name)}.json"
            if saved := cache.get(names[layer.name]):
                self.ladders[layer.name] = saved
                self.counts["cached"] += len(saved["measured"])
            else:
                missing.append(layer)

        def arrived(index: int, ladder: Ladder) -> None:
            cache.put(names[missing[index].name], ladder)
            with lock:
                self.ladders[missing[index].name] = ladder
                self.counts["measured"] += len(ladder["measured"])
                study.progress("Measuring layers", len(self.ladders), len(names))

        study.progress("Measuring layers", len(self.ladders), len(names))
        missing.sort(key=lambda layer: -layer.stored * layer.taps)  # the longest tasks first
        for _ in study.runner.map(map(self._task, missing), arrived):
            pass

    def _task(self, layer: Layer) -> functools.partial[Ladder]:
        work, rows = self.study.work, 0
        if work.chunks:
            assert self.study.row_costs
            least, most = work.sizes.statistics
            wanted = 8 * layer.width // self.study.row_costs.positions(layer)
            # The last rows are for scoring. A table's counts cost nothing, and need many rows.
            spare = max(work.sizes.fit - work.sizes.score, work.sizes.fit // 2, 1)
            rows = spare if layer.kind == "table" else min(max(wanted, least), most, spare)
        metric = self.metrics.get(layer.name)
        return functools.partial(sensitivity.measure, work, layer, metric, rows, self.callback)

    def frontier(self, total: int) -> tuple[Frontier, int]:
        """Return the best plans for a model that costs `total`, and what its free layers cost."""
        study, settings = self.study, self.study.settings
        timer = LayerTimer(study.network, study.timed, settings.int8, self.cache)
        options, free = {}, 0
        for index, layer in enumerate(study.free):
            losses = self._losses(layer)
            if settings.budget == "latency":
                study.progress("Timing layers", index, len(study.free))
                whole, offered = self._timed(layer, losses, timer)
                study.progress("Timing layers", index + 1, len(study.free))
            else:
                whole = self.cost(layer, None)
                offered = [Option(c, self.cost(layer, c), loss) for c, loss in losses.items()]
            if layer.name in (settings.force or {}):
                offered = [min(offered, key=lambda option: option.loss)]
            elif not offered or layer.name not in self.ceilings:
                offered.append(Option(None, whole, 0.0))
            options[layer.name], free = offered, free + whole
        return Frontier(options, total - free), free

    def cost(self, layer: Layer, choice: Choice | None) -> int:
        if self.study.settings.budget == "params":
            return forms.parameters(layer, choice)
        assert self.study.costs
        return self.study.costs.of(layer, choice)

    def _losses(self, layer: Layer) -> dict[Choice, float]:
        """Return the choices that the layer may take. None has more parameters or MACs."""
        found = {Choice(m, tuple(r)): loss for m, r, loss in self.ladders[layer.name]["options"]}
        costs, share = self.study.costs, (self.study.settings.force or {}).get(layer.name)
        if costs and layer.kind != "table":
            found = {c: v for c, v in found.items() if costs.of(layer, c) <= costs.of(layer, None)}
        sizes = {choice: forms.parameters(layer, choice) for choice in found}
        if share:
            if not (small := {c: v for c, v in found.items() if sizes[c] <= share * layer.stored}):
                least = rounded_up(min(sizes.values(), default=layer.stored) / layer.stored)
                raise UserError(
                    f"the layer {layer.name!r} cannot be forced to {share}. "
                    f"The smallest share it can reach is {least}."
                )
            return small
        if (ceiling := self.ceilings.get(layer.name)) in found:
            tighter = [c for c in found if all(map(int.__le__, c.ranks, ceiling.ranks))]
            return {choice: found[choice] for choice in tighter}
        return found

    def _timed(
        self, layer: Layer, losses: dict[Choice, float], timer: LayerTimer
    ) -> tuple[int, list[Option]]:
        """Time the choices with aligned ranks, in nanoseconds, and drop those that gain nothing."""
        forced = layer.name in (self.study.settings.force or {})
        choices = [choice for choice in losses if all(map(forms.aligned, choice.ranks))]
        choices = [min(choices or losses, key=losses.__getitem__)] if forced else choices
        # One with twice the MACs of another that loses less will not be the faster.
        macs = {choice: self.cost(layer, choice) for choice in choices}
        choices = [
            choice
            for choice in choices
            if not any(losses[o] < losses[choice] and 2 * macs[o] < macs[choice] for o in choices)
        ]
        whole, *times = (round(1e9 * seconds) for seconds in timer.times(layer, choices))
        timed = [Option(c, time, losses[c]) for c, time in zip(choices, times, strict=True)]
        return whole, [option for option in timed if forced or option.cost < _WORTHWHILE * whole]


def rounded_up(share: float) -> float:
    """Round to three significant digits, never down."""
    digits = 2 - math.floor(math.log10(share))
    return round(math.ceil(share * 10**digits + 1e-9) / 10**digits, digits)
