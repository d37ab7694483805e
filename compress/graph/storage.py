"""Keep a network's weights in memory, or spill them to memory-mapped temporary files."""

import gc

import numpy as np
import onnx
import onnx_ir as ir

from ndspark.ml.graph.model import linked, mapped

# A tensor of at most this many values always stays in the graph, where shape inference can read it.
SMALL_TENSOR_SIZE = 256
_MIN_SPILL_BYTES = 2**25  # Fewer bytes than this are not worth a file.


class MappedTensor(ir.Tensor):
    """A tensor whose array may be mapped. Reads are counted, so that old pages can be released."""

    def numpy(self) -> np.ndarray:
        mapped.record_read(self.nbytes)
        return super().numpy()


def as_mapped_tensor(tensor: ir.TensorProtocol) -> MappedTensor:
    """Return a tensor that holds an array. One of a linked model stays in its file if it can."""
    if isinstance(tensor, ir.ExternalTensor):
        data = linked.mapped_bytes(str(tensor.location), tensor.offset or 0, tensor.nbytes)
        assert data is not None
        if tensor.dtype.bitwidth >= 8:
            array = data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
            return MappedTensor(array, tensor.dtype)
        tensor = ir.PackedTensor(data, tensor.dtype, shape=tensor.shape)
    return MappedTensor(tensor.numpy(), tensor.dtype)


def is_large(model: ir.Model) -> bool:
    """Say whether a model's weights are too many to be kept in memory."""
    return sum(tensor.nbytes for _, tensor in _mappable_weights(model)) >= mapped.LARGE_MODEL_BYTES


def spill_threshold() -> int:
    """Return how many bytes of new weights a large model may keep in memory."""
    return mapped.LARGE_MODEL_BYTES // 2


def spill_if_large(model: ir.Model) -> None:
    """Move a large model's new weights to a temporary file, once there are many."""
    if is_large(model):
        spill(model, spill_threshold())


def spill(model: ir.Model, min_bytes: int = _MIN_SPILL_BYTES) -> None:
    """Move the weights that are in memory to a temporary file, if they come to `min_bytes`.

    onnxruntime reads such weights from the file, so opening a session does not serialise them.
    """
    in_memory = [
        (value, tensor) for value, tensor in _mappable_weights(model) if not _locate(tensor)
    ]
    if sum(tensor.nbytes for _, tensor in in_memory) < min_bytes:
        return
    gc.collect()  # Graphs hold reference cycles, so only this frees the weights of discarded ones.
    arrays = mapped.spill_arrays([tensor.numpy() for _, tensor in in_memory])
    for (value, tensor), array in zip(in_memory, arrays, strict=True):
        value.const_value = MappedTensor(array, tensor.dtype, name=value.name)


def to_linked_proto(model: ir.Model) -> onnx.ModelProto:
    """Serialise a model with references in place of its mapped weights. This changes `model`."""
    for value, tensor in _mappable_weights(model):
        if place := _locate(tensor):
            path, offset = place
            value.const_value = ir.ExternalTensor(
                linked.location_of(path),
                offset,
                tensor.nbytes,
                tensor.dtype,
                shape=tensor.shape,
                name=str(value.name),
            )
    return ir.to_proto(model)


def _mappable_weights(model: ir.Model) -> list[tuple[ir.Value, ir.Tensor]]:
    """Return the large weights, except those of types such as int4 that ONNX packs in a file."""
    weights = []
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if not isinstance(tensor, ir.Tensor):
            continue
        if tensor.size > SMALL_TENSOR_SIZE and tensor.dtype.bitwidth >= 8:
            weights.append((value, tensor))
    return weights


def _locate(tensor: ir.Tensor) -> tuple[str, int] | None:
    return mapped.locate(np.asarray(tensor.raw))
