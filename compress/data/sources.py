"""Where rows come from: arrays in this process, or anything else that can be sampled."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ndspark.spark_ext.errors import UserError

Row = Mapping[str, Any]


class RowSource(Protocol):
    columns: list[str]

    def sample(
        self,
        inputs: Sequence[str],
        label: str | None,
        limit: int,
        seed: int,
        pictures: Collection[str],
    ) -> tuple[int, Iterator[Row]]: ...

    def class_names(self, label: str) -> Mapping[int, str] | None: ...


def wanted_columns(inputs: Sequence[str], label: str | None) -> list[str]:
    return list(dict.fromkeys(inputs if label is None else [*inputs, label]))


class ArraySource:
    """Columns in memory: one array, or a mapping of arrays or of lists of rows."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, np.ndarray | list):
            data = {"data": data}
        if not hasattr(data, "keys"):
            raise UserError(
                f"data is a {type(data).__name__}, expected a table's URI, a DataFrame, an array, "
                "or a dict of arrays."
            )
        self._data, self.columns = data, list(data.keys())
        if not all(isinstance(name, str) for name in self.columns):
            raise UserError("the columns of data need names. Give a plain matrix as an array.")

    def sample(
        self,
        inputs: Sequence[str],
        label: str | None,
        limit: int,
        seed: int,
        pictures: Collection[str],
    ) -> tuple[int, Iterator[Row]]:
        found = {name: self._data[name] for name in wanted_columns(inputs, label)}
        values = {n: c if isinstance(c, list) else np.atleast_1d(c) for n, c in found.items()}
        lengths = {name: len(column) for name, column in values.items()}
        if len(set(lengths.values())) > 1:
            raise UserError(f"the columns have {lengths} rows, expected the same number in each.")
        order = np.random.default_rng(seed).permutation(max(lengths.values()))
        rows = ({name: column[index] for name, column in values.items()} for index in order)
        complete = (row for row in rows if all(cell is not None for cell in row.values()))
        filled = (row for row in complete if not all(_is_empty(row[name]) for name in inputs))
        chosen = list(itertools.islice(filled, limit))
        return len(chosen), iter(chosen)

    def class_names(self, label: str) -> None:
        return None


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return not cell.size if isinstance(cell, np.ndarray) else isinstance(cell, list) and not cell
