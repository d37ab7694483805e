"""Turn expressions into an ONNX model of a chosen opset. Both `op` and `trace` end here.

Nodes are added one at a time, each after those that it reads, and ONNX infers each one's output
types at once. So a mistake is reported with the operator that has it and its operands' types.
"""

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper
from onnx.defs import OpSchema

from ndspark.ml.graph.authoring.expression import (
    ML_DOMAIN,
    ML_OPSET,
    Expr,
    OperatorCall,
    SinceOpset,
    element_type,
    tensor_type,
)
from ndspark.ml.graph.authoring.literals import literal_array
from ndspark.ml.graph.model.binding import Port
from ndspark.spark_ext.errors import UserError, unknown

_INVALID_GRAPH = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_LOWEST_IR_VERSION = 4  # Earlier versions need every initializer to be a graph input too.


def build_model(
    inputs: Mapping[str, onnx.TypeProto], outputs: Mapping[str, Expr], opset: int, name: str
) -> onnx.ModelProto:
    """Return the model that computes `outputs`, with the output types that ONNX infers.

    The model is not checked, so that the caller can refine those types before `check_model`.
    """
    if clashes := inputs.keys() & outputs.keys():
        raise UserError(f"{min(clashes)!r} names both an input and an output. Rename one.")
    builder = _ExpressionBuilder(inputs, set(outputs), opset)
    graph = builder.build_graph(name, outputs)
    for input_name, input_type in inputs.items():
        graph.input.append(helper.make_value_info(input_name, input_type))
    graph.initializer.extend(builder.constants.values())
    imports = builder.used_opsets()
    ir_version = max(helper.find_min_ir_version_for(imports), _LOWEST_IR_VERSION)
    return helper.make_model(
        graph, opset_imports=imports, ir_version=ir_version, producer_name="ndspark"
    )


def check_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model, or raise a `UserError` if ONNX's full checker rejects it."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except _INVALID_GRAPH as error:
        raise UserError(f"{model.graph.name} is not a valid graph: {error}") from None
    return model


class _ResolvedCall(NamedTuple):
    """An operator call whose keywords are sorted into inputs and attributes for one opset."""

    schema: OpSchema
    operands: list[Any]
    attributes: dict[str, Any]


def _resolve(call: OperatorCall, opset: int) -> _ResolvedCall:
    """Look the operator up in the opset, and make each keyword an input or an attribute."""
    if not onnx.defs.has(call.op_type, opset, call.domain):
        raise UserError(f"opset {opset} has no operator {call.op_type}. Pass a later `opset`.")
    schema = onnx.defs.get_schema(call.op_type, opset, call.domain)
    input_names = [formal.name for formal in schema.inputs]
    remaining_inputs = input_names[len(call.operands) :]
    operands = list(call.operands)
    attributes = {}
    for keyword, value in call.keywords.items():
        if isinstance(value, SinceOpset):
            if opset >= value.opset:
                attributes[keyword] = value.value
        elif keyword in schema.attributes:
            attributes[keyword] = value
        elif keyword in remaining_inputs:
            position = input_names.index(keyword)
            while len(operands) <= position:
                operands.append(None)
            operands[position] = value
        else:
            choices = [*schema.attributes, *remaining_inputs]
            raise unknown(f"argument of {call.op_type} (opset {opset})", keyword, choices)
    return _ResolvedCall(schema, operands, attributes)


class _ExpressionBuilder:
    """Builds the graphs of one model, and keeps the names, types and constants that they share."""

    def __init__(self, inputs: Mapping[str, onnx.TypeProto], output_names: set[str], opset: int):
        self.constants: dict[str, onnx.TensorProto] = {}
        self._inputs = inputs
        self._types = dict(inputs)
        self._opsets = {"": opset, ML_DOMAIN: ML_OPSET}
        self._used_domains = {""}
        self._reserved_names = output_names | set(inputs)
        self._counter = itertools.count()
        self._constant_names: dict[bytes, str] = {}
        # The names of the results of each call that has been built. Each graph under construction
        # has a map of its own, since a subgraph may read the outer graph's values but not the
        # other way round.
        self._result_names: ChainMap[OperatorCall, list[str]] = ChainMap()

    def used_opsets(self) -> list[onnx.OperatorSetIdProto]:
        """Return the opset imports that the nodes built so far need."""
        domains = sorted(self._used_domains)
        return [helper.make_opsetid(domain, self._opsets[domain]) for domain in domains]

    def build_graph(self, name: str, outputs: Mapping[str, Expr]) -> onnx.GraphProto:
        """Return the main graph or a subgraph, with its nodes and outputs but no inputs."""
        self._result_names = self._result_names.new_child()
        nodes = [self._build_node(call) for call in self._unbuilt_calls(list(outputs.values()))]
        graph_outputs = []
        for output_name, expr in outputs.items():
            value_name = self._value_name(expr)
            node_name = self._new_name("Identity")
            nodes.append(helper.make_node("Identity", [value_name], [output_name], node_name))
            graph_outputs.append(helper.make_value_info(output_name, self._types[value_name]))
        self._result_names = self._result_names.parents
        return helper.make_graph(nodes, name, [], graph_outputs)

    def _unbuilt_calls(self, outputs: list[Expr]) -> Iterator[OperatorCall]:
        """Yield each call that the outputs need, after the calls that it reads.

        The caller must build a call before it asks for the next, or a shared one comes twice.
        The walk keeps its own stack, since a graph can be deeper than Python's recursion limit.
        """
        stack: list[tuple[Any, bool]] = [(output, False) for output in reversed(outputs)]
        while stack:
            value, operands_are_built = stack.pop()
            call = value.source if isinstance(value, Expr) else None
            if not isinstance(call, OperatorCall) or call in self._result_names:
                continue
            if operands_are_built:
                yield call
            else:
                stack.append((value, True))
                operands = _resolve(call, self._opsets[call.domain]).operands
                stack.extend((operand, False) for operand in reversed(operands))

    def _build_node(self, call: OperatorCall) -> onnx.NodeProto:
        """Return the node for a call whose operands are built, and record its results."""
        opset = self._opsets[call.domain]
        schema, operands, attributes = _resolve(call, opset)
        input_names = self._operand_names(schema, operands)
        output_names = [self._new_name(call.op_type) for _ in range(call.output_count)]
        node = helper.make_node(
            call.op_type, input_names, output_names, name=output_names[0], domain=call.domain
        )
        self._used_domains.add(call.domain)
        try:
            for keyword, value in attributes.items():
                if value is not None:
                    node.attribute.append(self._build_attribute(schema.attributes[keyword], value))
            output_types = self._infer_output_types(schema, node)
        except (*_INVALID_GRAPH, TypeError) as error:
            operand_types = ", ".join(self._type_text(name) for name in input_names if name)
            raise UserError(
                f"cannot build {call.op_type}({operand_types}) in opset {opset}: {error}"
            ) from None
        for name in output_names:
            self._types[name] = output_types.get(name, onnx.TypeProto())
        self._result_names[call] = output_names
        return node

    def _infer_output_types(
        self, schema: OpSchema, node: onnx.NodeProto
    ) -> dict[str, onnx.TypeProto]:
        # A subgraph may read any earlier value. Other nodes are shown only the types that they
        # need, or else building a model would take time quadratic in its size.
        if any(attribute.HasField("g") for attribute in node.attribute):
            types = self._types
        else:
            types = {**self._inputs, **{name: self._types[name] for name in node.input if name}}
        constants = {name: self.constants[name] for name in node.input if name in self.constants}
        imports = [helper.make_opsetid(domain, opset) for domain, opset in self._opsets.items()]
        return onnx.shape_inference.infer_node_outputs(
            schema, node, types, constants, opset_imports=imports
        )

    def _type_text(self, name: str) -> str:
        return str(Port.of(helper.make_value_info(name, self._types[name])))

    def _operand_names(self, schema: OpSchema, operands: list[Any]) -> list[str]:
        """Return the names of a node's inputs. Python numbers and lists become constants."""
        if len(operands) > schema.max_input:
            raise UserError(
                f"{schema.name} got {len(operands)} inputs, expected at most {schema.max_input}. "
                "Pass attributes by keyword."
            )
        # Operands past the end of the schema's list belong to its last input, which is variadic.
        formals = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(operands))]
        names = [self._value_name(value) if isinstance(value, Expr) else "" for value in operands]

        # Inputs that share a type variable, such as the "T" of Add, must have the same dtype.
        variable_dtypes = {}
        for formal, name in zip(formals, names, strict=True):
            if name and formal.is_homogeneous:
                code = self._types[name].tensor_type.elem_type
                if code != onnx.TensorProto.UNDEFINED:
                    variable_dtypes[formal.type_str] = helper.tensor_dtype_to_np_dtype(code)

        for i, (formal, value) in enumerate(zip(formals, operands, strict=True)):
            if value is not None and not names[i]:
                dtype = variable_dtypes.get(formal.type_str)
                names[i] = self._add_constant(literal_array(value, dtype, formal, schema.name))
        return names

    def _build_attribute(self, formal: OpSchema.Attribute, value: Any) -> AttributeProto:
        """Convert a keyword's value to the kind of attribute that the schema asks for."""
        kind = formal.type.value  # type: ignore[attr-defined]
        if kind == AttributeProto.GRAPH and isinstance(value, Expr | tuple | list):
            results = [value] if isinstance(value, Expr) else value
            outputs = {self._new_name(formal.name): result for result in results}
            value = self.build_graph(formal.name, outputs)
        elif isinstance(value, onnx.ModelProto):
            value = value.graph
        elif kind == AttributeProto.TENSOR and not isinstance(value, onnx.TensorProto):
            value = numpy_helper.from_array(np.asarray(value))
        elif kind == AttributeProto.INT and isinstance(value, type | np.dtype):
            value = element_type(value)
        elif kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            value = np.asarray(value, float).tolist()
        return helper.make_attribute(formal.name, value, attr_type=kind)

    def _value_name(self, expr: Expr) -> str:
        """Return the name that an expression has in the model. Its call must have been built."""
        if isinstance(expr.source, OperatorCall):
            return self._result_names[expr.source][expr.output_index]
        if isinstance(expr.source, np.ndarray):
            return self._add_constant(expr.source)
        if expr.source not in self._inputs:
            raise unknown("input", expr.source, self._inputs)
        return expr.source

    def _add_constant(self, array: np.ndarray) -> str:
        """Store an array as an initializer, and return its name. Equal arrays are stored once."""
        tensor = numpy_helper.from_array(array)
        content = tensor.SerializeToString()
        if content not in self._constant_names:
            tensor.name = self._new_name("constant")
            self._constant_names[content] = tensor.name
            self.constants[tensor.name] = tensor
            self._types[tensor.name] = tensor_type(array.dtype, array.shape)
        return self._constant_names[content]

    def _new_name(self, stem: str) -> str:
        """Return a name such as `Add_7` that nothing else in the model has."""
        while True:
            name = f"{stem}_{next(self._counter)}"
            if name not in self._reserved_names:
                return name
