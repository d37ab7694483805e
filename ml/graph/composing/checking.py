"""Check that a model is whole and valid."""

from collections import Counter

import onnx
from onnx import checker, shape_inference

from ndspark.ml.graph.composing.parts import Source, normalise_export
from ndspark.ml.graph.editing import ort_operators
from ndspark.ml.graph.editing.traversal import free_names
from ndspark.ml.graph.editing.upgrade import ONNX_ERRORS
from ndspark.ml.graph.model import opsets
from ndspark.ml.graph.model.loading import label_of, load_outline
from ndspark.ml.graph.model.weights import Weights
from ndspark.spark_ext.errors import UserError


def check(model: Source) -> None:
    """Raise a `UserError` with the cause, unless the model is whole and valid.

    It checks the weights' sizes, the external data, the order and wiring of the nodes, and that
    types and shapes agree. Unlike ONNX's checker, it takes models past 2 GB, inputs of unknown
    rank, and the operators that onnxruntime's optimiser writes.
    """
    label = label_of(model)
    weights = Weights()
    outline = load_outline(model, weights)
    weights.check_loaded()
    normalise_export(outline, weights)
    outline = opsets.reconcile({label: outline})[label]
    outline.graph.name = outline.graph.name or "graph"
    if undefined := free_names(outline.graph):
        raise UserError(f"{label} is partial: nothing gives a value to {undefined[0]!r}.")
    name_counts = Counter(node.name for node in outline.graph.node if node.name)
    if repeated := [name for name, count in name_counts.items() if count > 1]:
        raise UserError(
            f"{label} has two nodes named {repeated[0]!r}, which onnxruntime refuses. "
            "graph.rename(model) gives each a name of its own."
        )
    check_outline(outline, label, drop_stale_shapes=False)


def check_outline(outline: onnx.ModelProto, label: str, *, drop_stale_shapes: bool = True) -> None:
    """Run ONNX's checks on an outline, and fill in the types and shapes that its outputs lack.

    A model whose input was edited often declares its old shapes elsewhere, and yet runs. With
    `drop_stale_shapes`, such shapes are removed from the outline in place of being refused.
    """
    if not outline.graph.output:
        raise UserError(f"{label} has no output. Declare one, or keep one with keep_outputs.")
    ort_operators.hide(outline)
    try:
        _check_structure(outline)  # This comes first, because shape inference relies on it.
        inferred = _infer_shapes(outline, drop_stale_shapes)
        for output, inferred_output in zip(
            outline.graph.output, inferred.graph.output, strict=True
        ):
            if not output.type.tensor_type.HasField("shape"):
                output.type.CopyFrom(inferred_output.type)
        _run_checker(inferred)
    except ONNX_ERRORS as error:
        raise UserError(f"{label} is not a valid model: {' '.join(str(error).split())}") from None
    ort_operators.restore(outline)


def _check_structure(outline: onnx.ModelProto) -> None:
    """Run the checker on a copy whose outputs have a dummy type, as they may have none yet."""
    copy = onnx.ModelProto()
    copy.CopyFrom(outline)
    for value in copy.graph.output:
        if not value.type.WhichOneof("value") or value.type.HasField("tensor_type"):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    _run_checker(copy)


def _run_checker(model: onnx.ModelProto) -> None:
    """Run ONNX's checker. It insists on known ranks, so `model` is given a dummy where needed."""
    for value in (*model.graph.input, *model.graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    checker.check_model(model)


def _infer_shapes(outline: onnx.ModelProto, drop_stale_shapes: bool) -> onnx.ModelProto:
    try:
        return shape_inference.infer_shapes(outline, check_type=True, strict_mode=True)
    except shape_inference.InferenceError:
        if not drop_stale_shapes:
            raise
    for value in (*outline.graph.value_info, *outline.graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return _infer_shapes(outline, drop_stale_shapes=False)
