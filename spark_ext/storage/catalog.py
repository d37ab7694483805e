"""Tell what format of table lies at a location, and open it."""

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import commit, delta_log, listing, parquet_folder
from ndspark.spark_ext.storage.table import Table


def table_format(location: files.Location) -> str | None:
    """Return "delta" if a location has a Delta log, else "parquet", or None if nothing is there."""
    with commit.read_lock(files.normalize(location)):
        if files.exists(files.join(location, "_delta_log")):
            return "delta"
        return "parquet" if files.exists(location) else None


def open_table(location: files.Location, version: int | None = None) -> Table:
    """Open a Delta table, a Parquet folder or one Parquet file."""
    uri = files.normalize(location)
    try:
        format = table_format(uri)
        if format is None:
            raise UserError(f"there is no table at {uri}.")
        if format == "delta":
            return delta_log.open_delta(uri, version)
        if version is not None:
            raise UserError(f"{uri} is a Parquet table, which has no versions. Delta tables do.")
        check_not_partition(uri)
        with commit.read_lock(uri):
            return parquet_folder.open_parquet(uri)
    except OSError as error:  # such as no permission, wrong keys, or a server that does not answer
        raise UserError(f"cannot open {uri}: {error}") from None


def check_not_partition(uri: str) -> None:
    """Refuse a partition folder of a Delta table or a streaming sink.

    Such a folder may hold files that the table's log has removed, or has never committed.
    """
    root = uri
    while "=" in root.rpartition("/")[2]:
        root = root.rpartition("/")[0]
        for log in ("_delta_log", listing.STREAM_LOG):
            if files.exists(f"{root}/{log}"):
                raise UserError(
                    f"{uri} is part of the table {root}, and only its {log} tells which rows "
                    "count. Name that table, and filter by the partition."
                )
