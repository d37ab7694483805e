"""What a technique is shown of a site, what it offers, and the losses that come of that."""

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
    """What a technique knows of a site. With no rows, it has only the weights."""

    network: Network
    statistics: ActivationStatistics | None
    influences: Mapping[str, Influence]  # by layer, for those that a gradient reaches
    runs_candidates: bool  # whether the offer's rungs will be run, or only its estimates believed


@dataclass(frozen=True)
class Offer:
    """Each candidate's estimated loss, a few `rungs` to run, and plain `facts` for fitting."""

    estimates: Mapping[Candidate, float]
    edits_to_run: Mapping[Candidate, Callable[[], Edit]] = field(default_factory=dict)
    facts: Mapping[str, Any] = field(default_factory=dict)


class Offering(Protocol):
    def request(self, site: Site) -> StatisticsRequest: ...

    def offer(self, site: Site, evidence: Evidence) -> Offer: ...


@dataclass(frozen=True)
class SensitivityCurve:
    """The loss of each of a site's candidates. `measured` repeats those of its rungs."""

    losses: Mapping[Candidate, float]
    measured: Mapping[Candidate, float]
    facts: Mapping[str, Any]

    def to_json(self) -> dict[str, Any]:
        pairs = {"options": list(self.losses.items()), "measured": list(self.measured.items())}
        return {**pairs, "facts": self.facts}

    @classmethod
    def from_json(cls, plain: Mapping[str, Any]) -> "SensitivityCurve":
        options, measured = ({_frozen(c): v for c, v in plain[k]} for k in ("options", "measured"))
        return cls(options, measured, plain["facts"])


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def sensitivity_curve(offer: Offer, measured: Mapping[Candidate, float]) -> SensitivityCurve:
    estimates = offer.estimates
    if not measured:
        return SensitivityCurve(
            dict(estimates), {c: estimates[c] for c in offer.edits_to_run}, offer.facts
        )
    known = sorted(measured, key=estimates.__getitem__)
    levels = [0.0, *(estimates[candidate] for candidate in known)]
    losses = np.maximum.accumulate([0.0, *(measured[candidate] for candidate in known)])
    top, found = max(levels[-1], 1e-30), np.array(list(estimates.values()))
    found = np.interp(found, levels, losses) * np.maximum(found / top, 1) + 1e-9 * found / top
    options = dict(zip(estimates, (found + 1e-15).tolist(), strict=True))  # ties go by the estimate
    return SensitivityCurve(options, measured, offer.facts)
