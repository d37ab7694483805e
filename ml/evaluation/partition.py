"""What each Spark task does in the one pass over the table: score its rows, and sum the metrics."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.evaluation import examples
from ndspark.ml.evaluation.chunk_scoring import PredictedChunk
from ndspark.ml.evaluation.partial_result import PartialResult
from ndspark.ml.evaluation.plan import PAGE_CONFUSION, BoundMetrics
from ndspark.ml.evaluation.records import (
    ADDITIVE,
    KEPT,
    PARTIAL_RESULT,
    RANKING,
    RECORD_SCHEMA,
    MetricContributions,
    ShuffleRecord,
    SlicedContributions,
    pack_records,
)
from ndspark.ml.evaluation.roles import naming_the_model
from ndspark.ml.metrics.bound_metric import RankingMetric
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.spark_ext.versions import from_arrow_type

_SHARDS = 64  # A ranking metric's classes, and the tasks' partial results, are spread over so many.
_ROW_NUMBER_BITS = 40  # A row's number has its task's in the bits above these, to be unique.


class ChunkSource(Protocol):
    """Turns a task's batches into predictions: a `ChunkScorer`, or the judge of a search."""

    def score(
        self, batches: Iterator[pa.RecordBatch], result: PartialResult
    ) -> Iterator[PredictedChunk]: ...


class OutputKeeper(Protocol):
    """Gives the columns that a search needs of a chunk. Any that it leaves out are null."""

    @property
    def schema(self) -> pa.Schema: ...

    def __call__(self, chunk: PredictedChunk) -> dict[str, pa.Array]: ...


def kept_rows(records: DataFrame) -> DataFrame:
    """Return the rows that an evaluator's `keeper` gave."""
    return records.where(F.col("kind") == KEPT).drop("kind", "shard", "content")


@dataclass(frozen=True)
class PartitionEvaluator:
    """The function of a `mapInArrow`, from a partition's rows to records."""

    chunk_scorer: ChunkSource
    metrics: BoundMetrics
    interval_metrics: Collection[str] = ()  # These metrics get confidence intervals.
    example_metric: str | None = None  # This metric's errors choose the example rows.
    keeper: OutputKeeper | None = None

    def run(self, rows: DataFrame) -> DataFrame:
        """Return the records. With a keeper they have its columns too, and its rows among them."""
        if self.keeper is None:
            return rows.mapInArrow(self._evaluate, RECORD_SCHEMA)
        schema = pa.schema([*pack_records([]).schema, *self.keeper.schema])

        def evaluate(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            return (_with_null_columns(batch, schema) for batch in self._evaluate(batches))

        fields = [T.StructField(field.name, from_arrow_type(field.type)) for field in schema]
        return rows.mapInArrow(evaluate, T.StructType(fields))

    def _evaluate(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the contributions that later stages need, and last the task's partial result."""
        context = TaskContext.get()
        task = context.partitionId() if context else 0
        first_row = task << _ROW_NUMBER_BITS
        result = PartialResult()
        for chunk in self.chunk_scorer.score(batches, result):
            records = []
            for name in self.metrics:
                observations = self._accumulate(name, chunk, result)
                records += self._records(name, observations, chunk, first_row)
            if self.example_metric is not None:
                self._update_examples(self.example_metric, chunk, result)
            if self.keeper is not None:
                kept = self.keeper(chunk)
                yield pa.record_batch({"kind": pa.repeat(KEPT, len(kept["id"])), **kept})
            first_row += chunk.predictions[0].count
            if records:
                yield pack_records(records)
        shard = f"{PARTIAL_RESULT} {task % _SHARDS}"
        yield pack_records([ShuffleRecord(PARTIAL_RESULT, result, shard)])

    def _accumulate(
        self, name: str, chunk: PredictedChunk, result: PartialResult
    ) -> list[Observation]:
        """Add a chunk to one metric's sums, and return its contributions for each model."""
        slice_ids = None if name == PAGE_CONFUSION else chunk.slice_ids  # The page shows all rows'.
        observations = []
        for index, metric in enumerate(self.metrics[name]):
            with naming_the_model(index, len(chunk.predictions)):
                observation = metric.observe(chunk.predictions[index])
            if chunk.weights is not None:
                observation = {
                    reading: _weighted(contributions, chunk.weights)
                    for reading, contributions in observation.items()
                }
            result.accumulator(name, index).update(metric, observation, slice_ids)
            observations.append(observation)
        return observations

    def _records(
        self, name: str, observations: list[Observation], chunk: PredictedChunk, first_row: int
    ) -> list[ShuffleRecord]:
        """Return a chunk's contributions as records, if ranking or an interval needs them."""
        is_ranking = isinstance(self.metrics[name][0], RankingMetric)
        if not is_ranking and name not in self.interval_metrics:
            return []
        by_model_and_reading = {
            (index, reading): SlicedContributions.of_chunk(
                contributions, first_row, chunk.slice_ids
            )
            for index, observation in enumerate(observations)
            for reading, contributions in observation.items()
        }
        contributions = MetricContributions(name, by_model_and_reading)
        if not is_ranking:
            return [ShuffleRecord(ADDITIVE, contributions)]
        return [
            ShuffleRecord(RANKING, piece, shard=f"{shard} {name}")
            for shard, piece in contributions.split_by_class(_SHARDS).items()
        ]

    def _update_examples(self, name: str, chunk: PredictedChunk, result: PartialResult) -> None:
        metrics = self.metrics[name]
        errors = [
            metric.row_errors(predictions)
            for metric, predictions in zip(metrics, chunk.predictions, strict=True)
        ]
        contenders = examples.chunk_examples(
            errors, result.examples, chunk.input_cells, chunk.row_names, chunk.slice_ids
        )
        result.examples = examples.top_examples([*result.examples, *contenders])


def _weighted(contributions: Contributions, weights: np.ndarray) -> Contributions:
    return replace(contributions, values=contributions.values * weights[contributions.rows, None])


def _with_null_columns(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    arrays = [
        batch[field.name] if field.name in batch.schema.names else pa.nulls(len(batch), field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
