"""Cut batches of rows into chunks that are still small once they are decoded and scored."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.running.rows import Rows

_CHUNK_BYTES = 2**24  # A chunk's decoded inputs and its outputs should take about this much.
_FIRST_ROWS = 16
_FEW_ROWS = 4
_MAX_ROWS = 2**16
_MAX_GROWTH = 32  # A chunk has at most this many times the rows of the one before.


class Chunks:
    """Cuts batches into chunks, and sizes each chunk by the memory that the last one took.

    A batch's own size says little, since a short URI may stand for a large picture. Within
    the limit, chunks should be large, so that a text finds others of its length to be batched with.
    """

    def __init__(self, plan: RowPlan) -> None:
        feeder = plan.feeder
        self._batch_size = binding.fixed_batch(feeder.ports) or plan.runner.batch_size or 1
        # Large outputs, such as a language model's, grow with the text, and the next may be longer.
        self._max_rows = _FEW_ROWS if feeder.task.large_outputs else _MAX_ROWS
        self._rows = min(self._max_rows, _FEW_ROWS if feeder.pictures else _FIRST_ROWS)
        self._max_text_bytes = feeder.max_text_bytes

    def of(self, arrays: Sequence[Any]) -> Iterator[list[Any]]:
        """Yield the chunks of one batch. Call `learn` after each, to size the next.

        The batch has an Arrow array, or any other sequence of cells, for each column.
        """
        # Where all of a text is read, the next rows may take any multiple of the last ones' memory.
        text_ends = np.cumsum(sum(map(text_sizes, arrays))) if self._max_text_bytes else None
        start = 0
        while start < len(arrays[0]):
            whole_batches = max(self._rows // self._batch_size, 1)
            rows = whole_batches * self._batch_size
            if self._max_text_bytes and text_ends is not None:
                limit = (text_ends[start - 1] if start else 0) + self._max_text_bytes
                rows_that_fit = int(np.searchsorted(text_ends, limit, side="right")) - start
                rows = min(rows, max(rows_that_fit, 1))
            yield [array[start : start + rows] for array in arrays]
            start += rows

    def learn(self, decoded: Sequence[Rows], other_bytes: int = 0) -> None:
        """Size the next chunk from the last one's cells and outputs, and all else that it took."""
        total_bytes = sum(map(_count_bytes, decoded)) + other_bytes
        rows_that_fit = _CHUNK_BYTES * len(decoded[0]) // max(total_bytes, 1) + 1
        self._rows = min(_MAX_GROWTH * self._rows, self._max_rows, rows_that_fit)


def text_sizes(column: Any) -> np.ndarray:
    """Return the length of each cell that is a text, and 0 for any other."""
    if not isinstance(column, pa.Array):
        return np.array([len(cell) if isinstance(cell, str) else 0 for cell in column], np.int64)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.binary_length(column).fill_null(0).to_numpy().astype(np.int64)
    return np.zeros(len(column), np.int64)


def _count_bytes(rows: Rows) -> int:
    """Return the bytes of a column's tensors. Any other cell counts as a pointer."""
    if isinstance(rows, np.ndarray):
        return rows.nbytes
    return sum(getattr(cell, "nbytes", 8) for cell in rows)
