"""A text file as a source, with a row for each line."""

import itertools

from pyspark.sql import SparkSession
from pyspark.sql import types as T

from ndspark.jobs.sources.chunking import chunks
from ndspark.jobs.sources.source import SourceRows
from ndspark.jobs.sources.spill import SpillFile
from ndspark.jobs.sources.text.reading import read_lines, strip_ending
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import Table

_SAMPLE_LINES = 30  # If each of so many first lines has a tab, the file may be a TSV file.


class TextLines:
    """One text column, with each line as it is but for its ending. An empty line is kept."""

    def __init__(self, source: str, column: str = "text") -> None:
        self._column = column
        self._spill = SpillFile.of_texts(chunks(map(strip_ending, read_lines(source)), len))
        if not self._spill.row_count:
            raise UserError(f"{source} has no rows.")
        self._notes = []
        if all("\t" in line for line in itertools.islice(read_lines(source), _SAMPLE_LINES)):
            self._notes.append(
                "Each line is one text, tabs and all. For columns, name the file .tsv."
            )

    def read(self, spark: SparkSession, table: Table | None) -> SourceRows:
        df = self._spill.to_dataframe(spark, [T.StructField(self._column, T.StringType())])
        return SourceRows(df, self._spill.row_count, self._notes)
