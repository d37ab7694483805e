"""What a technique is shown of a site, what it offers in return, and the curve that results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.statistics import ActivationStatistics, StatisticsRequest
from ndspark.compress.graph.editor import Edit
from ndspark.compress.graph.footprint import Candidate, Site
from ndspark.compress.graph.network import Network


@dataclass(frozen=True)
class Evidence:
    """All that a technique has to estimate a site's losses from."""

    network: Network
    statistics: ActivationStatistics | None  # With no rows there are none, and only the weights.
    influences: Mapping[str, Influence]  # by layer, for those that a gradient reaches
    runs_candidates: bool  # The offer's edits will be run. Otherwise its estimates are final.


@dataclass(frozen=True)
class Offer:
    """A technique's candidates for one site."""

    estimates: Mapping[Candidate, float]  # the estimated loss of every candidate
    # For a few candidates, a function that returns the edit which applies it. Those may be run.
    edits_to_run: Mapping[Candidate, Callable[[], Edit]] = field(default_factory=dict)
    # Anything that the technique will need to apply a candidate, in a form that JSON can hold.
    facts: Mapping[str, Any] = field(default_factory=dict)


class LossEstimator(Protocol):
    """The part of a `Technique` that the analysis uses. That class describes these methods."""

    def request(self, site: Site) -> StatisticsRequest: ...

    def offer(self, site: Site, evidence: Evidence) -> Offer: ...


@dataclass(frozen=True)
class SensitivityCurve:
    """What each of a site's candidates would add to the score, if no other site changed."""

    losses: Mapping[Candidate, float]
    # The points that the report shows: the losses of the offer's edits, or if those were not run,
    # their estimates.
    measured: Mapping[Candidate, float]
    facts: Mapping[str, Any]  # the offer's

    @classmethod
    def from_estimates(cls, offer: Offer) -> "SensitivityCurve":
        """Return the curve that takes an offer's estimates as they are."""
        points = {candidate: offer.estimates[candidate] for candidate in offer.edits_to_run}
        return cls(dict(offer.estimates), points, offer.facts)

    @classmethod
    def from_runs(cls, offer: Offer, measured: Mapping[Candidate, float]) -> "SensitivityCurve":
        """Return the curve that corrects an offer's estimates by the losses of some runs.

        The runs give a rising, piecewise linear map from an estimate to a loss. Past the largest
        estimate that was run, the loss grows in proportion to the estimate.
        """
        in_order = sorted(measured, key=lambda candidate: offer.estimates[candidate])
        run_estimates = [0.0, *(offer.estimates[candidate] for candidate in in_order)]
        run_losses = np.maximum.accumulate([0.0, *(measured[candidate] for candidate in in_order)])
        largest = max(run_estimates[-1], 1e-30)
        estimates = np.array(list(offer.estimates.values()))
        losses = np.interp(estimates, run_estimates, run_losses) * np.maximum(
            estimates / largest, 1
        )
        # Where the map is flat, let the estimates break the tie. No candidate is entirely free.
        losses = losses + 1e-9 * estimates / largest + 1e-15
        return cls(dict(zip(offer.estimates, losses.tolist(), strict=True)), measured, offer.facts)

    def to_json(self) -> dict[str, Any]:
        """Return the form that is cached. A candidate is a tuple, so it cannot be a key there."""
        return {
            "options": list(self.losses.items()),
            "measured": list(self.measured.items()),
            "facts": self.facts,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "SensitivityCurve":
        losses = {_lists_to_tuples(candidate): loss for candidate, loss in stored["options"]}
        measured = {_lists_to_tuples(candidate): loss for candidate, loss in stored["measured"]}
        return cls(losses, measured, stored["facts"])


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list | tuple) else value
