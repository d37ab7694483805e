"""Keep a model's large tensors apart from its graph, so that work on the graph ignores their size.

An *outline* is a model whose large tensors are only references. It stays far below protobuf's limit
of 2 GB, so ONNX's checker and converter can read it, and it is quick to copy. A `Weights` object
holds the tensors meanwhile, and puts them back or writes them out at the end.
"""

import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import tensors
from ndspark.ml.graph.model import external_data, mapped
from ndspark.ml.graph.model.describe import count_bytes, tensor_bytes
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

# From this size on, weights go in a data file. It is protobuf's limit, less room for the graph.
ONE_FILE_BYTES = 2**31 - 2**27
PAGE_BYTES = 4096  # onnxruntime maps a tensor that starts on a page, and need not read it.

_LARGE_TENSOR_BYTES = 1024  # Smaller tensors stay in an outline, for shape inference to read.
_MAX_OUTLINE_BYTES = 2**25  # A larger model file is taken to hold its own weights.
_LENGTH_DELIMITED = 2  # protobuf's wire type for a nested message


class _HeldTensor(NamedTuple):
    """A tensor as its model had it, and that model's file, in case the tensor is external."""

    tensor: TensorProto
    model_file: str | None


class Weights:
    """The tensors that outlines refer to. Those in external files are read only when needed."""

    def __init__(self) -> None:
        self._held: dict[str, _HeldTensor] = {}  # by the location that an outline gives

    def outline(self, model: onnx.ModelProto, model_file: str | None = None) -> onnx.ModelProto:
        """Return a copy of the model that refers to its large tensors, which this object keeps."""
        copy = _copy_without_large_initialisers(model)
        for original, tensor in zip(tensors(model), tensors(copy), strict=True):
            if model_file is None and self._is_held(tensor):
                continue  # The model is itself an outline from this object.
            if is_large(tensor):
                # ONNX's checker does not look for a file whose name starts with "#".
                location = f"#{len(self._held)}"
                self._held[location] = _HeldTensor(original, model_file)
                external_data.set_reference(tensor, location=location)
            elif uses_external_data(tensor):
                external_data.load_tensor(tensor, model_file)
        # protobuf frees the data that was replaced only along with the whole message.
        return onnx.ModelProto.FromString(copy.SerializeToString())

    def check_loaded(self) -> None:
        """Refuse external tensors that came without the path of their model."""
        for tensor, model_file in self._held.values():
            if uses_external_data(tensor):
                external_data.data_file(tensor, model_file)

    def fill(self, outline: onnx.ModelProto) -> onnx.ModelProto:
        """Put the tensors back into an outline, in place, and return it."""
        for tensor in external_data.external_tensors(outline):
            original, model_file = self._look_up(tensor)
            name = tensor.name  # It may have been renamed in the outline.
            tensor.CopyFrom(original)
            if tensor.name != name:
                tensor.name = name
            if uses_external_data(tensor):
                external_data.load_tensor(tensor, model_file)
        return outline

    def save(self, outline: onnx.ModelProto, location: files.Location) -> list[str]:
        """Write an outline's model, whole or not at all, and return the files that it consists of.

        The outline is changed, and cannot be used again.
        """
        target = files.normalize(location)
        old_data_files = _data_files_of(target)
        if count_bytes(outline) < ONE_FILE_BYTES:
            files.write_bytes(target, self._serialise(outline))
            written = [target]
        else:
            written = [target, self._save_with_data_file(outline, target)]
        for path in old_data_files.difference(written):
            files.delete(path)
        return written

    def write_data(self, outline: onnx.ModelProto, stream: BinaryIO, location: str) -> None:
        """Stream the tensors into a data file, and make the outline refer to it as `location`."""
        for tensor in external_data.external_tensors(outline):
            stream.write(bytes(-stream.tell() % PAGE_BYTES))
            offset = stream.tell()
            for chunk in external_data.read_chunks(*self._look_up(tensor)):
                stream.write(chunk)
            length = stream.tell() - offset
            external_data.set_reference(tensor, location=location, offset=offset, length=length)

    def _is_held(self, tensor: TensorProto) -> bool:
        location = external_data.get_reference(tensor).get("location")
        return uses_external_data(tensor) and location in self._held

    def _look_up(self, tensor: TensorProto) -> _HeldTensor:
        return self._held[external_data.get_reference(tensor)["location"]]

    def _save_with_data_file(self, outline: onnx.ModelProto, target: str) -> str:
        """Write the tensors to a file with an unused name, then the model. Return the former.

        Until the model's own file is replaced, an older model there and its data stay intact.
        """
        data_file = f"{target}.data"
        if files.exists(data_file):
            data_file = f"{target}.{uuid.uuid4().hex[:8]}.data"
        try:
            with _open_for_writing(data_file) as stream:
                self.write_data(outline, stream, posixpath.basename(data_file))
            files.write_bytes(target, outline.SerializeToString())
        except BaseException:
            files.delete(data_file)
            raise
        return data_file

    def _serialise(self, outline: onnx.ModelProto) -> Any:
        """Return the bytes of an outline's model, with its tensors.

        protobuf would hold three copies of a model to serialise it, so a large one is serialised
        one weight at a time. That works because concatenating two serialised messages merges them.
        """
        if count_bytes(outline) < mapped.LARGE_MODEL_BYTES:
            return self.fill(outline).SerializeToString()
        data = bytearray(self._serialise_graph(_without_field(outline.graph, "initializer")))
        for tensor in outline.graph.initializer:
            data += self._serialise_graph(onnx.GraphProto(initializer=[tensor]))
        # So far `data` is the graph. Put the rest of the model and the field's header before it.
        rest = self.fill(_without_field(outline, "graph")).SerializeToString()
        tag = _varint(onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _LENGTH_DELIMITED)
        data[:0] = rest + tag + _varint(len(data))
        return data

    def _serialise_graph(self, graph: onnx.GraphProto) -> bytes:
        return self.fill(onnx.ModelProto(graph=graph)).graph.SerializeToString()


def is_large(tensor: TensorProto) -> bool:
    """Say whether an outline leaves a tensor's data out."""
    return tensor.data_type != TensorProto.STRING and tensor_bytes(tensor) >= _LARGE_TENSOR_BYTES


def _without_field(message: Any, name: str) -> Any:
    """Copy a protobuf message, except for one field, whose contents are never touched."""
    fields = {field.name: value for field, value in message.ListFields() if field.name != name}
    return type(message)(**fields)


def _copy_without_large_initialisers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which the main graph's large tensors have no data."""
    copy = _without_field(model, "graph")
    copy.graph.CopyFrom(_without_field(model.graph, "initializer"))
    for tensor in model.graph.initializer:
        if is_large(tensor) and not uses_external_data(tensor):
            copy.graph.initializer.append(external_data.without_data(tensor))
        else:
            copy.graph.initializer.append(tensor)
    return copy


def _varint(number: int) -> bytes:
    """Encode a number as protobuf does: 7 bits a byte, with the top bit set if more follow."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


@contextmanager
def _open_for_writing(location: str) -> Iterator[BinaryIO]:
    filesystem, path = files.filesystem(location)
    if not files.is_remote(location):
        filesystem.create_dir(posixpath.dirname(path))
    with filesystem.open_output_stream(path, compression=None) as stream:
        yield stream


def _data_files_of(target: str) -> set[str]:
    """Return the data files that an existing model at `target` uses and that are named after it."""
    model = onnx.ModelProto()
    with suppress(DecodeError, UserError):  # The file may be missing, or be no model.
        if (files.info(target).size or 0) < _MAX_OUTLINE_BYTES:
            model.ParseFromString(files.read_bytes(target))
    folder, model_name = posixpath.split(target)
    paths = set()
    for tensor in tensors(model):
        name = external_data.get_reference(tensor).get("location", "")
        if not isinstance(name, str):  # protobuf gives bytes for text that is damaged.
            continue
        if name.startswith(f"{model_name}.") and name.endswith(".data") and "/" not in name:
            paths.add(f"{folder}/{name}")
    return paths
