"""Labels that are a list in each row: of its classes, or of a class for each token."""

from collections.abc import Sequence

import numpy as np

from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.arrays import is_among
from ndspark.ml.metrics.reading.class_mapping import ClassMapping, check_class_range


def flatten_labels(lists: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of each label, and all the labels end to end."""
    rows = np.repeat(np.arange(len(lists), dtype=np.int32), [len(labels) for labels in lists])
    non_empty = [labels for labels in lists if len(labels)]  # An empty list may have any dtype.
    return rows, np.concatenate(non_empty) if non_empty else np.zeros(0, int)


def indicators_from_lists(
    cells: Rows, mapping: ClassMapping, class_count: int, padding: Sequence[int]
) -> np.ndarray | None:
    """Return which classes each row lists, or None if these are no lists of classes."""
    lists = [np.atleast_1d(cell) for cell in cells]
    if any(cell.ndim > 1 for cell in lists):
        return None
    rows, labels = flatten_labels(lists)
    if labels.dtype.kind == "f" and (labels % 1 != 0).any():
        return None
    present = ~is_among(labels, padding)
    numbers = mapping.to_numbers(labels[present])
    check_class_range(numbers, class_count)
    truth = np.zeros((len(lists), class_count), bool)
    truth[rows[present], numbers] = True
    repeats_a_class = truth.sum() != len(numbers)
    return None if repeats_a_class else truth
