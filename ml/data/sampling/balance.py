"""Draw an epoch's rows so that all classes come equally often. Nothing here reads a file.

An epoch keeps the table's number of rows. A class's quota is spread evenly over its row groups,
and a row group's over its rows, so two rows of one class differ by one draw at most. Saved states
rely on these draws, so they must never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.sampling import order
from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError


class GroupLabels(NamedTuple):
    """The labels of one row group's live rows, dictionary-encoded."""

    classes: pa.Array
    codes: np.ndarray  # each row's index in `classes`, in as few bytes as possible


def check_label_column(column: LoaderColumn) -> None:
    if pa.types.is_nested(column.arrow_type) or column.kind:
        raise UserError(
            f"cannot balance by column {column.name!r}, which is "
            f"{kinds.describe(column.data_type)}. Name a column with one class for each row."
        )


def encode_labels(values: pa.Array) -> GroupLabels:
    encoded = values.dictionary_encode()
    codes = encoded.indices.to_numpy().astype(np.min_scalar_type(len(encoded.dictionary)))
    return GroupLabels(encoded.dictionary, codes)


class ClassBalancer:
    """Decides how many rows each stratum gives to an epoch.

    A stratum is the rows of one class in one row group. Strata are listed by row group, and within
    that by the row group's own codes.
    """

    def __init__(self, groups: Sequence[GroupLabels]) -> None:
        self._codes = [labels.codes for labels in groups]
        self._first_strata = np.cumsum([0, *(len(labels.classes) for labels in groups)])
        names = pa.concat_arrays([labels.classes for labels in groups])
        self._stratum_class = pc.dictionary_encode(names).indices.to_numpy().astype(np.int64)
        stratum_rows = np.concatenate([np.bincount(codes) for codes in self._codes])
        self._class_rows = np.zeros(self._stratum_class.max() + 1, np.int64)
        np.add.at(self._class_rows, self._stratum_class, stratum_rows)

        # Find where each stratum starts and ends among the rows of its class.
        by_class = np.argsort(self._stratum_class, kind="stable")
        self._stratum_ends = np.empty_like(stratum_rows)
        self._stratum_ends[by_class] = stratum_rows[by_class].cumsum()
        rows_of_earlier_classes = self._class_rows.cumsum() - self._class_rows
        self._stratum_ends -= rows_of_earlier_classes[self._stratum_class]
        self._stratum_starts = self._stratum_ends - stratum_rows

    def draw(self, key: str) -> "BalancedDraw":
        """Return the draw of the epoch that `key` names."""
        class_count = len(self._class_rows)
        quota, extra = divmod(int(self._class_rows.sum()), class_count)
        gets_extra_row = order.permutation(f"{key}/extra", class_count) < extra
        class_quotas = quota + gets_extra_row
        # This is systematic sampling: a class's draws are evenly spaced over its rows, from a
        # random phase. So the number of draws before any row follows from a division.
        phases = (order.hashes(f"{key}/phase", class_count) >> 1).astype(
            np.int64
        ) % self._class_rows
        classes = self._stratum_class

        def draws_before(rows: np.ndarray) -> np.ndarray:
            return (rows * class_quotas[classes] + phases[classes]) // self._class_rows[classes]

        quotas = draws_before(self._stratum_ends) - draws_before(self._stratum_starts)
        return BalancedDraw(key, self._codes, np.split(quotas, self._first_strata[1:-1]))


@dataclass(frozen=True)
class BalancedDraw:
    """The rows that one epoch draws from each row group."""

    key: str
    codes: list[np.ndarray]  # for each row group, the class of each live row
    quotas: list[np.ndarray]  # for each row group, how many rows to draw of each of its classes

    @property
    def rows_per_group(self) -> list[int]:
        return [int(quotas.sum()) for quotas in self.quotas]

    def rows(self, group: int) -> np.ndarray:
        """Return the live rows that are drawn from a row group.

        A row's repeats are adjacent, so that slicing the row group sends them to different windows.
        """
        codes = self.codes[group]
        class_rows = np.bincount(codes)
        # Sort the rows by class, in a random order within each.
        rows = order.permutation(f"{self.key}/rows/{group}", len(codes))
        rows = rows[np.argsort(codes[rows], kind="stable")]
        class_starts = class_rows.cumsum() - class_rows
        rank_in_class = np.arange(len(rows)) - class_starts.repeat(class_rows)
        # Every row of a class is drawn equally often, and the first few once more.
        repeats, extra = np.divmod(self.quotas[group], class_rows)
        gets_extra_draw = rank_in_class < extra.repeat(class_rows)
        return rows.repeat(repeats.repeat(class_rows) + gets_extra_draw)
