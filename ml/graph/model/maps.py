"""Get values of a map type through onnx-ir, which cannot read them. scikit-learn exports them.

`hide` removes the type of each such value and keeps it as text in the value's metadata, which
onnx-ir preserves. `restore` puts it back once the model is a protobuf message again.
"""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from google.protobuf import text_format

from ndspark.ml.graph.editing.traversal import bodies

_METADATA_KEY = "ndspark.map_type"


def hide(model: onnx.ModelProto) -> None:
    """Move each type that contains a map into its value's metadata, in place."""
    for value in _typed_values(model):
        if _contains_map(value.type):
            type_text = text_format.MessageToString(value.type)
            value.metadata_props.add(key=_METADATA_KEY, value=type_text)
            value.ClearField("type")


def is_hidden(value: ir.Value) -> bool:
    """Say whether `hide` removed this value's type."""
    return _METADATA_KEY in value.metadata_props


def restore(model: onnx.ModelProto) -> None:
    """Undo `hide`, in place."""
    for value in _typed_values(model):
        for entry in list(value.metadata_props):
            if entry.key == _METADATA_KEY:
                text_format.Parse(entry.value, value.type)
                value.metadata_props.remove(entry)


def _typed_values(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for body in bodies(model):
        yield from body.value_info
        if isinstance(body, onnx.GraphProto):
            yield from body.input
            yield from body.output


def _contains_map(value_type: onnx.TypeProto) -> bool:
    field = value_type.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _contains_map(getattr(value_type, field).elem_type)
    return field == "map_type"
