"""Open a Delta table's log with deltalake, and copy what it says into plain data.

deltalake panics in a forked child of a process that has used it, so nothing of it is kept.
"""

import json
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from spark_ext import files, kinds
from spark_ext.catalog import DataFile, Table
from spark_ext.errors import UserError, require


def has_commits(uri: str) -> bool:
    """Tell a table from the empty log that a failed first write leaves."""
    return any(name[0].isdigit() for name in files.walk(files.join(uri, "_delta_log")))


def physical_name(field: T.StructField) -> str:
    """Return a field's name in the data files. Under column mapping it outlives any renaming."""
    return str((field.metadata or {}).get("delta.columnMapping.physicalName", field.name))


def open_delta(uri: str, version: int | None) -> Table:
    deltalake = require("deltalake", "delta")
    if not has_commits(uri):
        raise UserError(f"the write of {uri} never finished. Write it again.")
    try:
        log = deltalake.DeltaTable(uri, storage_options=_storage_options(uri))
        if version is not None:
            if version not in range(log.version() + 1):
                raise UserError(f"{uri} has versions 0 to {log.version()}, not {version!r}.")
            log.load_as_version(int(version))
        schema = kinds.from_json(json.loads(log.schema().to_json()))
        partition_by = tuple(log.metadata().partition_columns)
        return Table(uri, "delta", schema, partition_by, _data_files(uri, log), log.version())
    except deltalake.exceptions.DeltaError as error:
        raise UserError(f"cannot open the Delta table {uri}: {error}") from None


def _storage_options(uri: str) -> dict[str, str]:
    if not files.is_s3(uri):
        return {}
    options = {"AWS_REGION": files.s3_region()}
    if endpoint := files.s3_endpoint():
        options |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"}
    return options


def _data_files(uri: str, log: Any) -> tuple[DataFile, ...]:
    deleted = {}
    if "deletionVectors" in (log.protocol().reader_features or ()):
        for batch in pa.RecordBatchReader.from_stream(log.deletion_vectors()):
            for path, kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
                positions = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
                deleted[_resolve(uri, path.as_py()).rpartition("/")[2]] = positions
    actions = pa.table(log.get_add_actions(flatten=False))
    wanted = {"path", "size_bytes", "num_records", "partition"}
    found = []
    for row in actions.select(
        [name for name in actions.column_names if name in wanted]
    ).to_pylist():
        path = _resolve(uri, row["path"])
        partition = row.get("partition") or {}
        gone = deleted.get(path.rpartition("/")[2])
        found.append(DataFile(path, row["size_bytes"], partition, row.get("num_records"), gone))
    return tuple(sorted(found, key=lambda file: file.uri))


def _resolve(uri: str, path: str) -> str:
    """The log holds URL-encoded paths, relative to the table unless it is a shallow clone."""
    if path.startswith("file:/"):
        return files.normalize(path)
    return files.normalize(unquote(path)) if files.is_s3(path) else f"{uri}/{unquote(path)}"
