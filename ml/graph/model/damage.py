"""Refuse a model that is damaged or past a limit, before ONNX's own code or NumPy reads it.

Those trust what a file declares, and answer a lie with a crash or by taking all memory. A partial
graph passes here: whether the nodes make a whole is for `composing.checking` to say.
"""

import functools
import graphlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import Body, body_nodes
from ndspark.ml.graph.model.describe import tensor_bytes
from ndspark.spark_ext.errors import UserError

MAX_NESTING = 30  # of subgraphs, and of calls of local functions. Protobuf reads little more
MAX_INLINED_NODES = 1_000_000
MAX_SPARSE_BYTES = 2**30  # of all sparse tensors, once they are dense
_MAX_RANK, _MAX_ELEMENTS = 64, 2**48
_TYPES = frozenset(TensorProto.DataType.values())
_HOLDERS = {
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
}


class _Fault(Exception):
    pass


def refuse_damage(model: onnx.ModelProto, name: str) -> None:
    """Raise a `UserError` that calls the model `name`, unless all that it declares is so."""
    try:
        _check_messages(model)
        for owner, body in ((model, model.graph), *((f, f) for f in model.functions)):
            _check_nodes(body, {opset.domain: opset.version for opset in owner.opset_import})
        _check_calls(model)
    except _Fault as fault:
        raise UserError(f"{name} cannot be used: {fault}. Export or download it again.") from None


def _check_messages(model: onnx.ModelProto) -> None:
    pending: list[tuple[Any, int]] = [(model, -1)]
    sparse = []
    while pending:
        message, depth = pending.pop()
        if (depth := depth + (type(message) is onnx.GraphProto)) > MAX_NESTING:
            raise _Fault(f"its subgraphs are nested past the limit of {MAX_NESTING}")
        for field, value in message.ListFields():
            items = value if field.is_repeated else (value,)
            if field.type == field.TYPE_MESSAGE:
                pending += ((item, depth) for item in items)
            elif field.type == field.TYPE_STRING and bytes in map(type, items):
                raise _Fault(f"a {field.name} in it is not UTF-8 text")
        if check := _CHECKS.get(type(message)):
            check(message)
        elif type(message) is onnx.SparseTensorProto:
            sparse.append(message)
    if sum(map(_dense_bytes, sparse)) > MAX_SPARSE_BYTES:
        raise _Fault(f"its sparse tensors pass the limit of {MAX_SPARSE_BYTES:,} bytes when dense")


def _check_dims(name: str, dims: list[int]) -> None:
    possible = len(dims) <= _MAX_RANK and min(dims, default=0) >= 0
    if not possible or math.prod(filter(None, dims)) > _MAX_ELEMENTS:
        raise _Fault(f"the tensor {name!r} declares the impossible shape {dims[:_MAX_RANK]}")


def _check_tensor(tensor: TensorProto) -> None:
    kind, dims = tensor.data_type, list(tensor.dims)
    if not kind or kind not in _TYPES:
        raise _Fault(f"the tensor {tensor.name!r} has the unknown type {kind}")
    _check_dims(tensor.name, dims)
    if uses_external_data(tensor) and kind != TensorProto.STRING:
        return
    label = TensorProto.DataType.Name(kind).lower()
    if tensor.HasField("raw_data") and kind != TensorProto.STRING:
        found, needed, unit = len(tensor.raw_data), tensor_bytes(tensor), "bytes"
    else:
        found, unit = len(getattr(tensor, helper.tensor_dtype_to_field(kind))), "entries"
        packed = any(narrow in label for narrow in ("int2", "int4", "float4"))  # a byte an entry
        needed = tensor_bytes(tensor) if packed else math.prod(dims) * (1 + ("complex" in label))
    if found != needed or uses_external_data(tensor):
        raise _Fault(
            f"the tensor {tensor.name!r} holds {found:,} {unit}, "
            f"expected {needed:,} for {label} {dims}"
        )


def _dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    name, dims = sparse.values.name, list(sparse.dims)
    _check_tensor(sparse.values)
    _check_tensor(sparse.indices)
    _check_dims(name, dims)
    fault = _Fault(f"the indices of the sparse tensor {name!r} do not fit its values or its shape")
    if sparse.indices.data_type != TensorProto.INT64 or uses_external_data(sparse.indices):
        raise fault
    indices, count = numpy_helper.to_array(sparse.indices), tuple(sparse.values.dims)
    if len(count) != 1 or indices.shape not in (count, (*count, len(dims))):
        raise fault
    if np.any((indices < 0) | (indices >= (math.prod(dims) if indices.ndim == 1 else dims))):
        raise fault
    return math.prod(dims) * helper.tensor_dtype_to_np_dtype(sparse.values.data_type).itemsize


def _check_type(tensor: onnx.TypeProto.Tensor) -> None:
    if tensor.elem_type not in _TYPES:
        raise _Fault(f"a value has the unknown type {tensor.elem_type}")


def _check_attribute(attribute: AttributeProto) -> None:
    holder: Any = _HOLDERS.get(attribute.type)
    if holder and not attribute.ref_attr_name and not attribute.HasField(holder):
        raise _Fault(f"the attribute {attribute.name!r} has no value")


def _check_graph(graph: onnx.GraphProto) -> None:
    if not all(value.name for value in (*graph.input, *graph.output)):
        raise _Fault("an input or output has no name")


def _check_opset(opset: onnx.OperatorSetIdProto) -> None:
    if not 0 <= opset.version < 2**31:
        raise _Fault(f"it declares version {opset.version} of an operator set")


_CHECKS: dict[type, Callable[[Any], None]] = {
    TensorProto: _check_tensor,
    onnx.GraphProto: _check_graph,
    AttributeProto: _check_attribute,
    onnx.TypeProto.Tensor: _check_type,
    onnx.OperatorSetIdProto: _check_opset,
}


@functools.lru_cache(maxsize=1024)
def _schema(operator: str, domain: str, version: int) -> tuple[Any, dict[str, Any]] | None:
    if not defs.has(operator, version, domain):
        return None
    schema = defs.get_schema(operator, version, domain)
    return schema, schema.attributes


def _check_nodes(body: Body, versions: dict[str, int]) -> None:
    """Compare the nodes with their operators' schemas. A bare graph has no versions to go by."""
    for node in body_nodes(body) if versions else ():
        domain = "" if node.domain == "ai.onnx" else node.domain
        version = versions.get(domain) or (0 if domain else versions.get("ai.onnx"))
        if not version and not domain:
            raise _Fault(f"it declares no opset for its {node.op_type!r}")
        if not (found := _schema(node.op_type, domain, version or 0)):
            continue
        schema, formals = found
        what = f"its {node.op_type}" + (f" {node.name!r}" if node.name else "")
        inputs, outputs = len(node.input), len(node.output)
        if not schema.min_input <= inputs <= schema.max_input:
            raise _Fault(f"{what} has {inputs} inputs, which opset {version} does not allow")
        if not schema.min_output <= outputs <= schema.max_output:
            raise _Fault(f"{what} has {outputs} outputs, which opset {version} does not allow")
        given = {attribute.name: attribute.type for attribute in node.attribute}
        for key, formal in formals.items():
            if given.get(key, None if formal.required else formal.type.value) != formal.type.value:
                raise _Fault(f"{what} lacks an attribute {key!r} of the type {formal.type.name}")


def _check_calls(model: onnx.ModelProto) -> None:
    """Local functions are inlined, so a few that call each other twice can stand for billions."""
    if not model.functions:
        return
    owners: dict[Any, Body] = {(f.domain, f.name, f.overload): f for f in model.functions}
    owners[None] = model.graph
    uses = {
        key: [(node.domain, node.op_type, node.overload) for node in body_nodes(body)]
        for key, body in owners.items()
    }
    try:
        order = list(graphlib.TopologicalSorter[Any](uses).static_order())
    except graphlib.CycleError as error:
        raise _Fault(f"its function {error.args[1][0][1]!r} calls itself") from None
    depths: dict[Any, int] = {}
    sizes: dict[Any, int] = {}
    for key in filter(uses.__contains__, order):
        depths[key] = max((depths.get(used, -1) + 1 for used in uses[key]), default=0)
        sizes[key] = sum(sizes.get(used, 1) or 1 for used in uses[key])
        if depths[key] > MAX_NESTING:
            raise _Fault(f"its functions call each other past the limit of {MAX_NESTING} deep")
        if sizes[key] - len(uses[key]) > MAX_INLINED_NODES:
            raise _Fault(f"its functions stand for more than {MAX_INLINED_NODES:,} nodes")
