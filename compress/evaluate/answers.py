"""A classifier's answers for each row, which are kept so that a cascade can mix two models'."""

from typing import NamedTuple

from ndspark.ml.metrics.predictions import Predictions


class ClassScores(NamedTuple):
    """An output that scores the classes of a whole row."""

    name: str
    is_yes_or_no: bool  # Each score is a label of its own, and the scores do not compete.
    holds_probabilities: bool


class ChunkAnswers(NamedTuple):
    """What the reference and a model answer for one chunk of rows."""

    place: int  # of the chunk in its sample
    reference: Predictions
    model: Predictions
