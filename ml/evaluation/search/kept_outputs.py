"""Turn a chunk's predictions into the rows that a search needs: vectors, or a reranker's scores.

Each keeper has the expression for the struct that must be `carried` through scoring with each row,
and gives rows of its `schema`. A column that ends in a number belongs to the model of that index.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.evaluation.chunk_scoring import PredictedChunk
from ndspark.ml.evaluation.roles import BASELINE, naming_the_model
from ndspark.ml.evaluation.search.keys import as_text, relevance_labels, row_id
from ndspark.ml.evaluation.search.sampling import QuerySample
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.arrays import squeeze_rows, stack_rows
from ndspark.ml.metrics.reading.scores import check_no_nan, unpack_class_maps
from ndspark.ml.metrics.search.judgements import read_grades, read_judgements
from ndspark.ml.scoring.scorer import Scorer
from ndspark.ml.tasks import Task, search_agreement
from ndspark.spark_ext import convert
from ndspark.spark_ext.errors import UserError

_VECTOR = pa.list_(pa.float32())
_ID, _SLICE = pa.field("id", pa.int64()), pa.field("slice", pa.int32())


def carried_with_key(inputs: Sequence[str], key: str | None) -> Column:
    """Carry a row's id, and its key if there is a column of them. A null key skips the row."""
    if key is None:
        return F.struct(row_id(inputs).alias("id"))
    fields = F.struct(row_id(inputs).alias("id"), as_text(key).alias("key"))
    return F.when(convert.column(key).isNotNull(), fields)


def carried_with_label(df: DataFrame, inputs: Sequence[str], label: str) -> Column:
    """Carry a query's id and label. A label that is null or empty skips the row."""
    column = relevance_labels(df, label)
    is_collection = isinstance(df.select(column).schema[0].dataType, T.ArrayType | T.MapType)
    has_label = F.size(column) > 0 if is_collection else column.isNotNull()
    return F.when(has_label, F.struct(row_id(inputs).alias("id"), column.alias("label")))


@dataclass(frozen=True)
class ScoreKeeper:
    """Keeps a reranker's score of each row, with the row's query and its grade."""

    task: Task
    outputs: Sequence[str]
    has_grades: bool

    @property
    def schema(self) -> pa.Schema:
        scores = [(f"score_{index}", pa.float64()) for index in range(len(self.outputs))]
        return pa.schema([_ID, _SLICE, ("key", pa.string()), ("grade", pa.float64()), *scores])

    def __call__(self, chunk: PredictedChunk) -> dict[str, pa.Array]:
        columns = _identifiers(chunk)
        if self.has_grades:
            columns["grade"] = pa.array(read_grades(chunk.predictions[BASELINE].required_labels()))
        for index, output in enumerate(self.outputs):
            with naming_the_model(index, len(self.outputs)):
                cells, _ = unpack_class_maps(chunk.predictions[index].outputs[output])
                scores = self.task.ranking_scores(_as_matrix(cells, output))
                check_no_nan(scores)
            columns[f"score_{index}"] = pa.array(scores)
        return columns


@dataclass(frozen=True)
class VectorKeeper:
    """Keeps each row's vectors, with the fingerprint by which copies are dropped.

    The rows are queries, or documents. A query's `judgements` are JSON, and its `weight` is 0 if it
    is not in the `sample`.
    """

    outputs: Sequence[str]
    sample: QuerySample | None = None

    @property
    def schema(self) -> pa.Schema:
        texts = [("key", pa.string()), ("judgements", pa.string())]
        return pa.schema([_ID, _SLICE, *texts, ("weight", pa.float64()), *self._fields("vector")])

    def __call__(self, chunk: PredictedChunk) -> dict[str, pa.Array]:
        columns = _identifiers(chunk) | _vector_columns("vector", self._vectors(chunk))
        if "label" in columns:
            labels = columns.pop("label").to_pylist()
            columns["judgements"] = pa.array([json.dumps(read_judgements(one)) for one in labels])
        if self.sample is not None:
            weights = self.sample.weights(columns["id"].to_numpy(), chunk.slice_ids)
            columns["weight"] = pa.array(weights)
        return columns

    def _fields(self, name: str) -> list[tuple[str, pa.DataType]]:
        vectors = [(f"{name}_{index}", _VECTOR) for index in range(len(self.outputs))]
        return [(f"{name}_fingerprint", pa.int64()), *vectors]

    def _vectors(self, chunk: PredictedChunk) -> list[np.ndarray]:
        return [
            self._checked(predictions.outputs[self.outputs[index]], index)
            for index, predictions in enumerate(chunk.predictions)
        ]

    def _checked(self, cells: Rows, index: int) -> np.ndarray:
        with naming_the_model(index, len(self.outputs)):
            vectors = _as_matrix(cells, self.outputs[index]).astype(np.float32)
            if not np.isfinite(vectors).all():
                raise UserError(
                    f"the output {self.outputs[index]!r} holds NaN or infinity, so it cannot be "
                    "searched. Check the model's inputs and its preprocessing."
                )
        return vectors


@dataclass(frozen=True, kw_only=True)
class OwnRowKeeper(VectorKeeper):
    """Keeps the vectors of the sampled rows, and as `query` those of the queries made from them."""

    sample: QuerySample
    task: Task
    scorers: Sequence[Scorer]
    text_column: str | None  # It is None if the rows are not texts, and so are their own queries.

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*super().schema, *self._fields("query")])

    def __call__(self, chunk: PredictedChunk) -> dict[str, pa.Array]:
        identifiers = _identifiers(chunk)
        ids = identifiers["id"].to_numpy()
        weights = self.sample.weights(ids, chunk.slice_ids)
        rows = np.flatnonzero((weights > 0) | self.sample.is_searched(ids))
        vectors = [by_model[rows] for by_model in self._vectors(chunk)]
        queries = [by_model.copy() for by_model in vectors]
        if self.text_column is not None:
            texts = chunk.input_cells[self.text_column]
            self._embed_queries(
                {at: texts[row] for at, row in enumerate(rows) if weights[row]}, queries
            )
        return {
            **{name: array.take(rows) for name, array in identifiers.items()},
            "weight": pa.array(weights[rows]),
            **_vector_columns("vector", vectors),
            **_vector_columns("query", queries),
        }

    def _embed_queries(self, texts: dict[int, str], vectors: Sequence[np.ndarray]) -> None:
        """Replace the vector at each of these places, unless the text there is its own query."""
        queries = {place: self.task.search_query(text) for place, text in texts.items()}
        places = [place for place, query in queries.items() if query != texts[place]]
        if not places:
            return
        cells = {str(self.text_column): np.array([queries[place] for place in places], object)}
        for index, scorer in enumerate(self.scorers):
            outputs, _ = scorer.plan.run(scorer.session(), cells)
            vectors[index][places] = self._checked(outputs[self.outputs[index]], index)


def _identifiers(chunk: PredictedChunk) -> dict[str, pa.Array]:
    """Return the fields that were carried with the rows, and their slices."""
    assert chunk.carried is not None
    columns = dict(zip(chunk.carried.type.names, chunk.carried.flatten(), strict=True))
    if chunk.slice_ids is not None:
        columns["slice"] = pa.array(chunk.slice_ids, pa.int32())
    return columns


def _as_matrix(cells: Rows, output: str) -> np.ndarray:
    stacked = stack_rows(cells)
    if stacked is None or squeeze_rows(stacked).ndim > 2:
        raise UserError(
            f"a row's output {output!r} has shape {list(np.shape(cells[0]))}, but a search needs "
            "one vector or one score for each row. Name a pooled output with --output or output=, "
            "or compare by cosine alone."
        )
    return stacked.reshape(len(stacked), -1)


def _vector_columns(name: str, by_model: Sequence[np.ndarray]) -> dict[str, pa.Array]:
    columns = {f"{name}_fingerprint": pa.array(search_agreement.fingerprints(by_model[BASELINE]))}
    for index, vectors in enumerate(by_model):
        lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        columns[f"{name}_{index}"] = lists.cast(_VECTOR)
    return columns
