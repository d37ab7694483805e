"""Reduce metrics on the executors, in one pass over the rows. The driver gets only sums."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ml import metrics
from ml.graph.rows import Rows
from ml.metrics import Tally
from ml.scoring.measures import Measures, loss_model
from ml.scoring.scorer import Chunks, Model, Scorer, decode, feed, first_row
from spark_ext.errors import UserError

# A record with no score is an entry of a tally, counted in `yes`. One with a score is a row seen
# from one class: `yes` if it belongs to that class, and else `no`.
_RECORDS = "key string, score double, yes long, no long"
_NO_ROWS = "there are no rows to evaluate, or each has a null input or label."


@dataclass(frozen=True)
class _Task:
    scorer: Scorer
    losses: Mapping[str, Scorer]
    measures: Measures
    label: str
    types: Mapping[str, T.DataType]

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        tally: Tally = Counter()
        chunks = Chunks(self.scorer.plan)
        for arrays in (piece for batch in batches for piece in chunks.of(batch.columns)):
            decoded, valid = decode(arrays, self.types)
            rows = len(arrays[0]) if valid is None else int(valid.sum())
            tally["rows",] += rows
            tally["skipped",] += len(arrays[0]) - rows
            if rows:
                results = self.scorer(decoded)
                chunks.learn([*results, *decoded.values()])
                outputs = dict(zip(self.measures.outputs, results, strict=True))
                yield from self._measure(tally, outputs, decoded[self.label])
        counts = np.array(list(tally.values()), np.int64)
        keys = pa.array(list(map(json.dumps, tally)), pa.string())
        yield _records(keys, pa.nulls(len(tally), pa.float64()), counts, 0 * counts)

    def _measure(
        self, tally: Tally, outputs: Mapping[str, Rows], labels: Rows
    ) -> Iterator[pa.RecordBatch]:
        for name, output in self.measures.averaged.items():
            metrics.add_values(tally, name, _flat(outputs[output]))
        if self.measures.scored is None:
            return
        predictions = outputs[self.measures.scored]
        for name, loss in self.losses.items():
            try:
                values = loss(
                    dict(zip(loss.plan.inputs.values(), (predictions, labels), strict=True))
                )
            except UserError as error:
                raise UserError(
                    f"cannot compute {name} from the output {self.measures.scored!r} and the "
                    f"labels in {self.label!r}. Check their shapes and the labels' range: {error}"
                ) from None
            metrics.add_values(tally, name, _flat(values[0]))
        if asked := self.measures.classification.values():
            batch = metrics.Classified(_alike(predictions, "outputs"), _alike(labels, "labels"))
            batch.add_to(tally, asked)
            for index, scores, members in batch.one_against_rest() if "auc" in asked else ():
                yield _records(pa.repeat(str(index), len(scores)), scores, members, ~members)


def _records(key: pa.Array, score: Any, yes: np.ndarray, no: np.ndarray) -> pa.RecordBatch:
    counts = {"yes": yes.astype(np.int64), "no": no.astype(np.int64)}
    return pa.record_batch({"key": key, "score": score, **counts})


def _flat(rows: Rows) -> np.ndarray:
    return rows if isinstance(rows, np.ndarray) else np.concatenate(list(map(np.ravel, rows)))


def _alike(rows: Rows, what: str) -> np.ndarray:
    if not isinstance(rows, np.ndarray) and len({np.shape(row) for row in rows}) > 1:
        raise UserError(f"the {what} differ in shape from row to row, expected one class for each.")
    return np.asarray(rows)


def _reduce(records: DataFrame, ranked: bool) -> Tally:
    """Sum the records. With `ranked`, also count the pairs that each class's scores order well."""
    sums = [F.sum(name).alias(name) for name in ("yes", "no")]
    if not ranked:
        totals = records.groupBy("key").agg(*sums, F.lit(None).alias("pairs"))
    else:
        order = Window.partitionBy("key").orderBy("score")
        up_to = F.sum("no").over(order.rowsBetween(Window.unboundedPreceding, Window.currentRow))
        pairs = F.col("yes").cast("decimal(19,0)") * (2 * up_to - F.col("no"))
        ties = records.groupBy("key", "score").agg(*sums)
        counted = ties.withColumn("pairs", F.when(F.col("score").isNotNull(), pairs))
        totals = counted.groupBy("key").agg(*sums, F.sum("pairs"))
    tally: Tally = Counter()
    for key, yes, no, ordered in totals.collect():
        if ordered is None:
            tally[tuple(json.loads(key))] = yes
        else:
            tally["yes", key], tally["no", key], tally["pairs", key] = yes, no, int(ordered)
    return tally


def _loss_scorers(
    df: DataFrame, model: Model, measures: Measures, label: str
) -> Iterator[tuple[str, Scorer]]:
    label_type = df.schema[label].dataType
    example = np.zeros((), np.int64 if isinstance(label_type, T.IntegralType) else np.float64)
    if not isinstance(label_type, T.NumericType):
        row = first_row(df, [label])
        if row is None:
            raise UserError(_NO_ROWS)
        example = np.asarray(row[label])
    for name, loss in measures.losses.items():
        graph = loss_model(loss, model, str(measures.scored), example)
        graph.inputs.sort(key=lambda port: port.name != "prediction")
        prediction, truth = (port.name for port in graph.inputs)
        sides = {prediction: f"{measures.scored} (predicted)", truth: label}
        plan = graph.plan(sides, graph.outputs, None)
        yield name, graph.send(df.sparkSession, plan, None)


def measure(
    df: DataFrame, model: Model, scorer: Scorer, measures: Measures, label: str
) -> dict[str, float]:
    """Return each metric, the rows that it covers, and the rows skipped for a null."""
    selected, types = feed(df, [*scorer.plan.inputs.values(), label])
    losses = dict(_loss_scorers(df, model, measures, label)) if measures.losses else {}
    task = _Task(scorer, losses, replace(measures, losses={}), label, types)
    records = df.select(*selected).mapInArrow(task.__call__, _RECORDS)
    tally = _reduce(records, "auc" in measures.classification.values())
    if not tally["rows",]:
        raise UserError(_NO_ROWS)
    kinds = measures.classification
    values = {
        name: metrics.classification(tally, kinds[name])
        if name in kinds
        else metrics.mean(tally, name)
        for name in measures.names
    }
    return values | {"rows": tally["rows",], "skipped": tally["skipped",]}
