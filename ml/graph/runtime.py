"""Load ONNX models, and make onnxruntime sessions. No other module makes one."""

import os
import posixpath
from collections.abc import Sequence

import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from spark_ext import files
from spark_ext.errors import UserError, unknown

ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]


def load_model(source: ModelSource) -> onnx.ModelProto:
    """Return the model with its external data in memory. A `ModelProto` is returned as it is."""
    if isinstance(source, onnx.ModelProto):
        return source
    name = "the model" if isinstance(source, bytes) else os.fspath(source)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(source if isinstance(source, bytes) else files.read_bytes(source))
    except DecodeError:
        raise UserError(f"{name} is not an ONNX model, or is cut short.") from None
    if not model.graph.output or not model.opset_import:
        raise UserError(f"{name} is not an ONNX model, or is cut short.")
    if not isinstance(source, bytes) and not files.is_s3(source):
        try:
            folder = posixpath.dirname(files.normalize(source))
            external_data_helper.load_external_data_for_model(model, folder)
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise UserError(f"cannot read the external data of {name}: {error}") from None
    return model


def save_model(model: onnx.ModelProto, location: files.Location) -> None:
    """Write the model whole or not at all."""
    files.write_bytes(location, model.SerializeToString())


def make_session(
    model: onnx.ModelProto | bytes, *, threads: int = 0, providers: Sequence[str] = ()
) -> ort.InferenceSession:
    """Open a session on `threads` cores (0: all), or say why onnxruntime refuses the model."""
    for provider in providers:
        if provider not in ort.get_available_providers():
            raise unknown("execution provider", provider, ort.get_available_providers())
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures are raised, so logging them says it twice
    data = model if isinstance(model, bytes) else model.SerializeToString()
    try:
        return ort.InferenceSession(data, options, list(providers) or ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions share no narrower base
        raise UserError(f"onnxruntime cannot load the model: {error}") from None
