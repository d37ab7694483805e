"""`ndspark inspect` for a table.

It reads only the files' footers and a few rows. It starts Spark only for a table in the catalog.
"""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import types as T
from rich.table import Table as Grid

from ndspark.jobs import options, output
from ndspark.spark_ext import cells, convert, files, kinds
from ndspark.spark_ext.errors import blame_table_file
from ndspark.spark_ext.spark import named, tables
from ndspark.spark_ext.storage.table import Table

# An array column's *layouts*, its pairs of dtype and shape, are sampled from the first rows of a
# few files.
_SAMPLE_FILES = 8
_SAMPLE_ROWS = 256
_MAX_LAYOUTS_IN_JSON = 20
_MAX_LAYOUTS_IN_TEXT = 3


def inspect_table(location: str, version: int | None, as_json: bool) -> None:
    """Print a table's format, size and columns."""
    spark = options.start_for_catalog(None, location)  # None asks for the default master.
    table = tables.opened(spark, location, version)
    facts: dict[str, Any] = {
        "table": table.uri,
        "format": table.format,
        "version": table.version,
        "rows": table.rows,
        **_storage_facts(table),
        "partition_by": list(table.partition_by),
        "columns": [_column_facts(table, name) for name in table.schema.names],
    }
    grid = Grid("column", "type", "notes", box=None)
    for column in facts["columns"]:
        grid.add_row(column["name"], column["type"], _column_notes(table, column))
    output.show(facts, as_json, _title(facts), grid)


def _title(facts: dict[str, Any]) -> str:
    parts = [f"{facts['table']}: {facts['format']}"]
    if facts["version"] is not None:
        parts.append(f"version {facts['version']}")
    parts.append(f"{facts['rows']:,} rows")
    if "bytes" in facts:
        parts += [f"{facts['files']:,} files", f"{facts['bytes'] / 1e6:,.1f} MB"]
    elif facts["location"]:
        parts.append(f"at {facts['location']}")
    return ", ".join(parts)


def _column_notes(table: Table, column: dict[str, Any]) -> str:
    notes = ["partition"] if column["name"] in table.partition_by else []
    layouts = column.get("sampled", [])
    notes += [f"{layout['dtype']} {layout['shape']}" for layout in layouts[:_MAX_LAYOUTS_IN_TEXT]]
    if len(layouts) > _MAX_LAYOUTS_IN_TEXT:
        notes.append("...")
    return ", ".join(notes)


def _storage_facts(table: Table) -> dict[str, Any]:
    if isinstance(table, named.CatalogTable):
        return {"location": table.location}
    return {"files": len(table.files), "bytes": sum(file.size for file in table.files)}


def _column_facts(table: Table, name: str) -> dict[str, Any]:
    field = table.column(name)
    facts: dict[str, Any] = {"name": name, "type": kinds.describe(field.dataType)}
    if facts["type"] == "ndarray":
        layouts = _sample_layouts(table, name)[:_MAX_LAYOUTS_IN_JSON]
        facts["sampled"] = [{"dtype": dtype, "shape": shape} for dtype, shape in layouts]
    metadata = {key: value for key, value in field.metadata.items() if not key.startswith("delta.")}
    if metadata:
        facts["metadata"] = metadata
    return facts


def _sample_layouts(table: Table, name: str) -> list[tuple[str, list[int]]]:
    """Return the different layouts in a sample of an array column, without reading any values."""
    if isinstance(table, named.CatalogTable):
        cell = convert.column(name)
        present = tables.scan(table.frame.sparkSession, table).where(cell.isNotNull())
        sample = present.select(cell["dtype"], cell["shape"]).limit(_SAMPLE_ROWS)
        return sorted((dtype, shape) for dtype, shape in sample.distinct().collect())
    tensor_type = table.foreign.get(name)
    if tensor_type is not None:  # An Arrow tensor column has its one layout in its type.
        no_values = pa.array([], tensor_type.value_type)
        no_rows = cells.from_tensors(no_values, count=0, tensor=tensor_type)
        return [(no_rows.dtype.name, list(no_rows.shape[1:]))]
    return _sample_layouts_from_files(table, name)


def _sample_layouts_from_files(table: Table, name: str) -> list[tuple[str, list[int]]]:
    field = table.column(name)
    assert isinstance(field.dataType, T.StructType)
    column = _name_in_files(field)
    # An array's cell is stored as `struct<dtype, shape, data>`.
    dtype_field, shape_field = map(_name_in_files, field.dataType.fields[:2])
    # Files that Rikai wrote from Scala have the dtype in a field called "type".
    paths = [f"{column}.{child}" for child in (dtype_field, shape_field, "type")]
    layouts = {}
    for file in table.files[:: max(1, len(table.files) // _SAMPLE_FILES)]:
        with files.open_file(file.uri) as source, blame_table_file(file.uri):
            parquet = pq.ParquetFile(
                source, metadata=file.footer(), page_checksum_verification=True
            )
            first_batch = next(parquet.iter_batches(_SAMPLE_ROWS, columns=paths), None)
            if first_batch is None:
                continue
            for row in first_batch.to_pylist():
                if cell := row.get(column):
                    dtype = cell.get(dtype_field) or cell["type"]
                    shape = cell[shape_field]
                    layouts[dtype, tuple(shape)] = (dtype, shape)
    return list(layouts.values())


def _name_in_files(field: T.StructField) -> str:
    """Return a field's name in the Parquet files, which Delta's column mapping may have changed."""
    return field.metadata.get("delta.columnMapping.physicalName", field.name)
