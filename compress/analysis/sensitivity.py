"""Find the sensitivity curve of every site: what each of its candidates would lose.

A technique estimates the losses from the site's statistics and influence. If the model is light, or
no gradient reaches the site, a few candidates are also run through the rest of the network, and
their true losses correct the estimates. In a heavy model, the candidates of a layer that feeds an
attention are still run through that attention, as `attention_runs` explains.

Sites are measured in groups, with one task for each. Usually one shared pass over the rows collects
the statistics of all groups. If the model is light enough to run candidates, each task makes its
own pass instead, and so needs no shuffle.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ndspark.compress.analysis.attention_runs import (
    AttentionPath,
    AttentionScorer,
    Examples,
    run_examples,
)
from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.influence import Influence, PositionWeighting
from ndspark.compress.analysis.offers import Evidence, LossEstimator, Offer, SensitivityCurve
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
from ndspark.compress.graph.footprint import Site
from ndspark.compress.graph.network import Network

_MAX_RUN_MACS = 2e12  # what running the candidates of all sites may cost
_FULL_RUNS_PER_SITE = 4  # About eight candidates each run through half the network, on average.
_MIN_SCORE_ROWS = 128  # On fewer rows, a run is no more reliable than an estimate.

# For each dimension of a layer's patch, the rows should hold at least the first number of patches.
# Up to the second are sampled from them.
_MIN_PATCHES_PER_DIMENSION = 8
_SAMPLED_PATCHES_PER_DIMENSION = 12


@dataclass(frozen=True)
class SiteMeasurer:
    """Measures sites inside a task. It travels with each one, and so holds nothing large."""

    workspace: Workspace
    techniques: Mapping[str, LossEstimator]
    influences: Broadcast[Mapping[str, Influence]]
    user_score: UserScore | None
    runs_candidates: bool  # at every site, and not only where no gradient reaches
    attention_paths: Mapping[tuple[str, str], AttentionPath] = field(default_factory=dict)
    examples: Broadcast[Examples] | None = None  # the inputs of those paths

    def requests(self, sites: Sequence[Site]) -> list[StatisticsRequest]:
        return [self.techniques[site.technique].request(site) for site in sites]

    def measure_alone(self, sites: Sequence[Site], rows: int) -> list[SensitivityCurve]:
        """Collect these sites' statistics from so many rows, and return their curves."""
        if not rows:
            return [self._curve(site, None) for site in sites]
        weightings = _position_weightings(self.influences.open())
        statistics = collect_statistics(
            self.workspace, self.requests(sites), rows, _SAMPLED_PATCHES_PER_DIMENSION, weightings
        )
        return self.measure_from(sites, statistics)

    def measure_from(
        self, sites: Sequence[Site], statistics: Iterable[ActivationStatistics]
    ) -> list[SensitivityCurve]:
        """Return these sites' curves, given the statistics of each."""
        pairs = zip(sites, statistics, strict=True)
        return [self._curve(site, site_statistics) for site, site_statistics in pairs]

    def _curve(self, site: Site, statistics: ActivationStatistics | None) -> SensitivityCurve:
        influences = self.influences.open()
        runs_candidates = self.runs_candidates
        if statistics is not None and not _has_complete_influence(site, influences):
            runs_candidates = True
        evidence = Evidence(self.workspace.network.open(), statistics, influences, runs_candidates)
        offer = self.techniques[site.technique].offer(site, evidence)
        if runs_candidates and offer.edits_to_run:
            loss_of = self.user_score.loss if self.user_score else SiteScorer(self.workspace, site)
            return self._corrected(offer, loss_of)
        path = self.attention_paths.get((site.technique, site.name))
        if path and self.examples and offer.edits_to_run:
            scorer = AttentionScorer(evidence.network, path, self.examples.open(), influences)
            return self._corrected(offer, scorer)
        return SensitivityCurve.from_estimates(offer)

    def _corrected(self, offer: Offer, loss_of: Callable[[Network], float]) -> SensitivityCurve:
        """Run an offer's edits, and return the curve that their losses give."""
        network = self.workspace.network.open()
        losses = {
            candidate: loss_of(apply_edits(network, make_edit()))
            for candidate, make_edit in offer.edits_to_run.items()
        }
        return SensitivityCurve.from_runs(offer, losses)


def can_afford_runs(workspace: Workspace, sites: Sequence[Site], costs: Costs) -> bool:
    """Say whether candidates can be run at every site. The time goes by the square of the depth."""
    rows = workspace.row_counts.score
    macs = _FULL_RUNS_PER_SITE * len(sites) * rows * costs.total_macs
    return rows >= _MIN_SCORE_ROWS and macs <= _MAX_RUN_MACS


def measure_curves(
    measurer: SiteMeasurer,
    influences: Mapping[str, Influence],
    sites: Sequence[Site],
    costs: Costs | None,
    runner: TaskRunner,
    cache: MeasurementCache,
    progress: Progress,
) -> tuple[dict[Site, SensitivityCurve], dict[str, int]]:
    """Return each site's curve, and how many points were "measured" now and how many "cached"."""
    entries = {
        site: cache.entry_name("site", ".json", site.technique, site.name, measurer.runs_candidates)
        for site in sites
    }
    groups = _group_sites(measurer.workspace, sites, costs, measurer.runs_candidates)
    curves: dict[Site, SensitivityCurve] = {}
    missing = []
    for group in groups:
        stored = {site: cache.get(entries[site]) for site in group.sites}
        if all(stored.values()):
            curves |= {site: SensitivityCurve.from_json(entry) for site, entry in stored.items()}
        else:
            missing.append(group)
    cached_points = _count_points(curves.values())
    lock = threading.Lock()  # Tasks end on several threads.

    def save(group: _SiteGroup, group_curves: list[SensitivityCurve]) -> None:
        for site, curve in zip(group.sites, group_curves, strict=True):
            cache.put(entries[site], curve.to_json())
            with lock:
                curves[site] = curve
                progress("Measuring", len(curves), len(sites))

    progress("Measuring", len(curves), len(sites))
    if missing and measurer.attention_paths and costs is not None:
        paths = list(measurer.attention_paths.values())
        examples = runner.run(functools.partial(run_examples, measurer.workspace, paths, costs))
        measurer = replace(measurer, examples=runner.broadcast(examples))
    if any(group.shares_pass for group in missing):
        _measure_with_shared_pass(measurer, influences, groups, missing, runner, save)
    else:
        _measure_separately(measurer, missing, runner, save)
    measured_points = _count_points(curves.values()) - cached_points
    counts = {"measured": measured_points, "cached": cached_points}
    return {site: curves[site] for site in sites}, counts


@dataclass(frozen=True, eq=False)
class _SiteGroup:
    """The sites that one task measures."""

    sites: Sequence[Site]
    rows: int  # how many their statistics need
    shares_pass: bool = False  # Their statistics come from the shared pass, and not from the task.

    @property
    def effort(self) -> float:
        """A rough measure of the task's time, so that the longest can start first."""
        layers = [layer for site in self.sites if site.covariances for layer in site.layers]
        return sum(layer.weight_size * layer.taps**0.5 for layer in layers)


_Save = Callable[[_SiteGroup, list[SensitivityCurve]], None]


def _measure_separately(
    measurer: SiteMeasurer, groups: Sequence[_SiteGroup], runner: TaskRunner, save: _Save
) -> None:
    """Run an independent task for each group, and save its curves as soon as it ends."""
    groups = sorted(groups, key=lambda group: -group.effort)
    tasks = [functools.partial(measurer.measure_alone, group.sites, group.rows) for group in groups]
    runner.run_all(tasks, on_result=lambda index, curves: save(groups[index], curves))


def _measure_with_shared_pass(
    measurer: SiteMeasurer,
    influences: Mapping[str, Influence],
    groups: Sequence[_SiteGroup],
    missing: Sequence[_SiteGroup],
    runner: TaskRunner,
    save: _Save,
) -> None:
    """Measure the `missing` groups in one tree aggregation.

    The cached groups make their requests too. The network is then cut into the same segments as in
    a job that was never interrupted, and so gives the same statistics.
    """
    tasks = []
    for group in groups:
        requests = measurer.requests(group.sites) if group.shares_pass else []
        run = functools.partial(_measure_group, measurer, group, is_cached=group not in missing)
        tasks.append(StatisticsTask(requests, run, group.effort))
    rows = max(group.rows for group in groups if group.shares_pass)
    weightings = _position_weightings(influences)
    results = collect_and_run(
        runner, measurer.workspace, tasks, rows, _SAMPLED_PATCHES_PER_DIMENSION, weightings
    )
    for group, curves in zip(groups, results, strict=True):
        if group in missing:
            save(group, curves)


def _measure_group(
    measurer: SiteMeasurer,
    group: _SiteGroup,
    statistics: list[ActivationStatistics],
    *,
    is_cached: bool,
) -> list[SensitivityCurve]:
    if is_cached:
        return []
    if group.shares_pass:
        return measurer.measure_from(group.sites, statistics)
    return measurer.measure_alone(group.sites, group.rows)


def _group_sites(
    workspace: Workspace, sites: Sequence[Site], costs: Costs | None, runs_candidates: bool
) -> list[_SiteGroup]:
    """Group the sites that end at one layer, and so share its statistics, in running order.

    Embedding tables come last, each on its own. Their statistics are counts of the inputs, which
    cost almost nothing, and need many rows.
    """
    if not workspace.has_rows or costs is None:
        return [_SiteGroup([site], rows=0) for site in sites]
    counts = workspace.row_counts
    available_rows = max(counts.fit - counts.score, counts.fit // 2, 1)  # The last are for scoring.
    tables = [site for site in sites if all(layer.kind == "table" for layer in site.layers)]
    others = [site for site in sites if site not in tables]
    by_last_layer: dict[str, list[Site]] = {}
    for site in sorted(others, key=lambda site: site.layers[-1].position):
        by_last_layer.setdefault(site.layers[-1].name, []).append(site)

    shares_pass = not (runs_candidates and any(site.covariances for site in others))
    fewest_rows, most_rows = counts.statistics
    groups = []
    for group_sites in by_last_layer.values():
        rows = max(fewest_rows, *(_rows_for_covariances(site, costs) for site in group_sites))
        groups.append(_SiteGroup(group_sites, min(rows, most_rows, available_rows), shares_pass))
    return groups + [_SiteGroup([site], available_rows) for site in tables]


def _rows_for_covariances(site: Site, costs: Costs) -> int:
    if not site.covariances:
        return 0
    return max(
        _MIN_PATCHES_PER_DIMENSION * layer.patch_size // costs.count_positions(layer)
        for layer in site.layers
    )


def _has_complete_influence(site: Site, influences: Mapping[str, Influence]) -> bool:
    """Say whether gradients reach all of a site's layers. They leave out a transposed use."""
    return all(
        layer.name in influences and not any(use.flipped for use in layer.uses)
        for layer in site.layers
    )


def _position_weightings(influences: Mapping[str, Influence]) -> dict[str, PositionWeighting]:
    return {name: influence.position_weighting for name, influence in influences.items()}


def _count_points(curves: Iterable[SensitivityCurve]) -> int:
    return sum(len(curve.measured) for curve in curves)
