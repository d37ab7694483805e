"""A model as a listing: one line for each node, with the type and shape of what it computes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.model.binding import Port, dtype_text
from ndspark.ml.graph.model.describe import Body, shown
from ndspark.ml.graph.model.loading import ModelSource, load_outline
from ndspark.ml.graph.model.opsets import ONNX_ERRORS, reconcile
from ndspark.ml.graph.model.weights import Weights

_ITEMS = 8  # longer lists of numbers are left out


def typed_outline(model: ModelSource | onnx.GraphProto) -> onnx.ModelProto:
    """Return the model without its large tensors, and with the types that can be inferred."""
    outline = load_outline(model, Weights())
    if not outline.opset_import:
        outline = reconcile({"the graph": outline})["the graph"]
    with suppress(*ONNX_ERRORS):  # a broken model is worth seeing too
        return onnx.shape_inference.infer_shapes(outline)
    return outline


def _type_text(value: onnx.ValueInfoProto) -> str:
    port = Port.of(value)
    if port.dtype is None:
        return (value.type.WhichOneof("value") or "").removesuffix("_type")
    made_up = ("?" if str(dim).startswith("unk__") else dim for dim in port.shape or ())
    return shown(str(Port(port.name, port.dtype, port.shape and tuple(made_up))))


def value_types(body: Body) -> dict[str, str]:
    """Return the type and shape of each value that has them, as text."""
    declared = (*body.input, *body.output) if isinstance(body, onnx.GraphProto) else ()
    return {value.name: _type_text(value) for value in (*body.value_info, *declared)}


def tensor_text(tensor: onnx.TensorProto) -> str:
    text = f"{dtype_text(helper.tensor_dtype_to_np_dtype(tensor.data_type))} {list(tensor.dims)}"
    if math.prod(tensor.dims) <= _ITEMS and not uses_external_data(tensor):
        items = [text.decode(errors="replace") for text in tensor.string_data]
        values = [shown(str(value)) for value in items or numpy_helper.to_array(tensor).flat]
        text += " {" + ", ".join(values) + "}"
    return text


def _item_text(item: object) -> str:
    if isinstance(item, list):
        more = ", ..." if len(item) > _ITEMS else ""
        return f"[{', '.join(map(_item_text, item[:_ITEMS]))}{more}]"
    if isinstance(item, onnx.TensorProto):
        return tensor_text(item)
    if isinstance(item, onnx.GraphProto):
        return f"graph of {len(item.node)} node{'s' * (len(item.node) != 1)}"
    if isinstance(item, bytes):
        return repr(item.decode(errors="replace"))
    if isinstance(item, float):
        return str(np.float32(item))
    return str(item) if isinstance(item, int) else type(item).__name__


def attribute_text(attribute: AttributeProto) -> str:
    if attribute.ref_attr_name:
        return f"{shown(attribute.name)}=@{shown(attribute.ref_attr_name)}"
    return f"{shown(attribute.name)}={_item_text(helper.get_attribute_value(attribute))}"


def operator_text(node: onnx.NodeProto) -> str:
    return shown(f"{node.domain}.{node.op_type}".lstrip("."))


def _typed(name: str, types: Mapping[str, str]) -> str:
    return f"{shown(name)}: {types[name]}" if types.get(name) else shown(name) or "_"


def _lines(body: Body, indent: str) -> Iterator[str]:
    types = value_types(body)
    is_graph = isinstance(body, onnx.GraphProto)
    weights = {tensor.name: tensor for tensor in body.initializer} if is_graph else {}
    inputs, outputs = ([getattr(v, "name", v) for v in side] for side in (body.input, body.output))
    yield from (f"{indent}input {_typed(name, types)}" for name in inputs if name not in weights)
    yield from (f"{indent}weight {shown(n)}: {tensor_text(t)}" for n, t in weights.items())
    for node in body.node:
        graphs = [attribute for attribute in node.attribute if attribute.HasField("g")]
        arguments = [shown(name) or "_" for name in node.input]
        arguments += [attribute_text(a) for a in node.attribute if not a.HasField("g")]
        results = ", ".join(_typed(name, types) for name in node.output)
        yield f"{indent}{results} = {operator_text(node)}({', '.join(arguments)})"
        for attribute in graphs:
            yield f"{indent}  {shown(attribute.name)}:"
            yield from _lines(attribute.g, indent + "    ")
    yield from (f"{indent}output {_typed(name, types)}" for name in outputs)


def to_text(model: ModelSource | onnx.GraphProto) -> str:
    """List a model's inputs, weights, nodes and outputs, with its subgraphs and functions."""
    outline = typed_outline(model)
    opsets = ", ".join(f"{shown(o.domain) or 'opset'} {o.version}" for o in outline.opset_import)
    lines = [f"graph {shown(outline.graph.name)} ({opsets})", *_lines(outline.graph, "  ")]
    for function in outline.functions:
        lines += [
            f"function {shown(f'{function.domain}.{function.name}')}",
            *_lines(function, "  "),
        ]
    return "\n".join(lines)
