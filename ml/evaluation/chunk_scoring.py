"""Run every model on a Spark task's rows, chunk by chunk, and keep the rows that all scored."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ndspark.ml.answering.chunks import Chunks
from ndspark.ml.answering.decoding import Types
from ndspark.ml.answering.scored import ScoredChunk
from ndspark.ml.evaluation.labels import LabelDecoder
from ndspark.ml.evaluation.partial_result import PartialResult
from ndspark.ml.evaluation.roles import naming_the_model
from ndspark.ml.evaluation.slices import slice_numbers
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.arrays import photo_size
from ndspark.ml.metrics.predictions import Predictions, whole_texts_of
from ndspark.ml.scoring.scorer import Scorer
from ndspark.ml.tasks.base import PhotoSize

_Arrays = Mapping[str, pa.Array]


class PredictedChunk(NamedTuple):
    """The rows of one chunk that had no null, and that every model scored."""

    predictions: list[Predictions]  # There is one for each model.
    slice_ids: np.ndarray | None
    input_cells: Mapping[str, Rows]  # These are the last model's columns, to show in examples.
    row_names: pa.Array | None
    carried: pa.StructArray | None = None
    weights: np.ndarray | None = None  # Where the rows are a sample, each stands for so many.


@dataclass(frozen=True)
class ChunkScorer:
    """Turns a task's Arrow batches into each model's predictions.

    A batch has the columns that feed the models, which `input_types` names, and then those that
    `extra_names` does. Each of the latter is there only if the evaluation needs it:

    - "label";
    - "slice", the key of the row's slice;
    - "name", an id or a path to show with an example;
    - "order", a photo's id, which breaks ties between the scores of boxes;
    - "height" and "width", a photo's original size;
    - "carried", a struct that a search needs of the row. A row in which it is null is skipped.
    """

    scorers: Sequence[Scorer]
    input_types: Types
    extra_names: Sequence[str]
    label_decoder: LabelDecoder
    slice_keys: Sequence[str | None]
    cuts_texts: bool  # It is false if every metric reads long texts whole, in windows.

    def score(
        self, batches: Iterator[pa.RecordBatch], result: PartialResult
    ) -> Iterator[PredictedChunk]:
        """Yield each chunk that has any usable row. Add counts of rows and times to `result`."""
        chunker = Chunks(self.scorers[0].plan)
        input_count = len(self.input_types)
        for batch in batches:
            for arrays in chunker.of(batch.columns):
                inputs = dict(zip(self.input_types, arrays[:input_count], strict=True))
                extras = dict(zip(self.extra_names, arrays[input_count:], strict=True))
                chunk = self._score_chunk(inputs, extras, chunker, result)
                if chunk is not None:
                    yield chunk

    def _score_chunk(
        self, inputs: _Arrays, extras: _Arrays, chunker: Chunks, result: PartialResult
    ) -> PredictedChunk | None:
        complete = _has_no_null(inputs, extras)
        if not complete.all():
            result.count_rows("skipped", ~complete, self._slice_ids(extras))
            if not complete.any():
                return None
            inputs, extras = _filter(inputs, complete), _filter(extras, complete)

        scored = [self._run_model(index, inputs, result) for index in range(len(self.scorers))]
        labels, label_errors = None, dict[int, str]()
        if "label" in extras:
            labels, label_errors = self.label_decoder(extras["label"])

        valid = np.logical_and.reduce([by_model.valid for by_model in scored])
        valid[list(label_errors)] = False
        if not valid.all():
            result.count_rows("errors", ~valid, self._slice_ids(extras))
            result.error_message = _first_error(label_errors, scored)
            if not valid.any():
                return None
            extras = _filter(extras, valid)
            labels = None if labels is None else _select_rows(labels, valid)

        _adapt_chunk_size(chunker, scored, labels)
        chunk = self._predicted_chunk(scored, valid, labels, extras)
        result.count_rows("rows", np.ones(valid.sum(), bool), chunk.slice_ids)
        if self.cuts_texts:
            result.count_rows("cut", _was_truncated(chunk.predictions), chunk.slice_ids)
        return chunk

    def _slice_ids(self, extras: _Arrays) -> np.ndarray | None:
        return slice_numbers(extras["slice"], self.slice_keys) if "slice" in extras else None

    def _run_model(self, index: int, inputs: _Arrays, result: PartialResult) -> ScoredChunk:
        scorer = self.scorers[index]
        # A new worker loads the model, and pyarrow imports pandas in its first conversion to NumPy.
        # Neither is part of the model's latency, so both are done before the clock starts.
        scorer.session()
        pa.array([0]).to_numpy()
        start = time.perf_counter()
        types = {name: self.input_types[name] for name in scorer.columns}
        with naming_the_model(index, len(self.scorers)):
            scored = scorer.score([inputs[name] for name in types], types)
        result.seconds[index] += time.perf_counter() - start
        return scored

    def _predicted_chunk(
        self, scored: Sequence[ScoredChunk], valid: np.ndarray, labels: Rows | None, extras: _Arrays
    ) -> PredictedChunk:
        """Reduce each model's results to the `valid` rows. The labels and extras already are."""
        photo_ids = pc.fill_null(extras["order"], 0).to_numpy() if "order" in extras else None
        predictions: list[Predictions] = []
        for scorer, by_model in zip(self.scorers, scored, strict=True):
            feeder = scorer.plan.feeder
            kept = valid[by_model.valid]  # A model has results only for the rows that it scored.
            cells = {name: _select_rows(rows, kept) for name, rows in by_model.cells.items()}
            first_input = next(iter(cells.values()))
            outputs = {name: _select_rows(rows, kept) for name, rows in by_model.outputs.items()}
            model_predictions = Predictions(
                count=len(first_input),
                outputs=outputs,
                labels=labels,
                facts=list(_select_rows(by_model.facts, kept)) if feeder.card else [],
                inputs={
                    port.name: cells[feeder.columns[port.name]] for port in feeder.routing.direct
                },
                sizes=_LazyPhotoSizes(extras, first_input),
                order=photo_ids,
                baseline=predictions[0] if predictions else None,
                whole_texts=whole_texts_of(feeder, outputs),
            )
            predictions.append(model_predictions)
        return PredictedChunk(
            predictions, self._slice_ids(extras), cells, extras.get("name"), extras.get("carried")
        )


@dataclass(frozen=True)
class _LazyPhotoSizes:
    """Each photo's size, found when asked for: in the table's columns, or else from its pixels."""

    extras: _Arrays
    photos: Rows

    def __getitem__(self, row: int) -> PhotoSize | None:
        if "height" in self.extras:
            height, width = self.extras["height"][row].as_py(), self.extras["width"][row].as_py()
            if height and width:
                return height, width
        return photo_size(self.photos[row])


def _has_no_null(inputs: _Arrays, extras: _Arrays) -> np.ndarray:
    """Say for each row whether it has all its inputs, its label and all that a search needs."""
    required = list(inputs.values())
    required += [extras[name] for name in ("label", "carried") if name in extras]
    complete = np.ones(len(required[0]), bool)
    for array in required:
        if array.null_count:
            complete &= np.asarray(array.is_valid())
    return complete


def _filter(arrays: _Arrays, kept: np.ndarray) -> _Arrays:
    return {name: array.filter(kept) for name, array in arrays.items()}


def _select_rows(rows: Rows, kept: np.ndarray) -> Rows:
    if kept.all():
        return rows
    if isinstance(rows, np.ndarray):
        return rows[kept]
    return [rows[index] for index in np.flatnonzero(kept)]


def _first_error(label_errors: Mapping[int, str], scored: Sequence[ScoredChunk]) -> str:
    messages = list(label_errors.values())
    for by_model in scored:
        messages += by_model.errors.values()
    return messages[0]


def _was_truncated(predictions: Sequence[Predictions]) -> np.ndarray:
    """Say for each row whether any model cut its text short."""
    truncated = np.zeros(predictions[0].count, bool)
    for by_model in predictions:
        if by_model.facts:
            truncated |= [facts.cut for facts in by_model.facts]
    return truncated


def _adapt_chunk_size(chunker: Chunks, scored: Sequence[ScoredChunk], labels: Rows | None) -> None:
    """Size the next chunk by the memory that this one took, for all models and the labels."""
    in_memory: list[Rows] = []
    for by_model in scored:
        in_memory += [*by_model.outputs.values(), *by_model.cells.values()]
    if labels is not None:
        in_memory.append(labels)
    chunker.learn(in_memory, sum(by_model.prepared for by_model in scored))
