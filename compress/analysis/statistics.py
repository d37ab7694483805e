"""Run rows through a network once, and collect the moments and ranges that techniques ask for.

The covariances of all layers may not fit in memory together. So the network is run in *segments*.
A task takes all its rows through one segment, collects that segment's statistics, and spills the
activations that later segments need to disk.
"""

import functools
import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ndspark.compress.analysis.influence import PositionWeighting
from ndspark.compress.analysis.moments import Moments, merge_moments
from ndspark.compress.analysis.moments_collector import MomentsCollector
from ndspark.compress.analysis.ranges import ChannelRanges
from ndspark.compress.analysis.shards import Shard, make_shards, read_shards
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.execution.spill_file import ActivationSpillFile
from ndspark.compress.graph.layers import MAX_COVARIANCE_WIDTH, Layer
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep

T = TypeVar("T")

_MAX_VALUES_PER_SEGMENT = 2**25  # in the covariances of its layers
_MIN_SHARDS = 4  # Each shard's covariance must be sent and added, which costs as much as many rows.
_MIN_PATCHES = 8192  # for any layer, over all the rows
_RANDOM_STREAM = 2  # It keeps these random numbers apart from the other stages' with the same seed.


@dataclass(frozen=True)
class StatisticsRequest:
    """What to collect: the moments of some layers, and the ranges of some tensors."""

    layers: Sequence[Layer] = ()
    tensors: Mapping[str, int | None] = field(default_factory=dict)  # each with its channels' axis

    @property
    def needed_tensors(self) -> list[str]:
        return [*(name for layer in self.layers for name in layer.sources), *self.tensors]


@dataclass(frozen=True)
class ActivationStatistics:
    """The answer to a request."""

    moments: Mapping[str, Moments | None]  # by layer, and None for one that no row reached
    ranges: Mapping[str, ChannelRanges]  # by tensor


class StatisticsTask(NamedTuple, Generic[T]):
    """A task that is given the answer to each of its requests."""

    requests: Sequence[StatisticsRequest]
    run: Callable[[list[ActivationStatistics]], T]
    effort: float  # Tasks with more start first. The unit does not matter.


def collect_statistics(
    workspace: Workspace,
    requests: Sequence[StatisticsRequest],
    rows: int,
    patches_per_dimension: int,
    position_weightings: Mapping[str, PositionWeighting],
) -> Iterator[ActivationStatistics]:
    """Yield the answer to each request, from so many rows, all within the current task.

    The requests must be in the order in which the network runs their layers.
    """
    segments = _split_into_segments(requests)
    shards = [Shard(workspace.rows_and_spans, rows)]
    network_pass = _StatisticsPass(
        workspace, segments, shards, rows, patches_per_dimension, position_weightings
    )
    for segment, _, statistics in network_pass.run(range(1)):
        for _ in segments[segment]:
            yield statistics


def collect_and_run(
    runner: TaskRunner,
    workspace: Workspace,
    tasks: Sequence[StatisticsTask[T]],
    rows: int,
    patches_per_dimension: int,
    position_weightings: Mapping[str, PositionWeighting],
) -> list[T]:
    """Collect what all the tasks request in one tree aggregation, and return their results.

    The requests must be in the order in which the network runs their layers.
    """
    segments = _split_into_segments([request for task in tasks for request in task.requests])
    shards = make_shards(workspace, rows, _MIN_SHARDS)
    network_pass = _StatisticsPass(
        workspace, segments, shards, rows, patches_per_dimension, position_weightings
    )
    # The segments keep the requests in order, so each task's are the next few of these.
    request_keys = (
        _keys_of(request, index) for index, segment in enumerate(segments) for request in segment
    )
    result_tasks = []
    for task in tasks:
        keys = list(itertools.islice(request_keys, len(task.requests)))
        run = functools.partial(_run_with_statistics, task.run, keys)
        result_tasks.append(ResultTask(list(itertools.chain.from_iterable(keys)), run))

    longest_first = sorted(range(len(tasks)), key=lambda index: -tasks[index].effort)
    aggregation = TreeAggregation(len(shards), network_pass.keyed_values, _merge)
    results = runner.tree_aggregate(aggregation, [result_tasks[index] for index in longest_first])
    by_index = dict(zip(longest_first, results, strict=True))
    return [by_index[index] for index in range(len(tasks))]


class _StatisticKey(NamedTuple):
    """The key of one layer's moments or one tensor's ranges in the aggregation."""

    segment: int
    is_layer: bool
    name: str


def _keys_of(request: StatisticsRequest, segment: int) -> list[_StatisticKey]:
    of_layers = [_StatisticKey(segment, is_layer=True, name=layer.name) for layer in request.layers]
    of_tensors = [_StatisticKey(segment, is_layer=False, name=name) for name in request.tensors]
    return of_layers + of_tensors


def _merge(total: Any, more: Any) -> Any:
    return total.merge(more) if isinstance(total, ChannelRanges) else merge_moments(total, more)


def _run_with_statistics(
    run: Callable[[list[ActivationStatistics]], T],
    request_keys: Sequence[Sequence[_StatisticKey]],
    totals: Mapping[_StatisticKey, Any],
) -> T:
    """Turn an aggregation's totals into the answer to each of a task's requests, and run it."""
    answers = []
    for keys in request_keys:
        moments = {key.name: totals[key] for key in keys if key.is_layer}
        ranges = {key.name: totals[key] for key in keys if not key.is_layer}
        answers.append(ActivationStatistics(moments, ranges))
    return run(answers)


@dataclass(frozen=True)
class _StatisticsPass:
    """One pass of the rows through the network, of which each task runs some shards."""

    workspace: Workspace
    segments: Sequence[Sequence[StatisticsRequest]]
    shards: Sequence[Shard]
    rows: int  # in all the shards together
    patches_per_dimension: int
    position_weightings: Mapping[str, PositionWeighting]  # by layer

    def keyed_values(self, shard_numbers: range) -> Iterator[tuple[int, _StatisticKey, Any]]:
        """Run these shards, and yield their statistics as a tree aggregation takes them."""
        for segment, shard, statistics in self.run(shard_numbers):
            for name, moments in statistics.moments.items():
                yield shard, _StatisticKey(segment, is_layer=True, name=name), moments
            for name, ranges in statistics.ranges.items():
                yield shard, _StatisticKey(segment, is_layer=False, name=name), ranges

    def run(self, shard_numbers: range) -> Iterator[tuple[int, int, ActivationStatistics]]:
        """Yield the number of a segment, the number of a shard, and its statistics there.

        All the shards pass one segment before the next, so only one session is open at a time.
        """
        network = self.workspace.network.open()
        observed = [
            [name for request in segment for name in request.needed_tensors]
            for segment in self.segments
        ]
        carried = tensors_to_keep(network, observed, [() for _ in self.segments])
        run_id = uuid.uuid4().hex
        spills = {shard: ActivationSpillFile(f"{run_id}-{shard}") for shard in shard_numbers}
        shard_batches = read_shards(self.shards, shard_numbers)
        try:
            for segment in range(len(self.segments)):
                session = PartialSession(network, [*observed[segment], *carried[segment]])
                is_last = segment == len(self.segments) - 1
                for shard, spill in spills.items():
                    inputs: Iterable[tuple[Tensors, np.ndarray]] = spill
                    if segment == 0:
                        _, batches = next(shard_batches)
                        inputs = ((batch.feeds, batch.mask) for batch in batches)
                    outputs = _run_segment(
                        session, inputs, carried[segment], None if is_last else spill
                    )
                    yield segment, shard, self._collect(segment, shard, outputs)
        finally:
            for spill in spills.values():
                spill.delete()

    def _collect(
        self, segment: int, shard: int, batches: Iterable[tuple[Tensors, np.ndarray]]
    ) -> ActivationStatistics:
        """Return a segment's statistics, given its tensors and the mask for each batch."""
        collectors, ranges = {}, {}
        for request in self.segments[segment]:
            for layer in request.layers:
                collectors[layer.name] = self._collector(layer, shard)
            for name, axis in request.tensors.items():
                ranges[name] = ChannelRanges(axis)
        for tensors, mask in batches:
            for collector in collectors.values():
                collector.add(tensors, mask)
            for name, tensor_ranges in ranges.items():
                tensor_ranges.add(tensors[name], mask)
        # Each collector is dropped as soon as it is done, since it may hold a copy of a weight.
        moments = {name: collectors.pop(name).result() for name in list(collectors)}
        return ActivationStatistics(moments, ranges)

    def _collector(self, layer: Layer, shard: int) -> MomentsCollector:
        patches = max(_MIN_PATCHES, self.patches_per_dimension * layer.patch_size)
        return MomentsCollector(
            self.workspace.network.open(),
            layer,
            patches_per_row=math.ceil(patches / self.rows),
            seed=[self.workspace.seed, _RANDOM_STREAM, layer.position, shard],
            position_weighting=self.position_weightings.get(layer.name),
        )


def _run_segment(
    session: PartialSession,
    inputs: Iterable[tuple[Tensors, np.ndarray]],
    carried: Sequence[str],
    spill: ActivationSpillFile | None,
) -> Iterator[tuple[Tensors, np.ndarray]]:
    """Yield each batch's tensors and mask, and spill those that are `carried` to later segments."""
    with nullcontext() if spill is None else spill.writing() as write:
        for feeds, mask in inputs:
            tensors = session(feeds)
            yield tensors, mask
            if write is not None:
                write(({name: tensors[name] for name in carried}, mask))


def _split_into_segments(requests: Sequence[StatisticsRequest]) -> list[list[StatisticsRequest]]:
    """Group consecutive requests whose covariances fit in memory together.

    A request that shares a layer with the current segment joins it, so the layer is collected once.
    """
    segments: list[list[StatisticsRequest]] = []
    held_values: dict[str, int] = {}  # by layer, in the current segment
    for request in requests:
        new_values = {
            layer.name: _covariance_values(layer)
            for layer in request.layers
            if layer.name not in held_values
        }
        has_only_new_layers = bool(new_values) and len(new_values) == len(request.layers)
        is_too_large = (
            sum(held_values.values()) + sum(new_values.values()) > _MAX_VALUES_PER_SEGMENT
        )
        if not segments or (has_only_new_layers and is_too_large):
            segments.append([])
            held_values = {}
        segments[-1].append(request)
        held_values |= new_values
    return segments


def _covariance_values(layer: Layer) -> int:
    if layer.kind == "table":
        return 0
    return layer.groups * min(layer.patch_size, MAX_COVARIANCE_WIDTH) ** 2
