"""Choose what the page shows of a query's results, and look up the texts and photos for it."""

import math
import pickle
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from ndspark.ml import wording
from ndspark.ml.answering.decoding import decode
from ndspark.ml.evaluation import examples
from ndspark.ml.evaluation.examples import ExampleRow, QueryExample, ShownResult
from ndspark.ml.evaluation.search.keys import row_id
from ndspark.ml.metrics.row_errors import RowCaption
from ndspark.ml.scoring.columns import feed
from ndspark.spark_ext import convert

_RESULTS_PER_CHANGE = 3
_CHANGED_RESULT_PRIORITY = 1e-9  # It only orders the queries whose values changed alike.


def priority(values: Sequence[float], rankings: Sequence[Sequence[str]]) -> float:
    """Return how much two models' results differ, or how much one model's lack. 0 shows nothing."""
    if math.isnan(values[0]):
        return 0.0
    if len(values) == 1:
        return 1 - values[0]
    lost = set(rankings[0]) - set(rankings[1])
    return abs(values[1] - values[0]) + _CHANGED_RESULT_PRIORITY * len(lost)


def captions(metric_name: str, values: Sequence[float]) -> tuple[RowCaption, ...]:
    return tuple(RowCaption(f"{metric_name} {wording.format_value(value)}") for value in values)


def shown_results(
    rankings: Sequence[Sequence[str]], grades: Mapping[str, float]
) -> tuple[ShownResult, ...]:
    """Return a few results of each kind of change. Relevant ones come first, and then the best."""
    ranks = [{key: rank for rank, key in enumerate(keys, 1)} for keys in rankings]
    relevant = {key: grade for key, grade in grades.items() if grade > 0}
    if len(ranks) == 1:
        by_change = {"Found": list(ranks[0]), "Missed": sorted(relevant.keys() - ranks[0].keys())}
    else:
        before, after = ranks
        by_change = {
            "Lost": [key for key in before if key not in after],
            "Gained": [key for key in after if key not in before],
            "Moved": [key for key in before if after.get(key, before[key]) != before[key]],
        }
    return tuple(
        ShownResult(change, key, tuple(by_key.get(key) for by_key in ranks), relevant.get(key))
        for change, keys in by_change.items()
        for key in sorted(keys, key=lambda key: -relevant.get(key, 0))[:_RESULTS_PER_CHANGE]
    )


def look_up(
    df: DataFrame, inputs: Sequence[str], name: Column, ids: Collection[int]
) -> dict[int, ExampleRow]:
    """Return the rows with these ids as a page shows them. Executors shrink any photos."""
    selected, types = feed(df, inputs)
    rows = df.select(row_id(inputs).alias("id"), name.cast("string").alias("name"), *selected)
    chosen = convert.to_structs(rows.where(F.col("id").isin(list(ids)))).dropDuplicates(["id"])

    def describe(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for index in range(len(batch)):
                row_id, name, *arrays = batch.slice(index, 1).columns
                cells, _ = decode(arrays, types, pictures=list(types))
                texts, photo = examples.displayable([rows[0] for rows in cells.values()])
                row = ExampleRow(0, name[0].as_py(), None, texts, photo, ()).with_thumbnail()
                yield pa.record_batch({"id": row_id, "row": [pickle.dumps(row)]})

    described = chosen.mapInArrow(describe, "id long, row binary").collect()
    return {one.id: pickle.loads(one.row) for one in described}


def with_documents(example: QueryExample, documents: Mapping[str, ExampleRow]) -> QueryExample:
    """Give each result its document, by its key. A label may name one that the corpus lacks."""
    results = (replace(one, document=documents.get(one.key)) for one in example.results)
    return replace(example, results=tuple(results))
