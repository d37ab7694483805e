"""Check that a model is whole and valid."""

from collections import Counter

import onnx
from onnx import checker, shape_inference

from ndspark.ml.graph.composing.parts import Source, tidy
from ndspark.ml.graph.editing import ort_operators
from ndspark.ml.graph.editing.traversal import free_names
from ndspark.ml.graph.editing.upgrade import ONNX_ERRORS
from ndspark.ml.graph.model import opsets
from ndspark.ml.graph.model.loading import load_outline, name_of
from ndspark.ml.graph.model.weights import Weights
from ndspark.spark_ext.errors import UserError


def check(model: Source) -> None:
    """Raise a `UserError` with the cause, unless the model is whole and valid.

    It checks the weights' sizes, the external data, the order and wiring of the nodes, and that
    types and shapes agree. Unlike ONNX's checker, it takes models past 2 GB, inputs of unknown
    rank, and the operators that onnxruntime's optimiser writes.
    """
    held, label = Weights(), name_of(model)
    outline = load_outline(model, held)
    held.check_loaded()
    tidy(outline, held)
    outline = opsets.reconcile({label: outline})[label]
    outline.graph.name = outline.graph.name or "graph"
    names = Counter(node.name for node in outline.graph.node if node.name)
    if missing := free_names(outline.graph):
        raise UserError(f"{label} is partial: nothing gives a value to {missing[0]!r}.")
    if twice := [name for name, count in names.items() if count > 1]:
        raise UserError(
            f"{label} has two nodes named {twice[0]!r}, which onnxruntime refuses. "
            "graph.rename(model) gives each a name of its own."
        )
    checked(outline, label, mend=False)


def checked(outline: onnx.ModelProto, label: str, *, mend: bool = True) -> onnx.ModelProto:
    """Check an outline, and fill in what its outputs leave unsaid. `mend` drops stale shapes."""
    if not outline.graph.output:
        raise UserError(f"{label} has no output. Declare one, or keep one with keep_outputs.")
    ort_operators.hide(outline)
    try:
        checker.check_model(_typed(outline))  # first, as inference trusts the graph's structure
        try:
            inferred = _infer(outline)
        except shape_inference.InferenceError:
            if not mend:
                raise
            # A model whose input was edited keeps stale shapes elsewhere, yet runs.
            for value in (*outline.graph.value_info, *outline.graph.output):
                if value.type.HasField("tensor_type"):
                    value.type.tensor_type.ClearField("shape")
            inferred = _infer(outline)
        for output, known in zip(outline.graph.output, inferred.graph.output, strict=True):
            if not output.type.tensor_type.HasField("shape"):
                output.type.CopyFrom(known.type)
        checker.check_model(_ranked(inferred))
    except ONNX_ERRORS as error:
        raise UserError(f"{label} is not a valid model: {' '.join(str(error).split())}") from None
    ort_operators.restore(outline)
    return outline


def _infer(outline: onnx.ModelProto) -> onnx.ModelProto:
    return shape_inference.infer_shapes(outline, check_type=True, strict_mode=True)


def _ranked(model: onnx.ModelProto) -> onnx.ModelProto:
    """Give each input and output a shape: the checker alone insists on a known rank."""
    for value in (*model.graph.input, *model.graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    return model


def _typed(outline: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy for the checker, with any type for the outputs that inference has to type."""
    copy = onnx.ModelProto()
    copy.CopyFrom(outline)
    for value in copy.graph.output:
        if not value.type.WhichOneof("value") or value.type.HasField("tensor_type"):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return _ranked(copy)
