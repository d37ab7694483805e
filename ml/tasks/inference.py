"""Work out the task of a model that has no card, so that it can be judged or compressed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ndspark.ml.tasks import probabilities
from ndspark.ml.tasks.base import Task
from ndspark.ml.tasks.detection import Detection
from ndspark.ml.tasks.embedding import Embedding
from ndspark.ml.tasks.multi_label import MultiLabelClassification
from ndspark.ml.tasks.regression import Regression
from ndspark.ml.tasks.single_label import SingleLabelClassification
from ndspark.spark_ext.errors import UserError


class UnknownTask(Task):
    """Nothing shows what the outputs mean. A metric that needs classes reads them as classes."""

    name = "unknown"


@dataclass(frozen=True)
class OutputClues:
    """What is known of one of a model's outputs. Without `values`, only the graph was read."""

    name: str
    width: int | None = None  # how many values a row has, if they are a single vector
    is_integer: bool = False
    holds_logits: bool = False  # It is named like logits, or comes from a final softmax.
    from_sigmoid: bool = False
    is_normalised: bool = False  # The graph's last step scales it to a length of 1.
    values: np.ndarray | None = None  # its values for a few rows
    labels: np.ndarray | None = None  # the labels of those rows


class InferredTask(NamedTuple):
    """A task, and the output that does it. There is no such output if none was offered."""

    task: Task
    output: str | None


def infer_task(
    outputs: Sequence[OutputClues], *, labelled: bool = False, finds_boxes: bool = False
) -> InferredTask:
    """Choose the output that best answers the labels, or without labels the first with classes.

    Failing that it is the first embedding of a whole row, and not of each token. `labelled` says
    that there are labels, even if the clues do not hold them. `finds_boxes` says that something
    other than the outputs, such as the labels' type, shows the model to be a detector.
    """
    names = [output.name for output in outputs]
    has_label_values = any(output.labels is not None for output in outputs)
    if finds_boxes or ({"boxes", "scores"} <= set(names) and not has_label_values):
        return InferredTask(Detection(), names[0] if names else None)
    if has_label_values:
        return _best_for_labels(outputs)
    choices = [InferredTask(_task_from_graph(output, labelled), output.name) for output in outputs]
    with_classes = [choice for choice in choices if choice.task.answers_each_row]
    widths = {output.name: output.width for output in outputs}
    searched = [one for one in choices if one.task.agrees_by_search and widths[str(one.output)]]
    return (with_classes or searched or choices or [InferredTask(UnknownTask(), None)])[0]


def task_from_labels(labels: Sequence[np.ndarray], width: int) -> Task | None:
    """Return the task that some rows' labels show by themselves, for an output of `width` scores.

    They can only show a multi-label task, by a row with no class or with several. A label is then
    a yes or no for each class, or a list of the row's classes.
    """
    if width < 2 or not labels or any(label.ndim != 1 for label in labels):
        return None
    if all(len(label) == width and label.dtype.kind in "fiub" for label in labels):
        stacked = np.stack(labels)
        is_multi_label = np.isin(stacked, (0, 1)).all() and (stacked.sum(axis=1) != 1).any()
    else:
        lists_classes = all(label.dtype.kind != "f" for label in labels if len(label))
        is_multi_label = lists_classes and any(len(label) != 1 for label in labels)
    return MultiLabelClassification() if is_multi_label else None


def _task_from_graph(output: OutputClues, labelled: bool) -> Task:
    has_several_scores = not output.is_integer and (output.width or 0) > 1
    if output.is_integer and output.width == 1:
        return SingleLabelClassification()
    if labelled:
        # Only the labels' values could tell. Sigmoids also serve to pick one class out of several.
        return UnknownTask()
    if has_several_scores and output.from_sigmoid:
        return MultiLabelClassification()
    if has_several_scores and output.holds_logits:
        return SingleLabelClassification()
    if ("embed" in output.name.lower() or output.is_normalised) and not output.is_integer:
        return Embedding()
    if output.width == 1 and not (output.holds_logits or output.from_sigmoid):
        return Regression()
    return UnknownTask()


def _best_for_labels(outputs: Sequence[OutputClues]) -> InferredTask:
    """Return the output with the least error, or explain why the first cannot answer the labels."""
    errors: dict[InferredTask, float] = {}
    refusals = []
    for output in outputs:
        assert output.values is not None and output.labels is not None
        try:
            task, error = _task_and_error(output, output.values, output.labels)
        except UserError as refusal:
            refusals.append(refusal)
        else:
            errors[InferredTask(task, output.name)] = error
    if not errors:
        raise refusals[0]
    return min(errors, key=errors.__getitem__)


def _task_and_error(
    output: OutputClues, values: np.ndarray, labels: np.ndarray
) -> tuple[Task, float]:
    """Return the task by which an output answers the labels, and the share that it gets wrong."""
    if labels.dtype.kind not in "fiub":
        raise UserError("the labels are text, expected class numbers from 0, or values.")
    scores, truth = values.reshape(len(values), -1), labels.reshape(len(labels), -1)
    width, label_width = scores.shape[1], truth.shape[1]
    is_one_vector = output.width is not None
    are_whole_numbers = bool((truth == np.round(truth.astype(float))).all())
    are_yes_or_no = label_width == width and bool(np.isin(truth, (0, 1)).all())
    are_one_hot = are_yes_or_no and bool((truth.sum(axis=1) == 1).all())

    if width == 1 and output.is_integer:
        return SingleLabelClassification(), _share_unequal(scores[:, 0], _classes(truth))
    if width == 1 and are_yes_or_no:
        return SingleLabelClassification(), _share_unequal(_says_yes(scores), truth)
    if is_one_vector and width > 1 and are_whole_numbers and (label_width == 1 or are_one_hot):
        if not 0 <= truth.min() <= truth.max() < width:
            # The table's names may yet map these to classes. If not, the metric refuses them.
            return SingleLabelClassification(), np.inf
        return SingleLabelClassification(), _share_unequal(scores.argmax(axis=1), _classes(truth))
    if is_one_vector and are_yes_or_no and not output.is_integer:
        return MultiLabelClassification(), _share_unequal(_says_yes(scores), truth)
    if label_width != width:
        raise UserError(
            f"a label has shape {list(labels.shape[1:])} and the model's output "
            f"{list(values.shape[1:])}, expected one class number for each row, or a value for "
            "each output. Name a metric that takes such labels, or leave label out."
        )
    squared_error = np.mean((scores - truth.astype(float)) ** 2)
    return Regression(), float(squared_error / (truth.var(dtype=float) or 1))


def _classes(truth: np.ndarray) -> np.ndarray:
    """Return each row's class, from its number or from a one-hot vector."""
    return truth[:, 0] if truth.shape[1] == 1 else truth.argmax(axis=1)


def _says_yes(scores: np.ndarray) -> np.ndarray:
    _, threshold = next(probabilities.thresholds(scores))
    return scores > threshold


def _share_unequal(answers: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean(answers != truth))
