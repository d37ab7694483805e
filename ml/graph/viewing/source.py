"""A model as Python code that rebuilds it, equal field for field.

A message is written as a call of `onnx.helper` where that call gives the very same message, and
otherwise as its constructor. Names and other text appear only as quoted literals.
"""

import base64
import math
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from ndspark.ml.graph.model.loading import ModelSource, load_model

_WIDTH = 100
_LITERAL_ITEMS = 64  # larger tensors are written in base64
_HEAD = '''"""Rebuild an ONNX model. Running this file defines `model`."""

from base64 import b64decode

import numpy as np
import onnx
from onnx import helper, numpy_helper

model = '''


def _group(opening: str, items: list[str], closing: str) -> str:
    """Put the items on one line if they fit, and otherwise one below another."""
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= _WIDTH - 12 and "\n" not in line:
        return line
    body = "".join("\n    " + item.replace("\n", "\n    ") + "," for item in items)
    return f"{opening}{body}\n{closing}"


def _call(function: str, *arguments: Any, **keywords: Any) -> str:
    items = [*map(_code, arguments), *(f"{key}={_code(value)}" for key, value in keywords.items())]
    return _group(f"{function}(", items, ")")


def _same(a: Message, b: Message) -> bool:
    return bool(a.SerializeToString() == b.SerializeToString())


def _node(node: onnx.NodeProto) -> str | None:
    if not node.op_type or any(a.name not in _known_attributes(node) for a in node.attribute):
        return None
    keywords = {key: getattr(node, key) for key in ("name", "domain") if node.HasField(key)}
    try:
        keywords |= {a.name: helper.get_attribute_value(a) for a in node.attribute}
        arguments = (node.op_type, list(node.input), list(node.output))
        same = _same(helper.make_node(*arguments, **keywords), node)
    except (TypeError, ValueError):  # an empty list, say, whose type the helper cannot tell
        return None
    return _call("helper.make_node", *arguments, **keywords) if same else None


def _known_attributes(node: onnx.NodeProto) -> set[str]:
    """Only the names that ONNX itself defines become keywords in the code."""
    if not onnx.defs.has(node.op_type, node.domain):
        return set()
    return set(onnx.defs.get_schema(node.op_type, domain=node.domain).attributes)


def _value(value: onnx.ValueInfoProto) -> str | None:
    tensor = value.type.tensor_type
    dims = [getattr(dim, dim.WhichOneof("value") or "", None) for dim in tensor.shape.dim]
    shape = dims if tensor.HasField("shape") else None
    if not _same(helper.make_tensor_value_info(value.name, tensor.elem_type, shape), value):
        return None
    kind = f"onnx.TensorProto.{onnx.TensorProto.DataType.Name(tensor.elem_type)}"
    return _group("helper.make_tensor_value_info(", [repr(value.name), kind, _code(shape)], ")")


def _tensor(tensor: onnx.TensorProto) -> str | None:
    if not tensor.raw_data or tensor.string_data or math.prod(tensor.dims) > _LITERAL_ITEMS:
        return None
    array = numpy_helper.to_array(tensor)
    if array.dtype.kind not in "biuf" or array.dtype.isbuiltin != 1:
        return None
    if np.isnan(array).any() or not _same(numpy_helper.from_array(array, tensor.name), tensor):
        return None
    items = [_call("np.array", array.tolist(), array.dtype.name), repr(tensor.name)]
    return _group("numpy_helper.from_array(", items, ")")


def _message(message: Message) -> str:
    short: Any = {onnx.NodeProto: _node, onnx.ValueInfoProto: _value, onnx.TensorProto: _tensor}
    if type(message) in short and (code := short[type(message)](message)):
        return str(code)
    fields = {
        field.name: list(value) if field.is_repeated else value
        for field, value in message.ListFields()
    }
    return _call(message.DESCRIPTOR.full_name, **fields)


def _code(value: Any) -> str:
    if isinstance(value, Message):
        return _message(value)
    if isinstance(value, list):
        items = list(map(_code, value))
        if value and isinstance(value[0], int | float):
            items = [", ".join(items[start : start + 8]) for start in range(0, len(items), 8)]
        return _group("[", items, "]")
    if isinstance(value, float) and not math.isfinite(value):
        return f"{'-' * (math.copysign(1, value) < 0)}np.{abs(value)}"
    if isinstance(value, bytes) and len(value) > _LITERAL_ITEMS:
        return f"b64decode({base64.b64encode(value).decode()!r})"
    return repr(value)


def to_python(model: ModelSource) -> str:
    """Return code that needs only onnx and NumPy, and defines `model` as an equal model."""
    return f"{_HEAD}{_message(load_model(model))}\n"
