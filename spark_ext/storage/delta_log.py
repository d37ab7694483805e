"""Open a Delta table from its log, as plain data.

The deltalake package cannot do this job. It refuses a schema with a UDT in it, which Spark's own
writer records, and it cannot be used in a forked loader worker.
"""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyspark.sql import types as T

from ndspark.spark_ext import files, kinds
from ndspark.spark_ext.conform import FIELD_ID_KEY, PHYSICAL_NAME_KEY, physical_name
from ndspark.spark_ext.errors import UserError, blame_table_file
from ndspark.spark_ext.storage import deletions, delta_actions, partitions, schemas
from ndspark.spark_ext.storage.delta_actions import Action
from ndspark.spark_ext.storage.table import DataFile, Table

# The field metadata that each column mapping mode ignores, even if the log has it.
_IGNORED_METADATA = {"none": (PHYSICAL_NAME_KEY, FIELD_ID_KEY), "name": (FIELD_ID_KEY,), "id": ()}
_MAX_READER_VERSION = 3
_SUPPORTED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantShredding",
    "variantType",
}


def open_delta(uri: str, version: int | None) -> Table:
    """Open a Delta table at a version, by default the latest.

    A field of its schema has a physical name or an id only if the table's mapping mode uses that.
    """
    snapshot = delta_actions.replay(uri, version)
    with blame_table_file(f"{uri}/_delta_log"):
        _check_protocol(uri, snapshot.protocol)
        metadata = snapshot.metadata
        mode = dict(metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none")
        schema_json = json.loads(metadata["schemaString"])
        schema = _without_metadata(schemas.from_json(schema_json), _IGNORED_METADATA[mode.lower()])
        partition_fields = [schema[name] for name in metadata["partitionColumns"]]
        adds = list(snapshot.added.values())
        data_files = _data_files(uri, adds, partition_fields)
        return Table(
            uri,
            "delta",
            schema,
            partition_by=tuple(field.name for field in partition_fields),
            files=data_files,
            version=snapshot.version,
            local_time_partitions=tuple(
                field.name
                for field in partition_fields
                if any(partitions.lacks_zone(_partition_text(add, field), field) for add in adds)
            ),
            udt_columns=schemas.udt_columns(schema_json),
        )


def _check_protocol(uri: str, protocol: Action) -> None:
    version = protocol["minReaderVersion"]
    unsupported = [
        feature
        for feature in protocol.get("readerFeatures") or ()
        if feature.removesuffix("-preview") not in _SUPPORTED_FEATURES
    ]
    if version > _MAX_READER_VERSION or unsupported:
        needs = f"feature {unsupported[0]}" if unsupported else f"reader version {version}"
        raise UserError(
            f"{uri} needs Delta's {needs}, which ndspark lacks. "
            "Read it with Spark's own reader, and give that DataFrame to write_table."
        )


def _without_metadata(data_type: T.DataType, keys: tuple[str, ...]) -> Any:
    """Return a copy of a type in which no field, at any depth, has these keys in its metadata."""
    copy = kinds.map_children(data_type, lambda child: _without_metadata(child, keys))
    if isinstance(copy, T.StructType):
        for field in copy:
            field.metadata = {k: v for k, v in field.metadata.items() if k not in keys}
    return copy


def _partition_text(add: Action, field: T.StructField) -> str | None:
    """Return a file's partition value as the log spells it. Delta reads an empty text as null."""
    return dict(add.get("partitionValues") or {}).get(physical_name(field)) or None


def _data_files(
    uri: str, adds: list[Action], partition_fields: list[T.StructField]
) -> tuple[DataFile, ...]:
    """Return the files of these `add` actions, sorted by name."""
    if files.is_remote(uri):  # Each deletion vector may cost a request.
        with ThreadPoolExecutor(16) as pool:
            data_files = list(pool.map(lambda add: _data_file(uri, add, partition_fields), adds))
    else:
        data_files = [_data_file(uri, add, partition_fields) for add in adds]
    if len({file.uri for file in data_files}) < len(data_files):
        raise ValueError("it lists a file twice")
    return tuple(sorted(data_files, key=lambda file: file.uri))


def _data_file(uri: str, add: Action, partition_fields: list[T.StructField]) -> DataFile:
    path = delta_actions.resolve_path(uri, add["path"])
    partition = {
        field.name: partitions.parse(_partition_text(add, field), field, path)
        for field in partition_fields
    }
    rows = json.loads(add.get("stats") or "{}").get("numRecords")
    if not all(isinstance(n, int) and 0 <= n < 2**63 for n in (add["size"], rows or 0)):
        raise ValueError(f"it gives {path} {add['size']!r} bytes and {rows!r} rows")
    file = DataFile(path, add["size"], partition, rows)
    vector = add.get("deletionVector")
    if not vector:
        return file
    vector_path = deletions.path_of(vector)
    vector_uri = None if vector_path is None else delta_actions.resolve_path(uri, vector_path)
    deleted = deletions.deleted_rows(vector, vector_uri, file.live_rows())
    return dataclasses.replace(file, deleted=deleted)
