"""Walk rows through a network once, and gather statistics at each stop on the way."""

import functools
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from ndspark.compress.analysis import shards
from ndspark.compress.analysis.influence import PositionWeighting
from ndspark.compress.analysis.moments import Moments, merge_moments
from ndspark.compress.analysis.moments_collector import MomentsCollector
from ndspark.compress.analysis.ranges import ChannelRanges
from ndspark.compress.analysis.shards import Shard
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.execution.spill_file import ActivationSpillFile
from ndspark.compress.graph.layers import MAX_COVARIANCE_WIDTH, Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep

T = TypeVar("T")

_STOP_VALUES = 2**25  # the covariances that are gathered at one stop
_SHARDS = 4  # at least. Each costs as much as a few hundred patches of a wide layer


@dataclass(frozen=True)
class StatisticsRequest:
    """The layers whose moments are wanted, and the tensors whose ranges are, with their axes."""

    layers: Sequence[Layer] = ()
    tensors: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def sources(self) -> list[str]:
        return [*(name for layer in self.layers for name in layer.sources), *self.tensors]


@dataclass(frozen=True)
class ActivationStatistics:
    moments: Mapping[str, Moments | None]  # by layer
    ranges: Mapping[str, ChannelRanges]  # by tensor


class StatisticsTask(NamedTuple, Generic[T]):
    """A task that is given the answer to each of its requests."""

    requests: Sequence[StatisticsRequest]
    run: Callable[[list[ActivationStatistics]], T]
    effort: float


class _Key(NamedTuple):
    stop: int
    is_layer: bool
    name: str


def collect_statistics(
    workspace: Workspace,
    requests: Sequence[StatisticsRequest],
    rows: int,
    patches: int,
    position_weightings: Mapping[str, PositionWeighting],
) -> Iterator[ActivationStatistics]:
    """Answer requests, given in running order, from about `patches` for each dimension.

    It runs within one task. `spread` does the same with many.
    """
    walk = _Walk(
        workspace,
        _stops(requests),
        [Shard(workspace.rows, rows)],
        rows,
        patches,
        position_weightings,
    )
    for stop, _, found in walk.statistics(range(1)):
        yield from [found] * len(walk.stops[stop])


def collect_and_run(
    runner: TaskRunner,
    workspace: Workspace,
    jobs: Sequence[StatisticsTask[T]],
    rows: int,
    patches: int,
    position_weightings: Mapping[str, PositionWeighting],
) -> list[T]:
    """Gather for jobs, given in running order, shard by shard. Then run each as a task."""
    stops = _stops([request for job in jobs for request in job.requests])
    walk = _Walk(
        workspace,
        stops,
        shards.make_shards(workspace, rows, _SHARDS),
        rows,
        patches,
        position_weightings,
    )
    places, finishes = (at for at, stop in enumerate(stops) for _ in stop), []
    for job in jobs:
        keys = [_keys(next(places), request) for request in job.requests]
        needs = [key for own in keys for key in own]
        finishes.append(ResultTask(needs, functools.partial(_answer, job.run, keys)))
    order = sorted(range(len(jobs)), key=lambda at: -jobs[at].effort)
    found = runner.tree_aggregate(
        TreeAggregation(len(walk.shards), walk, _merge), [finishes[at] for at in order]
    )
    return [found[order.index(at)] for at in range(len(jobs))]


def _keys(stop: int, request: StatisticsRequest) -> list[_Key]:
    layers = [_Key(stop, True, layer.name) for layer in request.layers]
    return layers + [_Key(stop, False, name) for name in request.tensors]


def _merge(total: Any, more: Any) -> Any:
    return total.merge(more) if isinstance(total, ChannelRanges) else merge_moments(total, more)


def _answer(
    run: Callable[[list[ActivationStatistics]], T],
    keys: Sequence[Sequence[_Key]],
    totals: Mapping[_Key, Any],
) -> T:
    def named(own: Sequence[_Key], is_layer: bool) -> dict[str, Any]:
        return {key.name: totals[key] for key in own if key.is_layer == is_layer}

    return run([ActivationStatistics(named(own, True), named(own, False)) for own in keys])


@dataclass(frozen=True)
class _Walk:
    workspace: Workspace
    stops: Sequence[Sequence[StatisticsRequest]]
    shards: Sequence[Shard]
    rows: int
    patches: int
    position_weightings: Mapping[str, PositionWeighting]

    def __call__(self, numbers: range) -> Iterator[tuple[int, _Key, Any]]:
        for stop, number, found in self.statistics(numbers):
            yield from ((number, _Key(stop, True, n), one) for n, one in found.moments.items())
            yield from ((number, _Key(stop, False, n), one) for n, one in found.ranges.items())

    def statistics(self, numbers: range) -> Iterator[tuple[int, int, ActivationStatistics]]:
        """Take all these shards to one stop before the next, and yield what each shows there."""
        network, stops, run = self.workspace.network.open(), self.stops, uuid.uuid4().hex
        sources = [[name for request in stop for name in request.sources] for stop in stops]
        tapes = {number: ActivationSpillFile(f"{run}-{number}") for number in numbers}
        fed = shards.read_shards(self.shards, numbers)
        try:
            for stop, kept in enumerate(tensors_to_keep(network, sources, [()] * len(stops))):
                part = PartialSession(network, [*sources[stop], *kept])
                for number, tape in tapes.items():
                    states = tape if stop else ((b.feeds, b.mask) for b in next(fed)[1])
                    collectors = self._collectors(network, stop, number)
                    ranges = {
                        n: ChannelRanges(axis) for r in stops[stop] for n, axis in r.tensors.items()
                    }
                    with tape.writing() if stops[stop + 1 :] else nullcontext() as record:
                        for state, mask in states:
                            found = part(state)
                            for collector in collectors.values():
                                collector.add(found, mask)
                            for name, seen in ranges.items():
                                seen.add(found[name], mask)
                            if record:
                                record(({name: found[name] for name in kept}, mask))
                    moments = {name: collectors.pop(name).result() for name in list(collectors)}
                    yield stop, number, ActivationStatistics(moments, ranges)
        finally:
            for tape in tapes.values():
                tape.delete()

    def _collectors(self, network: Network, stop: int, number: int) -> dict[str, MomentsCollector]:
        return {
            layer.name: MomentsCollector(
                network,
                layer,
                math.ceil(max(8192, self.patches * layer.patch_size) / self.rows),
                [self.workspace.seed, 2, layer.position, number],
                self.position_weightings.get(layer.name),
            )
            for request in self.stops[stop]
            for layer in request.layers
        }


def _stops(requests: Sequence[StatisticsRequest]) -> list[list[StatisticsRequest]]:
    """Group requests. Those that share a layer stay together, so that it is gathered once."""
    stops, held = list[list[StatisticsRequest]](), dict[str, int]()
    for request in requests:
        new = {
            layer.name: layer.groups
            * min(layer.patch_size, MAX_COVARIANCE_WIDTH) ** 2
            * (layer.kind != "table")
            for layer in request.layers
            if layer.name not in held
        }
        fresh = len(new) == len(request.layers) > 0
        if not stops or (fresh and sum(held.values()) + sum(new.values()) > _STOP_VALUES):
            stops.append([])
            held = {}
        stops[-1].append(request)
        held |= new
    return stops
