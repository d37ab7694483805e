"""Apply a plan's picks to the working model, by calling each technique at its moments."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.editor import apply_edits
from ndspark.compress.graph.fusions import prevent_fusions
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.recover.refit import LayerRefit, Solver, can_refit, dense, refit
from ndspark.compress.techniques.base import Fitting, Pick, WorkingModel
from ndspark.compress.techniques.choosing import Techniques, position_techniques

PRECISION_STAGE = "int8"  # The report's name for the time that rounding to any precision takes.


@dataclass(frozen=True)
class Fitter:
    """Builds the network that some picks describe: first its shapes, and then its precisions."""

    working: WorkingModel
    techniques: Techniques
    workspace: Workspace
    runner: TaskRunner
    progress: Progress
    prevented_fusions: Sequence[str] = ()  # onnxruntime's fusions that slow this model down

    def stage(self, name: str) -> AbstractContextManager[None]:
        """Count the time of a block of work toward this stage of the job."""
        return self.runner.timings.stage(name)

    def shape_only(self, picks: Sequence[Pick]) -> Network:
        """Cut and factorise with arbitrary weights, which is much quicker than fitting them."""
        network, _ = self._reshape(self._before_cuts(picks, None), picks)
        solvers = self._solvers(picks, shape_only=True)
        edits = [
            solvers[layer.weight](network, layer, None, None)
            for layer in find_layers(network)
            if layer.weight in solvers
        ]
        return self._after_cuts(apply_edits(network, *edits), picks, None)

    def fit(
        self, picks: Sequence[Pick], influences: Mapping[str, Influence]
    ) -> tuple[Network, list[str]]:
        """Cut and factorise, and fit the weights on rows. Also name the layers that were fitted.

        A layer that keeps its shape is refitted too if it comes after a cut, to make up for that.
        """
        with self.stage("fit"):
            fitting = Fitting(self.workspace, self.runner, self.progress)
            uncut = self._before_cuts(picks, fitting)
            network, kept_channels = self._reshape(uncut, picks)
            solvers, first_cut = self._solvers(picks, shape_only=False), self._first_cut(picks)
            originals = {layer.weight: layer for layer in self.working.free}
            fits = []
            for layer in find_layers(network):
                original = originals.get(layer.weight)
                if original is None or layer.skip_reason:
                    continue
                solver = solvers.get(layer.weight)
                follows_a_cut = original.position >= first_cut
                if (
                    solver is None
                    and self.workspace.has_rows
                    and follows_a_cut
                    and can_refit(layer)
                ):
                    solver = dense
                if solver is not None:
                    kept = kept_channels.get(layer.weight)
                    influence = _of_kept_channels(influences.get(original.name), layer, kept)
                    fits.append(LayerRefit(layer, solver, influence, kept))
            network = self._after_cuts(self._refit(uncut, network, fits), picks, fitting)
        return network, [originals[fit.layer.weight].name for fit in fits]

    def finish(self, network: Network, picks: Sequence[Pick]) -> Network:
        """Round a fitted network to the chosen precisions, with scales that suit the rows."""
        with self.stage(PRECISION_STAGE):
            return self._finish(network, picks, Fitting(self.workspace, self.runner, self.progress))

    def finish_shape_only(self, network: Network, picks: Sequence[Pick]) -> Network:
        """Give a network the chosen precisions with arbitrary scales, to be sized or timed."""
        return self._finish(network, picks, None)

    def cuts(self, picks: Sequence[Pick]) -> list[Pick]:
        """Return the picks that change a layer's shape or positions, and not just its precision."""
        return [pick for pick in picks if self.techniques[pick.site.technique].refits]

    def _finish(self, network: Network, picks: Sequence[Pick], fitting: Fitting | None) -> Network:
        for name, technique in self.techniques.items():
            if its_picks := _picks_of(name, picks):
                with self.runner.broadcast_scope():
                    network = technique.finish(network, its_picks, fitting)
        return prevent_fusions(network, self.prevented_fusions)

    def _before_cuts(self, picks: Sequence[Pick], fitting: Fitting | None) -> Network:
        network = self.working.network
        for name, technique in position_techniques(self.techniques).items():
            if its_picks := _picks_of(name, picks):
                with self.runner.broadcast_scope():
                    network = technique.before_cuts(network, its_picks, fitting)
        return network

    def _after_cuts(
        self, network: Network, picks: Sequence[Pick], fitting: Fitting | None
    ) -> Network:
        for name, technique in position_techniques(self.techniques).items():
            if its_picks := _picks_of(name, picks):
                with self.runner.broadcast_scope():
                    network = technique.after_cuts(network, its_picks, fitting)
        return network

    def _refit(self, uncut: Network, network: Network, fits: Sequence[LayerRefit]) -> Network:
        """Fit layers toward the uncut network, whose tensors have as many positions as theirs."""
        workspace, costs = self.workspace, self.working.costs
        with self.runner.broadcast_scope():
            if fits and uncut is not self.working.network:
                workspace = replace(workspace, network=self.runner.broadcast(uncut))
                costs = Costs.measure(uncut, self.working.row)
            return refit(uncut, network, fits, workspace, costs, self.runner, self.progress)

    def _reshape(
        self, network: Network, picks: Sequence[Pick]
    ) -> tuple[Network, dict[str, np.ndarray]]:
        """Return the reshaped network, and which of its original channels each weight keeps."""
        kept_channels: dict[str, np.ndarray] = {}
        for name, technique in self.techniques.items():
            if its_picks := _picks_of(name, picks):
                network, kept_now = technique.reshape(network, its_picks)
                for weight, kept in kept_now.items():
                    earlier = kept_channels.get(weight)
                    kept_channels[weight] = kept if earlier is None else earlier[kept]
        return network, kept_channels

    def _solvers(self, picks: Sequence[Pick], *, shape_only: bool) -> dict[str, Solver]:
        """Return the solver of each weight that has one."""
        solvers = {}
        for pick in picks:
            solver = self.techniques[pick.site.technique].solver(pick, shape_only=shape_only)
            if solver is not None:
                solvers[pick.site.layers[0].weight] = solver
        return solvers

    def _first_cut(self, picks: Sequence[Pick]) -> float:
        """Return the position in the graph of the first layer that is cut."""
        of_positions = position_techniques(self.techniques)
        sites = [pick.site for pick in self.cuts(picks) if pick.site.technique not in of_positions]
        return min((site.layers[0].position for site in sites), default=math.inf)


def _picks_of(technique: str, picks: Sequence[Pick]) -> list[Pick]:
    return [pick for pick in picks if pick.site.technique == technique]


def _of_kept_channels(
    influence: Influence | None, layer: Layer, kept: np.ndarray | None
) -> Influence | None:
    """Narrow a layer's influence to the channels that pruning kept. A grouped layer loses it."""
    if influence is None or kept is None:
        return influence
    return influence.select_outputs(kept) if layer.groups == len(influence.matrix) == 1 else None
