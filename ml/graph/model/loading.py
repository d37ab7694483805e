"""Read ONNX models from files or bytes, and save them."""

import os

import onnx
from google.protobuf.message import DecodeError

from ndspark.ml.graph.model import external_data, mapped, other_formats
from ndspark.ml.graph.model.damage import MAX_NESTING, refuse_damage
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.model.weights import Weights
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]


def label_of(source: object) -> str:
    """Return what an error message calls a model: its path, if it has one."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"


def parse_model(source: ModelSource) -> tuple[onnx.ModelProto, str | None]:
    """Return a checked model with its external data still unread, and its file if it has one."""
    if not isinstance(source, onnx.ModelProto | bytes | str | os.PathLike):
        raise UserError(other_formats.explain_object(source))
    model = source if isinstance(source, onnx.ModelProto) else decode(source)
    refuse_damage(model, label_of(source))
    if isinstance(source, onnx.ModelProto | bytes):
        return model, None
    model_file = files.normalize(source)
    external_data.check_files(model, model_file)
    return model, model_file


def decode(source: bytes | str | os.PathLike[str]) -> onnx.ModelProto:
    """Return a model as it is stored, without checking it or looking for its external data."""
    data = source if isinstance(source, bytes) else files.read_bytes(source)
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        cause = f"is cut short, or nests graphs past the limit of {MAX_NESTING}"
        raise _not_onnx(label_of(source), data, cause) from None
    # Many other files parse as a message that is nearly empty.
    if not (model.graph.output or model.graph.node) or not model.opset_import:
        raise _not_onnx(label_of(source), data, "is cut short")
    return model


def _not_onnx(label: str, data: bytes, other_cause: str) -> UserError:
    advice = other_formats.explain_file(label, data)
    return UserError(advice or f"{label} is not an ONNX model, or {other_cause}.")


def load_model(source: ModelSource) -> onnx.ModelProto:
    """Return the model with its external data in memory. A `ModelProto` is returned as it is."""
    return _with_external_data(*parse_model(source))


def _with_external_data(model: onnx.ModelProto, model_file: str | None) -> onnx.ModelProto:
    for tensor in external_data.external_tensors(model):
        external_data.load_tensor(tensor, model_file)
    return model


def load_linked(source: ModelSource) -> LinkedModel:
    """Load a model into memory if it is small, and otherwise map its weights from a file."""
    model, model_file = parse_model(source)
    if count_bytes(model) >= mapped.LARGE_MODEL_BYTES:
        return LinkedModel.of(model, model_file)
    return LinkedModel(_with_external_data(model, model_file))


def load_outline(source: ModelSource | onnx.GraphProto, weights: Weights) -> onnx.ModelProto:
    """Return a copy of a model that leaves its large tensors in `weights`.

    A bare graph becomes a model that declares no opset.
    """
    if isinstance(source, onnx.GraphProto):
        source = onnx.ModelProto(graph=source)
    return weights.outline(*parse_model(source))


def save_model(model: onnx.ModelProto, location: files.Location) -> None:
    """Write the model whole or not at all. Past 2 GB, its tensors go in a file beside it."""
    weights = Weights()
    weights.save(weights.outline(model), location)
