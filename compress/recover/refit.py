"""Solve the weights of a compressed network's layers by least squares, from the first to the last.

Once a layer is cut or rounded, every later layer gets inputs that differ from the original's. So
each layer is fitted on the inputs that the compressed network really gives it, toward the outputs
that the original network has at the same place. It thereby makes up for the errors before it.

That is a linear regression. All it needs of the rows is the layer's `Moments`: the covariance of
its input patches, and their covariance with the *drift*, which is the original's output less the
compressed network's. A technique supplies the `Solver` that turns these into new weights, such as
low-rank factors or rounded values. `dense` is the solver for a layer that keeps its form.

A layer's inputs are known only once the layers before it are solved, so the work goes in *steps*.
A step is one tree aggregation: tasks gather the moments over shards of the rows, and then a task
solves each of the step's layers. `activations.py` spares a step from running the networks from
their inputs again.
"""

import functools
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ndspark.compress.analysis.influence import Influence, PositionWeighting
from ndspark.compress.analysis.moments import Moments, join_halves, merge_moments
from ndspark.compress.analysis.moments_collector import MomentsCollector
from ndspark.compress.analysis.shards import Shard, half_of, make_shards
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data.crops import copies_needed
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.editor import Edit, apply_edits, set_constants
from ndspark.compress.graph.layers import MAX_COVARIANCE_WIDTH, Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep
from ndspark.compress.recover.activations import ShardActivations, SpillPoint

# A solver returns the edit that gives a layer its new weights. With no rows, it gets no moments.
Solver = Callable[[Network, Layer, Moments | None, Influence | None], Edit]

_HalfKey = tuple[int, int]  # the index of a fit, and a half of the rows

# A patch is the input values that one position of a layer's output is computed from. A layer is
# fitted on a sample of 48 patches for each value in a patch, and of at least 16,384. Each row gives
# an equal share of those, but never less than 1/2,048, so a job with more rows samples more.
_PATCHES_PER_VALUE, _MIN_PATCHES, _MAX_SHARING_ROWS = 48, 16384, 2048
_RANDOM_STREAM = 3  # It is part of the seed, so that other stages sample other patches.

# With so many rows for each value in a patch, the rows' mean patches get half their full weight.
_ROWS_PER_VALUE = 8

_MIN_SHARDS = 2
_MIN_GROUP_INPUTS = 8  # A grouped convolution with fewer inputs in a group counts as depthwise.
_MACS_PER_VALUE = 150  # Spilling a value and reading it back takes as long as this many MACs.


@dataclass(frozen=True)
class LayerRefit:
    """A layer to refit, and how to solve it."""

    layer: Layer
    solver: Solver
    influence: Influence | None  # how much each direction of the layer's output matters
    channels: np.ndarray | None = None  # which of the original's outputs it has, if it was pruned


class _SolvedStep(NamedTuple):
    """The edits of an earlier step, and the tensors that the layers which they change compute."""

    tensors: set[str]
    edits: Broadcast[list[Edit]]


@dataclass(frozen=True)
class _RefitStep:
    """All that the tasks of one step need. It is pickled with each of them."""

    workspace: Workspace  # Its network is the original.
    run: str  # a unique id of this call of `refit`, which names its spill files
    compressed: Broadcast[Network]  # as it was before any layer was refitted
    fits: Broadcast[Sequence[LayerRefit]]  # those of all the steps
    indices: range  # which of the fits belong to this step
    spill_points: Sequence[SpillPoint]  # those up to and including this step
    solved: Sequence[_SolvedStep]
    has_drift: bool  # whether the compressed network differs from the original yet
    is_last: bool

    def compressed_between(self, available: Sequence[str], wanted: Sequence[str]) -> Network:
        """Return the compressed network, with the earlier steps' edits between these tensors.

        Other edits are left out, so that a task fetches only the weights that it runs.
        """
        network = self.compressed.open()
        computed = {
            name for node in network.nodes_between(available, wanted) for name in node.output
        }
        needed = [step for step in self.solved if step.tensors & computed]
        return apply_edits(network, *(edit for step in needed for edit in step.edits.open()))


def can_refit(layer: Layer) -> bool:
    """Say whether a layer can make up for the errors before it, at a small cost."""
    is_depthwise = layer.groups > 1 and layer.inputs < _MIN_GROUP_INPUTS
    is_affordable = min(layer.patch_size, layer.outputs) <= MAX_COVARIANCE_WIDTH
    return bool(layer.refit_target) and not is_depthwise and is_affordable


def dense(network: Network, layer: Layer, moments: Moments | None, _: Influence | None) -> Edit:
    """Solve a layer that keeps its shape, for the weight and bias that best cancel the drift."""
    if moments is None:
        return functools.partial(set_constants, {})
    weight = layer.read_weight(network).reshape(layer.groups, layer.outputs, -1)
    # A wide layer's moments are of its outputs and not of its inputs. So what is fitted there is a
    # square matrix that mixes the outputs, and that starts as the identity.
    start = weight
    if layer.is_wide:
        start = np.tile(np.eye(layer.outputs, dtype=np.float32), (layer.groups, 1, 1))
    fitted, _covariance = moments.refit_weight(start, centred=bool(layer.bias))
    new_weight = fitted @ weight if layer.is_wide else fitted
    constants = {layer.weight: layer.to_stored_layout(new_weight)}
    constants |= layer.shifted_bias(network, moments.bias_shift(start - fitted))
    return functools.partial(set_constants, constants)


def refit(
    original: Network,
    network: Network,
    fits: Sequence[LayerRefit],
    workspace: Workspace,
    costs: Costs | None,
    runner: TaskRunner,
    progress: Progress,
) -> Network:
    """Return `network`, which may already be cut, with these layers fitted toward the `original`.

    The fits must be in running order. `costs` are the original's.
    """
    if not fits or not workspace.has_rows or costs is None:
        blind_edits = [fit.solver(network, fit.layer, None, fit.influence) for fit in fits]
        return apply_edits(network, *blind_edits)
    crops = copies_needed([fit.layer for fit in fits], costs, workspace.rows.count)
    workspace = replace(workspace, crops=crops)
    fits_by_step = _group_into_steps(network, fits)
    spill_points = _choose_spill_points(original, network, fits_by_step, costs)
    is_cut = network is not original
    run_id = uuid.uuid4().hex
    edits: list[Edit] = []
    solved: list[_SolvedStep] = []
    with runner.broadcast_scope():
        network_broadcast = runner.broadcast(network) if is_cut else workspace.network
        fits_broadcast = runner.broadcast(fits)
        for index, step_fits in enumerate(fits_by_step):
            progress("Fitting", len(edits), len(fits))
            step = _RefitStep(
                workspace=workspace,
                run=run_id,
                compressed=network_broadcast,
                fits=fits_broadcast,
                indices=range(len(edits), len(edits) + len(step_fits)),
                spill_points=[point for point in spill_points if point.step <= index],
                solved=tuple(solved),
                has_drift=is_cut or index > 0,
                is_last=index == len(fits_by_step) - 1,
            )
            step_edits = _run_step(step, runner)
            edits += step_edits
            if not step.is_last:
                results = {use.result for fit in step_fits for use in fit.layer.uses}
                changed = results.union(_targets(step_fits))
                solved.append(_SolvedStep(changed, runner.broadcast(step_edits)))
    progress("Fitting", len(fits), len(fits))
    return apply_edits(network, *edits)


def _sources(fits: Sequence[LayerRefit]) -> list[str]:
    """Name the tensors that these layers read."""
    return [name for fit in fits for name in fit.layer.sources]


def _targets(fits: Sequence[LayerRefit]) -> list[str]:
    """Name the tensors in which these layers should match the original."""
    return [fit.layer.refit_target for fit in fits if fit.layer.refit_target]


def _group_into_steps(network: Network, fits: Sequence[LayerRefit]) -> list[list[LayerRefit]]:
    """Put consecutive layers into one step wherever none of them depends on another's result."""
    steps: list[list[LayerRefit]] = []
    for fit in fits:
        if steps and _can_join(network, fit.layer, steps[-1]):
            steps[-1].append(fit)
        else:
            steps.append([fit])
    return steps


def _can_join(network: Network, layer: Layer, step: Sequence[LayerRefit]) -> bool:
    """Say whether a layer reads what a step's layers read, as queries, keys and values do.

    Its target must not depend on their results, which it would if they met in a residual sum.
    """
    if layer.sources != step[0].layer.sources:
        return False
    return layer.refit_target not in network.downstream(fit.layer.uses[0].result for fit in step)


def _choose_spill_points(
    original: Network, compressed: Network, steps: Sequence[Sequence[LayerRefit]], costs: Costs
) -> list[SpillPoint]:
    """Spill the activations at each step where that is quicker than computing them again."""
    targets = [_targets(step) for step in steps]
    first_sources = [[step[0].layer.uses[0].source] for step in steps]
    read = [_sources(step) + _targets(step) for step in steps]
    # The original never changes. In the compressed network, only a step's inputs are final.
    kept_original = tensors_to_keep(original, settled=targets, wanted=targets)
    kept_compressed = tensors_to_keep(compressed, settled=first_sources, wanted=read)
    points: list[SpillPoint] = []
    for index in range(len(steps) - 1):
        point = SpillPoint(index, kept_original[index], kept_compressed[index])
        available = points[-1].original_tensors if points else []
        nodes = original.nodes_between(available, point.original_tensors)
        saved_macs = 2 * sum(costs.node_macs.get(node.output[0], 0) for node in nodes)  # both run
        values = costs.count_values([*point.original_tensors, *point.compressed_tensors])
        if saved_macs > _MACS_PER_VALUE * values:
            points.append(point)
    return points


def _run_step(step: _RefitStep, runner: TaskRunner) -> list[Edit]:
    """Gather the moments of a step's layers, and return the edit that solves each layer."""
    shard_count = len(_shards(step.workspace))
    tree = TreeAggregation(shard_count, functools.partial(gather, step), merge_moments)
    solves = [
        ResultTask([(index, 0), (index, 1)], functools.partial(_solve, step, index))
        for index in step.indices
    ]
    return runner.tree_aggregate(tree, solves)


def _shards(workspace: Workspace) -> list[Shard]:
    return make_shards(workspace, workspace.rows.count, _MIN_SHARDS)


def _solve(step: _RefitStep, index: int, halves: Mapping[_HalfKey, Moments | None]) -> Edit:
    fit = step.fits.open()[index]
    moments = join_halves(halves.get((index, 0)), halves.get((index, 1)))
    return fit.solver(step.compressed.open(), fit.layer, moments, fit.influence)


def gather(step: _RefitStep, numbers: range) -> Iterator[tuple[int, _HalfKey, Moments | None]]:
    """For each of these shards and each of the step's fits, yield the moments with their keys."""
    fits = [step.fits.open()[index] for index in step.indices]
    original = step.workspace.network.open()
    shards = _shards(step.workspace)
    activations = ShardActivations(
        step.run, step.spill_points, shards, numbers, original, step.compressed_between
    )
    activations.catch_up()

    # These sessions go on from the last spill point to the step's own layers.
    targets = _targets(fits) if step.has_drift else []
    wanted = _sources(fits) + targets
    available = step.spill_points[-1].compressed_tensors if step.spill_points else ()
    run_original = PartialSession(original, targets)
    run_compressed = PartialSession(step.compressed_between(available, wanted), wanted)

    for number in numbers:
        collectors = [_make_collector(step, fit, number) for fit in fits]
        for batch in activations.batches(number):
            original_tensors = run_original(batch.original)
            tensors = run_compressed(batch.compressed)
            for fit, collector in zip(fits, collectors, strict=True):
                collector.add(tensors, batch.mask, _original_target(fit, original_tensors))
        for index, collector in zip(step.indices, collectors, strict=True):
            yield number, (index, half_of(number, shards)), collector.result()
        if step.is_last:
            activations.delete(number)


def _make_collector(step: _RefitStep, fit: LayerRefit, shard_number: int) -> MomentsCollector:
    workspace = step.workspace
    patches = max(_PATCHES_PER_VALUE * fit.layer.patch_size, _MIN_PATCHES) / (1 + workspace.crops)
    return MomentsCollector(
        step.compressed.open(),
        fit.layer,
        patches_per_row=math.ceil(patches / min(workspace.row_counts.fit, _MAX_SHARING_ROWS)),
        seed=[workspace.seed, _RANDOM_STREAM, fit.layer.position, shard_number],
        position_weighting=_position_weighting(fit, workspace),
    )


def _position_weighting(fit: LayerRefit, workspace: Workspace) -> PositionWeighting | None:
    """Return how a layer's positions are weighted in its fit.

    An embedding is hurt most by the errors of a row's mean patch. But a row has only one, so a
    layer with more inputs than there are rows would learn those by heart, at the cost of new rows.
    """
    if fit.influence is None:
        return None
    weighting = fit.influence.position_weighting
    if not workspace.is_for_search:
        return weighting
    rows = workspace.rows.count
    trust = rows / (rows + _ROWS_PER_VALUE * fit.layer.patch_size)
    return replace(weighting, pooled_share=trust * weighting.pooled_share)


def _original_target(fit: LayerRefit, original_tensors: Tensors) -> np.ndarray | None:
    """Return the original's values at a layer's target, in the channels that the layer keeps."""
    if fit.layer.refit_target not in original_tensors:
        return None
    target = original_tensors[fit.layer.refit_target]
    if fit.channels is None:
        return target
    return target.take(fit.channels, axis=1 if fit.layer.kind == "conv" else -1)
