"""How the cells of a column are held on their way into a model, or out of it."""

from typing import Any

import numpy as np

from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Port

Rows = np.ndarray | list[Any]  # The cells are stacked into one array if they have the same shape.


def lacks_batch_axis(port: Port, cell: tuple[int, ...]) -> bool:
    """Say whether an input has no batch axis, so that a single cell of this shape fills it."""
    return binding.row_shape(port, cell) is None and port.takes(cell)
