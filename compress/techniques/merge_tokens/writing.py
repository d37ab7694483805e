"""Add standard operators to a graph briefly, in whichever form its opset has them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.ml.graph.editing.editor import GraphEditor

LEAST_OPSET = 11
SCOPE = "merge_tokens"  # The names of all the added nodes start with this.

_AXES_ARE_INPUTS_SINCE = {"ReduceSum": 13, "Unsqueeze": 13, "Squeeze": 13}
_OTHER_REDUCTIONS_SINCE = 18
_BATCHED_GATHER_SINCE = 12


class NodeWriter:
    """Called with an operator and its operands, it adds a node and returns its result's name.

    An operand is a name, a number for a float32 constant, or a list for an int64 one.
    """

    def __init__(self, editor: GraphEditor) -> None:
        self.editor = editor
        self._written: dict[str, str] = {}  # Nothing is added twice.

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        since = _AXES_ARE_INPUTS_SINCE.get(op_type, _OTHER_REDUCTIONS_SINCE)
        if "axes" in attributes and self.editor.opset >= since:
            operands = (*operands, attributes.pop("axes"))
        inputs = [one if isinstance(one, str) else self.constant(one) for one in operands]
        key = repr((op_type, inputs, attributes))
        if key not in self._written:
            name = f"{SCOPE}/{op_type}"
            self._written[key] = self.editor.add_node(op_type, inputs, name, **attributes)
        return self._written[key]

    def constant(self, value: Any) -> str:
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.int64 if isinstance(value, list) else np.float32)
        key = repr((value.dtype, value.tolist()))
        if key not in self._written:
            self._written[key] = self.editor.add_constant(f"{SCOPE}/constant", value)
        return self._written[key]

    def cast(self, tensor: str, dtype: Any) -> str:
        return self("Cast", tensor, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def size(self, tensor: str, axis: int) -> str:
        """Return the length of an axis, as a list of one entry."""
        return self("Gather", self("Shape", tensor), [axis])

    def count_to(self, length: str) -> str:
        """Return 0, 1, 2 and so on, for a length that is a list of one entry."""
        return self("Range", np.array(0), self("Squeeze", length, axes=[0]), np.array(1))

    def lengths(self, vectors: str) -> str:
        """Return Euclidean lengths along the last axis, which are kept above zero to divide by."""
        squares = self("ReduceSumSquare", vectors, axes=[2])
        return self("Sqrt", self("Max", squares, 1e-20))

    def largest(self, values: str, count: str) -> str:
        """Return the indices of each row's largest values, falling. Ties go to the first."""
        return self.editor.add_output(self("TopK", values, count, axis=1), f"{SCOPE}/indices")

    def take_tokens(self, tensor: str, indices: str, rank: int = 3) -> str:
        """Index the second axis of (rows, tokens, ...) with each row's own indices."""
        if self.editor.opset >= _BATCHED_GATHER_SINCE:
            return self("GatherND", tensor, self("Unsqueeze", indices, axes=[2]), batch_dims=1)
        return self.take_along(tensor, indices, 1, rank)

    def take_along(self, tensor: str, indices: str, axis: int, rank: int) -> str:
        """Index any later axis of (rows, ...) with each row's own indices."""
        others = [other for other in range(1, rank) if other != axis]
        indices = self("Unsqueeze", indices, axes=others)
        shape = self("Where", np.isin(np.arange(rank), others), self("Shape", tensor), [1])
        return self("GatherElements", tensor, self("Expand", indices, shape), axis=axis)
