"""What every technique answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.analysis.survey import StatisticsRequest
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.runner import Progress, Runner
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.footprint import Candidate, Footprint, Site, Skipped
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.probing import Shape
from ndspark.compress.recover.refit import Solver


@dataclass(frozen=True)
class TechniqueOptions:
    """The user's options that techniques read."""

    methods: Sequence[str] = ()
    force: Mapping[str, float] = field(default_factory=dict)
    precision: Sequence[str] = ()
    vnni: bool = False
    aligned: bool = False  # time is what counts, so sizes must suit the kernels


@dataclass(frozen=True)
class WorkingModel:
    """The network to compress. With inputs of no known shape, it has no `costs` or `probes`."""

    network: Network
    layers: Sequence[Layer]
    fixed: Mapping[str, str]  # why a layer must stay exactly as it is
    costs: Costs | None
    probes: Sequence[Mapping[str, Shape]]  # every tensor's shape on batches of several sizes

    @property
    def free(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.name not in self.fixed]


class Option(NamedTuple):
    """`worth` is loss that the user accepts for the candidate, whatever it saves of the budget."""

    candidate: Candidate | None  # None leaves the site as it is
    loss: float
    worth: float = 0.0


class Pick(NamedTuple):
    """A site's chosen candidate, with the facts that its offer noted."""

    site: Site
    candidate: Candidate
    facts: Mapping[str, Any]


class Technique(ABC):
    """Finds sites, offers candidates for each, gives their footprints, and fits them.

    Fitting has three moments, and a technique overrides those that it needs: `reshape` before any
    refitting, `solver` for a layer in its turn, and `finish` on the refitted network.
    """

    name: ClassVar[str]  # as in `methods`
    refits: ClassVar[bool] = True  # it is a method, and layers are refitted after it
    needs_rows: ClassVar[bool] = True

    def __init__(self, asked: TechniqueOptions) -> None:
        self.asked = asked

    @property
    def wanted(self) -> bool:
        return self.name in self.asked.methods

    def prepare(self, working: WorkingModel, batches: Sequence[Tensors]) -> Network:
        """Return a network with the same layers and outputs that suits the technique better."""
        return working.network

    @abstractmethod
    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]: ...

    def request(self, site: Site) -> StatisticsRequest:
        """Say which statistics `offer` needs."""
        return StatisticsRequest(site.layers)

    @abstractmethod
    def offer(self, site: Site, evidence: Evidence) -> Offer:
        """It runs on an executor and is cached, so it must not depend on the wishes."""

    @abstractmethod
    def smallest(self, site: Site) -> list[Candidate]:
        """Return the candidates that may cost least, so that a hopeless budget is refused early."""

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        """Return what the allocation may choose from."""
        return [Option(None, 0.0), *(Option(*pair) for pair in curve.options.items())]

    @abstractmethod
    def footprint(self, site: Site, candidate: Candidate) -> Footprint: ...

    @abstractmethod
    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        """Return facts for the report: `choice` in words, and any keys for its layers' entries."""

    def reshape(
        self, network: Network, picks: Sequence[Pick]
    ) -> tuple[Network, Mapping[str, np.ndarray]]:
        """Return the new network and, by weight, the old outputs that a narrower layer keeps."""
        return network, {}

    def solver(self, pick: Pick, *, shape_only: bool) -> Solver | None:
        """Return what fits the site's first layer. A `sketch` needs only the right shapes."""
        return None

    def finish(self, network: Network, picks: Sequence[Pick], fitting: "Fitting | None") -> Network:
        """Return the final network. With no `fitting` it is a sketch."""
        return network


class Fitting(NamedTuple):
    """The rows and the runner for `finish`. The workspace still holds the original network."""

    work: Workspace
    runner: Runner
    progress: Progress


def rounded_up(share: float) -> float:
    """Round to three significant digits, never down."""
    digits = 2 - math.floor(math.log10(max(share, 1e-9)))
    return round(math.ceil(share * 10**digits + 1e-9) / 10**digits, digits)
