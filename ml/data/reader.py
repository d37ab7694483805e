"""`Reader`, the loader that gives NumPy batches and needs no framework."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow.compute as pc

from ndspark.ml import trainers
from ndspark.ml.data.batches import padding
from ndspark.ml.data.dataframes import TableOrDataFrame
from ndspark.ml.data.loader import TableLoader
from ndspark.ml.data.options import LoaderOptions, whole_number
from ndspark.ml.data.sampling.state_format import PassPosition, SavedState
from ndspark.spark_ext import files


class Reader:
    """A table or a DataFrame as batches: dicts of NumPy arrays. Each pass is one epoch.

    A column that is ragged, or has a null in the batch, is a list with None for each null. A
    struct is a dict. `pad` names ragged columns to pad with 0, or maps them to fill values.

    - `columns`: the names to read, by default all.
    - `filter`: a pyarrow expression, over any of the table's columns.
    - `shuffle`, `seed`: a shuffled order is a function of the seed and the epoch.
    - `rank`, `world_size`: which share of each epoch to read.
    - `remainder`: "drop" gives all ranks as many rows, unless a trainer is evaluating or
      predicting. "always_drop" does so then too, and "uneven" always keeps every row.
    - `version`: of a Delta table, by default the latest now.
    - `memory_mb`: bounds the rows held at once. Half are being mixed, and half read ahead.
    - `verify`: check each page against its checksum, where the file has them.
    - `modes`: for image columns that are not to be RGB, the mode of `Image.to_numpy` by name.
    - `part`, `key`: only the rows whose key, by default "id", hashes into that share of 0 to 1.
    - `key_type`: for a key that only folders' names hold, whether "7" is a "number" or "text".
    - `balance`: a column whose classes are drawn equally often. It implies `shuffle`.
    - `image_size`, `channels_first`: stretch images to (height, width), and put channels first.
    - `scale_boxes`: whether boxes, points and masks follow `image_size`, as they do by default. A
      dict maps the columns that do to their image columns.
    - `cache`, `cache_mb`: a folder that keeps up to 10 GB, or so many MB, of a remote table. For a
      DataFrame, where it is written.
    """

    def __init__(
        self,
        uri: TableOrDataFrame,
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
        memory_mb: float = LoaderOptions.memory_mb,
        pad: padding.PadOption = None,
        verify: bool = True,
        modes: Mapping[str, str] | None = None,
        part: tuple[float, float] | None = None,
        key: str | None = None,
        key_type: str | None = None,
        balance: str | None = None,
        image_size: tuple[int, int] | None = None,
        scale_boxes: bool | Mapping[str, str] | None = None,
        channels_first: bool = False,
        cache: files.Location | None = None,
        cache_mb: float | None = None,
    ) -> None:
        options = LoaderOptions.from_arguments(locals())
        self._batch_size = whole_number("batch_size", batch_size, least=1)
        self._loader = TableLoader(uri, options)
        if options.world_size > 1:
            self._loader.check_copies()
        self._fills = padding.fill_values(pad, self._loader.column_names)
        self._tracker = self._loader.new_tracker()
        self._shard = self._loader.shard(self._batch_size)
        self._epoch = 0

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes in `label`, by number, or None if the table has no names.

        They are those of the whole table, whatever `columns`, `filter` and `part` choose.
        """
        return self._loader.classes.names()

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch of this rank."""
        return self._loader.epoch_length(self._batch_size, trainers.calling_trainer())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        trainer = trainers.calling_trainer()
        shard = self._loader.shard(self._batch_size, trainer.evaluates)
        fresh = PassPosition(max(self._epoch, trainer.epoch), shard)
        return self._run_pass(self._tracker.begin_pass(fresh), trainer)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the passes that follow. A loaded state of that epoch still holds."""
        self._epoch = whole_number("epoch", epoch)
        self._tracker.set_epoch(self._epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch given out, as plain data that fits JSON."""
        return self._tracker.state_dict(PassPosition(self._epoch, self._shard))

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass give the rest of the state's epoch, on any number of ranks.

        With `remainder="uneven"`, another number takes a list of all the ranks' states.
        """
        self._epoch = self._tracker.load_state(state, self._shard)
        if trainers.calling_trainer().has_finished(self._epoch):
            self._tracker.discard_loaded_state()
        else:
            steps_left = self._tracker.steps_after_resharding(self._shard, self._batch_size)
            trainers.correct_lightning_progress(len(self), steps_left)

    def _run_pass(
        self, position: PassPosition, trainer: trainers.CallingTrainer
    ) -> Iterator[dict[str, Any]]:
        for batch, rows in self._loader.pass_batches(position, self._batch_size, trainer):
            if self._fills:
                batch = padding.pad_batch(batch, self._fills)
            self._tracker.advance(position, rows)
            yield batch
