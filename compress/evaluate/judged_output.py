"""Choose the output that a report's figures are of, and learn its task, from a few rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndspark.compress.graph.network import Tensors
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.tasks import Embedding, Task
from ndspark.ml.tasks.inference import InferredTask, OutputClues, infer_task
from ndspark.spark_ext.errors import UserError


@dataclass(frozen=True)
class JudgedOutput:
    """An output of the model, with the task that says what it means."""

    name: str
    task: Task
    from_labels: bool  # The labels chose it, and showed its task.
    is_vector: bool  # A row has one vector or one value, and not one for each token or pixel.
    holds_scores: bool  # It has floats, and not the class itself.
    best_first: bool  # It lists the top classes, so its first is the answer.

    @property
    def has_agreement(self) -> bool:
        """Whether each row has one answer, such as a class, so that changes can be counted."""
        return self.task.answers_each_row and self.is_vector

    @property
    def agrees_by_search(self) -> bool:
        """Whether each row has one embedding, so that rows can be searched."""
        return self.task.agrees_by_search and self.is_vector and self.holds_scores

    @property
    def agrees_on_values(self) -> bool:
        """Whether each row has a few numbers that are its answer, such as a reranker's score."""
        return self.task.agrees_on_values and self.is_vector


def sample_clues(
    model: ModelInfo, batches: Sequence[Batch], results: Sequence[Tensors], logits: Collection[str]
) -> list[tuple[OutputClues, np.ndarray]]:
    """Describe each output that has numbers for every row, and say which rows its values are of.

    `results` are the outputs for each batch. `logits` names those that are logits, or a softmax of
    logits. A batch may end in filler rows, and `batch.real` selects the others.
    """
    described = []
    for name, first in results[0].items():
        is_numeric = isinstance(first, np.ndarray) and first.dtype.kind in "fiub"
        if not is_numeric or first.shape[:1] != (len(batches[0].mask),) or not first.size:
            continue
        same_shape = [
            (result[name][batch.real], batch.rows)
            for result, batch in zip(results, batches, strict=True)
            if result[name].shape[1:] == first.shape[1:]
        ]
        values, rows = (np.concatenate(pieces) for pieces in zip(*same_shape, strict=True))
        if model.lists_top_classes(name):
            values = values[:, 0]
        width = values[0].size
        is_vector = all(size == 1 for size in values.shape[2:])
        clues = replace(
            model.clues(name),
            width=width if is_vector else None,
            is_integer=values.dtype.kind != "f",
            holds_logits=name in logits,
            values=values,
        )
        described.append((clues, rows))
    return described


def choose_judged_output(
    model: ModelInfo,
    described: Sequence[tuple[OutputClues, np.ndarray]],
    card_task: Task | None,
    labels: Rows | None,
    *,
    has_metric: bool,
) -> JudgedOutput | None:
    """Return the output that the card names, or else the one that the labels or the graph suggest.

    `described` is from `sample_clues`. `has_metric` says that the user named a metric. There is no
    result if no output has numbers for every row.
    """
    outputs = {clues.name: clues for clues, _ in described}
    by_labels = None
    if card_task is None and labels is not None:
        by_labels = _task_shown_by_labels(described, labels, has_metric=has_metric)

    if card_task is not None and card_task.outputs[0] in outputs:
        task, name = InferredTask(card_task, card_task.outputs[0])
    elif by_labels is not None:
        task, name = by_labels
    else:
        inferred_task, name = infer_task(list(outputs.values()))
        task = card_task or inferred_task
    if name is None:
        return None
    clues = outputs[name]
    return JudgedOutput(
        name,
        task,
        from_labels=by_labels is not None,
        is_vector=clues.width is not None,
        holds_scores=not clues.is_integer,
        best_first=model.lists_top_classes(name),
    )


def as_embedding(
    judged: JudgedOutput | None,
    described: Sequence[tuple[OutputClues, np.ndarray]],
    card_task: Task | None,
) -> JudgedOutput:
    """Return the output that a corpus is searched by. With no card, any vector of floats does."""
    if judged is not None and judged.agrees_by_search:
        return judged
    vectors = [one.name for one, _ in described if (one.width or 0) > 1 and not one.is_integer]
    if card_task is not None and not card_task.agrees_by_search:
        found = f"this model's task is {card_task.name!r}"
    elif not vectors:
        found = "no output of this model is one vector for each row"
    else:
        return JudgedOutput(
            vectors[0], Embedding(), False, is_vector=True, holds_scores=True, best_first=False
        )
    raise UserError(
        f"a corpus is searched by an embedder, and {found}. For a reranker, give each query's "
        "candidates as the rows of data, with query_key."
    )


def _task_shown_by_labels(
    described: Sequence[tuple[OutputClues, np.ndarray]], labels: Rows, *, has_metric: bool
) -> InferredTask | None:
    """Return the task and the output that answer the labels."""
    if not has_metric:
        return _infer_from_labels(described, labels)
    # The user's metric may take labels that suit no task, so they only serve to find classes.
    try:
        inferred = _infer_from_labels(described, labels)
    except UserError:
        return None
    return inferred if inferred.task.answers_each_row else None


def _infer_from_labels(
    described: Sequence[tuple[OutputClues, np.ndarray]], labels: Rows
) -> InferredTask:
    if not described:
        raise UserError("no output of the model has a row for each label. Leave out label.")
    if any(map(_is_annotations, labels)):
        return infer_task([clues for clues, _ in described], labelled=True, finds_boxes=True)
    cells = [np.asarray(cell) for cell in labels]
    if len({cell.shape for cell in cells}) > 1:
        raise UserError("the labels differ in shape, expected one a row.")
    stacked = np.stack(cells)
    return infer_task([replace(clues, labels=stacked[rows]) for clues, rows in described])


def _is_annotations(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], Mapping)
