"""Trace a torch model to ONNX, with readable node names and none of the exporter's metadata."""

import ast
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import check, rewrites, samples
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors

# This opset has Gelu. Later ones add Attention, which quantisers do not handle.
OPSET = 20

Axes = dict[str, dict[int, str]]  # for each input, the name of each axis whose size may vary


class _PositionalModule(torch.nn.Module):
    """Wraps a function of named tensors as a module that takes a list and returns a tuple.

    `model` holds the weights that `run` uses. As a submodule, it gives them their names.
    """

    def __init__(self, model: Any, run: Callable[[Tensors], Tensors], names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.run = run
        self.names = names

    def forward(self, inputs: list[Any]) -> tuple[Any, ...]:
        outputs = self.run(dict(zip(self.names, inputs, strict=True)))
        return tuple(outputs.values())


def export(loaded: ExportableModel) -> tuple[onnx.ModelProto, Card]:
    """Trace a model, check the result against the original, and return it with its card."""
    example, axes = example_batch(loaded.card)
    with torch.no_grad():
        expected = check.library_outputs(loaded)
        rewrites.make_traceable(loaded.model)
        outputs = check.run_source(loaded, example)
        check.check_source(loaded, example, outputs)
        program = _record(loaded.model, loaded.run, example, axes, list(outputs))
        if loaded.card.text:
            check.check_traced_length(loaded, _longest_traced_text(program))
        model = _to_proto(program)
        return model, check.check_export(model, loaded, expected)


def _longest_traced_text(program: Any) -> float:
    """Return the most tokens for which the model's code takes the path that was traced."""
    exported = program.exported_program
    first_input = exported.graph_signature.user_inputs[0]
    placeholder = next(node for node in exported.graph.nodes if node.name == first_input)
    length = placeholder.meta["val"].shape[-1]
    if isinstance(length, int):
        return length
    return float(exported.range_constraints[length.node.expr].upper)


def example_batch(card: Card) -> tuple[dict[str, np.ndarray], Axes]:
    """Return two rows of inputs to trace with, and the axes whose sizes may vary."""
    if card.image:
        example = samples.feed(card, [samples.picture(120, 150), samples.picture(110, 160)])
        last_axes = {} if card.image.shape else {-2: "height", -1: "width"}
    else:
        example = samples.feed(card, samples.TEXTS[3:])
        last_axes = {-1: "length"}
    axes: Axes = {}
    for name, value in example.items():
        axes[name] = {0: "batch"}
        for from_end, label in last_axes.items():
            axes[name][value.ndim + from_end] = label
    return example, axes


def trace(
    model: Any,
    run: Callable[[Tensors], Tensors],
    example: dict[str, np.ndarray],
    axes: Axes,
    outputs: list[str],
) -> onnx.ModelProto:
    """Return the function `run`, which uses the weights of `model`, as ONNX.

    None of `axes` may have size 1 in `example`, because torch would then fix it at that size.
    """
    program = _record(model, run, example, axes, outputs)
    inputs = program.model.graph.inputs
    for unused in [value for value in inputs if not value.uses() and not value.is_graph_output()]:
        inputs.remove(unused)  # An example may hold more than its module reads, such as labels.
    return _to_proto(program)


def _record(
    model: Any,
    run: Callable[[Tensors], Tensors],
    example: dict[str, np.ndarray],
    axes: Axes,
    outputs: list[str],
) -> Any:
    return torch.onnx.export(
        _PositionalModule(model, run, list(example)).eval(),
        ([torch.from_numpy(value) for value in example.values()],),
        dynamic_shapes=([axes[name] for name in example],),
        input_names=list(example),
        output_names=outputs,
        opset_version=OPSET,
        verbose=False,
    )


def _to_proto(program: Any) -> onnx.ModelProto:
    traced = program.model
    _name_squeezed_axes(traced.graph)
    _name_nodes_by_module(traced.graph)
    common.CommonSubexpressionEliminationPass()(traced)
    common.RemoveUnusedNodesPass()(traced)
    _clear_metadata(traced)
    common.NameFixPass()(traced)
    return ir.to_proto(traced)


def _name_squeezed_axes(graph: ir.Graph) -> None:
    """Make a bare `squeeze()` drop only the axes that are always 1, and so never a batch of one."""
    for node in list(graph):
        source = node.inputs[0] if node.op_type == "Squeeze" and len(node.inputs) == 1 else None
        if source is None or source.shape is None or source.shape.is_static():
            continue
        axes = [axis for axis, size in enumerate(source.shape) if size == 1]
        if not axes:
            node.op_type = "Identity"
        else:
            constant = ir.node("Constant", [], {"value_ints": axes})
            graph.insert_before(node, constant)
            node.resize_inputs(2)
            node.replace_input_with(1, constant.outputs[0])


def _clear_metadata(model: ir.Model) -> None:
    """Remove the exporter's notes, which include stack traces with this machine's paths."""
    common.ClearMetadataAndDocStringPass()(model)
    # That pass leaves the metadata of values.
    graph = model.graph
    values = [*graph.inputs, *graph.initializers.values()]
    for node in graph.all_nodes():
        values.extend(node.outputs)
    for value in values:
        value.metadata_props.clear()


def _name_nodes_by_module(graph: ir.Graph) -> None:
    """Give each node a name such as "encoder.layer.0.output/MatMul", numbered if it repeats."""
    uses: Counter[str] = Counter()
    for node in graph:
        name = f"{_module_path(node)}/{node.op_type}".lstrip("/")
        node.name = f"{name}_{uses[name]}" if uses[name] else name
        uses[name] += 1


def _module_path(node: ir.Node) -> str:
    """Return the path within the model of the innermost torch module that made a node, or ""."""
    # The exporter lists the enclosing modules from the outermost in, and then the operation.
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    modules = [scope for scope in scopes[:-1] if scope.startswith("model.")]
    if not modules:
        return ""
    # "model." comes from `_PositionalModule`, and "0.model." from sentence-transformers' wrapper.
    return modules[-1].removeprefix("model.").removeprefix("0.model.")
