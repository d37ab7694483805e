"""`op`: every ONNX operator as a Python function whose calls nest.

A call such as `op.Sub("X", "Y")` only records an expression. Operands and attributes are checked
when `to_onnx` builds the model, because the opset and the inputs' types are not known before that.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from ndspark.ml.graph.authoring.builder import build_model, check_model
from ndspark.ml.graph.authoring.expression import (
    DEFAULT_OPSET,
    ML_DOMAIN,
    Expr,
    OperatorCall,
    check_opset,
    tensor_type,
)
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext.errors import UserError, unknown


class OperatorResult(Expr):
    """The result of an operator. It can be an operand of another, or the output of a model."""

    def to_onnx(
        self, inputs: Mapping[str, Any], name: str = "output", *, opset: int = DEFAULT_OPSET
    ) -> onnx.ModelProto:
        """Return the model with this one output. See `op.to_onnx` for `inputs`."""
        return op.to_onnx(inputs, {name: self}, opset=opset)


class OperatorResults(tuple[OperatorResult, ...]):
    """The results of an operator that has several."""

    def to_onnx(
        self, inputs: Mapping[str, Any], names: Sequence[str] = (), *, opset: int = DEFAULT_OPSET
    ) -> onnx.ModelProto:
        """Return the model with all these outputs, by default `output_0`, `output_1` and so on."""
        if not names:
            names = [f"output_{i}" for i in range(len(self))]
        if len(set(names)) != len(self):
            raise UserError(f"names is {names!r}, expected {len(self)} different names.")
        return op.to_onnx(inputs, dict(zip(names, self, strict=True)), opset=opset)


class _OperatorNamespace:
    """Every ONNX operator as a function whose calls nest, as in `op.Abs(op.Sub("X", "Y"))`.

    Operands are input names, arrays, numbers or other operators' results. Keywords are attributes,
    or inputs by their ONNX names. `outputs=n` asks for n results. A result's `to_onnx(inputs)`
    returns the model.
    """

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _schemas():
            raise _UnknownOperator(str(unknown("ONNX operator", name, _schemas())))
        return functools.partial(_call_operator, _schemas()[name])

    def __dir__(self) -> list[str]:
        return [*_schemas(), "to_onnx"]

    def to_onnx(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Expr | str],
        *,
        opset: int = DEFAULT_OPSET,
    ) -> onnx.ModelProto:
        """Return the model with these named outputs.

        Each input is an example array, whose first axis stays dynamic, or `(dtype, shape)` with
        a name or None for each dynamic axis.
        """
        check_opset(opset)
        if not isinstance(inputs, Mapping):
            raise UserError(f"the inputs are a {type(inputs).__name__}, expected {{name: array}}.")
        if not isinstance(outputs, Mapping):
            raise UserError(f"outputs is a {type(outputs).__name__}, expected {{name: result}}.")
        input_types = {name: _input_type(name, value) for name, value in inputs.items()}
        output_exprs = {name: _output_expr(name, value) for name, value in outputs.items()}
        model = build_model(input_types, output_exprs, opset, "graph")
        _fill_in_missing_ranks(model, inputs)
        return check_model(model)


class _UnknownOperator(UserError, AttributeError):
    """No operator has this name. As an `AttributeError`, it makes `hasattr(op, name)` false."""


op = _OperatorNamespace()


@functools.cache
def _schemas() -> dict[str, OpSchema]:
    """Return the newest schema of each operator, by name."""
    schemas = sorted(onnx.defs.get_all_schemas(), key=lambda schema: schema.name)
    return {schema.name: schema for schema in schemas if schema.domain in ("", ML_DOMAIN)}


def _call_operator(
    schema: OpSchema, /, *operands: Any, outputs: int | None = None, **keywords: Any
) -> Any:
    """Record one call of an operator, and return its result, or a tuple if it has several."""
    output_count = outputs or _default_output_count(schema, operands, keywords)
    for formal in schema.inputs:
        value = keywords.get(formal.name)
        if isinstance(value, str):
            keywords[formal.name] = Expr(value)
        elif isinstance(value, OperatorResults):
            _check_is_one_value(schema, value)
    operands = tuple(_as_operand(schema, value) for value in operands)
    call = OperatorCall(schema.name, operands, keywords, output_count, schema.domain)
    results = OperatorResults(OperatorResult(call, output_index=i) for i in range(output_count))
    return results if output_count > 1 else results[0]


def _check_is_one_value(schema: OpSchema, value: Any) -> None:
    if isinstance(value, list | tuple) and any(isinstance(item, Expr) for item in value):
        raise UserError(f"{schema.name} got {len(value)} values as one input. Pick or unpack them.")


def _as_operand(schema: OpSchema, value: Any) -> Any:
    """Make an expression of an array or an input's name. The builder types numbers and lists."""
    _check_is_one_value(schema, value)
    if isinstance(value, np.ndarray | np.generic):
        return Expr(np.array(value))
    if isinstance(value, str):
        # As in ONNX itself, an empty name leaves an optional input out.
        return Expr(value) if value else None
    return value


def _default_output_count(
    schema: OpSchema, operands: tuple[Any, ...], keywords: dict[str, Any]
) -> int:
    """Return how many results a call has when `outputs=` does not say."""
    subgraph = keywords.get("body", keywords.get("then_branch"))
    if isinstance(subgraph, onnx.ModelProto):
        subgraph = subgraph.graph
    if isinstance(subgraph, onnx.GraphProto):
        if schema.name == "Loop":
            # The body's first output is the condition, which the Loop does not pass on.
            return len(subgraph.output) - 1
        return len(subgraph.output)
    if isinstance(subgraph, list | tuple):
        return len(subgraph)
    if schema.name == "Split":
        sizes = operands[1] if len(operands) > 1 else keywords.get("split")
        if isinstance(sizes, list | tuple | np.ndarray):
            return len(sizes)
        if "num_outputs" not in keywords:
            raise UserError("Split needs its sizes as a list, `num_outputs` or `outputs`.")
        return int(keywords["num_outputs"])
    return max(int(schema.min_output), 1)


def _input_type(name: str, value: Any) -> onnx.TypeProto:
    """Return the type of an input that is given as a type, an example or `(dtype, shape)`."""
    if isinstance(value, onnx.TypeProto):
        return value
    if isinstance(value, np.ndarray | np.generic):
        dims = [f"{name}_0", *value.shape[1:]] if value.ndim else []
        return tensor_type(value.dtype, dims)
    try:
        dtype, dims = value
        return tensor_type(dtype, list(dims))
    except (TypeError, ValueError):
        raise UserError(
            f"input {name!r} is {value!r}, expected an example array or (dtype, shape)."
        ) from None


def _output_expr(name: str, value: Any) -> Expr:
    """Return the expression of an output that is given as a result or as an input's name."""
    if not isinstance(value, Expr | str):
        raise UserError(
            f"output {name!r} is {type(value).__name__}, expected one result or an input's name."
        )
    return Expr(value) if isinstance(value, str) else value


def _lacks_rank(output: onnx.ValueInfoProto) -> bool:
    """Say whether an output is a tensor of unknown rank, or has no type at all."""
    kind = output.type.WhichOneof("value")
    if kind == "tensor_type":
        return not output.type.tensor_type.HasField("shape")
    return kind is None


def _fill_in_missing_ranks(model: onnx.ModelProto, inputs: Mapping[str, Any]) -> None:
    """Run the model on the example inputs to find each output rank that ONNX could not infer.

    ONNX's checker rejects a model that does not state the rank of every output.
    """
    missing = [output for output in model.graph.output if _lacks_rank(output)]
    if not missing:
        return
    if not all(isinstance(value, np.ndarray | np.generic) for value in inputs.values()):
        raise UserError(f"cannot infer the rank of {missing[0].name!r}. Pass example arrays.")
    for output in missing:
        # onnxruntime accepts an output with no type, but not one whose type is empty.
        if output.type.WhichOneof("value") is None:
            output.ClearField("type")
    examples = {name: np.asarray(value) for name, value in inputs.items()}
    results = runtime.make_session(model).run([output.name for output in missing], examples)
    for output, result in zip(missing, results, strict=True):
        output.type.CopyFrom(tensor_type(result.dtype, [None] * result.ndim))
