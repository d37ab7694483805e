"""The records that pass between the Spark stages of an evaluation.

A record is a row of a DataFrame that holds one pickled Python object. Only this job's own tasks and
driver write and read them. Its `kind` says what the object is, and records that share a `shard` are
brought together in one task.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from ndspark.ml.metrics.arrays import indices_by_value
from ndspark.ml.metrics.contributions import Contributions
from ndspark.ml.tasks.probabilities import Reading

RECORD_SCHEMA = "kind string, shard string, content binary"

# These are the kinds of record.
PARTIAL_RESULT = "partial result"  # It holds a `PartialResult`.
ADDITIVE = "additive"  # It holds the `MetricContributions` of an additive metric.
RANKING = "ranking"  # It holds those of a ranking metric, for some of its classes.
INFLUENCES = "influences"  # It holds some rows' influences on a ranking metric.
KEPT = "kept"  # It holds no object, but has further columns with a row's vectors or scores.


class ShuffleRecord(NamedTuple):
    """One record, before it is pickled."""

    kind: str
    content: Any
    shard: str = ""


def pack_records(records: Sequence[ShuffleRecord]) -> pa.RecordBatch:
    contents = [pickle.dumps(record.content, protocol=5) for record in records]
    return pa.record_batch(
        {
            "kind": pa.array([record.kind for record in records], pa.string()),
            "shard": pa.array([record.shard for record in records], pa.string()),
            "content": pa.array(contents, pa.binary()),
        }
    )


def unpack_contents(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    for batch in batches:
        for content in batch["content"]:
            yield pickle.loads(content.as_buffer())


def map_shards(
    records: DataFrame, function: Callable[[list[Any]], list[ShuffleRecord]]
) -> DataFrame:
    """Shuffle the records by shard, and turn the contents of each shard into new records."""

    def apply(table: pa.Table) -> pa.Table:
        contents = list(unpack_contents(table.to_batches()))
        return pa.Table.from_batches([pack_records(function(contents))])

    return records.groupBy("shard").applyInArrow(apply, RECORD_SCHEMA)


def split_into_shards(numbers: np.ndarray, shard_count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Shard integers by their remainder. Yield each shard that gets any, with their indices.

    There may be at most 256 shards, since bytes are much faster to sort than wider integers.
    """
    shards = (numbers.astype(np.int64) % shard_count).astype(np.uint8)
    for shard, indices in enumerate(indices_by_value(shards)):
        if len(indices):
            yield shard, indices


@dataclass(frozen=True)
class SlicedContributions:
    """Contributions whose rows are numbered across the table, and the slice of each."""

    contributions: Contributions
    slice_ids: np.ndarray | None  # It is None if the table is not sliced.

    @classmethod
    def of_chunk(
        cls, contributions: Contributions, first_row: int, row_slices: np.ndarray | None
    ) -> "SlicedContributions":
        slice_ids = None if row_slices is None else row_slices[contributions.rows]
        return cls(contributions.numbered_from(first_row), slice_ids)

    @classmethod
    def concatenate(cls, pieces: Sequence["SlicedContributions"]) -> "SlicedContributions":
        contributions = Contributions.concatenate([piece.contributions for piece in pieces])
        slice_ids = [piece.slice_ids for piece in pieces if piece.slice_ids is not None]
        return cls(contributions, np.concatenate(slice_ids) if slice_ids else None)

    def __getitem__(self, selection: np.ndarray) -> "SlicedContributions":
        slice_ids = None if self.slice_ids is None else self.slice_ids[selection]
        return SlicedContributions(self.contributions[selection], slice_ids)


@dataclass(frozen=True)
class MetricContributions:
    """Some rows' contributions to one metric. Both models' stay together, for paired intervals."""

    metric_name: str
    by_model_and_reading: dict[tuple[int, Reading], SlicedContributions]

    @classmethod
    def concatenate(cls, pieces: Sequence["MetricContributions"]) -> "MetricContributions":
        collected: dict[tuple[int, Reading], list[SlicedContributions]] = {}
        for piece in pieces:
            for key, sliced in piece.by_model_and_reading.items():
                collected.setdefault(key, []).append(sliced)
        joined = {key: SlicedContributions.concatenate(parts) for key, parts in collected.items()}
        return cls(pieces[0].metric_name, joined)

    def split_by_class(self, shard_count: int) -> dict[int, "MetricContributions"]:
        """Shard the contributions, so that all those with one key get the same shard."""
        shards: dict[int, MetricContributions] = {}
        for key, sliced in self.by_model_and_reading.items():
            for shard, indices in split_into_shards(sliced.contributions.keys, shard_count):
                piece = shards.setdefault(shard, MetricContributions(self.metric_name, {}))
                piece.by_model_and_reading[key] = sliced[indices]
        return shards
