"""Draw the rows, and settle all that the first few of them decide.

That is: what the model's outputs mean, the working model, how results are judged, and what the
user's model costs. Any mistake that rows can show is refused here, before the long work starts.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from ndspark.compress.analysis.cache import MeasurementCache, hash_model
from ndspark.compress.analysis.embeddings import fit_similarity_loss
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data import sampling
from ndspark.compress.data.splits import SampleOptions
from ndspark.compress.evaluate.check import QualityCheck
from ndspark.compress.evaluate.evaluation_set import EvaluationSet
from ndspark.compress.execution.broadcast import Broadcast, BroadcastItem
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.graph.footprint import Site, Skipped
from ndspark.compress.graph.network import Network
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.budgets import BUDGETS, Budget, CostBaseline
from ndspark.compress.stages import judging, outputs, working_model
from ndspark.compress.stages.baseline import cost_baseline
from ndspark.compress.stages.connect import InputData
from ndspark.compress.stages.load import SourceModel
from ndspark.compress.techniques.base import WorkingModel
from ndspark.compress.techniques.choosing import Techniques
from ndspark.spark_ext.errors import UserError

# Raise this when a change to a technique, the score or the timing changes what is measured. It is
# part of every key in the cache, so older entries are then measured again.
MEASUREMENT_VERSION = 8


class SampledModel(NamedTuple):
    """What the later stages take from this one."""

    working: WorkingModel
    workspace: Workspace
    original: Broadcast[Network]  # the network as it was loaded, for the int8 baseline
    evaluation: EvaluationSet
    baseline: CostBaseline
    budget: Budget
    sites: list[Site]  # where the techniques can act
    skipped: list[Skipped]  # what they must leave as it is

    @property
    def cache(self) -> MeasurementCache:
        return self.baseline.cache


def sample(
    loaded: SourceModel,
    data: InputData | None,
    options: CompressionOptions,
    techniques: Techniques,
    runner: TaskRunner,
    progress: Progress,
) -> SampledModel:
    progress("Sampling", 0, 1)
    if data is None:
        working, workspace, original, evaluation, baseline = _without_rows(loaded, options, runner)
    else:
        working, workspace, original, evaluation, baseline = _with_rows(
            loaded, data, options, techniques, runner
        )
    progress("Sampling", 1, 1)
    budget = BUDGETS[options.budget](baseline)
    sites, skipped = _find_sites(working, techniques)
    return SampledModel(working, workspace, original, evaluation, baseline, budget, sites, skipped)


_Parts = tuple[WorkingModel, Workspace, Broadcast[Network], EvaluationSet, CostBaseline]


def _without_rows(loaded: SourceModel, options: CompressionOptions, runner: TaskRunner) -> _Parts:
    working = WorkingModel(loaded.network, loaded.layers, loaded.fixed_layers, None, ())
    cache = _cache(loaded, working, "", options)
    baseline = cost_baseline(loaded, working, None, options, cache, runner)
    network = runner.broadcast(loaded.network)
    return (
        replace(working, costs=baseline.costs.by_length[0] if baseline.costs else None),
        Workspace(network, seed=options.seed),
        network,
        EvaluationSet(QualityCheck(reference=None)),
        baseline,
    )


def _with_rows(
    loaded: SourceModel,
    data: InputData,
    options: CompressionOptions,
    techniques: Techniques,
    runner: TaskRunner,
) -> _Parts:
    feeder = data.rows.feeder
    asked = SampleOptions(
        options.rows,
        options.held_out,
        options.seed,
        for_max_drop=bool(options.max_drop),
        for_distilling=bool(options.distill),
        query_key=options.query_key,
        needs_fingerprint=options.cache is not None,
        label_may_be_mask=feeder.task.labels_each_pixel or options.metric is not None,
        least_held_out=options.least_held_out,
    )
    rows = sampling.draw_sample(
        loaded.network, loaded.layers, data.rows, data.corpus, runner, asked
    )
    answers = outputs.run_reference(loaded, rows)
    scored_tensors, judged = outputs.interpret(loaded, rows, answers, options)
    working = working_model.build(loaded, rows, scored_tensors, techniques, bool(options.eval_func))
    stable_outputs = outputs.stable_outputs(loaded.network)
    working_model.check_equivalent(
        working.network, rows.first_batches[0], answers[0], stable_outputs
    )

    evaluation = judging.evaluation_set(loaded, data, rows, answers, judged, options, runner)

    # Sent as one, they share their weights.
    both = runner.broadcast((loaded.network, working.network))
    workspace = Workspace(
        BroadcastItem(both, 1), rows.fit, tuple(scored_tensors), rows.row_counts, options.seed
    )
    rows_key = [
        rows.fingerprint,
        rows.feeder.columns,
        str(scored_tensors),
        str(replace(rows.row_counts, held_out=0)),
    ]
    if options.prefix is not None:
        rows_key.append(options.prefix)
    if data.corpus is not None:
        rows_key.append({"corpus_prefix": options.corpus_prefix})
    cache = _cache(loaded, working, rows_key, options)
    return (
        working,
        fit_similarity_loss(workspace, runner, cache),
        BroadcastItem(both, 0),
        evaluation,
        cost_baseline(loaded, working, rows, options, cache, runner),
    )


def _cache(
    loaded: SourceModel, working: WorkingModel, rows_key: Any, options: CompressionOptions
) -> MeasurementCache:
    """Return the cache, keyed by all that every measurement depends on."""
    if options.cache is None:  # Hashing a large model takes seconds.
        return MeasurementCache(None, rows_key)
    model_key = hash_model(*working.network.outline(), loaded.pre)
    return MeasurementCache(options.cache, [MEASUREMENT_VERSION, model_key, rows_key, options.seed])


def _find_sites(working: WorkingModel, techniques: Techniques) -> tuple[list[Site], list[Skipped]]:
    """Return the sites of all techniques, and what they must skip.

    A method that does not suit the model is only reported, unless no other named method does.
    """
    sites, skipped, unsuited = [], [], []
    for technique in techniques.values():
        its_sites, its_skipped = technique.sites(working)
        if technique.needs_shapes and technique.asked.names_methods and not its_sites:
            why = f": {its_skipped[0].reason}" if its_skipped else ""
            unsuited.append(f"{technique.name} cannot be applied to this model{why}.")
        sites += its_sites
        skipped += [one._replace(technique=technique.name) for one in its_skipped]
    if unsuited and not any(techniques[site.technique].refits for site in sites):
        raise UserError(f"{' '.join(unsuited)} Name other methods, or leave methods out.")
    return sites, skipped
