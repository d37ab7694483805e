"""Find what each site's candidates lose.

A technique estimates that from a site's statistics and influence. Where the model is light, or an
estimate has no gradient to go by, a few candidates are also run through the rest of the graph, and
the others get a loss by interpolating on their estimates.
"""

import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.influence import Emphasis, Influence
from ndspark.compress.analysis.offers import (
    Evidence,
    Offer,
    Offering,
    SensitivityCurve,
    sensitivity_curve,
)
from ndspark.compress.analysis.scorers import SiteScorer, UserScore
from ndspark.compress.analysis.survey import Job, Statistics, StatisticsRequest, spread, survey
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.runner import Broadcast, Progress, Runner
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.editor import apply_edits
from ndspark.compress.graph.footprint import Candidate, Site

_RUN_MACS = 2e12  # what running the candidates of all sites may cost
_PATCHES = 12  # sampled for each dimension of a patch


@dataclass(frozen=True)
class Measuring:
    """All that a task needs but its sites."""

    work: Workspace
    techniques: Mapping[str, Offering]
    influences: Broadcast[Mapping[str, Influence]]
    callback: UserScore | None
    runs: bool

    def lane(self, sites: Sequence[Site], rows: int) -> list[SensitivityCurve]:
        """Walk so many rows to these sites, all in this task."""
        if not rows:
            return [self._curve(site, None) for site in sites]
        emphases = _emphases(self.influences.open())
        return self.curves(sites, survey(self.work, self.requests(sites), rows, _PATCHES, emphases))

    def requests(self, sites: Sequence[Site]) -> list[StatisticsRequest]:
        return [self.techniques[site.technique].request(site) for site in sites]

    def curves(self, sites: Sequence[Site], found: Iterable[Statistics]) -> list[SensitivityCurve]:
        return [self._curve(*pair) for pair in zip(sites, found, strict=True)]

    def _curve(self, site: Site, statistics: Statistics | None) -> SensitivityCurve:
        influences = self.influences.open()
        hidden = statistics is not None and any(
            layer.name not in influences or any(use.flipped for use in layer.uses)
            for layer in site.layers
        )
        evidence = Evidence(self.work.network.open(), statistics, influences, self.runs or hidden)
        offer = self.techniques[site.technique].offer(site, evidence)
        return sensitivity_curve(offer, self._run(site, offer) if evidence.runs else {})

    def _run(self, site: Site, offer: Offer) -> dict[Candidate, float]:
        network = self.work.network.open()
        loss = self.callback.loss if self.callback else SiteScorer(self.work, site)
        return {c: loss(apply_edits(network, edit())) for c, edit in offer.edits_to_run.items()}


def can_run(work: Workspace, sites: Sequence[Site], costs: Costs) -> bool:
    """Say whether every site's rungs can be run. That takes time by the square of the depth."""
    return (
        work.sizes.score >= 128
        and 4 * len(sites) * work.sizes.score * costs.total_macs <= _RUN_MACS
    )


def _emphases(influences: Mapping[str, Influence]) -> dict[str, Emphasis]:
    return {name: influence.emphasis for name, influence in influences.items()}


def measure(
    measuring: Measuring,
    influences: Mapping[str, Influence],
    sites: Sequence[Site],
    costs: Costs | None,
    runner: Runner,
    cache: MeasurementCache,
    progress: Progress,
) -> tuple[dict[Site, SensitivityCurve], dict[str, int]]:
    """Return each site's curve, and how many rungs were measured now and how many before."""
    names = {
        site: cache.name("site", ".json", site.technique, site.name, measuring.runs)
        for site in sites
    }
    curves = {s: SensitivityCurve.of_plain(saved) for s in sites if (saved := cache.get(names[s]))}
    lanes, lock = _lanes(measuring.work, sites, costs, measuring.runs), threading.Lock()
    missing = [lane for lane in lanes if not all(site in curves for site in lane.sites)]
    for site in (site for lane in missing for site in lane.sites):
        curves.pop(site, None)
    cached = sum(len(curve.measured) for curve in curves.values())

    def arrived(lane: _Lane, found: list[SensitivityCurve]) -> None:
        for site, curve in zip(lane.sites, found, strict=True):
            cache.put(names[site], curve.plain())
            with lock:
                curves[site] = curve
                progress("Measuring", len(curves), len(sites))

    progress("Measuring", len(curves), len(sites))
    if any(lane.shared for lane in missing):
        jobs = [_job(measuring, lane, lane in missing) for lane in lanes]
        rows, emphases = max(lane.rows for lane in lanes if lane.shared), _emphases(influences)
        found = spread(runner, measuring.work, jobs, rows, _PATCHES, emphases)
        for lane, own in zip(lanes, found, strict=True):
            if lane in missing:
                arrived(lane, own)
    else:
        missing.sort(key=lambda lane: -lane.effort)
        tasks = (functools.partial(measuring.lane, lane.sites, lane.rows) for lane in missing)
        list(runner.map(tasks, lambda index, found: arrived(missing[index], found)))
    total = sum(len(curve.measured) for curve in curves.values())
    return {site: curves[site] for site in sites}, {"measured": total - cached, "cached": cached}


@dataclass(frozen=True, eq=False)
class _Lane:
    """The sites of one task. Its statistics come from a `shared` walk, or from one of its own."""

    sites: Sequence[Site]
    rows: int
    shared: bool = False

    @property
    def effort(self) -> float:
        layers = (layer for site in self.sites for layer in site.layers if site.covariances)
        return sum(layer.weight_size * layer.taps**0.5 for layer in layers)


def _job(measuring: Measuring, lane: _Lane, wanted: bool) -> Job[list[SensitivityCurve]]:
    """A cached lane still makes its requests, so the walk is that of an uninterrupted run."""
    requests = measuring.requests(lane.sites) if lane.shared else []
    return Job(requests, functools.partial(_measured, measuring, lane, wanted), lane.effort)


def _measured(
    measuring: Measuring, lane: _Lane, wanted: bool, found: list[Statistics]
) -> list[SensitivityCurve]:
    if not wanted:
        return []
    if lane.shared:
        return measuring.curves(lane.sites, found)
    return measuring.lane(lane.sites, lane.rows)


def _lanes(work: Workspace, sites: Sequence[Site], costs: Costs | None, runs: bool) -> list[_Lane]:
    """Return the tasks in running order. Only a light model can afford a walk for each."""
    if not work.rows.count or costs is None:
        return [_Lane([site], 0) for site in sites]
    # The last rows are for scoring. A table's counts cost nothing, and need many rows.
    spare = max(work.sizes.fit - work.sizes.score, work.sizes.fit // 2, 1)
    least, most = work.sizes.statistics

    def rows(site: Site) -> int:
        wanted = max(8 * layer.patch_size // costs.count_positions(layer) for layer in site.layers)
        return min(max(wanted * site.covariances, least), most, spare)

    tables = [site for site in sites if all(layer.kind == "table" for layer in site.layers)]
    rest = sorted((s for s in sites if s not in tables), key=lambda s: s.layers[-1].position)
    # Sites that end at one layer share its statistics.
    ends = {site.layers[-1].name: list[Site]() for site in rest}
    for site in rest:
        ends[site.layers[-1].name].append(site)
    alone = runs and any(site.covariances for site in rest)
    found = [_Lane(group, max(map(rows, group)), not alone) for group in ends.values()]
    return [*found, *(_Lane([site], spare) for site in tables)]
