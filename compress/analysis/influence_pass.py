"""Measure the `Influence` of every layer, by back-propagation.

The Hessian `H` of the score is estimated as in K-FAC. A random gradient is drawn for the scored
tensors, whose covariance is the loss's Hessian there. Back-propagated to a layer, it has the
covariance `H`. So one backward pass for each batch measures all layers at once, with no labels.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.gradient_sums import GradientSums
from ndspark.compress.analysis.gradients.backward import BackwardPass
from ndspark.compress.analysis.influence import Arrays, Influence, PositionWeighting
from ndspark.compress.analysis.shards import Shard, half_of, make_shards, read_shards
from ndspark.compress.analysis.shrinkage import shrink_to_diagonal, unseen_shares
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph import branching
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.partial import PartialSession

_MAX_FULL_MATRIX_OUTPUTS = 2048  # A wider layer gets only the diagonal of its matrix.
_MAX_VALUES_PER_PASS = 2**25  # in the matrices of the layers that share a backward pass
_MAX_VALUES_PER_RESULT_TASK = 2**22
_MIN_SHARDS = 16
_RANDOM_STREAM = 1  # It keeps these random numbers apart from the other stages' with the same seed.

_DAMPING = 0.05  # It is added to the diagonal, whose mean is 1, so that no direction is free.
_MIN_GROUP_SHARE = 1e-3  # of the mean group's importance, for one that the rows left idle
_MAX_POOLED_SHARE = 0.5  # Rows are far fewer than positions, so their means are less certain.


def operators_without_gradient(
    network: Network, layers: Sequence[Layer], workspace: Workspace
) -> list[str]:
    """Name the operators that have no gradient rule, and so leave some of these layers without."""
    results = [use.result for layer in layers for use in layer.uses]
    network = _without_branches(network, workspace)
    return BackwardPass(network, results, workspace.scored_names).blocking_operators


def measure_influences(
    workspace: Workspace,
    layers: Sequence[Layer],
    runner: TaskRunner,
    cache: MeasurementCache,
    *,
    full_matrices: bool,
) -> dict[str, Influence]:
    """Return the influence of each layer that a gradient reaches, by the layer's name.

    Refitting needs `full_matrices`. Quantising needs only diagonals, for which fewer rows will do.
    """
    influences = {}
    for group in _group_by_size(layers, full_matrices, _MAX_VALUES_PER_PASS):
        entries = {
            layer.name: cache.entry_name("influence", ".npz", full_matrices, layer.name)
            for layer in group
        }
        stored = {name: cache.get(entry) for name, entry in entries.items()}
        if any(arrays is None for arrays in stored.values()):
            stored = _measure_group(workspace, group, runner, full_matrices)
            for name, entry in entries.items():
                cache.put(entry, stored[name])
        for name, arrays in stored.items():
            if arrays:
                influences[name] = Influence.from_arrays(arrays)
    return influences


def _measure_group(
    workspace: Workspace, layers: Sequence[Layer], runner: TaskRunner, full_matrices: bool
) -> dict[str, Arrays]:
    """Measure these layers in one tree aggregation."""
    rows = workspace.row_counts.influence
    shards = make_shards(workspace, rows if full_matrices else rows // 4, _MIN_SHARDS)
    compute = functools.partial(_sum_gradients, workspace, layers, shards, full_matrices)
    result_tasks = [
        ResultTask([layer.name for layer in group], _finish_influences)
        for group in _group_by_size(layers, full_matrices, _MAX_VALUES_PER_RESULT_TASK)
    ]
    aggregation = TreeAggregation(len(shards), compute, GradientSums.merge)
    measured: dict[str, Arrays] = {layer.name: {} for layer in layers}
    for result in runner.tree_aggregate(aggregation, result_tasks):
        measured.update(result)
    return measured


def _has_full_matrix(layer: Layer, full_matrices: bool) -> bool:
    return full_matrices and layer.outputs <= _MAX_FULL_MATRIX_OUTPUTS


def _group_by_size(
    layers: Iterable[Layer], full_matrices: bool, max_values: int
) -> list[list[Layer]]:
    """Split the layers into consecutive groups, whose matrices hold at most so many values."""
    groups: list[list[Layer]] = []
    room = 0
    for layer in layers:
        values = layer.groups * layer.outputs
        if _has_full_matrix(layer, full_matrices):
            values *= layer.outputs
        if values > room:
            groups.append([])
            room = max_values
        groups[-1].append(layer)
        room -= values
    return groups


def _without_branches(network: Network, workspace: Workspace) -> Network:
    """Replace each `If` by the branch that the rows take, since no gradient passes through one."""
    if not network.captured_activations:
        return network
    return branching.inline_taken_branches(network, next(workspace.rows.batches(1)).feeds)


def _sum_gradients(
    workspace: Workspace,
    layers: Sequence[Layer],
    shards: Sequence[Shard],
    full_matrices: bool,
    shard_numbers: range,
) -> Iterator[tuple[int, str, GradientSums | None]]:
    """Run some shards forward and backward, and yield each layer's sums for each. It is a task."""
    network = _without_branches(workspace.network.open(), workspace)
    layer_of = {use.result: layer for layer in layers for use in layer.uses if not use.flipped}
    backward = BackwardPass(network, layer_of, workspace.scored_names)
    if not backward.reachable:
        return
    forward = PartialSession(network, backward.needed_tensors)
    for shard, batches in read_shards(shards, shard_numbers):
        random = np.random.default_rng([workspace.seed, _RANDOM_STREAM, shard])
        totals: dict[str, GradientSums] = {}
        half = half_of(shard, shards)
        for batch in batches:
            values = forward(batch.feeds)
            end_gradients = {
                scored.tensor: scored.random_gradient(values, batch.mask, random)
                for scored in workspace.scored_tensors
            }
            with np.errstate(all="ignore"):  # Sums that are not finite are discarded in the end.
                for result, gradient in backward(values, end_gradients):
                    layer = layer_of[result]
                    full_matrix = _has_full_matrix(layer, full_matrices)
                    sums = GradientSums.of_batch(
                        layer, gradient, batch.mask, half, full_matrix=full_matrix
                    )
                    if layer.name in totals:
                        totals[layer.name].merge(sums)
                    else:
                        totals[layer.name] = sums
            del values  # Otherwise two batches' activations would be in memory at once.
        for layer in layers:
            yield shard, layer.name, totals.pop(layer.name, None)


def _finish_influences(totals: Mapping[str, GradientSums | None]) -> dict[str, Arrays]:
    finished = {}
    for name, sums in totals.items():
        influence = None if sums is None else _influence_from(sums)
        if influence is not None:
            finished[name] = influence.to_arrays()
    return finished


def _influence_from(sums: GradientSums) -> Influence | None:
    """Normalise and damp the sums. Return None if they are zero or not finite."""
    halves = list(sums.outer_products.values())
    matrix = np.sum(halves, axis=0)
    is_full = matrix.ndim == 3
    diagonal = np.einsum("gii->gi", matrix) if is_full else matrix  # This is a view.
    mean_diagonal = diagonal.mean(axis=1, keepdims=True)
    if not (np.isfinite(matrix).all() and mean_diagonal.any()):
        return None
    if is_full and len(halves) == 2:
        shrink_to_diagonal(matrix, unseen_shares(*halves))
    # Each group is damped by its own size, since a depthwise layer's differ by orders of magnitude.
    overall_mean = mean_diagonal.mean()
    mean_diagonal = np.maximum(mean_diagonal, _MIN_GROUP_SHARE * overall_mean)
    matrix /= mean_diagonal[..., None] if is_full else mean_diagonal
    damping = _DAMPING
    if is_full:  # The fewer samples there are for each output, the less the matrix is trusted.
        damping += 0.5 * matrix.shape[1] / sums.positions
    diagonal += np.float32(damping)
    group_shares = mean_diagonal / overall_mean
    matrix *= group_shares[..., None] if is_full else group_shares

    positions_per_row = sums.positions / sums.rows
    weighting = _position_weighting(sums, positions_per_row)
    pooling_gain = 1 + weighting.pooled_share * (positions_per_row - 1)
    scale = sums.energy / diagonal.size / sums.rows / 2
    return Influence(matrix, scale, pooling_gain, weighting)


def _position_weighting(sums: GradientSums, positions_per_row: float) -> PositionWeighting:
    if positions_per_row <= 1.5:
        return PositionWeighting()
    other_positions = positions_per_row - 1
    # This is the mean correlation between the gradients at two positions of one row.
    correlation = (sums.pooled_energy / sums.energy - 1) / other_positions
    other_energy = max(sums.energy - sums.first_token_energy, 1e-30)
    first_token = sums.first_token_energy * other_positions / other_energy
    return PositionWeighting(
        pooled_share=float(np.clip(correlation, 0, _MAX_POOLED_SHARE)),
        first_token=float(np.clip(first_token, 1, positions_per_row)),
    )
