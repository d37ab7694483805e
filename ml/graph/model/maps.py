"""Carry map types, which scikit-learn's exports have and onnx-ir cannot read, through onnx-ir.

Such a value goes in with no type, and with its type as text in its metadata.
"""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from google.protobuf import text_format

from ndspark.ml.graph.editing.traversal import bodies

_KEY = "ndspark.map_type"


def _values(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for body in bodies(model):
        yield from body.value_info
        if isinstance(body, onnx.GraphProto):
            yield from (*body.input, *body.output)


def _has_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _has_map(getattr(kind, which).elem_type)
    return which == "map_type"


def hide(model: onnx.ModelProto) -> None:
    for value in _values(model):
        if _has_map(value.type):
            value.metadata_props.add(key=_KEY, value=text_format.MessageToString(value.type))
            value.ClearField("type")


def is_hidden(value: ir.Value) -> bool:
    return _KEY in value.metadata_props


def restore(model: onnx.ModelProto) -> None:
    for value in _values(model):
        for entry in [entry for entry in value.metadata_props if entry.key == _KEY]:
            text_format.Parse(entry.value, value.type)
            value.metadata_props.remove(entry)
