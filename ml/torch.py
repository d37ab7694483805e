"""Train PyTorch straight from a Parquet or Delta table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np

from ml.data import order, padding
from ml.data.feed import Feed
from ml.data.settings import Settings, whole_number
from ml.data.state import Cursor, Position
from spark_ext import files
from spark_ext.errors import UserError, require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["Dataset", "collate"]

_EPOCH, _IN_WORKERS = range(2)
_RAGGED = "_ndspark_ragged"  # set on a row's tensor; a transform that replaces it clears the mark


class Dataset(torch.utils.data.IterableDataset):
    """A table as dicts of tensors: rows, or whole batches if `batch_size` is set.

    Batches are far faster. Give them to `DataLoader(dataset, batch_size=None)`. `transform` takes
    one row, before batching and padding. The other settings are those of `ml.data.Reader`, but
    `rank` and `world_size` default to those of `torch.distributed`, when it runs.
    """

    def __init__(
        self,
        uri: files.Location,
        *,
        batch_size: int | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        pad: padding.Pad = None,
        **settings: Any,
    ) -> None:
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        if pad and batch_size is None:
            raise UserError("pad needs a batch_size: single rows have nothing to be padded to.")
        if transform is not None and not callable(transform):
            raise UserError(f"transform is {transform!r}, expected a function of one row.")
        self._transform = transform
        given = {name: settings.pop(name, None) for name in ("rank", "world_size")}
        self._given: dict[str, Any] = {n: v for n, v in given.items() if v is not None}
        self._feed = Feed(uri, Settings.of(settings | _distributed() | self._given, "transform"))
        self._fills = padding.fills(pad, None if transform else self._feed.names)
        self._cursor = Cursor(self._feed, self._batch_size)
        # In shared memory, since persistent workers keep their own copy of any plain attribute.
        self._shared = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()

    def __len__(self) -> int:
        """Return the number of rows, or of batches, in a whole epoch of this rank."""
        self._find_rank()
        return len(self._feed.span()[:: self._batch_size or 1])

    def __iter__(self) -> Iterator[Any]:
        self._find_rank()
        at = self._cursor.begin(self._fresh())
        worker, workers = at.worker
        self._shared[_IN_WORKERS] = int(workers > 0)
        span = self._feed.span()
        unit = self._batch_size or _row_unit(len(span), max(workers, 1))
        share = order.share(span, worker, max(workers, 1), unit)
        return self._batches(at, share) if self._batch_size else self._single_rows(at, share)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the passes that follow, in persistent workers too."""
        self._shared[_EPOCH] = whole_number("epoch", epoch)
        self._shared[_IN_WORKERS] = 0
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return this process's position. With workers, use torchdata's `StatefulDataLoader`."""
        self._find_rank()
        fresh = self._fresh()
        if not fresh.worker[1] and self._shared[_IN_WORKERS] and not self._cursor.loaded:
            raise UserError(
                "workers are reading this dataset, and only they know how far they are. "
                "Use torchdata's StatefulDataLoader, and save its state_dict()."
            )
        return self._cursor.save(fresh)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of the state's epoch."""
        self._find_rank()
        # StatefulDataLoader loads late, when the user may have set the next epoch already.
        self._shared[_EPOCH] = max(self._cursor.load(state).epoch, int(self._shared[_EPOCH]))

    def __getstate__(self) -> dict[str, Any]:
        self._find_rank()  # a spawned worker is in no process group
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._shared.share_memory_()

    def _find_rank(self) -> None:
        """Follow a process group that was started after this dataset was made."""
        if found := _distributed():
            self._feed.settings = replace(self._feed.settings, **found | self._given)

    def _fresh(self) -> Position:
        info = torch.utils.data.get_worker_info()
        worker = (info.id, info.num_workers) if info else (0, 0)
        return Position(int(self._shared[_EPOCH]), 0, worker)

    def _single_rows(self, at: Position, share: range) -> Iterator[Any]:
        size = min(self._feed.block(1), 256)
        for batch in self._feed.batches(at.epoch, share[at.rows_done :], size):
            for row in _rows(batch, self._feed.survey()):
                row = self._transform(row) if self._transform else row
                at.rows_done += 1
                yield row

    def _batches(self, at: Position, share: range) -> Iterator[Any]:
        size = self._batch_size or 1
        for batch in self._feed.batches(at.epoch, share[at.rows_done :], size):
            if self._transform:
                batch = collate([self._transform(row) for row in _rows(batch, self._feed.survey())])
            if self._fills:
                if not isinstance(batch, dict):
                    raise UserError("pad names columns, so the transform must return a dict.")
                chosen = {name: _arrays(batch[name]) for name in self._fills if name in batch}
                batch = padding.padded(batch | chosen, self._fills)
            at.rows_done = min(at.rows_done + size, len(share))
            yield _tensors(batch)


def collate(rows: Sequence[Any]) -> Any:
    """Batch rows as torch does, but leave a column that is ragged or has a null as a list."""
    alike = all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows)
    if alike and not _numbers(rows):
        return [_collated(field) for field in zip(*rows, strict=True)]  # such as [image, label]
    return _collated(rows)


def _collated(rows: Sequence[Any]) -> Any:
    first = rows[0]
    if all(isinstance(row, Mapping) and row.keys() == first.keys() for row in rows):
        return {name: _collated([row[name] for row in rows]) for name in first}
    if all(isinstance(row, tuple) and len(row) == len(first) for row in rows):
        fields = [_collated(field) for field in zip(*rows, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if all(isinstance(row, int | float) for row in rows):
        return torch.from_numpy(np.array(rows))
    if flat := _numbers(rows):  # such as a tokenizer's ids
        rows = np.split(np.array(flat), np.cumsum([len(row) for row in rows[:-1]], dtype=int))
    values = [_tensors(row) for row in rows]
    if all(isinstance(value, torch.Tensor) and not hasattr(value, _RAGGED) for value in values):
        alike = len({(value.shape, value.dtype) for value in values}) == 1
        return torch.utils.data.default_collate(values) if alike else values
    return values


def _numbers(rows: Sequence[Any]) -> list[int | float]:
    """Return the items of all rows, if each row is a list of Python's own numbers."""
    flat = [n for row in rows for n in row] if all(isinstance(row, list) for row in rows) else []
    return flat if all(isinstance(n, int | float) for n in flat) else []


def _distributed() -> dict[str, Any]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}


def _row_unit(rows: int, workers: int) -> int:
    """Cut workers' shares at a power of two, so that with usual batch sizes one batch is short."""
    return min(256, 1 << max((rows // (4 * workers)).bit_length() - 1, 0))


def _tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OUS":
            return _objects(value)
        if min(value.strides, default=0) < 0:  # a transform may have flipped it
            value = value.copy()
        return torch.from_numpy(value.view(np.int64) if value.dtype.kind in "Mm" else value)
    if type(value) is dict:
        return {name: _tensors(child) for name, child in value.items()}
    if isinstance(value, list):
        return [_tensors(child) for child in value]
    if isinstance(value, Decimal):
        return torch.tensor(float(value), dtype=torch.float64)
    return _tensors(np.array(value)) if isinstance(value, np.generic) else value


def _objects(values: np.ndarray) -> Any:
    if values.size and isinstance(values.flat[0], Decimal):
        return torch.from_numpy(values.astype(np.float64))
    return values.tolist()


def _arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _arrays(child) for name, child in value.items()}
    if isinstance(value, list):
        return [_arrays(child) for child in value]
    if not isinstance(value, torch.Tensor):
        return value
    try:
        return value.detach().numpy()
    except TypeError as error:
        raise UserError(f"pad takes tensors that NumPy can hold: {error}.") from None


def _rows(values: Any, form: Any) -> list[Any]:
    """Split a batch into rows of tensors, each with a storage of its own size."""
    if isinstance(values, dict):
        known = form if isinstance(form, dict) else {}
        children = [_rows(child, known.get(name)) for name, child in values.items()]
        return [dict(zip(values, row, strict=True)) for row in zip(*children, strict=True)]
    if isinstance(values, np.ndarray):
        return [_tensors(values[row, ...]) for row in range(len(values))]
    rows = [_tensors(row) for row in values]
    if getattr(form, "is_ragged", False):
        for row in rows:
            if isinstance(row, torch.Tensor):
                setattr(row, _RAGGED, True)
    return rows
