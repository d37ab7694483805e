"""Edit a copy of a network, and describe edits as values that can be sent to Spark tasks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph import storage
from ndspark.compress.graph.network import Network
from ndspark.ml.graph.editing.editor import GraphEditor


class NetworkEditor(GraphEditor):
    """Edits a copy of `network`, which stays as it was, so that edits can look things up in it."""

    def __init__(self, network: Network) -> None:
        super().__init__(network.model.clone())
        self.network = network
        self._origins = dict(network.origins)
        self._bytes_since_spill = 0

    def add_constant(self, name: str, array: Any, origin: str | None = None) -> str:
        """Add an initialiser and return its name. `origin` names the weight that it replaces."""
        name = super().add_constant(name, array)
        if origin:
            self._origins[name] = self._origins.get(origin, origin)
        return name

    def to_network(self) -> Network:
        """Finish editing, and return the edited network."""
        self.finish()
        return Network(self.model, self.network.interface, self._origins)

    def _store(self, value: ir.Value, array: np.ndarray) -> None:
        """Store new data, but first move a large model's earlier new weights out of memory."""
        if self._bytes_since_spill >= storage.spill_threshold():
            storage.spill_if_large(self.model)
            self._bytes_since_spill = 0
        self._bytes_since_spill += array.nbytes
        super()._store(value, array)


# An edit must pickle to reach a Spark task, so it is made with `functools.partial`.
Edit = Callable[[NetworkEditor], None]


def apply_edits(network: Network, *edits: Edit) -> Network:
    """Return the network that results from making these edits in order."""
    if not edits:
        return network
    editor = NetworkEditor(network)
    for edit in edits:
        edit(editor)
    return editor.to_network()


def set_constants(constants: dict[str, np.ndarray], editor: NetworkEditor) -> None:
    """Give the named initialisers new data. With `constants` bound, this is an `Edit`."""
    for name, array in constants.items():
        editor.set_constant(name, array)
