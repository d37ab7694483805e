"""A *linked* model's large tensors refer to files that this process has mapped.

It is a small message whatever its size, and onnxruntime reads the files itself. It is good only
while an array of each file is alive. `load_weights` gives an ordinary model.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import tensors
from ndspark.ml.graph.model import mapped, weights
from ndspark.ml.graph.model.describe import count_bytes, tensor_bytes

ROOT = "/"  # the folder that locations start from
_NAME = 128  # bytes allowed for a reference to such a file


def location(path: str) -> str:
    return path.removeprefix(ROOT)


def data(location: str, offset: int, length: int) -> np.ndarray | None:
    found = mapped.contents(ROOT + location)
    return None if found is None else found[offset : offset + length]


def _external(model: onnx.ModelProto) -> Iterator[TensorProto]:
    return filter(uses_external_data, tensors(model))


def _data(tensor: TensorProto) -> Any:
    found = weights.reference(tensor)
    offset = found.get("offset", "")
    return (
        data(found.get("location", ""), int(offset), tensor_bytes(tensor))
        if offset.isdecimal()
        else None
    )


def is_linked(model: onnx.ModelProto) -> bool:
    """A user's model with external data is not, so it cannot have any other file read."""
    return {_data(tensor) is not None for tensor in _external(model)} == {True}


def is_huge(model: onnx.ModelProto) -> bool:
    """Say whether a process should hold no second model beside this one."""
    return count_bytes(model) >= 2 * mapped.LARGE_MODEL_BYTES


class LinkedModel:
    """Keeps a model's files alive. It pickles with their arrays, and is linked again on arrival."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self._arrays = model, [_data(tensor) for tensor in _external(model)]

    @classmethod
    def of(cls, model: onnx.ModelProto, model_file: str | None) -> "LinkedModel":
        """Copy a model's large tensors, wherever they are, to a temporary file."""
        held = weights.Weights()
        for_checker = held.outline(model, model_file)
        _alive = mapped.scratch(lambda file, path: held.write(for_checker, file, location(path)))
        return cls(for_checker)

    def __reduce__(self) -> tuple[Any, ...]:
        return _relinked, (np.frombuffer(self.model.SerializeToString(), np.uint8), self._arrays)


def _relinked(message: np.ndarray, arrays: list[np.ndarray]) -> LinkedModel:
    model = onnx.ModelProto.FromString(message.tobytes())
    if not all(map(mapped.locate, arrays)):
        arrays = mapped.spill_arrays(arrays)
    for tensor, array in zip(_external(model), arrays, strict=True):
        path, offset = mapped.locate(array) or ("", 0)
        weights.refer(tensor, location=location(path), offset=offset, length=array.size)
    return LinkedModel(model)


def load_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with all its tensors in memory: itself, if it is not linked."""
    if not is_linked(model):
        return model
    found = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in _external(found):
        mapped.record_read(tensor_bytes(tensor))
        weights.inline(tensor, _data(tensor).tobytes())
    return found


def for_checker(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model as ONNX's checker takes it, which looks for no file named so."""
    if not is_linked(model):
        return model
    found = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in _external(found):
        weights.refer(tensor, location="#")
    return found


def saved_size(model: onnx.ModelProto) -> int:
    """Return the bytes that the model takes once it is saved, or a very few more.

    A reference is longer than the lengths that take its place, and in a data file of the model's
    own each tensor starts on a page.
    """
    sizes = [tensor_bytes(tensor) for tensor in _external(model)]
    if count_bytes(model) >= weights.ONE_FILE_BYTES:
        sizes = [saved_size + -saved_size % weights.PAGE + _NAME for saved_size in sizes]
    return (for_checker(model) if sizes else model).ByteSize() + sum(sizes)
