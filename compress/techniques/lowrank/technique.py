"""The technique "factorise": which layers it takes, what it offers, and how a choice is applied.

`base.Technique` says what each method is for, and when a candidate is applied.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.moments import Moments
from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.editor import Edit
from ndspark.compress.graph.footprint import (
    Candidate,
    Change,
    Footprint,
    Site,
    Skipped,
    is_simd_aligned,
)
from ndspark.compress.graph.layer_scales import fold_layer_scales
from ndspark.compress.graph.layers import MAX_COVARIANCE_WIDTH, Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.recover.refit import Solver
from ndspark.compress.techniques.base import Option, Pick, Technique, WorkingModel, rounded_up
from ndspark.compress.techniques.lowrank import estimates, factorisations, vbmf
from ndspark.compress.techniques.lowrank.decomposition import Decomposer, WhitenedFactors
from ndspark.compress.techniques.lowrank.factorisations import Factorisation
from ndspark.compress.techniques.lowrank.nodes import write_factors
from ndspark.compress.techniques.lowrank.whitened_layer import FactorWeights, WhitenedLayer
from ndspark.spark_ext.errors import UserError

_Losses = dict[Factorisation, float]

_MIN_CHANNELS = 8  # A layer with fewer on either side has next to nothing to save.
_MAX_STEPS = 120  # of refinement, for the factorisation that is finally chosen


class Factorise(Technique):
    """Replaces layers with low-rank factors. A site is a layer, and a candidate a `Factorisation`.

    With no rows, the offer's one fact is "ceiling": VBMF's factorisation, or None.
    """

    name = "factorise"
    needs_rows = False

    def before_finding_layers(self, network: Network) -> Network:
        return fold_layer_scales(network)

    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]:
        sites = []
        skipped = []
        for layer in working.free:
            forced_share = self.asked.force.get(layer.name)
            reason = _reason_to_skip(layer)
            if reason and forced_share and forced_share < 1:
                raise UserError(f"the layer {layer.name!r} cannot be forced: {reason}.")
            if reason:
                skipped.append(Skipped(layer.name, "layer", reason))
            elif forced_share == 1:
                skipped.append(Skipped(layer.name, "layer", "it was forced to keep its size"))
            else:
                sites.append(Site(self.name, layer.name, (layer,)))
        return sites, skipped

    def offer(self, site: Site, evidence: Evidence) -> Offer:
        (layer,) = site.layers
        weight = layer.read_weight(evidence.network)
        if evidence.statistics is None and not evidence.runs_candidates:
            errors, ceiling = vbmf.estimate_without_rows(layer, weight)
            return Offer(dict(errors.items()), facts={"ceiling": ceiling})

        moments = evidence.statistics.moments[layer.name] if evidence.statistics else None
        influence = evidence.influences.get(layer.name)
        whitened = WhitenedLayer(layer, weight, moments, influence)
        decomposer = Decomposer(layer, whitened.objective)
        edits: dict[Candidate, Callable[[], Edit]] = {}
        if evidence.runs_candidates:
            errors, best_fits = estimates.estimate_thoroughly(decomposer)
            for fitted in best_fits:
                edits[fitted.factorisation] = functools.partial(_edit_for, whitened, fitted)
        else:
            errors, best_candidates = estimates.estimate_quickly(decomposer)
            for best in best_candidates:
                edits[best] = functools.partial(_fit, whitened, decomposer, best)
        return Offer(
            {choice: error * whitened.whole_loss for choice, error in errors.items()}, edits
        )

    def smallest(self, site: Site) -> list[Candidate]:
        methods = factorisations.methods_for(site.layers[0])
        return [factorisations.of_rank_one(method) for method in methods]

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        """Return the factorisations that add no MACs, and that the user's options allow."""
        (layer,) = site.layers
        losses = {Factorisation(*candidate): loss for candidate, loss in curve.losses.items()}
        # A look-up in a table has no MACs at all, so any factorisation of it adds some.
        if working.costs and layer.kind != "table":
            losses = _adding_no_macs(layer, losses, working.costs)
        if forced_share := self.asked.force.get(layer.name):
            return [self._forced_option(layer, losses, forced_share)]
        if self.asked.prefers_fast_widths:
            losses = _with_aligned_ranks(losses)
        if ceiling := curve.facts.get("ceiling"):
            # VBMF's ranks may be lowered to meet a budget, but the layer never stays larger.
            method, max_ranks = ceiling
            within = _within_ranks(losses, max_ranks)
            ceiling_adds_no_macs = Factorisation(method, tuple(max_ranks)) in losses
            if within and (self.asked.prefers_fast_widths or ceiling_adds_no_macs):
                return _as_options(within)
        return [Option(None, 0.0), *_as_options(losses)]

    def _forced_option(self, layer: Layer, losses: _Losses, share: float) -> Option:
        """Return the best factorisation within a share of the layer's size, aligned if possible."""
        losses = _within_share(layer, losses, share)
        if self.asked.prefers_fast_widths and (aligned := _with_aligned_ranks(losses)):
            losses = aligned
        return min(_as_options(losses), key=lambda option: option.loss)

    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        return {site.name: factorisations.layer_change(site.layers[0], Factorisation(*candidate))}

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        method, ranks = candidate
        choice = f"{method}, rank {' and '.join(map(str, ranks))}"
        return {"choice": choice, "method": method, "ranks": list(ranks)}

    def solver(self, pick: Pick, *, shape_only: bool) -> Solver:
        factorisation = Factorisation(*pick.candidate)
        return functools.partial(solve_shape_only if shape_only else solve, factorisation)


def solve(
    factorisation: Factorisation,
    network: Network,
    layer: Layer,
    moments: Moments | None,
    influence: Influence | None,
) -> Edit:
    """Fit a layer's factors, and return the edit that puts them in its place."""
    whitened = WhitenedLayer(layer, layer.read_weight(network), moments, influence)
    return _fit(whitened, Decomposer(layer, whitened.objective), factorisation)


def _fit(whitened: WhitenedLayer, decomposer: Decomposer, factorisation: Factorisation) -> Edit:
    return _edit_for(whitened, decomposer.fit(factorisation, _MAX_STEPS))


def solve_shape_only(factorisation: Factorisation, network: Network, layer: Layer, *_: Any) -> Edit:
    """Return an edit that gives a layer random factors, which is enough to size or time it."""
    random = np.random.default_rng(0)
    weights = []
    for shape in factorisations.factor_shapes(layer, factorisation):
        taps = shape.taps(layer)
        uniform = random.random((layer.groups, shape.outputs, taps, shape.inputs), np.float32)
        # Scaling by the number of inputs keeps the activations from overflowing.
        weights.append((uniform - 0.5) / (taps * shape.inputs) ** 0.5)
    return functools.partial(write_factors, layer, factorisation, FactorWeights(weights, None))


def _edit_for(whitened: WhitenedLayer, fitted: WhitenedFactors) -> Edit:
    weights = whitened.to_weights(fitted)
    return functools.partial(write_factors, whitened.layer, fitted.factorisation, weights)


def _reason_to_skip(layer: Layer) -> str | None:
    if min(layer.inputs, layer.outputs) < _MIN_CHANNELS:
        where = " in each group" if layer.groups > 1 else ""
        channels = f"{layer.inputs} in, {layer.outputs} out"
        return f"it has fewer than {_MIN_CHANNELS} channels{where} ({channels})"
    if layer.is_wide and layer.outputs > MAX_COVARIANCE_WIDTH:
        return f"both its sides are wider than {MAX_COVARIANCE_WIDTH}"
    return None


def _as_options(losses: Mapping[Factorisation, float]) -> list[Option]:
    return [Option(factorisation, loss) for factorisation, loss in losses.items()]


def _adding_no_macs(layer: Layer, losses: _Losses, costs: Costs) -> _Losses:
    """Drop the factorisations that add MACs, which a factor that runs before a stride can do."""
    macs_before = costs.layer_macs(layer, Change())
    return {
        factorisation: loss
        for factorisation, loss in losses.items()
        if costs.layer_macs(layer, factorisations.layer_change(layer, factorisation)) <= macs_before
    }


def _with_aligned_ranks(losses: _Losses) -> _Losses:
    return {
        factorisation: loss
        for factorisation, loss in losses.items()
        if all(is_simd_aligned(rank) for rank in factorisation.ranks)
    }


def _within_ranks(losses: _Losses, max_ranks: Sequence[int]) -> _Losses:
    return {
        factorisation: loss
        for factorisation, loss in losses.items()
        if all(rank <= limit for rank, limit in zip(factorisation.ranks, max_ranks, strict=True))
    }


def _within_share(layer: Layer, losses: _Losses, share: float) -> _Losses:
    """Keep the factorisations with at most a share of the layer's weights, or refuse the share."""
    sizes = {choice: factorisations.count_parameters(layer, choice) for choice in losses}
    within = {
        choice: loss
        for choice, loss in losses.items()
        if sizes[choice] <= share * layer.weight_size
    }
    if not within:
        smallest = min(sizes.values(), default=layer.weight_size)
        raise UserError(
            f"the layer {layer.name!r} cannot be forced to {share}. "
            f"The smallest share it can reach is {rounded_up(smallest / layer.weight_size)}."
        )
    return within
