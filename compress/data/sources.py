"""The interface of a source of rows, and the source for arrays in this process.

The source for tables needs Spark, and so is in `execution/table.py`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ndspark.spark_ext.errors import UserError

Row = Mapping[str, Any]  # one row's cells, by column


class RowSource(Protocol):
    """The user's data."""

    columns: list[str]

    def sample(
        self,
        inputs: Sequence[str],
        label: str | None,
        limit: int,
        seed: int,
        image_columns: Collection[str],
    ) -> tuple[int, Iterator[Row]]:
        """Choose up to `limit` rows at random. Return their count, and then the rows.

        A row with a null, or whose inputs are all empty, is passed over. A larger limit gives the
        same rows first. The cells of `image_columns` stay images, and are not made into arrays.
        """

    def class_names(self, label: str) -> Mapping[int, str] | None:
        """Return the name of each class number, if the data has them."""


class ArraySource:
    """The `RowSource` for columns in memory: one array, or a mapping of arrays or of lists."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, np.ndarray | list):
            data = {"data": data}
        if not hasattr(data, "keys"):
            raise UserError(
                f"data is a {type(data).__name__}, expected a table's URI, a DataFrame, an array, "
                "or a dict of arrays."
            )
        self._data = data
        self.columns = list(data.keys())
        if not all(isinstance(name, str) for name in self.columns):
            raise UserError("the columns of data need names. Give a plain matrix as an array.")

    def sample(
        self,
        inputs: Sequence[str],
        label: str | None,
        limit: int,
        seed: int,
        image_columns: Collection[str],
    ) -> tuple[int, Iterator[Row]]:
        names = inputs if label is None else [*inputs, label]
        columns = {name: self._column(name) for name in names}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise UserError(f"the columns have {lengths} rows, expected the same number in each.")
        rows: list[Row] = []
        for index in np.random.default_rng(seed).permutation(max(lengths.values())):
            if len(rows) == limit:
                break
            row = {name: column[index] for name, column in columns.items()}
            has_null = any(cell is None for cell in row.values())
            if not has_null and not all(_is_empty(row[name]) for name in inputs):
                rows.append(row)
        return len(rows), iter(rows)

    def class_names(self, label: str) -> None:
        return None

    def _column(self, name: str) -> list[Any] | np.ndarray:
        column = self._data[name]
        return column if isinstance(column, list) else np.atleast_1d(column)


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, np.ndarray):
        return cell.size == 0
    return isinstance(cell, list) and not cell
