"""Price a plan by adding up its *pieces*: the layers, and the passages between them.

A plan's price is not a sum over its sites, because several sites may change one piece. Pruning a
layer's inputs and its outputs, for example, saves less than the two would save apart. So the
changes to each piece are combined first, and then the piece is priced.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ndspark.compress.graph.footprint import Change, Footprint, combine_changes

PriceOfPiece = Callable[[str, Change], float]  # It takes a piece's name, and what becomes of it.

_NO_CHANGE = Change()


class PlanPricer:
    """Prices plans. A site is known by its index, and a plan has the index of each one's option.

    Attributes:
        pieces: For each site, the names of the pieces that any of its options changes.
        neighbours: For each site, the other sites that share a piece with it.
    """

    def __init__(self, footprints: Sequence[Sequence[Footprint]], price: PriceOfPiece) -> None:
        """`footprints` has one for each option of each site."""
        self._footprints = footprints
        # The allocation asks for the same prices many times over.
        self._price = functools.cache(price)
        self._piece_costs = functools.cache(self._compute_piece_costs)
        self._positions: Mapping[str, float] = {}
        self._sites_of: dict[str, list[int]] = {}
        self.pieces: list[list[str]] = []
        for site, options in enumerate(footprints):
            names = list(dict.fromkeys(name for footprint in options for name in footprint))
            self.pieces.append(names)
            for name in names:
                self._sites_of.setdefault(name, []).append(site)
        self.neighbours = [
            sorted({other for name in names for other in self._sites_of[name]} - {site})
            for site, names in enumerate(self.pieces)
        ]

    def scaled(self, positions: Mapping[str, float]) -> "PlanPricer":
        """Return a pricer for which each piece costs this share, and which shares the caches."""
        pricer = copy.copy(self)
        pricer._positions = positions
        return pricer

    def changes(self, plan: Sequence[int]) -> Mapping[str, Change]:
        """Return what a plan does to each piece that any site can change."""
        return {name: self._change(name, plan) for name in self._sites_of}

    def cost(self, plan: Sequence[int], pieces: Iterable[str] | None = None) -> float:
        """Return what these pieces cost under a plan, or else all that any site can change."""
        names = self._sites_of if pieces is None else pieces
        return sum(
            self._positions.get(name, 1) * self._price(name, self._change(name, plan))
            for name in names
        )

    def option_costs(self, site: int, options: tuple[int, ...], plan: Sequence[int]) -> np.ndarray:
        """Return what a site's pieces cost with each of these options, if the other sites stay."""
        costs = np.zeros(len(options))
        for name in self.pieces[site]:
            unscaled = self._piece_costs(
                site, options, name, self._change(name, plan, without=site)
            )
            costs += unscaled * self._positions[name] if self._positions else unscaled
        return costs

    def _change(self, piece: str, plan: Sequence[int], without: int | None = None) -> Change:
        return combine_changes(
            self._footprints[site][plan[site]].get(piece, _NO_CHANGE)
            for site in self._sites_of[piece]
            if site != without
        )

    def _compute_piece_costs(
        self, site: int, options: tuple[int, ...], piece: str, by_other_sites: Change
    ) -> np.ndarray:
        changes = [self._footprints[site][option].get(piece, _NO_CHANGE) for option in options]
        costs = [
            self._price(piece, combine_changes([by_other_sites, change])) for change in changes
        ]
        return np.array(costs, float)
