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
from ndspark.compress.analysis.influence import Influence, PositionWeighting
from ndspark.compress.analysis.offers import (
    Evidence,
    Offer,
    Offering,
    SensitivityCurve,
    sensitivity_curve,
)
from ndspark.compress.analysis.scorers import SiteScorer, UserScore
from ndspark.compress.analysis.statistics import (
    ActivationStatistics,
    StatisticsRequest,
    StatisticsTask,
    collect_and_run,
    collect_statistics,
)
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.editor import apply_edits
from ndspark.compress.graph.footprint import Candidate, Site

_MAX_RUN_MACS = 2e12  # what running the candidates of all sites may cost
_PATCHES = 12  # sampled for each dimension of a patch


@dataclass(frozen=True)
class SiteMeasurer:
    """All that a task needs but its sites."""

    workspace: Workspace
    techniques: Mapping[str, Offering]
    influences: Broadcast[Mapping[str, Influence]]
    callback: UserScore | None
    runs: bool

    def measure_alone(self, sites: Sequence[Site], rows: int) -> list[SensitivityCurve]:
        """Walk so many rows to these sites, all in this task."""
        if not rows:
            return [self._curve(site, None) for site in sites]
        position_weightings = _emphases(self.influences.open())
        return self.curves(
            sites,
            collect_statistics(
                self.workspace, self.requests(sites), rows, _PATCHES, position_weightings
            ),
        )

    def requests(self, sites: Sequence[Site]) -> list[StatisticsRequest]:
        return [self.techniques[site.technique].request(site) for site in sites]

    def curves(
        self, sites: Sequence[Site], found: Iterable[ActivationStatistics]
    ) -> list[SensitivityCurve]:
        return [self._curve(*pair) for pair in zip(sites, found, strict=True)]

    def _curve(self, site: Site, statistics: ActivationStatistics | None) -> SensitivityCurve:
        influences = self.influences.open()
        hidden = statistics is not None and any(
            layer.name not in influences or any(use.flipped for use in layer.uses)
            for layer in site.layers
        )
        evidence = Evidence(
            self.workspace.network.open(), statistics, influences, self.runs or hidden
        )
        offer = self.techniques[site.technique].offer(site, evidence)
        return sensitivity_curve(offer, self._run(site, offer) if evidence.runs_candidates else {})

    def _run(self, site: Site, offer: Offer) -> dict[Candidate, float]:
        network = self.workspace.network.open()
        loss = self.callback.loss if self.callback else SiteScorer(self.workspace, site)
        return {c: loss(apply_edits(network, edit())) for c, edit in offer.edits_to_run.items()}


def can_afford_runs(workspace: Workspace, sites: Sequence[Site], costs: Costs) -> bool:
    """Say whether every site's rungs can be run. That takes time by the square of the depth."""
    return (
        workspace.row_counts.score >= 128
        and 4 * len(sites) * workspace.row_counts.score * costs.total_macs <= _MAX_RUN_MACS
    )


def _emphases(influences: Mapping[str, Influence]) -> dict[str, PositionWeighting]:
    return {name: influence.position_weighting for name, influence in influences.items()}


def measure_curves(
    measurer: SiteMeasurer,
    influences: Mapping[str, Influence],
    sites: Sequence[Site],
    costs: Costs | None,
    runner: TaskRunner,
    cache: MeasurementCache,
    progress: Progress,
) -> tuple[dict[Site, SensitivityCurve], dict[str, int]]:
    """Return each site's curve, and how many rungs were measured now and how many before."""
    names = {
        site: cache.entry_name("site", ".json", site.technique, site.name, measurer.runs)
        for site in sites
    }
    curves = {s: SensitivityCurve.from_json(saved) for s in sites if (saved := cache.get(names[s]))}
    lanes, lock = _lanes(measurer.workspace, sites, costs, measurer.runs), threading.Lock()
    missing = [lane for lane in lanes if not all(site in curves for site in lane.sites)]
    for site in (site for lane in missing for site in lane.sites):
        curves.pop(site, None)
    cached = sum(len(curve.measured) for curve in curves.values())

    def arrived(lane: _Lane, found: list[SensitivityCurve]) -> None:
        for site, curve in zip(lane.sites, found, strict=True):
            cache.put(names[site], curve.to_json())
            with lock:
                curves[site] = curve
                progress("Measuring", len(curves), len(sites))

    progress("Measuring", len(curves), len(sites))
    if any(lane.shared for lane in missing):
        jobs = [_job(measurer, lane, lane in missing) for lane in lanes]
        rows, position_weightings = (
            max(lane.rows for lane in lanes if lane.shared),
            _emphases(influences),
        )
        found = collect_and_run(
            runner, measurer.workspace, jobs, rows, _PATCHES, position_weightings
        )
        for lane, own in zip(lanes, found, strict=True):
            if lane in missing:
                arrived(lane, own)
    else:
        missing.sort(key=lambda lane: -lane.effort)
        tasks = (
            functools.partial(measurer.measure_alone, lane.sites, lane.rows) for lane in missing
        )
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


def _job(
    measurer: SiteMeasurer, lane: _Lane, wanted: bool
) -> StatisticsTask[list[SensitivityCurve]]:
    """A cached lane still makes its requests, so the walk is that of an uninterrupted run."""
    requests = measurer.requests(lane.sites) if lane.shared else []
    return StatisticsTask(
        requests, functools.partial(_measured, measurer, lane, wanted), lane.effort
    )


def _measured(
    measurer: SiteMeasurer, lane: _Lane, wanted: bool, found: list[ActivationStatistics]
) -> list[SensitivityCurve]:
    if not wanted:
        return []
    if lane.shared:
        return measurer.curves(lane.sites, found)
    return measurer.measure_alone(lane.sites, lane.rows)


def _lanes(
    workspace: Workspace, sites: Sequence[Site], costs: Costs | None, runs: bool
) -> list[_Lane]:
    """Return the tasks in running order. Only a light model can afford a walk for each."""
    if not workspace.rows.count or costs is None:
        return [_Lane([site], 0) for site in sites]
    # The last rows are for scoring. A table's counts cost nothing, and need many rows.
    spare = max(
        workspace.row_counts.fit - workspace.row_counts.score, workspace.row_counts.fit // 2, 1
    )
    least, most = workspace.row_counts.statistics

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
