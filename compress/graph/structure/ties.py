"""Track which channel labels can only be pruned together, with a union-find on whole arrays.

A label is an integer that stands for one channel. The module `flow` gives them to tensors.
"""

import numpy as np

PROTECTED = 0  # the label of any position that no cut may remove
_INITIAL_CAPACITY = 1024
_NO_REASON = 0


class LabelTies:
    """Hands out labels, ties them into units, and remembers why a unit may not be cut.

    A unit is known by its root, which is the smallest of its labels.
    """

    def __init__(self) -> None:
        self.count = 1  # the number of labels so far, PROTECTED included
        self._parent = np.arange(_INITIAL_CAPACITY)
        self._reasons = ["", "they are tied to values that no layer makes"]
        # For each root, the index in `_reasons` of why it is protected, or else _NO_REASON.
        self._reason_index = np.full(_INITIAL_CAPACITY, _NO_REASON, np.int64)
        self._reason_index[PROTECTED] = 1  # This is the second of the reasons above.

    def new_labels(self, count: int) -> np.ndarray:
        """Return `count` unused labels, each of which is a unit of its own."""
        start = self.count
        self.count += count
        capacity = len(self._parent)
        if self.count > capacity:
            self._parent = np.concatenate([self._parent, np.arange(capacity, 2 * self.count)])
            self._reason_index = np.pad(self._reason_index, (0, 2 * self.count - capacity))
        return np.arange(start, self.count)

    def tie(self, first: np.ndarray, second: np.ndarray) -> None:
        """Merge the units of the labels that meet when the two arrays are broadcast together."""
        first, second = (labels.ravel() for labels in np.broadcast_arrays(first, second))
        # A root that is in several pairs gets only one new parent in a round, so repeat.
        while True:
            first, second = self.roots(first), self.roots(second)
            apart = first != second
            if not apart.any():
                return
            first, second = first[apart], second[apart]
            larger = np.maximum(first, second)
            np.minimum.at(self._parent, larger, np.minimum(first, second))
            # A protected root that got a parent passes its reason on to its new root.
            protected = larger[self._reason_index[larger] != _NO_REASON]
            self._set_reasons(self.roots(protected), self._reason_index[protected])

    def protect(self, labels: np.ndarray, reason: str) -> None:
        """Rule out cutting the units of these labels. A unit keeps the first reason given."""
        self._reasons.append(reason)
        roots = self.roots(labels.ravel())
        self._set_reasons(roots, np.full(len(roots), len(self._reasons) - 1))

    def roots(self, labels: np.ndarray) -> np.ndarray:
        """Return the root of each label's unit, and shorten the paths to it for next time."""
        roots = self._parent[labels]
        while True:
            parents = self._parent[roots]
            if np.array_equal(parents, roots):
                return roots
            self._parent[labels] = parents
            roots = self._parent[parents]

    def units(self, labels: np.ndarray) -> np.ndarray:
        """Return each label's root, or PROTECTED, with length 1 on axes that have only one unit."""
        roots = self.roots(labels)
        return compact(np.where(self._reason_index[roots] != _NO_REASON, PROTECTED, roots))

    def reason(self, label: int) -> str:
        """Return why a label's unit is protected, or the empty string if it is not."""
        (root,) = self.roots(np.array([label]))
        return self._reasons[self._reason_index[root]]

    def _set_reasons(self, roots: np.ndarray, reason_indices: np.ndarray) -> None:
        has_none = self._reason_index[roots] == _NO_REASON
        self._reason_index[roots[has_none]] = reason_indices[has_none]


def varying_axes(labels: np.ndarray) -> list[int]:
    """Return the axes that are longer than 1. Along the others, one label is broadcast."""
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def compact(labels: np.ndarray) -> np.ndarray:
    """Shrink to length 1 each axis along which the labels only repeat."""
    for axis in varying_axes(labels):
        first = labels.take([0], axis)
        if (labels == first).all():
            labels = first
    return labels


def along_axis(labels: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Reshape a vector so that it lies along one axis of a tensor of this rank."""
    return labels.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


def with_rank(labels: np.ndarray, rank: int) -> np.ndarray:
    """Add leading axes of length 1 until the labels have this rank, as broadcasting does."""
    return labels.reshape((1,) * (rank - labels.ndim) + labels.shape)
