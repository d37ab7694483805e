"""The stage after the search: train a result, and keep that only if it has become better."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.sensitivity import Measured
from ndspark.compress.data.sources import ArraySource
from ndspark.compress.graph.network import Network
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.planner import Planner
from ndspark.compress.plan.search import Facts, Search, Trial
from ndspark.compress.workshop import Workshop
from ndspark.ml.feeding.feeder import Feeder
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, require

if TYPE_CHECKING:
    from ndspark.compress.recover.distill.distiller import Distiller

_ROUNDED_SHARE = 0.1  # of the rows, for training through int8's rounding


@contextmanager
def coaching(
    settings: CompressionOptions, source: Any, feeder: Feeder | None, workshop: Workshop
) -> Iterator["Coach | None"]:
    """Refuse what cannot be trained. With no cache, its files last as long as this does."""
    if not settings.distill or feeder is None:
        yield None
        return
    torch, ready = require("torch", "torch"), workshop.ready
    from ndspark.compress.recover.distill import weights
    from ndspark.compress.recover.distill.backend import LocalBackend, TrainingBackend
    from ndspark.compress.recover.distill.distiller import Distiller, Material

    room: TrainingBackend = LocalBackend(source)
    if not isinstance(source, ArraySource):
        from ndspark.compress.execution.training import SparkBackend

        room = SparkBackend(source, torch.cuda.is_available())
    working = ready.working
    left = (layer for layer in working.layers if layer.name in working.fixed)
    fixed = {name for layer in left for name in weights.of_layer(working.network, layer)}
    material = Material(
        working.network,
        ready.work,
        feeder,
        ready.baseline.row,
        ready.baseline.macs or 0,
        ready.held_out,
        workshop.builder.runner,
        fixed,
    )
    with tempfile.TemporaryDirectory(prefix="ndspark-") as scratch:
        folder = files.join(scratch if settings.cache is None else settings.cache, "distill")
        cache = MeasurementCache(files.normalize(folder), ready.baseline.cache.key)
        with workshop.stage("distill"):
            distiller = Distiller(
                material, settings.distill, room, cache, workshop.builder.progress
            )
        yield Coach(settings, workshop, distiller)


class Coach:
    def __init__(
        self, settings: CompressionOptions, workshop: Workshop, distiller: "Distiller"
    ) -> None:
        self._settings, self._workshop, self._distiller = settings, workshop, distiller
        workshop.keeps_networks = True

    def enter(self, measured: Measured, planner: Planner, search: Search) -> None:
        self._planner, self._search = planner, search
        with self._workshop.stage("answers"):
            self._distiller.prepare(measured.influences, hashed=self._settings.cache is not None)

    def same_plan(self, keep: float | str, find: Callable[[], Trial]) -> Trial:
        """Timings could give a resumed run another plan, and its checkpoints would be of no use."""
        if not self._workshop.budget.is_timed:
            return find()
        cache, options = self._workshop.ready.baseline.cache, self._planner.options
        offered = [(site.name, [str(o.candidate) for o in own]) for site, own in options.items()]
        shapes = {name: array.shape for name, array in self._workshop.ready.baseline.row.items()}
        asked = [keep, self._settings.vnni, str(self._settings.shape), shapes, offered]
        if saved := cache.get(name := cache.name("plan", ".json", *asked)):
            trial = self._search.build(tuple(saved["plan"]))
            return replace(trial, warnings=saved["warnings"])
        trial = find()
        cache.put(name, {"plan": list(map(int, trial.plan or ())), "warnings": trial.warnings})
        return trial

    def improve(
        self, ours: Trial, otherwise: Trial | None = None, limit: float = math.inf
    ) -> Trial:
        """Train `ours`. Return that if it beats the model that would `otherwise` be the result."""
        otherwise = otherwise or ours
        if ours.plan is None or ours.distilled or not self._planner.picks(ours.plan):
            return otherwise
        with self._workshop.stage("distill"):
            if not (found := self._trained(ours)):
                return otherwise
        trial, facts = found
        facts["undistilled"] = dict(otherwise.facts)
        fits = self._workshop.budget.is_timed or trial.cost <= max(limit, ours.cost)
        facts["kept"] = fits and facts["score"] < facts["score_before"]
        facts["kept"] = facts["kept"] and _is_no_worse(trial, otherwise)
        if not facts["kept"]:
            otherwise.distilled = facts
            return otherwise
        # The others are of the budget or the search, and still hold.
        trial.warnings += [text for text in ours.warnings if text not in ours.collapsed]
        trial = replace(trial, refitted=ours.refitted, notes=ours.notes, distilled=facts)
        self._search.trials[ours.plan] = trial
        return trial

    def _trained(self, ours: Trial) -> tuple[Trial, Facts] | None:
        """Train what is cut in float, round, and train through int8. None if neither applies."""
        assert ours.plan is not None and ours.networks
        workshop, distiller, rows = self._workshop, self._distiller, self._settings.distill
        (shaped, final), picks = ours.networks, self._planner.picks(ours.plan)
        is_cut = any(workshop.builder.techniques[p.site.technique].refits for p in picks)
        rounded = 0
        if "int8" in self._settings.precisions and self._can_train(final, ours):
            rounded = int(rows * _ROUNDED_SHARE) if is_cut else rows
        if not (is_cut or rounded):
            return None
        before, phases = distiller.score(final), list[Facts]()

        def train(network: Network, name: str, count: int) -> Network:
            start = sum(phase["rows"] for phase in phases)
            taught = distiller.train(
                network,
                count,
                lambda done: workshop.builder.progress("Distilling", start + done, rows),
            )
            curve = [
                {"rows": start + at, "score": score if math.isfinite(score) else None}
                for at, score in taught.curve
            ]
            known = {key: getattr(taught, key) for key in ("rate", "processes", "resumed_at")}
            phases.append({"precision": name, "rows": count, **known, "curve": curve})
            return taught.network

        if is_cut:
            distiller.check(shaped)
            shaped = train(shaped, "float", rows - rounded)
            with workshop.stage("int8"):
                final = workshop.finish(shaped, picks, shape_only=False)
        if rounded:
            final = train(final, "int8", rounded)
        workshop.builder.progress("Distilling", rows, rows)
        after = distiller.score(final)
        facts: Facts = {
            "rows": int(rows),
            "distinct_rows": distiller.distinct,
            "views": distiller.views,
        }
        facts |= {"phases": phases, "score_before": before, "score": min(after, 1e12)}
        return workshop.judge(ours.plan, shaped, final), facts

    def _can_train(self, final: Network, trial: Trial) -> bool:
        try:
            self._distiller.check(final)
        except UserError as error:
            why = str(error).removeprefix("cannot distil: ").partition(" Leave out")[0]
            trial.notes.append(f"It was not trained through int8's rounding, as {why}")
            return False
        return True


def _is_no_worse(trained: Trial, other: Trial) -> bool:
    """A metric is coarse, so it decides only where it is worse by more than its standard error."""
    new, old = trained.facts, other.facts
    slack = {"drop": new["drop_error"] or 0.0} | (
        {"relative_error": 0.0} if other.plan is None else {}
    )
    if any(None not in (new[key], old[key]) and new[key] > old[key] + slack[key] for key in slack):
        return False
    return old["eval_func"] is None or (
        new["eval_func"] is not None and new["eval_func"] >= old["eval_func"]
    )
