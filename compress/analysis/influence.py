"""Find how much each direction of a layer's output matters, from back-propagated probes."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from ndspark.compress.analysis import shards
from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.gradients import Backward
from ndspark.compress.analysis.shards import Shard
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data.rows import Sample
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph import branching, patches
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.partial import PartialSession

_MAX_OUTPUTS = 2048  # a wider layer gets a weight for each output, and none for pairs
_TASK_VALUES = 2**25  # the covariances that one task holds
_FINISH_VALUES = 2**22  # and those that one adds up
_SHARDS = 16  # at least
_DAMPING = 0.05
_EVENNESS = 0.7  # at 1 all rows count alike. At 0 a classifier's few doubtful rows decide alone
_MOST_TOGETHER = 0.5  # rows are far fewer than positions, so their means are less certain


@dataclass(frozen=True)
class PositionWeighting:
    """How errors at a row's positions add up.

    They cost what each costs alone, the `first` token's that many times as much, and for the
    share `together`, what their sum costs: a model that pools forgives errors that cancel.
    """

    together: float = 0.0
    first: float = 1.0


@dataclass(frozen=True)
class Influence:
    """An error `e` at each position is expected to cost `scale * e' matrix e`.

    If the errors are those of a changed weight, on patches weighed by `emphasis`, it costs `gain`
    times as much.
    """

    matrix: np.ndarray  # (groups, outputs, outputs), or only its diagonal: (groups, outputs)
    scale: float
    pooling_gain: float
    position_weighting: PositionWeighting

    @property
    def diagonal(self) -> np.ndarray:
        return self.matrix if self.matrix.ndim == 2 else np.einsum("gii->gi", self.matrix)

    @functools.cached_property
    def _root(self) -> np.ndarray:
        return np.linalg.cholesky(self.matrix)

    def to_loss_basis(self, rows: np.ndarray) -> np.ndarray:
        """Change the outputs of `(groups, outputs, n)` to ones whose squares add up to the cost."""
        if self.matrix.ndim == 2:
            return np.sqrt(self.matrix)[..., None] * rows
        return self._root.mT @ rows

    def from_loss_basis(self, rows: np.ndarray) -> np.ndarray:
        if self.matrix.ndim == 2:
            return rows / np.sqrt(self.matrix)[..., None]
        solve = functools.partial(scipy.linalg.solve_triangular, lower=True, trans=1)
        return np.stack([solve(*pair) for pair in zip(self._root, rows, strict=True)])

    def select_outputs(self, outputs: np.ndarray) -> "Influence":
        """Return the influence of some outputs of a layer with one group."""
        matrix = self.matrix[:, outputs]
        return replace(self, matrix=matrix if matrix.ndim == 2 else matrix[:, :, outputs])

    def arrays(self) -> dict[str, np.ndarray]:
        numbers = [
            self.scale,
            self.pooling_gain,
            self.position_weighting.together,
            self.position_weighting.first,
        ]
        return {"matrix": self.matrix, "numbers": np.array(numbers)}

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Influence":
        scale, gain, *position_weighting = arrays["numbers"].tolist()
        return cls(arrays["matrix"], scale, gain, PositionWeighting(*position_weighting))


Sums = tuple[np.ndarray, np.ndarray]  # of products of slopes, and of the figures in `_sums`


def _as_run(network: Network, rows: Sample) -> Network:
    """No gradient passes an `If`, so take the branches that the rows' inputs choose."""
    return (
        branching.inline_taken_branches(network, next(rows.batches(1)).feeds)
        if network.captured_activations
        else network
    )


def operators_without_gradient(
    network: Network, layers: Sequence[Layer], workspace: Workspace
) -> list[str]:
    """Name the operators that have no gradient rule, and so hide some of these layers."""
    results = [use.result for layer in layers for use in layer.uses]
    network = _as_run(network, workspace.rows)
    return Backward(network, results, [term.tensor for term in workspace.scored_tensors]).blocked


def measure_influences(
    workspace: Workspace,
    layers: Sequence[Layer],
    runner: TaskRunner,
    cache: MeasurementCache,
    *,
    full_matrices: bool,
) -> dict[str, Influence]:
    """Return the influence of each layer that a gradient reaches. `pairs` is for refitting."""
    found, widest = {}, _MAX_OUTPUTS * full_matrices
    for group in _groups(layers, widest, _TASK_VALUES):
        names = {
            layer.name: cache.entry_name("influence", ".npz", full_matrices, layer.name)
            for layer in group
        }
        saved = {layer: cache.get(name) for layer, name in names.items()}
        if any(arrays is None for arrays in saved.values()):
            cut = shards.make_shards(
                workspace, workspace.row_counts.influence // (1 if full_matrices else 4), _SHARDS
            )
            tree = TreeAggregation(
                len(cut), functools.partial(_probe, workspace, group, cut, widest), _added
            )
            some = ([x.name for x in part] for part in _groups(group, widest, _FINISH_VALUES))
            made = ChainMap(
                *runner.tree_aggregate(tree, [ResultTask(own, _influences) for own in some])
            )
            for layer, name in names.items():
                saved[layer] = made.get(layer, {})
                cache.put(name, saved[layer])
        found.update({name: Influence.of_arrays(a) for name, a in saved.items() if a})
    return found


def _groups(layers: Iterable[Layer], widest: int, most: int) -> list[list[Layer]]:
    """One backward pass serves all the layers whose covariances fit in memory."""
    groups: list[list[Layer]] = []
    room = 0
    for layer in layers:
        size = layer.groups * layer.outputs ** (2 if layer.outputs <= widest else 1)
        if size > room:
            groups.append([])
            room = most
        groups[-1].append(layer)
        room -= size
    return groups


def _added(total: Sums | None, more: Sums) -> Sums:
    for sums, part in zip(total or (), more, strict=False):
        sums += part
    return total or more


def _probe(
    workspace: Workspace, layers: Sequence[Layer], cut: Sequence[Shard], widest: int, numbers: range
) -> Iterator[tuple[int, str, Sums | None]]:
    network = _as_run(workspace.network.open(), workspace.rows)
    owners = {use.result: layer for layer in layers for use in layer.uses if not use.flipped}
    backward = Backward(network, owners, [term.tensor for term in workspace.scored_tensors])
    forward = PartialSession(network, backward.needs)
    for number, batches in shards.read_shards(cut, numbers) if backward.wanted else ():
        random, totals = np.random.default_rng([workspace.seed, 1, number]), dict[str, Sums]()
        for batch in batches:
            values = forward(batch.feeds)
            probes = {
                term.tensor: term.probe(values, batch.mask, random)
                for term in workspace.scored_tensors
            }
            with np.errstate(all="ignore"):
                for name, slope in backward(values, probes):
                    layer = owners[name]
                    more = _sums(layer, slope, batch.mask, layer.outputs <= widest)
                    totals[layer.name] = _added(totals.get(layer.name), more)
            del values  # or the next batch's activations would lie beside them
        yield from ((number, layer.name, totals.pop(layer.name, None)) for layer in layers)


def _influences(totals: Mapping[str, Sums | None]) -> dict[str, dict[str, np.ndarray]]:
    found = {name: _influence(*sums) for name, sums in totals.items() if sums}
    return {name: influence.arrays() for name, influence in found.items() if influence}


def _sums(layer: Layer, slope: np.ndarray, mask: np.ndarray, full_matrices: bool) -> Sums:
    moved = patches.channels_last(layer, slope)
    real = patches.unpadded_positions(moved.shape[:-1], mask)
    moved = np.where(real[..., None], moved, 0) if not real.all() else moved
    count, energies = mask.reshape(len(mask), -1).any(axis=1).sum(), np.vecdot(moved, moved)
    each = energies.sum(axis=tuple(range(1, energies.ndim)), keepdims=True, dtype=float)
    evened = moved * (np.maximum(each, 1e-30) ** (-_EVENNESS / 2)).astype(np.float32)[..., None]
    rows = evened.reshape(-1, layer.groups, layer.outputs).swapaxes(0, 1)
    products = rows.mT @ rows if full_matrices else np.einsum("gni,gni->gi", rows, rows)
    summed = first = energies.sum()
    if len(moved) == len(mask) and moved.ndim > 2:
        summed = (moved.sum(axis=tuple(range(1, moved.ndim - 1))) ** 2).sum()
    tokens = len(moved) == len(mask) and moved.ndim == 3 and layer.kind == "matrix"
    first = energies[:, :1].sum() if tokens else first * count / max(real.sum(), 1)
    return products, np.array([count, real.sum(), energies.sum(), summed, first], np.float64)


def _influence(products: np.ndarray, figures: np.ndarray) -> Influence | None:
    rows, count, energy, summed, first = figures.tolist()
    width, positions = products.shape[1], count / rows
    diagonal = products if products.ndim == 2 else np.einsum("gii->gi", products)  # a view
    typical = diagonal.mean(axis=1, keepdims=True)
    if not (np.isfinite(products).all() and typical.all()):
        return None
    products /= typical if products.ndim == 2 else typical[..., None]
    diagonal += np.float32(_DAMPING + 0.5 * width / count * (products.ndim > 2))
    together, ratio = 0.0, 1.0
    if positions > 1.5:
        together = float(np.clip((summed / energy - 1) / (positions - 1), 0, _MOST_TOGETHER))
        ratio = float(np.clip(first * (positions - 1) / max(energy - first, 1e-30), 1, positions))
    gain = 1 + together * (positions - 1)
    return Influence(
        products, energy / diagonal.size / rows / 2, gain, PositionWeighting(together, ratio)
    )
