"""Keep a model's large tensors apart from its graph, so that size limits neither.

An *outline* is a model whose large tensors are only references. It stays far below protobuf's
2 GB, so ONNX's checker and converter can read it, and it is quick to copy.
"""

import functools
import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import tensors
from ndspark.ml.graph.model import mapped
from ndspark.ml.graph.model.describe import count_bytes, tensor_bytes
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

ONE_FILE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the graph
_LARGE = 1024  # smaller tensors stay in an outline: shape inference reads them
_CHUNK = 2**25
PAGE = 4096  # onnxruntime maps aligned tensors instead of reading them


def reference(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def refer(tensor: TensorProto, **entries: str | int) -> None:
    """Replace the tensor's data with a reference to it."""
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def _data_file(tensor: TensorProto, model_file: str | None) -> str:
    """Return the file that holds an external tensor. A model may not point outside its folder."""
    name = reference(tensor).get("location", "")
    if model_file is None:
        raise UserError(
            f"the tensor {tensor.name!r} is in the external file {name!r}, which was not loaded. "
            "Pass the model's path instead."
        )
    folder = posixpath.dirname(model_file)
    path = f"{folder}/{posixpath.normpath(name)}"
    inside = not posixpath.isabs(name) and ".." not in name.split("/") and "\0" not in name
    if inside and not files.is_remote(path):
        # A download cache links both files into one other folder.
        homes = (os.path.realpath(folder), os.path.dirname(os.path.realpath(model_file)))
        inside = os.path.realpath(path).startswith(tuple(os.path.join(h, "") for h in homes))
    if not inside:
        raise UserError(
            f"{model_file} names external data outside its folder: {name!r}. "
            "Save the model again with its data beside it, as files and not as links."
        )
    return path


def _offset(tensor: TensorProto, path: str, file_size: int) -> int:
    """Return where an external tensor starts, if its file holds all that it declares."""
    entries, size = reference(tensor), tensor_bytes(tensor)
    offset, length = entries.get("offset", "0"), entries.get("length", "0")
    if not all(n.isdecimal() and len(n) < 20 for n in (offset, length)) or int(length) not in (
        0,
        size,
    ):
        raise UserError(f"the place of {tensor.name!r} in {path} does not fit its {size:,} bytes.")
    if int(offset) + size > file_size:
        raise UserError(f"{path} is cut short: {tensor.name!r} lies past its end.")
    return int(offset)


def check_external(model: onnx.ModelProto, model_file: str) -> None:
    """Refuse a model whose external data is missing, cut short or outside its folder."""
    info = functools.cache(files.info)
    for tensor in filter(uses_external_data, tensors(model)):
        if not (found := info(path := _data_file(tensor, model_file))).is_file:
            raise UserError(
                f"cannot read the external data of {model_file}: {path} does not exist as a file. "
                "Copy it there from where the model was saved."
            )
        _offset(tensor, path, found.size)


def _chunks(tensor: TensorProto, model_file: str | None) -> Iterator[bytes]:
    """Yield a tensor's raw bytes, from wherever they are."""
    if not uses_external_data(tensor):
        yield tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        return
    path, size = _data_file(tensor, model_file), tensor_bytes(tensor)
    try:
        with files.open_file(path) as file:
            offset = _offset(tensor, path, file.size())
            for start in range(0, size, _CHUNK):
                yield file.read_at(min(_CHUNK, size - start), offset + start)
    except UserError as error:
        raise UserError(f"cannot read the external data of {model_file}: {error}") from None


def embed(tensor: TensorProto, model_file: str | None) -> None:
    """Read an external tensor's data into it."""
    inline(tensor, b"".join(_chunks(tensor, model_file)))


def inline(tensor: TensorProto, data: bytes) -> None:
    tensor.raw_data = data
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


@contextmanager
def _writing(location: str) -> Iterator[BinaryIO]:
    system, path = files.filesystem(location)
    if not files.is_remote(location):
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
    used = {reference(tensor).get("location", "") for tensor in tensors(model)}
    used = {name for name in used if isinstance(name, str)}  # the old file may be damaged
    own = (n for n in used if n.startswith(f"{name}.") and n.endswith(".data") and "/" not in n)
    return {f"{folder}/{n}" for n in own}


def _is_large(tensor: TensorProto) -> bool:
    return tensor.data_type != TensorProto.STRING and tensor_bytes(tensor) >= _LARGE


def _without(message: Any, name: str) -> Any:
    return type(message)(**{f.name: value for f, value in message.ListFields() if f.name != name})


def _hollow(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which the main graph's large tensors have no data."""
    copy = _without(model, "graph")
    copy.graph.CopyFrom(_without(model.graph, "initializer"))
    for tensor in model.graph.initializer:
        if _is_large(tensor) and not uses_external_data(tensor):
            tensor = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        copy.graph.initializer.append(tensor)
    return copy


def _varint(number: int) -> bytes:
    digits = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(digit | 128 for digit in digits[:-1]), digits[-1]])


class Weights:
    """The tensors that outlines refer to. Those in external files are read only when needed."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[TensorProto, str | None]] = {}

    def outline(self, model: onnx.ModelProto, model_file: str | None = None) -> onnx.ModelProto:
        """Return a copy of the model with its large tensors set aside."""
        copy = _hollow(model)
        for original, tensor in zip(tensors(model), tensors(copy), strict=True):
            aside = uses_external_data(tensor) and reference(tensor).get("location") in self._held
            if aside and model_file is None:
                continue
            if _is_large(tensor):
                key = f"#{len(self._held)}"  # ONNX's checker looks for no file of such a name
                self._held[key] = (original, model_file)
                refer(tensor, location=key)
            elif uses_external_data(tensor):
                embed(tensor, model_file)
        return onnx.ModelProto.FromString(copy.SerializeToString())  # frees the copied weights

    def check_loaded(self) -> None:
        """Refuse external tensors that came without the path of their model."""
        for tensor, model_file in self._held.values():
            if uses_external_data(tensor):
                _data_file(tensor, model_file)

    def _aside(
        self, outline: onnx.ModelProto
    ) -> Iterator[tuple[TensorProto, TensorProto, str | None]]:
        for tensor in filter(uses_external_data, tensors(outline)):
            yield tensor, *self._held[reference(tensor)["location"]]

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
            files.write_bytes(target, self._message(outline))
            written = [target]
        else:
            data = f"{target}.data"
            if files.exists(data):
                data = f"{target}.{uuid.uuid4().hex[:8]}.data"
            try:
                with _writing(data) as stream:
                    self.write(outline, stream, posixpath.basename(data))
                files.write_bytes(target, outline.SerializeToString())
            except BaseException:
                files.delete(data)
                raise
            written = [target, data]
        for old in superseded.difference(written):
            files.delete(old)
        return written

    def write(self, outline: onnx.ModelProto, stream: BinaryIO, name: str) -> None:
        """Stream the tensors into a data file of this name, and let the outline refer to it."""
        for tensor, original, model_file in self._aside(outline):
            stream.write(bytes(-stream.tell() % PAGE))
            offset = stream.tell()
            for chunk in _chunks(original, model_file):
                stream.write(chunk)
            refer(tensor, location=name, offset=offset, length=stream.tell() - offset)

    def _message(self, outline: onnx.ModelProto) -> Any:
        """Return an outline's model as bytes.

        protobuf would make three copies of it. So a large one is put together a weight at a time,
        as a field may come anywhere in its message, and a list in several parts.
        """
        if count_bytes(outline) < mapped.LARGE_MODEL_BYTES:
            return self.fill(outline).SerializeToString()
        rest = onnx.ModelProto(graph=_without(outline.graph, "initializer"))
        data = bytearray(self.fill(rest).graph.SerializeToString())
        for tensor in outline.graph.initializer:
            one = onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor]))
            data += self.fill(one).graph.SerializeToString()
        field = _varint(onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2) + _varint(len(data))
        data[:0] = self.fill(_without(outline, "graph")).SerializeToString() + field
        return data
