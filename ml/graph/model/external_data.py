"""Read, check and write the references by which ONNX keeps a tensor's data in another file.

onnx-ir can do this too, but only for local files, and it refuses the links in a download cache.
"""

import functools
import os
import posixpath
from collections.abc import Iterator

import onnx
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import uses_external_data

from ndspark.ml.graph.editing.traversal import tensors
from ndspark.ml.graph.model.describe import tensor_bytes
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

_CHUNK_BYTES = 2**25
_MAX_DIGITS = 19  # An offset or a length has to fit in 64 bits.


def external_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Yield the tensors whose data is not in the model itself."""
    return filter(uses_external_data, tensors(model))


def locations(model: onnx.ModelProto) -> set[str]:
    """Return the paths, from the model's own folder, of the files that hold its tensors."""
    return {get_reference(tensor).get("location", "") for tensor in external_tensors(model)}


def get_reference(tensor: TensorProto) -> dict[str, str]:
    """Return an external tensor's entries, such as `location`, `offset` and `length`."""
    return {entry.key: entry.value for entry in tensor.external_data}


def set_reference(tensor: TensorProto, **entries: str | int) -> None:
    """Replace a tensor's data with a reference that has these entries."""
    tensor.CopyFrom(without_data(tensor))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def without_data(tensor: TensorProto) -> TensorProto:
    """Return a tensor with the same name, type and shape, and nothing else."""
    return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)


def set_data(tensor: TensorProto, data: bytes) -> None:
    """Replace a tensor's reference with these raw bytes."""
    tensor.raw_data = data
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def load_tensor(tensor: TensorProto, model_file: str | None) -> None:
    """Read an external tensor's data into it. `model_file` is where its model was read from."""
    set_data(tensor, b"".join(read_chunks(tensor, model_file)))


def read_chunks(tensor: TensorProto, model_file: str | None) -> Iterator[bytes]:
    """Yield a tensor's raw bytes in pieces, whether it holds them or refers to a file."""
    if not uses_external_data(tensor):
        # A tensor without raw bytes holds a list of numbers, which a round trip turns into bytes.
        yield tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        return
    path = data_file(tensor, model_file)
    size = tensor_bytes(tensor)
    try:
        with files.open_file(path) as file:
            offset = _checked_offset(tensor, path, file.size())
            for start in range(0, size, _CHUNK_BYTES):
                yield file.read_at(min(_CHUNK_BYTES, size - start), offset + start)
    except UserError as error:
        raise UserError(f"cannot read the external data of {model_file}: {error}") from None


def check_files(model: onnx.ModelProto, model_file: str) -> None:
    """Refuse a model whose external data is missing, cut short or outside its folder."""
    file_info = functools.cache(files.info)
    for tensor in external_tensors(model):
        path = data_file(tensor, model_file)
        if not file_info(path).is_file:
            raise UserError(
                f"cannot read the external data of {model_file}: {path} does not exist as a file. "
                "Copy it there from where the model was saved."
            )
        _checked_offset(tensor, path, file_info(path).size)


def data_file(tensor: TensorProto, model_file: str | None) -> str:
    """Return the file that holds an external tensor. A model may not point outside its folder."""
    location = get_reference(tensor).get("location", "")
    if model_file is None:
        raise UserError(
            f"the tensor {tensor.name!r} is in the external file {location!r}, which was not "
            "loaded. Pass the model's path instead."
        )
    path = f"{posixpath.dirname(model_file)}/{posixpath.normpath(location)}"
    escapes = posixpath.isabs(location) or ".." in location.split("/") or "\0" in location
    if escapes or not (files.is_remote(path) or _resolves_beside(path, model_file)):
        raise UserError(
            f"{model_file} names external data outside its folder: {location!r}. "
            "Save the model again with its data beside it, as files and not as links."
        )
    return path


def _resolves_beside(path: str, model_file: str) -> bool:
    """Say whether a local path is still within the model's folder once links are followed.

    A download cache links both the model and its data into one other folder, which counts too.
    """
    folders = (
        os.path.realpath(posixpath.dirname(model_file)),
        os.path.dirname(os.path.realpath(model_file)),
    )
    return os.path.realpath(path).startswith(tuple(os.path.join(folder, "") for folder in folders))


def _checked_offset(tensor: TensorProto, path: str, file_size: int) -> int:
    """Return where an external tensor starts, if its file holds all that it declares."""
    entries = get_reference(tensor)
    offset = entries.get("offset", "0")
    length = entries.get("length", "0")  # The length is optional.
    size = tensor_bytes(tensor)
    are_numbers = all(text.isdecimal() and len(text) <= _MAX_DIGITS for text in (offset, length))
    if not are_numbers or int(length) not in (0, size):
        raise UserError(f"the place of {tensor.name!r} in {path} does not fit its {size:,} bytes.")
    if int(offset) + size > file_size:
        raise UserError(f"{path} is cut short: {tensor.name!r} lies past its end.")
    return int(offset)
