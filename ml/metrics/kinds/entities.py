"""The F1 of named entities, where an entity is right only if its type and both its ends are."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ndspark.ml.metrics.bound_metric import MeanMetric
from ndspark.ml.metrics.contributions import Contributions
from ndspark.ml.metrics.kinds.classification import SingleLabelMetric
from ndspark.ml.metrics.reading.class_predictions import NO_ANSWER, ClassPredictions
from ndspark.spark_ext.errors import UserError


def tagged_entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield each entity's type, start and end, reading IOB or IOBES tags as conlleval does.

    A tag such as B-PER has a prefix and a type. The prefix says that the token Begins an entity, is
    Inside one, Ends one, is a Single one, or is Outside all.
    """
    start: int | None = None  # This is where the current entity began, if there is one.
    entity_type = ""
    previous_tag_ended_it = False
    for index, tag in enumerate([*tags, "O"]):
        prefix, tag_type = tag[:1], tag[2:]
        continues = not previous_tag_ended_it and prefix not in "OBS" and tag_type == entity_type
        if start is not None and not continues:
            yield entity_type, start, index
            start = None
        if start is None and prefix != "O":
            start = index
            entity_type = tag_type
        previous_tag_ended_it = prefix in "ES"


class EntityF1(SingleLabelMetric, MeanMetric):
    """The micro F1: `2 * correct / (true + predicted)`, counting the entities of all rows.

    That is a ratio of two sums over the rows, which is what `MeanMetric` computes.
    """

    display_name = "entity_f1"
    undefined = "entity_f1 found no entity in the labels or in the model's answers."

    def contributions(self, classes: ClassPredictions, row_count: int) -> Contributions:
        true_tags = self._tags(classes.truth)
        predicted_tags = self._tags(classes.predicted)
        # The tokens of all rows are listed end to end, in the order of the rows.
        row_ends = np.cumsum(np.bincount(classes.rows, minlength=row_count)).tolist()
        numerators, denominators = [], []
        for start, end in itertools.pairwise([0, *row_ends]):
            true = set(tagged_entities(true_tags[start:end]))
            predicted = set(tagged_entities(predicted_tags[start:end]))
            numerators.append(2 * len(true & predicted))
            denominators.append(len(true) + len(predicted))
        return Contributions.one_per_row(numerators, denominators)

    def _tags(self, class_numbers: np.ndarray) -> list[str]:
        """Return the name of each token's class, looking each class up only once."""
        distinct, inverse = np.unique(class_numbers, return_inverse=True)
        distinct_tags = [self._tag(number) for number in distinct.tolist()]
        return [distinct_tags[index] for index in inverse.tolist()]

    def _tag(self, number: Any) -> str:
        tag = "O" if number == NO_ANSWER else self.reader.mapping.class_name(number)
        if tag != "O" and not (tag[:1] in "BIES" and tag[1:2] in "-_"):
            raise UserError(
                f"entity_f1 needs tags such as O, B-PER and I-PER, but a class is {tag!r}. "
                "Name the model's classes in order, with --set classes=O,B-PER,I-PER."
            )
        return tag
