"""The loader that needs no framework."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow.compute as pc

from ml.data import padding
from ml.data.feed import Feed
from ml.data.settings import Settings, whole_number
from ml.data.state import Cursor, Position
from spark_ext import files


class Reader:
    """A Parquet or Delta table as batches: dicts of NumPy arrays. Each pass is one epoch.

    A column that is ragged, or has a null in the batch, is a list with None for each null. A
    struct is a dict. `pad` names ragged columns to pad with 0, or maps them to fill values.

    - `columns`: the names to read, by default all.
    - `filter`: a pyarrow expression, over any of the table's columns.
    - `shuffle`, `seed`: a shuffled order is a function of the seed and the epoch.
    - `rank`, `world_size`: which share of each epoch to read.
    - `remainder`: "drop" gives all ranks as many rows, and "uneven" keeps every row.
    - `version`: of a Delta table, by default the latest now.
    - `memory_mb`: bounds the rows held at once. Half are being mixed, and half read ahead.
    """

    def __init__(
        self,
        uri: files.Location,
        *,
        columns: Sequence[str] | None = None,
        filter: pc.Expression | None = None,
        batch_size: int = 256,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        remainder: str = "drop",
        version: int | None = None,
        memory_mb: float = Settings.memory_mb,
        pad: padding.Pad = None,
    ) -> None:
        self._batch_size = whole_number("batch_size", batch_size, 1)
        settings = Settings(
            columns, filter, shuffle, seed, rank, world_size, remainder, version, memory_mb
        )
        self._feed = Feed(uri, settings)
        self._fills = padding.fills(pad, self._feed.names)
        self._cursor = Cursor(self._feed, self._batch_size)
        self._epoch = 0

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch of this rank."""
        return len(self._feed.span()[:: self._batch_size])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._run(self._cursor.begin(Position(self._epoch)))

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the passes that follow. A loaded state of that epoch still holds."""
        self._epoch = whole_number("epoch", epoch)
        self._cursor.set_epoch(self._epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch given out, as plain data that fits JSON."""
        return self._cursor.save(Position(self._epoch))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of the state's epoch."""
        self._epoch = self._cursor.load(state).epoch

    def _run(self, at: Position) -> Iterator[dict[str, Any]]:
        span, size = self._feed.span(), self._batch_size
        for batch in self._feed.batches(at.epoch, span[at.rows_done :], size):
            batch = padding.padded(batch, self._fills) if self._fills else batch
            at.rows_done = min(at.rows_done + size, len(span))
            yield batch
