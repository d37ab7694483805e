"""How wrong each row is. A report chooses its examples by this, and no metric's value uses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A box's corners, as xyxy shares of the photo's width and height, and the name of its class.
NamedBox = tuple[Sequence[float], str]


@dataclass(frozen=True)
class RowCaption:
    """What a report shows of one model's prediction for one row, and of that row's label."""

    prediction: str
    label: str | None = None
    predicted_boxes: Sequence[NamedBox] = ()
    true_boxes: Sequence[NamedBox] = ()


class RowErrors(NamedTuple):
    """An error for each row of a chunk. Captions cost more, so they are made only on request."""

    errors: np.ndarray  # The higher, the more wrong. The unit depends on the metric.
    caption: Callable[[int], RowCaption]
