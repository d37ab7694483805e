"""Find the layers that can be factorised, and write a layer's factors as ONNX nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.moments import Moments
from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.graph.editor import Edit, NetworkEditor, set_constants
from ndspark.compress.graph.footprint import (
    Candidate,
    Change,
    Footprint,
    Site,
    SizedFactor,
    Skipped,
    is_simd_aligned,
)
from ndspark.compress.graph.layers import MAX_COVARIANCE_WIDTH, Layer, LayerUse
from ndspark.compress.graph.network import Network
from ndspark.compress.recover.refit import Solver
from ndspark.compress.techniques.base import Option, Pick, Technique, WorkingModel, rounded_up
from ndspark.compress.techniques.lowrank import blind, forms
from ndspark.compress.techniques.lowrank.forms import Choice
from ndspark.compress.techniques.lowrank.ladder import climb
from ndspark.compress.techniques.lowrank.solve import Fit, Problem, Solution
from ndspark.spark_ext.errors import UserError

_MIN_CHANNELS = 8
_STEPS = 120


class Factorise(Technique):
    """A site is a layer, and a candidate is a method with its ranks."""

    name = "factorise"
    needs_rows = False

    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]:
        sites, left = [], []
        for layer in working.free:
            share = self.asked.force.get(layer.name)
            if reason := _reason(layer) or (share == 1 and "it was forced to keep its size"):
                if share and share < 1:
                    raise UserError(f"the layer {layer.name!r} cannot be forced: {reason}.")
                left.append(Skipped(layer.name, "layer", reason))
            else:
                sites.append(Site(self.name, layer.name, (layer,)))
        return sites, left

    def offer(self, site: Site, evidence: Evidence) -> Offer:
        (layer,), network = site.layers, evidence.network
        if evidence.statistics is None and not evidence.runs_candidates:
            errors, ceiling = blind.estimate(layer, layer.read_weight(network))
            return Offer(dict(errors.items()), facts={"ceiling": ceiling})
        moments = evidence.statistics.moments[layer.name] if evidence.statistics else None
        influence = evidence.influences.get(layer.name)
        problem = Problem(layer, layer.read_weight(network), moments, influence)
        errors, rungs = climb(problem, thorough=evidence.runs_candidates)
        return Offer(
            {choice: error * problem.loss for choice, error in errors.items()},
            {choice: functools.partial(_edit, problem, fit) for choice, fit in rungs.items()},
        )

    def smallest(self, site: Site) -> list[Candidate]:
        methods = forms.methods(site.layers[0])
        return [Choice(method, (1,) * (1 + (method == "tucker2"))) for method in methods]

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        """No choice has more parameters or MACs than the layer, but for a table's product."""
        (layer,), costs = site.layers, working.costs
        found = {Choice(*candidate): loss for candidate, loss in curve.losses.items()}
        if costs and layer.kind != "table":
            whole = costs.layer_macs(layer, Change())
            found = {
                c: v
                for c, v in found.items()
                if costs.layer_macs(layer, forms.change(layer, c)) <= whole
            }
        if share := self.asked.force.get(layer.name):
            found = _within(layer, found, share)
        if self.asked.aligned:
            even = {c: loss for c, loss in found.items() if all(map(is_simd_aligned, c.ranks))}
            found = even or (found if share else {})
        if share:
            return [Option(*min(found.items(), key=lambda pair: pair[1]))]
        if ceiling := curve.facts.get("ceiling"):  # VBMF's ranks, which may only be tightened
            tighter = [c for c in found if all(map(int.__le__, c.ranks, ceiling[1]))]
            if tighter and (self.asked.aligned or Choice(ceiling[0], tuple(ceiling[1])) in found):
                return [Option(choice, found[choice]) for choice in tighter]
        return [Option(None, 0.0), *(Option(*pair) for pair in found.items())]

    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        return {site.name: forms.change(site.layers[0], Choice(*candidate))}

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        method, ranks = candidate
        choice = f"{method}, rank {' and '.join(map(str, ranks))}"
        return {"choice": choice, "method": method, "ranks": list(ranks)}

    def solver(self, pick: Pick, *, shape_only: bool) -> Solver:
        return functools.partial(placeholder if shape_only else _solve, Choice(*pick.candidate))


def _reason(layer: Layer) -> str | None:
    if min(layer.inputs, layer.outputs) < _MIN_CHANNELS:
        each = " in each group" if layer.groups > 1 else ""
        found = f"{layer.inputs} in, {layer.outputs} out"
        return f"it has fewer than {_MIN_CHANNELS} channels{each} ({found})"
    if layer.is_wide and layer.outputs > MAX_COVARIANCE_WIDTH:
        return f"both its sides are wider than {MAX_COVARIANCE_WIDTH}"
    return None


def _within(layer: Layer, losses: dict[Choice, float], share: float) -> dict[Choice, float]:
    sizes = {choice: forms.parameters(layer, choice) for choice in losses}
    if not (
        small := {c: loss for c, loss in losses.items() if sizes[c] <= share * layer.weight_size}
    ):
        least = rounded_up(min(sizes.values(), default=layer.weight_size) / layer.weight_size)
        raise UserError(
            f"the layer {layer.name!r} cannot be forced to {share}. "
            f"The smallest share it can reach is {least}."
        )
    return small


def _solve(
    choice: Choice,
    network: Network,
    layer: Layer,
    moments: Moments | None,
    influence: Influence | None,
) -> Edit:
    problem = Problem(layer, layer.read_weight(network), moments, influence)
    return _edit(problem, problem.fit(choice, _STEPS))


def _edit(problem: Problem, fit: Fit) -> Edit:
    return functools.partial(rewrite, problem.layer, fit.choice, problem.solution(fit))


def placeholder(choice: Choice, network: Network, layer: Layer, *_: Any) -> Edit:
    """Return an edit of the right shapes with random weights, which is enough for a timing."""
    random, weights = np.random.default_rng(0), []
    for factor in forms.factors(layer, choice):
        shape = (layer.groups, factor.outputs, factor.taps(layer), factor.inputs)
        weights.append((random.random(shape, np.float32) - 0.5) / (shape[2] * shape[3]) ** 0.5)
    return functools.partial(rewrite, layer, choice, Solution(weights, None))


def rewrite(layer: Layer, choice: Choice, solution: Solution, editor: NetworkEditor) -> None:
    set_constants(layer.shifted_bias(editor.network, solution.shift), editor)
    dtype, chain, names = editor.network.array(layer.weight).dtype, forms.factors(layer, choice), []
    for index, (factor, weight) in enumerate(zip(chain, solution.weights, strict=True)):
        if layer.kind == "conv":
            stored = np.moveaxis(weight.reshape(-1, *_kernel(layer, factor), factor.inputs), -1, 1)
        else:
            stored = weight[0, :, 0].T
        wish = f"{layer.weight}/factor{index}"
        names.append(editor.add_constant(wish, stored.astype(dtype, order="C"), layer.weight))
    for use in layer.uses:
        editor.move_before(use.result)
        if layer.kind == "conv":
            editor.replace_value(use.result, _convolutions(editor, layer, use, chain, names))
        else:
            editor.replace_value(use.result, _products(editor, use, names))


def _kernel(layer: Layer, factor: SizedFactor) -> list[int]:
    return [size if axis in factor.axes else 1 for axis, size in enumerate(layer.kernel)]


def _convolutions(
    editor: NetworkEditor,
    layer: Layer,
    use: LayerUse,
    chain: Sequence[SizedFactor],
    names: Sequence[str],
) -> str:
    """Only the last factor has a bias, so zero padding means the same before any of them."""
    old, rank, source = editor.network.producers[use.result], len(layer.kernel), use.source
    for index, (factor, weight) in enumerate(zip(chain, names, strict=True)):
        options: dict[str, Any] = {
            "kernel_shape": _kernel(layer, factor),
            "group": layer.groups * (factor.outputs if factor.depthwise else 1),
        }
        for key, neutral in (("strides", 1), ("dilations", 1), ("pads", 0)):
            if key in old.attributes:
                values = enumerate(old.attributes[key])
                options[key] = [v if at % rank in factor.axes else neutral for at, v in values]
        if factor.axes and "auto_pad" in old.attributes:
            options["auto_pad"] = old.attributes["auto_pad"]
        bias = old.input[2:] if index == len(chain) - 1 else ()
        source = editor.add_node(
            "Conv", [source, weight, *bias], f"{use.result}/factor{index}", **options
        )
    return source


def _products(editor: NetworkEditor, use: LayerUse, names: Sequence[str]) -> str:
    old = editor.network.producers[use.result]

    def add(op: str, *inputs: str, **options: Any) -> str:
        return editor.add_node(op, inputs, f"{use.result}/factor", **options)

    first, second = [add("Transpose", name) for name in names[::-1]] if use.flipped else names
    source = add("Transpose", use.source) if old.attributes.get("transA") else use.source
    hidden = add("Gather", first, source) if use.is_lookup else add("MatMul", source, first)
    scaling = {key: value for key, value in old.attributes.items() if key in ("alpha", "beta")}
    return add(
        "MatMul" if use.is_lookup else old.op_type, hidden, second, *old.input[2:], **scaling
    )
