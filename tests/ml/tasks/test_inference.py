"""The task of a model with no card."""

import numpy as np
import pytest

from ndspark.ml import tasks
from ndspark.ml.tasks.inference import OutputClues, UnknownTask, infer_task
from ndspark.spark_ext.errors import UserError

SCORES = np.random.default_rng(0).normal(size=(20, 4))


@pytest.mark.parametrize(
    ("clues", "expected"),
    [
        (OutputClues("y", 4, holds_logits=True), tasks.SingleLabelClassification),
        (OutputClues("y", 1, is_integer=True), tasks.SingleLabelClassification),
        (OutputClues("y", 4, from_sigmoid=True), tasks.MultiLabelClassification),
        (OutputClues("text_embeds", 4), tasks.Embedding),
        (OutputClues("y", 4, is_normalised=True), tasks.Embedding),
        (OutputClues("y", 1), tasks.Regression),
        (OutputClues("y", 1, from_sigmoid=True), UnknownTask),
        (OutputClues("y", 4), UnknownTask),
        (OutputClues("logits", None, holds_logits=True), UnknownTask),
    ],
)
def test_without_labels_the_graph_decides(clues, expected):
    assert type(infer_task([clues]).task) is expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (SCORES.argmax(1), tasks.SingleLabelClassification),
        (np.eye(4)[SCORES.argmax(1)], tasks.SingleLabelClassification),
        ((SCORES > 0).astype(int), tasks.MultiLabelClassification),
        (SCORES + 0.5, tasks.Regression),
    ],
)
def test_labels_choose_the_task_and_the_output_that_answers_them(labels, expected):
    outputs = [
        OutputClues(name, 4, from_sigmoid=True, values=values, labels=labels)
        for name, values in (("other", -SCORES), ("right", SCORES))
    ]
    task, output = infer_task(outputs)
    assert (type(task), output) == (expected, "right")


def test_a_whole_texts_embedding_is_preferred_to_its_tokens():
    outputs = [OutputClues("token_embeddings"), OutputClues("sentence_embedding", 8)]
    assert infer_task(outputs).output == "sentence_embedding"


def test_boxes_and_scores_are_a_detectors():
    assert infer_task([OutputClues("boxes"), OutputClues("scores")]).task.finds_boxes


def test_labels_that_no_output_answers_are_refused():
    with pytest.raises(UserError, match=r"a label has shape \[3\]"):
        infer_task([OutputClues("y", 4, values=SCORES, labels=SCORES[:, :3])])
