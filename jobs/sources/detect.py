"""Detect which kind of source a path is, and open it with the flags that apply to that kind."""

import itertools
import json
from dataclasses import dataclass, fields
from enum import StrEnum

from pyspark.sql import SparkSession

from ndspark.jobs.sources.arrays import NumpyFile
from ndspark.jobs.sources.image_names import is_image
from ndspark.jobs.sources.images.coco import CocoFile
from ndspark.jobs.sources.images.csv_list import ImageCsv, lists_images
from ndspark.jobs.sources.images.folder import ImageFolder, walk_visible_files
from ndspark.jobs.sources.images.listing import ImageLister
from ndspark.jobs.sources.images.source import ImageSource
from ndspark.jobs.sources.parquet import ExistingTable
from ndspark.jobs.sources.source import IngestSource
from ndspark.jobs.sources.text.csv_table import CsvTable
from ndspark.jobs.sources.text.dialect import CsvOptions
from ndspark.jobs.sources.text.json_lines import JsonLines
from ndspark.jobs.sources.text.lines import TextLines
from ndspark.jobs.sources.text.parts import FORMATS, Part, is_data, list_parts
from ndspark.jobs.sources.text.reading import read_lines, split_suffix
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.spark import named


class SourceKind(StrEnum):
    """The kinds of source. Each value is what error messages call that kind."""

    NUMPY = "NumPy"
    CSV = "plain CSV"
    JSON_LINES = "JSON Lines"
    PARQUET = "Parquet"
    TEXT = "text"
    IMAGE_FOLDER = "folder"
    IMAGE_CSV = "CSV of images"
    COCO = "COCO"


# A path can be read in up to two ways: as a plain table, and as a list of images.
Candidates = tuple[SourceKind, SourceKind | None]
_CANDIDATES_BY_SUFFIX: dict[str, Candidates] = {
    "npz": (SourceKind.NUMPY, None),
    "npy": (SourceKind.NUMPY, None),
    "csv": (SourceKind.CSV, SourceKind.IMAGE_CSV),
    "tsv": (SourceKind.CSV, SourceKind.IMAGE_CSV),
    "json": (SourceKind.JSON_LINES, SourceKind.COCO),
    "jsonl": (SourceKind.JSON_LINES, None),
    "ndjson": (SourceKind.JSON_LINES, None),
    "txt": (SourceKind.TEXT, None),
    "parquet": (SourceKind.PARQUET, None),
}

_IMAGE_FLAGS = {"embed", "skip_bad"}
_DIALECT_FLAGS = {"names", "delimiter", "escape", "skip_rows"}
_LABEL_FLAGS = {"label_column", "label_names"}
_ACCEPTED_FLAGS = {
    SourceKind.NUMPY: {"columns"},
    SourceKind.CSV: _DIALECT_FLAGS | {"columns", "decimal"},
    SourceKind.JSON_LINES: {"columns"},
    SourceKind.PARQUET: {"columns"},
    SourceKind.TEXT: {"names"},
    SourceKind.IMAGE_FOLDER: _IMAGE_FLAGS | _LABEL_FLAGS,
    SourceKind.IMAGE_CSV: _IMAGE_FLAGS | _DIALECT_FLAGS | _LABEL_FLAGS | {"images", "path_column"},
    SourceKind.COCO: _IMAGE_FLAGS | {"images"},
}


@dataclass(frozen=True)
class SourceFlags:
    """The flags of `ndspark ingest` that only some kinds of source accept."""

    columns: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    delimiter: str | None = None
    escape: str | None = None
    decimal: str | None = None
    skip_rows: int | None = None
    images: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    label_names: bool = False
    embed: bool = False
    skip_bad: bool = False

    @property
    def in_use(self) -> set[str]:
        """The names of the flags that the user passed."""
        return {flag.name for flag in fields(self) if getattr(self, flag.name) != flag.default}

    @property
    def csv(self) -> CsvOptions:
        """The flags that say how a CSV file is written."""
        return CsvOptions(self.names, self.delimiter, self.escape, self.decimal, self.skip_rows)


def open_source(
    source: str,
    read_as: str | None,
    flags: SourceFlags,
    spark: SparkSession | None,
    *,
    numbered: bool,
) -> IngestSource:
    """Open and check a source.

    `read_as` is the value of `--as`. `spark` is needed only for a table in Spark's catalog.
    `numbered` says that the caller will use the rows' numbers, which a table has only on request.
    """
    kind = _detect_kind(source, read_as, flags)
    if misplaced := flags.in_use - _ACCEPTED_FLAGS[kind]:
        flag = min(misplaced).replace("_", "-")
        raise UserError(f"--{flag} does not apply to this source ({kind}).")
    if kind is SourceKind.NUMPY:
        return NumpyFile(source, flags.columns)
    if kind is SourceKind.PARQUET:
        return ExistingTable(spark, source, numbered=numbered)
    if kind is SourceKind.JSON_LINES:
        return JsonLines(source, _parts(source))
    if kind is SourceKind.TEXT:
        return TextLines(source, _parts(source), *flags.names)
    if kind is SourceKind.CSV:
        return CsvTable(source, _parts(source), flags.csv, flags.columns or None)
    lister = _open_image_lister(kind, source, read_as, flags)
    return ImageSource(lister, embed=flags.embed, skip_bad=flags.skip_bad)


def _parts(source: str) -> list[Part]:
    if files.info(source).is_file:
        return [Part(source)]
    return list_parts(source, walk_visible_files(files.normalize(source)))


def _open_image_lister(
    kind: SourceKind, source: str, read_as: str | None, flags: SourceFlags
) -> ImageLister:
    if kind is SourceKind.COCO:
        return CocoFile(source, flags.images)
    if kind is SourceKind.IMAGE_FOLDER:
        return ImageFolder(
            source, label_column=flags.label_column, labels_are_names=flags.label_names
        )
    return ImageCsv(
        source,
        flags.images,
        options=flags.csv,
        path_column=flags.path_column,
        label_column=flags.label_column,
        labels_are_names=flags.label_names,
        needs_label=read_as is None,
    )


def _detect_kind(source: str, read_as: str | None, flags: SourceFlags) -> SourceKind:
    """Decide by the source's name, then by `--as`, then by the other flags, then by its content."""
    if read_as not in (None, "table", "images"):
        raise unknown("value of --as", str(read_as), ("table", "images"))
    table_kind, image_kind = _candidates(source)
    if table_kind is SourceKind.TEXT and (flags.delimiter or len(flags.names) > 1):
        table_kind = SourceKind.CSV
    if table_kind is SourceKind.IMAGE_FOLDER and read_as == "table":
        return SourceKind.PARQUET  # The folder may hold a table beside its images.
    if image_kind is None and read_as == "images":
        raise UserError(f"--as images does not apply to this source ({table_kind}).")
    if image_kind is None or read_as == "table":
        return table_kind
    image_only_flags = _ACCEPTED_FLAGS[image_kind] - _ACCEPTED_FLAGS[table_kind]
    if read_as == "images" or flags.in_use & image_only_flags:
        return image_kind
    if image_kind is SourceKind.IMAGE_CSV:
        is_table = not lists_images(source, flags.csv)
    elif image_kind is SourceKind.IMAGE_FOLDER:
        is_table = table_kind is not SourceKind.IMAGE_FOLDER
    else:
        is_table = _is_json_lines(source)
    return table_kind if is_table else image_kind


def _candidates(source: str) -> Candidates:
    if named.is_name(source):
        return SourceKind.PARQUET, None
    if not files.exists(source):
        raise UserError(f"{source} does not exist.")
    if not files.info(source).is_file:
        return _folder_kind(source), SourceKind.IMAGE_FOLDER
    suffix, codec = split_suffix(source)
    if suffix not in (FORMATS if codec else _CANDIDATES_BY_SUFFIX):
        raise UserError(
            f"cannot ingest {source}. Expected a folder or: .{', .'.join(_CANDIDATES_BY_SUFFIX)}. "
            "Save a spreadsheet as CSV, and unpack an archive."
        )
    if codec and suffix == "json":  # COCO is read only from a file that is not compressed.
        return SourceKind.JSON_LINES, None
    return _CANDIDATES_BY_SUFFIX[suffix]


def _folder_kind(source: str) -> SourceKind:
    """Tell what a folder holds. Any image decides, then any Parquet file, then a text file."""
    kind = SourceKind.IMAGE_FOLDER
    for path in walk_visible_files(files.normalize(source)):
        if is_image(path):
            return SourceKind.IMAGE_FOLDER
        suffix, _ = split_suffix(path)
        if path.endswith(".parquet"):
            kind = SourceKind.PARQUET
        elif kind is SourceKind.IMAGE_FOLDER and suffix in FORMATS and is_data(path):
            kind, _ = _CANDIDATES_BY_SUFFIX[suffix]
    return kind


def _is_json_lines(source: str) -> bool:
    """Tell JSON Lines from COCO. Hugging Face and Spark give JSON Lines the suffix `.json`."""
    try:
        first_line, *later_lines = itertools.islice(filter(str.strip, read_lines(source)), 2)
        first_row = json.loads(first_line)
    except (ValueError, RecursionError):
        return False
    if not isinstance(first_row, dict):
        return False
    return bool(later_lines) or "images" not in first_row  # COCO may be all on one line.
