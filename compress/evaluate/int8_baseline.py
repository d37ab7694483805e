"""Plain int8: the better of onnxruntime's own static and dynamic quantisers, on the original."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from ndspark.compress.data.rows import Sample
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.graph.network import Network, Tensors
from ndspark.ml.feeding import independence
from ndspark.ml.graph.editing.traversal import nested_graphs
from ndspark.ml.graph.editing.upgrade import upgrade_opset
from ndspark.ml.graph.model import binding, weights
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.ml.graph.running import runtime, timing
from ndspark.spark_ext.errors import UserError

_PRODUCTS = ["Conv", "Gemm", "MatMul"]
_ROWS = 48  # to calibrate on
_CLOSE = 1.25  # if one takes at most this much longer, the more faithful of the two is the better
_RUINED = 0.5  # a relative error that no speed makes up for


def quantize(
    model: onnx.ModelProto, calibration: Iterable[Tensors] | None, vnni: bool
) -> onnx.ModelProto:
    """Quantise weights by channel: statically in QDQ form, or with no calibration dynamically."""
    from onnxruntime import quantization  # takes a second

    kinds = {tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) > 1}
    if not kinds & {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}:
        raise UserError("int8 needs weights in float32 or float16, and the model has none.")
    # Before opset 13 a weight has one scale for all its channels, and before 19 none in float16.
    model = upgrade_opset(model, 19 if onnx.TensorProto.FLOAT16 in kinds else 13)
    stored = {tensor.name for tensor in model.graph.initializer}
    attends = any(
        n.op_type == "Attention" or (n.op_type == "MatMul" and stored.isdisjoint(n.input))
        for n in model.graph.node
    )
    # Without VNNI, x86 adds products in 16 bits, which full-range weights overflow.
    common: dict[str, Any] = {"per_channel": True, "reduce_range": not vnni}
    common["extra_options"] = {"MatMulConstBOnly": True}
    quiet = logging.NullHandler()  # or else it advises, on stderr, steps that were already taken
    logging.root.addHandler(quiet)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            onnx.save(model, source := f"{folder}/float.onnx")
            if calibration is None:  # it would corrupt opset 23's Attention
                types = [*_PRODUCTS, "Gather"]
                quantization.quantize_dynamic(source, f"{folder}/int8.onnx", types, **common)
            else:
                feeds = iter(calibration)
                reader: Any = SimpleNamespace(get_next=lambda: next(feeds, None))
                quantization.quantize_static(
                    source,
                    f"{folder}/int8.onnx",
                    reader,
                    # Attention adds huge negative masks, which leave no precision for the rest.
                    op_types_to_quantize=_PRODUCTS if attends else None,
                    activation_type=quantization.QuantType.QUInt8,
                    **common,
                )
            result = onnx.load(f"{folder}/int8.onnx")
    except Exception as error:  # the quantiser raises whatever its parts do
        raise UserError(f"onnxruntime cannot quantise the model: {error}") from None
    finally:
        logging.root.removeHandler(quiet)
    if nested_graphs(result.graph):
        ordered = ir.from_proto(result)  # the quantiser's order ignores what a branch reads
        ordered.graph.sort()
        result = ir.to_proto(ordered)
    result.producer_name, result.producer_version = model.producer_name, model.producer_version
    del result.metadata_props[:], result.graph.value_info[:], result.graph.output[:]
    result.metadata_props.extend(model.metadata_props)
    result.graph.output.extend(model.graph.output)
    return result


class Int8Baseline(NamedTuple):
    """The original as onnxruntime's own quantiser makes it, or the reason why it cannot."""

    quantiser: str | None  # "static" or "dynamic"
    model: bytes | None
    failure: str | None = None


def make_int8_baseline(
    original: Broadcast[Network], rows: Sample, timed: Tensors, vnni: bool
) -> Int8Baseline:
    """Quantise the original in both of onnxruntime's ways, and return the better result."""
    try:
        return Int8Baseline(*_better_quantised(original, rows, timed, vnni))
    except UserError as error:
        return Int8Baseline(None, None, str(error))


def _better_quantised(
    original: Broadcast[Network], rows: Sample, timed: Tensors, vnni: bool
) -> tuple[str, bytes]:
    """Return the better quantiser's name and its model."""
    if count_bytes(original.open().outline()[0]) >= weights.ONE_FILE_BYTES:
        raise UserError("onnxruntime's quantisers would hold the model in memory many times over.")
    model, batches = original.open().to_model(), list(rows.batches(_ROWS))
    models, errors = {}, []
    calibrations = {"static": [batch.feeds for batch in batches], "dynamic": None}
    if (
        original.open().captured_activations
    ):  # onnxruntime aborts if it moves a grid onto one of those
        del calibrations["static"]
    for kind, calibration in calibrations.items():
        try:
            found = quantize(model, calibration, vnni)
            models[kind] = found, runtime.make_session(found, threads=1)
        except UserError as error:
            errors.append(error)
    if not models:
        raise errors[0]
    sessions = {kind: session for kind, (_, session) in models.items()}
    times = dict(
        zip(sessions, timing.time_sessions(list(sessions.values()), timed, 0.3), strict=True)
    )
    feeds = [batch.feeds for batch in batches[:4]]
    expected = _outputs(runtime.make_session(model, threads=1), feeds)
    missed: dict[str, float] = {}
    for kind in sorted(times, key=times.__getitem__):
        close = times[kind] <= _CLOSE * min(times.values())
        if close or min(missed.values()) > _RUINED:
            missed[kind] = _error(_outputs(sessions[kind], feeds), expected)
    kind = min(missed, key=missed.__getitem__)
    if kind == "dynamic":
        _record_noise(*models[kind], rows)
    return kind, models[kind][0].SerializeToString()


def _outputs(session: Any, batches: Sequence[Tensors]) -> list[np.ndarray]:
    found = (value for feeds in batches for value in binding.run(session, feeds, None))
    return [value for value in found if isinstance(value, np.ndarray) and value.dtype.kind == "f"]


def _error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if a.shape == b.shape]
    with np.errstate(all="ignore"):
        errors = [
            np.linalg.norm(np.float32(a) - b) / np.linalg.norm(np.float32(b)) for a, b in pairs
        ]
    return float(np.mean([float(error) for error in errors if np.isfinite(error)] or [1.0]))


def _record_noise(model: onnx.ModelProto, session: Any, rows: Sample) -> None:
    """One scale spans a batch, so say how far that moves a row. `predict` then keeps it batched."""
    names, chunk = [port.name for port in session.get_outputs()], rows.chunks[0]
    cells = {name: column[:32] for name, column in chunk.cells.open().items()}

    def run(feeds: Any) -> dict[str, np.ndarray]:
        return dict(zip(names, binding.run(session, feeds, names), strict=True))

    noise = (
        independence.batch_noise(run, chunk.feeder.open(), cells) if chunk.batch_size != 1 else 0.0
    )
    if np.isfinite(noise):
        model.metadata_props.add(
            key=independence.NOISE_KEY, value=json.dumps({"version": 1, "relative": noise})
        )
