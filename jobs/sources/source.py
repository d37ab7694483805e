"""The interface between `ndspark ingest` and the sources that it reads."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ndspark.spark_ext.storage.table import Table

# This temporary column numbers the rows from 0, in the source's order. `--id` is made from it.
ROW_NUMBER = "_ndspark_row"


@dataclass(frozen=True)
class SourceRows:
    """The rows of a source, and what the command should report about them."""

    df: DataFrame  # It has the source's columns, and `ROW_NUMBER`.
    count: int
    notes: list[str] = field(default_factory=list)  # These tell the user how the source was read.
    facts: dict[str, Any] = field(default_factory=dict)  # These are added to the JSON output.


class IngestSource(Protocol):
    """A source of rows. Its constructor checks all that can be checked before Spark starts."""

    def read(self, spark: SparkSession, table: Table | None) -> SourceRows:
        """Return the rows.

        `table` is the table that they will be appended to, if any. The rows then take its column
        types and its class numbers wherever they can.
        """


def column_types(table: Table | None) -> dict[str, T.DataType]:
    """Return the type of each of a table's columns, or nothing if there is no table yet."""
    return {column.name: column.dataType for column in table.schema} if table else {}
