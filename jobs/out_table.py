"""What `predict` and `nearest` share about the table that they write."""

from typing import Annotated

import typer
from pyspark.sql import SparkSession

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import named, saving
from ndspark.spark_ext.storage.catalog import table_format
from ndspark.spark_ext.storage.table import Table

Out = Annotated[str, typer.Option(metavar="TABLE", help="A folder to write, or table:NAME.")]
Format = Annotated[str | None, typer.Option(help="parquet, the default, or delta.")]


def exists(spark: SparkSession | None, uri: str) -> bool:
    if spark and named.is_name(uri):
        return spark.catalog.tableExists(named.sql(named.parse(uri)))
    return bool(table_format(uri) and files.walk(uri))


def check_apart(
    spark: SparkSession | None, data: Table, flag: str, out: str, overwrite: bool
) -> None:
    """Refuse an output that would change the table that is being read, which `flag` gave."""
    data_folder, out_folder = _folder_of(spark, data.uri), _folder_of(spark, out)
    if data_folder.startswith(out_folder) or out_folder.startswith(data_folder):
        raise UserError(f"--out and {flag} are one table, or one holds the other. Write elsewhere.")
    if overwrite and isinstance(data, named.CatalogTable):
        read_files = data.input_files()  # It may be a view, whose files can be anywhere.
        if any(file.startswith(out_folder) for file in read_files):
            raise UserError(f"{data.uri} reads the files of --out, {out}. Write elsewhere.")


def _folder_of(spark: SparkSession | None, uri: str) -> str:
    """Return where a table is, with a final slash. One that has no folder goes by its name."""
    if spark and named.is_name(uri):
        location = saving.folder_of(spark, uri) or getattr(named.find(spark, uri), "uri", uri)
    else:
        location = files.normalize(uri)
    return f"{location}/"
