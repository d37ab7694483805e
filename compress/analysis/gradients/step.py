"""What a gradient rule is given: one node, with its values from the forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.compress.graph.network import NetworkNode


@dataclass(frozen=True)
class BackwardStep:
    """One node in a backward pass. All its floating-point arrays are float32."""

    node: NetworkNode
    opset: int
    inputs: list[np.ndarray]  # Optional inputs that the node omits are left out.
    output: np.ndarray  # the first
    output_gradients: list[np.ndarray]  # of every output for a Split, and otherwise of the first
    rerun: Callable[[np.ndarray], np.ndarray]  # It runs the node again, with another first input.

    @property
    def input(self) -> np.ndarray:
        """The first input."""
        return self.inputs[0]

    @property
    def gradient(self) -> np.ndarray:
        """The gradient of the first output."""
        return self.output_gradients[0]

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.node.attributes


# A rule returns the gradient of the input with this index. Where the operator broadcast that input,
# the rule may leave the gradient in the broadcast shape.
GradientRule = Callable[[BackwardStep, int], np.ndarray]
