"""What a trial knows of a value and of a node."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from onnx import helper

Shape = tuple[int | None, ...]

FREE_BATCH_SIZE = 1009  # This is a prime, which no other axis is likely to have as a factor.
RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")

_Entry = TypeVar("_Entry")


def for_operators(names: str, entry: _Entry) -> dict[str, _Entry]:
    """Give each of these operators, whose names are parted by white space, the same table entry."""
    return dict.fromkeys(names.split(), entry)


class RowAxis(NamedTuple):
    """Where the rows of a batch lie in a tensor.

    An axis may hold more than the rows. Once [T, N, C] is reshaped to [T * N, C], the first axis
    goes through all the rows T times, and T is its `outer`. For [N * T, C] that is 1.
    """

    axis: int
    outer: int = 1


class RowNumbers(NamedTuple):
    """Says that a tensor holds indices that are made from the number of each row in its batch."""

    stride: int = 1  # Each index is this many times the row's number, plus less than this.
    in_tuples: bool = False  # The last axis holds tuples, which start with the row's number.


@dataclass
class TrialValue:
    """One value of a graph, in a batch of the trial's size."""

    type: onnx.TypeProto | None = None
    shape: Shape | None = None  # For a sequence, this is the shape of its tensors.

    content: np.ndarray | None = None  # It is known for small values that no row's data reaches.
    content_alone: np.ndarray | None = None  # This is the content in a batch of one row.
    counts_rows: bool = False  # Whether the content may depend on the size of the batch.

    rows: RowAxis | None = None
    numbers: RowNumbers | None = None
    mixed_by: str | None = None  # This describes the first node that may let rows interfere.

    @classmethod
    def of_type(cls, value_type: onnx.TypeProto) -> "TrialValue":
        is_sequence = value_type.HasField("sequence_type")
        tensor = (value_type.sequence_type.elem_type if is_sequence else value_type).tensor_type
        if not tensor.HasField("shape"):
            return cls(value_type)
        dims = tensor.shape.dim
        return cls(
            value_type, tuple(d.dim_value if d.HasField("dim_value") else None for d in dims)
        )

    @classmethod
    def of_tensor(cls, element_type: int, shape: Shape | None) -> "TrialValue":
        return cls(helper.make_tensor_type_proto(element_type, shape), shape)

    @property
    def element_type(self) -> int:
        return self.type.tensor_type.elem_type if self.type else 0

    @property
    def dims(self) -> Shape:
        """The shape, which is empty if it is unknown."""
        return self.shape or ()

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_shape_known(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def size(self) -> int | None:
        """The number of its elements, if that is known."""
        return math.prod(dim or 0 for dim in self.dims) if self.is_shape_known else None


@dataclass
class Step:
    """One node in a trial, with its values."""

    node: onnx.NodeProto
    opsets: dict[str, int]
    batch_size: int
    inputs: list[TrialValue]  # An input that is left out has a value of which nothing is known.
    outputs: list[TrialValue] = field(default_factory=list)

    @property
    def operator(self) -> str:
        """The node's operator. Those of a user's own domain have that before their name."""
        if self.node.domain in ("", "ai.onnx", "ai.onnx.ml"):
            return self.node.op_type
        return f"{self.node.domain}.{self.node.op_type}".replace("com.microsoft.", "ort.")

    @property
    def is_batch_fixed(self) -> bool:
        return self.batch_size != FREE_BATCH_SIZE

    def input(self, slot: int) -> TrialValue:
        return self.inputs[slot] if slot < len(self.inputs) else TrialValue()

    def has_input(self, slot: int) -> bool:
        return slot < len(self.node.input) and bool(self.node.input[slot])

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                return helper.get_attribute_value(attribute)
        return default

    def integers(self, name: str, slot: int, default: Any) -> list[int] | None:
        """Return a setting that is an attribute or, in later opsets, an input. None is unknown."""
        if not self.has_input(slot):
            return list(self.attribute(name, default))
        content = self.inputs[slot].content
        return None if content is None else content.ravel().tolist()
