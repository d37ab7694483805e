"""Some rows that a model has answered, with their labels: what every measure observes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from ndspark.ml.graph.running.rows import Rows

View = TypeVar("View", covariant=True)


class Reader(Protocol[View]):
    def read(self, answered: "Answered") -> View: ...


@dataclass
class Answered:
    count: int
    outputs: Mapping[str, Rows]
    labels: Rows | None = None
    facts: Sequence[Any] = ()  # what the feeder found out of each row
    inputs: Mapping[str, Rows] = field(default_factory=dict)  # those that came as tensors
    sizes: Any = ()  # each photo's height and width by its row, where the facts do not say
    order: np.ndarray | None = None  # each photo's id, which breaks ties between scores
    baseline: "Answered | None" = None  # another model's answers for the same rows
    _views: dict[Any, Any] = field(default_factory=dict)

    def view(self, reader: Reader[View]) -> View:
        """Read the rows once, however many measures ask."""
        if reader not in self._views:
            self._views[reader] = reader.read(self)
        return self._views[reader]

    def fact(self, name: str, row: int) -> Any:
        return getattr(self.facts[row], name) if self.facts else None

    def size(self, row: int) -> tuple[int, int] | None:
        return self.fact("size", row) or (self.sizes[row] if self.sizes else None)

    def truth(self) -> Rows:
        assert self.labels is not None
        return self.labels


def stacked(rows: Rows) -> np.ndarray | None:
    """Return the rows as one array, or None if they differ in shape."""
    if not isinstance(rows, np.ndarray) and len({np.shape(row) for row in rows}) > 1:
        return None
    return np.asarray(rows)


def squeezed(rows: np.ndarray) -> np.ndarray:
    """Drop each axis of size 1 but the first."""
    return rows.reshape(len(rows), *(size for size in rows.shape[1:] if size != 1))


def picture_size(cell: Any) -> tuple[int, int] | None:
    """Return the height and width of pixels with their channels first or last, if it is such."""
    shape: Any = getattr(cell, "shape", ())
    shape = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    if len(shape) != 3:
        return None
    return shape[:2] if shape[2] in (1, 3, 4) else shape[1:] if shape[0] in (1, 3, 4) else None
