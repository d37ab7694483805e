"""Give the Python numbers and lists among an operator's operands a dtype.

ONNX never converts types by itself. So the 2 in `op.Pow("X", 2)`, or the list in
`op.Reshape("X", [-1, 3])`, must become a constant of a type that the operator takes in that place.
"""

from typing import Any

import numpy as np
import onnx

from ndspark.spark_ext.errors import UserError

FormalInput = onnx.defs.OpSchema.FormalParameter

# The types that a literal may get, by the names that ONNX's schemas give them.
_DTYPES = {
    "bool": np.bool_,
    "float": np.float32,
    "int32": np.int32,
    "int64": np.int64,
    "string": object,
}
# These are tried in order if the operator does not take the literal's natural type.
_FALLBACK_TYPES = ("float", "int64", "int32", "bool")


def literal_array(value: Any, dtype: Any, formal: FormalInput, op_type: str) -> np.ndarray:
    """Return a literal as an array for the input `formal` of an operator.

    `dtype` is the type that the other operands force on this input, or None if they leave it free.
    A literal that an integer or bool type would change, such as 0.5, is an error.
    """
    try:
        array = np.asarray(value)
    except ValueError:
        raise UserError(f"{op_type} got {value!r}, whose rows differ in length.") from None
    if dtype is None:
        dtype = _choose_dtype(array, formal)
    converted = array.astype(dtype)
    if converted.dtype.kind in "biu" and not np.array_equal(converted, array):
        raise UserError(f"{op_type} takes {converted.dtype} as {formal.name}, but got {value!r}.")
    return converted


def _choose_dtype(array: np.ndarray, formal: FormalInput) -> Any:
    """Return the most fitting dtype among those that the operator takes for this input."""
    for type_name in (_natural_type(array), *_FALLBACK_TYPES):
        if f"tensor({type_name})" in formal.types:
            return _DTYPES[type_name]
    return array.dtype


def _natural_type(array: np.ndarray) -> str:
    """Return the ONNX type that a literal gets wherever the operator takes that type."""
    if array.dtype.kind == "b":
        return "bool"
    if array.dtype.kind == "U":
        return "string"
    # NumPy makes floats of an empty list, but as an operand that is usually a shape or axes.
    if array.dtype.kind == "f" and array.size:
        return "float"
    return "int64"
