"""Prepare the inputs of a model that come from no text: tensors, and pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.ml.feeding import raw
from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.feeding.cells import check_finite, is_picture, to_tensors
from ndspark.ml.feeding.preprocessing import PreprocessingGraph
from ndspark.ml.feeding.raw import PreparedRows, RawColumn
from ndspark.ml.feeding.routing import InputRouting
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.hub import card_checks
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.shrinking import ShrinkingPrep


@dataclass(frozen=True)
class TensorReader:
    """Turns columns into tensors: directly, by the `pre` graph, or by the image preprocessing."""

    routing: InputRouting
    ports: Sequence[Port]  # These are the graph's own inputs.
    card: Card | None
    pre: PreprocessingGraph | None
    strict: bool  # Whether NaN and infinity are refused.

    def read(self, columns: Mapping[str, RawColumn]) -> PreparedRows:
        """Return the tensors of the inputs that come from no text, and the sizes of any photos."""
        routing = self.routing
        pre_ports = self.pre.ports if self.pre else []
        tensors = {}
        for port in (*pre_ports, *routing.direct):
            column = columns[port.name]
            tensors[port.name] = to_tensors(column.rows, column.name, finite=self.strict)
        cells = {port.name: tensors[port.name] for port in routing.direct}
        if self.pre:
            pre_cells = {port.name: tensors[port.name] for port in pre_ports}
            cells |= self.pre.run(pre_cells, finite=self.strict)

        if routing.image and routing.image_input:
            column = columns[routing.image_input]
            images = raw.prepare_pictures(routing.image, column)
            if isinstance(routing.image, ShrinkingPrep):
                self._check_prepared_pixels(images, routing.image.input, column.name)
            if self.strict:
                check_finite(images.cells[routing.image.input], f"column {column.name!r}")
            return PreparedRows(cells | images.cells, images.facts)
        if self.card and self.card.image:
            ports = {port.name: port for port in self.ports}
            for port in routing.direct:
                if is_picture(columns[port.name].rows[0]):
                    card_checks.check_image_is_not_skipped(self.card.image, ports, port)
        if self.card and self.card.task_name:
            # A graph may take a photo's pixels as they are, and its task still needs their size.
            for rows in tensors.values():
                if is_picture(rows[0]):
                    return PreparedRows(cells, [RowFacts(size=np.shape(cell)[:2]) for cell in rows])
        return PreparedRows(cells, [])

    def _check_prepared_pixels(self, images: PreparedRows, name: str, column: str) -> None:
        """Hold cells of floats to the declared input, though the session takes any size."""
        port = next(port for port in self.ports if port.name == name)
        for cell, facts in zip(images.cells[name], images.facts, strict=True):
            if facts.size is None:
                binding.conform(cell[None], port, column=column)
