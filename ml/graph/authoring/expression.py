"""Expressions: nested calls of ONNX operators, held as plain objects.

An expression names no opset, so `builder.build_model` can turn the same one into a model of any
opset that has its operators. Expressions compare by identity. One that is used twice is therefore
computed once, by one node of the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from ndspark.spark_ext.errors import UserError

DEFAULT_OPSET = 18
ML_DOMAIN = "ai.onnx.ml"
ML_OPSET = 3


@dataclass(eq=False, repr=False)
class OperatorCall:
    """One call of an ONNX operator, which becomes one node of the model.

    An operand is an `Expr`, a Python number or list, or None for an optional input that is left
    out. A keyword becomes an attribute or an input, whichever it is in the model's opset. For
    example, ReduceSum's `axes` is an attribute before opset 13, and an input from then on.
    """

    op_type: str
    operands: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    output_count: int = 1
    domain: str = ""


@dataclass(eq=False, repr=False)
class Expr:
    """A value in a graph: an output of an operator, a graph input by its name, or a constant."""

    source: OperatorCall | str | np.ndarray
    dtype: Any = None  # The tracer always sets this. `op` leaves types to ONNX's inference.
    output_index: int = 0  # This selects one result of an operator that has several.


class SinceOpset(NamedTuple):
    """The value of an attribute that exists only from `opset` on. Earlier opsets leave it out."""

    opset: int
    value: Any


def element_type(dtype: Any) -> int:
    """Return ONNX's code for a NumPy dtype, such as `TensorProto.FLOAT` for float32."""
    dtype = np.dtype(dtype)
    if dtype.kind == "U":
        return onnx.TensorProto.STRING
    return helper.np_dtype_to_tensor_dtype(dtype)


def tensor_type(dtype: Any, dims: Sequence[int | str | None]) -> onnx.TypeProto:
    """Return the ONNX type of a tensor. An axis is a size, a name, or None for any size."""
    return helper.make_tensor_type_proto(element_type(dtype), dims)


def check_opset(opset: int, lowest: int = 1) -> None:
    """Raise a `UserError` unless `opset` is `lowest` or later, and the installed onnx knows it."""
    highest = onnx.defs.onnx_opset_version()
    if not isinstance(opset, int) or not lowest <= opset <= highest:
        raise UserError(f"opset is {opset!r}, expected an integer from {lowest} to {highest}.")
