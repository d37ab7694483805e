"""Where a network's weights lie: in memory, or for a large one in mapped files."""

import gc

import numpy as np
import onnx
import onnx_ir as ir

from ndspark.ml.graph.model import linked, mapped

SMALL_TENSOR_SIZE = 256  # a tensor of so many values stays in the graph: shape inference reads it
_WORTHWHILE = 2**25


class MappedTensor(ir.Tensor):
    """A tensor that may be mapped. Reading one lets go of those that were read long before."""

    def numpy(self) -> np.ndarray:
        mapped.record_read(self.nbytes)
        return super().numpy()


def as_mapped_tensor(tensor: ir.TensorProtocol) -> MappedTensor:
    """Return a tensor of a model, which may be linked, as an array."""
    if isinstance(tensor, ir.ExternalTensor):
        data = linked.data(str(tensor.location), tensor.offset or 0, tensor.nbytes)
        assert data is not None
        if tensor.dtype.bitwidth >= 8:
            return MappedTensor(
                data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()), tensor.dtype
            )
        tensor = ir.PackedTensor(data, tensor.dtype, shape=tensor.shape)
    return MappedTensor(tensor.numpy(), tensor.dtype)


def is_large(model: ir.Model) -> bool:
    return sum(tensor.nbytes for _, tensor in _weights(model)) >= mapped.LARGE_MODEL_BYTES


def _weights(model: ir.Model) -> list[tuple[ir.Value, ir.Tensor]]:
    """Return those that have the same bytes in an array as in a file."""
    pairs = ((value, value.const_value) for value in model.graph.initializers.values())
    plain = ((value, tensor) for value, tensor in pairs if isinstance(tensor, ir.Tensor))
    return [(v, t) for v, t in plain if t.size > SMALL_TENSOR_SIZE and t.dtype.bitwidth >= 8]


def spill_threshold() -> int:
    """Return how many bytes of new weights a large model may keep in memory."""
    return mapped.LARGE_MODEL_BYTES // 2


def spill_if_large(model: ir.Model) -> None:
    """Move a large model's new weights to a temporary file, once there are many."""
    if is_large(model):
        spill(model, spill_threshold())


def spill(model: ir.Model, least: int = _WORTHWHILE) -> None:
    """Move the weights to a file if they come to `least` bytes. Sessions then open with no copy."""
    loose = [(value, tensor) for value, tensor in _weights(model) if not _place(tensor)]
    if sum(tensor.nbytes for _, tensor in loose) >= least:
        gc.collect()  # graphs are cycles, so the weights of those that were dropped wait for this
        arrays = mapped.spill_arrays([tensor.numpy() for _, tensor in loose])
        for (value, tensor), array in zip(loose, arrays, strict=True):
            value.const_value = MappedTensor(array, tensor.dtype, name=value.name)


def _place(tensor: ir.Tensor) -> tuple[str, int] | None:
    return mapped.locate(np.asarray(tensor.raw))


def to_linked_proto(model: ir.Model) -> onnx.ModelProto:
    """Return the model with its mapped weights linked. This uses it up."""
    for value, tensor in _weights(model):
        if place := _place(tensor):
            where = (linked.location(place[0]), place[1], tensor.nbytes)
            value.const_value = ir.ExternalTensor(
                *where, tensor.dtype, shape=tensor.shape, name=str(value.name)
            )
    return ir.to_proto(model)
