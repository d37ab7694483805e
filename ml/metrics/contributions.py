"""What each row contributes to a metric."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndspark.ml.metrics.arrays import unique_pairs
from ndspark.ml.tasks.probabilities import Reading


@dataclass(frozen=True)
class Contributions:
    """A list of `(row, key, a few numbers)`, kept as three arrays. A row may have any number.

    The metric chooses what the keys and the numbers mean. A key is most often a class.
    """

    rows: np.ndarray
    keys: np.ndarray  # They are whole numbers, or names.
    values: np.ndarray  # The shape is (contributions, numbers).

    @classmethod
    def one_per_row(cls, *columns: Any) -> "Contributions":
        """Give each row one contribution, under the key 0, with a number from each column."""
        values = np.column_stack(columns)
        return cls(np.arange(len(values), dtype=np.int32), np.zeros(len(values), np.int8), values)

    @classmethod
    def concatenate(cls, pieces: Sequence["Contributions"]) -> "Contributions":
        return cls(
            np.concatenate([piece.rows for piece in pieces]),
            np.concatenate([piece.keys for piece in pieces]),
            np.concatenate([piece.values for piece in pieces]),
        )

    @property
    def count(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: np.ndarray) -> "Contributions":
        return Contributions(self.rows[selection], self.keys[selection], self.values[selection])

    def numbered_from(self, first_row: int) -> "Contributions":
        """Renumber a chunk's rows, so that they differ from the rows of every other chunk."""
        return replace(self, rows=self.rows.astype(np.int64) + first_row)

    def summed_by_row_and_key(self) -> "Contributions":
        """Add up the contributions that share both a row and a key."""
        rows, keys, pair_index = unique_pairs(self.rows, self.keys)
        values = np.zeros((len(rows), self.values.shape[1]), self.values.dtype)
        np.add.at(values, pair_index, self.values)
        return Contributions(rows, keys, values)


# A chunk's contributions under each reading that the chunk allows, the likeliest reading first.
Observation = dict[Reading, Contributions]
