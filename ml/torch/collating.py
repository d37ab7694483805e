"""`collate`, for a `DataLoader` that batches a dataset's single rows."""

from collections.abc import Sequence
from typing import Any

import torch

from ndspark.ml import trainers
from ndspark.ml.torch import data_loaders, tensors
from ndspark.ml.torch.dataset import Dataset


def collate(rows: Sequence[Any]) -> Any:
    """Batch rows as torch does, but leave a column that is ragged or has a null as a list."""
    dataset = getattr(torch.utils.data.get_worker_info(), "dataset", None)
    trainer = dataset._trainer if isinstance(dataset, Dataset) else trainers.calling_trainer()
    batch = tensors.collate_rows(rows)
    data_loaders.check_dispatchable(trainer, batch)
    return batch
