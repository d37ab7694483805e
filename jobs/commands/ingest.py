"""`ndspark ingest`: files into a table."""

from typing import Annotated, Any

import typer
from pyspark.sql import DataFrame, SparkSession

from jobs import options, output
from jobs.sources import labels
from jobs.sources.arrays import ArrayFile
from jobs.sources.coco import CocoFile
from jobs.sources.csv_list import ImageCsv
from jobs.sources.folder import ImageFolder
from jobs.sources.images import Listing, Manifest
from spark_ext import files, write_table
from spark_ext.errors import UserError, unknown
from spark_ext.targets import check_target

_MODES = ("error", "append", "overwrite")
_KINDS = {"npz": "NumPy", "npy": "NumPy", "csv": "CSV", "tsv": "CSV", "json": "COCO"}
_FLAGS = {
    "NumPy": {"columns"},
    "folder": {"embed", "skip-bad"},
    "CSV": {"embed", "skip-bad", "images", "path-column", "label-column", "label-names"},
    "COCO": {"embed", "skip-bad", "images"},
}
Text = str | None


def command(
    source: Annotated[str, typer.Argument(help="A .npz, .npy, .csv, COCO .json, or image folder.")],
    table: Annotated[str, typer.Argument(help="The table to write.")],
    format: Annotated[Text, typer.Option(help="parquet or delta. By default the table's.")] = None,
    mode: Annotated[str, typer.Option(help="error, append or overwrite.")] = "error",
    columns: Annotated[list[str] | None, typer.Option(help="The arrays to take: A,B.")] = None,
    images: Annotated[Text, typer.Option(help="The folder that image paths start from.")] = None,
    path_column: Annotated[Text, typer.Option(help="The CSV's column of paths.")] = None,
    label_column: Annotated[Text, typer.Option(help="The CSV's column of labels.")] = None,
    label_names: Annotated[bool, typer.Option("--label-names", help="Labels are names.")] = False,
    embed: Annotated[bool, typer.Option("--embed", help="Store bytes, not URIs.")] = False,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Omit corrupt images.")] = False,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Make a table from NumPy arrays, an image folder, a CSV of images, or COCO annotations."""
    if mode not in _MODES:
        raise unknown("mode", mode, _MODES)
    target = check_target(table, format, mode)
    kind = _kind(source)
    given = {"columns": columns, "images": images, "embed": embed, "skip-bad": skip_bad}
    given |= {"path-column": path_column, "label-column": label_column, "label-names": label_names}
    for flag, value in given.items():
        if value and flag not in _FLAGS[kind]:
            raise UserError(f"--{flag} does not apply to a {kind} source.")

    opened: ArrayFile | ImageFolder | ImageCsv | CocoFile
    if kind == "NumPy":
        opened = ArrayFile(source, options.names(columns))
    elif kind == "CSV":
        opened = ImageCsv(
            source, images, path_column=path_column, label_column=label_column, as_names=label_names
        )
    else:
        opened = CocoFile(source, images) if kind == "COCO" else ImageFolder(source)

    spark = options.start_spark(master, table, delta=target.format == "delta", progress=True)
    facts: dict[str, Any]
    if isinstance(opened, ArrayFile):
        df, facts = opened.frame(spark), {"rows": opened.rows}
    else:
        listing = opened.listing(labels.known_classes(spark, target.appends_to))
        df, facts = _image_rows(spark, listing, embed, skip_bad)
    write_table(df, table, format=target.format, mode=mode)
    facts = {"table": target.uri, "format": target.format, "columns": df.columns, **facts}
    output.show(facts, as_json, *_summary(facts))


def _kind(source: str) -> str:
    if not files.exists(source):
        raise UserError(f"{source} does not exist.")
    if not files.info(source).is_file:
        return "folder"
    suffix = source.rpartition(".")[2].lower()
    if suffix not in _KINDS:
        raise UserError(f"cannot ingest {source}. Expected a folder or: .{', .'.join(_KINDS)}.")
    return _KINDS[suffix]


def _image_rows(
    spark: SparkSession, listing: Listing, embed: bool, skip_bad: bool
) -> tuple[DataFrame, dict[str, Any]]:
    manifest = Manifest(spark, listing)
    bad = manifest.find_bad(stop=not skip_bad)
    if len(bad) == manifest.rows:
        raise UserError(f"none of the {len(bad)} images can be read. The first: {bad[0][1]}")
    facts = {
        "rows": manifest.rows - len(bad),
        "skipped": len(bad),
        "bad": [{"uri": uri, "reason": reason} for uri, reason in bad],
    }
    return manifest.frame(embed=embed, omit={uri for uri, _ in bad}), facts | listing.facts


def _summary(facts: dict[str, Any]) -> list[str]:
    lines = [f"Wrote {facts['rows']:,} rows to {facts['table']}: {', '.join(facts['columns'])}"]
    if facts.get("classes"):
        lines.append(f"Classes: {len(facts['classes']):,}")
    if facts.get("ignored"):
        lines.append(f"Ignored files that are not images: {facts['ignored']:,}")
    if facts.get("skipped"):
        lines.append(f"Skipped bad images: {facts['skipped']:,}")
        lines += [f"  {item['reason']}" for item in facts["bad"]]
    return lines
