"""Run rows through the fitted network, to choose activations' parameters and to round weights."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ndspark.compress.analysis.moments import Moments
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
from ndspark.compress.techniques.quantize.activations import (
    QuantisationParams,
    clipping_params,
    min_max_params,
)
from ndspark.compress.techniques.quantize.channel_groups import ChannelGroup
from ndspark.compress.techniques.quantize.divisors import group_params
from ndspark.compress.techniques.quantize.noise import NoiseModel, smoothquant_params
from ndspark.compress.techniques.quantize.regions import IntegerRegions
from ndspark.compress.techniques.quantize.rounding import Int8Weight

_PATCHES_PER_DIMENSION = 6  # A covariance is estimated from so many patches for each of its rows.
_MIN_ROWS = 64
_MIN_BATCHES = 16  # A large picture gives many values, so this many batches may replace _MIN_ROWS.
_MAX_WEIGHTS_PER_JOB = 2**27  # A job's rounded weights return through a driver's heap of 1 GB.
_MIN_GPTQ_INPUTS = 16  # Fewer inputs than this cannot make up for each other's errors.


class CalibratedLayer(NamedTuple):
    """What a layer needs to compute in integers."""

    weight: Int8Weight
    bias_shift: np.ndarray  # (groups, outputs): it cancels the mean error of the rounded weight
    # A matrix's input has these, unless its format is dynamic. A convolution's has its tensor's.
    input_params: QuantisationParams | None


@dataclass(frozen=True)
class CalibrationResult:
    """The rounded layers, and the parameters of the integer regions' tensors, both by name."""

    layers: dict[str, CalibratedLayer] = field(default_factory=dict)
    tensors: dict[str, QuantisationParams] = field(default_factory=dict)


@dataclass(frozen=True)
class _TensorWork:
    """One task's work: to calibrate a tensor, or a group of them that share their divisors."""

    tensors: Sequence[str]
    formats: Mapping[Layer, str]  # the layers that read them, with the names of their formats
    region_floors: Mapping[str, float]  # those that need parameters, for an integer region
    group: ChannelGroup | None

    @property
    def weight_size(self) -> int:
        return sum(layer.weight_size for layer in self.formats)


def calibrate(
    network: Network,
    formats: Mapping[Layer, str],
    regions: IntegerRegions,
    groups: Sequence[ChannelGroup],
    max_integer: int,
    fitting: Fitting,
) -> CalibrationResult:
    """Round the layers that have these integer formats, and find the regions' parameters."""
    workspace = replace(fitting.workspace, network=fitting.runner.broadcast(network))
    rows, min_rows = workspace.row_counts.influence, _MIN_ROWS
    if regions.range_sources:  # The model has convolutions, where each row has many positions.
        rows //= 2
        min_rows = min(min_rows, _MIN_BATCHES * workspace.row_counts.batch)
    rows = min(max(rows, min_rows), workspace.rows.count)

    result = CalibrationResult()
    for job in _split_into_jobs(_work_by_tensor(network, formats, regions, groups)):
        tasks = [_statistics_task(workspace, work, max_integer) for work in job]
        parts = collect_and_run(fitting.runner, workspace, tasks, rows, _PATCHES_PER_DIMENSION, {})
        for part in parts:
            result.layers.update(part.layers)
            result.tensors.update(part.tensors)
    return result


def _work_by_tensor(
    network: Network,
    formats: Mapping[Layer, str],
    regions: IntegerRegions,
    groups: Sequence[ChannelGroup],
) -> list[_TensorWork]:
    """Group the work by the tensors whose statistics it needs, in running order."""
    readers: dict[str, dict[Layer, str]] = defaultdict(dict)
    for layer, format_name in formats.items():
        readers[layer.sources[0]][layer] = format_name
    region_tensors = dict.fromkeys(regions.range_sources.values())

    def work(tensors: Sequence[str], group: ChannelGroup | None = None) -> _TensorWork:
        its_formats = {layer: name for one in tensors for layer, name in readers[one].items()}
        floors = {name: regions.floor(name) for name in tensors if name in region_tensors}
        return _TensorWork(tensors, its_formats, floors, group)

    grouped = {name for group in groups for name in group.tensors}
    alone = [name for name in dict.fromkeys([*readers, *region_tensors]) if name not in grouped]
    all_work = [work([name]) for name in alone] + [work(one.tensors, one) for one in groups]
    return sorted(all_work, key=lambda one: network.activations[one.tensors[0]])


def _split_into_jobs(all_work: Sequence[_TensorWork]) -> list[list[_TensorWork]]:
    """Split the work into consecutive runs of about equal size, each small enough for a job."""
    total_size = sum(work.weight_size for work in all_work)
    job_count = 1 + total_size // _MAX_WEIGHTS_PER_JOB
    if job_count >= len(all_work):
        return [[work] for work in all_work]
    jobs: list[list[_TensorWork]] = [[] for _ in range(job_count)]
    size_so_far = 0
    for work in all_work:
        midpoint = (size_so_far + work.weight_size / 2) / max(total_size, 1)
        jobs[min(int(midpoint * job_count), job_count - 1)].append(work)
        size_so_far += work.weight_size
    return [job for job in jobs if job]


def _statistics_task(
    workspace: Workspace, work: _TensorWork, max_integer: int
) -> StatisticsTask[CalibrationResult]:
    layers = list(work.formats)
    # Without divisors, one range for a whole tensor is enough.
    channel_axes = dict.fromkeys(work.region_floors, 1 if work.group else None)
    channel_axes |= {layer.sources[0]: -1 for layer in layers if layer.kind == "matrix"}
    request = StatisticsRequest([layer for layer in layers if not layer.is_wide], channel_axes)
    effort = sum(layer.patch_size * (layer.patch_size + 2 * layer.outputs) for layer in layers)
    run = functools.partial(_calibrate_tensor, workspace, work, max_integer)
    return StatisticsTask([request], run, effort)


def _calibrate_tensor(
    workspace: Workspace,
    work: _TensorWork,
    max_integer: int,
    answers: Sequence[ActivationStatistics],
) -> CalibrationResult:
    """Do one tensor's work, on an executor."""
    network = workspace.network.open()
    (statistics,) = answers
    result = CalibrationResult()
    result.tensors.update(_region_params(network, work, statistics.ranges))
    input_divisors = {
        layer: result.tensors[part.tensors[0]].smoothing
        for part in (work.group.parts if work.group else ())
        for layer in part.readers
    }

    # Matrices that read the tensor in one format share a QuantizeLinear, and so its parameters.
    params_by_format: dict[str, QuantisationParams | None] = {}
    for layer, format_name in work.formats.items():
        if layer.kind == "matrix" and format_name not in params_by_format:
            sharing = [other for other, name in work.formats.items() if name == format_name]
            params_by_format[format_name] = _matrix_input_params(
                network, sharing, format_name, statistics.ranges[layer.sources[0]], max_integer
            )
        moments = statistics.moments.get(layer.name)
        params = params_by_format[format_name] if layer.kind == "matrix" else None
        smoothing = params.smoothing if params else input_divisors.get(layer)
        rounded, bias_shift = _round_layer(network, layer, moments, smoothing, max_integer)
        result.layers[layer.name] = CalibratedLayer(rounded, bias_shift, params)
    return result


def _region_params(
    network: Network, work: _TensorWork, ranges: Mapping[str, ChannelRanges]
) -> dict[str, QuantisationParams]:
    if work.group:
        return group_params(work.group, ranges)
    params = {}
    for tensor, floor in work.region_floors.items():
        if tensor in network.outputs:  # The model's own outputs are never clipped.
            params[tensor] = min_max_params(ranges[tensor].low, ranges[tensor].high)
        else:
            params[tensor] = clipping_params(ranges[tensor], floor=floor)
    return params


def _matrix_input_params(
    network: Network,
    layers: Sequence[Layer],
    format_name: str,
    ranges: ChannelRanges,
    max_integer: int,
) -> QuantisationParams | None:
    """Return the parameters of a tensor that these matrices read, or None if they are dynamic."""
    if format_name == "dynamic":
        return None
    channels_were_measured = ranges.low.size == layers[0].inputs
    if format_name != "smoothed" or not channels_were_measured:
        return min_max_params(ranges.low, ranges.high)
    readers = []
    for layer in layers:
        equal_importance = np.ones((1, layer.outputs), np.float32)
        readers.append(NoiseModel.of(layer, layer.read_weight(network), ranges, equal_importance))
    return smoothquant_params(readers, ranges, max_integer)


def _round_layer(
    network: Network,
    layer: Layer,
    moments: Moments | None,
    divisors: np.ndarray | None,
    max_integer: int,
) -> tuple[Int8Weight, np.ndarray]:
    """Round a layer's weight, by GPTQ where its inputs' moments allow that, and shift its bias.

    The rounded weight is multiplied by the `divisors` of the input's channels.
    """
    weight = layer.read_weight(network).reshape(layer.groups, layer.outputs, -1)
    max_integer = rounding.max_integer_for(layer, max_integer)
    smoothing = np.ones((1, 1, 1), np.float32)
    if divisors is not None:  # (channels,) -> (groups, 1, taps * inputs)
        smoothing = np.tile(divisors.reshape(layer.groups, 1, -1), layer.taps)
    # GPTQ would take a depthwise layer's channels one by one, and gains little on 8 bits.
    if moments is None or layer.patch_size < _MIN_GPTQ_INPUTS or layer.is_depthwise:
        rounded = rounding.round_to_nearest(weight * smoothing, max_integer)
    else:
        covariance = moments.covariance(bool(layer.bias))
        if smoothing.size > 1:
            covariance /= smoothing * smoothing.mT
        rounded = rounding.round_by_gptq(weight * smoothing, max_integer, covariance, layer.taps)

    if moments is None:
        bias_shift = np.zeros((layer.groups, layer.outputs), np.float32)
    else:
        bias_shift = moments.bias_shift(weight - rounded.dequantise() / smoothing)
    return rounded, bias_shift
