"""Offer each layer its precisions, and write the chosen ones into the fitted network."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.analysis.ranges import ChannelRanges
from ndspark.compress.analysis.statistics import StatisticsRequest
from ndspark.compress.graph.editor import NetworkEditor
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
from ndspark.compress.techniques.quantize import rounding
from ndspark.compress.techniques.quantize.balancing import balanced
from ndspark.compress.techniques.quantize.calibration import calibrate, noise_of
from ndspark.compress.techniques.quantize.nodes import Writer
from ndspark.compress.techniques.quantize.regions import find_regions, float_pools, leading_to
from ndspark.compress.techniques.quantize.rounding import Grid, Rounded
from ndspark.spark_ext.errors import UserError


class _Form(NamedTuple):
    precision: str
    words: str
    weight_bytes: int
    channel_bytes: tuple[int, int]
    time: float  # as a share of float32's, roughly. A latency budget measures it


_FORMS = {
    "static": _Form("int8", "int8, static", 1, (0, 9), 0.3),
    "smoothed": _Form("int8", "int8, static, outliers smoothed", 1, (4, 9), 0.33),
    "dynamic": _Form("int8", "int8, a scale for each position", 1, (0, 5), 0.4),
    "weights": _Form("int8", "int8 weights, float arithmetic", 1, (0, 4), 1.0),
    "float16": _Form("float16", "float16 weights", 2, (0, 0), 1.0),
}
_WORTH = 0.1  # the loss that a user who asks for a precision accepts for all the time and size
_BORDERS = 0.5  # of the time, to change the type and layout of all that layers read and write
_CLAMPING = Grid(0.02, 0)  # a sketch's. Like a real one, it lets a kernel absorb ReLU or ReLU6
_SAFE = 63  # without VNNI, x86 adds two products in 16 bits, which larger weights overflow


class Quantise(Technique):
    """A site is a layer, and a candidate is one of the forms."""

    name = "quantise"
    refits = False

    @property
    def wanted(self) -> bool:
        return bool(self.asked.precision) and not self.asked.int4

    @property
    def least_opset(self) -> int:
        """Integers need a scale for each channel, and a Reshape that keeps an empty axis."""
        return 14 if self.asked.int8 or self.asked.int4 else super().least_opset

    def prepare(self, working: WorkingModel, batches: Sequence[Tensors]) -> Network:
        return balanced(working, batches) if self.asked.int8 else working.network

    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]:
        sites = [Site(self.name, x.name, (x,), covariances=False) for x in working.free]
        sites = [site for site in sites if site.layers[0].itemsize <= 4]
        if not any(layer.itemsize <= 4 and not layer.skip_reason for layer in working.layers):
            why = explain_skips(layer.skip_reason for layer in working.layers if layer.skip_reason)
            raise UserError(
                f"{self.asked.precision[0]} needs weights in float32 or float16, "
                f"and the model has none that can be rounded.{why}"
            )
        return sites, []

    def request(self, site: Site) -> StatisticsRequest:
        (layer,) = site.layers
        return StatisticsRequest(
            tensors={} if layer.kind == "table" else {layer.sources[0]: _axis(layer)}
        )

    def offer(self, site: Site, evidence: Evidence) -> Offer:
        assert evidence.statistics
        (layer,), network = site.layers, evidence.network
        weight, influence = layer.read_weight(network), evidence.influences.get(layer.name)
        importance = np.ones((layer.groups, layer.outputs), np.float32)
        if influence:
            importance = influence.diagonal * np.float32(influence.scale)
        ranges = evidence.statistics.ranges.get(layer.sources[0])
        noise = noise_of(layer, weight, ranges, importance)
        losses = {"weights": noise.of_weights(127), "float16": noise.signal * 1e-7}
        if layer.kind == "table":
            losses["weights"] = float(
                np.mean(rounding.steps_of(weight[:, :, 0].mT, 127) ** 2) * importance.sum() / 12
            )
        elif ranges and _multiplies(network, layer):
            losses["static"] = noise.on(_grid(layer, ranges), _SAFE)
            if layer.kind == "matrix":
                losses["smoothed"] = noise.on(rounding.smoothed([noise], ranges, _SAFE), _SAFE)
                losses["dynamic"] = (
                    noise.of_inputs(ranges.mean_square_peak / 127**2 / 12)
                    + noise.of_weights(_SAFE) / 2
                )
        if layer.itemsize == 2 or np.abs(weight).max() > np.finfo(np.float16).max:
            del losses["float16"]
        unit = 1.0 if influence else 0.25 / (noise.signal or 1)  # else by the share that is missed
        return Offer({(form,): loss * unit for form, loss in losses.items()})

    def smallest(self, site: Site) -> list[Candidate]:
        forms = [form for form in ("weights", "float16") if self._asked((form,))]
        return [(form,) for form in forms if _FORMS[form].weight_bytes < site.layers[0].itemsize]

    def _asked(self, candidate: Candidate) -> bool:
        return _FORMS[candidate[0]].precision in self.asked.precision

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        assert working.costs
        (layer,), options = site.layers, [Option(None, 0.0)]
        time = working.costs.layer_macs(layer, Change()) / (working.costs.total_macs or 1)
        if layer.kind == "conv":  # in float, it makes its neighbours change type and layout
            ends = {x: working.costs.count_values(_ends(x)) for x in working.layers}
            time += _BORDERS * ends[layer] / (sum(ends.values()) or 1)
        size = layer.weight_size / sum(other.weight_size for other in working.layers)
        for candidate in filter(self._asked, curve.losses):
            form = _FORMS[candidate[0]]
            saved = time * (1 - form.time) + size * (1 - form.weight_bytes / layer.itemsize)
            options.append(Option(candidate, curve.losses[candidate], _WORTH * saved / 2))
        return options

    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        (name,), form = candidate, _FORMS[candidate[0]]
        first, second = form.channel_bytes
        channel_bytes = (second, first) if site.layers[0].kind == "table" else (first, second)
        sketch = functools.partial(_sketch, name) if form.time < 1 else None
        return {
            site.name: Change(
                weight_format=WeightFormat(name, form.weight_bytes, channel_bytes, sketch)
            )
        }

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        form = _FORMS[candidate[0]]
        facts = {"choice": form.words, "precision": form.precision}
        return facts | ({"needs": "VNNI"} if self.asked.vnni and form.time < 1 else {})

    def finish(self, network: Network, picks: Sequence[Pick], fitting: Fitting | None) -> Network:
        chosen = {pick.site.layers[0].weight: pick.candidate[0] for pick in picks}
        forms = {}
        for layer in (layer for layer in find_layers(network) if not layer.skip_reason):
            if form := chosen.get(network.origins.get(layer.weight, layer.weight)):
                usable = _FORMS[form].time == 1 or _multiplies(network, layer)
                forms[layer] = form if usable else "weights"
        return _quantised(network, forms, 127 if self.asked.vnni else _SAFE, fitting)


def _ends(layer: Layer) -> list[str]:
    return [name for use in layer.uses for name in (use.source, use.result)]


def _axis(layer: Layer) -> int:
    return 1 if layer.kind == "conv" else -1


def _multiplies(network: Network, layer: Layer) -> bool:
    """Say whether the layer can run on an integer kernel."""
    options = network.producers[layer.uses[0].result].attributes
    plain = not options.get("transA") and options.get("beta", 1.0) == 1.0
    if layer.kind == "conv":  # onnxruntime aborts if it moves a grid onto what a branch reads
        plain = layer.itemsize == 4 and layer.refit_target not in leading_to(
            network, network.captured_activations
        )
    return bool(layer.refit_target) and plain


def _grid(layer: Layer, ranges: ChannelRanges) -> Grid:
    """A matrix's largest inputs are never clipped: in a transformer they carry the most."""
    if layer.kind == "conv":
        return Grid.clipping(ranges.low, ranges.high, ranges.sampled_values)
    return Grid.spanning(ranges.low, ranges.high)


def _sketch(form: str, network: Network) -> Network:
    return _quantised(network, dict.fromkeys(find_layers(network), form), _SAFE, None)


def _quantised(
    network: Network, forms: Mapping[Layer, str], most: int, fitting: Fitting | None
) -> Network:
    integer = {layer: form for layer, form in forms.items() if _FORMS[form].time < 1}
    regions = find_regions(network, [layer for layer in integer if layer.kind == "conv"])
    tensors = list(dict.fromkeys(regions.grids.values()))
    found = calibrate(network, integer, tensors, most, fitting) if fitting and integer else None
    editor = NetworkEditor(network)
    writer, grids = Writer(editor), found.tensors if found else dict.fromkeys(tensors, _CLAMPING)
    for layer, form in forms.items():
        if form == "float16":
            writer.half(layer)
        elif form == "weights":
            flat = layer.read_weight(network).reshape(layer.groups, layer.outputs, -1)
            writer.weights(layer, rounding.nearest(flat.mT if layer.kind == "table" else flat, 127))
        else:
            rounded, shift, grid = (
                found.layers[layer.name] if found else _guess(network, layer, form)
            )
            if layer.kind == "conv":
                writer.convolution(layer, rounded, grids[regions.grids[layer.sources[0]]], shift)
            else:
                writer.matrix(layer, rounded, grid, shift)
    for name, owner in regions.grids.items():
        writer.tensor(name, grids[owner], regions.entries.get(name))
    for name in float_pools(network, regions) if regions.grids else ():
        writer.apart(name)
    return editor.to_network()


def _guess(network: Network, layer: Layer, form: str) -> tuple[Rounded, np.ndarray, Grid | None]:
    flat = layer.read_weight(network).reshape(layer.groups, layer.outputs, -1)
    grid = Grid(smoothing=np.full(layer.inputs, 2, np.float32) if form == "smoothed" else None)
    shift = np.zeros(flat.shape[:2], np.float32)
    return rounding.nearest(flat, _SAFE), shift, None if form == "dynamic" else grid
