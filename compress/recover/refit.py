"""Fit layers in order, each on the inputs that the layers before it now give.

A step is one tree aggregation: tasks gather its statistics shard by shard, and another solves each
layer. An executor saves its shards' activations on the way. If the next task lands elsewhere, it
computes them again by the same steps, so the result does not depend on where tasks run.
"""

import functools
import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.analysis import shards
from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.moments import Moments, merge_moments
from ndspark.compress.analysis.moments_collector import MomentsCollector
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.execution.spill_file import ActivationSpillFile
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.editor import Edit, apply_edits, set_constants
from ndspark.compress.graph.layers import MAX_COVARIANCE_WIDTH, Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep

Solver = Callable[[Network, Layer, Moments | None, Influence | None], Edit]
_State = tuple[Tensors, Tensors, np.ndarray]  # of the original and the new network, and the mask

_PATCHES = 48  # sampled for each dimension of a patch
_SHARDS = 2  # at least
_MACS_PER_VALUE = 150  # saving and reading a value takes as long as this many


@dataclass(frozen=True)
class Fit:
    """A layer to fit. Its outputs are these `channels` of the original's, or else all."""

    layer: Layer
    solver: Solver
    influence: Influence | None
    channels: np.ndarray | None = None


@dataclass(frozen=True)
class _Save:
    """The tensors to keep of the original network, and of the new one."""

    step: int
    old: Sequence[str]
    new: Sequence[str]


@dataclass(frozen=True)
class _Step:
    workspace: Workspace
    run: str
    network: Broadcast[Network]
    fits: Broadcast[Sequence[Fit]]
    own: range  # among the fits
    saves: Sequence[_Save]  # up to this step
    edits: Sequence[tuple[set[str], Broadcast[list[Edit]]]]  # each with the tensors that it changes
    drifts: bool
    final: bool


def dense(network: Network, layer: Layer, moments: Moments | None, _: Influence | None) -> Edit:
    """Refit a layer that keeps its shape."""
    if moments is None:
        return functools.partial(set_constants, {})
    flat = layer.read_weight(network).reshape(layer.groups, layer.outputs, -1)
    start = (
        np.tile(np.eye(layer.outputs, dtype="f4"), (layer.groups, 1, 1)) if layer.is_wide else flat
    )
    fitted = moments.refit_weight(start, bool(layer.bias))[0]
    weight = {layer.weight: layer.to_stored_layout(fitted @ flat if layer.is_wide else fitted)}
    shifted = layer.shifted_bias(network, moments.bias_shift(start - fitted))
    return functools.partial(set_constants, weight | shifted)


def can_refit(layer: Layer) -> bool:
    """Say whether a layer can correct for those before it, at a small cost."""
    depthwise = layer.groups > 1 and layer.inputs < 8
    return (
        bool(layer.refit_target)
        and not depthwise
        and min(layer.patch_size, layer.outputs) <= MAX_COVARIANCE_WIDTH
    )


def refit(
    original: Network,
    network: Network,
    fits: Sequence[Fit],
    workspace: Workspace,
    costs: Costs | None,
    runner: TaskRunner,
    progress: Progress,
) -> Network:
    """Fit these layers of `network`, which may already be cut, toward the `original`."""
    if not fits or not workspace.rows.count or costs is None:
        return apply_edits(network, *(f.solver(network, f.layer, None, f.influence) for f in fits))
    steps, run = _steps(network, fits), uuid.uuid4().hex
    saves, cut = _saves(original, network, steps, costs), network is not original
    edits, sent = list[Edit](), list[tuple[set[str], Broadcast[list[Edit]]]]()
    with runner.broadcast_scope():
        given = (
            workspace,
            run,
            runner.broadcast(network) if cut else workspace.network,
            runner.broadcast(fits),
        )
        for index, group in enumerate(steps):
            progress("Fitting", len(edits), len(fits))
            own, final = range(len(edits), len(edits) + len(group)), group is steps[-1]
            reached = [save for save in saves if save.step <= index]
            step = _Step(*given, own, reached, tuple(sent), cut or index > 0, final)
            tree = TreeAggregation(
                len(_shards(workspace)), functools.partial(gather, step), merge_moments
            )
            solves = [ResultTask([at], functools.partial(_solve, step, at)) for at in own]
            edits += runner.tree_aggregate(tree, solves)
            if not final:
                results = {use.result for fit in group for use in fit.layer.uses}
                changed = results | {
                    fit.layer.refit_target for fit in group if fit.layer.refit_target
                }
                sent.append((changed, runner.broadcast(edits[-len(group) :])))
    progress("Fitting", len(fits), len(fits))
    return apply_edits(network, *edits)


def _steps(network: Network, fits: Sequence[Fit]) -> list[list[Fit]]:
    """Layers that read one tensor, as queries, keys and values do, share a step."""
    steps: list[list[Fit]] = []
    for fit in fits:
        layer, last = fit.layer, steps[-1] if steps else []
        results = [one.layer.uses[0].result for one in last]
        if (
            last
            and layer.sources == last[0].layer.sources
            and (layer.refit_target not in network.downstream(results))
        ):
            last.append(fit)
        else:
            steps.append([fit])
    return steps


def _saves(
    original: Network, network: Network, steps: Sequence[Sequence[Fit]], costs: Costs
) -> list[_Save]:
    """Save activations wherever that is quicker than computing them again."""
    targets = [[fit.layer.refit_target for fit in step if fit.layer.refit_target] for step in steps]
    firsts = [[step[0].layer.uses[0].source] for step in steps]
    read = [
        [*(name for fit in step for name in fit.layer.sources), *own]
        for step, own in zip(steps, targets, strict=True)
    ]
    old, new = tensors_to_keep(original, targets, targets), tensors_to_keep(network, firsts, read)
    saves, known = [], list[str]()
    for index in range(len(steps) - 1):
        nodes = original.nodes_between(known, old[index])
        macs = sum(costs.node_macs.get(node.output[0], 0) for node in nodes)
        if 2 * macs > _MACS_PER_VALUE * costs.count_values([*old[index], *new[index]]):
            saves.append(_Save(index, old[index], new[index]))
            known = old[index]
    return saves


def _shards(workspace: Workspace) -> list[shards.Shard]:
    return shards.make_shards(workspace, workspace.rows.count, _SHARDS)


def _solve(step: _Step, at: int, totals: Mapping[int, Moments | None]) -> Edit:
    fit = step.fits.open()[at]
    return fit.solver(step.network.open(), fit.layer, totals[at], fit.influence)


def gather(step: _Step, numbers: range) -> Iterator[tuple[int, int, Moments | None]]:
    """Yield the moments of each of the step's layers over each of these shards."""
    workspace, start, fits = (
        step.workspace,
        step.network.open(),
        {n: step.fits.open()[n] for n in step.own},
    )
    targets = [
        fit.layer.refit_target for fit in fits.values() if fit.layer.refit_target and step.drifts
    ]
    read = [*(name for fit in fits.values() for name in fit.layer.sources), *targets]
    wanted, now = PartialSession(workspace.network.open(), targets), None
    for number, states in _states(step, numbers):
        now = now or PartialSession(
            _changed(step, step.saves[-1].new if step.saves else (), read), read
        )
        collectors = {
            at: MomentsCollector(
                start,
                fit.layer,
                math.ceil(
                    max(16384, _PATCHES * fit.layer.patch_size)
                    / min(workspace.row_counts.fit, 2048)
                ),
                [workspace.seed, 3, fit.layer.position, number],
                fit.influence.position_weighting if fit.influence else None,
            )
            for at, fit in fits.items()
        }
        for old, new, mask in states:
            old, new = wanted(old), now(new)
            for at, fit in fits.items():
                target = old.get(fit.layer.refit_target or "")
                if target is not None and fit.channels is not None:
                    target = target.take(fit.channels, axis=1 if fit.layer.kind == "conv" else -1)
                collectors[at].add(new, mask, target)
        yield from ((number, at, collector.result()) for at, collector in collectors.items())


def _changed(step: _Step, have: Sequence[str], want: Sequence[str]) -> Network:
    """Return the network with those edits that lie between these tensors."""
    start = step.network.open()
    made = {name for node in start.nodes_between(have, want) for name in node.output}
    return apply_edits(
        start, *(e for names, sent in step.edits if names & made for e in sent.open())
    )


def _states(step: _Step, numbers: range) -> Iterator[tuple[int, Iterable[_State]]]:
    """Yield each shard's activations at the last save, going on from the latest that it has here.

    All the shards pass one save before the next, so only one part of each network is open.
    """
    saves, every = step.saves, _shards(step.workspace)
    tapes = {
        n: [ActivationSpillFile(f"{step.run}-{n}-{save.step}") for save in saves] for n in numbers
    }
    done = {
        n: max((at + 1 for at, t in enumerate(tapes[n]) if t.exists()), default=0) for n in tapes
    }
    fed = shards.read_shards(every, [number for number in numbers if not done[number]])

    def latest(number: int) -> Iterable[_State]:
        if done[number]:
            return tapes[number][done[number] - 1]
        return ((batch.feeds, batch.feeds, batch.mask) for batch in next(fed)[1])

    @functools.lru_cache(maxsize=1)
    def parts(at: int) -> tuple[PartialSession, PartialSession]:
        changed = _changed(step, saves[at - 1].new if at else (), saves[at].new)
        return PartialSession(step.workspace.network.open(), saves[at].old), PartialSession(
            changed, saves[at].new
        )

    def advance(number: int) -> Iterator[_State]:
        (before, after), own = parts(at := done[number]), tapes[number]
        with own[at].writing() as record:
            for old, new, mask in latest(number):
                record(state := (before(old), after(new), mask))
                yield state
        for tape in own[:at]:
            tape.delete()
        done[number] += 1

    for at in range(len(saves) - 1):
        for number in (number for number in numbers if done[number] == at):
            deque(advance(number), maxlen=0)
    for number in numbers:
        yield number, advance(number) if done[number] < len(saves) else latest(number)
        if step.final and saves:
            tapes[number][-1].delete()
