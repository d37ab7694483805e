"""Where a network's weights lie: in memory, or for a large one in mapped files."""

import gc

import numpy as np
import onnx
import onnx_ir as ir

from ndspark.ml.graph.model import linked, mapped

SMALL = 256  # a tensor of so many values stays in the graph: shape inference reads it
_WORTHWHILE = 2**25


class Weight(ir.Tensor):
    """A tensor that may be mapped. Reading one lets go of those that were read long before."""

    def numpy(self) -> np.ndarray:
        mapped.touch(self.nbytes)
        return super().numpy()


def weight_of(tensor: ir.TensorProtocol) -> Weight:
    """Return a tensor of a model, which may be linked, as an array."""
    if isinstance(tensor, ir.ExternalTensor):
        data = linked.data(str(tensor.location), tensor.offset or 0, tensor.nbytes)
        assert data is not None
        if tensor.dtype.bitwidth >= 8:
            return Weight(
                data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()), tensor.dtype
            )
        tensor = ir.PackedTensor(data, tensor.dtype, shape=tensor.shape)
    return Weight(tensor.numpy(), tensor.dtype)


def is_large(model: ir.Model) -> bool:
    return sum(tensor.nbytes for _, tensor in _weights(model)) >= mapped.LARGE


def _weights(model: ir.Model) -> list[tuple[ir.Value, ir.Tensor]]:
    """Return those that have the same bytes in an array as in a file."""
    pairs = ((value, value.const_value) for value in model.graph.initializers.values())
    plain = ((value, tensor) for value, tensor in pairs if isinstance(tensor, ir.Tensor))
    return [(v, t) for v, t in plain if t.size > SMALL and t.dtype.bitwidth >= 8]


def spill_threshold() -> int:
    """Return how many bytes of new weights a large model may keep in memory."""
    return mapped.LARGE // 2


def settle(model: ir.Model) -> None:
    """Move a large model's new weights to a temporary file, once there are many."""
    if is_large(model):
        store(model, spill_threshold())


def store(model: ir.Model, least: int = _WORTHWHILE) -> None:
    """Move the weights to a file if they come to `least` bytes. Sessions then open with no copy."""
    loose = [(value, tensor) for value, tensor in _weights(model) if not _place(tensor)]
    if sum(tensor.nbytes for _, tensor in loose) >= least:
        gc.collect()  # graphs are cycles, so the weights of those that were dropped wait for this
        arrays = mapped.stored([tensor.numpy() for _, tensor in loose])
        for (value, tensor), array in zip(loose, arrays, strict=True):
            value.const_value = Weight(array, tensor.dtype, name=value.name)


def _place(tensor: ir.Tensor) -> tuple[str, int] | None:
    return mapped.place(np.asarray(tensor.raw))


def link(model: ir.Model) -> onnx.ModelProto:
    """Return the model with its mapped weights linked. This uses it up."""
    for value, tensor in _weights(model):
        if place := _place(tensor):
            where = (linked.location(place[0]), place[1], tensor.nbytes)
            value.const_value = ir.ExternalTensor(
                *where, tensor.dtype, shape=tensor.shape, name=str(value.name)
            )
    return ir.to_proto(model)
