"""Join two models with the same inputs and outputs into a cascade.

    first model -> is any row unsure? -- no --> the first model's outputs
                                      -- yes -> gather those rows -> second model -> scatter

The second model lies inside an If node, since few models can run on a batch of no rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import TensorProto, helper

from ndspark.ml.graph.authoring.builder import build_model
from ndspark.ml.graph.authoring.expression import Expr
from ndspark.ml.graph.authoring.operators import op
from ndspark.ml.graph.composing.assemble import AssemblyOptions, assemble
from ndspark.ml.graph.composing.links import PartLink
from ndspark.ml.graph.composing.parts import load_parts
from ndspark.ml.graph.editing.traversal import declared_opset, free_names, node_reads
from ndspark.ml.graph.model import binding, cascades
from ndspark.ml.graph.model.describe import tensor_bytes
from ndspark.ml.graph.model.weights import ONE_FILE_BYTES, Weights, is_large
from ndspark.ml.graph.running import axes
from ndspark.ml.graph.running.batch_axes import batch_first, main_input
from ndspark.spark_ext.errors import UserError

# It takes the first model's outputs, each as `(rows, values)`, and gives a boolean for each row.
IsSure = Callable[[Mapping[str, Expr]], Expr]

_LEAST_OPSET = 13
_UNSURE_AXIS = "unsure_rows"


class RowLayout(NamedTuple):
    """Where a model's inputs have their rows."""

    fixed_rows: int | None  # how many rows every run has, if the model does not leave that free
    input_axes: Mapping[str, int]  # the axis of each input that the unsure rows are gathered along


def row_layout(outline: onnx.ModelProto) -> RowLayout:
    """Find where a model's rows are, or refuse outputs that cannot be put together row by row."""
    layout, outputs, _ = axes.analyse_model(outline)
    ports = [batch_first(port, layout.axes[port.name]) for port in binding.model_inputs(outline)]
    for name, output in outputs.items():
        if output.port.dtype is None:
            raise UserError(
                f"a cascade joins two models' outputs row by row, and {name!r} is not a tensor. "
                "Export the model with tensors only. For scikit-learn, set zipmap=False."
            )
    without_rows = [
        name for name, one in outputs.items() if one.alone or one.batch_axis or not one.has_rows
    ]
    fixed_rows = main_input(ports).fixed_batch
    if fixed_rows == 1 or len(without_rows) == len(outputs):
        return RowLayout(1, {})
    if without_rows:
        raise UserError(
            "a cascade joins two models' outputs row by row, and the first axis of "
            f"{without_rows[0]!r} does not count rows. Export the model without that output."
        )
    if fixed_rows:
        return RowLayout(fixed_rows, {})
    with_rows = [port.name for port in ports if port.shape != () and not port.fixed_batch]
    return RowLayout(None, {name: layout.axes[name] for name in with_rows})


def cascade_outline(
    first: onnx.ModelProto, second: onnx.ModelProto, is_sure: IsSure, weights: Weights
) -> onnx.ModelProto:
    """Return the outline of a cascade, which has the first model's interface and no metadata.

    The two models are outlines from `weights`. Where the batch size is fixed, one unsure row makes
    the second model run on the whole batch, though only that row takes its outputs.
    """
    opset = max(_LEAST_OPSET, declared_opset(first), declared_opset(second))
    router = _router(first, is_sure, opset)
    sources = {"the first model": first, "the cascade": router, "the second model": second}
    parts = first_part, router_part, second_part = load_parts(sources, weights)
    for part in parts:
        part.model.metadata_props.clear()
    inputs = [port.name for port in binding.model_inputs(first)]
    links = []
    for name in inputs:
        source, gathered = first_part.input(name), router_part.output(f"unsure/{name}")
        links.append(PartLink(first_part, source, router_part, router_part.input(name)))
        links.append(PartLink(router_part, gathered, second_part, second_part.input(name)))
    for name in first_part.outputs:
        for part, prefix in ((first_part, "first"), (second_part, "second")):
            target = router_part.input(f"{prefix}/{name}")
            links.append(PartLink(part, part.output(name), router_part, target))
    consumed = {link.source for link in links}
    outline = assemble(parts, links, consumed, AssemblyOptions(), "the cascade")

    # An old export lists its weights as inputs, and shape inference may have renamed some axes.
    del outline.graph.input[:], outline.graph.output[:]
    outline.graph.input.extend(value for value in first.graph.input if value.name in inputs)
    outline.graph.output.extend(first.graph.output)
    _move_second_model_into_branch(outline.graph)
    return outline


def _router(model: onnx.ModelProto, is_sure: IsSure, opset: int) -> onnx.ModelProto:
    """Return all of a cascade that is neither of its models.

    It takes the inputs, `first/NAME` and `second/NAME` for each output, and gives `unsure/NAME`
    for each input and then the cascade's outputs.
    """
    layout = row_layout(model)
    names = [port.name for port in binding.model_inputs(model)]
    types = {value.name: value.type for value in model.graph.input if value.name in names}
    for value in model.graph.output:
        any_shape = helper.make_tensor_type_proto(value.type.tensor_type.elem_type, None)
        types |= {f"first/{value.name}": any_shape, f"second/{value.name}": any_shape}

    # Outputs are handled as matrices, since a final `squeeze()` changes the rank of a single row.
    if layout.fixed_rows:
        row_count = op.Constant(value_ints=[layout.fixed_rows])
    else:
        name, axis = next(iter(layout.input_axes.items()))
        row_count = op.Gather(op.Shape(name), [axis])
    outputs = [value.name for value in model.graph.output]
    firsts = {name: _as_matrix(f"first/{name}", row_count) for name in outputs}
    is_unsure = op.Cast(op.Not(is_sure(firsts)), to=TensorProto.INT64)
    unsure_count = op.ReduceSum(is_unsure, keepdims=1)
    unsure_rows = op.Reshape(op.NonZero(is_unsure), [-1])

    merged = []
    for name in outputs:
        if layout.fixed_rows:
            updates = op.Gather(_as_matrix(f"second/{name}", row_count), unsure_rows)
        else:
            updates = _as_matrix(f"second/{name}", unsure_count)
        scattered = op.ScatterND(firsts[name], op.Unsqueeze(unsure_rows, [1]), updates)
        merged.append(op.Reshape(scattered, op.Shape(f"first/{name}")))
    results = op.If(
        op.Greater(unsure_count, 0),
        then_branch=merged,
        else_branch=[Expr(f"first/{name}") for name in outputs],
    )
    gathered = {f"unsure/{name}": Expr(name) for name in names}
    for name, axis in layout.input_axes.items():
        gathered[f"unsure/{name}"] = op.Gather(name, unsure_rows, axis=axis)
    finals = dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))
    router = build_model(types, gathered | finals, opset, "cascade")

    (choice,) = (node for node in router.graph.node if node.op_type == "If")
    choice.doc_string = cascades.MARK
    for name, value in zip(names, router.graph.output, strict=False):
        value.type.CopyFrom(types[name])
        if name in layout.input_axes and value.type.tensor_type.shape.dim:
            value.type.tensor_type.shape.dim[layout.input_axes[name]].dim_param = _UNSURE_AXIS
    return router


def _as_matrix(name: str, rows: Expr) -> Expr:
    return op.Reshape(name, op.Concat(rows, [-1], axis=0))


def _move_second_model_into_branch(graph: onnx.GraphProto) -> None:
    """Move every node that only the If's `then_branch` needs into that branch."""
    choice = next(filter(cascades.is_marked, graph.node))
    branch = helper.get_node_attr_value(choice, "then_branch")
    always_needed = {value.name for value in graph.output}
    outer, inner = [], []
    for node in reversed(graph.node):
        if cascades.is_marked(node):
            always_needed.update(node.input)
            always_needed.update(free_names(helper.get_node_attr_value(node, "else_branch")))
            outer.append(node)
        elif always_needed.intersection(node.output):
            always_needed.update(node_reads(node))
            outer.append(node)
        else:
            inner.append(node)
    moved = {name for node in inner for name in node.output}
    branch.value_info.extend(value for value in graph.value_info if value.name in moved)
    _replace(branch, "node", [*reversed(inner), *branch.node])
    _replace(graph, "value_info", [one for one in graph.value_info if one.name not in moved])
    _move_constants(graph, branch, always_needed)
    _replace(graph, "node", outer[::-1])


def _move_constants(graph: onnx.GraphProto, branch: onnx.GraphProto, staying: set[str]) -> None:
    """Give the branch its own constants, as onnxruntime optimises a convolution only with those.

    Large matrices do not need that. They stay in the main graph, where loading a model can leave
    them in their file. So do the kernels of a model that is too large for one file.
    """
    fits_one_file = sum(map(tensor_bytes, graph.initializer)) < ONE_FILE_BYTES
    outer = []
    for tensor in graph.initializer:
        suits_branch = not is_large(tensor) or (fits_one_file and len(tensor.dims) != 2)
        if suits_branch and tensor.name not in staying:
            branch.initializer.append(tensor)
        else:
            outer.append(tensor)
    _replace(graph, "initializer", outer)


def _replace(graph: onnx.GraphProto, field: str, entries: Sequence[Any]) -> None:
    graph.ClearField(field)
    getattr(graph, field).extend(entries)
