"""Run an ONNX network in torch, so that its constants can be trained.

Only the nodes that a gradient passes through run in torch. All others, such as those that compute
masks and sizes or look up embeddings, run on onnxruntime, and so may be any operator at all.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ndspark.compress.graph.network import SHAPE_OPERATORS, Network, NetworkNode, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.recover.distill.operators import OPERATORS, TAKE_SIZES
from ndspark.compress.recover.distill.operators.common import Attributes
from ndspark.compress.recover.distill.operators.quantisation import round_straight_through
from ndspark.compress.recover.distill.trainable import gradient_path
from ndspark.spark_ext.errors import UserError

_INT32_LIMIT = 2.0**30  # A quantised bias stays within this, which is safely inside int32.


def as_tensor(array: Any, device: torch.device | str) -> Tensor:
    """Copy an array into torch. Floats become float32 on the device.

    Other types stay on the CPU until an operator needs them elsewhere, since most are sizes.
    """
    array = np.asarray(array)
    if array.dtype.kind == "f":
        return torch.from_numpy(array.astype(np.float32)).to(device)
    return torch.from_numpy(array.copy())


class _TorchStep(NamedTuple):
    """A node that runs in torch, with the attributes that its implementation is given."""

    node: NetworkNode
    attributes: Attributes


class TorchModule:
    """Computes the `wanted` tensors of a network, with gradients for its `trainable` constants.

    Every parameter is held in float32. One that the network stores as integers is rounded in each
    forward pass, so that many small updates can add up to a change of a whole number.
    """

    def __init__(
        self, network: Network, trainable: Sequence[str], wanted: Sequence[str], device: str = "cpu"
    ) -> None:
        self._network = network
        self._wanted = wanted
        self._device = torch.device(device)
        self.parameters: dict[str, Tensor] = {}
        self._integer_limits: dict[str, float] = {}  # the largest magnitude that each may reach
        for name in trainable:
            array = network.array(name)
            parameter = as_tensor(array.astype(np.float32), device)
            if parameter.ndim == 4:  # Otherwise each convolution would copy it into this format.
                parameter = parameter.contiguous(memory_format=torch.channels_last)
            self.parameters[name] = parameter.requires_grad_()
            if array.dtype.kind == "i":
                self._integer_limits[name] = _integer_limit(array)

        torch_nodes = gradient_path(network, trainable, wanted)
        inputs = {name for node in torch_nodes for name in node.input}
        self._constants = {
            name: as_tensor(network.array(name), device)
            for name in inputs
            if name in network.constants and name not in self.parameters
        }
        self._steps = _schedule(network, torch_nodes, wanted)

    @property
    def is_quantised(self) -> bool:
        """Whether any of the parameters are integers."""
        return bool(self._integer_limits)

    def __call__(self, feeds: Tensors) -> dict[str, Tensor]:
        """Run the forward pass on one batch."""
        arrays = dict(feeds)  # These are the values that onnxruntime can read.
        tensors = self._constants | self.parameters
        for name, limit in self._integer_limits.items():
            tensors[name].data.clamp_(-limit, limit)
            tensors[name] = round_straight_through(tensors[name])

        def in_torch(name: str) -> Tensor:
            if name not in tensors:
                tensors[name] = as_tensor(arrays[name], self._device)
            return tensors[name]

        for step in self._steps:
            if isinstance(step, PartialSession):
                arrays |= step(arrays)
                continue
            node = step.node
            if node.op_type in SHAPE_OPERATORS:
                arrays[node.output[0]] = _shape_or_size(node, in_torch(node.input[0]))
            else:
                inputs = [in_torch(name) if name else None for name in node.input]
                # A node may declare optional outputs that nothing reads and torch does not give.
                tensors.update(zip(node.output, self._run(step, inputs), strict=False))
        return {name: in_torch(name) for name in self._wanted}

    def _run(self, step: _TorchStep, inputs: list[Tensor | None]) -> Sequence[Tensor]:
        """Run one node in torch, and return its outputs."""
        node = step.node
        if self._device.type != "cpu" and node.op_type not in TAKE_SIZES:
            inputs = [None if tensor is None else tensor.to(self._device) for tensor in inputs]
        try:
            result = OPERATORS[node.op_type](step.attributes, *inputs)
        except torch.OutOfMemoryError:  # It is a RuntimeError, but the node is not at fault.
            raise
        except (RuntimeError, TypeError, IndexError) as error:
            raise UserError(
                f"the torch form of {node.op_type} does not take the node {node.name!r}: {error}."
            ) from None
        return result if isinstance(result, tuple) else [result]

    def parameter_arrays(self) -> Tensors:
        """Return copies of the parameters in float32 and unrounded, to resume training from."""
        return {
            name: parameter.detach().cpu().numpy().copy()
            for name, parameter in self.parameters.items()
        }

    def trained_constants(self) -> Tensors:
        """Return the parameters in the types that the network stores them in."""
        arrays = self.parameter_arrays()
        for name, limit in self._integer_limits.items():
            arrays[name] = np.rint(arrays[name].clip(-limit, limit))
        return {
            name: array.astype(self._network.array(name).dtype) for name, array in arrays.items()
        }

    @torch.no_grad()
    def load_parameters(self, arrays: Tensors) -> None:
        """Overwrite the parameters that `arrays` names."""
        for name, array in arrays.items():
            self.parameters[name].copy_(torch.from_numpy(array.astype(np.float32)))


def _integer_limit(array: np.ndarray) -> float:
    """Return the largest magnitude that training may give to the values of an integer constant.

    An int8 weight keeps the range that it has. That may be only 7 bits, because with more, some
    CPUs' kernels overflow.
    """
    if array.itemsize == 1:
        return float(np.abs(array.astype(int)).max())
    return _INT32_LIMIT


def _shape_or_size(node: NetworkNode, tensor: Tensor) -> np.ndarray:
    """Compute a Shape or a Size node as an array, so that onnxruntime can go on from it."""
    sizes = tensor.shape[node.attributes.get("start") : node.attributes.get("end")]
    return np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)


def _schedule(
    network: Network, torch_nodes: Sequence[NetworkNode], wanted: Sequence[str]
) -> list[PartialSession | _TorchStep]:
    """Interleave the torch nodes with onnxruntime sessions that compute all the other nodes.

    The other nodes cannot all run first, since some depend on the shape of a torch tensor. So when
    a torch node lacks an input, one session computes everything that can be computed by then.
    """
    torch_outputs = {name for node in torch_nodes for name in node.output}
    read_by_torch = {*wanted, *(name for node in torch_nodes for name in node.input)}
    pending = [
        node for node in network.nodes_between((), wanted) if torch_outputs.isdisjoint(node.output)
    ]
    # The empty name stands for an optional input that is left out.
    available = {"", *network.constants, *(port.name for port in network.input_ports)}
    steps: list[PartialSession | _TorchStep] = []

    def add_session_if_missing(names: Iterable[str]) -> None:
        if available.issuperset(names):
            return
        computed: list[str] = []
        blocked = []
        for node in pending:
            if available.issuperset(node.reads):
                available.update(node.output)
                computed += node.output
            else:
                blocked.append(node)
        pending[:] = blocked
        needed = read_by_torch.union(*(node.reads for node in blocked))
        steps.append(
            PartialSession(network, [name for name in computed if name and name in needed])
        )

    for node in torch_nodes:
        add_session_if_missing(node.input)
        attributes = {**node.attributes, "opset": network.opset, "output_count": len(node.output)}
        steps.append(_TorchStep(node, attributes))
        available.update(node.output)
    add_session_if_missing(wanted)
    return steps
