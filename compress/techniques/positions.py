"""The interface of a technique that leaves the layers whole, and gives them fewer positions.

A position is a token of a sequence, or a pixel of a feature map.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ndspark.compress.analysis.offers import Evidence, Offer, SensitivityCurve
from ndspark.compress.graph.editor import Edit
from ndspark.compress.graph.footprint import Candidate, FewerPositions, Footprint, Site
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.probing import Shape
from ndspark.compress.techniques.base import Fitting, Pick, Technique


class Measuring(NamedTuple):
    """What `measure` can run candidates with."""

    fitting: Fitting
    # Runs the working model with each edit, on the last so many rows, and returns the losses.
    losses: Callable[[Sequence[Edit], int], list[float]]


class PositionTechnique(Technique):
    """Lowers the number of positions that later layers compute, and so their MACs and latency.

    It has `measure` in place of `offer`, since no gradient predicts what a position is worth, and
    `positions` in place of `footprint`. A site's `layers` may be empty.

    Its sites must be in running order, and a candidate says how much of the *original* is left
    from its site on. So where two of its sites shrink one tensor, the smaller share holds. The
    shares that different techniques leave are multiplied.

    A candidate is applied by `before_cuts`, by `after_cuts`, or by both. What they return is the
    float model, whose MACs are counted, and which is distilled and calibrated for int8. Both must
    keep the names of the weights, and of the tensors that layers read and write. With no
    `fitting`, only the shapes need be right.
    """

    needs_shapes = True

    @property
    def fits_in_turn(self) -> bool:
        return False

    @abstractmethod
    def measure(self, sites: Sequence[Site], measuring: Measuring) -> list[SensitivityCurve]:
        """Return each site's curve.

        This runs on the driver, and its result is cached, so it must not depend on `self.asked`.
        """

    @abstractmethod
    def positions(
        self, site: Site, candidate: Candidate, shapes: Mapping[str, Shape]
    ) -> FewerPositions:
        """Say what a candidate alone does to a row on which the tensors have these shapes."""

    def loss_after(self, pick: Pick, earlier: Pick, curve: SensitivityCurve) -> float:
        """Return the loss that a pick adds, after the nearest earlier pick has shrunk its input.

        `curve` is that of the pick's site. By default, the losses of picks add up.
        """
        return curve.losses[pick.candidate]

    def before_cuts(
        self, network: Network, picks: Sequence[Pick], fitting: Fitting | None
    ) -> Network:
        """Return the network that is cut, and that the cuts are refitted toward.

        Its layers must have the sizes that they had.
        """
        return network

    def after_cuts(
        self, network: Network, picks: Sequence[Pick], fitting: Fitting | None
    ) -> Network:
        """Change a network that is cut and refitted, and may have lost heads or whole branches."""
        return network

    def offer(self, site: Site, evidence: Evidence) -> Offer:
        return Offer({})

    def footprint(self, site: Site, candidate: Candidate) -> Footprint:
        return {}
