"""onnxruntime's static int8 quantisation, set up alike for our model and the plain one."""

import logging
import tempfile
import warnings
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import onnx

from compress.network import Tensors
from compress.prepare import with_opset
from spark_ext.errors import UserError


def quantize(model: onnx.ModelProto, calibration: Iterable[Tensors]) -> onnx.ModelProto:
    """Return the model in QDQ form: int8 weights by channel, and uint8 activations."""
    from onnxruntime import quantization  # takes a second

    kinds = {tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) > 1}
    if not kinds & {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}:
        raise UserError("int8 needs weights in float32 or float16, and the model has none.")
    source = onnx.ModelProto()
    # Before opset 13 a weight has one scale for all its channels, and before 19 none in float16.
    source.CopyFrom(with_opset(model, 19 if onnx.TensorProto.FLOAT16 in kinds else 13))
    weights = {tensor.name for tensor in source.graph.initializer}
    attends = any(n.op_type == "MatMul" and weights.isdisjoint(n.input) for n in source.graph.node)
    feeds = iter(calibration)
    reader: Any = SimpleNamespace(get_next=lambda: next(feeds, None))
    quiet = logging.NullHandler()  # or else it advises, on stderr, steps that were already taken
    logging.root.addHandler(quiet)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            quantization.quantize_static(
                source,
                f"{folder}/int8.onnx",
                reader,
                # Attention adds huge negative masks, which leave no precision for anything else.
                op_types_to_quantize=["Conv", "Gemm", "MatMul"] if attends else None,
                per_channel=True,
                # Without VNNI, x86 adds products in 16 bits, which full-range weights overflow.
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"MatMulConstBOnly": True},
            )
            result = onnx.load(f"{folder}/int8.onnx")
    except Exception as error:  # the quantiser raises whatever its parts do
        raise UserError(f"onnxruntime cannot quantise the model: {error}") from None
    finally:
        logging.root.removeHandler(quiet)
    result.producer_name, result.producer_version = model.producer_name, model.producer_version
    del result.metadata_props[:], result.graph.value_info[:], result.graph.output[:]
    result.metadata_props.extend(model.metadata_props)
    result.graph.output.extend(model.graph.output)
    return result
