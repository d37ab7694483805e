"""What a rank's process and its `DataLoader` workers tell each other, through shared memory.

Persistent workers keep their own copy of a dataset, so a plain attribute would never reach them.

A *pass* is one iteration over the dataset: a whole epoch, or its rest after a resume. A *state* is
what `load_state_dict` was given. `Dataset._claim_pending_state` explains how workers use it up.
"""

import os
import weakref
from typing import Any

import torch

from ndspark.ml.data.sampling.state_format import PassPosition

_MAX_WORKERS = 1024  # The shared tensor has a fixed size. No machine runs nearly so many workers.

_instances: "weakref.WeakSet[SharedPassState]" = weakref.WeakSet()
# A forked rank keeps its parent's tensors alive here. If torch shares memory through files, freeing
# one could delete a file that the parent still uses.
_inherited_tensors: list[torch.Tensor] = []


class _SharedInteger:
    """An attribute of `SharedPassState` that is stored at an index of its tensor."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, state: "SharedPassState", owner: type) -> int:
        return int(state.tensor[self._index])

    def __set__(self, state: "SharedPassState", value: int) -> None:
        state.tensor[self._index] = int(value)


class SharedPassState:
    """Integers that a process shares with its `DataLoader` workers, and with no other process.

    Ranks may be forked or spawned from one process that holds the dataset. Each goes on with
    a copy of its own, which starts with the values as they were at that moment.
    """

    epoch = _SharedInteger(0)
    # Whether the latest pass of this epoch was read by workers.
    is_read_by_workers = _SharedInteger(1)
    # Whether `set_epoch` has been called, and no pass has started since.
    is_epoch_unstarted = _SharedInteger(2)
    # The id of the state that the rank's process has loaded for the next pass, or 0.
    pending_state_id = _SharedInteger(3)
    # Under Fabric, the number of passes that were more than a peek, and above those bits the number
    # of the pass after the latest of them. They are one integer, so that they change together.
    _counted_passes = _SharedInteger(4)
    # One more than the epoch of the latest pass that ended, or 0 if `set_epoch` was called since.
    epoch_after_last_pass = _SharedInteger(5)
    _FIRST_WORKER_SLOT = 6

    def __init__(self) -> None:
        self._snapshot = [0] * (self._FIRST_WORKER_SLOT + _MAX_WORKERS)
        self._allocate()
        _instances.add(self)

    @property
    def tensor(self) -> torch.Tensor:
        is_new_rank = self._owner_pid != os.getpid() and not torch.utils.data.get_worker_info()
        if is_new_rank:
            _inherited_tensors.append(self._tensor)
            self._allocate()
        return self._tensor

    @property
    def worker_slots(self) -> torch.Tensor:
        """A slot for each worker: 0 until it uses the pending state, and then its `num_workers`.

        That number lets a later pass with more workers see that the state has been used.
        """
        return self.tensor[self._FIRST_WORKER_SLOT :]

    def epochs_before(self, pass_number: int) -> int:
        """Return how many of the passes before this one were more than a peek."""
        following_pass, count = divmod(self._counted_passes, 2**32)
        return count - 1 if following_pass == pass_number + 1 else count

    def count_pass(self, pass_number: int) -> None:
        """Note that a pass is more than a peek. Each of its workers may do so."""
        self._counted_passes = (pass_number + 1) * 2**32 + self.epochs_before(pass_number) + 1

    def note_end_of_epoch(self, position: PassPosition) -> None:
        if position.shard.worker == 0:
            self.epoch_after_last_pass = position.epoch + 1

    def repeats_epoch(self, position: PassPosition) -> bool:
        """Tell whether a pass has the epoch of the one before, though the user did not choose it.

        Only the first worker keeps track, since it may finish a pass before another has begun it.
        """
        return position.shard.worker == 0 and self.epoch_after_last_pass == position.epoch + 1

    def take_snapshot(self) -> None:
        """Copy the values out of shared memory, for a process that is about to start."""
        self._snapshot = self.tensor.tolist()

    def __getstate__(self) -> dict[str, Any]:
        self.take_snapshot()
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._tensor.share_memory_()
        _instances.add(self)

    def _allocate(self) -> None:
        self._tensor = torch.tensor(self._snapshot, device="cpu").share_memory_()
        self._owner_pid = os.getpid()


def _take_all_snapshots() -> None:
    for state in list(_instances):
        state.take_snapshot()


os.register_at_fork(before=_take_all_snapshots)
