"""Find a network's layers, and read their weights in one layout.

Every weight is read as `(groups, outputs, taps, inputs)`. A matrix has one group and one tap. An
embedding table is a matrix whose inputs are its one-hot rows.
"""

import math
from dataclasses import dataclass

import numpy as np

from ndspark.compress.graph.network import Network

MAX_COVARIANCE_WIDTH = 5000  # the widest covariance that is accumulated: 100 MB
RECURRENT = ("LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class LayerUse:
    """A node that applies a layer's weight. `flipped` means that it applies the transpose."""

    source: str
    result: str
    flipped: bool = False
    is_lookup: bool = False  # a Gather, which multiplies nothing


@dataclass(frozen=True)
class Layer:
    """One weight and the nodes that use it. `inputs` and `outputs` count channels in a group."""

    name: str
    op_type: str
    uses: tuple[LayerUse, ...]
    position: int  # of its first use, in running order
    weight: str = ""
    skip_reason: str | None = None  # why no technique can change it
    kind: str = "matrix"
    groups: int = 1
    outputs: int = 0
    inputs: int = 0
    kernel: tuple[int, ...] = ()
    transposed: bool = False  # a matrix stored as (inputs, outputs)
    bias: str | None = None  # a constant, added to each output, that only this layer reads
    refit_target: str | None = None  # the tensor whose error the layer should cancel
    weight_size: int = 0
    itemsize: int = 4
    max_patch_size: int = MAX_COVARIANCE_WIDTH

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def patch_size(self) -> int:
        """The length of a patch: all the inputs that one output is computed from."""
        return self.taps * self.inputs

    @property
    def is_wide(self) -> bool:
        """Whether statistics are taken of the layer's outputs, as its patches are too long."""
        return self.kind != "table" and self.patch_size > self.max_patch_size

    @property
    def sources(self) -> list[str]:
        return [use.source for use in self.uses]

    def read_weight(self, network: Network) -> np.ndarray:
        weight = network.array(self.weight).astype(np.float32, copy=False)
        weight = weight.T if self.transposed else weight
        shaped = weight.reshape(self.groups, self.outputs, self.inputs, self.taps)
        return np.ascontiguousarray(shaped.swapaxes(2, 3))

    def to_stored_layout(self, weight: np.ndarray) -> np.ndarray:
        """Undo `read_weight`, but for the type."""
        shaped = weight.reshape(self.groups, self.outputs, self.taps, self.inputs).swapaxes(2, 3)
        shaped = shaped.reshape(self.groups * self.outputs, self.inputs, *self.kernel)
        return shaped.T if self.transposed else shaped

    def shifted_bias(self, network: Network, shift: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return the bias with `shift` added, by name, or nothing if there is none to change."""
        if not self.bias or shift is None:
            return {}
        bias = network.array(self.bias)
        return {self.bias: bias + shift.reshape(bias.shape)}
