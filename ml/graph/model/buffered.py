"""Buffered models, whose large tensors stay in the bytes that they were stored in.

Reading one parses and copies no weight, and its graph is as quick to edit as an outline. A session
copies the weights straight from the buffers, and does not depend on them afterwards.
"""

import io
import mmap
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from ndspark.ml.graph.model import external_data, loading
from ndspark.ml.graph.model.damage import refuse_damage
from ndspark.ml.graph.model.describe import tensor_bytes
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.graph.model.weights import Weights, is_large
from ndspark.ml.graph.model.wire import Buffer, parse_without_weights
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

_OWN_BUFFER = "model"


class _WatchedFile(mmap.mmap):
    """A read-only map of a whole file, which can tell whether the file has been written to."""

    path: str
    _descriptor: int
    _first_state: tuple[int, int]

    @classmethod
    def open(cls, path: str) -> "_WatchedFile":
        with open(path, "rb") as file:
            mapping = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapping._descriptor = os.dup(file.fileno())  # It follows the file if that is renamed.
        weakref.finalize(mapping, os.close, mapping._descriptor)
        mapping.path = path
        mapping._first_state = mapping._state()
        return mapping

    def has_changed(self) -> bool:
        return self._state() != self._first_state

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class BufferedModel:
    """A model whose large initialisers refer to `buffers`. It is pickled with their contents."""

    outline: onnx.ModelProto
    buffers: Mapping[str, Buffer]  # The keys are the locations that the outline's tensors name.

    @classmethod
    def read(cls, source: ModelSource) -> "BufferedModel":
        """Read and check a model. A local file is mapped into memory, and any other is read."""
        if isinstance(source, bytes | str | os.PathLike):
            try:
                return cls._from_serialised(source)
            except DecodeError:
                pass  # The ordinary parser either reads it, or says what is wrong with it.
        weights = Weights()
        outline = loading.load_outline(source, weights)
        stream = io.BytesIO()
        weights.write_data(outline, stream, _OWN_BUFFER)
        return cls(outline, {_OWN_BUFFER: stream.getvalue()})._ready_for_sessions()

    @classmethod
    def _from_serialised(cls, source: bytes | str | os.PathLike[str]) -> "BufferedModel":
        model_file = None if isinstance(source, bytes) else files.normalize(source)
        data = source if isinstance(source, bytes) else _contents(source)
        model, offsets = parse_without_weights(data)
        if not (model.graph.output and model.opset_import):
            raise DecodeError

        stored_apart = list(external_data.external_tensors(model))
        for index in offsets:
            model.graph.initializer[index].data_location = TensorProto.EXTERNAL
        refuse_damage(model, loading.label_of(source))
        if model_file:
            references = onnx.ModelProto(graph=onnx.GraphProto(initializer=stored_apart))
            external_data.check_files(references, model_file)

        buffers = {_OWN_BUFFER: data}
        locations: dict[str, str] = {}  # It has the name of each data file's buffer.
        for tensor in stored_apart:
            path = external_data.data_file(tensor, model_file)
            if path not in locations:
                locations[path] = f"data-{len(locations)}"
                buffers[locations[path]] = _contents(path)
            offset = int(external_data.get_reference(tensor).get("offset", "0"))
            _refer(tensor, locations[path], offset)
        for index, offset in offsets.items():
            _refer(model.graph.initializer[index], _OWN_BUFFER, offset)
        return cls(model, buffers)._ready_for_sessions()

    def _ready_for_sessions(self) -> "BufferedModel":
        """Put the data back into each tensor that is not a large initialiser of the main graph.

        Shape inference reads small tensors, and onnxruntime looks for no others in buffers.
        """
        kept = [tensor for tensor in self.outline.graph.initializer if is_large(tensor)]
        kept_ids = set(map(id, kept))
        for tensor in external_data.external_tensors(self.outline):
            if id(tensor) not in kept_ids:
                reference = external_data.get_reference(tensor)
                start = int(reference["offset"])
                data = self.buffers[reference["location"]][start : start + tensor_bytes(tensor)]
                external_data.set_data(tensor, data)
        return self

    def changed_file(self) -> str | None:
        """Return a file that was written to since it was mapped, which spoils the buffers.

        A file that was deleted, or replaced by another, stays mapped as it was.
        """
        return next((file.path for file in self._mapped_files if file.has_changed()), None)

    def release_pages(self) -> None:
        """Stop the mapped files from counting toward this process's memory, until they are read."""
        for file in self._mapped_files:
            file.madvise(mmap.MADV_DONTNEED)

    @property
    def _mapped_files(self) -> list[_WatchedFile]:
        return [buffer for buffer in self.buffers.values() if isinstance(buffer, _WatchedFile)]

    def __reduce__(self) -> tuple[Any, ...]:
        if path := self.changed_file():
            raise UserError(
                f"{path} has changed since it was loaded, so this model cannot be pickled or "
                "copied. Load it again."
            )
        contents = {location: buffer[:] for location, buffer in self.buffers.items()}
        return BufferedModel, (self.outline, contents)


def _refer(tensor: TensorProto, location: str, offset: int) -> None:
    length = tensor_bytes(tensor)
    external_data.set_reference(tensor, location=location, offset=offset, length=length)


def _contents(location: files.Location) -> Buffer:
    path = files.normalize(location)
    with files.open_file(path) as file:
        if files.is_remote(path) or not file.size():  # An empty file cannot be mapped.
            return bytes(file.read())
    return _WatchedFile.open(path)
