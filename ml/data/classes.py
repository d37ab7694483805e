"""Find the names of a table's classes, for the loaders' attribute `classes`.

A table has them in one of two places. The column `label` may declare them in its metadata, as one
from Hugging Face does. Ingest writes each row's name in `category`, beside its number in `label`.
In a table of detections, both of those are fields of `annotations`.
"""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.data.options import LoaderOptions
from ndspark.ml.data.parquet import sources
from ndspark.ml.data.parquet.scan import RowGroupScan
from ndspark.ml.data.plan import check_class_numbers, open_plan
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import class_names
from ndspark.spark_ext.storage.table import Table

_PAIR = ["label", "category"]
_MAX_CLASSES = 2**20


class TableClasses:
    """The names of a table's classes, whichever of its rows and columns a loader reads.

    The rows are read only when the names are first asked for, so that opening a loader stays quick.
    """

    def __init__(self, schema: T.StructType) -> None:
        self._of_annotations = "label" not in schema.names and "annotations" in schema.names
        fields = _annotation_fields(schema) if self._of_annotations else schema
        label = fields["label"] if "label" in fields.names else None
        self._names = class_names.of_field(label) if label else None
        self._are_in_rows = (
            not self._names
            and label is not None
            and isinstance(label.dataType, T.IntegralType)
            and "category" in fields.names
            and isinstance(fields["category"].dataType, T.StringType)
        )
        # Until `names` is called, one of these holds what it needs, if the table has any names.
        self._table: Table | None = None
        self._pairs: pa.Table | None = None
        self._verify = True

    @classmethod
    def of_table(cls, table: Table, verify: bool) -> "TableClasses":
        classes = cls(table.schema)
        if classes._names or classes._are_in_rows:
            classes._table, classes._verify = table, verify
        return classes

    @classmethod
    def of_dataframe(cls, df: DataFrame, written: Table, verify: bool) -> "TableClasses":
        """Take the names from a DataFrame's temporary table, if that has the columns for them.

        If not, Spark finds them now, since its session may have stopped by the time they are used.
        """
        classes = cls(df.schema)
        if set(classes._column_names) <= set(written.schema.names):
            return cls.of_table(written, verify)
        if classes._are_in_rows:
            if classes._of_annotations:
                fields = (F.col("annotations")[name].alias(name) for name in _PAIR)
                df = df.select(F.inline(F.arrays_zip(*fields)).alias(*_PAIR))
            classes._pairs = df.select(*_PAIR).distinct().limit(_MAX_CLASSES + 1).toArrow()
        return classes

    def names(self) -> list[str] | None:
        """Return a list in which each class's name is at its number, or None if there are none."""
        if self._table is not None and self._are_in_rows:
            self._names = self._list_names(self._read_pairs(self._table))
        elif self._table is not None:
            check_class_numbers(self._table, self._column_names)
        elif self._pairs is not None:
            self._names = self._list_names(iter([self._pairs]))
        self._table = self._pairs = None
        return list(self._names) if self._names else None

    @property
    def _column_names(self) -> list[str]:
        if self._of_annotations:
            return ["annotations"]
        return _PAIR if self._are_in_rows else ["label"]

    def _read_pairs(self, table: Table) -> Iterator[pa.Table]:
        """Yield the numbers and names of all rows that are not deleted, a part at a time."""
        plan = open_plan(table, LoaderOptions(columns=self._column_names, verify=self._verify))
        for group in plan.groups:
            live = group.live_mask()
            with sources.open_source(group.file) as source:
                for span, arrays in RowGroupScan(source, group, self._verify).read(plan.columns):
                    rows = pa.table(arrays).filter(live[span.start : span.stop])
                    if self._of_annotations:
                        rows = pa.Table.from_struct_array(pc.list_flatten(rows["annotations"]))
                    yield rows.select(_PAIR)

    def _list_names(self, parts: Iterator[pa.Table]) -> list[str] | None:
        """List the names, unless they fail to pair up with the numbers, and so are no classes."""
        names: dict[int, str] = {}
        numbers = set()
        for pairs in parts:
            for pair in pairs.group_by(_PAIR).aggregate([]).to_pylist():
                number, name = pair["label"], pair["category"]
                if number is None or number == class_names.UNLABELLED:
                    continue
                numbers.add(number)
                if name is not None and names.setdefault(number, name) != name:
                    return None
        taken = set(names.values())
        # Only a COCO file may give one name to several numbers.
        if not names or (len(taken) < len(names) and not self._of_annotations):
            return None
        if min(numbers) < 0 or max(numbers) >= _MAX_CLASSES:
            raise UserError(
                f"the labels run from {min(numbers)} to {max(numbers)}, but `classes` can list "
                f"only those from 0 to {_MAX_CLASSES - 1}. Number the classes from 0."
            )
        return [names.get(n) or _stand_in_name(n, taken) for n in range(max(numbers) + 1)]


def _annotation_fields(schema: T.StructType) -> T.StructType:
    data_type = schema["annotations"].dataType
    item_type = data_type.elementType if isinstance(data_type, T.ArrayType) else None
    return item_type if isinstance(item_type, T.StructType) else T.StructType()


def _stand_in_name(number: int, taken: set[str]) -> str:
    """Name a number that no row names, such as 0 where the classes count from 1."""
    return f"LABEL_{number}" if str(number) in taken else str(number)
