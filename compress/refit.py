"""Fit a plan's layers in order, each on the inputs that the layers before it now give.

Executors gather a layer's statistics, shard by shard, and the driver solves it. An executor saves
its shard's activations between blocks of the network. If the next task lands elsewhere, it computes
them again by the same steps, so the result does not depend on where tasks run.
"""

import functools
import math
import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

from compress import solve, statistics
from compress.forms import Choice
from compress.layers import MAX_WIDTH, Layer
from compress.network import Edit, Network, Part, Tensors
from compress.rewrite import rewrite
from compress.statistics import Moments
from compress.whiten import Metric
from compress.workspace import SCRATCH, Parcel, Progress, Runner, Workspace
from spark_ext import files

Plan = Mapping[str, Choice]
State = tuple[Tensors, Tensors]  # the live tensors of the original network, and of the new one

_STEPS = 120
_PATCHES = 48  # sampled for each dimension of a patch
_SHARD_ROWS = 1024
_HELD_BYTES = 2**29  # statistics that may be on their way to the driver


@dataclass(frozen=True)
class Step:
    """`cuts` are where activations are saved, up to this layer. `edits` have their last use."""

    run: str
    layer: Layer
    cuts: tuple[int, ...]
    edits: tuple[tuple[int, Parcel[Edit]], ...]
    final: bool


def refitted(layers: Sequence[Layer], plan: Plan) -> list[Layer]:
    """Return the plan's layers, and the later ones that can correct for them at no cost."""
    first = min((layer.position for layer in layers if layer.name in plan), default=math.inf)
    return [
        layer for layer in layers if layer.name in plan or (layer.position > first and layer.target)
    ]


@dataclass(frozen=True)
class Fitter:
    network: Network
    work: Workspace
    runner: Runner
    metrics: Mapping[str, Metric]

    def build(self, layers: Sequence[Layer], plan: Plan, progress: Progress) -> Network:
        """Return the network with the plan applied. Only `layers` may change."""
        chosen = [layer for layer in layers if layer.name in plan]
        layers = refitted(layers, plan) if self.work.chunks else chosen
        run, cuts = uuid.uuid4().hex, _cuts(self.network, layers)
        edits, sent = [], list[tuple[int, Parcel[Edit]]]()
        for index, layer in enumerate(layers):
            progress("Fitting", index, len(layers))
            reached = tuple(cut for cut in cuts if cut <= layer.position)
            moments = self._gather(Step(run, layer, reached, tuple(sent), layer is layers[-1]))
            with threadpool_limits(1 if layer.width < 2000 else None):  # or threads cost more
                edit = self._solve(layer, plan.get(layer.name), moments)
            edits.append(edit)
            if self.work.chunks and layer is not layers[-1]:
                sent.append((layer.uses[-1].position, self.runner.send(edit)))
        progress("Fitting", len(layers), len(layers))
        return self.network.edited(*edits)

    def _gather(self, step: Step) -> Moments | None:
        chunks = len(self.work.chunks)
        count = min(chunks, max(2, self.work.sizes.fit // _SHARD_ROWS), 128)
        shards = [range(chunks)[start::count] for start in range(count)]
        size = 4 * step.layer.groups * min(step.layer.width, MAX_WIDTH) ** 2
        tasks = [functools.partial(gather, self.work, step, shard) for shard in shards]
        found = self.runner.map(tasks, window=max(2, _HELD_BYTES // size))
        return functools.reduce(statistics.merge, found, None)

    def _solve(self, layer: Layer, choice: Choice | None, moments: Moments | None) -> Edit:
        weight = layer.read(self.network)
        if choice:
            problem = solve.Problem(layer, weight, moments, self.metrics.get(layer.name))
            found = problem.solution(problem.fit(choice, _STEPS))
        elif moments:
            found = solve.dense(layer, weight, moments)
        else:
            return Edit({}, {})
        return rewrite(self.network, layer, choice, found.weights, found.shift)


def _cuts(network: Network, layers: Sequence[Layer]) -> list[int]:
    """Save activations only where few are live: between residual blocks, not within them."""
    live = [len(network.live(layer.position)) for layer in layers]
    return [
        layer.position
        for index, layer in enumerate(layers)
        if 0 < index < len(layers) - 1 and live[index] == min(live[index - 1 : index + 2])
    ]


def gather(work: Workspace, step: Step, shard: range) -> Moments | None:
    """Return the layer's moments over one shard of the rows."""
    layer, original = step.layer, work.network.open()
    paths = [SCRATCH.get() / f"ndspark-{step.run}-{shard.start}-{cut}" for cut in step.cuts]
    saved = max((index for index, path in enumerate(paths) if path.exists()), default=-1)
    start = step.cuts[saved] if saved >= 0 else 0
    changed = original.edited(*(edit.open() for last, edit in step.edits if last >= start))
    advances = [
        (Part(original, original.live(cut)), Part(changed, original.live(cut)))
        for cut in step.cuts[saved + 1 :]
    ]
    targets = [layer.target] if layer.target and step.edits else []
    wanted, now = Part(original, targets), Part(changed, statistics.sources(layer) + targets)
    per_row = math.ceil(max(16384, _PATCHES * layer.width) / min(work.sizes.fit, 2048))
    seed = [work.seed, 3, layer.position, shard.start]
    collector = statistics.Collector(original, layer, per_row, seed)
    with ExitStack() as stack:
        states = _read(paths[saved]) if saved >= 0 else None
        if advances:
            scratch = stack.enter_context(files.beside(paths[-1]))
            output = stack.enter_context(scratch.open("wb"))
        for batch in (batch for index in shard for batch in work.chunks[index].open()):
            old, new = next(states) if states else (batch.feeds, batch.feeds)
            for advance_old, advance_new in advances:
                old, new = advance_old(old), advance_new(new)
            if advances:
                pickle.dump((old, new), output, protocol=5)
            collector.add(now(new), batch.mask, next(iter(wanted(old).values()), None))
        if advances:
            output.close()
            scratch.replace(paths[-1])
    for path in paths if step.final else paths[:-1]:
        path.unlink(missing_ok=True)
    return collector.result()


def _read(path: Path) -> Iterator[State]:
    with path.open("rb") as file:
        while True:
            yield pickle.load(file)
