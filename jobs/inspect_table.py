"""The table half of `ndspark inspect`. It reads footers and a few rows, and starts no JVM."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from rich.table import Table as Grid

from jobs import output
from spark_ext import files, kinds
from spark_ext.catalog import Table, open_table

_SAMPLE_FILES = 8


def inspect_table(location: str, version: int | None, as_json: bool) -> None:
    table = open_table(location, version)
    facts: dict[str, Any] = {
        "table": table.uri,
        "format": table.format,
        "version": table.version,
        "rows": table.rows,
        "files": len(table.files),
        "bytes": sum(file.size for file in table.files),
        "partition_by": list(table.partition_by),
        "columns": [_column(table, name) for name in table.schema.names],
    }
    title = f"{table.uri}: {table.format}"
    title += "" if table.version is None else f", version {table.version}"
    title += f", {table.rows:,} rows, {len(table.files):,} files, {facts['bytes'] / 1e6:,.1f} MB"
    grid = Grid("column", "type", "notes", box=None)
    for column in facts["columns"]:
        notes = ["partition"] if column["name"] in table.partition_by else []
        notes += [f"{cell['dtype']} {cell['shape']}" for cell in column.get("sampled", ())[:3]]
        notes += ["..."] * (len(column.get("sampled", ())) > 3)
        grid.add_row(column["name"], column["type"], ", ".join(notes))
    output.show(facts, as_json, title, grid)


def _column(table: Table, name: str) -> dict[str, Any]:
    field = table.schema[name]
    facts: dict[str, Any] = {"name": name, "type": kinds.describe(field.dataType)}
    if facts["type"] == "ndarray":
        facts["sampled"] = _layouts(table, name)
    if notes := {k: v for k, v in field.metadata.items() if not k.startswith("delta.")}:
        facts["metadata"] = notes
    return facts


def _layouts(table: Table, name: str) -> list[dict[str, Any]]:
    """Return the dtypes and shapes in the first rows of a few files, without reading the data."""
    field = table.schema[name]
    children = [field, *field.dataType.fields[:2]]  # type: ignore[attr-defined]
    column, *parts = (f.metadata.get("delta.columnMapping.physicalName", f.name) for f in children)
    found = {}
    for file in table.files[:: max(1, len(table.files) // _SAMPLE_FILES)]:
        with files.open_file(file.uri) as source:
            batches = pq.ParquetFile(source).iter_batches(
                256, columns=[f"{column}.{part}" for part in parts]
            )
            for cell in (row.get(column) for row in _first_rows(batches)):
                if cell:
                    dtype, shape = cell.values()
                    found[dtype, *shape] = {"dtype": dtype, "shape": shape}
    return list(found.values())[:20]


def _first_rows(batches: Iterator[pa.RecordBatch]) -> list[dict[str, Any]]:
    return next((batch.to_pylist() for batch in batches), [])
