"""Load ONNX models, and make onnxruntime sessions. No other module makes one."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from ml.graph import weights
from ml.graph.describe import count_bytes, tensors
from spark_ext import files
from spark_ext.errors import UserError, unknown

ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]


def parse_model(source: ModelSource) -> tuple[onnx.ModelProto, str | None]:
    """Return the model with its external data unread, and its file if it has one."""
    if isinstance(source, onnx.ModelProto):
        return source, None
    if not isinstance(source, bytes | str | os.PathLike):
        raise UserError(f"expected an ONNX model or its path, found {type(source).__name__}.")
    name = "the model" if isinstance(source, bytes) else os.fspath(source)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(source if isinstance(source, bytes) else files.read_bytes(source))
    except DecodeError:
        raise UserError(f"{name} is not an ONNX model, or is cut short.") from None
    if not (model.graph.output or model.graph.node) or not model.opset_import:
        raise UserError(f"{name} is not an ONNX model, or is cut short.")
    return model, None if isinstance(source, bytes) else files.normalize(source)


def load_model(source: ModelSource) -> onnx.ModelProto:
    """Return the model with its external data in memory. A `ModelProto` is returned as it is."""
    model, model_file = parse_model(source)
    for tensor in filter(uses_external_data, tensors(model)):
        weights.embed(tensor, model_file)
    return model


def load_outline(source: ModelSource | onnx.GraphProto, held: weights.Weights) -> onnx.ModelProto:
    """Return a copy of the model whose large tensors are in `held`. A bare graph has no opset."""
    if isinstance(source, onnx.GraphProto):
        source = onnx.ModelProto(graph=source)
    return held.outline(*parse_model(source))


def save_model(model: onnx.ModelProto, location: files.Location) -> None:
    """Write the model whole or not at all. Past 2 GB, its tensors go in a file beside it."""
    held = weights.Weights()
    held.save(held.outline(model), location)


@contextmanager
def _readable(model: onnx.ModelProto | bytes | str) -> Iterator[bytes | str]:
    """Yield the model as onnxruntime takes it: as bytes, or past 2 GB as a local file."""
    if not isinstance(model, onnx.ModelProto):
        yield model
    elif count_bytes(model) < weights.ONE_FILE_BYTES:
        yield model.SerializeToString()
    else:
        with tempfile.TemporaryDirectory() as folder:
            save_model(model, f"{folder}/model.onnx")
            yield f"{folder}/model.onnx"


def make_session(
    model: onnx.ModelProto | bytes | str, *, threads: int = 0, providers: Sequence[str] = ()
) -> ort.InferenceSession:
    """Open a session on `threads` cores (0: all), or say why onnxruntime refuses the model."""
    for provider in providers:
        if provider not in ort.get_available_providers():
            raise unknown("execution provider", provider, ort.get_available_providers())
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures are raised, so logging them says it twice
    with _readable(model) as data:
        try:
            return ort.InferenceSession(data, options, list(providers) or ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise UserError(f"onnxruntime cannot load the model: {error}") from None
