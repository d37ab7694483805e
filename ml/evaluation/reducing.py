"""Merge the tasks' records into one result on the executors. The driver gets only that."""

import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ndspark.ml.evaluation.partial_result import PartialResult
from ndspark.ml.evaluation.plan import BoundMetrics
from ndspark.ml.evaluation.records import (
    PARTIAL_RESULT,
    RANKING,
    RECORD_SCHEMA,
    MetricContributions,
    ShuffleRecord,
    map_shards,
    pack_records,
    unpack_contents,
)
from ndspark.ml.metrics.bound_metric import RankingMetric


def reduce_records(records: DataFrame, metrics: BoundMetrics) -> PartialResult:
    """Return the sums for the whole table. Ranking metrics are computed on the way."""

    def reduce_shard(contents: list[Any]) -> list[ShuffleRecord]:
        # A shard holds either partial results, or all the contributions of some classes.
        if isinstance(contents[0], PartialResult):
            result = PartialResult.merged(contents)
        else:
            result = _rank(MetricContributions.concatenate(contents), metrics)
        return [ShuffleRecord(PARTIAL_RESULT, result)]

    # An additive metric's contributions are in the partial results' sums already.
    records = records.where(F.col("kind").isin(PARTIAL_RESULT, RANKING))
    records = records.select("kind", "shard", "content")
    if any(isinstance(by_model[0], RankingMetric) for by_model in metrics.values()):
        records = map_shards(records, reduce_shard)
    return collect_merged(records)


def _rank(classes: MetricContributions, metrics: BoundMetrics) -> PartialResult:
    """Compute a ranking metric's terms, for the classes whose contributions are all here."""
    result = PartialResult()
    name = classes.metric_name
    for (index, reading), sliced in classes.by_model_and_reading.items():
        metric = metrics[name][index]
        assert isinstance(metric, RankingMetric)
        accumulator = result.accumulator(name, index)
        accumulator.add_ranked(metric, reading, sliced.contributions, sliced.slice_ids)
    return result


def collect_merged(partial_results: DataFrame) -> PartialResult:
    """Merge records of partial results in one last task, and bring the outcome to the driver."""

    def merge(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        result = PartialResult.merged(unpack_contents(batches))
        result.examples = [example.with_thumbnail() for example in result.examples]
        yield pack_records([ShuffleRecord(PARTIAL_RESULT, result)])

    rows = partial_results.repartition(1).mapInArrow(merge, RECORD_SCHEMA).collect()
    return PartialResult.merged(pickle.loads(row.content) for row in rows)
