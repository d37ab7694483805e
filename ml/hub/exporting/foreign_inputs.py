"""Fit a tokeniser to ONNX that was exported elsewhere: its inputs, its positions and its limit."""

import bisect
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ndspark.ml.graph.model.binding import list_ports, model_inputs
from ndspark.ml.graph.running import runtime
from ndspark.ml.hub.card_checks import embedding_rows
from ndspark.ml.hub.exporting import samples, tokens
from ndspark.ml.hub.text import TextPrep
from ndspark.spark_ext.errors import UserError

_POSITIONS = "position_ids"
_CUMSUM_OPSET = 11
_SHORT_LENGTH = 8


def fit_text(prep: TextPrep, model: onnx.ModelProto) -> TextPrep:
    """Return the tokeniser's settings for the inputs and the length that this model takes."""
    ports = {port.name: port for port in model_inputs(model)}
    if "input_ids" not in ports:
        raise UserError(
            f"a tokeniser feeds input_ids, and its inputs are: {list_ports(ports.values())}. "
            "Rename them with ndspark.ml.graph.rename."
        )
    _check_vocabulary(prep, model)
    shape = ports["input_ids"].shape
    fixed_length = shape[-1] if shape and isinstance(shape[-1], int) else None
    pads = {"attention_mask": 0, "token_type_ids": 0} | prep.pads
    prep = replace(prep, pads={name: pads[name] for name in ports if name in pads})
    return tokens.with_limit(prep, tokens.limit(prep.limit, fixed_length))


def _check_vocabulary(prep: TextPrep, model: onnx.ModelProto) -> None:
    """Refuse a tokeniser that has more tokens than the model's embedding table has rows."""
    rows = embedding_rows(model, "input_ids")
    if rows is not None and rows < prep.vocabulary:
        raise UserError(
            f"it embeds {rows:,} tokens, and the tokeniser has {prep.vocabulary:,}. "
            "Name the tokeniser that it was trained with."
        )


def mask_nodes(model: onnx.ModelProto, name: str) -> list[onnx.NodeProto]:
    """Return nodes that give the value `name` an int64 1 for each token, and 0 for padding."""
    if any(value.name == "attention_mask" for value in model.graph.input):
        return [helper.make_node("Cast", ["attention_mask"], [name], to=TensorProto.INT64)]
    one = numpy_helper.from_array(np.ones(1, np.int64))
    return [
        helper.make_node("Shape", ["input_ids"], [f"{name}_shape"]),
        helper.make_node("ConstantOfShape", [f"{name}_shape"], [name], value=one),
    ]


def lacks_only_positions(model: onnx.ModelProto, prep: TextPrep) -> bool:
    """Say whether `position_ids` is the one input that the tokeniser leaves unfed."""
    unfed = [port for port in model_inputs(model) if port.name not in prep.inputs]
    return [(port.name, len(port.shape or ())) for port in unfed] == [(_POSITIONS, 2)]


def compute_positions(model: onnx.ModelProto, first: int) -> None:
    """Replace the input `position_ids` with nodes that number each row's tokens from `first`."""
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < _CUMSUM_OPSET:
        raise UserError(
            f"it takes {_POSITIONS}, which a graph can count only from opset {_CUMSUM_OPSET}, and "
            f"it has opset {opset}. Export it again with a later one."
        )
    graph = model.graph
    port = next(value for value in graph.input if value.name == _POSITIONS)
    mask, axis, shift, counts, shifted, masked = (
        f"{_POSITIONS}_{part}" for part in ("mask", "axis", "shift", "counts", "shifted", "masked")
    )
    nodes = [
        *mask_nodes(model, mask),
        helper.make_node("Constant", [], [axis], value=_scalar(1)),
        helper.make_node("Constant", [], [shift], value=_scalar(first - 1)),
        helper.make_node("CumSum", [mask, axis], [counts]),
        helper.make_node("Add", [counts, shift], [shifted]),
        helper.make_node("Mul", [shifted, mask], [masked]),
        helper.make_node("Cast", [masked], [_POSITIONS], to=port.type.tensor_type.elem_type),
    ]
    graph.input.remove(port)
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)


def _scalar(value: int) -> TensorProto:
    return numpy_helper.from_array(np.array(value, np.int64))


def fit_limit(prep: TextPrep, model: onnx.ModelProto) -> TextPrep:
    """Lower the limit to the most tokens that the graph runs on, if it fails on a long text.

    A tokeniser does not always know how many positions the model has.
    """
    ports = {port.name: port for port in model_inputs(model)}
    shape = ports["input_ids"].shape
    is_plain = shape is not None and len(shape) == 2 and not isinstance(shape[1], int)
    if not is_plain or ports.keys() != set(prep.inputs):
        return prep
    session = runtime.make_session(model)
    length = min(prep.limit or samples.LONG_LENGTH + 1, samples.LONG_LENGTH + 1)
    cells = prep.encode([samples.long_text(length)]).cells

    def fails(count: int) -> bool:
        feed = {
            name: rows[0][None, :count].astype(ports[name].dtype) for name, rows in cells.items()
        }
        try:
            session.run(None, feed)
        except Exception:  # onnxruntime's exceptions share no other base class.
            return True
        return False

    # A graph that fails on a short text too has some other fault, which scoring will name.
    if not fails(length) or fails(_SHORT_LENGTH):
        return prep
    first_failure = bisect.bisect_left(range(length), True, lo=_SHORT_LENGTH, key=fails)
    return tokens.with_limit(prep, first_failure - 1)
