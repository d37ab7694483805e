"""Read ONNX models from files or bytes, and save them."""

import os

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import tensors
from ndspark.ml.graph.model import linked, mapped, weights
from ndspark.ml.graph.model.damage import MAX_NESTING, refuse_damage
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]


def name_of(source: object) -> str:
    """Return what a message calls a model."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"


def parse_model(source: ModelSource) -> tuple[onnx.ModelProto, str | None]:
    """Return the model with its external data unread, and its file if it has one."""
    name = name_of(source)
    if isinstance(source, onnx.ModelProto):
        refuse_damage(source, name)
        return source, None
    if not isinstance(source, bytes | str | os.PathLike):
        raise UserError(f"expected an ONNX model or its path, found {type(source).__name__}.")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(source if isinstance(source, bytes) else files.read_bytes(source))
    except DecodeError:
        raise UserError(
            f"{name} is not an ONNX model, or is cut short, "
            f"or nests graphs past the limit of {MAX_NESTING}."
        ) from None
    if not (model.graph.output or model.graph.node) or not model.opset_import:
        raise UserError(f"{name} is not an ONNX model, or is cut short.")
    refuse_damage(model, name)
    if isinstance(source, bytes):
        return model, None
    weights.check_external(model, model_file := files.normalize(source))
    return model, model_file


def load_model(source: ModelSource) -> onnx.ModelProto:
    """Return the model with its external data in memory. A `ModelProto` is returned as it is."""
    return _embedded(*parse_model(source))


def _embedded(model: onnx.ModelProto, model_file: str | None) -> onnx.ModelProto:
    for tensor in filter(uses_external_data, tensors(model)):
        weights.embed(tensor, model_file)
    return model


def load_linked(source: ModelSource) -> linked.LinkedModel:
    """Return a model as `load_model` does, unless it is large. Then its tensors stay in a file."""
    model, model_file = parse_model(source)
    if count_bytes(model) >= mapped.LARGE_MODEL_BYTES:
        return linked.LinkedModel.of(model, model_file)
    return linked.LinkedModel(_embedded(model, model_file))


def load_outline(source: ModelSource | onnx.GraphProto, held: weights.Weights) -> onnx.ModelProto:
    """Return a copy of the model whose large tensors are in `held`. A bare graph has no opset."""
    if isinstance(source, onnx.GraphProto):
        source = onnx.ModelProto(graph=source)
    return held.outline(*parse_model(source))


def save_model(model: onnx.ModelProto, location: files.Location) -> None:
    """Write the model whole or not at all. Past 2 GB, its tensors go in a file beside it."""
    held = weights.Weights()
    held.save(held.outline(model), location)
