"""Which rows of a row group are live: not deleted, passed by the filter, and in the part."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ndspark.ml.data import balance, storage
from ndspark.ml.data.filters import Filter
from ndspark.ml.data.padding import without_nulls
from ndspark.ml.data.scan import Column, Group, Scan
from ndspark.ml.data.settings import Settings
from ndspark.ml.data.splits import Split
from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.storage.table import DataFile, Table


class Selection:
    def __init__(self, table: Table, known: Mapping[str, Column], settings: Settings) -> None:
        def column(option: str, name: str) -> Column:
            if name not in table.schema.names:
                raise UserError(f"{option}={name!r}: {unknown('column', name, table.schema.names)}")
            if name not in known:
                found = kinds.describe(table.column_type(name))
                raise UserError(f"{option}={name!r}: it is {found}, which a loader cannot read.")
            self.columns.append(known[name])
            return known[name]

        self.columns: list[Column] = []  # those that it reads
        self._verify = settings.verify
        self._filter, self._split, self._classes = None, None, None
        if settings.filter is not None:
            self._filter = Filter(settings.filter, list(known.values()), settings.verify)
            self.columns += self._filter.columns
        if settings.part is not None:
            self._split = Split(column("key", str(settings.key)), *settings.part)
            _warn_of_mixed_folders(table, self._split.key.name)
        if settings.balance is not None:
            self._classes = balance.check(column("balance", settings.balance))

    def may_match(self, file: DataFile) -> bool:
        return self._filter is None or self._filter.may_match(file)

    def live(
        self, source: storage.Source, groups: list[Group]
    ) -> tuple[list[Group], list[balance.Labels]]:
        """Return a file's row groups that have live rows, and their labels if they are wanted."""
        groups, deleted = [group for group in groups if group.rows], source.file.deleted
        if deleted is None and self._filter is None and not self.columns:
            return groups, []
        kept, labels, start = [], [], 0
        for group in groups:
            live = self._filter.passes(source, group) if self._filter else np.ones(group.rows, bool)
            if deleted is not None:
                first, last = np.searchsorted(deleted, [start, start + group.rows])
                live[deleted[first:last] - start] = False
            start += group.rows
            if self._split and live.any():
                live[live] = self._split.holds(self._values(source, group, self._split.key, live))
            if live.any():
                mask = None if live.all() else np.packbits(live).tobytes()
                kept.append(replace(group, live=int(live.sum()), mask=mask))
                if self._classes:
                    labels.append(balance.labels(self._values(source, group, self._classes, live)))
            source.release()
        return kept, labels

    def _values(
        self, source: storage.Source, group: Group, column: Column, live: np.ndarray
    ) -> pa.Array:
        scan = Scan(source, group, self._verify)
        values = pa.concat_arrays([arrays[column.name] for _, arrays in scan.read([column])])
        values = values.filter(live)
        if values.null_count:
            role = "class" if column is self._classes else "part"
            raise UserError(
                f"column {column.name!r} has a null in {group.file.uri}, so a row has no {role}. "
                + without_nulls([column.name])
            )
        return values


def _warn_of_mixed_folders(table: Table, key: str) -> None:
    """One new folder can turn a key from numbers into text, which hashes otherwise."""
    names = (
        {file.partition[key] for file in table.files} if key in table.inferred_partitions else set()
    )
    texts = sorted(name for name in names if isinstance(name, str))
    numbers = [text for text in texts if re.fullmatch(r"[+-]?[0-9]+", text)]
    if numbers and (others := set(texts) - set(numbers)):
        warnings.warn(
            f"the folders of the key {key!r} have numbers, such as {numbers[0]!r}, and text, such "
            f"as {min(others)!r}, so all are hashed as text. While they had only numbers, rows "
            "were in other parts. A table from write_table records the key's type.",
            stacklevel=6,
        )
