"""The processes that train one student together, through `torch.distributed`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among those that train together. A group of one never communicates.

    `sum` and `weighted_mean` wait for the other processes, so all must call them in the same order.
    """

    rank: int = 0
    size: int = 1
    device: str = "cpu"

    @classmethod
    def alone(cls) -> "ProcessGroup":
        """Return a group of this process alone, which trains on a GPU if there is one."""
        return cls(device="cuda" if torch.cuda.is_available() else "cpu")

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of every process's tensor. The argument may be overwritten."""
        if self.size > 1:
            tensor = tensor.contiguous()
            distributed.all_reduce(tensor)
        return tensor

    def weighted_mean(self, values_and_weights: Iterable[tuple[float, float]]) -> float:
        """Return the weighted mean of the values of all processes. Some of them may have none."""
        terms = [(value * weight, weight) for value, weight in values_and_weights]
        local_sums = np.array(terms).reshape(-1, 2).sum(axis=0)
        total, total_weight = self.sum(torch.tensor(local_sums, device=self.device)).tolist()
        return total / total_weight


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Join the other processes that `torchrun` has started, each on its own GPU if it has one."""
    if torch.cuda.is_available():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
        distributed.init_process_group("nccl")
    else:
        device = "cpu"
        distributed.init_process_group("gloo")
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()
