"""Find the grids and round the weights of the chosen layers, on rows of the fitted network."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ndspark.compress.analysis.moments import Moments
from ndspark.compress.analysis.moments_collector import overflow_error
from ndspark.compress.analysis.ranges import ChannelRanges
from ndspark.compress.analysis.statistics import (
    ActivationStatistics,
    StatisticsRequest,
    StatisticsTask,
    collect_and_run,
)
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.techniques.base import Fitting
from ndspark.compress.techniques.quantize import rounding
from ndspark.compress.techniques.quantize.rounding import Grid, Noise, Rounded

_PATCHES = 6  # sampled for each dimension of a patch
_WAVE_WEIGHTS = 2**27  # that return from one job, through a heap of 1 GB

Group = tuple[Mapping[Layer, str], Sequence[str]]  # layers that read one tensor, and more tensors


@dataclass
class Calibration:
    """A layer's rounded weight, its bias's shift and a matrix's grid; and each tensor's grid."""

    layers: dict[str, tuple[Rounded, np.ndarray | None, Grid | None]] = field(default_factory=dict)
    tensors: dict[str, Grid] = field(default_factory=dict)


def noise_of(
    layer: Layer, weight: np.ndarray, ranges: ChannelRanges | None, importance: np.ndarray
) -> Noise:
    shape = (layer.groups, layer.inputs)
    if ranges is None or ranges.mean_square.size != layer.groups * layer.inputs:
        return Noise(weight, importance, np.full(shape, 1 / layer.inputs, np.float32))
    if not np.isfinite(ranges.mean_square).all():
        raise overflow_error(layer)
    return Noise(weight, importance, ranges.mean_square.reshape(shape))


def calibrate(
    network: Network,
    forms: Mapping[Layer, str],
    tensors: Sequence[str],
    most: int,
    fitting: Fitting,
) -> Calibration:
    workspace = replace(fitting.workspace, network=fitting.runner.broadcast(network))
    groups: dict[str, tuple[dict[Layer, str], list[str]]] = {}
    for layer, form in forms.items():
        groups.setdefault(layer.sources[0], ({}, []))[0][layer] = form
    for name in tensors:
        groups.setdefault(name, ({}, []))[1].append(name)
    ordered = [groups[name] for name in sorted(groups, key=network.activations.__getitem__)]
    rows = min(
        max(workspace.row_counts.influence // (2 if tensors else 1), 64), workspace.rows.count
    )
    total = Calibration()
    sizes = [sum(layer.weight_size for layer in layers) for layers, _ in ordered]
    for wave in _split_evenly(ordered, sizes, 1 + sum(sizes) // _WAVE_WEIGHTS):
        for found in collect_and_run(
            fitting.runner, workspace, [_job(workspace, g, most) for g in wave], rows, _PATCHES, {}
        ):
            total.layers |= found.layers
            total.tensors |= found.tensors
    return total


def _split_evenly(groups: Sequence[Group], sizes: Sequence[int], count: int) -> list[list[Group]]:
    """Split the groups into at most `count` consecutive runs of about the same total size."""
    if count >= len(groups):
        return [[group] for group in groups]
    runs: list[list[Group]] = [[] for _ in range(count)]
    total, start = sum(sizes) or 1, 0
    for group, size in zip(groups, sizes, strict=True):
        middle = (start + size / 2) / total
        runs[min(int(middle * count), count - 1)].append(group)
        start += size
    return [run for run in runs if run]


def _job(workspace: Workspace, group: Group, most: int) -> StatisticsTask[Calibration]:
    forms, names = group
    request = StatisticsRequest(
        [layer for layer in forms if not layer.is_wide],
        dict.fromkeys(names, None) | {x.sources[0]: -1 for x in forms if x.kind == "matrix"},
    )
    effort = sum(layer.patch_size * (layer.patch_size + 2 * layer.outputs) for layer in forms)
    return StatisticsTask([request], functools.partial(_calibrated, workspace, group, most), effort)


def _calibrated(
    workspace: Workspace, group: Group, most: int, statistics: Sequence[ActivationStatistics]
) -> Calibration:
    network, found, (forms, names), (seen,) = (
        workspace.network.open(),
        Calibration(),
        group,
        statistics,
    )
    for name in names:
        ranges = seen.ranges[name]
        grid = Grid.clipping(ranges.low, ranges.high, ranges.sampled_values)
        found.tensors[name] = (
            Grid.spanning(ranges.low, ranges.high) if name in network.outputs else grid
        )
    grids: dict[str, Grid | None] = {}
    for layer, form in forms.items():
        if form not in grids and layer.kind == "matrix":
            alike = [other for other in forms if forms[other] == form]
            grids[form] = _matrix_grid(network, alike, form, seen.ranges[layer.sources[0]], most)
        rounded = _round(network, layer, seen.moments.get(layer.name), grids.get(form), most)
        found.layers[layer.name] = (*rounded, grids.get(form))
    return found


def _matrix_grid(
    network: Network, layers: Sequence[Layer], form: str, ranges: ChannelRanges, most: int
) -> Grid | None:
    if form != "smoothed" or ranges.low.size != layers[0].inputs:
        return None if form == "dynamic" else Grid.spanning(ranges.low, ranges.high)
    noises = [
        noise_of(x, x.read_weight(network), ranges, np.ones((1, x.outputs), "f4")) for x in layers
    ]
    return rounding.smoothed(noises, ranges, most)


def _round(
    network: Network, layer: Layer, moments: Moments | None, grid: Grid | None, most: int
) -> tuple[Rounded, np.ndarray]:
    """Round a weight against its inputs, and return the shift that cancels the mean error."""
    flat = layer.read_weight(network).reshape(layer.groups, layer.outputs, -1)
    smoothing = np.ones(1, "f4") if grid is None or grid.smoothing is None else grid.smoothing
    if moments is None:
        return rounding.nearest(flat * smoothing, most), np.zeros(flat.shape[:2], np.float32)
    if layer.patch_size < 16:  # so few inputs cannot make up for each other
        rounded = rounding.nearest(flat * smoothing, most)
    else:
        covariance = moments.covariance(bool(layer.bias))
        if smoothing.size > 1:
            covariance /= smoothing * smoothing[:, None]
        rounded = rounding.compensated(flat * smoothing, most, covariance, layer.taps)
    return rounded, moments.bias_shift(flat - rounded.restored() / smoothing)
