"""Round a network's layers one after another, so that each makes up for those before it.

Moments have a first axis for a convolution's groups. A matrix has one group, which `[0]` takes and
`[None]` puts back.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.moments import Moments
from ndspark.compress.analysis.statistics import StatisticsRequest, collect_statistics
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.editor import Edit, NetworkEditor, apply_edits, set_constants
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.recover.refit import LayerRefit, refit
from ndspark.compress.techniques.base import Fitting
from ndspark.compress.techniques.blockwise.covariance import FactoredCovariance
from ndspark.compress.techniques.blockwise.nodes import read_matrix, write_blockwise
from ndspark.compress.techniques.blockwise.rounding import BlockwiseWeight, round_in_blocks

# Language models have wider layers than other techniques collect a covariance for, and 4 bits need
# one. At this width it takes 600 MB.
_MAX_COVARIANCE_WIDTH = 12_288
_PATCHES_PER_DIMENSION = 12  # A covariance is estimated from so many patches for each of its rows.
_ROWS_SEARCHED = 16  # for a short one, on which to count the MACs


def as_matrix_layer(layer: Layer) -> Layer:
    """Return a layer as its matrix products see it, to collect the moments of their inputs.

    A table has such products only if it is *tied*: a language model's head then multiplies by its
    transpose. For any other table, the result has no uses.
    """
    layer = replace(layer, max_patch_size=_MAX_COVARIANCE_WIDTH)
    if layer.kind != "table":
        return layer
    return replace(
        layer,
        kind="matrix",
        uses=tuple(replace(use, flipped=False) for use in layer.uses if use.flipped),
        transposed=False,
        inputs=layer.outputs,
        outputs=layer.inputs,
    )


def round_without_rows(network: Network, bits_by_weight: Mapping[str, int]) -> Network:
    """Round these weights to the nearest values, which is enough to size or time a network."""
    edits = [
        _round_layer(bits_by_weight[layer.weight], network, layer, None, None)
        for layer in find_layers(network)
        if layer.weight in bits_by_weight
    ]
    return apply_edits(network, *edits)


def round_in_order(
    network: Network, bits_by_weight: Mapping[str, int], fitting: Fitting
) -> Network:
    """Round each layer on what the rounded ones before it give, toward the unrounded outputs."""
    if not bits_by_weight:
        return network
    runner = fitting.runner
    workspace = replace(fitting.workspace, network=runner.broadcast(network))
    table_tasks = [
        functools.partial(_round_table, workspace, layer, bits_by_weight[layer.weight])
        for layer in find_layers(network)
        if layer.weight in bits_by_weight and layer.kind == "table"
    ]
    with_tables = apply_edits(network, *runner.run_all(table_tasks))

    fits = []
    for layer in find_layers(with_tables):  # The tables are no longer among them.
        if layer.weight in bits_by_weight:
            solver = functools.partial(_round_layer, bits_by_weight[layer.weight])
            fits.append(LayerRefit(as_matrix_layer(layer), solver, None))
    costs = Costs.measure(network, _short_row(workspace))
    return refit(network, with_tables, fits, workspace, costs, runner, fitting.progress)


def _short_row(workspace: Workspace) -> Tensors:
    """Return the feeds of one row that is cheap to run."""
    rows = [batch.only(0) for batch in workspace.rows.batches(_ROWS_SEARCHED)]
    return min(rows, key=lambda row: row.mask.size).feeds


def _round_table(workspace: Workspace, table: Layer, bits: int) -> Edit:
    """Return the edit that rounds a table, by GPTQ if it is tied and gets 4 bits.

    Its look-ups come before every other layer, so it cannot wait for the head's turn. The head's
    inputs are therefore those of the unrounded network.
    """
    head = as_matrix_layer(table)
    covariance = None
    if head.uses and bits < 8 and not head.is_wide:
        rows = min(2 * workspace.row_counts.statistics[0], workspace.rows.count)
        requests = [StatisticsRequest([head])]
        (statistics,) = collect_statistics(workspace, requests, rows, _PATCHES_PER_DIMENSION, {})
        if moments := statistics.moments[head.name]:
            covariance = FactoredCovariance.from_moments(moments, centred=bool(head.bias))
    weight = read_matrix(workspace.network.open(), table)
    return functools.partial(write_blockwise, table, round_in_blocks(weight, bits, covariance))


def _round_layer(
    bits: int, network: Network, layer: Layer, moments: Moments | None, _: Influence | None
) -> Edit:
    """Return the edit that rounds a layer. With `bits` bound, this is a solver for `refit`."""
    weight = read_matrix(network, layer)
    if moments is None or layer.is_wide:
        return functools.partial(write_blockwise, layer, round_in_blocks(weight, bits))
    covariance = FactoredCovariance.from_moments(moments, centred=bool(layer.bias))
    corrected = _cancel_drift(weight, moments, covariance, centred=bool(layer.bias))
    rounded = round_in_blocks(corrected, bits, covariance)
    bias_shift = moments.bias_shift((weight - rounded.dequantise())[None])
    bias = layer.shifted_bias(network, bias_shift)
    return functools.partial(_write_with_bias, layer, rounded, bias)


def _cancel_drift(
    weight: np.ndarray, moments: Moments, covariance: FactoredCovariance, *, centred: bool
) -> np.ndarray:
    """Change a weight by least squares, to undo what rounding earlier layers did to its output."""
    if moments.drift_scatter is None or moments.mean_drift is None:
        return weight
    cross_covariance = moments.drift_scatter[0] / np.float32(moments.total_weight)
    if not centred:
        cross_covariance = cross_covariance + np.outer(moments.mean_drift, moments.mean)
    return weight + covariance.regress(cross_covariance)


def _write_with_bias(
    layer: Layer, weight: BlockwiseWeight, bias: dict[str, np.ndarray], editor: NetworkEditor
) -> None:
    set_constants(bias, editor)
    write_blockwise(layer, weight, editor)
