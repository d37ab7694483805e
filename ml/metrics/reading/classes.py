"""Read a model's output and the labels as classes, whichever shapes they have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.arrays import is_among, is_text, squeeze_rows, stack_rows
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.class_mapping import ClassMapping, check_class_range
from ndspark.ml.metrics.reading.class_predictions import (
    MULTI_LABEL,
    AlignedRow,
    ClassReadings,
    MultiLabelPredictions,
    SingleLabelPredictions,
)
from ndspark.ml.metrics.reading.label_lists import flatten_labels, indicators_from_lists
from ndspark.ml.metrics.reading.pixels import (
    VOID_PIXEL,
    align_pixels,
    check_no_void_class,
    count_pixels,
    label_array,
)
from ndspark.ml.metrics.reading.scores import check_no_nan, unpack_class_maps
from ndspark.ml.metrics.reading.tokens import align_tokens, unread_answer
from ndspark.ml.tasks.probabilities import Reading, are_probabilities, thresholds
from ndspark.spark_ext.errors import UserError

_SingleLabelReadings = dict[Reading, SingleLabelPredictions]


@dataclass(frozen=True)
class ClassReader:
    """Pairs one output with the labels: for each row, each token or each pixel."""

    output: str
    mapping: ClassMapping

    class_count: int | None = None
    """The number of classes, if it is known before the model runs."""

    per_position: bool = False
    """Whether each token or pixel has a class. A text of one token could not show that."""

    multi_label: bool = False
    """Whether the model is known to score each class apart from the others."""

    ignore: tuple[Any, ...] = ()
    """The labels that the user said count for nothing."""

    absent_labels: tuple[int, ...] = ()
    """The numbers that stand where there is no label, as padding does."""

    lists_classes: bool = False
    """Whether a list in the labels is known to list classes, and not a 0 or 1 for each."""

    reduces_labels: bool = False
    """Whether a mask has 0 or 255 for no label, and counts the model's classes from 1."""

    resize: bool = False
    """Whether a map of pixels that has another size than its label is resized to that."""

    gives_text: bool = False
    """Whether the output is a class's name."""

    gives_probabilities: bool = False
    """Whether the graph shows the scores to be probabilities. Otherwise their values must."""

    lists_top_classes: bool = False
    """Whether the output lists the best classes in order, so that its first is the prediction."""

    def check_labels(self, labels: np.ndarray) -> None:
        """Refuse label values that the model could never predict."""
        labels = labels[~self._is_ignored(labels)]
        if self.gives_text:
            self.mapping.to_names(labels)
        elif self.class_count and self.class_count > 1:
            check_class_range(self.mapping.to_numbers(labels), self.class_count, ignorable=True)

    def read(self, predictions: Predictions) -> ClassReadings:
        """Return the true and the predicted classes, for each reading that the chunk allows."""
        cells, map_classes = unpack_class_maps(predictions.outputs[self.output])
        labels = predictions.required_labels()
        if map_classes and not self.mapping.classes:
            reader = replace(self, mapping=ClassMapping(map_classes))
            return reader._read_rows(np.asarray(cells), labels)

        outputs = stack_rows(cells)
        if outputs is not None and not self.per_position:
            outputs = squeeze_rows(outputs[:, 0] if self.lists_top_classes else outputs)
            # A vector of integers is a class for each token, unless the row has just one label.
            holds_scores = outputs.dtype.kind == "f" or np.size(labels[0]) == 1
            if outputs.ndim == 1 or (outputs.ndim == 2 and holds_scores):
                return self._read_rows(outputs, labels)
        return dict(self._read_positions(cells, predictions))

    # A class, or several, for each row.

    def _read_rows(self, outputs: np.ndarray, label_cells: Rows) -> ClassReadings:
        check_no_nan(outputs)
        labels = stack_rows(label_cells)
        if labels is not None:
            labels = squeeze_rows(labels)
        readings: ClassReadings = {}
        if labels is not None and labels.ndim == 1 and not self.multi_label:
            rows = np.arange(len(labels), dtype=np.int32)
            readings |= self._single_label(rows, outputs, labels)
            # Lists of one class may be multi-label lists that happen to be short. Scalars cannot.
            if np.ndim(label_cells[0]) == 0:
                return readings
        if outputs.ndim == 2:
            vectors = None if self.lists_classes else labels
            readings |= self._vector_labels(outputs.astype(np.float64), vectors, label_cells)
        if not readings:
            raise UserError(
                f"a label has shape {list(np.shape(label_cells[0]))} and the output "
                f"{self.output!r} {list(outputs.shape[1:])}. Expected a class's number or name, a "
                "one-hot vector or a 0 or 1 for each class, or a list of classes."
            )
        return readings

    def _vector_labels(
        self, scores: np.ndarray, labels: np.ndarray | None, label_cells: Rows
    ) -> ClassReadings:
        """Read the labels as one-hot, as a 0 or 1 for each class, and as a list of classes."""
        readings: ClassReadings = {}
        truth_by_form = {}
        if labels is not None and labels.shape == scores.shape and not is_text(labels):
            if not self.multi_label and ((labels != 0).sum(1) == 1).all():
                readings |= self._one_hot(scores, labels)
            if np.isin(labels, (0, 1)).all():
                truth_by_form["indicators"] = labels == 1
        # More than two zeros and ones would repeat a class, so they cannot also be a list.
        if "indicators" not in truth_by_form or scores.shape[1] <= 2:
            listed = indicators_from_lists(
                label_cells, self.mapping, scores.shape[1], self.absent_labels
            )
            if listed is not None:
                truth_by_form["lists"] = listed
        for form, truth in truth_by_form.items():
            for scale, threshold in thresholds(scores):
                readings[MULTI_LABEL, form, *scale] = MultiLabelPredictions(
                    truth, scores > threshold, scores, are_logits=threshold == 0
                )
        return readings

    def _one_hot(self, scores: np.ndarray, labels: np.ndarray) -> _SingleLabelReadings:
        """Read one-hot labels. They are in the model's order, so none is mapped or ignored."""
        reader = replace(self, mapping=ClassMapping(), ignore=())
        rows = np.arange(len(labels), dtype=np.int32)
        readings = reader._single_label(rows, scores, (labels != 0).argmax(1))
        return {("one-hot", *reading): classes for reading, classes in readings.items()}

    # A class for each token or pixel.

    def _read_positions(self, cells: Rows, predictions: Predictions) -> _SingleLabelReadings:
        aligned = [
            self._align(np.asarray(cell), predictions, row) for row, cell in enumerate(cells)
        ]
        if any(row.is_map for row in aligned):
            return self._read_pixels(aligned)
        return self._read_tokens(aligned)

    def _read_tokens(self, aligned: Sequence[AlignedRow]) -> _SingleLabelReadings:
        rows, labels = flatten_labels([row.labels for row in aligned])
        readings = self._single_label(
            rows, np.concatenate([row.outputs for row in aligned]), labels
        )
        unread = np.concatenate([row.unread_flags() for row in aligned])[~self._is_ignored(labels)]
        if not unread.any():
            return readings
        answer = unread_answer(self.mapping, self.gives_text)
        return {
            reading: classes.with_unread(unread, answer) for reading, classes in readings.items()
        }

    def _align(self, output: np.ndarray, predictions: Predictions, row: int) -> AlignedRow:
        check_no_nan(output)
        label = label_array(predictions.required_labels()[row])
        is_map = label.ndim > 1
        if is_map:
            aligned = align_pixels(output, label, self.resize, predictions.pixel_mask(row))
        else:
            aligned = align_tokens(output, label, predictions, self.output, row)
        if aligned is not None:
            return aligned
        message = (
            f"a row's output {self.output!r} has shape {list(output.shape)} and its label "
            f"{list(label.shape)}, expected one label for each row, token or pixel."
        )
        if is_map and not self.resize:
            message += (
                " If the output covers the whole label at another size, pass --set resize=true."
            )
        raise UserError(message)

    def _read_pixels(self, aligned: Sequence[AlignedRow]) -> _SingleLabelReadings:
        """Pixels are many, so each row's are first reduced to counts of equal ones."""
        counted = [count_pixels(pixels) for pixels in aligned]
        class_count = aligned[0].class_count or len(self.mapping.classes or ())
        void = (0, VOID_PIXEL) if self.reduces_labels else ()
        first = int(self.reduces_labels)
        is_settled = (
            class_count or self.mapping.match_numbers or VOID_PIXEL in (*void, *self.ignore)
        )
        if not is_settled:
            check_no_void_class(counted)

        reader = replace(self, ignore=())
        readings_by_row = []
        counts_by_row = []
        for row, (outputs, labels, counts) in enumerate(counted):
            kept = ~self._is_ignored(labels) & ~is_among(labels, void)
            if class_count:
                numbers = self.mapping.to_numbers(labels[kept])
                check_class_range(numbers, class_count, ignorable=True, first=first)
            rows = np.full(kept.sum(), row, np.int32)
            readings_by_row.append(reader._single_label(rows, outputs[kept], labels[kept] - first))
            counts_by_row.append(counts[kept])

        readings = {}
        for reading in readings_by_row[0]:
            if all(reading in row_readings for row_readings in readings_by_row):
                pieces = [row_readings[reading] for row_readings in readings_by_row]
                readings[reading] = SingleLabelPredictions(
                    np.concatenate([piece.rows for piece in pieces]),
                    np.concatenate([piece.truth for piece in pieces]),
                    np.concatenate([piece.predicted for piece in pieces]),
                    np.concatenate(counts_by_row),
                    class_count=aligned[0].class_count,
                )
        return readings

    # One label at each position, whatever a position is.

    def _single_label(
        self, rows: np.ndarray, outputs: np.ndarray, labels: np.ndarray
    ) -> _SingleLabelReadings:
        """Pair each label with its output: a name, a number, a score per class, or one score."""
        ignored = self._is_ignored(labels)
        if ignored.any():
            rows, outputs, labels = rows[~ignored], outputs[~ignored], labels[~ignored]
        counts = np.ones(len(rows), np.int64)
        if is_text(outputs):
            names = self.mapping.to_names(labels).astype(object)
            return {(): SingleLabelPredictions(rows, names, outputs.astype(object), counts)}

        truth = self.mapping.to_numbers(labels)
        if outputs.ndim == 2:
            class_count = outputs.shape[1]
            check_class_range(truth, class_count, ignorable=True)
            as_logits = SingleLabelPredictions(
                rows, truth, outputs.argmax(1), counts, outputs, class_count
            )
            as_probabilities = replace(as_logits, are_logits=False)
            if self.gives_probabilities:
                return {(): as_probabilities}
            if are_probabilities(outputs):
                return {("normalised",): as_probabilities, (): as_logits}
            return {(): as_logits}
        if outputs.dtype.kind != "f":
            return {(): SingleLabelPredictions(rows, truth, outputs.astype(np.int64), counts)}
        return _single_score(rows, truth, outputs.astype(np.float64), counts)

    def _is_ignored(self, labels: np.ndarray) -> np.ndarray:
        return is_among(labels, (*self.ignore, *self.absent_labels))


def _single_score(
    rows: np.ndarray, truth: np.ndarray, scores: np.ndarray, counts: np.ndarray
) -> _SingleLabelReadings:
    """Read one score at each position as that of class 1. The other class is 0 or -1."""
    invalid = truth[abs(truth) > 1]
    if invalid.size:
        raise UserError(
            f"a label is {invalid[0]}, expected 0 or 1, as the output is a single score."
        )
    truth = np.maximum(truth, 0)
    readings = {}
    for reading, threshold in thresholds(scores):
        predicted = (scores > threshold).astype(np.int64)
        readings[reading] = SingleLabelPredictions(
            rows, truth, predicted, counts, scores, class_count=2, are_logits=threshold == 0
        )
    return readings
