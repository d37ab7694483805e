"""The technique "quantise in blocks": what 4 or 8 bits in blocks lose and save for each layer.

`base.Technique` says what each method is for, and when a candidate is applied.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.analysis.statistics import StatisticsRequest
from ndspark.compress.graph.editor import Edit, set_constants
from ndspark.compress.graph.footprint import Candidate, Change, Footprint, Site, WeightFormat
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.tying import tie_embeddings
from ndspark.compress.techniques.base import Fitting, Option, Pick, WorkingModel
from ndspark.compress.techniques.blockwise import sequential
from ndspark.compress.techniques.blockwise.covariance import FactoredCovariance
from ndspark.compress.techniques.blockwise.nodes import can_pack, read_matrix
from ndspark.compress.techniques.blockwise.rounding import (
    BLOCK_SIZE,
    one_bit_errors,
    round_in_blocks,
)
from ndspark.compress.techniques.quantize.technique import (
    ASSUMED_WHOLE_LOSS,
    Quantise,
    chosen_formats,
    share_of_weights,
)

_BITS = {"blocks4": 4, "blocks8": 8}  # by the name of the format, which is stored in caches
# The loss that a user who asks for int4 is taken to accept, for all weights in 4 bits and not 8.
_INT4_WORTH = 0.1


class QuantiseInBlocks(Quantise):
    """Takes the place of `Quantise` when int4 is asked for, and adds two formats to that one's."""

    name = "quantise in blocks"

    @property
    def wanted(self) -> bool:
        return self.asked.int4

    @property
    def fits_in_turn(self) -> bool:
        return True

    def allows(self, format_name: str) -> bool:
        """Also allow plain int8 weights, for the layers that cannot be stored in blocks."""
        if format_name in _BITS:  # `options` and `smallest` add these themselves.
            return False
        return format_name == "weights" or super().allows(format_name)

    def before_finding_layers(self, network: Network) -> Network:
        """Store a language model's head and its embedding table once, if they are equal."""
        return tie_embeddings(network)

    def request(self, site: Site) -> StatisticsRequest:
        """Also ask for the moments of the inputs that the weight multiplies."""
        request = super().request(site)
        (layer,) = site.layers
        if layer.kind == "conv":
            return request
        matrix = sequential.as_matrix_layer(layer)
        if not matrix.uses or matrix.is_wide:
            return request
        return replace(request, layers=[matrix])

    def offer(self, site: Site, evidence: Evidence) -> Offer:
        assert evidence.statistics
        (layer,) = site.layers
        plain_offer = Offer(super().offer(site, evidence).estimates)  # Runs would take too long.
        if not can_pack(evidence.network, layer):
            return plain_offer
        weight = read_matrix(evidence.network, layer)
        covariance = None
        if moments := evidence.statistics.moments.get(layer.name):
            covariance = FactoredCovariance.from_moments(moments, centred=bool(layer.bias))
        loss = _one_bit_loss(layer, weight, covariance, evidence.influences.get(layer.name))
        estimates: dict[Candidate, float] = {
            (name,): loss / (2**bits - 1) ** 2 for name, bits in _BITS.items()
        }
        if layer.kind == "table" and covariance:
            return _tied_table_offer(layer, weight, covariance, estimates, plain_offer)
        return replace(plain_offer, estimates={**plain_offer.estimates, **estimates})

    def smallest(self, site: Site) -> list[Candidate]:
        return [("blocks4",), *super().smallest(site)]

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        """Add the blockwise formats. In 8 bits they are worth what int8 is, and in 4 bits more."""
        (layer,) = site.layers
        options = super().options(site, curve, working)
        if ("blocks4",) not in curve.losses:
            return options
        int8_worth = max(option.worth for option in options)
        int4_worth = int8_worth + _INT4_WORTH * share_of_weights(layer, working.layers)
        if not self.asked.int8:  # Plain int8 weights compute in float, and so are only a fallback.
            options = [option for option in options if option.candidate != ("weights",)]
        return [
            *options,
            Option(("blocks4",), curve.losses[("blocks4",)], int4_worth),
            Option(("blocks8",), curve.losses[("blocks8",)], int8_worth),
        ]

    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        (name,) = candidate
        if name not in _BITS:
            return super().footprint(site, candidate)
        bits = _BITS[name]
        # Each block has a float16 scale and a zero point, and each column a float32 scale.
        weight_bytes = bits / 8 + (2 + bits / 8) / BLOCK_SIZE
        channel_bytes = (0, 4) if site.layers[0].kind == "table" else (4, 0)
        convert = functools.partial(_convert_for_timing, bits)
        weight_format = WeightFormat(name, weight_bytes, channel_bytes, convert)
        return {site.name: Change(weight_format=weight_format)}

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        (name,) = candidate
        if name not in _BITS:
            return super().describe(site, candidate)
        precision = f"int{_BITS[name]}"
        return {"choice": f"{precision}, in blocks of {BLOCK_SIZE}", "precision": precision}

    def finish(self, network: Network, picks: Sequence[Pick], fitting: Fitting | None) -> Network:
        """Round the blockwise layers, and then give the others their formats."""
        bits_by_weight = {
            layer.weight: _BITS[name]
            for layer, name in chosen_formats(network, picks).items()
            if name in _BITS and can_pack(network, layer)
        }
        if fitting is None:
            network = sequential.round_without_rows(network, bits_by_weight)
        else:
            network = sequential.round_in_order(network, bits_by_weight, fitting)
        # Those are no longer found as layers. What remains of a blockwise pick is any layer or
        # factor that is too narrow for a block, and it gets plain int8 weights.
        plain_picks = [
            pick._replace(candidate=("weights",)) if pick.candidate[0] in _BITS else pick
            for pick in picks
        ]
        return super().finish(network, plain_picks, fitting)


def _one_bit_loss(
    layer: Layer,
    weight: np.ndarray,
    covariance: FactoredCovariance | None,
    influence: Influence | None,
) -> float:
    """Turn the errors that `one_bit_errors` predicts for a layer into loss."""
    errors = one_bit_errors(weight, covariance)
    if influence and layer.kind != "table":
        # An influence has a first axis for a convolution's groups, and a matrix has one group.
        return float(errors @ influence.diagonal[0] * influence.scale * influence.pooling_gain)
    if influence and not covariance:  # A look-up returns a row, with that row's errors.
        return float(errors.mean() * influence.diagonal.sum() * influence.scale)
    # With no influence to go by, use the share of the layer's output that is wrong.
    inputs = weight.shape[1]
    energies = covariance.residual_energies if covariance else np.full(inputs, 1 / inputs)
    output_energy = np.einsum("oi,oi->i", weight, weight) @ energies
    if output_energy == 0:
        output_energy = 1
    return float(ASSUMED_WHOLE_LOSS * errors.sum() / output_energy)


def _tied_table_offer(
    table: Layer,
    weight: np.ndarray,
    covariance: FactoredCovariance,
    blockwise_estimates: dict[Candidate, float],
    plain_offer: Offer,
) -> Offer:
    """Return the offer of a table that is also a language model's head.

    No influence covers its use as the head, so 4 bits are run to measure their loss. The other
    formats' estimates are rough multiples of the blockwise ones, and get corrected with those.
    """
    estimates = dict(blockwise_estimates)
    estimates[("weights",)] = 4 * estimates[("blocks8",)]
    if ("float16",) in plain_offer.estimates:
        estimates[("float16",)] = 1e-6 * estimates[("blocks4",)]
    simulate = functools.partial(_simulate_int4, table, weight, covariance)
    return Offer(estimates, {("blocks4",): simulate})


def _simulate_int4(layer: Layer, weight: np.ndarray, covariance: FactoredCovariance) -> Edit:
    """Return an edit that gives a weight its 4-bit values, but leaves it stored in float."""
    rounded = round_in_blocks(weight, 4, covariance)
    return functools.partial(set_constants, {layer.weight: rounded.dequantise()})


def _convert_for_timing(bits: int, network: Network) -> Network:
    """Store all of a network's layers in blocks."""
    bits_by_weight = {layer.weight: bits for layer in find_layers(network)}
    return sequential.round_without_rows(network, bits_by_weight)
