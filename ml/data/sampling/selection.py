"""Find the live rows of a table: those not deleted, passed by the filter, and in the part."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ndspark.ml.data.options import LoaderOptions, null_filter_advice
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.parquet.filters import RowFilter
from ndspark.ml.data.parquet.scan import RowGroup, RowGroupScan
from ndspark.ml.data.parquet.sources import FileSource
from ndspark.ml.data.sampling import balance, parts
from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.storage.table import DataFile, Table


class RowSelection:
    """Applies deletion vectors and the options `filter` and `part`, and reads labels to balance."""

    def __init__(
        self, table: Table, readable: Mapping[str, LoaderColumn], options: LoaderOptions
    ) -> None:
        self.columns: list[LoaderColumn] = []  # those that it reads
        self._verify = options.verify
        self._filter: RowFilter | None = None
        self._table = table
        self._key_type = options.key_type
        self._part: parts.TablePart | None = None
        self._label_column: LoaderColumn | None = None
        if options.filter is not None:
            self._filter = RowFilter(options.filter, list(readable.values()), options.verify)
            self.columns += self._filter.columns
        if options.part is not None:
            key = _column_for_option(table, readable, "key", str(options.key))
            parts.check_key(table, key, options.key_type)
            self._part = parts.TablePart(key, *options.part)
            self.columns.append(key)
        if options.balance is not None:
            self._label_column = _column_for_option(table, readable, "balance", options.balance)
            balance.check_label_column(self._label_column)
            self.columns.append(self._label_column)

    def may_match(self, file: DataFile) -> bool:
        """Tell from a file's partition values alone whether it needs to be opened."""
        return self._filter is None or self._filter.may_match(file)

    def apply(
        self, source: FileSource, groups: list[RowGroup]
    ) -> tuple[list[RowGroup], list[balance.GroupLabels]]:
        """Return a file's row groups that have live rows, and their labels if balancing."""
        if source.file.deleted is None and self._filter is None and not self.columns:
            return groups, []
        live_groups, labels = [], []
        first_row = 0
        for group in groups:
            live = self._live_mask(source, group, first_row)
            first_row += group.rows
            if live.any():
                bits = None if live.all() else np.packbits(live).tobytes()
                live_groups.append(replace(group, live_rows=int(live.sum()), live_bits=bits))
                if self._label_column:
                    values = self._read_live(source, group, self._label_column, live, "class")
                    labels.append(balance.encode_labels(values))
            source.release()
        return live_groups, labels

    def _live_mask(self, source: FileSource, group: RowGroup, first_row: int) -> np.ndarray:
        """Return whether each row is live. The row group starts at `first_row` of its file."""
        live = self._filter.evaluate(source, group) if self._filter else np.ones(group.rows, bool)
        deleted = source.file.deleted
        if deleted is not None:
            start, stop = np.searchsorted(deleted, [first_row, first_row + group.rows])
            live[deleted[start:stop] - first_row] = False
        if self._part and live.any():
            keys = self._read_live(source, group, self._part.key, live, "part")
            if self._key_type:
                keys = parts.folder_key(
                    self._table, source.file, self._part.key.name, self._key_type
                )
            live[live] = self._part.contains(keys)
        return live

    def _read_live(
        self, source: FileSource, group: RowGroup, column: LoaderColumn, live: np.ndarray, role: str
    ) -> pa.Array:
        """Read a column's live rows, and refuse a null. `role` is what the column decides."""
        scan = RowGroupScan(source, group, self._verify)
        values = pa.concat_arrays([arrays[column.name] for _, arrays in scan.read([column])])
        values = values.filter(live)
        if values.null_count:
            raise UserError(
                f"column {column.name!r} has a null in {group.file.uri}, so a row has no {role}. "
                + null_filter_advice([column.name])
            )
        return values


def _column_for_option(
    table: Table, readable: Mapping[str, LoaderColumn], option: str, name: str
) -> LoaderColumn:
    if name not in table.schema.names:
        raise UserError(f"{option}={name!r}: {unknown('column', name, table.schema.names)}")
    if name not in readable:
        found = kinds.describe(table.column_type(name))
        raise UserError(f"{option}={name!r}: it is {found}, which a loader cannot read.")
    return readable[name]
