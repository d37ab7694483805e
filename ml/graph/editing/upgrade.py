"""Raise a model's opset without changing what it computes, or name the operator that prevents it.

ONNX's version converter does most of the work, but it changes the meaning of three operators
without a warning. This module corrects Resize, and refuses GroupNormalization and Dropout's mask.
"""

import re
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import defs, helper, inliner, numpy_helper, shape_inference, version_converter
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing import ort_operators
from ndspark.ml.graph.editing.traversal import (
    declared_opset,
    free_names,
    model_nodes,
    nested_graphs,
    operator_nodes,
    subgraphs,
)
from ndspark.spark_ext.errors import UserError

# ONNX raises these on a bad model. The built-in ones are translations of C++'s standard exceptions.
ONNX_ERRORS = (
    onnx.checker.ValidationError,
    shape_inference.InferenceError,
    version_converter.ConvertError,
    IndexError,
    RuntimeError,
    ValueError,
)


def upgrade_opset(model: onnx.ModelProto, opset: int, label: str = "the model") -> onnx.ModelProto:
    """Return an equivalent model whose version of ONNX's own operator set is at least `opset`.

    The model is never changed, and is returned as it is if it needs no upgrade. If an operator has
    to be converted, local functions are inlined. An error message calls the model `label`.
    """
    old = declared_opset(model)
    if not 0 < old < opset:
        return model
    upgraded = onnx.ModelProto()
    upgraded.CopyFrom(model)
    normalise_default_domain(upgraded)
    # The converter refuses onnxruntime's nonstandard operators, so hide them while it runs.
    ort_operators.hide(upgraded)
    if changed_operators(upgraded, old, opset):
        upgraded = _convert(upgraded, old, opset, label)
    ort_operators.restore(upgraded)
    for owner in (upgraded, *upgraded.functions):
        for entry in owner.opset_import:
            if not entry.domain:
                entry.version = opset
    upgraded.ir_version = max(upgraded.ir_version, minimum_ir_version(opset))
    return upgraded


def minimum_ir_version(opset: int) -> int:
    """Return the oldest IR version that can hold this version of ONNX's own operator set."""
    return helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)


def normalise_default_domain(model: onnx.ModelProto) -> None:
    """Spell ONNX's own domain as "" and never as "ai.onnx", in place."""
    for node in model_nodes(model):
        if node.domain == "ai.onnx":
            node.domain = ""
    for owner in (model, *model.functions):
        for entry in owner.opset_import:
            if entry.domain == "ai.onnx":
                entry.domain = ""


def changed_operators(model: onnx.ModelProto, old: int, new: int) -> list[str]:
    """Return the model's standard operators whose definitions differ between two opsets."""
    used = sorted({node.op_type for node in operator_nodes(model, "")})
    return [op for op in used if _last_changed(op, old) != _last_changed(op, new)]


def _last_changed(op_type: str, opset: int) -> int | None:
    """Return the version that gave an operator its definition in `opset`, if it has one there."""
    if not defs.has(op_type, opset, ""):
        return None
    return int(defs.get_schema(op_type, opset, "").since_version)


def _convert(model: onnx.ModelProto, old: int, new: int, label: str) -> onnx.ModelProto:
    """Run ONNX's converter with the precautions that it needs. This may change `model`."""

    def refusal(cause: str) -> UserError:
        return UserError(
            f"cannot convert {label} from opset {old} to {new}: its {cause}. "
            f"Export it again with opset {new}."
        )

    changed = changed_operators(model, old, new)
    if "GroupNormalization" in changed and old < 21 <= new:
        raise refusal("GroupNormalization has a scale for each group, not for each channel")
    if "Dropout" in changed and old < 12 and _reads_a_dropout_mask(model):
        raise refusal("Dropout gives a mask, whose type and values depend on the opset")
    try:
        if model.functions:  # The converter does not look inside local functions.
            model = inliner.inline_local_functions(model, convert_version=True)
        if old < 13 <= new:
            _separate_captured_softmaxes(model)
        converted = version_converter.convert_version(model, new)
    except ONNX_ERRORS as error:
        mentioned = [op for op in changed if re.search(rf"\b{op}\b", str(error))]
        # The converter's messages read "FILE:LINE: FUNCTION: Assertion `...` failed: REASON".
        reason = str(error).rpartition("failed: ")[2].strip(". \n")
        raise refusal(f"{' or '.join(mentioned or changed)} is at fault ({reason})") from None
    if old == 10 and "Resize" in changed:
        _restore_resize_rounding(converted.graph, {})
    return converted


def _reads_a_dropout_mask(model: onnx.ModelProto) -> bool:
    masks = {
        name
        for node in model_nodes(model)
        if node.op_type == "Dropout"
        for name in node.output[1:]
        if name
    }
    read = {name for node in model_nodes(model) for name in node.input}
    return not masks.isdisjoint(read | {value.name for value in model.graph.output})


def _separate_captured_softmaxes(model: onnx.ModelProto) -> None:
    """Put an Identity after each softmax whose output a subgraph reads from outside.

    Opset 13 changed the softmax operators, and the converter fails to rewrite such a node.
    """
    inner_graphs = nested_graphs(model.graph)
    captured = {name for graph in inner_graphs for name in free_names(graph)}
    for graph in (model.graph, *inner_graphs):
        for index, node in reversed(list(enumerate(graph.node))):
            if node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and node.output[0] in captured:
                name = node.output[0]
                node.output[0] = f"{name}/before_upgrade"
                graph.node.insert(index + 1, helper.make_node("Identity", node.output, [name]))


def _restore_resize_rounding(
    graph: onnx.GraphProto, outer_constants: Mapping[str, onnx.TensorProto]
) -> None:
    """Make each nearest-neighbour Resize converted from opset 10 pick the pixels that it did there.

    In opset 10, onnxruntime rounds a source position up on an axis that shrinks, and down on one
    that grows. Later opsets have one `nearest_mode` for all axes, which the converter sets to
    "floor". A Resize that may shrink some axes and grow others therefore becomes two.
    """
    constants = {**outer_constants, **_constants_of(graph)}
    for index, node in reversed(list(enumerate(graph.node))):
        for subgraph in subgraphs(node):
            _restore_resize_rounding(subgraph, constants)
        if not _is_nearest_resize(node):
            continue
        _, _, scales_name = node.input[:3]  # The converter has inserted `roi` before the scales.
        tensor = constants.get(scales_name)
        scales = None if tensor is None else numpy_helper.to_array(tensor)
        if scales is not None and (scales >= 1).all():
            continue
        if scales is not None and (scales <= 1).all():
            _round_up(node)
        else:
            for new_node in reversed(_split_off_shrinking(node)):
                graph.node.insert(index, new_node)


def _constants_of(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the tensors that a graph holds in memory, by the names of their values."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    return {name: tensor for name, tensor in constants.items() if not uses_external_data(tensor)}


def _is_nearest_resize(node: onnx.NodeProto) -> bool:
    is_linear = any(entry.name == "mode" and entry.s == b"linear" for entry in node.attribute)
    return node.op_type == "Resize" and not node.domain and not is_linear


def _round_up(resize: onnx.NodeProto) -> None:
    for attribute in list(resize.attribute):
        if attribute.name == "nearest_mode":
            resize.attribute.remove(attribute)
    resize.attribute.append(helper.make_attribute("nearest_mode", "ceil"))


def _split_off_shrinking(resize: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Change a Resize so that it only grows axes. Return the nodes that must run before it."""
    source, roi, scales = resize.input[:3]
    one, shrink_scales, grow_scales, shrunk = (
        f"{resize.output[0]}/{suffix}"
        for suffix in ("one", "shrink_scales", "grow_scales", "shrunk")
    )
    shrink = helper.make_node("Resize", [source, roi, shrink_scales], [shrunk])
    shrink.attribute.extend(resize.attribute)
    _round_up(shrink)
    resize.input[:3] = [shrunk, roi, grow_scales]
    return [
        helper.make_node("Constant", [], [one], value=numpy_helper.from_array(np.ones(1, "f4"))),
        helper.make_node("Min", [scales, one], [shrink_scales]),
        helper.make_node("Max", [scales, one], [grow_scales]),
        shrink,
    ]
