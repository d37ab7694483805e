"""A model as Python code that rebuilds it, equal field for field.

A model is a tree of protobuf messages. A node, value or tensor is written as a call of
`onnx.helper` where that call gives the very same bytes, and every other message as a call of its
constructor. Text from the model appears only as quoted literals, so it can never become code.
"""

import base64
import math
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from ndspark.ml.graph.model.loading import ModelSource, load_model

_MAX_INLINE_LENGTH = 88  # This leaves room for three levels of indentation in 100 columns.
_NUMBERS_PER_LINE = 8
# A tensor with more elements is written as its raw bytes, and longer bytes are written in base64.
_MAX_LITERAL_ITEMS = 64
_PREAMBLE = '''"""Rebuild an ONNX model. Running this file defines `model`."""

from base64 import b64decode

import numpy as np
import onnx
from onnx import helper, numpy_helper

model = '''


def to_python(model: ModelSource) -> str:
    """Return code that needs only onnx and NumPy, and defines `model` as an equal model."""
    return f"{_PREAMBLE}{_message_code(load_model(model))}\n"


def _code(value: Any) -> str:
    """Return the Python expression for a message, or for the value of one of its fields."""
    if isinstance(value, Message):
        return _message_code(value)
    if isinstance(value, list):
        return _list_code(value)
    if isinstance(value, float) and not math.isfinite(value):
        # The repr of these, `inf` or `nan`, is not valid Python. A NaN has a sign too.
        sign = "-" if math.copysign(1, value) < 0 else ""
        return f"{sign}np.{abs(value)}"
    if isinstance(value, bytes) and len(value) > _MAX_LITERAL_ITEMS:
        return f"b64decode({base64.b64encode(value).decode()!r})"
    return repr(value)


def _list_code(values: list[Any]) -> str:
    items = [_code(value) for value in values]
    if values and isinstance(values[0], int | float):
        starts = range(0, len(items), _NUMBERS_PER_LINE)
        items = [", ".join(items[start : start + _NUMBERS_PER_LINE]) for start in starts]
    return _enclose("[", items, "]")


def _call_code(function: str, *arguments: Any, **keywords: Any) -> str:
    items = [_code(argument) for argument in arguments]
    items += [f"{keyword}={_code(value)}" for keyword, value in keywords.items()]
    return _enclose(f"{function}(", items, ")")


def _enclose(opening: str, items: list[str], closing: str) -> str:
    """Put the items between brackets: on one line if they fit, and otherwise one below another."""
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= _MAX_INLINE_LENGTH and "\n" not in line:
        return line
    body = "".join("\n    " + item.replace("\n", "\n    ") + "," for item in items)
    return f"{opening}{body}\n{closing}"


def _message_code(message: Message) -> str:
    helper_call = None
    if isinstance(message, onnx.NodeProto):
        helper_call = _make_node_call(message)
    elif isinstance(message, onnx.ValueInfoProto):
        helper_call = _make_value_info_call(message)
    elif isinstance(message, onnx.TensorProto):
        helper_call = _from_array_call(message)
    if helper_call is not None:
        return helper_call
    fields = {
        field.name: list(value) if field.is_repeated else value
        for field, value in message.ListFields()
    }
    return _call_code(message.DESCRIPTOR.full_name, **fields)


def _same_bytes(a: Message, b: Message) -> bool:
    return bool(a.SerializeToString() == b.SerializeToString())


def _make_node_call(node: onnx.NodeProto) -> str | None:
    """Return the call of `helper.make_node` that rebuilds a node, or None if none does."""
    if not node.op_type or not _has_only_standard_attributes(node):
        return None
    arguments = (node.op_type, list(node.input), list(node.output))
    keywords = {name: getattr(node, name) for name in ("name", "domain") if node.HasField(name)}
    try:
        for attribute in node.attribute:
            keywords[attribute.name] = helper.get_attribute_value(attribute)
        rebuilt = helper.make_node(*arguments, **keywords)
    except (TypeError, ValueError):
        # The helper cannot tell the type of some values, such as an empty list.
        return None
    if not _same_bytes(rebuilt, node):
        return None
    return _call_code("helper.make_node", *arguments, **keywords)


def _has_only_standard_attributes(node: onnx.NodeProto) -> bool:
    """Say whether ONNX defines every attribute's name, so that it is safe to write as a keyword."""
    if not node.attribute:
        return True
    if not onnx.defs.has(node.op_type, node.domain):
        return False
    schema = onnx.defs.get_schema(node.op_type, domain=node.domain)
    return {attribute.name for attribute in node.attribute} <= set(schema.attributes)


def _make_value_info_call(value: onnx.ValueInfoProto) -> str | None:
    """Return the call of `helper.make_tensor_value_info` that rebuilds a value, if one does."""
    tensor = value.type.tensor_type
    shape = [_dim_value(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
    if not _same_bytes(helper.make_tensor_value_info(value.name, tensor.elem_type, shape), value):
        return None
    element_type = f"onnx.TensorProto.{onnx.TensorProto.DataType.Name(tensor.elem_type)}"
    arguments = [repr(value.name), element_type, _code(shape)]
    return _enclose("helper.make_tensor_value_info(", arguments, ")")


def _dim_value(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Return an axis's size or name, whichever it has, or else None."""
    field = dim.WhichOneof("value")
    return None if field is None else getattr(dim, field)


def _from_array_call(tensor: onnx.TensorProto) -> str | None:
    """Return the call of `numpy_helper.from_array` that rebuilds a small tensor, if one does."""
    if not tensor.raw_data or tensor.string_data or math.prod(tensor.dims) > _MAX_LITERAL_ITEMS:
        return None
    array = numpy_helper.to_array(tensor)
    # The code names the dtype, so it must be NumPy's own and not an extension such as bfloat16.
    if array.dtype.kind not in "biuf" or array.dtype.isbuiltin != 1:
        return None
    # NaN has many bit patterns, and `np.nan` is only one of them.
    if np.isnan(array).any():
        return None
    if not _same_bytes(numpy_helper.from_array(array, tensor.name), tensor):
        return None
    arguments = [_call_code("np.array", array.tolist(), array.dtype.name), repr(tensor.name)]
    return _enclose("numpy_helper.from_array(", arguments, ")")
