"""Push a filter down: to partitions, then to statistics, then to the columns that it names."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow import fs

from ml.data import storage
from ml.data.scan import Column, Group, Scan
from spark_ext.catalog import DataFile
from spark_ext.errors import UserError


class Filter:
    def __init__(self, expression: pc.Expression, columns: Sequence[Column]) -> None:
        if not isinstance(expression, pc.Expression) or "FieldPath(" in str(expression):
            raise UserError(
                f"filter is {expression!r}, expected a pyarrow expression over column names, "
                "such as pyarrow.compute.field('label') < 5."
            )
        self._expression = expression
        self._schema = pa.schema((column.name, column.arrow_type) for column in columns)
        if problem := self._problem(self._schema):
            raise UserError(
                f"cannot filter by {expression}: {problem}. "
                f"The columns are: {', '.join(self._schema.names)}."
            )
        # An expression does not tell its fields, so see which it cannot do without.
        self._columns = [c for n, c in enumerate(columns) if self._problem(self._schema.remove(n))]

    def may_match(self, file: DataFile) -> bool:
        """Tell from a file's partition values alone whether it needs to be opened."""
        facts = []
        for name, value in file.partition.items():
            field, scalar = pc.field(name), pa.scalar(value, self._schema.field(name).type)
            facts.append(field.is_null() if value is None else field == scalar)
        return self._allows(facts)

    def passes(self, source: storage.Source, group: Group) -> np.ndarray:
        """Return whether each row passes. As in SQL, a null does not."""
        scan = Scan(source, group)
        passed = np.zeros(group.rows, bool)
        if not self._allows(self._bounds(scan)):
            return passed
        for rows, arrays in scan.read(self._columns):
            table = ds.dataset(pa.table(arrays or {"": pa.nulls(len(rows))}))
            result = table.to_table(columns={"passes": self._expression}, use_threads=False)
            passed[rows.start : rows.stop] = result["passes"].fill_null(False).to_numpy()
        return passed

    def _bounds(self, scan: Scan) -> list[pc.Expression]:
        """Return what statistics promise. Those of floats leave NaN out, so they go unused."""
        facts = []
        for column in self._columns:
            kind = column.arrow_type
            if not (pa.types.is_integer(kind) or kind in (pa.string(), pa.date32())):
                continue
            for number in scan.leaves.of(column):
                found = scan.chunk(number).statistics
                if found is not None and found.has_min_max and found.null_count == 0:
                    low, high = pa.array([found.min, found.max], kind)
                    facts += [pc.field(column.name) >= low, pc.field(column.name) <= high]
        return facts

    def _allows(self, facts: list[pc.Expression]) -> bool:
        """Ask Arrow's simplifier. The dataset exists only to carry the facts: nothing is opened."""
        if not facts:
            return True
        known = functools.reduce(operator.and_, facts)
        dataset = ds.FileSystemDataset.from_paths(
            ["-"], self._schema, ds.ParquetFileFormat(), fs.LocalFileSystem(), [known]
        )
        return bool(list(dataset.get_fragments(self._expression)))

    def _problem(self, schema: pa.Schema) -> str | None:
        try:
            scanner = ds.dataset([], schema).scanner(columns={"passes": self._expression})
        except pa.ArrowException as error:
            return str(error).splitlines()[0].partition(" in ")[0]
        found = scanner.projected_schema.field(0).type
        return None if found == pa.bool_() else f"it gives {found}, expected true or false"
