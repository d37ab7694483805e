"""Write and read the Parquet table that holds the training batches and the teacher's outputs.

A row of the table is called a *record* here, to tell it from the rows of the user's data. It holds
one batch, or several if batches are small, as those of long texts are. It is the unit that is
shuffled and shared out among the training processes. Each of its cells is an `.npz` file, whose
arrays are named `{batch}/{name}`:

- The column `batches` has each batch's inputs, as `{dtype}:{input}`, with its `mask` and `seed`.
- The column `view{n}` has the teacher's outputs for augmentation `n` of each batch. The augmented
  inputs are not stored, since the seed gives them again.

Caches hold such tables, so a change to this format needs a new version in `teaching.py`. Nothing
here imports torch.
"""

import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ndspark.compress.data.crops import image_inputs
from ndspark.compress.data.rows import Cells
from ndspark.compress.data.spans import add_span_batches
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.recover.distill.augmentation import augment
from ndspark.compress.recover.distill.targets import DistillationTargets
from ndspark.ml.data import Reader
from ndspark.ml.feeding.feeder import Batch, Feeder
from ndspark.spark_ext import files

_INPUTS_COLUMN = "batches"
_ROW_GROUP_BYTES = 2**22

# A batch is a record by itself if it has the first share of the rows that a record should have.
# Smaller batches are collected until they have the second.
_FULL_SHARE_ALONE, _FULL_SHARE_TOGETHER = 0.6, 0.96

# Images are stored in float16 if their largest magnitude is in this range, far from its limits.
_FLOAT16_RANGE = (0.1, 1e3)


class TrainingBatch(NamedTuple):
    """A batch of inputs, which may be augmented, and the teacher's outputs for those inputs."""

    feeds: Tensors
    mask: np.ndarray  # It is `(rows,)` or `(rows, tokens)`, and false where there is padding.
    teacher_outputs: Tensors  # These are the arrays that `DistillationTargets.extract` returned.
    may_be_mirrored: bool = False  # This is true every other time that training meets these.

    @property
    def row_count(self) -> int:
        """The number of rows that are not padding."""
        return int(self.mask.reshape(len(self.mask), -1).any(axis=1).sum())


@dataclass(frozen=True)
class TeacherOutputWriter:
    """Runs the teacher on a part of the rows in a task, and makes one file of the table."""

    teacher: Broadcast[Network]
    feeder: Feeder
    targets: DistillationTargets
    batch_size: int | None  # With None, the feeder batches texts by their number of tokens.
    record_rows: int  # A record should have about this many rows.
    augmentations: int  # The unchanged batch counts as the first.
    seed: int

    def write_part(self, folder: str, part: int, cells: Cells) -> None:
        """Write the file of one part of the rows, unless an earlier run has."""
        path = files.join(folder, f"{part}.parquet")
        if not files.exists(path):
            files.write_bytes(path, self.encode_part(part, cells))

    def encode_part(self, part: int, cells: Cells) -> bytes:
        """Return the contents of the Parquet file for one part of the rows."""
        session = PartialSession(self.teacher.open(), self.targets.tensor_names)
        batches = self.feeder.batches(cells, self.batch_size)
        if any(scored.loss.over_vectors for scored in self.targets.scored_tensors):
            batches = add_span_batches(batches, cells, self.feeder, self.feeder, self.batch_size)
        # The feeder may have sorted the rows by length, and a record should have a mix of lengths.
        order = np.random.default_rng([self.seed, part]).permutation(len(batches))
        groups = _group_batches([batches[index] for index in order], self.record_rows)
        records = [
            self._make_record(session, group, [self.seed, part, index])
            for index, group in enumerate(groups)
        ]
        return _to_parquet(records)

    def _make_record(
        self, session: PartialSession, batches: Sequence[Batch], seed: Sequence[int]
    ) -> dict[str, bytes]:
        """Run the teacher on every augmentation of these batches, and return the record's cells."""
        encoded = [_encode_inputs(batch, [*seed, index]) for index, batch in enumerate(batches)]
        record = {_INPUTS_COLUMN: _pack_cell(encoded)}
        for augmentation in range(self.augmentations):
            outputs = []
            for inputs in encoded:
                # The teacher gets the inputs just as the student will, after any rounding to store.
                tensors = session(_decode_inputs(inputs, augmentation))
                outputs.append(self.targets.extract(tensors, inputs["mask"]))
            record[_outputs_column(augmentation)] = _pack_cell(outputs)
        return record


@dataclass(frozen=True)
class TeacherOutputs:
    """A finished table, which any number of processes can read. Its length is in records."""

    folder: str
    augmentations: int = 1

    def __len__(self) -> int:
        return len(self._reader(0))

    def read_once(self, rank: int = 0, world_size: int = 1) -> Iterator[TrainingBatch]:
        """Yield one process's share of all the batches, in order and without augmentation."""
        for record in self._reader(0, rank=rank, world_size=world_size, remainder="uneven"):
            yield from _decode_record(record, 0)

    def read_endlessly(
        self, skip: int, rank: int, world_size: int, seed: int
    ) -> Iterator[list[TrainingBatch]]:
        """Yield the batches of each record that one process trains on, after its first `skip`.

        Each epoch has a new order, and takes the next augmentation in turn.
        """
        first_epoch, skip = divmod(skip, len(self) // world_size)
        for epoch in itertools.count(first_epoch):
            repeats, augmentation = divmod(epoch, self.augmentations)
            reader = self._reader(
                augmentation, shuffle=True, seed=seed, rank=rank, world_size=world_size
            )
            reader.set_epoch(epoch)
            for record in itertools.islice(reader, skip, None):
                batches = _decode_record(record, augmentation)
                yield [batch._replace(may_be_mirrored=repeats % 2 == 1) for batch in batches]
            skip = 0

    def _reader(self, augmentation: int, **options: Any) -> Reader:
        """Return a reader that gives one record at a time."""
        columns = [_INPUTS_COLUMN, _outputs_column(augmentation)]
        return Reader(self.folder, columns=columns, batch_size=1, **options)


def _outputs_column(augmentation: int) -> str:
    return f"view{augmentation}"


def _group_batches(batches: Sequence[Batch], record_rows: int) -> Iterator[list[Batch]]:
    """Collect consecutive batches into groups of about `record_rows` rows."""
    group: list[Batch] = []
    row_count = 0
    for batch in batches:
        group.append(batch)
        row_count += len(batch.rows)
        full_share = _FULL_SHARE_ALONE if len(group) == 1 else _FULL_SHARE_TOGETHER
        if row_count >= full_share * record_rows:
            yield group
            group = []
            row_count = 0
    if group:
        yield group


def _encode_inputs(batch: Batch, seed: Sequence[int]) -> Tensors:
    """Return the arrays to store for a batch's inputs. Each name records the type to restore."""
    encoded = {"mask": batch.mask, "seed": np.array(seed)}
    images = image_inputs(batch.feeds)
    for name, array in batch.feeds.items():
        key = f"{array.dtype.name}:{name}"
        if name in images and _fits_float16(array):  # Images are most of a table's bytes.
            encoded[key] = array.astype(np.float16)
        elif array.dtype == object:  # NumPy would have to pickle these, which are strings.
            encoded[key] = array.astype(str)
        else:
            encoded[key] = array
    return encoded


def _fits_float16(array: np.ndarray) -> bool:
    lowest, highest = _FLOAT16_RANGE
    return array.dtype == np.float32 and lowest < np.abs(array).max() < highest


def _decode_inputs(encoded: Tensors, augmentation: int) -> Tensors:
    """Restore a batch's inputs to the model's types, and augment them."""
    feeds = {}
    for key, array in encoded.items():
        if ":" in key:
            dtype, name = key.split(":", 1)
            feeds[name] = array.astype(dtype, copy=False)
    return augment(feeds, encoded["mask"], encoded["seed"].tolist(), augmentation)


def _decode_record(record: Mapping[str, Sequence[bytes]], augmentation: int) -> list[TrainingBatch]:
    """Return the batches of a record, which the reader gives as columns of one cell each."""
    all_inputs = _unpack_cell(record[_INPUTS_COLUMN][0])
    all_outputs = _unpack_cell(record[_outputs_column(augmentation)][0])
    return [
        TrainingBatch(_decode_inputs(inputs, augmentation), inputs["mask"], outputs)
        for inputs, outputs in zip(all_inputs, all_outputs, strict=True)
    ]


def _pack_cell(batches: Sequence[Tensors]) -> bytes:
    """Put the arrays of several batches into one `.npz` file."""
    arrays = {
        f"{index}/{name}": array
        for index, batch in enumerate(batches)
        for name, array in batch.items()
    }
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays)
    return file.getvalue()


def _unpack_cell(cell: bytes) -> list[Tensors]:
    batches: dict[str, Tensors] = {}
    for key, array in np.load(io.BytesIO(cell), allow_pickle=False).items():
        index, name = key.split("/", 1)
        batches.setdefault(index, {})[name] = array
    return list(batches.values())


def _to_parquet(records: Sequence[Mapping[str, bytes]]) -> bytes:
    table = pa.Table.from_pylist(records)
    file = io.BytesIO()
    pq.write_table(
        table,
        file,
        row_group_size=max(_ROW_GROUP_BYTES * len(table) // table.nbytes, 1),
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    return file.getvalue()
