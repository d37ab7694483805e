"""The technique "prune": what it offers for a group of units, and how the chosen units are cut.

`base.Technique` says when each method is called. A site's `layers` are those that *read* its units,
such as the second layer of a feed-forward block. On a residual branch, that is the branch's last.

Weights and moments have a first axis for a convolution's groups. These layers have a single group,
so `[0]` removes that axis, and `[None]` adds it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.moments import Moments
from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.graph import structure
from ndspark.compress.graph.editor import Edit, set_constants
from ndspark.compress.graph.footprint import Candidate, Change, Footprint, Site, Skipped
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layer_scales import fold_layer_scales
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.techniques.base import Option, Pick, Technique, WorkingModel
from ndspark.compress.techniques.prune import ranking
from ndspark.compress.techniques.prune.sites import PrunableUnits, find_sites, output_axis

# Running a candidate is slow, so only those that keep about these shares of the units may be run.
# The losses of the others are estimates, which those runs correct.
_POINT_SHARES = (0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0.0)
_TIE_BREAK = 1e-12  # Each further cut adds at least this loss, so that none is made for nothing.


class Prune(Technique):
    """Removes units. A site is a group of them, and a candidate is `(number that stay,)`.

    If none stay, the residual branch that they lie on is removed. The offer's facts are "order",
    which lists the units from the first to be removed to the last, and for such a branch "mean",
    the constant that replaces it.
    """

    name = "prune"

    def before_finding_layers(self, network: Network) -> Network:
        return fold_layer_scales(network)

    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]:
        return find_sites(working, self.name)

    def offer(self, site: Site, evidence: Evidence) -> Offer:
        assert evidence.statistics
        detail: PrunableUnits = site.detail
        network = evidence.network
        all_moments = []
        surgeons = []  # Each ranks the units for one layer, by the optimal brain surgeon method.
        for layer, channels in zip(site.layers, detail.input_channels, strict=True):
            moments = evidence.statistics.moments[layer.name]
            if moments is None:  # No row reaches this layer, so nothing is known of the units.
                return Offer({})
            all_moments.append(moments)
            weight = _loss_weight(network, layer, evidence.influences.get(layer.name))
            covariance = moments.covariance(centred=bool(layer.bias))[0]
            surgeons.append(ranking.BrainSurgeon(weight, covariance, _unit_inputs(layer, channels)))

        counts = _kept_counts(site)
        order, losses = ranking.rank_units(surgeons, detail.units.count, counts)
        estimates: dict[Candidate, float] = {}
        for step, (count, loss) in enumerate(zip(counts, losses, strict=True), start=1):
            estimates[(count,)] = loss + _TIE_BREAK * step
        edits: dict[Candidate, Callable[[], Edit]] = {}
        for count in _counts_at_points(counts, detail.units.count):
            removed = order[: len(order) - count]
            edits[(count,)] = functools.partial(_simulate_cut, network, site, all_moments, removed)
        facts: dict[str, Any] = {"order": order}
        if detail.branch:
            facts["mean"] = _mean_output(network, site.layers[0], all_moments[0]).tolist()
        return Offer(estimates, edits, facts)

    def smallest(self, site: Site) -> list[Candidate]:
        """Return the two lowest counts, which may be the fewest units and no branch at all."""
        return [(count,) for count in _kept_counts(site)[-2:]]

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        """Return every count, or for a latency budget those that leave widths that run fast."""
        detail: PrunableUnits = site.detail
        options = super().options(site, curve, working)
        if not self.asked.prefers_fast_widths or detail.units.kind == "heads":
            return options
        return [
            option
            for option in options
            if option.candidate is None
            or _fills_simd_registers(option.candidate[0] * detail.channels_per_unit)
        ]

    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        detail: PrunableUnits = site.detail
        (kept_count,) = candidate
        # A `Change` counts the channels that are removed, and the `share` of the cost that stays.
        # The site's passage has the site's name.
        changes = {site.name: Change(share=kept_count / detail.units.count)}
        if kept_count == 0:
            return changes | dict.fromkeys(detail.branch_layers, Change(share=0.0))
        removed = detail.units.count - kept_count
        for name, per_unit in detail.change_per_unit.items():
            share_saved_per_unit = 1 - per_unit.share
            changes[name] = Change(
                inputs=per_unit.inputs * removed,
                outputs=per_unit.outputs * removed,
                share=1 - share_saved_per_unit * removed,
            )
        return changes

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        units = site.detail.units
        (kept_count,) = candidate
        if kept_count == 0:
            return {"choice": "its branch is removed"}
        return {"choice": f"{kept_count} of {units.count} {units.kind}"}

    def reshape(
        self, network: Network, picks: Sequence[Pick]
    ) -> tuple[Network, Mapping[str, np.ndarray]]:
        """Cut out the units, and then the branches that have none left.

        Also return, for each weight that lost output channels, the indices of those that it keeps.
        A pick from `smallest` has no facts. Only its sizes matter, so any units and mean will do.
        """
        kept_units = {}
        emptied = []
        for pick in picks:
            (kept_count,) = pick.candidate
            if kept_count == 0:
                emptied.append(pick)
            else:
                order = pick.facts.get("order", range(kept_count))
                kept_units[pick.site.detail.units] = np.sort(order[-kept_count:])

        model = network.model.clone()
        kept_positions = structure.cut_units(model, kept_units)  # by constant, and then by axis
        kept_outputs = {}
        for layer in find_layers(network):
            kept = kept_positions.get(layer.weight, {}).get(output_axis(layer))
            if kept is not None:
                kept_outputs[layer.weight] = kept
        for pick in emptied:
            mean = _branch_constant(network, pick, kept_outputs)
            structure.drop_branch(model, pick.site.detail.branch, mean)
        return replace(network, model=model), kept_outputs


def _kept_counts(site: Site) -> list[int]:
    """Return the falling numbers of units that a site may keep."""
    detail: PrunableUnits = site.detail
    is_convolution = site.layers[0].kind == "conv"
    counts = ranking.counts_to_try(detail.units.count, detail.channels_per_unit, is_convolution)
    if detail.branch:
        counts.append(0)
    return counts


def _counts_at_points(counts: Sequence[int], unit_count: int) -> list[int]:
    """Return the count that is nearest to each point of the sensitivity curve, falling."""
    shares = np.array(counts) / unit_count
    nearest = {counts[np.abs(shares - share).argmin()] for share in _POINT_SHARES}
    return sorted(nearest, reverse=True)


def _fills_simd_registers(channels: int) -> bool:
    """Say whether a width fills whole registers: of 8 floats with AVX2, and 16 with AVX-512."""
    return channels == 8 or channels % 16 == 0


def _loss_weight(network: Network, layer: Layer, influence: Influence | None) -> np.ndarray:
    """Return a weight as `(outputs, patch)`, scaled so that its output's squared error is loss."""
    weight = layer.read_weight(network).reshape(1, layer.outputs, -1)
    if influence:
        # The errors of a row's positions are correlated, which costs `pooling_gain` times as much.
        scale = np.float32(influence.scale * influence.pooling_gain) ** 0.5
        weight = influence.to_loss_basis(weight) * scale
    return weight[0]


def _unit_inputs(layer: Layer, channels: np.ndarray) -> np.ndarray:
    """Turn each unit's input channels into its indices in a patch, which is `(taps, inputs)`."""
    tap_starts = np.arange(layer.taps)[:, None] * layer.inputs
    return (channels[:, None] + tap_starts).reshape(len(channels), -1)


def _mean_output(network: Network, layer: Layer, moments: Moments) -> np.ndarray:
    """Return the mean of each of a layer's output channels, with its bias."""
    weight = layer.read_weight(network).reshape(1, layer.outputs, -1)
    mean = moments.bias_shift(weight)[0]  # This is what the bias would gain if the weight went.
    bias = layer.bias
    node = network.producers[layer.uses[0].result]
    if not bias and len(node.input) > 2:  # A shared or broadcast bias is not `layer.bias`.
        bias = node.input[2]
    if bias:
        mean = mean + network.array(bias).ravel()
    return mean


def _branch_constant(
    network: Network, pick: Pick, kept_outputs: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return the mean that replaces a branch, shaped to broadcast over its last layer's output."""
    layer = pick.site.layers[0]
    dtype = network.array(layer.weight).dtype
    mean = np.array(pick.facts.get("mean", [1.0] * layer.outputs), dtype)
    if layer.weight in kept_outputs:  # Another site has pruned the channels that it is added to.
        mean = mean[kept_outputs[layer.weight]]
    spatial_axes = [1] * len(layer.kernel)
    return mean.reshape(-1, *spatial_axes)


def _simulate_cut(
    network: Network, site: Site, all_moments: Sequence[Moments], removed_units: Sequence[int]
) -> Edit:
    """Return an edit that has the effect of cutting units and refitting, but changes no shape.

    The layers that read the units get zero weights for them.
    """
    constants = {}
    readers = zip(site.layers, all_moments, site.detail.input_channels, strict=True)
    for layer, moments, channels in readers:
        weight = layer.read_weight(network).reshape(layer.outputs, -1)
        removed_inputs = _unit_inputs(layer, channels)[removed_units].ravel()
        covariance = moments.covariance(centred=bool(layer.bias))[0]
        fitted = ranking.refit_without(weight, covariance, removed_inputs)
        constants[layer.weight] = layer.to_stored_layout(fitted)
        constants |= layer.shifted_bias(network, moments.bias_shift((weight - fitted)[None]))
    return functools.partial(set_constants, constants)
