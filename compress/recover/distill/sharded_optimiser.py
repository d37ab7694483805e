"""Share the optimiser's work among the processes of a data-parallel training run.

A step of SOAP is costly, so the processes do not each repeat it for every tensor. Each tensor has
one owner, which alone keeps its optimiser state. The owner receives the sum of all the processes'
gradients, updates the tensor, and broadcasts the new values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from ndspark.compress.recover.distill.optimiser import SoapOptimiser
from ndspark.compress.recover.distill.process_group import ProcessGroup

_STEP_OVERHEAD = 10**6  # Any tensor's step takes about as long as this many multiplications.


class ShardedOptimiser:
    """Updates a list of tensors, which must be the same in every process of the group."""

    def __init__(self, tensors: Sequence[Tensor], group: ProcessGroup) -> None:
        self._group = group
        self._shards = _assign_owners(tensors, group.size)
        self._optimisers = [SoapOptimiser(tensor) for tensor in self._shards[group.rank]]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update the tensors from their gradients, and clear those. Every process calls this."""
        gradients = [[_pop_gradient(tensor) for tensor in shard] for shard in self._shards]
        if self._group.size > 1:
            self._sum_gradients_at_owners(gradients)
        for optimiser, gradient in zip(self._optimisers, gradients[self._group.rank], strict=True):
            # One value that is not finite would spoil the optimiser's state for good.
            optimiser.step(gradient.nan_to_num_(nan=0, posinf=0, neginf=0), learning_rate)
        if self._group.size > 1:
            self._broadcast_from_owners()

    def _sum_gradients_at_owners(self, gradients: Sequence[Sequence[Tensor]]) -> None:
        for owner, buffer in _communicate(distributed.reduce, gradients).items():
            if owner == self._group.rank:
                _copy_from_buffer(buffer, gradients[owner])

    def _broadcast_from_owners(self) -> None:
        for owner, buffer in _communicate(distributed.broadcast, self._shards).items():
            if owner != self._group.rank:
                _copy_from_buffer(buffer, self._shards[owner])


def _assign_owners(tensors: Sequence[Tensor], processes: int) -> list[list[Tensor]]:
    """Return each rank's tensors. The costliest go first, each to the rank with the least work."""
    shards: list[list[Tensor]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for tensor in sorted(tensors, key=_step_cost, reverse=True):
        owner = loads.index(min(loads))
        shards[owner].append(tensor)
        loads[owner] += _step_cost(tensor)
    return shards


def _step_cost(tensor: Tensor) -> int:
    """Estimate the multiplications in one step for a tensor. Most of them rotate a matrix."""
    if tensor.ndim == 1:
        return _STEP_OVERHEAD
    rows = len(tensor)
    columns = tensor.numel() // rows
    return _STEP_OVERHEAD + rows * columns * (rows + columns)


def _pop_gradient(tensor: Tensor) -> Tensor:
    """Return a tensor's gradient, or zeros if the loss did not reach it, and clear it."""
    gradient = tensor.grad
    tensor.grad = None
    return torch.zeros_like(tensor) if gradient is None else gradient


def _communicate(
    collective: Callable[..., Any], shards: Sequence[Sequence[Tensor]]
) -> dict[int, Tensor]:
    """Run a reduce or a broadcast on each shard, with its owner as the root.

    A shard travels as one flat buffer, which is quicker than a message for each tensor. Return the
    buffers by owner, once all have arrived.
    """
    buffers = {
        owner: torch.cat([tensor.ravel() for tensor in shard])
        for owner, shard in enumerate(shards)
        if shard
    }
    requests = [collective(buffer, owner, async_op=True) for owner, buffer in buffers.items()]
    for request in requests:
        request.wait()
    return buffers


def _copy_from_buffer(buffer: Tensor, tensors: Sequence[Tensor]) -> None:
    pieces = buffer.split([tensor.numel() for tensor in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        tensor.copy_(piece.view(tensor.shape))
