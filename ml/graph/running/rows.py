"""How the cells of a column are held on their way into a model, or out of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.running.batch_axes import BatchLayout, batch_first

Rows = np.ndarray | list[Any]  # The cells are stacked into one array if they have the same shape.


class InputAxes:
    """A graph's inputs, with the axis of each that counts rows. It can be pickled."""

    def __init__(self, ports: Sequence[Port], layout: BatchLayout) -> None:
        self.ports = {port.name: port for port in ports}
        self.axes: Mapping[str, int] = layout.axes
        self.doubt = layout.doubt

    @property
    def batch_first(self) -> list[Port]:
        """The inputs as they would be with the batch axis in front."""
        return [batch_first(port, self.axes[name]) for name, port in self.ports.items()]

    def lacks_batch_axis(self, name: str, cell: tuple[int, ...]) -> bool:
        """Say whether a single cell of this shape fills an input, and is no row of a batch."""
        port = self.ports[name]
        if self.axes[name] or self.doubt:
            return port.takes(cell)
        return binding.row_shape(port, cell) is None and port.takes(cell)
