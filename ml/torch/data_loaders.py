"""Correct the `DataLoader` that is reading a dataset, where it would lose rows or repeat them.

None of this has a hook, so the loader is found on the call stack: see `ndspark.ml.trainers`.
"""

import sys
from typing import Any

from ndspark.ml.torch import tensors
from ndspark.ml.trainers import ACCELERATE, CallingTrainer, call_stack
from ndspark.spark_ext.errors import UserError

_FETCHER = "torch.utils.data._utils.fetch"
_LIGHTNING_DATA = ("pytorch_lightning.utilities.data", "lightning.pytorch.utilities.data")


def end_batch_after_this_row() -> None:
    """Make the `DataLoader` that is asking for a row end its batch there, and go on afterwards."""
    for module, frame in call_stack():
        if module == _FETCHER and frame.f_code.co_name == "fetch":
            if not frame.f_locals["self"].drop_last:
                frame.f_locals["possibly_batched_index"].clear()  # It loops over this list.
            return


def restart_workers_under_lightning() -> None:
    """Drop the persistent workers of a loader that Lightning is measuring before it starts.

    Workers that a peek has started know nothing of Lightning, and would stay in the first epoch.
    """
    for module, frame in call_stack():
        if module in _LIGHTNING_DATA and frame.f_code.co_name == "has_len_all_ranks":
            loader = frame.f_locals["dataloader"]
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None
            return


def correct_accelerate_remainder() -> None:
    """Tell a prepared loader that is starting a pass how many rows of its last step are real.

    Without `dispatch_batches`, it takes that from the length of one process's filled-up share. Its
    `gather_for_metrics` then keeps the repeated rows, or cuts off real ones.
    """
    for module, frame in call_stack():
        if module == ACCELERATE and frame.f_code.co_name == "__iter__":
            accelerate: Any = sys.modules[ACCELERATE]
            loader = frame.f_locals["self"]
            shard = loader.dataset
            if isinstance(shard, accelerate.IterableDatasetShard) and not shard.drop_last:
                processes = 1 if shard.split_batches else shard.num_processes
                loader.remainder = len(shard.dataset) % ((shard.batch_size or 1) * processes)
            return


def check_dispatchable(trainer: CallingTrainer, batch: Any) -> None:
    """Refuse a batch that Accelerate would cut along the wrong axis."""
    if trainer.dispatches_batches and (name := tensors.find_list_of_tensors(batch)):
        raise UserError(
            f"column {name!r} is a list of rows, and Accelerate would cut each row as if it were "
            "a batch. Leave this loader out of prepare(): each process then reads its own rows."
        )
