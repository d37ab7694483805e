"""The report's entries for each site and each layer: what was done to it, or why nothing was."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.graph import footprint
from ndspark.compress.graph.costs import MeanCosts
from ndspark.compress.graph.footprint import Candidate, Change, Site, Skipped
from ndspark.compress.graph.layers import Layer
from ndspark.compress.plan.planner import Planner
from ndspark.compress.plan.trial import Trial
from ndspark.compress.report.facts import Facts
from ndspark.compress.techniques.base import Option, WorkingModel
from ndspark.compress.techniques.choosing import Techniques, position_techniques

_PARTICIPLES = {
    "prune": "pruned",
    "factorise": "factorised",
    "quantise": "quantised",
    "quantise in blocks": "quantised",
}


@dataclass(frozen=True)
class LayerReporter:
    """Describes any result of one job, layer by layer."""

    working: WorkingModel
    techniques: Techniques
    curves: Mapping[Site, SensitivityCurve]
    skipped: Sequence[Skipped]
    planner: Planner
    costs: MeanCosts | None  # of the working model, on the rows that MACs are counted for
    is_timed: bool  # The budget is latency.
    is_blind: bool  # There were neither rows nor an `eval_func`.
    has_max_drop: bool

    def facts(self, result: Trial) -> Facts:
        """Return the report's `sites`, `layers`, `left` and `positions`."""
        chosen: Mapping[Site, Option] = {}
        changes: Mapping[str, Change] = {}
        if result.plan is not None:
            chosen = self.planner.chosen(result.plan)
            changes = self.planner.allocation.changes(result.plan)
        sites = [self._site(site, chosen.get(site, Option(None, 0.0))) for site in self.curves]
        deepest_cuts = self.planner.allocation.changes(self.planner.cheapest)
        in_baseline = _quantised_by_onnxruntime(result)
        in_plain_int8 = _with_plain_int8(result)
        layers = []
        for layer in self.working.layers:
            change = changes.get(layer.name, Change())
            entry = self._layer(layer, change, sites)
            if layer.weight in in_baseline:
                entry |= {"precision": "int8", "choices": ["int8, by onnxruntime's quantiser"]}
            entry["reason"] = entry["float_reason"] = None
            if _keeps_shape(change):
                deepest_cut = deepest_cuts.get(layer.name, Change())
                entry["reason"] = self._why_uncut(layer, deepest_cut, result)
            if not entry["precision"] and change.share:  # A share of 0 means that it is removed.
                entry["float_reason"] = self._why_unquantised(layer, result)
            entry["refitted"] = layer.name in result.refitted
            is_trained = bool(result.distillation and result.distillation["kept"])
            entry["distilled"] = is_trained and layer.name not in self.working.fixed
            entry["outcome"] = _outcome(entry, sites)
            if entry["precision"] == "int4" and layer.weight in in_plain_int8:
                entry["outcome"] += "; what a cut left too narrow for a block is in int8"
            layers.append(entry)
        left = [
            {"name": one.name, "what": one.kind, "reason": one.reason}
            for one in self.skipped
            if one.kind != "layer"
        ]
        positions = self._positions(sites, result)
        return {"layers": layers, "sites": sites, "left": left, "positions": positions}

    def _positions(self, sites: Sequence[Facts], result: Trial) -> list[Facts]:
        """Say what each method of fewer positions chose, or why it was not used."""
        entries = []
        for name in position_techniques(self.techniques):
            choices = [site["choice"] for site in sites if site["technique"] == name]
            reasons = (one.reason for one in self.skipped if one.technique == name)
            reason = None
            if not choices:
                reason = next(reasons, None)
            elif not any(choices):
                reason = self._why_unchosen(result)
            entries.append(
                {"method": name, "choices": list(filter(None, choices)), "reason": reason}
            )
        return entries

    def _site(self, site: Site, option: Option) -> Facts:
        technique, measured = self.techniques[site.technique], self.curves[site].measured
        layers = {layer.name: layer for layer in self.working.layers}
        candidates = [*measured, option.candidate] if option.candidate else list(measured)
        footprints = {
            candidate: self.planner.footprint(site, candidate) for candidate in candidates
        }
        affected = {
            name: layers[name] for one in footprints.values() for name in one if name in layers
        }

        def share(candidate: Candidate) -> float:
            """Return the share that stays of the parameters of all layers that the site affects.

            A layer that has fewer positions counts as smaller by as much.
            """
            kept = 0.0
            for name, layer in affected.items():
                change = footprints[candidate].get(name, Change())
                kept += footprint.parameters(layer, change) * change.positions
            whole = sum(layer.weight_size for layer in affected.values())
            return float(kept / whole) if whole else 1.0

        choice: Facts = {"choice": None, "layers": [], "share": 1.0}
        if option.candidate:
            choice = {
                **technique.describe(site, option.candidate),
                "layers": [name for name in footprints[option.candidate] if name in layers],
                "share": share(option.candidate),
            }
        return {
            "name": site.name,
            "technique": site.technique,
            **choice,
            "loss": option.loss,
            "sensitivity": [
                {"share": share(candidate), **technique.describe(site, candidate), "loss": loss}
                for candidate, loss in measured.items()
            ],
        }

    def _layer(self, layer: Layer, change: Change, sites: Sequence[Facts]) -> Facts:
        """Describe a layer. A site that consists of this layer alone has the layer's name."""
        own_sites = [site for site in sites if site["name"] == layer.name]
        weight = self.working.network.constants.get(layer.weight)
        costs = None if layer.skip_reason else self.costs
        parameters_after = layer.weight_size
        if not layer.skip_reason:
            parameters_after = int(footprint.parameters(layer, change))
        return {
            "name": layer.name,
            "op": layer.op_type,
            "shape": None if weight is None else list(weight.shape),
            **{
                key: next((site[key] for site in own_sites if key in site), None)
                for key in ("method", "ranks", "precision")
            },
            "choices": self._choices(layer, sites),
            "loss": sum(site["loss"] for site in own_sites),
            "parameters": layer.weight_size,
            "parameters_after": parameters_after,
            "macs": costs.layer_macs(layer, Change()) if costs else None,
            "macs_after": costs.layer_macs(layer, change) if costs else None,
            "sensitivity": [point for site in own_sites for point in site["sensitivity"]],
        }

    def _choices(self, layer: Layer, sites: Sequence[Facts]) -> list[str]:
        """List what was chosen for a layer. Only the last site to take its positions counts."""
        of_positions = position_techniques(self.techniques)
        its_sites = [site for site in sites if layer.name in site["layers"]]
        last = {site["technique"]: site for site in its_sites}
        return [
            site["choice"]
            for site in its_sites
            if site["technique"] not in of_positions or site is last[site["technique"]]
        ]

    def _why_uncut(self, layer: Layer, deepest_cut: Change, result: Trial) -> str | None:
        """Say why a layer keeps its shape. `deepest_cut` is its change in the cheapest plan."""
        skipped = {one.name: one.reason for one in self.skipped if one.kind == "layer"}
        if reason := self.working.fixed.get(layer.name) or skipped.get(layer.name):
            return reason
        methods = {name for name, technique in self.techniques.items() if technique.refits}
        if methods <= position_techniques(self.techniques).keys():
            return None
        if _keeps_shape(deepest_cut) and not result.is_int8_baseline:
            return "no cut of it is faster" if self.is_timed else "no cut of it costs less"
        return self._why_unchosen(result)

    def _why_unchosen(self, result: Trial) -> str:
        """Say why a result does without a cut that it could have had."""
        if result.is_int8_baseline:
            return "the int8 baseline did better than any cut"
        if self.is_blind:
            return "VBMF finds no low rank in it, and the budget does not need it"
        if self.has_max_drop:
            return "it would lose too much for what it saves"
        return "the budget is met at less loss without it"

    def _why_unquantised(self, layer: Layer, result: Trial) -> str | None:
        """Say why a layer keeps its precision, if the job quantises."""
        if all(technique.refits for technique in self.techniques.values()):
            return None
        if result.is_int8_baseline:
            return "onnxruntime's quantiser left it"
        if reason := self.working.fixed.get(layer.name):
            return reason
        if layer.name in result.returned_to_float:
            return "it lost too much when it was quantised"
        if layer.itemsize > 4:
            return "its weight is float64"
        return "it would lose more than it saves"


def _quantised_by_onnxruntime(result: Trial) -> set[str]:
    """If the result is the int8 baseline, name the weights that it holds in int8."""
    if not result.is_int8_baseline:
        return set()
    names = (tensor.name for tensor in result.model.model.graph.initializer)
    return {name.removesuffix("_quantized") for name in names if name.endswith("_quantized")}


def _with_plain_int8(result: Trial) -> set[str]:
    """Name the weights that are stored in int8 without blocks, or that have a factor which is."""
    tensors = result.model.model.graph.initializer
    names = (tensor.name for tensor in tensors if tensor.data_type == TensorProto.INT8)
    return {re.sub(r"(/factor\d+)?/int8$", "", name) for name in names}


def _outcome(layer: Facts, sites: Sequence[Facts]) -> str:
    """Say in words all that happened to a layer, and why anything that was asked for did not."""
    techniques = {site["choice"]: site["technique"] for site in sites}
    done = []
    for choice in layer["choices"]:
        technique = techniques.get(choice, "quantise")  # The int8 baseline has no sites.
        done.append(f"{_PARTICIPLES.get(technique, technique)} ({choice})")
    reason, float_reason = layer["reason"], layer["float_reason"]
    if reason and layer["refitted"]:  # That a cut layer has new values goes without saying.
        done.append("refitted")
    if layer["distilled"]:
        done.append("distilled")
    if not done and reason and float_reason in (None, reason):
        return f"unchanged: {reason}"
    if reason:
        done.append(f"not cut: {reason}")
    if float_reason:
        done.append(f"not quantised: {float_reason}")
    return "; ".join(done) or "unchanged"


def _keeps_shape(change: Change) -> bool:
    """Say whether a change does nothing to a layer but, perhaps, to its precision or positions."""
    return change._replace(weight_format=None, positions=1.0) == Change()
