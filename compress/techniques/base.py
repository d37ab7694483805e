"""The interface of a technique: a way to make a network cheaper, such as pruning."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.analysis.statistics import StatisticsRequest
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.footprint import Candidate, Footprint, Site, Skipped
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.probing import Shape
from ndspark.compress.recover.refit import Solver
from ndspark.compress.techniques.options import TechniqueOptions


@dataclass(frozen=True)
class WorkingModel:
    """The network that techniques change. It is equivalent to the user's model, but rewritten.

    If the shapes of its inputs are unknown, it has no `costs` and no `probes`.
    """

    network: Network
    layers: Sequence[Layer]
    fixed: Mapping[str, str]  # The layers that must stay exactly as they are, with the reason.
    costs: Costs | None
    probes: Sequence[Mapping[str, Shape]]  # Every tensor's shape, on batches of several sizes.
    row: Tensors = field(default_factory=dict)  # the inputs of the first probe, if there is data
    batches: Sequence[Tensors] = ()  # the inputs for the first few rows
    scored: Sequence[str] = ()  # the tensors that the score compares

    @property
    def free(self) -> list[Layer]:
        """The layers that may change."""
        return [layer for layer in self.layers if layer.name not in self.fixed]


class Option(NamedTuple):
    """A candidate that the allocation may choose for a site."""

    candidate: Candidate | None  # None leaves the site as it is.
    loss: float
    worth: float = 0.0  # The loss that the user accepts for it, whatever it saves of the budget.


class Pick(NamedTuple):
    """A site's chosen candidate, with the facts that the technique's `offer` noted for fitting."""

    site: Site
    candidate: Candidate
    facts: Mapping[str, Any]


class Fitting(NamedTuple):
    """The rows and the runner to fit with. The workspace holds the network before any change."""

    workspace: Workspace
    runner: TaskRunner
    progress: Progress


class Technique(ABC):
    """Finds the sites where it can act, offers candidates for each, and applies the chosen ones.

    A candidate is applied at up to three moments, and a technique overrides those that it needs:
    `reshape` before any refitting, `solver` when a layer's turn to be refitted comes, and `finish`
    on the refitted network.
    """

    name: ClassVar[str]
    """The name by which `methods` and the report know it."""

    refits: ClassVar[bool] = True
    """Whether it is one of the `methods`, which change the float model. A precision is not."""

    needs_rows: ClassVar[bool] = True
    """Whether it needs data, and cannot work from the weights alone."""

    needs_shapes: ClassVar[bool] = False
    """Whether it lowers only the budgets that depend on the sizes of the inputs."""

    def __init__(self, asked: TechniqueOptions) -> None:
        self.asked = asked

    @property
    def wanted(self) -> bool:
        """Whether the user's options call for this technique."""
        return self.name in self.asked.methods

    @property
    def least_opset(self) -> int:
        """The oldest ONNX opset that has the operators it writes. onnxruntime needs 7."""
        return 7

    @property
    def fits_in_turn(self) -> bool:
        """Whether it fits layers one after another, which takes much of a job's time."""
        return self.refits

    def before_finding_layers(self, network: Network) -> Network:
        """Return a network with the same outputs, in which layers may be merged or split."""
        return network

    def prepare(self, working: WorkingModel, batches: Sequence[Tensors]) -> Network:
        """Return a network with the same layers and outputs that suits the technique better."""
        return working.network

    @abstractmethod
    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]:
        """Return where the technique can act, and what it must skip, with the reasons."""

    def request(self, site: Site) -> StatisticsRequest:
        """Say which statistics of the rows `offer` needs."""
        return StatisticsRequest(site.layers)

    @abstractmethod
    def offer(self, site: Site, evidence: Evidence) -> Offer:
        """Estimate the loss of each of a site's candidates.

        This runs on an executor and its result is cached, so it must not depend on `self.asked`.
        """

    @abstractmethod
    def smallest(self, site: Site) -> list[Candidate]:
        """Return the candidates that may cost least, so that a hopeless budget is refused early."""

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        """Return what the allocation may choose from, for a site whose losses are known."""
        candidates = [Option(candidate, loss) for candidate, loss in curve.losses.items()]
        return [Option(None, 0.0), *candidates]

    @abstractmethod
    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        """Say what a candidate does to the size of each layer, for any budget to price."""

    @abstractmethod
    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        """Return facts for the report: `choice` in words, and any keys for its layers' entries."""

    def reshape(
        self, network: Network, picks: Sequence[Pick]
    ) -> tuple[Network, Mapping[str, np.ndarray]]:
        """Return the new network, and for each narrowed weight the output channels it keeps."""
        return network, {}

    def solver(self, pick: Pick, *, shape_only: bool) -> Solver | None:
        """Return what fits the site's first layer. With `shape_only`, any values will do."""
        return None

    def finish(self, network: Network, picks: Sequence[Pick], fitting: Fitting | None) -> Network:
        """Return the final network. With no `fitting`, only its shapes and types need be right."""
        return network


def rounded_up(share: float) -> float:
    """Round a smallest reachable share for a message: to three digits, and never down."""
    digits = 2 - math.floor(math.log10(max(share, 1e-9)))
    return round(math.ceil(share * 10**digits + 1e-9) / 10**digits, digits)
