"""Find the shapes of a node's results, and their contents if they are small constants.

ONNX's inference over a whole graph loses track of most shapes that a transformer computes for
itself. So it is asked about one node at a time, and told the contents that are known by then.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, shape_inference
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.running.trial.values import RESHAPES, Step, TrialValue

_MAX_CONTENT_SIZE = 64  # This is enough for shapes, axes and paddings.


def stored_value(tensor: onnx.TensorProto) -> TrialValue:
    """Return the value of an initialiser or a constant."""
    value = TrialValue.of_tensor(tensor.data_type, tuple(tensor.dims))
    if _is_small(value) and not uses_external_data(tensor):
        with suppress(ValueError, TypeError, KeyError):  # onnxruntime reports a damaged tensor.
            value.content = value.content_alone = numpy_helper.to_array(tensor)
    return value


def infer_outputs(step: Step) -> list[TrialValue]:
    """Return the results of a node, with what ONNX can tell of them."""
    if step.operator == "Constant" and (tensor := step.attribute("value")):
        return [stored_value(tensor)]
    outputs = _infer(step, [value.content for value in step.inputs])
    if step.operator in ("Shape", "Size"):
        _read_shape(step, outputs[0])
    elif len(outputs) == 1:
        _compute(step, outputs[0])
    return outputs


def _infer(step: Step, contents: Sequence[np.ndarray | None]) -> list[TrialValue]:
    node = step.node
    domain = "" if node.domain == "ai.onnx" else node.domain
    types = {name: value.type for name, value in zip(node.input, step.inputs, strict=True)}
    data = {
        name: numpy_helper.from_array(content)
        for name, content in zip(node.input, contents, strict=True)
        if content is not None
    }
    try:
        inferred = shape_inference.infer_node_outputs(
            defs.get_schema(node.op_type, step.opsets[domain], domain),
            node,
            {name: value_type for name, value_type in types.items() if value_type},
            data,
            opset_imports=[helper.make_opsetid(*opset) for opset in step.opsets.items()],
        )
    except Exception:  # The operator is unknown, or an input is, or the trial sizes do not suit it.
        inferred = {}
    return [
        TrialValue.of_type(inferred[name]) if name in inferred else TrialValue()
        for name in node.output
    ]


def _is_small(value: TrialValue) -> bool:
    is_numeric = value.element_type not in (0, onnx.TensorProto.STRING)
    return is_numeric and value.size is not None and value.size <= _MAX_CONTENT_SIZE


def _read_shape(step: Step, output: TrialValue) -> None:
    """Give the result of a Shape or a Size its contents."""
    source = step.inputs[0]
    kept = slice(step.attribute("start"), step.attribute("end"))
    dims = [dim for dim in source.dims[kept] if dim is not None]
    if source.shape is None or len(dims) < len(source.dims[kept]):
        output.counts_rows = True
        return
    size = step.batch_size
    alone = [dim if step.is_batch_fixed or dim % size else dim // size for dim in dims]
    output.content, output.content_alone = (
        np.asarray(np.prod(one, dtype=np.int64) if step.operator == "Size" else one, np.int64)
        for one in (dims, alone)
    )
    output.counts_rows = dims != alone


def _compute(step: Step, output: TrialValue) -> None:
    """Compute a small result whose inputs are known, both for a batch and for one row."""
    if not _is_small(output) or step.operator.startswith("Random"):
        return
    content = alone = _evaluate(step, [value.content for value in step.inputs], output)
    if content is not None and any(value.counts_rows for value in step.inputs):
        contents_alone = [value.content_alone for value in step.inputs]
        is_small_alone = _infer(step, contents_alone)[0].shape == output.shape
        alone = _evaluate(step, contents_alone, output) if is_small_alone else None
    if content is not None and alone is not None:
        output.content, output.content_alone = content, alone
        output.counts_rows = alone is not content and not np.array_equal(content, alone)


def _evaluate(step: Step, contents: Sequence[Any], output: TrialValue) -> np.ndarray | None:
    feeds = {name: content for name, content in zip(step.node.input, contents, strict=True) if name}
    if any(content is None for content in feeds.values()):
        return None
    if step.operator in RESHAPES:  # The evaluator fails on some of these in old opsets.
        return contents[0].reshape(output.shape)
    from onnx.reference import ReferenceEvaluator  # It is slow to import, and often not needed.

    try:
        with np.errstate(all="ignore"):
            (result,) = ReferenceEvaluator(step.node, opsets=step.opsets).run(None, feeds)
        return np.asarray(result)
    except Exception:  # Each operator raises what NumPy does.
        return None
