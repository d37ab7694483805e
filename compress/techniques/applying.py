"""Apply a plan's picks to the network: as a sketch of the right size, or fitted on rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.runner import Progress, Runner
from ndspark.compress.graph.editor import apply_edits
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.recover.refit import Fit, Solver, can_refit, dense, refit
from ndspark.compress.techniques.base import Fitting, Pick, Technique, WorkingModel


@dataclass(frozen=True)
class Fitter:
    working: WorkingModel
    techniques: Mapping[str, Technique]
    work: Workspace
    runner: Runner
    progress: Progress

    def sketch(self, picks: Sequence[Pick]) -> Network:
        """Cut and factorise with any numbers, which is much quicker than fitting."""
        network, _ = self._reshape(picks)
        solvers, layers = self._solvers(picks, shape_only=True), find_layers(network)
        chosen = (layer for layer in layers if layer.weight in solvers)
        return apply_edits(
            network, *(solvers[one.weight](network, one, None, None) for one in chosen)
        )

    def fit(
        self, picks: Sequence[Pick], influences: Mapping[str, Influence]
    ) -> tuple[Network, list[str]]:
        """Return the network with the picks fitted, and the names of the layers that changed."""
        network, channels = self._reshape(picks)
        solvers, first = self._solvers(picks, shape_only=False), self._first_change(picks)
        free, fits = {layer.weight: layer for layer in self.working.free}, []
        for layer in find_layers(network):
            if not (old := free.get(layer.weight)) or layer.skip_reason:
                continue
            corrects = self.work.rows.count and old.position >= first and can_refit(layer)
            if solver := solvers.get(layer.weight, dense if corrects else None):
                kept = channels.get(layer.weight)
                fits.append(Fit(layer, solver, _of(influences.get(old.name), layer, kept), kept))
        working = self.working
        network = refit(
            working.network, network, fits, self.work, working.costs, self.runner, self.progress
        )
        return network, [free[fit.layer.weight].name for fit in fits]

    def finish(self, network: Network, picks: Sequence[Pick], *, shape_only: bool) -> Network:
        fitting = None if shape_only else Fitting(self.work, self.runner, self.progress)
        for name, technique in self.techniques.items():
            if own := _own(picks, name):
                with self.runner.broadcast_scope():
                    network = technique.finish(network, own, fitting)
        return network

    def _reshape(self, picks: Sequence[Pick]) -> tuple[Network, dict[str, np.ndarray]]:
        network, channels = self.working.network, dict[str, np.ndarray]()
        for name, technique in self.techniques.items():
            if own := _own(picks, name):
                network, kept = technique.reshape(network, own)
                channels |= {w: channels[w][k] if w in channels else k for w, k in kept.items()}
        return network, channels

    def _solvers(self, picks: Sequence[Pick], *, shape_only: bool) -> dict[str, Solver]:
        found = (
            (p, self.techniques[p.site.technique].solver(p, shape_only=shape_only)) for p in picks
        )
        return {pick.site.layers[0].weight: solver for pick, solver in found if solver}

    def _first_change(self, picks: Sequence[Pick]) -> float:
        cutting = (pick for pick in picks if self.techniques[pick.site.technique].refits)
        return min((pick.site.layers[0].position for pick in cutting), default=math.inf)


def _own(picks: Sequence[Pick], technique: str) -> list[Pick]:
    return [pick for pick in picks if pick.site.technique == technique]


def _of(influence: Influence | None, layer: Layer, kept: np.ndarray | None) -> Influence | None:
    if influence is None or kept is None:
        return influence
    return influence.of(kept) if layer.groups == len(influence.matrix) == 1 else None
