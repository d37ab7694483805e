"""A text file as a source, with a row for each line."""

import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.jobs.sources.chunking import chunks
from ndspark.jobs.sources.text.parts import Part
from ndspark.jobs.sources.text.reading import read_lines
from ndspark.jobs.sources.text.source import Conversion, TextSource

_SAMPLE_LINES = 30  # If each of so many first lines has a tab, the file may be a TSV file.


class TextLines(TextSource):
    """One text column, with each line as it is but for its ending. An empty line is kept."""

    def __init__(self, source: str, parts: Sequence[Part], column: str = "text") -> None:
        super().__init__(source, parts)
        self._column = column
        self._notes = []
        lines = (line for part in parts for line in read_lines(part.path))
        if all("\t" in line for line in itertools.islice(lines, _SAMPLE_LINES)):
            self._notes.append("Each line is one text, tabs and all. For columns: --delimiter tab.")

    def _batches(self, path: str) -> Iterator[list[pa.Array]]:
        return ([pa.array(lines, pa.string())] for lines in chunks(read_lines(path), len))

    def _conversion(self, table_types: dict[str, T.DataType]) -> Conversion:
        return Conversion([T.StructField(self._column, T.StringType())], list, self._notes)
