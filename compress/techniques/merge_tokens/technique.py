"""The technique "merge-tokens". `positions.PositionTechnique` says what each method is for."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.graph.editor import apply_edits
from ndspark.compress.graph.footprint import Candidate, FewerPositions, Overhead, Site, Skipped
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.probing import Shape, shapes_by_tensor
from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.compress.techniques.base import Fitting, Pick, WorkingModel
from ndspark.compress.techniques.merge_tokens import losses, writing
from ndspark.compress.techniques.merge_tokens.attention import Attention, find_attention
from ndspark.compress.techniques.merge_tokens.checking import SHORT_ROW, check_stack
from ndspark.compress.techniques.merge_tokens.following import Obstacle
from ndspark.compress.techniques.merge_tokens.merging import RULES, kept_count
from ndspark.compress.techniques.merge_tokens.rewriting import CheckedStack, merge_tokens
from ndspark.compress.techniques.merge_tokens.shortcuts import add_shortcuts
from ndspark.compress.techniques.merge_tokens.stacks import Stack, find_stack
from ndspark.compress.techniques.positions import Measuring, PositionTechnique
from ndspark.ml.graph.editing.ir_nodes import name_of

# Besides its two products, a merge passes so many times over the states and over their cosines.
_PASSES_OVER_STATES, _PASSES_OVER_COSINES = 6, 8
_LEAST_ADDED_SHARE = 0.1  # After an earlier merge, a pick still adds this share of its own loss.


class _BlockSite(NamedTuple):
    """The detail of a site."""

    checked: CheckedStack
    block: int
    number: int  # the block's place among all the model's, from 1
    macs: int  # those of the whole model, for a row


class MergeTokens(PositionTechnique):
    """A site is a block, and a candidate is `(the share of the original tokens that it leaves,)`.

    A curve's one fact is "rule", which names the one of `merging.RULES` that suits the model.
    """

    name = "merge-tokens"

    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]:
        attentions = find_attention(working.network.model.graph)
        if not attentions:
            return [], [Skipped("the model", "tokens", "it has no attention")]
        checked, reasons = _first_stack(working, attentions)
        skipped = [Skipped(name_of(attentions[0].softmax), "tokens", why) for why in reasons[:1]]
        if checked is None:
            return [], skipped
        assert working.costs
        sites = []
        positions = working.network.activations
        for index, block in enumerate(checked.stack.blocks):
            ends = (positions[name_of(one.product.outputs[0])] for one in attentions)
            number = sum(end < positions[block.states] for end in ends)
            detail = _BlockSite(checked, index, number, working.costs.total_macs)
            sites.append(Site(self.name, f"the tokens after {block.name}", (), detail=detail))
        return sites, skipped

    def measure(self, sites: Sequence[Site], measuring: Measuring) -> list[SensitivityCurve]:
        return losses.measure_curves(sites[0].detail.checked, sites[0].detail.macs, measuring)

    def smallest(self, site: Site) -> list[Candidate]:
        return [(losses.SHARES[-1],)]

    def loss_after(self, pick: Pick, earlier: Pick, curve: SensitivityCurve) -> float:
        """The earlier merge has done a part of this one's work, and borne that part of its loss."""
        whole = curve.losses[pick.candidate]
        return max(whole - curve.losses[earlier.candidate], _LEAST_ADDED_SHARE * whole)

    def positions(
        self, site: Site, candidate: Candidate, shapes: Mapping[str, Shape]
    ) -> FewerPositions:
        checked, block = site.detail.checked, site.detail.block
        stack: Stack = checked.stack
        states = stack.blocks[block].states
        length, width = shapes[states][stack.token_axis(states)], shapes[states][2]
        kept = kept_count(length, candidate[0], checked.least)
        shares = {
            name: (kept / length) ** len(tensor.sizes)
            for name, tensor in stack.tensors.items()
            if tensor.depth > block
        }
        values = length * (_PASSES_OVER_STATES * width + _PASSES_OVER_COSINES * length)
        return FewerPositions(shares, Overhead(states, (length + kept) * length * width, values))

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        return {"choice": f"{candidate[0]:.0%} of the tokens from block {site.detail.number}"}

    def after_cuts(
        self, network: Network, picks: Sequence[Pick], fitting: Fitting | None
    ) -> Network:
        shares = {pick.site.detail.block: pick.candidate[0] for pick in picks}
        rule = picks[0].facts.get("rule", next(iter(RULES)))
        checked = picks[0].site.detail.checked
        return apply_edits(network, functools.partial(merge_tokens, checked, shares, rule))

    def finish(self, network: Network, picks: Sequence[Pick], fitting: Fitting | None) -> Network:
        """Let short rows pass by the merges, unless the network has yet to be trained through."""
        least = picks[0].site.detail.checked.least
        if least != SHORT_ROW or (self.asked.distill and self.asked.trainable_precision):
            return network
        blocks = [pick.site.detail.block for pick in picks]
        return apply_edits(network, functools.partial(add_shortcuts, blocks, least))


def _first_stack(
    working: WorkingModel, attentions: Sequence[Attention]
) -> tuple[CheckedStack | None, list[str]]:
    """Return the first stack that can be merged, and the obstacles that were met before it.

    A model may end in plain blocks after some that have windows, so each start is tried.
    """
    network = working.network
    if network.opset < writing.LEAST_OPSET:
        return None, [f"its opset is {network.opset}, and merging needs {writing.LEAST_OPSET}"]
    if any(node.name.startswith(f"{writing.SCOPE}/") for node in network.nodes):
        return None, ["its tokens are merged already"]
    shapes = ProbedShapes(network.model, shapes_by_tensor(working.probes))
    reasons: list[str] = []
    for first in range(len(attentions)):
        stack = None
        try:
            if stack := find_stack(network, attentions[first:], shapes):
                return check_stack(working, stack), reasons
        except Obstacle as obstacle:
            reasons.append(str(obstacle))
            if stack:  # Runs are slow, and its later blocks would fail them in the same way.
                break
    return None, reasons or ["it has only one block"]
