"""Measure what each technique's candidates would lose, at each site where it can act."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ndspark.compress.analysis import influence_pass, scorers, sensitivity
from ndspark.compress.analysis.attention_runs import find_attention_paths
from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.analysis.scorers import UserScore
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.evaluate.int8_baseline import Int8Baseline, make_int8_baseline
from ndspark.compress.evaluate.reference import Reference
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.graph.footprint import Site
from ndspark.compress.graph.network import Network
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.budgets import CostBaseline
from ndspark.compress.stages.positions import measure_positions
from ndspark.compress.stages.sample import SampledModel
from ndspark.compress.techniques.applying import PRECISION_STAGE
from ndspark.compress.techniques.base import Fitting
from ndspark.compress.techniques.choosing import Techniques, position_techniques
from ndspark.compress.techniques.options import TechniqueOptions


@dataclass(frozen=True)
class Analysis:
    """What the measurements found."""

    curves: Mapping[Site, SensitivityCurve]
    influences: Mapping[str, Influence]  # by layer, for those that a gradient reaches
    without_gradient: Sequence[str]  # the operators that have no gradient rule
    counts: Mapping[str, int]  # how many candidates were "measured" now, and how many "cached"
    ran_candidates: bool  # The losses come from running candidates, and not from estimates alone.
    user_score: UserScore | None  # the `eval_func`, with its score of the original
    int8_baseline: Int8Baseline | None


def int8_baseline_task(
    original: Broadcast[Network],
    workspace: Workspace,
    baseline: CostBaseline,
    asked: TechniqueOptions,
) -> Callable[[], Int8Baseline] | None:
    """Return the task that makes onnxruntime's own int8 of the model, if the job should."""
    if not (workspace.has_rows and baseline.stopwatch and asked.has_int8_baseline):
        return None
    timed = baseline.stopwatch.feeds
    return functools.partial(make_int8_baseline, original, workspace.rows, timed, asked.vnni)


def analyse(
    reference: Reference,
    sampled: SampledModel,
    techniques: Techniques,
    baseline_task: Callable[[], Int8Baseline] | None,
    options: CompressionOptions,
    runner: TaskRunner,
    progress: Progress,
) -> Analysis:
    """Measure every site. The int8 baseline is one long task, so it runs beside the short ones."""
    working, workspace, cache = sampled.working, sampled.workspace, sampled.cache
    of_positions = position_techniques(techniques)
    sites = [site for site in sampled.sites if site.technique not in of_positions]
    cutting_sites = [site for site in sites if techniques[site.technique].refits]
    paths = find_attention_paths(working.network, workspace, cutting_sites, working.layers)
    influences: Mapping[str, Influence] = {}
    without_gradient: Sequence[str] = []
    if workspace.has_rows and (sites or options.distill):
        with runner.timings.stage("influence"):
            progress("Weighing", 0, 1)
            without_gradient = influence_pass.operators_without_gradient(
                working.network, working.free, workspace
            )
            refits = any(technique.refits for technique in techniques.values())
            # Cuts of queries and keys are judged at the layer after their attention, so that layer
            # needs an influence even if it may not change.
            readers = {reader.name for path in paths.values() for reader in path.readers}
            layers = [
                one
                for one in working.layers
                if one.name in readers or one.name not in working.fixed
            ]
            influences = influence_pass.measure_influences(
                workspace, layers, runner, cache, full_matrices=refits
            )
            progress("Weighing", 1, 1)

    with runner.timings.stage("sensitivity"):
        user_score = None
        if options.eval_func:
            user_score, cache = scorers.score_original(
                reference.model, options.eval_func, options.score_key, runner, cache
            )
        wait_for_baseline = runner.defer(baseline_task) if baseline_task else None
        runs_candidates = user_score is not None or (
            working.costs is not None
            and workspace.has_rows
            and sensitivity.can_afford_runs(workspace, cutting_sites, working.costs)
        )
        paths = {
            site: path
            for site, path in paths.items()
            if not runs_candidates and all(reader.name in influences for reader in path.readers)
        }
        with runner.broadcast_scope():
            measurer = sensitivity.SiteMeasurer(
                workspace,
                techniques,
                runner.broadcast(influences),
                user_score,
                runs_candidates,
                paths,
            )
            curves, counts = sensitivity.measure_curves(
                measurer, influences, sites, working.costs, runner, cache, progress
            )
        position_curves, position_counts = measure_positions(
            techniques, sampled.sites, Fitting(workspace, runner, progress), user_score, cache
        )
        curves |= position_curves
        counts = {kind: count + position_counts[kind] for kind, count in counts.items()}

    with runner.timings.stage(PRECISION_STAGE):
        int8_baseline = wait_for_baseline() if wait_for_baseline else None
    return Analysis(
        curves, influences, without_gradient, counts, runs_candidates, user_score, int8_baseline
    )
