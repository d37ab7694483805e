"""Correct the estimates of layers that feed an attention, by running just that attention.

An influence is a slope, and a saturated softmax has next to none. So a deep cut of the queries or
the keys looks free, though it makes the tokens attend elsewhere. Its errors also work together, by
flattening every token's attention at once. Estimates there can be forty times too low.

To run the rest of a heavy network for each candidate would take too long. But the layers that read
the attention's result have estimates that hold. So a few rows are run as far as those *readers*,
and the true error in their outputs is priced by their influence.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.score import WORST_SCORE
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.footprint import Site
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import SHAPE_OPERATORS, Network, Tensors
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep

_ATTENDING_OPERATORS = {"Softmax", "Attention"}
_POSITIONS = 1024  # Candidates are run on rows that have about so many positions in all.

Examples = Sequence[tuple[Tensors, np.ndarray]]  # some activations and the mask, for a few batches


@dataclass(frozen=True)
class AttentionPath:
    """The part of a network from a layer, through an attention, to the layers that read that."""

    layer: Layer
    readers: Sequence[Layer]
    inputs: Sequence[str]  # the activations from which the part can be run

    @property
    def ends(self) -> list[str]:
        return [reader.uses[0].result for reader in self.readers]


def find_attention_paths(
    network: Network,
    workspace: Workspace,
    sites: Sequence[Site],
    layers: Sequence[Layer],
) -> dict[tuple[str, str], AttentionPath]:
    """Return the path of each site whose one layer feeds an attention, by technique and name."""
    if not workspace.has_rows:
        return {}
    by_result = {use.result: layer for layer in layers for use in layer.uses}
    paths = {}
    for site in sites:
        layer = site.layers[0]
        if len(site.layers) > 1 or len(layer.uses) > 1 or layer.kind == "table":
            continue
        readers = _readers_after_attention(network, layer, by_result, workspace.scored_names)
        if readers and all(len(one.uses) == 1 and not one.skip_reason for one in readers):
            ends = [reader.uses[0].result for reader in readers]
            inputs = _inputs_between(network, layer.sources, ends, unchanged=layer.sources)
            paths[site.technique, site.name] = AttentionPath(layer, readers, inputs)
    return paths


def _readers_after_attention(
    network: Network, layer: Layer, by_result: Mapping[str, Layer], scored: Sequence[str]
) -> list[Layer]:
    """Return the next layers, if this one reaches the score only through an attention and them."""
    before, after = {layer.uses[0].result}, set[str]()  # tensors on either side of an attention
    readers = []
    for node in network.nodes[layer.position + 1 :]:
        reads_after = not after.isdisjoint(node.reads)
        if node.op_type in SHAPE_OPERATORS or (before.isdisjoint(node.reads) and not reads_after):
            continue
        if node.output[0] in by_result:
            if not reads_after:
                return []
            readers.append(by_result[node.output[0]])
        elif reads_after or node.op_type in _ATTENDING_OPERATORS:
            after.update(node.output)
        else:
            before.update(node.output)
    return readers if (before | after).isdisjoint(scored) else []


def _inputs_between(
    network: Network, starts: Sequence[str], ends: Sequence[str], unchanged: Sequence[str]
) -> list[str]:
    """Name the activations that the nodes from `starts` to `ends` read, and do not compute."""
    affected = network.downstream(starts).difference(unchanged)
    unaffected = [name for name in network.activations if name not in affected]
    return tensors_to_keep(network, [unaffected, ends], [(), ()])[0]


def run_examples(workspace: Workspace, paths: Sequence[AttentionPath], costs: Costs) -> Examples:
    """Return the inputs of all the paths, on the last of the rows to fit on. It is a task."""
    positions_per_row = max(costs.count_positions(path.layer) for path in paths)
    rows = workspace.rows.last(
        math.ceil(_POSITIONS / positions_per_row), workspace.row_counts.chunk
    )
    inputs = [name for path in paths for name in path.inputs]
    session = PartialSession(workspace.network.open(), inputs)
    return [(session(batch.feeds), batch.mask) for batch in rows.batches()]


class AttentionScorer:
    """Estimates the score of networks that differ from the working model in one path's layer."""

    def __init__(
        self,
        network: Network,
        path: AttentionPath,
        examples: Examples,
        influences: Mapping[str, Influence],
    ) -> None:
        self._path = path
        self._influences = influences
        # What the layer does not affect, such as the keys beside its queries, is computed once.
        unaffected = _inputs_between(network, [path.layer.uses[0].result], path.ends, unchanged=())
        session = PartialSession(network, [*unaffected, *path.ends])
        self._batches = []
        for tensors, mask in examples:
            values = session({name: tensors[name] for name in path.inputs})
            self._batches.append(({name: values[name] for name in unaffected}, values, mask))

    def __call__(self, changed: Network) -> float:
        session = PartialSession(changed, self._path.ends)
        losses, weights = [], []
        for unaffected, original, mask in self._batches:
            losses.append(self._loss(original, session(unaffected), mask))
            weights.append(mask.sum() + 1e-9)  # The weights must not all be zero.
        loss = float(np.average(losses, weights=weights))
        return min(loss, WORST_SCORE) if math.isfinite(loss) else WORST_SCORE

    def _loss(self, original: Tensors, changed: Tensors, mask: np.ndarray) -> float:
        loss = 0.0
        for reader, end in zip(self._path.readers, self._path.ends, strict=True):
            with np.errstate(invalid="ignore", over="ignore"):
                error = changed[end].astype(np.float32) - original[end]
                loss += self._influences[reader.name].loss_of(reader, error, mask)
        return loss
