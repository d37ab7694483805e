"""The technique "quantise": the formats that each layer is offered, and what they lose and save.

`base.Technique` says what each method is for, and when a candidate is applied.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.analysis.statistics import StatisticsRequest
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.footprint import (
    Candidate,
    Change,
    Footprint,
    Site,
    Skipped,
    WeightFormat,
    explain_skips,
)
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.techniques.base import Fitting, Option, Pick, Technique, WorkingModel
from ndspark.compress.techniques.quantize import conversion
from ndspark.compress.techniques.quantize.equalisation import equalise
from ndspark.compress.techniques.quantize.formats import FORMATS
from ndspark.compress.techniques.quantize.losses import integer_losses, storage_losses
from ndspark.compress.techniques.quantize.noise import NoiseModel
from ndspark.compress.techniques.quantize.rounding import INT8_MAX, SAFE_MAX
from ndspark.compress.techniques.quantize.surroundings import Surroundings, find_surroundings
from ndspark.compress.techniques.quantize.weight_only import simulate_int8_weight
from ndspark.spark_ext.errors import UserError

# Where no gradient gives a layer's influence, losing its whole output is taken to cost this much.
ASSUMED_WHOLE_LOSS = 0.25

# A user who asks for a precision wants it used. This is the loss that they are taken to accept for
# saving all of the model's time and size, and each layer gets its share.
_WORTH = 0.1
# Converting the type and layout of all that the layers read and write would take this share of the
# model's time. A float convolution among integer ones causes its part of that.
_CONVERSION_TIME = 0.5
# Undoing its input's divisors for a gated activation takes this share of a convolution's time.
_UNDIVIDING_TIME = 0.15
# Dividing the input of a matrix takes as long as computing so many of its outputs in float.
_SMOOTHING_OUTPUTS = 10
# A layer upsets a later choice if a run loses this many times what was predicted. A format is then
# worth nothing if it loses more than the second number, which is an error of about 3%.
_UPSETTING_FACTOR = 10
_MOST_LOSS_BY_CHOICES = 1e-3


class Quantise(Technique):
    """Rounds layers to int8 or float16. A site is a layer, and a candidate names a format."""

    name = "quantise"
    refits = False

    @property
    def wanted(self) -> bool:
        return bool(self.asked.precision) and not self.asked.int4

    @property
    def least_opset(self) -> int:
        """Opset 14 for integers, which need a scale for each channel and Reshape's `allowzero`."""
        return 14 if self.asked.int8 or self.asked.int4 else super().least_opset

    def allows(self, format_name: str) -> bool:
        """Say whether the user's options allow one of the `FORMATS`."""
        return FORMATS[format_name].precision in self.asked.precision

    def prepare(self, working: WorkingModel, batches: Sequence[Tensors]) -> Network:
        return equalise(working, batches) if self.asked.int8 else working.network

    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]:
        """Return a site for each layer in float32 or float16. Refuse a model that has none."""
        if not any(layer.itemsize <= 4 and not layer.skip_reason for layer in working.layers):
            why = explain_skips(layer.skip_reason for layer in working.layers if layer.skip_reason)
            raise UserError(
                f"{self.asked.precision[0]} needs weights in float32 or float16, "
                f"and the model has none that can be rounded.{why}"
            )
        layers = [layer for layer in working.free if layer.itemsize <= 4]
        around = find_surroundings(working.network, layers)
        return [
            Site(self.name, layer.name, (layer,), covariances=False, detail=around[layer.name])
            for layer in layers
        ], []

    def request(self, site: Site) -> StatisticsRequest:
        """Ask for the range of each of the layer's input channels, and of those around it."""
        (layer,) = site.layers
        if layer.kind == "table":
            return StatisticsRequest()
        channel_axis = 1 if layer.kind == "conv" else -1
        names = [layer.sources[0], *site.detail.tensors]
        return StatisticsRequest(tensors=dict.fromkeys(names, channel_axis))

    def offer(self, site: Site, evidence: Evidence) -> Offer:
        assert evidence.statistics
        (layer,) = site.layers
        weight = layer.read_weight(evidence.network)
        influence = evidence.influences.get(layer.name)
        if influence:
            importance = influence.diagonal * np.float32(influence.scale)
        else:
            importance = np.ones((layer.groups, layer.outputs), np.float32)
        ranges = evidence.statistics.ranges.get(layer.sources[0])
        noise = NoiseModel.of(layer, weight, ranges, importance)

        losses = storage_losses(layer, noise)
        if ranges and site.detail.can_run_in_integers:
            losses |= integer_losses(layer, noise, evidence.statistics.ranges, site.detail)

        loss_scale = 1.0
        if not influence:  # Then the loss goes by the share of the layer's output that is wrong.
            whole_loss = noise.whole_loss if noise.whole_loss else 1
            loss_scale = ASSUMED_WHOLE_LOSS / whole_loss
        estimates: dict[Candidate, float] = {
            (name,): loss * loss_scale for name, loss in losses.items()
        }
        if not site.detail.is_before_a_choice:
            return Offer(estimates)
        # No estimate sees a choice change, so one format is run, which corrects them all.
        simulate = functools.partial(simulate_int8_weight, layer, weight)
        return Offer(estimates, {("weights",): simulate}, {"predicted": estimates[("weights",)]})

    def smallest(self, site: Site) -> list[Candidate]:
        (layer,) = site.layers
        return [
            (name,)
            for name in ("weights", "float16")
            if self.allows(name) and FORMATS[name].weight_bytes < layer.itemsize
        ]

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        """Return the allowed formats, each with a worth that follows the time and size it saves."""
        assert working.costs
        (layer,) = site.layers
        time_share = _time_share(layer, working.layers, working.costs)
        size_share = share_of_weights(layer, working.layers)
        predicted = curve.facts.get("predicted", math.inf)
        upsets_a_choice = curve.measured.get(("weights",), 0) > _UPSETTING_FACTOR * predicted
        options = [Option(None, 0.0)]
        for candidate, loss in curve.losses.items():
            (name,) = candidate
            if self.allows(name):
                time_saved = time_share * (1 - _relative_time(name, layer, site.detail))
                size_saved = size_share * (1 - FORMATS[name].weight_bytes / layer.itemsize)
                worth = _WORTH * (time_saved + size_saved) / 2
                is_worthless = upsets_a_choice and loss > _MOST_LOSS_BY_CHOICES
                options.append(Option(candidate, loss, 0.0 if is_worthless else worth))
        return options

    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        (name,) = candidate
        layer_format = FORMATS[name]
        channel_bytes = (layer_format.bytes_per_input, layer_format.bytes_per_output)
        if site.layers[0].kind == "table":  # Its scales belong to its rows, which are its inputs.
            channel_bytes = (layer_format.bytes_per_output, layer_format.bytes_per_input)
        convert = functools.partial(convert_for_timing, name) if layer_format.is_integer else None
        weight_format = WeightFormat(name, layer_format.weight_bytes, channel_bytes, convert)
        return {site.name: Change(weight_format=weight_format)}

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        layer_format = FORMATS[candidate[0]]
        facts = {"choice": layer_format.description, "precision": layer_format.precision}
        if self.asked.vnni and layer_format.is_integer:
            facts["needs"] = "VNNI"
        return facts

    def finish(self, network: Network, picks: Sequence[Pick], fitting: Fitting | None) -> Network:
        formats = chosen_formats(network, picks)
        integer_layers = set(conversion.integer_layers(network, formats))
        for layer, name in formats.items():
            # A factor may be unable to run in integers, although the layer that it came from could.
            if FORMATS[name].is_integer and layer not in integer_layers:
                formats[layer] = "weights"
        if fitting is None:
            return conversion.convert_shape_only(network, formats)
        max_integer = INT8_MAX if self.asked.vnni else SAFE_MAX
        return conversion.convert(network, formats, max_integer, fitting)


def chosen_formats(network: Network, picks: Sequence[Pick]) -> dict[Layer, str]:
    """Return the name of each picked layer's format. Factors take that of their original layer."""
    by_original_weight = {pick.site.layers[0].weight: pick.candidate[0] for pick in picks}
    formats = {}
    for layer in find_layers(network):
        original_weight = network.origins.get(layer.weight, layer.weight)
        if original_weight in by_original_weight and not layer.skip_reason:
            formats[layer] = by_original_weight[original_weight]
    return formats


def convert_for_timing(format_name: str, network: Network) -> Network:
    """Give all of a network's layers one format, with arbitrary parameters."""
    return conversion.convert_shape_only(network, dict.fromkeys(find_layers(network), format_name))


def share_of_weights(layer: Layer, layers: Sequence[Layer]) -> float:
    return layer.weight_size / sum(other.weight_size for other in layers)


def _time_share(layer: Layer, layers: Sequence[Layer], costs: Costs) -> float:
    """Estimate the share of the model's time that a layer would take, if it stayed in float."""
    share = costs.layer_macs(layer, Change()) / max(costs.total_macs, 1)
    if layer.kind == "conv":
        all_values = sum(_count_values_moved(other, costs) for other in layers)
        share += _CONVERSION_TIME * _count_values_moved(layer, costs) / max(all_values, 1)
    return share


def _count_values_moved(layer: Layer, costs: Costs) -> int:
    """Count the values that a layer reads and writes for one row."""
    return costs.count_values([name for use in layer.uses for name in (use.source, use.result)])


def _relative_time(format_name: str, layer: Layer, around: Surroundings) -> float:
    """Return a format's time as a share of float32's. Most divisors of convolutions are free."""
    if format_name == "smoothed" and layer.kind == "matrix":
        smoothed_time = FORMATS["static"].relative_time + _SMOOTHING_OUTPUTS / layer.outputs
        return min(smoothed_time, FORMATS["smoothed"].relative_time)
    if format_name != "smoothed" or around.source_group is None:
        return FORMATS[format_name].relative_time
    undividing_time = _UNDIVIDING_TIME if around.source_group.has_activation else 0
    return FORMATS["static"].relative_time + undividing_time
