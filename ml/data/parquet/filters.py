"""Apply a filter cheaply: to partitions, then to statistics, and only then to rows."""

import functools
import operator
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow import fs

from ndspark.ml.data.parquet import footers
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.parquet.scan import RowGroup, RowGroupScan
from ndspark.ml.data.parquet.sources import FileSource
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import DataFile


class RowFilter:
    """A user's pyarrow expression, checked against a table's columns.

    With `verify`, the pages that it reads are checked against their checksums.
    """

    def __init__(
        self, expression: pc.Expression, columns: Sequence[LoaderColumn], verify: bool
    ) -> None:
        # An expression that refers to a column by its position prints that as a FieldPath.
        if not isinstance(expression, pc.Expression) or "FieldPath(" in str(expression):
            raise UserError(
                f"filter is {expression!r}, expected a pyarrow expression over column names, "
                "such as pyarrow.compute.field('label') < 5."
            )
        self._expression = expression
        self._verify = verify
        self._schema = pa.schema((column.name, column.arrow_type) for column in columns)
        if error := self._binding_error(self._schema):
            raise UserError(
                f"cannot filter by {expression}: {error}. "
                f"The columns are: {', '.join(self._schema.names)}."
            )
        used = self._used_fields(list(self._schema), range(len(columns)))
        self.columns = [columns[index] for index in used]  # those that the expression reads

    def may_match(self, file: DataFile) -> bool:
        """Tell from a file's partition values alone whether it needs to be opened."""
        guarantees = []
        for name, value in file.partition.items():
            scalar = pa.scalar(value, self._schema.field(name).type)
            field = pc.field(name)
            guarantees.append(field.is_null() if value is None else field == scalar)
        return self._is_satisfiable(guarantees)

    def evaluate(self, source: FileSource, group: RowGroup) -> np.ndarray:
        """Return whether each row of a row group passes. As in SQL, a null does not."""
        scan = RowGroupScan(source, group, self._verify)
        passed = np.zeros(group.rows, bool)
        if not self._is_satisfiable(self._guarantees_from_statistics(scan)):
            return passed
        for rows, arrays in scan.read(self.columns):
            # A constant expression reads no column, but still needs the number of rows.
            dataset = ds.dataset(pa.table(arrays or {"": pa.nulls(len(rows))}))
            result = dataset.to_table(columns={"passes": self._expression}, use_threads=False)
            passed[rows.start : rows.stop] = result["passes"].fill_null(False).to_numpy()
        return passed

    def _guarantees_from_statistics(self, scan: RowGroupScan) -> list[pc.Expression]:
        """Return expressions that hold for all rows, by the minimum and maximum of each column.

        The statistics of floats leave NaN out, so they are not used.
        """
        guarantees = []
        for column in self.columns:
            arrow_type = column.arrow_type
            if not (pa.types.is_integer(arrow_type) or arrow_type in (pa.string(), pa.date32())):
                continue
            # A leaf is one of the primitive columns into which Parquet splits a nested one.
            leaves = scan.leaves.numbers_of(column)
            if len(leaves) != 1 or column.name in scan.group.file.partition:
                continue
            if bounds := footers.min_and_max(scan.group.footer, scan.chunk(leaves[0])):
                # The conversion fails if this file stores the column as another type.
                with suppress(pa.ArrowException, OverflowError):
                    low, high = pa.array(bounds, arrow_type)
                    field = pc.field(column.name)
                    is_null = field.is_null()
                    # Arrow's simplifier recognises only one comparison, or null, as a guarantee.
                    guarantees += [(field >= low) | is_null, (field <= high) | is_null]
        return guarantees

    def _used_fields(self, fields: list[pa.Field], candidates: range) -> list[int]:
        """Return the indices, among `candidates`, of the fields that the expression uses.

        pyarrow does not reveal them. So this bisects, by binding it without some fields.
        """
        others = fields[: candidates.start] + fields[candidates.stop :]
        if not self._binding_error(pa.schema(others)):
            return []
        if len(candidates) == 1:
            return list(candidates)
        half = len(candidates) // 2
        first_half = self._used_fields(fields, candidates[:half])
        return first_half + self._used_fields(fields, candidates[half:])

    def _is_satisfiable(self, guarantees: list[pc.Expression]) -> bool:
        """Tell whether a row that meets all these guarantees might pass the filter.

        Arrow offers its simplifier only through datasets. So this makes one of a dummy file, which
        is never opened, and asks whether the filter would skip that file.
        """
        if not guarantees:
            return True
        guarantee = functools.reduce(operator.and_, guarantees)
        dataset = ds.FileSystemDataset.from_paths(
            ["-"], self._schema, ds.ParquetFileFormat(), fs.LocalFileSystem(), [guarantee]
        )
        return bool(list(dataset.get_fragments(self._expression)))

    def _binding_error(self, schema: pa.Schema) -> str | None:
        """Say why the expression cannot filter rows of this schema, or return None if it can."""
        try:
            scanner = ds.dataset([], schema).scanner(columns={"passes": self._expression})
        except pa.ArrowException as error:
            # Arrow may go on with " in " and the whole schema, which the caller lists more briefly.
            return str(error).splitlines()[0].partition(" in ")[0]
        result_type = scanner.projected_schema.field(0).type
        if result_type != pa.bool_():
            return f"it gives {result_type}, expected true or false"
        return None
