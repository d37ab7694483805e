"""Give every output of the reference the measures that suit it, from a few rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.evaluate.judged_output import JudgedOutput
from ndspark.compress.evaluate.measures.base import Measure
from ndspark.compress.evaluate.measures.classes import (
    ChangedAnswers,
    ClassRegret,
    LabelRegret,
    PerplexityRise,
)
from ndspark.compress.evaluate.measures.objects import ObjectRegret, UnmatchedEntries
from ndspark.compress.evaluate.measures.values import CosineDistance, UnexplainedVariance
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.probing import Shape
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.tasks import Task, probabilities
from ndspark.ml.tasks.inference import UnknownTask, infer_task

# The points of variance that an output may lose. They are an error of a tenth of its deviation, and
# of a twentieth for a picture, where a tenth would be plain to see.
_VALUE_POINTS, _PICTURE_POINTS = 1.0, 0.25
# A long vector is of scores or features. It may lose what an embedding does at a cosine of 0.99.
_LONG_VECTOR, _LONG_VECTOR_POINTS = 100, 2.0
# Logits that only seem to choose one class may be a yes or no each, so all must roughly hold.
_GUESSED_LOGIT_POINTS = 4.0
_MOST_GRADES = 16  # Rounded numbers with so few different values are judged as classes.


@dataclass(frozen=True)
class MeasureChooser:
    """What is known of the reference's outputs."""

    model: ModelInfo
    answers: list[tuple[Tensors, Batch]]  # its outputs for each of the first batches
    judged: JudgedOutput | None
    task_is_known: bool  # The card or the labels gave the judged output's task.
    selected: Collection[str]  # the outputs whose entries are chosen or sorted by value
    rounded: Collection[str]  # the integer outputs that are cast from floats
    probed_shapes: Sequence[Mapping[str, Shape]]

    def measures(self) -> list[Measure]:
        """Return the measures of all outputs. The judged output's come first."""
        first = self.answers[0][0]
        measures: list[Measure] = []
        if self._finds_boxes():
            measures.append(ObjectRegret("boxes", "labels" in first).fitted(self.answers))
        taken = [name for measure in measures for name in measure.outputs]
        names = sorted(first, key=lambda name: not self._is_judged(name))
        for name in names:
            if name not in taken:
                measures += self._of_output(name, first[name])
        return measures

    def _is_judged(self, name: str) -> bool:
        return self.judged is not None and self.judged.name == name

    def _finds_boxes(self) -> bool:
        """Say whether the outputs have a box, a score and perhaps a label for each object."""
        tensors, batch = self.answers[0]
        boxes, scores = tensors.get("boxes"), tensors.get("scores")
        if boxes is None or scores is None:
            return False
        has_rows = len(batch.mask) == 1 or scores.shape[:-1] == (len(batch.mask),)
        has_one_label = np.shape(tensors.get("labels", scores)) == scores.shape
        return has_rows and has_one_label and boxes.shape == (*scores.shape, 4)

    def _of_output(self, name: str, values: np.ndarray) -> list[Measure]:
        is_float = values.dtype.kind == "f"
        if self.model.lists_top_classes(name):
            return [ChangedAnswers(name, best_first=True)]
        if name in self.selected and values.dtype.kind in "fiu":
            has_vectors = values.ndim > 1 and self._is_fixed(name, values.ndim - 1)
            has_vectors &= values.ndim > 2 or len(values) != len(self.answers[0][1].mask)
            return [UnmatchedEntries(name, has_vectors).fitted(self.answers)]
        if self._holds_quantities(name):
            return [self._plain_values(name, values)]
        if not is_float:
            return [] if self._repeats_scores(name) else [ChangedAnswers(name)]
        task, is_known = self._task_of(name)
        if task.causal and values.ndim > 1:
            return [PerplexityRise(name, -1, holds_probabilities=False)]
        if task.compares_text_pairs and values.ndim > 1 and values.shape[-1] > 1:
            return [CosineDistance(name)]
        seems_logits = isinstance(task, UnknownTask) and self.model.clues(name).holds_logits
        if task.answers_each_row or task.labels_each_position or seems_logits:
            regret = self._regret(name, values, task)
            if is_known or regret.holds_probabilities:
                return [regret]
            return [regret, self._variance(name, values, _GUESSED_LOGIT_POINTS, by_worst=False)]
        return [self._plain_values(name, values)]

    def _holds_quantities(self, name: str) -> bool:
        """Say whether an output's integers are amounts, as a picture's are, and not classes."""
        if name not in self.rounded:
            return False
        seen = np.concatenate([tensors[name].ravel() for tensors, _ in self.answers])
        return len(np.unique(seen)) > _MOST_GRADES

    def _plain_values(self, name: str, values: np.ndarray) -> Measure:
        if values.ndim > 3:
            return self._variance(name, values, _PICTURE_POINTS, by_worst=False)
        is_long_vector = values.ndim == 2 and values.shape[1] >= _LONG_VECTOR
        points = _LONG_VECTOR_POINTS if is_long_vector else _VALUE_POINTS
        return self._variance(name, values, points, by_worst=True)

    def _task_of(self, name: str) -> tuple[Task, bool]:
        """Return an output's task, and whether it is more than a guess."""
        if self.judged is not None and self._is_judged(name):
            return self.judged.task, self.task_is_known
        return infer_task([self.model.clues(name)]).task, False

    def _regret(self, name: str, values: np.ndarray, task: Task) -> ClassRegret:
        """Return the regret of one class among several, or else of each score's yes or no."""
        seen = [tensors[name] for tensors, _ in self.answers]
        axis = None
        if task.labels_each_position and values.ndim > 3:
            axis = 1
        elif values.ndim > 1:
            axis = _class_axis(values)
        if axis is None or values.shape[axis] == 1 or task.multi_label:
            in_unit_range = all(((one >= 0) & (one <= 1)).all() for one in seen)
            return LabelRegret(name, axis, in_unit_range).fitted(self.answers)
        sum_to_one = all(
            probabilities.are_probabilities(np.moveaxis(one, axis, -1)) for one in seen
        )
        return ClassRegret(name, axis, sum_to_one).fitted(self.answers)

    def _variance(self, name: str, values: np.ndarray, points: float, *, by_worst: bool) -> Measure:
        """Channels lie on the second axis or the last. If both are fixed, take the shorter."""
        axes = {_channel_axis(values.shape)} if values.ndim > 3 else {1, values.ndim - 1}
        fixed = [axis for axis in axes if 0 < axis < values.ndim and self._is_fixed(name, axis)]
        axis = min(fixed, key=lambda axis: values.shape[axis], default=None)
        return UnexplainedVariance(name, axis, points, by_worst).fitted(self.answers)

    def _is_fixed(self, name: str, axis: int) -> bool:
        """Say whether an axis has one size, whatever the inputs. An export need not declare it."""
        declared = self.model.output(name).port.shape or ()
        if axis < len(declared) and isinstance(declared[axis], int):
            return True
        shapes = [np.shape(tensors[name]) for tensors, _ in self.answers]
        shapes += [probe.get(name, ()) for probe in self.probed_shapes]
        return (
            len(self.probed_shapes) > 1 and len({shape[axis : axis + 1] for shape in shapes}) == 1
        )

    def _repeats_scores(self, name: str) -> bool:
        """Say whether an output is just the best class of another, whose scores say more."""
        for other in self.answers[0][0]:
            task, _ = self._task_of(other)
            has_classes = task.answers_each_row and not task.multi_label
            if has_classes and all(_is_argmax(one[name], one[other]) for one, _ in self.answers):
                return True
        return False


def _class_axis(scores: np.ndarray) -> int:
    """Return the axis along which the scores sum to one, or else the usual one for their shape."""
    usual = _channel_axis(scores.shape) if scores.ndim > 3 else scores.ndim - 1
    for axis in (usual, 1, scores.ndim - 1):
        if probabilities.are_probabilities(np.moveaxis(scores, axis, -1)):
            return axis
    return usual


def _channel_axis(shape: Sequence[int]) -> int:
    """A map of pixels has its channels first, unless its last axis is far the shortest."""
    return len(shape) - 1 if 2 * shape[-1] <= min(shape[1:-1]) else 1


def _is_argmax(classes: np.ndarray, scores: np.ndarray) -> bool:
    if scores.dtype.kind != "f" or scores.ndim != 2:
        return False
    return np.array_equal(classes.ravel(), scores.argmax(-1))


def with_noise(
    measures: Sequence[Measure], answers: list[tuple[Tensors, Batch]], again: Sequence[Tensors]
) -> list[Measure]:
    """Note in each measure what the reference loses against a second run of the same batches."""
    noisy = []
    for measure in measures:
        sums = [
            measure.observe(tensors, second, batch)
            for (tensors, batch), second in zip(answers, again, strict=True)
        ]
        noisy.append(replace(measure, noise=measure.loss(np.sum(sums, axis=0)).points))
    return noisy
