"""Tables in Spark's catalog, named `table:catalog.schema.name`: find one, and open it.

Spark reads these tables itself, since only the catalog knows which partitions and columns count.
"""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeGuard

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession

from ndspark.spark_ext import convert, files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import scans, sessions
from ndspark.spark_ext.storage import schemas
from ndspark.spark_ext.storage.table import Table

PREFIX = "table:"
SESSION_CATALOG = "spark_catalog"
_PLAIN_PART = r"[\w-]+"
_PART = rf"{_PLAIN_PART}|`(?:[^`]|``)+`"  # one part of a dotted name, perhaps in backticks
_DOTTED_NAME = re.compile(rf"(?:{_PART})(?:\.(?:{_PART}))*")

# Mistakes that a user can mend, but that Spark reports only once it runs the write.
_RUNTIME_REFUSAL = re.compile(
    r"\[(LOCATION_ALREADY_EXISTS|EXCEED_LIMIT_LENGTH|DELTA_VIOLATE_CONSTRAINT_WITH_VALUES"
    r"|DELTA_NOT_NULL_CONSTRAINT_VIOLATED|DELTA_CANNOT_MODIFY_APPEND_ONLY)\].*"
    r"|(Cannot find catalog plugin|Cannot load catalog|Failed to find the data source)(?!.*delta).*"
)

TableName = tuple[str, ...]  # catalog, schema and name, of which the first ones may be left out


@dataclass(frozen=True, kw_only=True)
class CatalogTable(Table):
    """A table or a view in Spark's catalog.

    Its `files` are empty, since Spark reads it. Its `format` is the catalog's provider, or "view".
    """

    name: TableName
    frame: DataFrame = field(repr=False)  # Spark's own scan of it
    location: str | None  # as Hadoop spells it
    is_managed: bool  # whether dropping it deletes its files
    cluster_by: tuple[str, ...] = ()  # of a Delta table

    @functools.cached_property
    def rows(self) -> int:
        return self.frame.count()

    def input_files(self) -> Iterator[str]:
        """Yield the files that Spark reads, leaving out any in a store that ndspark lacks."""
        for uri in self.frame.inputFiles():
            with suppress(UserError):
                yield scans.normalize_input_file(uri)

    def _file_identities(self) -> list:
        return sorted(self.frame.inputFiles())


def is_name(location: object) -> TypeGuard[str]:
    """Tell whether a location names a table in the catalog, and not a path."""
    return isinstance(location, str) and location.startswith(PREFIX)


def parse(uri: str) -> TableName:
    """Split `table:a.b.c` into its parts, without their backticks."""
    text = uri.removeprefix(PREFIX)
    if not _DOTTED_NAME.fullmatch(text):
        raise UserError(
            f"{uri!r} names no table. Expected {PREFIX}catalog.schema.name or its end, with any "
            "odd part in backticks. For a folder of that name, put ./ before it."
        )
    parts = re.findall(_PART, text)
    return tuple(part[1:-1].replace("``", "`") if part[0] == "`" else part for part in parts)


def sql(name: Sequence[str]) -> str:
    """Spell a dotted name for a SQL statement."""
    return ".".join(map(convert.quoted, name))


def uri_of(name: TableName) -> str:
    """Spell a name as a user writes it, which is the inverse of `parse`."""
    parts = [part if re.fullmatch(_PLAIN_PART, part) else convert.quoted(part) for part in name]
    return PREFIX + ".".join(parts)


def session_options(*locations: object) -> dict[str, bool]:
    """Return the keywords that a new session needs to open any catalog names among these.

    Delta is added whenever it is installed, since a table's format is unknown until a session runs.
    """
    names = [parse(location) for location in locations if is_name(location)]
    if not names or SparkSession.getActiveSession():
        return {}
    uses_session_catalog = any(
        len(name) < 3 or name[0].lower() == SESSION_CATALOG for name in names
    )
    return {"delta": sessions.can_have_delta(), "hive": uses_session_catalog}


def looks_like_catalog_name(spark: SparkSession, location: files.Location) -> bool:
    """Tell whether a path reads as `schema.name`, with a schema that the catalog knows."""
    if not isinstance(location, str) or not _DOTTED_NAME.fullmatch(location):
        return False
    schema = parse(location)[:-1]
    if not schema:
        return False
    # `register` must be the first to use the catalog: it leaves no empty warehouse folder behind.
    sessions.register(spark)
    try:
        return spark.catalog.databaseExists(sql(schema))
    except (PySparkException, Py4JJavaError, UserError):
        return False


def is_in_memory_catalog(spark: SparkSession, name: TableName) -> bool:
    """Tell whether a name belongs to Spark's default catalog, which ends with the session."""
    catalog = name[0] if len(name) > 2 else spark.catalog.currentCatalog()
    plugin = spark.conf.get(f"spark.sql.catalog.{SESSION_CATALOG}", None) or "builtin"
    return (
        catalog.lower() == SESSION_CATALOG
        and plugin.endswith(("builtin", ".DeltaCatalog"))
        and spark.conf.get(sessions.CATALOG_SETTING) != "hive"
    )


@contextmanager
def catalog_errors(uri: str) -> Iterator[None]:
    """Turn the catalog's refusals into a `UserError` of one line, without Spark's query plan."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        text = str(error)
        if refusal := _RUNTIME_REFUSAL.search(text):
            text = refusal[0]
        elif not isinstance(error, AnalysisException) or "find the data source" in text:
            raise  # If Delta's jars are missing, the module `tables` explains that.
        reason = text.strip().partition("\n")[0].partition(" SQLSTATE")[0]
        raise UserError(f"{uri}: {reason}") from None


def find(spark: SparkSession, uri: str, version: int | None = None) -> CatalogTable | None:
    """Open a table in the catalog, or return None if there is none of that name."""
    name = parse(uri)
    # Spark's SQL reads delta.`/some/path` as a folder, which would bypass our own checks of it.
    if len(name) == 2 and name[0].lower() in ("delta", "parquet") and "/" in name[1]:
        raise UserError(f"{uri} is no entry in the catalog. Give the path alone: {name[1]}")
    with catalog_errors(uri):
        return _open(spark, name, version) if spark.catalog.tableExists(sql(name)) else None


def open_named(spark: SparkSession, uri: str, version: int | None) -> CatalogTable:
    """Open a table in the catalog, which must exist."""
    if table := find(spark, uri, version):
        return table
    message = f"the catalog has no {uri}."
    if is_in_memory_catalog(spark, parse(uri)):
        message += " This session has no metastore: start one with session(hive=True)."
    raise UserError(message)


def table_details(spark: SparkSession, name: TableName) -> dict[str, str]:
    """Return the details that DESCRIBE EXTENDED gives, such as "Location" and "Provider"."""
    details: dict[str, str] = {}
    # They come last. The rows before them are the table's columns, which may have any names.
    for key, value, *_ in reversed(spark.sql(f"DESCRIBE TABLE EXTENDED {sql(name)}").collect()):
        if key == "# Detailed Table Information":
            break
        details[key] = value
    return details


def _open(spark: SparkSession, name: TableName, version: int | None) -> CatalogTable:
    entry = spark.catalog.getTable(sql(name))
    catalog = [entry.catalog] if entry.catalog else []
    name = (*catalog, *(entry.namespace or ()), entry.name)
    is_view = entry.isTemporary or entry.tableType == "VIEW"
    if not entry.isTemporary:  # Spark's cached listing may lack what other sessions have written.
        spark.catalog.refreshTable(sql(name))
    details = {} if is_view else table_details(spark, name)
    format = "view" if is_view else details.get("Provider", "plug-in").lower()
    reader = spark.read
    if format == "delta":
        version = _delta_version(spark, name, version)
        reader = reader.option("versionAsOf", version)
    elif version is not None:
        raise UserError(f"{uri_of(name)} is {format}, which has no versions. Delta tables do.")
    frame = reader.table(sql(name))
    schema_json = _schema_json(frame)
    partition_by, cluster_by = _partitions_and_clustering(spark, name, format)
    return CatalogTable(
        uri_of(name),
        format,
        schemas.from_json(schema_json),
        partition_by,
        files=(),
        version=version,
        udt_columns=schemas.udt_columns(schema_json),
        name=name,
        frame=frame,
        location=details.get("Location"),
        is_managed=details.get("Type") == "MANAGED",
        cluster_by=cluster_by,
    )


def _delta_version(spark: SparkSession, name: TableName, requested: int | None) -> int:
    latest = spark.sql(f"DESCRIBE HISTORY {sql(name)} LIMIT 1").collect()[0].version
    if requested is None:
        return latest
    if not 0 <= requested <= latest:
        raise UserError(f"{uri_of(name)} has versions up to {latest}, and no {requested}.")
    return requested


def _schema_json(frame: DataFrame) -> dict:
    """Return a schema from the JVM, since `frame.schema` would import the classes that it names.

    Spark Connect offers no way around that import.
    """
    if sessions.is_spark_connect(frame.sparkSession):
        return json.loads(frame.schema.json())
    return json.loads(frame._jdf.schema().json())


def _partitions_and_clustering(
    spark: SparkSession, name: TableName, format: str
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if format == "view":
        return (), ()
    if format == "delta":  # Its partition columns need not be in the schema's order.
        [detail] = spark.sql(f"DESCRIBE DETAIL {sql(name)}").collect()
        return tuple(detail.partitionColumns), tuple(detail.clusteringColumns or ())
    columns = spark.catalog.listColumns(sql(name))
    return tuple(column.name for column in columns if column.isPartition), ()
