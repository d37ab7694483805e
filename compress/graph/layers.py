"""Describe a network's layers, and read their weights in one layout.

Every weight is read as `(groups, outputs, taps, inputs)`, where a tap is one position of a kernel.
A matrix has one group and one tap. An embedding table is a matrix whose inputs are one-hot rows.
"""

import math
from dataclasses import dataclass

import numpy as np

from ndspark.compress.graph.network import Network

MAX_COVARIANCE_WIDTH = 5000  # A covariance matrix of this width takes 100 MB.
RECURRENT = ("LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class LayerUse:
    """One node that applies a layer's weight, known by the names of its input and its output."""

    source: str
    result: str
    flipped: bool = False  # whether it applies the transpose of what the layer's first use does
    is_lookup: bool = False  # whether it is a Gather, which multiplies nothing


@dataclass(frozen=True)
class Layer:
    """One weight and the nodes that use it.

    A layer with a `skip_reason` is only listed in the report, and its sizes may not be filled in.
    """

    name: str  # the name of the node of its first use
    op_type: str
    uses: tuple[LayerUse, ...]
    position: int  # the index of its first use in `Network.nodes`
    weight: str = ""  # the name of the initialiser
    skip_reason: str | None = None  # why no technique can change it
    kind: str = "matrix"  # "matrix", "conv", or "table" for an embedding table
    groups: int = 1
    outputs: int = 0  # the output channels in each group
    inputs: int = 0  # the input channels in each group
    kernel: tuple[int, ...] = ()
    transposed: bool = False  # whether it is a matrix that is stored as (inputs, outputs)
    bias: str | None = None  # a constant that is added to each output, and that nothing else reads
    # The tensor that refitting tries to restore: the result after its bias and any residual sum.
    refit_target: str | None = None
    weight_size: int = 0  # the number of values in the weight
    itemsize: int = 4  # the bytes that each of them takes
    max_patch_size: int = MAX_COVARIANCE_WIDTH  # Past this size, the layer `is_wide`.

    @property
    def taps(self) -> int:
        """The number of positions in the kernel."""
        return math.prod(self.kernel)

    @property
    def patch_size(self) -> int:
        """The number of input values that one output value is computed from."""
        return self.taps * self.inputs

    @property
    def is_depthwise(self) -> bool:
        """Whether it is a convolution that filters each of its input channels alone."""
        return self.groups > 1 and self.inputs == 1

    @property
    def is_wide(self) -> bool:
        """Whether its patches are too long for a covariance, so its outputs' is taken instead."""
        return self.kind != "table" and self.patch_size > self.max_patch_size

    @property
    def sources(self) -> list[str]:
        """The tensor that each use reads."""
        return [use.source for use in self.uses]

    def read_weight(self, network: Network) -> np.ndarray:
        """Return the weight in float32, as `(groups, outputs, taps, inputs)`."""
        weight = network.array(self.weight).astype(np.float32, copy=False)
        if self.transposed:
            weight = weight.T
        grouped = weight.reshape(self.groups, self.outputs, self.inputs, self.taps)
        return np.ascontiguousarray(grouped.swapaxes(2, 3))

    def to_stored_layout(self, weight: np.ndarray) -> np.ndarray:
        """Turn an array in the layout of `read_weight` into the layout that the model stores."""
        grouped = weight.reshape(self.groups, self.outputs, self.taps, self.inputs).swapaxes(2, 3)
        stored = grouped.reshape(self.groups * self.outputs, self.inputs, *self.kernel)
        return stored.T if self.transposed else stored

    def shifted_bias(self, network: Network, shift: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return `{name of the bias: bias + shift}`, or nothing if there is no bias or no shift."""
        if not self.bias or shift is None:
            return {}
        bias = network.array(self.bias)
        return {self.bias: bias + shift.reshape(bias.shape)}
