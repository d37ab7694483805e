"""The F1 of named entities, where an entity is right only if its type and both its ends are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndspark.ml.metrics.bound_metric import MeanMetric
from ndspark.ml.metrics.contributions import Contributions
from ndspark.ml.metrics.kinds.classification import SingleLabelMetric
from ndspark.ml.metrics.reading.class_predictions import NO_ANSWER, ClassPredictions
from ndspark.ml.tasks.entities import OUTSIDE, find_entities, is_tag, read_tags
from ndspark.spark_ext.errors import UserError

Entities = set[tuple[int, str, int, int]]  # Each has its row, its type, its start and its end.


def tagged_entities(names: Sequence[str], classes: np.ndarray, rows: np.ndarray) -> Entities:
    """Return the entities of all rows' words, from each word's row and index among `names`."""
    tags = read_tags(names)
    starts, ends = find_entities(tags, classes, rows)
    types = [tags[number].type for number in classes[starts].tolist()]
    return set(zip(rows[starts].tolist(), types, starts.tolist(), ends.tolist(), strict=True))


def f1_terms(expected: Entities, found: Entities, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return for each row twice the entities that both sets have, and the sum of their counts."""

    def by_row(entities: Entities) -> np.ndarray:
        return np.bincount(np.array([row for row, *_ in entities], int), minlength=row_count)

    return 2 * by_row(expected & found), by_row(expected) + by_row(found)


class EntityF1(SingleLabelMetric, MeanMetric):
    """The micro F1: `2 * correct / (true + predicted)`, counting the entities of all rows.

    That is a ratio of two sums over the rows, which is what `MeanMetric` computes.
    """

    display_name = "entity_f1"
    undefined = "entity_f1 found no entity in the labels or in the model's answers."

    def contributions(self, classes: ClassPredictions, row_count: int) -> Contributions:
        # The words of all rows are listed end to end, in the order of the rows.
        true = self._entities(classes.truth, classes.rows)
        predicted = self._entities(classes.predicted, classes.rows)
        return Contributions.one_per_row(*f1_terms(true, predicted, row_count))

    def _entities(self, class_numbers: np.ndarray, rows: np.ndarray) -> Entities:
        distinct, indices = np.unique(class_numbers, return_inverse=True)
        return tagged_entities([self._tag(number) for number in distinct.tolist()], indices, rows)

    def _tag(self, number: Any) -> str:
        tag = OUTSIDE if number == NO_ANSWER else self.reader.mapping.class_name(number)
        if not is_tag(tag):
            raise UserError(
                f"entity_f1 needs tags such as O, B-PER and I-PER, but a class is {tag!r}. "
                "Name the model's classes in order, with --set classes=O,B-PER,I-PER."
            )
        return tag
