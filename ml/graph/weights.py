"""Keep a model's large tensors apart from its graph, so that size limits neither.

An *outline* is a model whose large tensors are only references. It stays far below protobuf's
2 GB, so ONNX's checker and converter can read it, and it is quick to copy.
"""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import uses_external_data

from ml.graph.describe import count_bytes, tensor_bytes, tensors
from spark_ext import files
from spark_ext.errors import UserError

ONE_FILE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the graph
_LARGE = 1024  # smaller tensors stay in an outline: shape inference reads them
_CHUNK = 2**25
_PAGE = 4096  # onnxruntime maps aligned tensors instead of reading them


def _reference(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _refer(tensor: TensorProto, **reference: str | int) -> None:
    """Replace the tensor's data with a reference to it."""
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in reference.items():
        tensor.external_data.add(key=key, value=str(value))


def _data_file(tensor: TensorProto, model_file: str | None) -> str:
    """Return the file that holds an external tensor. A model may not point outside its folder."""
    name = _reference(tensor).get("location", "")
    if model_file is None:
        raise UserError(
            f"the tensor {tensor.name!r} is in the external file {name!r}, which was not loaded. "
            "Pass the model's path instead."
        )
    folder = posixpath.dirname(model_file)
    path = f"{folder}/{posixpath.normpath(name)}"
    inside = not posixpath.isabs(name) and ".." not in name.split("/")
    if inside and not files.is_s3(path):
        # A download cache links both files into one other folder.
        homes = (os.path.realpath(folder), os.path.dirname(os.path.realpath(model_file)))
        inside = os.path.realpath(path).startswith(tuple(os.path.join(h, "") for h in homes))
    if not inside:
        raise UserError(f"{model_file} names external data outside its folder: {name!r}.")
    return path


def _chunks(tensor: TensorProto, model_file: str | None) -> Iterator[bytes]:
    """Yield a tensor's raw bytes, from wherever they are."""
    if not uses_external_data(tensor):
        yield tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        return
    path, size = _data_file(tensor, model_file), tensor_bytes(tensor)
    offset = _reference(tensor).get("offset", "0")
    try:
        with files.open_file(path) as file:
            if not offset.isdecimal() or int(offset) + size > file.size():
                raise UserError(f"{path} is cut short: {tensor.name!r} lies past its end.")
            for start in range(0, size, _CHUNK):
                yield file.read_at(min(_CHUNK, size - start), int(offset) + start)
    except UserError as error:
        raise UserError(f"cannot read the external data of {model_file}: {error}") from None


def embed(tensor: TensorProto, model_file: str | None) -> None:
    """Read an external tensor's data into it."""
    tensor.raw_data = b"".join(_chunks(tensor, model_file))
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


@contextmanager
def _writing(location: str) -> Iterator[BinaryIO]:
    system, path = files.filesystem(location)
    if not files.is_s3(location):
        system.create_dir(posixpath.dirname(path))
    with system.open_output_stream(path, compression=None) as stream:
        yield stream


def _own_data_files(target: str) -> set[str]:
    """Return the data files that the model at `target` uses and that are named after it."""
    model = onnx.ModelProto()
    folder, name = posixpath.split(target)
    with suppress(DecodeError, UserError):
        if (files.info(target).size or 0) < _CHUNK:  # an outline is small
            model.ParseFromString(files.read_bytes(target))
    used = {_reference(tensor).get("location", "") for tensor in tensors(model)}
    own = (n for n in used if n.startswith(f"{name}.") and n.endswith(".data") and "/" not in n)
    return {f"{folder}/{n}" for n in own}


class Weights:
    """The tensors that outlines refer to. Those in external files are read only when needed."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[TensorProto, str | None]] = {}

    def outline(self, model: onnx.ModelProto, model_file: str | None = None) -> onnx.ModelProto:
        """Return a copy of the model with its large tensors set aside."""
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        for original, tensor in zip(tensors(model), tensors(copy), strict=True):
            if uses_external_data(tensor) and _reference(tensor).get("location") in self._held:
                continue
            if tensor.data_type != TensorProto.STRING and tensor_bytes(tensor) >= _LARGE:
                key = f"#{len(self._held)}"  # ONNX's checker looks for no file of such a name
                self._held[key] = (original, model_file)
                _refer(tensor, location=key)
            elif uses_external_data(tensor):
                embed(tensor, model_file)
        return onnx.ModelProto.FromString(copy.SerializeToString())  # frees the copied weights

    def _aside(
        self, outline: onnx.ModelProto
    ) -> Iterator[tuple[TensorProto, TensorProto, str | None]]:
        for tensor in filter(uses_external_data, tensors(outline)):
            yield tensor, *self._held[_reference(tensor)["location"]]

    def fill(self, outline: onnx.ModelProto) -> onnx.ModelProto:
        """Put the tensors back into an outline, and return it."""
        for tensor, original, model_file in self._aside(outline):
            name = tensor.name
            tensor.CopyFrom(original)
            if tensor.name != name:
                tensor.name = name
            if uses_external_data(tensor):
                embed(tensor, model_file)
        return outline

    def save(self, outline: onnx.ModelProto, location: files.Location) -> list[str]:
        """Write an outline's model, whole or not at all, and return the files. This uses it up.

        Past 2 GB the tensors stream into a data file of an unused name. The model's file is
        replaced last, so until then the old model and its data are intact.
        """
        target = files.normalize(location)
        superseded = _own_data_files(target)
        if count_bytes(outline) < ONE_FILE_BYTES:
            files.write_bytes(target, self.fill(outline).SerializeToString())
            written = [target]
        else:
            data = f"{target}.data"
            if files.exists(data):
                data = f"{target}.{uuid.uuid4().hex[:8]}.data"
            try:
                self._write_data(outline, data)
                files.write_bytes(target, outline.SerializeToString())
            except BaseException:
                files.delete(data)
                raise
            written = [target, data]
        for old in superseded.difference(written):
            files.delete(old)
        return written

    def _write_data(self, outline: onnx.ModelProto, location: str) -> None:
        name = posixpath.basename(location)
        with _writing(location) as stream:
            for tensor, original, model_file in self._aside(outline):
                stream.write(bytes(-stream.tell() % _PAGE))
                offset = stream.tell()
                for chunk in _chunks(original, model_file):
                    stream.write(chunk)
                _refer(tensor, location=name, offset=offset, length=stream.tell() - offset)
