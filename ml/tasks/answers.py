"""What a task is given to turn a model's outputs into answers, and how it builds their columns."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.tasks import probabilities
from ndspark.ml.tasks.probabilities import Scale
from ndspark.spark_ext.errors import UserError

DEFAULT_THRESHOLD = 0.5


class AnswerColumn(NamedTuple):
    """One column of a task's answer."""

    name: str
    data_type: T.DataType
    by_default: bool = True  # If it is false, the column is added only when it is named.
    uses_threshold: bool = False


@dataclass(frozen=True)
class AnswerSetup:
    """How to read one model's outputs. It comes from the graph and the card, and never from values.

    So a row gets the same answer whichever rows it shares a chunk with.
    """

    output: str
    """The output that the answer is read from. A user may have renamed it from the task's name."""

    classes: Sequence[str] | None = None
    """The name of each class, if the card has them."""

    scale: Scale = Scale.UNKNOWN
    """Whether the graph has already turned the output into probabilities."""

    width: int | None = None
    """How many values the output has for each row, if that never changes."""

    is_decided: bool = False
    """Whether the graph itself decides, so that the output is a class's number or a yes or no."""

    gives_class_numbers: bool = False
    """Whether it decides by an ArgMax, and not with a yes or no for each class."""

    threshold: float = DEFAULT_THRESHOLD
    """The probability that a label or an object must pass."""

    def class_names(self, numbers: np.ndarray, unknown: np.ndarray | None = None) -> pa.Array:
        """Return each class's name, or else its number as text. It is null where `unknown`."""
        indices = pa.array(numbers, pa.int64(), mask=unknown)
        if ((numbers >= 0) & (numbers < len(self._names))).all():
            return self._names.take(indices)
        distinct, places = np.unique(numbers, return_inverse=True)
        names = [class_name(number, self.classes) for number in distinct.tolist()]
        return pa.array(names, pa.string()).take(pa.array(places, mask=unknown))

    @functools.cached_property
    def _names(self) -> pa.Array:
        return pa.array(map(str, self.classes or ()), pa.string())


class ChunkOutputs(NamedTuple):
    """What a model gave for one or more rows. None of them was null or failed."""

    outputs: Mapping[str, Any]  # Each has an entry for each row: a stacked array, or else a list.
    facts: Sequence[Any] = ()  # These are each row's `RowFacts`, from `ml.feeding`.


def class_name(number: int, class_names: Sequence[str] | None) -> str:
    """Return a class's name, or its number as text if it has none."""
    if class_names and 0 <= number < len(class_names):
        return str(class_names[number])
    return str(number)


def best_class(scores: np.ndarray, setup: AnswerSetup) -> tuple[pa.Array, pa.Array]:
    """Return the name and the probability of each row's likeliest class, or nulls for a NaN.

    A single score is that of class 1, out of two.
    """
    if scores.shape[1] == 1:
        yes = probabilities.of_labels(scores, setup.scale)
        shares = np.hstack([1 - yes, yes])
        if setup.classes and len(setup.classes) == 1:
            setup = replace(setup, classes=(f"not {setup.classes[0]}", setup.classes[0]))
    else:
        shares = probabilities.of_classes(scores, setup.scale)
    confidences = shares.max(axis=1)
    unknown = np.isnan(confidences)
    return setup.class_names(shares.argmax(axis=1), unknown), pa.array(confidences, mask=unknown)


def as_matrix(chunk: ChunkOutputs, output: str) -> np.ndarray:
    """Return an output as `(rows, values)`, or refuse one whose rows differ in size."""
    rows = chunk.outputs[output]
    if isinstance(rows, np.ndarray):
        return rows.reshape(len(rows), -1)
    if len(sizes := {np.size(row) for row in rows}) > 1:
        raise UserError(
            f"the output {output!r} has {min(sizes)} values for one row and {max(sizes)} for "
            f"another, so no answer can be read from it. Take it as it is, with --output {output} "
            f"or outputs=[{output!r}]."
        )
    return np.stack([np.ravel(row) for row in rows])


def as_lists(items: pa.Array, counts: Any, unknown: np.ndarray | None = None) -> pa.Array:
    """Split the items of all rows into a list for each row, which is null where `unknown`."""
    offsets = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=offsets[1:])
    mask = None if unknown is None else pa.array(unknown)
    return pa.ListArray.from_arrays(offsets, items, mask=mask)
