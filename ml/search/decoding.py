"""Turn batches of `ID`, `KEY` and `VECTOR` into blocks of vectors, and refuse bad vectors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from ndspark.ml.search.keys import show
from ndspark.ml.search.options import MemoryLimits
from ndspark.spark_ext import cells, columns, kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.similarity import MAX_MAGNITUDE

ID = "id"  # A number that no other row of its table has.
KEY = "key"  # The corpus's key. For a query it only serves to name the row in an error.
VECTOR = "vector"


class VectorRows(NamedTuple):
    """Some rows that have a vector. `values` is (rows, width)."""

    ids: np.ndarray
    keys: pa.Array
    values: np.ndarray

    @classmethod
    def join(cls, parts: "list[VectorRows]") -> "VectorRows":
        ids, keys, values = zip(*parts, strict=True)
        return cls(np.concatenate(ids), pa.concat_arrays(keys), np.concatenate(values))


@dataclass(frozen=True)
class VectorColumn:
    """A column of vectors, and how a message names it and its rows."""

    name: str
    table: str  # "the queries" or "the corpus"
    data_type: T.DataType
    key_name: str | None

    def place(self, key: object) -> str:
        """Name one row's vector."""
        row = f", where {self.key_name} is {show(key)}," if self.key_name else ""
        return f"column {self.name!r} of {self.table}{row}"


@dataclass(frozen=True)
class VectorDecoder:
    """Decodes a column whose vectors must be as long as the one that `example` names."""

    column: VectorColumn
    width: int
    example: str
    measure: str
    limits: MemoryLimits

    @property
    def block_rows(self) -> int:
        return max(1, min(self.limits.block_numbers // self.width, self.limits.rows))

    def blocks(self, batches: Iterable[pa.RecordBatch]) -> Iterator[VectorRows]:
        """Yield the rows that have a vector, a block at a time."""
        for group in regroup(batches, self.block_rows):
            if rows := self.decode(group):
                yield rows

    def decode(self, batches: Iterable[pa.RecordBatch]) -> VectorRows | None:
        """Return the rows whose vector is neither null nor empty, or None if there are none."""
        parts = [part for batch in batches if (part := self._decode_batch(batch))]
        return VectorRows.join(parts) if parts else None

    def _decode_batch(self, batch: pa.RecordBatch) -> VectorRows | None:
        if batch[VECTOR].null_count:
            batch = batch.filter(batch[VECTOR].is_valid())
        if not len(batch):
            return None
        vectors = self._to_numpy(batch)
        if isinstance(vectors, np.ndarray):
            has_numbers = np.full(len(batch), self._check_shape(vectors[0], batch[KEY][0]))
        else:
            has_numbers = np.array(list(map(self._check_shape, vectors, batch[KEY])))
        if not has_numbers.any():
            return None
        if not isinstance(vectors, np.ndarray):
            vectors = np.stack([vectors[row].ravel() for row in np.flatnonzero(has_numbers)])
        values = vectors.reshape(len(vectors), self.width)
        keys = batch[KEY].filter(has_numbers)
        self._check_numbers(values, keys)
        return VectorRows(batch[ID].to_numpy()[has_numbers], keys, values)

    def _to_numpy(self, batch: pa.RecordBatch) -> np.ndarray | list[np.ndarray]:
        vectors = batch[VECTOR]
        kind = kinds.kind_of(self.column.data_type)
        if kind == "ndarray":
            return cells.to_numpy(vectors, copy=False)  # type: ignore[return-value]
        if kind == kinds.VECTOR:
            # A sparse vector of another size could be far too large to make dense.
            sizes = vectors.field("size").fill_null(0).to_numpy()
            for row in np.flatnonzero(sizes > self.width)[:1]:
                raise self._length_error(sizes[row], batch[KEY][row])
        elif (items := vectors.flatten()).null_count:
            row = pc.list_parent_indices(vectors)[pc.index(items.is_valid(), False).as_py()]
            raise self._error(batch[KEY][row.as_py()], "has a null among its numbers")
        return columns.to_numpy(vectors, self.column.data_type)  # type: ignore[return-value]

    def _check_shape(self, vector: np.ndarray, key: pa.Scalar) -> bool:
        """Refuse an array that is no vector of the right length. Say whether it has any numbers."""
        if not vector.size:
            return False
        # Leading axes of size 1 are dropped, as a model's batch axis is.
        if not vector.ndim or vector.shape[-1] != vector.size:
            raise UserError(
                f"{self.column.place(key.as_py())} has an array of shape {vector.shape}, "
                "expected a vector. Pool or reshape it."
            )
        if vector.dtype.kind == "c":
            raise self._error(key, "has complex numbers")
        if vector.size != self.width:
            raise self._length_error(vector.size, key)
        return True

    def _check_numbers(self, values: np.ndarray, keys: pa.Array) -> None:
        largest = np.finfo(np.float64).max if self.measure == "cosine" else MAX_MAGNITUDE
        if -largest <= float(values.min()) and float(values.max()) <= largest:
            return
        row, axis = np.argwhere(~(np.abs(values.astype(np.float64)) <= largest))[0]
        number = values[row, axis]
        if np.isnan(number):
            raise self._error(keys[row], "has a NaN")
        if np.isinf(number):
            raise self._error(keys[row], "has an infinity")
        raise self._error(keys[row], f"has {number}, but {self.measure} takes up to {largest}")

    def _error(self, key: pa.Scalar, problem: str) -> UserError:
        return UserError(
            f"{self.column.place(key.as_py())} {problem}. "
            "Drop such rows, or make their vectors null."
        )

    def _length_error(self, length: int, key: pa.Scalar) -> UserError:
        return UserError(
            f"{self.column.place(key.as_py())} has a vector of length {length}, but {self.example} "
            f"has one of length {self.width}. Make all the vectors with one model."
        )


def regroup(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[list[pa.RecordBatch]]:
    """Cut and gather batches into groups of `rows` rows. The last group may have fewer."""
    group, room = [], rows
    for batch in batches:
        while len(batch):
            group.append(batch[:room])
            batch = batch[len(group[-1]) :]
            room -= len(group[-1])
            if not room:
                yield group
                group, room = [], rows
    if group:
        yield group
