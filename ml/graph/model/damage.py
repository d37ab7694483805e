"""Refuse a model that is damaged or past a limit, before ONNX's own code or NumPy reads it.

Those libraries trust the sizes that a file declares, so a wrong one can crash the process or take
all its memory. A partial graph passes here. `composing.checking` checks that a graph is complete.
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

# This limits the depth of subgraphs, and of calls of local functions. protobuf reads little more.
MAX_NESTING = 30
MAX_INLINED_NODES = 1_000_000
MAX_SPARSE_BYTES = 2**30  # for all sparse tensors together, once they are made dense

_MAX_RANK = 64  # NumPy's limit
_MAX_ELEMENTS = 2**48
_DATA_TYPES = frozenset(TensorProto.DataType.values())
# An attribute of one of these types must have the field that holds its value.
_VALUE_FIELDS = {
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
}


class _DamageError(Exception):
    """Says what is wrong with a model, in words that fit into the message of `refuse_damage`."""


def refuse_damage(model: onnx.ModelProto, label: str) -> None:
    """Raise a `UserError` if a model contradicts itself or passes a limit. `label` names it."""
    try:
        _check_messages(model)
        _check_nodes(model.graph, _opset_versions(model))
        for function in model.functions:
            _check_nodes(function, _opset_versions(function))
        _check_function_calls(model)
    except _DamageError as error:
        raise UserError(f"{label} cannot be used: {error}. Export or download it again.") from None


def _check_messages(model: onnx.ModelProto) -> None:
    """Visit every protobuf message in a model, without recursion, and check it by its type."""
    pending: list[tuple[Any, int]] = [(model, -1)]  # Each has its depth. The main graph's is 0.
    sparse_tensors = []
    while pending:
        message, depth = pending.pop()
        if isinstance(message, onnx.GraphProto):
            depth += 1
        if depth > MAX_NESTING:
            raise _DamageError(f"its subgraphs are nested past the limit of {MAX_NESTING}")
        for field, value in message.ListFields():
            items = value if field.is_repeated else (value,)
            if field.type == field.TYPE_MESSAGE:
                pending += ((item, depth) for item in items)
            elif field.type == field.TYPE_STRING and bytes in map(type, items):
                # protobuf gives bytes for a string that it cannot decode.
                raise _DamageError(f"a {field.name} in it is not UTF-8 text")
        if check := _CHECKS.get(type(message)):
            check(message)
        elif isinstance(message, onnx.SparseTensorProto):
            sparse_tensors.append(message)
    for sparse in sparse_tensors:
        _check_sparse_tensor(sparse)
    if sum(map(_dense_bytes, sparse_tensors)) > MAX_SPARSE_BYTES:
        raise _DamageError(
            f"its sparse tensors pass the limit of {MAX_SPARSE_BYTES:,} bytes when dense"
        )


def _check_dims(name: str, dims: list[int]) -> None:
    # NumPy refuses an empty array too if its other sizes overflow, so zeros are left out.
    if (
        len(dims) > _MAX_RANK
        or min(dims, default=0) < 0
        or math.prod(size for size in dims if size) > _MAX_ELEMENTS
    ):
        raise _DamageError(f"the tensor {name!r} declares the impossible shape {dims[:_MAX_RANK]}")


def _check_tensor(tensor: TensorProto) -> None:
    """Check that a tensor holds as much data as its type and shape call for."""
    data_type = tensor.data_type
    if not data_type or data_type not in _DATA_TYPES:
        raise _DamageError(f"the tensor {tensor.name!r} has the unknown type {data_type}")
    dims = list(tensor.dims)
    _check_dims(tensor.name, dims)
    is_text = data_type == TensorProto.STRING
    if uses_external_data(tensor) and not is_text:
        return  # `external_data` compares it with its file.
    type_name = TensorProto.DataType.Name(data_type).lower()
    if tensor.HasField("raw_data") and not is_text:
        unit = "bytes"
        found = len(tensor.raw_data)
        expected = tensor_bytes(tensor)
    else:
        unit = "entries"
        found = len(getattr(tensor, helper.tensor_dtype_to_field(data_type)))
        expected = _expected_entries(tensor, type_name)
    if found != expected or uses_external_data(tensor):  # Text can never be external.
        raise _DamageError(
            f"the tensor {tensor.name!r} holds {found:,} {unit}, "
            f"expected {expected:,} for {type_name} {dims}"
        )


def _expected_entries(tensor: TensorProto, type_name: str) -> int:
    """Return the length that a tensor's list of numbers must have, if it has no raw bytes."""
    if any(word in type_name for word in ("int2", "int4", "float4")):
        return tensor_bytes(tensor)  # Each entry is one byte of packed elements.
    return math.prod(tensor.dims) * (2 if "complex" in type_name else 1)


def _check_sparse_tensor(sparse: onnx.SparseTensorProto) -> None:
    _check_tensor(sparse.values)
    _check_tensor(sparse.indices)
    _check_dims(sparse.values.name, list(sparse.dims))
    if not _has_valid_indices(sparse):
        raise _DamageError(
            f"the indices of the sparse tensor {sparse.values.name!r} do not fit its values or "
            "its shape"
        )


def _has_valid_indices(sparse: onnx.SparseTensorProto) -> bool:
    """Say whether each value has one flat index, or one row of coordinates, within the shape."""
    if sparse.indices.data_type != TensorProto.INT64 or uses_external_data(sparse.indices):
        return False
    if len(sparse.values.dims) != 1:
        return False
    indices = numpy_helper.to_array(sparse.indices)
    count = sparse.values.dims[0]
    dims = list(sparse.dims)
    if indices.shape not in ((count,), (count, len(dims))):
        return False
    limits = math.prod(dims) if indices.ndim == 1 else dims
    return not np.any((indices < 0) | (indices >= limits))


def _dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    dtype = helper.tensor_dtype_to_np_dtype(sparse.values.data_type)
    return math.prod(sparse.dims) * dtype.itemsize


def _check_tensor_type(tensor_type: onnx.TypeProto.Tensor) -> None:
    if tensor_type.elem_type not in _DATA_TYPES:
        raise _DamageError(f"a value has the unknown type {tensor_type.elem_type}")


def _check_attribute(attribute: AttributeProto) -> None:
    field: Any = _VALUE_FIELDS.get(attribute.type)
    if field and not attribute.ref_attr_name and not attribute.HasField(field):
        raise _DamageError(f"the attribute {attribute.name!r} has no value")


def _check_graph(graph: onnx.GraphProto) -> None:
    if not all(value.name for value in (*graph.input, *graph.output)):
        raise _DamageError("an input or output has no name")


def _check_opset(opset: onnx.OperatorSetIdProto) -> None:
    if not 0 <= opset.version < 2**31:  # ONNX's C++ takes the version as an int.
        raise _DamageError(f"it declares version {opset.version} of an operator set")


_CHECKS: dict[type, Callable[[Any], None]] = {
    TensorProto: _check_tensor,
    onnx.GraphProto: _check_graph,
    AttributeProto: _check_attribute,
    onnx.TypeProto.Tensor: _check_tensor_type,
    onnx.OperatorSetIdProto: _check_opset,
}


def _opset_versions(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """Return the declared version of each domain, with ONNX's own under "" however it is spelt."""
    versions = {opset.domain: opset.version for opset in owner.opset_import}
    if "ai.onnx" in versions and not versions.get(""):
        versions[""] = versions["ai.onnx"]
    return versions


def _check_nodes(body: Body, versions: dict[str, int]) -> None:
    """Compare the nodes with their operators' schemas. A bare graph has no versions to go by."""
    if not versions:
        return
    for node in body_nodes(body):
        domain = "" if node.domain == "ai.onnx" else node.domain
        version = versions.get(domain, 0)
        if not domain and not version:
            raise _DamageError(f"it declares no opset for its {node.op_type!r}")
        _check_node(node, domain, version)


@functools.lru_cache(maxsize=1024)
def _find_schema(op_type: str, domain: str, version: int) -> tuple[Any, dict[str, Any]] | None:
    """Return an operator's schema and its attributes, which ONNX would copy on each access."""
    if not defs.has(op_type, version, domain):
        return None
    schema = defs.get_schema(op_type, version, domain)
    return schema, schema.attributes


def _check_node(node: onnx.NodeProto, domain: str, version: int) -> None:
    schema_and_attributes = _find_schema(node.op_type, domain, version)
    if schema_and_attributes is None:
        return
    schema, schema_attributes = schema_and_attributes
    subject = f"its {node.op_type} {node.name!r}" if node.name else f"its {node.op_type}"
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise _DamageError(
            f"{subject} has {len(node.input)} inputs, which opset {version} does not allow"
        )
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise _DamageError(
            f"{subject} has {len(node.output)} outputs, which opset {version} does not allow"
        )
    types = {attribute.name: attribute.type for attribute in node.attribute}
    for name, expected in schema_attributes.items():
        if (expected.required or name in types) and types.get(name) != expected.type.value:
            raise _DamageError(
                f"{subject} lacks an attribute {name!r} of the type {expected.type.name}"
            )


def _check_function_calls(model: onnx.ModelProto) -> None:
    """Limit the nodes that inlining would make, since each level of calls can double them."""
    if not model.functions:
        return
    # A function's key is the operator that calls it, and the main graph's is None.
    callers: dict[Any, Body] = {
        (function.domain, function.name, function.overload): function
        for function in model.functions
    }
    callers[None] = model.graph
    calls = {
        key: [(node.domain, node.op_type, node.overload) for node in body_nodes(body)]
        for key, body in callers.items()
    }
    try:
        callees_first = list(graphlib.TopologicalSorter[Any](calls).static_order())
    except graphlib.CycleError as error:
        _, name, _ = error.args[1][0]
        raise _DamageError(f"its function {name!r} calls itself") from None
    depths: dict[Any, int] = {}
    inlined_sizes: dict[Any, int] = {}
    for key in callees_first:
        if key not in calls:
            continue  # It is an ordinary operator.
        depths[key] = max((depths[call] + 1 for call in calls[key] if call in depths), default=0)
        inlined_sizes[key] = sum(max(inlined_sizes.get(call, 1), 1) for call in calls[key])
        if depths[key] > MAX_NESTING:
            raise _DamageError(
                f"its functions call each other past the limit of {MAX_NESTING} deep"
            )
        if inlined_sizes[key] - len(calls[key]) > MAX_INLINED_NODES:
            raise _DamageError(f"its functions stand for more than {MAX_INLINED_NODES:,} nodes")
