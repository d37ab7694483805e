"""Refuse the models that no cascade can be built from, and the cascades that are built already."""

from collections.abc import Sequence

from ndspark.compress.evaluate.answers import ClassScores
from ndspark.compress.evaluate.judged_output import JudgedOutput
from ndspark.compress.evaluate.measures.base import Measure
from ndspark.compress.evaluate.measures.classes import ClassRegret, LabelRegret
from ndspark.compress.options import CompressionOptions
from ndspark.ml.graph.composing.cascading import row_layout
from ndspark.ml.graph.model import cascades
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.hub.card import Card
from ndspark.ml.tasks import Task
from ndspark.ml.tasks.inference import UnknownTask
from ndspark.spark_ext.errors import UserError


def check_model(model: LinkedModel, options: CompressionOptions) -> None:
    """Refuse what the graph and the card show, which needs no rows."""
    if cascades.is_cascade(model.model.graph):
        raise UserError(
            "the model is a cascade, whose threshold holds only for its two models as they are. "
            "Compress the original again, with a larger max_drop."
        )
    if not options.cascade:
        return
    card = Card.of(model.model)
    if card and card.task and not card.task.answers_each_row:
        raise UserError(
            f"cascade is for classifiers, and this model's task is {_task_name(card.task)!r}. "
            "Leave out cascade."
        )
    row_layout(model.outline(Weights()))


def class_scores(judged: JudgedOutput | None, measures: Sequence[Measure]) -> list[ClassScores]:
    """Return the outputs that show how sure the model is of a row, or refuse the model."""
    if judged is None or not judged.task.answers_each_row:
        name = _task_name(judged.task if judged else UnknownTask())
        raise UserError(
            f"cascade is for classifiers, and by its outputs this model's task is {name!r}. If it "
            "is a classifier, give class numbers as label, or first run "
            "`ndspark export MODEL --task classify`."
        )
    found = [
        ClassScores(one.output, isinstance(one, LabelRegret), one.holds_probabilities)
        for one in measures
        if isinstance(one, ClassRegret) and one.background is None
    ]
    if not found or not judged.has_agreement:
        raise UserError(
            "a cascade needs each row's class scores, to tell how sure the model is, and "
            f"{judged.name!r} does not have them. Export the model with its logits as an output."
        )
    return found


def _task_name(task: Task) -> str:
    """Name a task. A model that gives a score has a classifier's name in its card."""
    return "regression" if task.agrees_on_values else task.name
