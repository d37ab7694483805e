"""The original's answers, as a Parquet table that any number of trainers can read.

A row of it is a lesson: a few batches, with a column of answers for each view of them. A cell is
an `.npz` file. Making lessons needs no torch.
"""

import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ndspark.compress.data.rows import Cells
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.recover.distill import views
from ndspark.compress.recover.distill.targets import Targets
from ndspark.ml.data import Reader
from ndspark.ml.feeding.feeder import Batch, Feeder
from ndspark.spark_ext import files

_GROUP_BYTES = 2**22


class Exercise(NamedTuple):
    """One view of one batch, and what the original made of it."""

    feeds: Tensors
    mask: np.ndarray
    answers: Tensors

    @property
    def rows(self) -> int:
        return int(self.mask.reshape(len(self.mask), -1).any(axis=1).sum())


@dataclass(frozen=True)
class Teacher:
    """Makes the files of lessons. It is sent to the tasks."""

    network: Broadcast[Network]
    feeder: Feeder
    targets: Targets
    batch: int | None
    rows: int  # in a lesson, roughly
    views: int
    seed: int

    def write(self, folder: str, index: int, cells: Cells) -> None:
        """Make one file, unless an earlier run has."""
        if not files.exists(path := files.join(folder, f"{index}.parquet")):
            files.write_bytes(path, self.file(index, cells))

    def file(self, index: int, cells: Cells) -> bytes:
        run = PartialSession(self.network.open(), self.targets.tensors)
        batches = self.feeder.batches(cells, self.batch)
        order = np.random.default_rng([self.seed, index]).permutation(len(batches))
        lessons: list[dict[str, bytes]] = []
        for group in _grouped([batches[at] for at in order], self.rows):
            stored = [
                _stored(batch, [self.seed, index, len(lessons), at])
                for at, batch in enumerate(group)
            ]
            lesson = {"batches": _packed(stored)}
            for number in range(self.views):
                seen = (_viewed(one, number) for one in stored)
                answers = [self.targets.answers(run(feeds), mask) for feeds, mask in seen]
                lesson[f"view{number}"] = _packed(answers)
            lessons.append(lesson)
        table, file = pa.Table.from_pylist(lessons), io.BytesIO()
        pq.write_table(
            table,
            file,
            row_group_size=max(_GROUP_BYTES * len(table) // table.nbytes, 1),
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        )
        return file.getvalue()


def _grouped(batches: Sequence[Batch], rows: int) -> Iterator[list[Batch]]:
    group, count = [], 0
    for batch in batches:
        group.append(batch)
        if (count := count + len(batch.rows)) >= 0.6 * rows * (1 + 0.6 * (len(group) > 1)):
            yield group
            group, count = [], 0
    if group:
        yield group


def _stored(batch: Batch, seed: Sequence[int]) -> Tensors:
    """Pictures are most of the bytes. They are halved, before the original sees them."""
    stored, pictures = {"mask": batch.mask, "seed": np.array(seed)}, views.pictures(batch.feeds)
    for name, array in batch.feeds.items():
        halves = name in pictures and array.dtype == np.float32 and 0.1 < np.abs(array).max() < 1e3
        kind = np.float16 if halves else str if array.dtype == object else array.dtype
        stored[f"{array.dtype.name}:{name}"] = array.astype(kind, copy=False)
    return stored


def _viewed(stored: Tensors, number: int) -> tuple[Tensors, np.ndarray]:
    named = ((key.partition(":"), array) for key, array in stored.items() if ":" in key)
    feeds = {name: array.astype(dtype, copy=False) for (dtype, _, name), array in named}
    return views.view(feeds, stored["mask"], stored["seed"].tolist(), number), stored["mask"]


def _packed(batches: Sequence[Mapping[str, np.ndarray]]) -> bytes:
    file = io.BytesIO()
    arrays = {f"{at}/{n}": a for at, batch in enumerate(batches) for n, a in batch.items()}
    np.savez(file, allow_pickle=False, **arrays)
    return file.getvalue()


def _unpacked(cell: bytes) -> list[Tensors]:
    batches: dict[str, Tensors] = {}
    for key, array in np.load(io.BytesIO(cell), allow_pickle=False).items():
        at, name = key.split("/", 1)
        batches.setdefault(at, {})[name] = array
    return list(batches.values())


@dataclass(frozen=True)
class TeacherOutputs:
    """A finished table of them."""

    folder: str
    views: int = 1

    def _reader(self, number: int, **settings: object) -> Reader:
        columns = ["batches", f"view{number}"]
        return Reader(self.folder, columns=columns, batch_size=1, **settings)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._reader(0))

    def once(self, rank: int = 0, ranks: int = 1) -> Iterator[Exercise]:
        """Yield this rank's share of the batches as they are."""
        for row in self._reader(0, rank=rank, world_size=ranks, remainder="uneven"):
            yield from _exercises(row, 0)

    def endless(self, done: int, rank: int, ranks: int, seed: int) -> Iterator[list[Exercise]]:
        """Yield this rank's lessons after the first `done`, each pass in a new order and view."""
        first, done = divmod(done, len(self) // ranks)
        for epoch in itertools.count(first):
            number = epoch % self.views
            reader = self._reader(number, shuffle=True, seed=seed, rank=rank, world_size=ranks)
            reader.set_epoch(epoch)
            yield from (_exercises(row, number) for row in itertools.islice(reader, done, None))
            done = 0


def _exercises(row: Mapping[str, Sequence[bytes]], number: int) -> list[Exercise]:
    pairs = zip(*(_unpacked(row[name][0]) for name in ("batches", f"view{number}")), strict=True)
    return [Exercise(*_viewed(stored, number), answers) for stored, answers in pairs]
