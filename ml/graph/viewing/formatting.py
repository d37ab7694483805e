"""Short descriptions of a model's types, tensors, attributes and operators, for people to read.

A model's names may hold any characters, so all text from it is made printable first.
"""

import math

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import Body
from ndspark.ml.graph.editing.upgrade import ONNX_ERRORS
from ndspark.ml.graph.model.binding import Port, dtype_text
from ndspark.ml.graph.model.describe import printable
from ndspark.ml.graph.model.loading import ModelSource, load_outline
from ndspark.ml.graph.model.opsets import reconcile
from ndspark.ml.graph.model.weights import Weights

_MAX_ITEMS = 8  # A longer list is cut, and a larger tensor is shown without its values.
_INFERRED_AXIS_PREFIX = "unk__"  # ONNX's shape inference names unknown sizes unk__0, unk__1, ...


def load_with_inferred_types(source: ModelSource | onnx.GraphProto) -> onnx.ModelProto:
    """Return the model without its large tensors, and with the types that can be inferred."""
    model = load_outline(source, Weights())
    if not model.opset_import:
        # A bare graph names no opset. Inference needs one, which this guesses from the operators.
        model = reconcile({"the graph": model})["the graph"]
    try:
        return onnx.shape_inference.infer_shapes(model)
    except ONNX_ERRORS:
        # A broken model is worth seeing too.
        return model


def value_types(body: Body) -> dict[str, str]:
    """Return a text such as `float32 [N, 3]` for each typed value of a graph or function."""
    values = list(body.value_info)
    if isinstance(body, onnx.GraphProto):
        values += [*body.input, *body.output]
    return {value.name: _type_text(value) for value in values}


def _type_text(value: onnx.ValueInfoProto) -> str:
    port = Port.of(value)
    if port.dtype is None:
        # It is not a tensor, so say only its kind, such as "sequence" or "map".
        kind = value.type.WhichOneof("value")
        return "" if kind is None else kind.removesuffix("_type")
    if port.shape is not None:
        dims = ["?" if str(dim).startswith(_INFERRED_AXIS_PREFIX) else dim for dim in port.shape]
        port = Port(port.name, port.dtype, tuple(dims))
    return printable(str(port))


def tensor_text(tensor: onnx.TensorProto) -> str:
    """Return a tensor's type, and its values if it is small: `float32 [2] {1.5, -2.0}`."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    type_text = f"{dtype_text(dtype)} {list(tensor.dims)}"
    if math.prod(tensor.dims) > _MAX_ITEMS or uses_external_data(tensor):
        return type_text
    if tensor.string_data:
        values = [item.decode(errors="replace") for item in tensor.string_data]
    else:
        values = [str(item) for item in numpy_helper.to_array(tensor).flat]
    return type_text + " {" + ", ".join(map(printable, values)) + "}"


def attribute_text(attribute: AttributeProto) -> str:
    """Return `name=value`, or `name=@other` where a function passes on its attribute `other`."""
    if attribute.ref_attr_name:
        return f"{printable(attribute.name)}=@{printable(attribute.ref_attr_name)}"
    value = helper.get_attribute_value(attribute)
    return f"{printable(attribute.name)}={_attribute_value_text(value)}"


def _attribute_value_text(value: object) -> str:
    if isinstance(value, list):
        items = [_attribute_value_text(item) for item in value[:_MAX_ITEMS]]
        if len(value) > _MAX_ITEMS:
            items.append("...")
        return f"[{', '.join(items)}]"
    if isinstance(value, onnx.TensorProto):
        return tensor_text(value)
    if isinstance(value, onnx.GraphProto):
        noun = "node" if len(value.node) == 1 else "nodes"
        return f"graph of {len(value.node)} {noun}"
    if isinstance(value, bytes):
        return repr(value.decode(errors="replace"))
    if isinstance(value, float):
        # ONNX stores a float32, which as a Python float would print as 0.10000000149011612.
        return str(np.float32(value))
    if isinstance(value, int):
        return str(value)
    return type(value).__name__


def operator_text(node: onnx.NodeProto) -> str:
    """Return a node's operator, with its domain in front unless that is the default one."""
    return printable(f"{node.domain}.{node.op_type}".lstrip("."))
