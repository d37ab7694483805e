"""Tasks: what a model's outputs mean. Each has one module, and no other code interprets outputs.

To add a task, subclass `Task` in a new module and list it in `TASKS`. Exporting, scoring,
evaluation, compression and distillation then ask it whatever they need to know.

A model's card names its task. For a model with no card, `inference.infer_task` works one out.
"""

from ndspark.ml.tasks.base import Task
from ndspark.ml.tasks.detection import Detection
from ndspark.ml.tasks.embedding import Embedding
from ndspark.ml.tasks.language import LanguageModelling
from ndspark.ml.tasks.multi_label import MultiLabelClassification
from ndspark.ml.tasks.regression import Regression, SigmoidRegression
from ndspark.ml.tasks.segmentation import Segmentation
from ndspark.ml.tasks.single_label import SingleLabelClassification
from ndspark.ml.tasks.tokens import TokenClassification
from ndspark.spark_ext.errors import unknown

TASKS: list[Task] = [
    SingleLabelClassification(),
    MultiLabelClassification(),
    Regression(),
    SigmoidRegression(),
    TokenClassification(),
    Segmentation(),
    Embedding(),
    LanguageModelling(),
    Detection(),
]


def names() -> list[str]:
    """Return the names that `--task` takes."""
    return list(dict.fromkeys(task.name for task in TASKS))


def problems() -> list[str]:
    """Return the values that a card's `problem` may have."""
    return list(dict.fromkeys(task.problem for task in TASKS))


def find(name: str, problem: str = Task.problem) -> Task:
    """Return the task of this name. Where several share the name, `problem` chooses among them."""
    named = [task for task in TASKS if task.name == name]
    if not named:
        raise unknown("task", name, names())
    return next((task for task in named if task.problem == problem), named[0])
