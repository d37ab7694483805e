"""Offer matrices and tables 4 or 8 bits in blocks, and round them one after another."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.moments import Moments
from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.analysis.statistics import StatisticsRequest, collect_statistics
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.editor import Edit, NetworkEditor, apply_edits, set_constants
from ndspark.compress.graph.footprint import Candidate, Change, Footprint, Site, WeightFormat
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.tying import tie_embeddings
from ndspark.compress.recover.refit import Fit, refit
from ndspark.compress.techniques.base import Fitting, Option, Pick, WorkingModel
from ndspark.compress.techniques.quantize import blocks, packing
from ndspark.compress.techniques.quantize.blocks import BLOCK, Inputs
from ndspark.compress.techniques.quantize.technique import Quantise

_BITS = {"blocks4": 4, "blocks8": 8}
_WIDEST = 12_288  # inputs whose covariance is gathered: 600 MB
_WORTH = 0.1  # the loss that a user who asks for int4 accepts, for all weights in 4 bits and not 8


class Blockwise(Quantise):
    """It takes `Quantise`'s place when int4 is asked for, and adds two forms to that one's."""

    name = "quantise in blocks"

    @property
    def wanted(self) -> bool:
        return self.asked.int4

    @property
    def fits_in_turn(self) -> bool:
        return True

    def before_finding_layers(self, network: Network) -> Network:
        """Store a language model's head and its embedding table once, if they are equal."""
        return tie_embeddings(network)

    def request(self, site: Site) -> StatisticsRequest:
        products = [_product(x) for x in site.layers if x.kind != "conv" and _product(x).uses]
        return replace(super().request(site), layers=[x for x in products if not x.is_wide])

    def offer(self, site: Site, evidence: Evidence) -> Offer:
        assert evidence.statistics
        (layer,), network, offer = site.layers, evidence.network, super().offer(site, evidence)
        if not packing.can_pack(network, layer):
            return offer
        weight, influence = packing.as_matrix(network, layer), evidence.influences.get(layer.name)
        moments = evidence.statistics.moments.get(layer.name)
        inputs = _inputs(layer, moments) if moments else None
        errors = blocks.expected_errors(weight, inputs)
        if layer.kind == "table" and not inputs and influence:
            loss = errors.mean() * influence.diagonal.sum() * influence.scale
        elif layer.kind != "table" and influence:
            loss = errors @ influence.diagonal[0] * influence.scale * influence.pooling_gain
        else:  # by the share that is missed
            left = inputs.left if inputs else np.full(weight.shape[1], 1 / weight.shape[1])
            loss = 0.25 * errors.sum() / (np.einsum("oi,oi->i", weight, weight) @ left or 1)
        estimates = {(form,): float(loss) / (2**bits - 1) ** 2 for form, bits in _BITS.items()}
        if layer.kind != "table" or not inputs:
            return replace(offer, estimates={**offer.estimates, **estimates})
        # No influence covers a tied table's product, so it is run. Finer forms scale from that.
        estimates["weights",] = 4 * estimates["blocks8",]
        estimates |= {c: 1e-6 * estimates["blocks4",] for c in offer.estimates if c[0] == "float16"}
        rung = functools.partial(_as_if_rounded, layer, weight, inputs)
        return Offer(estimates, {("blocks4",): rung})

    def smallest(self, site: Site) -> list[Candidate]:
        return [("blocks4",), *super().smallest(site)]

    def _asked(self, candidate: Candidate) -> bool:
        return candidate[0] not in _BITS and (
            candidate[0] == "weights" or super()._asked(candidate)
        )

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        """Eight bits in blocks are worth what int8 is, and four more by the layer's size."""
        (layer,), found = site.layers, super().options(site, curve, working)
        if ("blocks4",) not in curve.losses:
            return found
        worth = max(option.worth for option in found)
        if not self.asked.int8:  # they would compute in float
            found = [option for option in found if option.candidate != ("weights",)]
        share = layer.weight_size / sum(other.weight_size for other in working.layers)
        for form, bits in _BITS.items():
            more = _WORTH * share * (bits == 4)
            found.append(Option((form,), curve.losses[form,], worth + more))
        return found

    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        if not (bits := _BITS.get(candidate[0])):
            return super().footprint(site, candidate)
        each = bits / 8 + (2 + bits / 8) / BLOCK
        factors = (0, 4) if site.layers[0].kind == "table" else (4, 0)
        sketch = functools.partial(_sketch, bits)
        return {site.name: Change(weight_format=WeightFormat(candidate[0], each, factors, sketch))}

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        if not (bits := _BITS.get(candidate[0])):
            return super().describe(site, candidate)
        return {"choice": f"int{bits}, in blocks of {BLOCK}", "precision": f"int{bits}"}

    def finish(self, network: Network, picks: Sequence[Pick], fitting: Fitting | None) -> Network:
        """A factor of a layer that is too narrow for a block gets plain int8 weights."""
        chosen = {p.site.layers[0].weight: _BITS.get(p.candidate[0]) for p in picks}
        bits = {
            layer.weight: own
            for layer in find_layers(network)
            if (own := chosen.get(network.origins.get(layer.weight, layer.weight)))
            and not layer.skip_reason
            and packing.can_pack(network, layer)
        }
        network = _in_order(network, bits, fitting) if fitting else _nearest(network, bits)
        rest = [p._replace(candidate=("weights",)) if p.candidate[0] in _BITS else p for p in picks]
        return super().finish(network, rest, fitting)


def _product(layer: Layer) -> Layer:
    """Return a layer as its products see it. For a tied table, that is the model's head."""
    if layer.kind != "table":
        return replace(layer, max_patch_size=_WIDEST)
    uses = tuple(replace(use, flipped=False) for use in layer.uses if use.flipped)
    head = replace(layer, kind="matrix", uses=uses, transposed=False, max_patch_size=_WIDEST)
    return replace(head, inputs=layer.outputs, outputs=layer.inputs)


def _inputs(layer: Layer, moments: Moments) -> Inputs:
    """A layer with a bias is fitted about the mean."""
    assert moments.scatter is not None
    covariance, mean = moments.scatter[0] / np.float32(moments.total_weight), moments.mean[0]
    return Inputs.of(covariance if layer.bias else covariance + np.outer(mean, mean))


def _as_if_rounded(layer: Layer, weight: np.ndarray, inputs: Inputs) -> Edit:
    return functools.partial(
        set_constants, {layer.weight: blocks.rounded(weight, 4, inputs).restored()}
    )


def _sketch(bits: int, network: Network) -> Network:
    return _nearest(network, {layer.weight: bits for layer in find_layers(network)})


def _nearest(network: Network, bits: Mapping[str, int]) -> Network:
    layers = (layer for layer in find_layers(network) if layer.weight in bits)
    return apply_edits(network, *(solve(bits[x.weight], network, x, None, None) for x in layers))


def _in_order(network: Network, bits: Mapping[str, int], fitting: Fitting) -> Network:
    """Round each layer on what the rounded ones before it give, toward the unrounded outputs."""
    if not bits:
        return network
    runner, workspace = (
        fitting.runner,
        replace(fitting.workspace, network=fitting.runner.broadcast(network)),
    )
    tables = [x for x in find_layers(network) if x.weight in bits and x.kind == "table"]
    tasks = [functools.partial(_table, workspace, table, bits[table.weight]) for table in tables]
    started = apply_edits(network, *runner.run_all(tasks))
    fits = [
        Fit(_product(layer), functools.partial(solve, bits[layer.weight]), None)
        for layer in find_layers(started)
        if layer.weight in bits
    ]
    row = min(
        (batch.only(0) for batch in workspace.rows.batches(16)), key=lambda b: b.mask.size
    ).feeds
    return refit(
        network, started, fits, workspace, Costs.measure(network, row), runner, fitting.progress
    )


def _table(workspace: Workspace, table: Layer, bits: int) -> Edit:
    """A table comes first, so a tied one is rounded against the unrounded model's last states."""
    head, inputs = _product(table), None
    if head.uses and bits < 8 and not head.is_wide:
        rows = min(2 * workspace.row_counts.statistics[0], workspace.rows.count)
        (seen,) = collect_statistics(workspace, [StatisticsRequest([head])], rows, 12, {})
        inputs = _inputs(head, moments) if (moments := seen.moments[head.name]) else None
    weight = packing.as_matrix(workspace.network.open(), table)
    return functools.partial(packing.write, table, blocks.rounded(weight, bits, inputs))


def solve(
    bits: int, network: Network, layer: Layer, moments: Moments | None, _: Influence | None
) -> Edit:
    """Return the edit that rounds a layer, once it is changed to cancel the drift before it."""
    weight = packing.as_matrix(network, layer)
    if moments is None or layer.is_wide:
        return functools.partial(_write, layer, blocks.rounded(weight, bits), {})
    inputs, aim = _inputs(layer, moments), weight
    if moments.drift_scatter is not None and moments.mean_drift is not None:
        cross = moments.drift_scatter[0] / np.float32(moments.total_weight)
        aim = weight + inputs.solve(
            cross + np.outer(moments.mean_drift, moments.mean) * (not layer.bias)
        )
    found = blocks.rounded(aim, bits, inputs)
    bias = layer.shifted_bias(network, moments.bias_shift((weight - found.restored())[None]))
    return functools.partial(_write, layer, found, bias)


def _write(
    layer: Layer, found: blocks.Blocks, bias: dict[str, np.ndarray], editor: NetworkEditor
) -> None:
    set_constants(bias, editor)
    packing.write(layer, found, editor)
