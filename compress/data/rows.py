"""The sampled rows as tasks get them: raw, in chunks that a task makes into batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ndspark.compress.execution.broadcast import Broadcast
from ndspark.ml.feeding.feeder import Batch, Feeder
from ndspark.ml.graph.running.rows import Rows

Cells = Mapping[str, Rows]


@dataclass(frozen=True)
class Chunk:
    cells: Broadcast[Cells]
    feeder: Broadcast[Feeder]
    batch_size: int | None

    def batches(self) -> list[Batch]:
        return self.feeder.open().batches(self.cells.open(), self.batch_size)


@dataclass(frozen=True)
class Sample:
    """Rows in random order."""

    chunks: tuple[Chunk, ...] = ()
    count: int = 0

    def batches(self, rows: int | None = None, *, last: bool = False) -> Iterator[Batch]:
        """Yield the first or last batches, until they hold that many rows."""
        step, left = -1 if last else 1, self.count if rows is None else rows
        for chunk in self.chunks[::step]:
            for batch in chunk.batches()[::step] if left > 0 else ():
                if left > 0 or rows is None:
                    left -= len(batch.rows) * (rows is not None)
                    yield batch

    def split(self, count: int) -> list["Sample"]:
        """Deal the chunks to at most `count` samples."""
        dealt = (self.chunks[start::count] for start in range(min(count, len(self.chunks))))
        return [Sample(some, -(-self.count * len(some) // len(self.chunks))) for some in dealt]


@dataclass(frozen=True)
class RowCounts:
    """How many rows each stage uses. They follow from the model, never from the cluster."""

    batch: int = 32
    chunk: int = 256  # rows that are shipped together
    fit: int = 0
    held_out: int = 0
    influence: int = 0
    statistics: tuple[int, int] = (0, 0)  # the least and the most for a site's candidates
    score: int = 0

    @classmethod
    def affordable(cls, macs: int) -> "RowCounts":
        def rows(total: float, least: int, most: int) -> int:
            return int(np.clip(2 ** np.floor(np.log2(total / max(macs, 1))), least, most))

        return cls(
            batch=max(rows(2e10, 1, 32), rows(8e10, 1, 4)),  # gradients hold all its activations
            chunk=rows(1e11, 16, 256),
            fit=rows(1.2e12, 256, 4096),
            held_out=rows(6e11, 128, 2048),
            influence=max(rows(4e10, 32, 1024), rows(3e11, 16, 512) * (macs > 5e7)),
            statistics=(rows(1.2e10, 32, 2048), rows(1.2e12, 32, 4096)),
            score=rows(1e10, 8, 256),
        )
