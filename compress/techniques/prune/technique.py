"""Make sites of the graph's tied units, and cut the chosen ones out."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndspark.compress.analysis.moments import Moments
from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.graph import structure
from ndspark.compress.graph.editor import Edit, set_constants
from ndspark.compress.graph.footprint import (
    Candidate,
    Change,
    Footprint,
    Passage,
    Site,
    Skipped,
    combine_changes,
)
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import MAX_COVARIANCE_WIDTH, Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.probing import shapes_by_tensor
from ndspark.compress.recover.refit import can_refit
from ndspark.compress.techniques.base import Option, Pick, Technique, WorkingModel
from ndspark.compress.techniques.prune import ranking

_RUNGS = (0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0.0)  # shares of the units


@dataclass(frozen=True)
class _Tied:
    """A site's units. Its layers are their readers, in the order of `reads`."""

    units: structure.UnitGroup
    reads: tuple[np.ndarray, ...]  # each reader's input channels: (units, n)
    losing: Mapping[str, Change]  # what each layer loses with one unit
    branch: structure.ResidualBranch | None = None  # one that goes with the last unit
    branch_layers: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return min(link.positions.shape[1] for link in self.units.writers or self.units.readers)


class Prune(Technique):
    """A candidate is the number of units that stay. With none, a residual branch goes."""

    name = "prune"

    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]:
        model, shapes = working.network.model, shapes_by_tensor(working.probes)
        found, refused = structure.find_units(model, shapes)
        branches = {branch.result: branch for branch in structure.find_branches(model, shapes)}
        sites, left = [], list(refused)
        for units in found:
            site = self._site(working, units, branches)
            if isinstance(site, str):
                left.append(Skipped(units.name, units.kind, site))
            else:
                sites.append(site)
        return sites, left

    def _site(
        self,
        working: WorkingModel,
        units: structure.UnitGroup,
        branches: Mapping[str, structure.ResidualBranch],
    ) -> Site | str:
        """Return the site, or the reason why these units must stay."""
        network, by_result = working.network, {u.result: x for x in working.layers for u in x.uses}
        owners = {name: x for x in working.layers for name in (x.weight, x.bias) if name}
        links = [by_result.get(link.result) for link in (*units.readers, *units.writers)]
        for layer in (*links, *(owners[c[0]] for c in units.constants if c[0] in owners)):
            if layer is None or layer.name in working.fixed:
                why = working.fixed[layer.name] if layer else "it is of another kind"
                return f"a layer of theirs must stay: {why}"
        readers = sorted(units.readers, key=lambda link: by_result[link.result].position)
        layers = tuple(by_result[link.result] for link in readers)
        if any(layer.is_wide for layer in layers):
            return f"a layer that reads them has more than {MAX_COVARIANCE_WIDTH} inputs"
        if len(set(layers)) < len(layers) or not all(
            can_refit(x) and x.groups == 1 for x in layers
        ):
            return "a layer that reads them is shared, scaled or grouped, and cannot be refitted"
        if not layers or units.count < 2:
            return "there is only one, or nothing reads them"
        losing, others = _losing(network, units, working.layers)
        tied = _Tied(units, tuple(link.positions for link in readers), losing)
        if (branch := branches.get(layers[0].refit_target or "")) and not layers[1:]:
            inside = [by_result.get(result) for result in branch.layers]
            if all(x and x.name not in working.fixed for x in inside) and _ends(
                network, layers[0], branch
            ):
                names = tuple(layer.name for layer in inside if layer)
                tied = replace(tied, branch=branch, branch_layers=names)
        name, results = f"{units.kind} of {units.name}", [link.result for link in units.writers]
        moved = network.downstream(results)
        nodes = network.nodes_between(results, [link.source for link in readers])
        made = tuple(
            n.output[0] for n in nodes if n.output[0] in moved and n.output[0] not in by_result
        )
        return Site(self.name, name, layers, passage=Passage(name, made, others), detail=tied)

    def offer(self, site: Site, evidence: Evidence) -> Offer:
        assert evidence.statistics
        tied, network = site.detail, evidence.network
        moments = [evidence.statistics.moments[layer.name] for layer in site.layers]
        if None in moments:  # no row reaches a reader
            return Offer({})
        readers = []
        for layer, seen, channels in zip(site.layers, moments, tied.reads, strict=True):
            assert seen
            weight = layer.read_weight(network).reshape(1, layer.outputs, -1)
            if influence := evidence.influences.get(layer.name):
                weight = (
                    influence.to_loss_basis(weight)
                    * np.float32(influence.scale * influence.pooling_gain) ** 0.5
                )
            covariance = seen.covariance(bool(layer.bias))[0]
            readers.append(ranking.Reader(weight[0], covariance, _columns(layer, channels)))
        sizes = self._sizes(site)
        order, losses = ranking.rank(readers, tied.units.count, sizes)
        facts: dict[str, Any] = {"order": order}
        if tied.branch and moments[0]:
            facts["mean"] = _mean_result(network, site.layers[0], moments[0]).tolist()
        shares = np.array(sizes) / tied.units.count
        rungs = {sizes[np.abs(shares - share).argmin()] for share in _RUNGS}
        return Offer(
            {
                (size,): loss + 1e-12 * step
                for step, (size, loss) in enumerate(zip(sizes, losses, strict=True), 1)
            },
            {
                (size,): functools.partial(
                    _zeroed, network, site, moments, order[: len(order) - size]
                )
                for size in sorted(rungs, reverse=True)
            },
            facts,
        )

    def _sizes(self, site: Site) -> list[int]:
        tied, is_convolution = site.detail, site.layers[0].kind == "conv"
        sizes = ranking.sizes_below(tied.units.count, tied.width, is_convolution)
        return sizes + [0] * bool(tied.branch)

    def smallest(self, site: Site) -> list[Candidate]:
        return [(size,) for size in self._sizes(site)[-2:]]

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        def suits(channels: int) -> bool:
            return not self.asked.aligned or channels % 16 == 0 or channels == 8

        found = super().options(site, curve, working)
        heads = site.detail.units.kind == "heads"
        return [
            o
            for o in found
            if heads or not o.candidate or suits(o.candidate[0] * site.detail.width)
        ]

    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        tied, (size,) = site.detail, candidate
        found = {site.name: Change(share=size / tied.units.count)}
        if not size:
            return found | dict.fromkeys(tied.branch_layers, Change(share=0.0))
        gone = tied.units.count - size
        for name, one in tied.losing.items():
            found[name] = Change(
                one.inputs * gone, one.outputs * gone, share=1 - (1 - one.share) * gone
            )
        return found

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        units, (size,) = site.detail.units, candidate
        choice = f"{size} of {units.count} {units.kind}" if size else "its branch is removed"
        return {"choice": choice}

    def reshape(
        self, network: Network, picks: Sequence[Pick]
    ) -> tuple[Network, Mapping[str, np.ndarray]]:
        model, keep = network.model.clone(), {}
        for site, (size,), facts in picks:
            if size:
                keep[site.detail.units] = np.sort(facts.get("order", range(size))[-size:])
        sliced = structure.cut_units(model, keep)
        for site, (size,), facts in picks:
            if not size:
                layer = site.layers[0]
                mean = np.array(
                    facts.get("mean", [1.0] * layer.outputs), network.array(layer.weight).dtype
                )
                axes = sliced.get(layer.weight, {})
                mean = mean[axes.get(int(layer.transposed), slice(None))]
                structure.drop_branch(
                    model, site.detail.branch, mean.reshape(-1, *[1] * len(layer.kernel))
                )
        outputs = {
            layer.weight: kept
            for layer in find_layers(network)
            if (kept := sliced.get(layer.weight, {}).get(int(layer.transposed))) is not None
        }
        return replace(network, model=model), outputs


def _losing(
    network: Network, units: structure.UnitGroup, layers: Sequence[Layer]
) -> tuple[dict[str, Change], int]:
    """Return what each layer loses with one unit, and the units' other parameters."""
    weights, changes, others = {x.weight: x for x in layers}, dict[str, list[Change]](), 0
    for name, axis, positions in units.constants:
        tensor, layer, width = network.constants[name], weights.get(name), positions.shape[1]
        if layer is None:
            share = positions.size / tensor.shape[axis] * tensor.dtype.is_floating_point()
            others += round(tensor.size * share)
        elif layer.groups > 1:
            changes.setdefault(layer.name, []).append(Change(share=1 - width / tensor.shape[axis]))
        else:
            side = "outputs" if axis == layer.transposed else "inputs"
            changes.setdefault(layer.name, []).append(Change()._replace(**{side: width}))
    return {name: combine_changes(found) for name, found in changes.items()}, others


def _ends(network: Network, layer: Layer, branch: structure.ResidualBranch) -> bool:
    """Say whether the branch's value is the layer's result, with its bias."""
    result = layer.uses[0].result
    known = all(name in network.constants for name in network.producers[result].input[2:] if name)
    return known and (
        branch.value == result or {*network.producers[branch.value].input} == {result, layer.bias}
    )


def _columns(layer: Layer, channels: np.ndarray) -> np.ndarray:
    """Return each unit's places in a patch, which holds every channel for each tap."""
    taps = np.arange(layer.taps)[:, None] * layer.inputs
    return (channels[:, None] + taps).reshape(len(channels), -1)


def _mean_result(network: Network, layer: Layer, moments: Moments) -> np.ndarray:
    mean = moments.bias_shift(layer.read_weight(network).reshape(1, layer.outputs, -1))[0]
    node = network.producers[layer.uses[0].result]
    for name in filter(None, [layer.bias or next(iter(node.input[2:]), None)]):
        mean = mean + network.array(name).ravel()
    return mean


def _zeroed(network: Network, site: Site, moments: Sequence[Any], gone: Sequence[int]) -> Edit:
    """Return an edit that keeps all shapes, and gives what cutting and refitting would."""
    constants = {}
    for layer, seen, channels in zip(site.layers, moments, site.detail.reads, strict=True):
        weight = layer.read_weight(network).reshape(layer.outputs, -1)
        columns = _columns(layer, channels)[gone].ravel()
        fitted = ranking.without(weight, seen.covariance(bool(layer.bias))[0], columns)
        constants[layer.weight] = layer.to_stored_layout(fitted)
        constants |= layer.shifted_bias(network, seen.bias_shift((weight - fitted)[None]))
    return functools.partial(set_constants, constants)
