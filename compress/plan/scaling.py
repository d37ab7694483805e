"""Turn what a technique says of tensors that shrink into footprints that a budget can price.

A node's work shrinks as its most shrunken tensor does. That is linear in the tokens for a layer,
and quadratic for attention, whose scores have two axes of tokens. The nodes that belong to no
layer and no site's passage, such as normalisations, are gathered into passages of their own.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.costs import Costs, MeanCosts
from ndspark.compress.graph.footprint import (
    Candidate,
    Change,
    Footprint,
    Overhead,
    Passage,
    Site,
)
from ndspark.compress.graph.network import NetworkNode
from ndspark.compress.techniques.base import WorkingModel
from ndspark.compress.techniques.positions import PositionTechnique

_FUSED_INTO_LAYERS = ("Add", "Relu", "Clip")


class ScalingSite(NamedTuple):
    """A site that changes positions, with the candidates to price."""

    site: Site
    technique: PositionTechnique
    candidates: Sequence[Candidate]


class _Effect(NamedTuple):
    """What a candidate does to a row, on average."""

    shares: np.ndarray  # of each node's work
    overhead: Overhead | None


def overhead_piece(site: Site) -> str:
    """Name the piece that stands for the nodes that a site adds."""
    return f"the nodes added by {site.technique} at {site.name}"


def scaling_footprints(
    working: WorkingModel,
    sites: Sequence[ScalingSite],
    passages: Sequence[Passage],
    costs: MeanCosts,
) -> tuple[dict[tuple[Site, Candidate], Footprint], list[Passage]]:
    """Return each candidate's footprint, and the passages that they name besides `passages`."""
    work = _NodeWork(working, costs)
    effects = {
        (site, candidate): work.effect(technique, site, candidate)
        for site, technique, candidates in sites
        for candidate in candidates
    }
    layers = [layer for layer in working.layers if not layer.skip_reason]
    pieces = {layer.name: tuple(use.result for use in layer.uses) for layer in layers}
    priced = _with_fused_nodes(working, {name for names in pieces.values() for name in names})
    priced.update(name for passage in passages for name in passage.results)
    other_passages = _group_by_sites(work.results, priced, effects)
    pieces |= {passage.name: passage.results for passage in (*passages, *other_passages)}
    for (site, _), effect in effects.items():
        if effect.overhead is not None:
            pieces[overhead_piece(site)] = (effect.overhead.follows,)

    weights = np.array([work.weights(results) for results in pieces.values()])
    footprints: dict[tuple[Site, Candidate], Footprint] = {}
    for (site, candidate), (shares, overhead) in effects.items():
        saved = (weights @ (1 - shares)).tolist()
        footprint = {
            name: Change(positions=1 - part)
            for name, part in zip(pieces, saved, strict=True)
            if part
        }
        if overhead is not None:
            footprint[overhead_piece(site)] = Change(overhead=overhead)
        footprints[site, candidate] = footprint
    return footprints, other_passages


class _NodeWork:
    """The work of the nodes that depend on the inputs, on rows of each length."""

    def __init__(self, working: WorkingModel, costs: MeanCosts) -> None:
        network, shapes = working.network, costs.by_length[0].shapes
        self._costs = costs
        self._nodes = [
            node
            for node in network.nodes
            if node.output[0] in network.activations
            and node.op_type != "Shape"
            and all(name in shapes for name in (node.output[0], *node.reads))
        ]
        self.results = [node.output[0] for node in self._nodes]
        self._indices = {name: index for index, name in enumerate(self.results)}
        self._macs = np.array([costs.node_macs(name) for name in self.results])
        # By length and by node, this is the part that such rows have in the node's work.
        parts = np.array(costs.weights)[:, None] * [
            [_work(one, name) for name in self.results] for one in costs.by_length
        ]
        self._values = parts.sum(axis=0)
        self._parts = parts / self._values

    def effect(self, technique: PositionTechnique, site: Site, candidate: Candidate) -> _Effect:
        by_length = [
            technique.positions(site, candidate, one.shapes) for one in self._costs.by_length
        ]
        shares = [[_node_share(node, one.shares) for node in self._nodes] for one in by_length]
        overheads = [
            (weight, one.overhead)
            for weight, one in zip(self._costs.weights, by_length, strict=True)
            if one.overhead is not None
        ]
        overhead = None
        if overheads:
            overhead = Overhead(
                overheads[0][1].follows,
                macs=sum(weight * one.macs for weight, one in overheads),
                values=sum(weight * one.values for weight, one in overheads),
            )
        return _Effect(1 - (self._parts * (1 - np.array(shares))).sum(axis=0), overhead)

    def weights(self, results: Sequence[str]) -> np.ndarray:
        """Return each node's part in a piece's work: in its MACs, or if it has none, its values."""
        indices = [self._indices[name] for name in results if name in self._indices]
        weights = np.zeros(len(self.results))
        weights[indices] = (self._macs if self._macs[indices].any() else self._values)[indices]
        return weights / (weights.sum() or 1)


def _work(costs: Costs, result: str) -> int:
    return costs.node_macs.get(result) or max(costs.count_values([result]), 1)


def _node_share(node: NetworkNode, shares: Mapping[str, float]) -> float:
    if node.op_type == "Attention":  # Its scores, of queries by keys, are no tensor of the graph.
        return math.prod(shares.get(name, 1.0) for name in node.input[:2])
    return min(shares.get(name, 1.0) for name in (node.output[0], *node.input))


def _with_fused_nodes(working: WorkingModel, layer_results: set[str]) -> set[str]:
    """Add the biases, residual sums and activations that take almost no time after a layer."""
    results = set(layer_results)
    for node in working.network.nodes:
        if node.op_type in _FUSED_INTO_LAYERS and not results.isdisjoint(node.input):
            results.add(node.output[0])
    return results


def _group_by_sites(
    results: Sequence[str], priced: set[str], effects: Mapping[tuple[Site, Candidate], _Effect]
) -> list[Passage]:
    """Make a passage of all the nodes that the same sites shrink, unless they are `priced`."""
    is_shrunk: dict[Site, np.ndarray] = {}
    for (site, _), effect in effects.items():
        is_shrunk[site] = is_shrunk.get(site, False) | (effect.shares < 1)
    groups: dict[tuple[bool, ...], list[str]] = {}
    for index, name in enumerate(results):
        sites = tuple(bool(nodes[index]) for nodes in is_shrunk.values())
        if any(sites) and name not in priced:
            groups.setdefault(sites, []).append(name)
    return [Passage(f"the nodes from {names[0]}", tuple(names), 0) for names in groups.values()]
