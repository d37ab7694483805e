"""The int8 baseline: what onnxruntime's own quantiser makes of the original.

It is what a user would get without ndspark, so the report shows it beside the result, and it
becomes the result if it is better. Both the static and the dynamic quantiser are tried.
"""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import InferenceSession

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
_CALIBRATION_ROWS = 48
_MOST_CALIBRATION_VALUES = 2**24
_COMPARED_BATCHES = 4
_NOISE_ROWS = 32
_TIMING_SECONDS = 0.3

# The more accurate quantiser is chosen, unless it takes over this many times as long as the other.
_SIMILAR_TIME_RATIO = 1.25
_UNUSABLE_ERROR = 0.5  # No speed makes up for a larger relative error.


class Int8Baseline(NamedTuple):
    """The original as onnxruntime's own quantiser makes it, or the reason why it cannot."""

    quantiser: str | None  # "static" or "dynamic"
    model: bytes | None
    failure: str | None = None


def make_int8_baseline(
    original: Broadcast[Network], rows: Sample, timed_batch: Tensors, vnni: bool
) -> Int8Baseline:
    """Quantise the original in both of onnxruntime's ways, and return the better result."""
    try:
        return _better_quantised(original.open(), rows, timed_batch, vnni)
    except UserError as error:
        return Int8Baseline(None, None, str(error))


def quantize(
    model: onnx.ModelProto, calibration: Iterable[Tensors] | None, vnni: bool
) -> onnx.ModelProto:
    """Quantise weights by channel: statically in QDQ form, or with no calibration dynamically."""
    weight_types = {tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) > 1}
    if not weight_types & {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}:
        raise UserError("int8 needs weights in float32 or float16, and the model has none.")
    # Before opset 13 a weight has one scale for all its channels, and before 19 none in float16.
    model = upgrade_opset(model, 19 if onnx.TensorProto.FLOAT16 in weight_types else 13)
    # With no handler, the quantiser would advise on stderr some steps that were already taken.
    silent_handler = logging.NullHandler()
    logging.root.addHandler(silent_handler)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            result = _run_quantiser(model, calibration, vnni, folder)
    except Exception as error:  # The quantiser has no error class of its own.
        raise UserError(f"onnxruntime cannot quantise the model: {error}") from None
    finally:
        logging.root.removeHandler(silent_handler)
    if nested_graphs(result.graph):  # The quantiser's order of nodes ignores what a branch reads.
        ordered = ir.from_proto(result)
        ordered.graph.sort()
        result = ir.to_proto(ordered)
    _restore_interface(result, model)
    return result


def _run_quantiser(
    model: onnx.ModelProto, calibration: Iterable[Tensors] | None, vnni: bool, folder: str
) -> onnx.ModelProto:
    from onnxruntime import quantization  # Importing it takes a second.

    source, target = f"{folder}/float.onnx", f"{folder}/int8.onnx"
    onnx.save(model, source)
    options: dict[str, Any] = {
        "per_channel": True,
        # Without VNNI, x86 adds products in 16 bits, which full-range weights overflow.
        "reduce_range": not vnni,
        "extra_options": {"MatMulConstBOnly": True},
    }
    if calibration is None:
        # Left to choose the operators itself, it corrupts opset 23's Attention.
        quantization.quantize_dynamic(source, target, [*_PRODUCTS, "Gather"], **options)
    else:
        batches = iter(calibration)
        reader: Any = SimpleNamespace(get_next=lambda: next(batches, None))
        quantization.quantize_static(
            source,
            target,
            reader,
            # Attention adds huge negative masks, which leave no precision for the rest.
            op_types_to_quantize=_PRODUCTS if _has_attention(model) else None,
            activation_type=quantization.QuantType.QUInt8,
            **options,
        )
    return onnx.load(target)


def _has_attention(model: onnx.ModelProto) -> bool:
    """Look for the operator, or for a product of two activations."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return any(
        node.op_type == "Attention"
        or (node.op_type == "MatMul" and constants.isdisjoint(node.input))
        for node in model.graph.node
    )


def _restore_interface(result: onnx.ModelProto, original: onnx.ModelProto) -> None:
    """Restore the producer, the metadata and the declared outputs, which the quantiser changes."""
    result.producer_name = original.producer_name
    result.producer_version = original.producer_version
    del result.metadata_props[:]
    result.metadata_props.extend(original.metadata_props)
    del result.graph.output[:]
    result.graph.output.extend(original.graph.output)
    del result.graph.value_info[:]


def _better_quantised(
    original: Network, rows: Sample, timed_batch: Tensors, vnni: bool
) -> Int8Baseline:
    outline, _ = original.outline()
    if count_bytes(outline) >= weights.ONE_FILE_BYTES:
        raise UserError("onnxruntime's quantisers would hold the model in memory many times over.")
    model = original.to_model()
    batches = _calibration_batches(rows)
    calibrations = {"static": batches, "dynamic": None}
    if original.captured_activations:
        # onnxruntime aborts the process if it quantises a tensor that the branch of an `If` reads.
        del calibrations["static"]
    models, sessions, failures = {}, {}, []
    for quantiser, calibration in calibrations.items():
        try:
            models[quantiser] = quantize(model, calibration, vnni)
            sessions[quantiser] = runtime.make_session(models[quantiser], threads=1)
        except UserError as error:
            failures.append(error)
    if not sessions:
        raise failures[0]
    best = _choose(sessions, model, batches[:_COMPARED_BATCHES], timed_batch)
    if best == "dynamic":
        _record_batch_noise(models[best], sessions[best], rows)
    return Int8Baseline(best, models[best].SerializeToString())


def _calibration_batches(rows: Sample) -> list[Tensors]:
    """Return the first rows' inputs. Of large photos, a few give enough values."""
    batches, values = [], 0
    for batch in rows.batches(_CALIBRATION_ROWS):
        batches.append(batch.feeds)
        values += sum(np.size(array) for array in batch.feeds.values())
        if values >= _MOST_CALIBRATION_VALUES:
            break
    return batches


def _choose(
    sessions: Mapping[str, InferenceSession],
    original: onnx.ModelProto,
    batches: Sequence[Tensors],
    timed_batch: Tensors,
) -> str:
    """Name the more accurate of the fast models. A slow one counts only if those are unusable."""
    seconds = timing.time_sessions(list(sessions.values()), timed_batch, _TIMING_SECONDS)
    times = dict(zip(sessions, seconds, strict=True))
    expected = _float_outputs(runtime.make_session(original, threads=1), batches)
    errors: dict[str, float] = {}
    for quantiser in sorted(times, key=lambda name: times[name]):
        is_fast = times[quantiser] <= _SIMILAR_TIME_RATIO * min(seconds)
        if is_fast or min(errors.values()) > _UNUSABLE_ERROR:
            outputs = _float_outputs(sessions[quantiser], batches)
            errors[quantiser] = _mean_relative_error(outputs, expected)
    return min(errors, key=lambda name: errors[name])


def _float_outputs(session: InferenceSession, batches: Sequence[Tensors]) -> list[np.ndarray]:
    values = [value for feeds in batches for value in binding.run(session, feeds, None)]
    return [value for value in values if isinstance(value, np.ndarray) and value.dtype.kind == "f"]


def _mean_relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Average over the outputs that can be compared. If none can, the error is 1."""
    errors = []
    for output, original in zip(outputs, expected, strict=True):
        if output.shape != original.shape:
            continue
        with np.errstate(all="ignore"):
            distance = np.linalg.norm(output.astype(np.float32) - original)
            error = distance / np.linalg.norm(original.astype(np.float32))
        if np.isfinite(error):
            errors.append(float(error))
    return float(np.mean(errors)) if errors else 1.0


def _record_batch_noise(model: onnx.ModelProto, session: InferenceSession, rows: Sample) -> None:
    """Note in a dynamically quantised model how far a row's outputs depend on its batch."""
    names = [port.name for port in session.get_outputs()]
    chunk = rows.chunks[0]

    def run(feeds: Any) -> dict[str, np.ndarray]:
        return dict(zip(names, binding.run(session, feeds, names), strict=True))

    noise = 0.0
    if chunk.batch_size != 1:
        cells = {name: column[:_NOISE_ROWS] for name, column in chunk.cells.open().items()}
        noise = independence.batch_noise(run, chunk.feeder.open(), cells)
    if np.isfinite(noise):
        note = json.dumps({"version": 1, "relative": noise})
        model.metadata_props.add(key=independence.NOISE_KEY, value=note)
