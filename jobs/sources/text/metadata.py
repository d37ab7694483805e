"""Read a CSV or JSON Lines file that describes other files, such as a folder's `metadata.csv`."""

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.jobs.sources.text.csv_table import CsvTable
from ndspark.jobs.sources.text.dialect import CsvOptions
from ndspark.jobs.sources.text.json_lines import JsonLines
from ndspark.jobs.sources.text.parts import Part


def read_metadata(source: str, types: dict[str, T.DataType]) -> pa.Table:
    """Return a file's rows in memory, with the types that `ndspark ingest` would give them.

    A column in `types` gets that type if it holds the values, as a string always does. No flag
    could settle a column of numbers such as 1,200 here, so it stays text.
    """
    if source.lower().endswith(".csv"):
        return CsvTable(source, [Part(source)], CsvOptions(), wanted=()).to_arrow(types)
    return JsonLines(source, [Part(source)]).to_arrow(types)
