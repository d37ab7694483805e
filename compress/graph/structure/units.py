"""What `find_units` returns: groups of prunable units, as plain data that can be pickled.

A unit is one neuron, attention head or channel, together with everything that is tied to it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class WeightAxis:
    """An axis of a layer's weight, which is sliced for all the nodes that read the weight."""

    initializer: str
    axis: int


@dataclass(frozen=True)
class ConstantAxis:
    """An axis of a constant, such as a bias, which is sliced for one input of one node."""

    node: str
    slot: int
    axis: int


@dataclass(frozen=True)
class SizeEntry:
    """An entry in a list of sizes that a node reads, such as the target shape of a Reshape."""

    node: str
    slot: int
    entry: int
    piece_lengths: tuple[int, ...]  # the lengths of the pieces that the list is concatenated from


@dataclass(frozen=True)
class ShapeEntry:
    """An entry in the output of a Shape node, which has to keep the value that it had."""

    node: str
    entry: int
    entry_count: int


@dataclass(frozen=True)
class CountAttribute:
    """An attribute that is proportional to the number of units, such as `num_heads`."""

    node: str
    name: str


@dataclass(frozen=True)
class SplitSizes:
    """The sizes of the outputs of a Split."""

    node: str
    boundaries: tuple[int, ...]  # the position at which each output but the first starts


@dataclass(frozen=True)
class SliceBounds:
    """The start and the end that a Slice has on one of its axes."""

    node: str
    entry: int  # the index of that axis in `starts` and `ends`
    starts: tuple[int, ...]
    ends: tuple[int, ...]
    first: int  # the first position that the Slice takes, counted from the start of the axis
    stop: int  # the position after the last that it takes


# A place in the graph that has to change when an axis of some tensor gets shorter.
CutPoint = (
    WeightAxis | ConstantAxis | SizeEntry | ShapeEntry | CountAttribute | SplitSizes | SliceBounds
)


class UnitPositions(NamedTuple):
    """Where the units of a group lie along the axis that a cut point depends on."""

    axis_length: int
    positions: np.ndarray  # (units, positions of each unit)


class UnitLayer(NamedTuple):
    """A layer that reads or writes a group of units, given by the names of its tensors."""

    result: str
    source: str
    weight: str
    positions: np.ndarray  # (units, channels of each unit): indices into the layer's channels


@dataclass(frozen=True)
class UnitGroup:
    """Units that are alike, such as the heads of one attention block. Any of them can be cut out.

    Cutting a unit gives the same outputs as zeroing the readers' weights at its positions.
    """

    name: str
    kind: str  # "neurons", "heads" or "channels"
    count: int
    readers: tuple[UnitLayer, ...] = field(compare=False, repr=False)
    writers: tuple[UnitLayer, ...] = field(compare=False, repr=False)
    # Each initialiser that a cut slices, with the axis and the units' positions along it.
    constants: tuple[tuple[str, int, np.ndarray], ...] = field(compare=False, repr=False)
    cut_points: dict[CutPoint, UnitPositions] = field(compare=False, repr=False)
