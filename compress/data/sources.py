"""The interface of a source of rows, and the source for arrays in this process.

The source for tables needs Spark, and so is in `execution/table.py`.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.metrics.search.judgements import key_text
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

    def count_by(self, column: str, needed: Sequence[str], limit: int, seed: int) -> dict[str, int]:
        """Choose up to `limit` of a column's values at random. Return each as text, with its rows.

        Rows with a null in that column, or in one of those `needed`, do not count.
        """

    def restricted(
        self, column: str, values: Collection[str], *, exclude: bool = False
    ) -> "RowSource":
        """Return the rows whose cell, as text, is among the values. `exclude` gives the rest."""

    def with_copies(self) -> "RowSource":
        """Return a source whose samples may have several rows with equal inputs."""


class FedTable(NamedTuple):
    """Rows of the user's, and how their columns feed the model."""

    source: RowSource
    feeder: Feeder

    @property
    def read_columns(self) -> list[str]:
        """The columns of the inputs, and of any label."""
        label = [self.feeder.label] if self.feeder.label else []
        return [*self.feeder.columns.values(), *label]

    def sample(
        self, limit: int, seed: int, *, label_is_image: bool = False
    ) -> tuple[int, Iterator[Row]]:
        """Sample the inputs and any label, as `RowSource.sample` does."""
        feeder = self.feeder
        image_columns = list(feeder.pictures)
        if label_is_image and feeder.label:
            image_columns.append(feeder.label)
        inputs = list(feeder.columns.values())
        return self.source.sample(inputs, feeder.label, limit, seed, image_columns)


class ArraySource:
    """The `RowSource` for columns in memory: one array, or a mapping of arrays or of lists."""

    def __init__(
        self, data: Any, places: np.ndarray | None = None, *, skips_copies: bool = False
    ) -> None:
        """`places` are the indices of the rows to use. By default all are used.

        With `skips_copies`, a sample has no two rows with equal inputs, as a table's never does.
        """
        if isinstance(data, np.ndarray | list):
            data = {"data": data}
        if not hasattr(data, "keys"):
            raise UserError(
                f"data is a {type(data).__name__}, expected a table's URI, a DataFrame, an array, "
                "or a dict of arrays."
            )
        self._data, self._chosen_places, self._skips_copies = data, places, skips_copies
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
        columns = self._columns(names)
        rows: list[Row] = []
        digests: set[bytes] = set()
        for index in np.random.default_rng(seed).permutation(self._places(columns)):
            if len(rows) == limit:
                break
            row = {name: column[index] for name, column in columns.items()}
            has_null = any(cell is None for cell in row.values())
            if has_null or all(_is_empty(row[name]) for name in inputs):
                continue
            if self._skips_copies:
                if (digest := row_digest(row, inputs)) in digests:
                    continue
                digests.add(digest)
            rows.append(row)
        return len(rows), iter(rows)

    def with_copies(self) -> "ArraySource":
        return ArraySource(self._data, self._chosen_places)

    def without_copies(self) -> "ArraySource":
        return ArraySource(self._data, self._chosen_places, skips_copies=True)

    def class_names(self, label: str) -> None:
        return None

    def count_by(self, column: str, needed: Sequence[str], limit: int, seed: int) -> dict[str, int]:
        columns = self._columns([column, *needed])
        counts = Counter(
            key_text(columns[column][place])
            for place in self._places(columns)
            if all(cells[place] is not None for cells in columns.values())
        )
        values = sorted(counts)
        order = np.random.default_rng(seed).permutation(len(values))[:limit]
        return {values[index]: counts[values[index]] for index in order}

    def restricted(
        self, column: str, values: Collection[str], *, exclude: bool = False
    ) -> "ArraySource":
        columns, wanted = self._columns([column]), set(values)
        places = self._places(columns)
        cells = (columns[column][place] for place in places)
        is_listed = np.array([key_text(cell) in wanted for cell in cells], bool)
        return ArraySource(
            self._data, places[is_listed != exclude], skips_copies=self._skips_copies
        )

    def _columns(self, names: Sequence[str]) -> dict[str, list[Any] | np.ndarray]:
        columns = {name: self._column(name) for name in names}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise UserError(f"the columns have {lengths} rows, expected the same number in each.")
        return columns

    def _places(self, columns: Mapping[str, list[Any] | np.ndarray]) -> np.ndarray:
        if self._chosen_places is not None:
            return self._chosen_places
        return np.arange(max(map(len, columns.values())))

    def _column(self, name: str) -> list[Any] | np.ndarray:
        column = self._data[name]
        return column if isinstance(column, list) else np.atleast_1d(column)


def row_digest(row: Row, columns: Iterable[str]) -> bytes:
    """Return bytes that are equal for rows whose cells in these columns are equal."""
    return b"".join(hashlib.sha256(_cell_bytes(row[name])).digest() for name in columns)


def _cell_bytes(cell: Any) -> bytes:
    if isinstance(cell, bytes):
        return cell
    if hasattr(cell, "to_pil"):  # It is an image that is not yet decoded.
        return cell.to_bytes()
    array = np.asarray(cell)
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return repr((array.shape, array.dtype.str)).encode() + content


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, np.ndarray):
        return cell.size == 0
    return isinstance(cell, list) and not cell
