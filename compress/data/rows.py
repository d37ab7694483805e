"""The sampled rows as tasks get them, and how many of them each stage uses."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.execution.broadcast import Broadcast
from ndspark.ml.feeding.feeder import Batch, Feeder
from ndspark.ml.graph.running.rows import Rows

Cells = Mapping[str, Rows]  # the raw values of some rows, by column

IS_QUERY = "_ndspark_is_query"  # the column that tells a `MixedChunk`'s queries from its documents

_HEAVY_MACS = 5e7  # A model with more MACs in a row gets a larger allowance for its gradients.
_MAX_BATCH_VALUES = 2**28  # They take 1 GiB in float32.


@dataclass(frozen=True)
class Chunk:
    """Rows that are broadcast together, with what turns them into the model's inputs."""

    cells: Broadcast[Cells]
    feeder: Broadcast[Feeder]
    batch_size: int | None  # With None, the feeder sizes batches of text by their tokens.

    def batches(self) -> list[Batch]:
        return self.feeder.open().batches(self.cells.open(), self.batch_size)


@dataclass(frozen=True)
class MixedChunk(Chunk):
    """Documents and queries, both in the corpus's columns. Each kind has its feeder and prefix."""

    query_feeder: Broadcast[Feeder]

    def batches(self) -> list[Batch]:
        """Return batches of one kind each, with both kinds spread evenly through the list."""
        cells, of_documents = self.cells.open(), self.feeder.open()
        is_query = np.asarray(cells[IS_QUERY])
        kinds = []
        for feeder, chosen in ((of_documents, ~is_query), (self.query_feeder.open(), is_query)):
            rows = np.flatnonzero(chosen)
            own_cells = {
                feeder.columns[name]: [cells[column][row] for row in rows]
                for name, column in of_documents.columns.items()
            }
            batches = feeder.batches(own_cells, self.batch_size)
            kinds.append([replace(batch, rows=rows[batch.rows]) for batch in batches])
        return interleave(*kinds)


def interleave(*kinds: list[Batch]) -> list[Batch]:
    """Join lists of batches into one, through which each is spread evenly."""
    placed = [
        ((index + 0.5) / len(batches), batch)
        for batches in kinds
        for index, batch in enumerate(batches)
    ]
    return [batch for _, batch in sorted(placed, key=lambda pair: pair[0])]


@dataclass(frozen=True)
class _SomeCells:
    """A handle on some of the rows that another handle has."""

    cells: Broadcast[Cells]
    rows: slice

    def open(self) -> Cells:
        return {name: column[self.rows] for name, column in self.cells.open().items()}


@dataclass(frozen=True)
class Sample:
    """`count` rows in random order, so that any run of them is a random sample too."""

    chunks: tuple[Chunk, ...] = ()
    count: int = 0

    def batches(self, rows: int | None = None, *, last: bool = False) -> Iterator[Batch]:
        """Yield whole batches until they hold so many rows, or else all of them.

        With `last`, they come from the end of the sample, going backwards.
        """
        remaining = math.inf if rows is None else rows
        if remaining <= 0:
            return
        direction = -1 if last else 1
        for chunk in self.chunks[::direction]:
            for batch in chunk.batches()[::direction]:
                yield batch
                remaining -= len(batch.rows)
                if remaining <= 0:
                    return

    def first(self, rows: int, chunk_size: int) -> "Sample":
        """Return the first rows. Each of this sample's chunks but the last has `chunk_size`."""
        return self._between(0, min(rows, self.count), chunk_size)

    def last(self, rows: int, chunk_size: int) -> "Sample":
        return self._between(max(self.count - rows, 0), self.count, chunk_size)

    def _between(self, start: int, stop: int, chunk_size: int) -> "Sample":
        chunks = []
        for index in range(start // chunk_size, math.ceil(stop / chunk_size)):
            chunk, offset = self.chunks[index], index * chunk_size
            rows = slice(max(start - offset, 0), stop - offset)
            chunks.append(replace(chunk, cells=_SomeCells(chunk.cells, rows)))
        return Sample(tuple(chunks), stop - start)

    def split(self, parts: int) -> list["Sample"]:
        """Share the chunks out among at most so many samples, whose counts are approximate."""
        samples = []
        for index in range(min(parts, len(self.chunks))):
            chunks = self.chunks[index::parts]
            samples.append(Sample(chunks, math.ceil(self.count * len(chunks) / len(self.chunks))))
        return samples


@dataclass(frozen=True)
class RowCounts:
    """How many rows each stage uses. They follow from the model, and never from the cluster.

    Its `repr` is part of the cache's key, so a renamed field makes every cache be measured again.
    """

    batch: int = 32  # in one run of the model
    chunk: int = 256  # in one broadcast
    fit: int = 0  # to fit weights on. The last three counts are of these rows too.
    held_out: int = 0  # to measure finished models on
    influence: int = 0  # to back-propagate through
    statistics: tuple[int, int] = (0, 0)  # the fewest and the most, for a layer's covariance
    score: int = 0  # to run each candidate on

    @classmethod
    def affordable(cls, macs: int, values: int = 0) -> "RowCounts":
        """Return the counts for a model with so many MACs in a row. Each has its own allowance.

        `values` is the size of all of a row's activations. A mobile network's are large for its
        MACs.
        """

        def rows(allowed_macs: float, fewest: int, most: int) -> int:
            """Return the rows that the allowance pays for, rounded down to a power of two."""
            return int(np.clip(2 ** np.floor(np.log2(allowed_macs / max(macs, 1))), fewest, most))

        influence = rows(4e10, 32, 1024)
        if macs > _HEAVY_MACS:
            influence = max(influence, rows(3e11, 16, 512))
        # Back-propagation holds all the activations of a batch, so a heavy model's is small.
        batch = max(rows(2e10, 1, 32), rows(8e10, 1, 4))
        while batch > 4 and batch * values > _MAX_BATCH_VALUES:
            batch //= 2
        return cls(
            batch=batch,
            chunk=rows(1e11, 16, 256),
            fit=rows(1.2e12, 256, 4096),
            held_out=rows(6e11, 128, 2048),
            influence=influence,
            statistics=(rows(1.2e10, 32, 2048), rows(1.2e12, 32, 4096)),
            score=rows(1e10, 8, 256),
        )
