"""What is found in a graph, as plain data that names its parts."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class UnitLayer(NamedTuple):
    """A layer that reads or writes a set of units."""

    result: str
    source: str
    weight: str
    positions: np.ndarray  # (units, width): each unit's places among the layer's channels


class CutPoint(NamedTuple):
    """A place in the graph that must change when an axis of `size` positions gets shorter."""

    action: str  # one of the edits in `cutting`
    owner: str  # a node; for a "weight", an initialiser
    size: int
    slot: int = 0  # which input of the node
    axis: int = 0  # which axis of that input, or which entry if it is a list of sizes
    detail: Any = None


@dataclass(frozen=True)
class UnitGroup:
    """Neurons, heads or channels of one kind, any of which can be cut out of the graph.

    Cutting a unit gives the same outputs as zeroing the `readers`' weights at its positions.
    `constants` holds each (initialiser, axis, positions) that a cut slices.
    """

    name: str
    kind: str
    count: int
    readers: tuple[UnitLayer, ...] = field(compare=False, repr=False)
    writers: tuple[UnitLayer, ...] = field(compare=False, repr=False)
    constants: tuple[tuple[str, int, np.ndarray], ...] = field(compare=False, repr=False)
    cut_points: tuple[tuple[CutPoint, np.ndarray], ...] = field(compare=False, repr=False)
