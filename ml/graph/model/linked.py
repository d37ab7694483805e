"""Linked models, whose large tensors refer to files that this process has memory-mapped.

A linked model is a small message whatever the size of its weights, and onnxruntime reads the files
itself. It is valid only while those files stay mapped, which `LinkedModel` ensures. It is never
handed to a user: `load_weights` turns it into an ordinary model.
"""

from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto

from ndspark.ml.graph.model import mapped, weights
from ndspark.ml.graph.model.describe import count_bytes, tensor_bytes
from ndspark.ml.graph.model.external_data import (
    external_tensors,
    get_reference,
    set_data,
    set_reference,
)

# ONNX wants relative locations. Those of a linked model are relative to the file system's root.
ROOT = "/"
_REFERENCE_BYTES = 128  # an upper bound on what a reference to a saved model's data file takes


class LinkedModel:
    """A model, which may be linked, with the arrays that keep its files mapped.

    It is pickled with the contents of those arrays, and is linked again where it is unpickled.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self._arrays = [_mapped_data(tensor) for tensor in external_tensors(model)]

    @classmethod
    def of(cls, model: onnx.ModelProto, model_file: str | None) -> "LinkedModel":
        """Copy a model's large tensors, wherever they are, to a temporary file, and link them."""
        held = weights.Weights()
        return cls.of_outline(held.outline(model, model_file), held)

    @classmethod
    def of_outline(cls, outline: onnx.ModelProto, held: weights.Weights) -> "LinkedModel":
        """Do so for an outline, which is changed in place."""

        def write(file: BinaryIO, path: str) -> None:
            held.write_data(outline, file, location_of(path))

        # This variable keeps the file from being deleted before the new object has views of it.
        _data = mapped.map_temporary_file(write)
        return cls(outline)

    def outline(self, held: weights.Weights) -> onnx.ModelProto:
        """Return the model's outline. This object must live for as long as `held` is used."""
        # The locations of linked tensors are relative to the folder of this imagined file.
        return held.outline(self.model, f"{ROOT}model.onnx")

    def __reduce__(self) -> tuple[Any, ...]:
        message = np.frombuffer(self.model.SerializeToString(), np.uint8)
        return _unpickle_linked_model, (message, self._arrays)


def _unpickle_linked_model(message: np.ndarray, arrays: list[np.ndarray]) -> LinkedModel:
    """Link to the mapped file that the arrays were unpickled from, or else to a new file."""
    model = onnx.ModelProto.FromString(message.tobytes())
    if not all(map(mapped.locate, arrays)):
        arrays = mapped.spill_arrays(arrays)
    for tensor, array in zip(external_tensors(model), arrays, strict=True):
        path, offset = mapped.locate(array) or ("", 0)
        set_reference(tensor, location=location_of(path), offset=offset, length=array.size)
    return LinkedModel(model)


def location_of(path: str) -> str:
    """Return the location by which a linked model refers to an absolute path."""
    return path.removeprefix(ROOT)


def mapped_bytes(location: str, offset: int, length: int) -> np.ndarray | None:
    """Return the bytes that a reference stands for, if this process has the file mapped."""
    data = mapped.find_mapped_file(ROOT + location)
    return None if data is None else data[offset : offset + length]


def _mapped_data(tensor: TensorProto) -> np.ndarray | None:
    reference = get_reference(tensor)
    offset = reference.get("offset", "")
    if not offset.isdecimal():
        return None
    return mapped_bytes(reference.get("location", ""), int(offset), tensor_bytes(tensor))


def is_linked(model: onnx.ModelProto) -> bool:
    """Say whether a model has external tensors, and all are in files that this process has mapped.

    A user's model with external data is not linked, so it cannot make a session read other files.
    """
    data = [_mapped_data(tensor) for tensor in external_tensors(model)]
    return bool(data) and all(array is not None for array in data)


def is_huge(model: onnx.ModelProto) -> bool:
    """Say whether a model is so large that a process should not hold a second one beside it."""
    return count_bytes(model) >= 2 * mapped.LARGE_MODEL_BYTES


def load_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of a linked model with all its tensors in memory, or any other as it is."""
    if not is_linked(model):
        return model
    loaded = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in external_tensors(loaded):
        data = _mapped_data(tensor)
        assert data is not None
        mapped.record_read(data.size)
        set_data(tensor, data.tobytes())
    return loaded


def for_checker(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model in a form that ONNX's checker accepts, even if it is linked."""
    if not is_linked(model):
        return model
    outline = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in external_tensors(outline):
        set_reference(tensor, location="#")  # The checker does not look for a file of this name.
    return outline


def saved_size(model: onnx.ModelProto) -> int:
    """Return the bytes that a model will take once it is saved, or slightly more."""
    sizes = [tensor_bytes(tensor) for tensor in external_tensors(model)]
    if count_bytes(model) >= weights.ONE_FILE_BYTES:
        # In a data file, each tensor starts on a new page and needs a reference.
        sizes = [size + -size % weights.PAGE_BYTES + _REFERENCE_BYTES for size in sizes]
    return for_checker(model).ByteSize() + sum(sizes)
