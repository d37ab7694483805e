"""A CSV file that lists images, with a path and usually a label in each row."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from pyspark.sql import types as T

from ndspark.jobs.sources.image_names import is_image
from ndspark.jobs.sources.images import labels
from ndspark.jobs.sources.images.columns import LABEL_NAMES, PATH_NAMES, find_column, unused_name
from ndspark.jobs.sources.images.listing import Entry, ImageListing
from ndspark.jobs.sources.text import reading, splitting
from ndspark.jobs.sources.text.dialect import CsvOptions, find_delimiter, find_escape
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types import pixels

_HEAD_ROWS = 30  # The header is looked for in so many rows, as a title may stand above it.
_MAX_FILES_PROBED = 5
_PROBE_BYTES = 2**24


class _CsvHeader(NamedTuple):
    """A file's column names, and what is needed to read the rows below them."""

    names: list[str]
    dialect: splitting.Dialect  # It skips all the lines above the data.


class ImageCsv:
    """Lists the images of a CSV file.

    The columns of paths and of labels are found by their usual names, unless they are given. All
    other named columns are kept as text. Relative paths start from `images`, or else from the
    file's folder. With `needs_label`, a file that has other columns must have one of labels.
    """

    def __init__(
        self,
        source: str,
        images: str | None = None,
        *,
        options: CsvOptions = CsvOptions(),  # noqa: B008
        path_column: str | None = None,
        label_column: str | None = None,
        labels_are_names: bool = False,
        needs_label: bool = True,
    ) -> None:
        self._labels_are_names = labels_are_names
        self._source = files.normalize(source)
        self._root = files.normalize(images or posixpath.dirname(self._source))
        self._header = _find_header(self._source, path_column, options)
        dialect = self._header.dialect
        escape = options.escape or find_escape([self._source], dialect, is_tsv=False)
        self._dialect = dialect._replace(escape=escape)
        self._path_index = find_column(self._header.names, path_column, PATH_NAMES)
        self._label_index = find_column(self._header.names, label_column, LABEL_NAMES)
        self._other_columns = {
            index: name
            for index, name in enumerate(self._header.names)
            if name and index not in (self._path_index, self._label_index)
        }
        if self._label_index is None and (label_column or (self._other_columns and needs_label)):
            message = (
                f"{source} has no column named {label_column or 'label'!r}. There are: "
                f"{', '.join(self._header.names)}. Name the one with the labels with "
                "--label-column."
            )
            if not label_column:
                message += " If there is none, pass --as images or --as table."
            raise UserError(message)
        self._label_texts = {_cell(row, self._label_index) for row in self._checked_rows()}
        if not self._label_texts:
            raise UserError(f"{source} has no rows.")

    def listing(
        self, table_classes: labels.ClassNumbers, table_types: dict[str, T.DataType]
    ) -> ImageListing:
        if self._label_index is None:
            encoding = labels.LabelEncoding(T.StructType(), values={}, classes={})
        else:
            encoding = labels.encode_labels(
                self._label_texts,
                table_classes,
                are_names=self._labels_are_names,
                delimiter=self._dialect.delimiter,
            )
        fields = T.StructType(list(encoding.fields)).add("path", "string")
        other_columns = {}
        for index, name in self._other_columns.items():
            other_columns[index] = unused_name(name, fields)
            fields.add(other_columns[index], "string")
        advice = " If the paths start elsewhere, pass --images. If they are only text, --as table."
        entries = self._entries(encoding, other_columns)
        return ImageListing(entries, fields, {"classes": encoding.classes}, advice=advice)

    def _entries(
        self, encoding: labels.LabelEncoding, other_columns: dict[int, str]
    ) -> Iterator[Entry]:
        for row in self._checked_rows():
            path = _cell(row, self._path_index).replace("\\", "/")
            label = encoding.values.get(_cell(row, self._label_index), {})
            others = {name: _cell(row, index) or None for index, name in other_columns.items()}
            yield {"image": _resolve(self._root, path), "path": path, **label, **others}

    def _checked_rows(self) -> Iterator[list[str]]:
        """Yield the rows that are not empty, with the spaces around their values removed."""
        width = len(self._header.names)
        blocks = splitting.checked_blocks(self._source, self._dialect)
        records = (row for block in blocks for row in splitting.split_rows(block, self._dialect))
        for line, cells in records:
            row = [cell.strip() for cell in cells]
            if not any(row):
                continue
            path = _cell(row, self._path_index)
            if not path or "\0" in path:
                raise UserError(f"{self._source}, line {line}: the path is empty or damaged.")
            if any(row[width:]) or "\n" in _cell(row, self._label_index):
                raise UserError(
                    f"{self._source}, line {line}: the values do not fit the header's "
                    f"{width} columns. Check its quotes and {self._dialect.delimiter!r}."
                )
            yield row


def lists_images(source: str, options: CsvOptions) -> bool:
    """Tell whether a file has a column of paths by a usual name, and its first rows name images."""
    try:
        header = _find_header(source, None, options)
    except UserError:
        return False
    path_index = find_column(header.names, None, PATH_NAMES)
    cells = (_cell(row, path_index).strip() for _, row in _head(source, header.dialect))
    paths = [cell.replace("\\", "/") for cell in cells if cell]
    if all(path.startswith(("http://", "https://")) for path in paths):  # We fetch no web address.
        return False
    if any(map(is_image, paths)):
        return True
    root = posixpath.dirname(files.normalize(source))
    return any(_opens_as_image(root, path) for path in paths[:_MAX_FILES_PROBED])


def _opens_as_image(root: str, path: str) -> bool:
    """Tell by its content whether a file is an image. A text that names no file is not one."""
    try:
        uri = _resolve(root, path)
        if files.is_remote(uri) and not files.is_remote(root):
            # A guess is no reason to contact a store, so count a key with no suffix as an image.
            return not posixpath.splitext(path)[1]
        with files.open_file(uri) as file, pixels.open_header(file.read(_PROBE_BYTES), path):
            return True
    except (ValueError, OSError):
        return False


def _resolve(root: str, path: str) -> str:
    """Return the URI of a listed path, which starts from `root` unless it is absolute."""
    is_absolute = path.startswith(("/", "~/", "file:/")) or "://" in path
    return files.normalize(path if is_absolute else files.join(root, path))


def _head(source: str, dialect: splitting.Dialect) -> list[splitting.Record]:
    block = (dialect.skip_lines + 1, reading.read_sample(source, dialect.skip_lines))
    return list(itertools.islice(splitting.split_rows(block, dialect), _HEAD_ROWS))


def _find_header(source: str, path_column: str | None, options: CsvOptions) -> _CsvHeader:
    """Find the first row that names the column of paths."""
    dialect = find_delimiter(source, options, is_list=True)
    dialect = dialect._replace(escape=options.escape or dialect.escape)
    head = _head(source, dialect)
    for index, (line, row) in enumerate(head):
        cells = [cell.strip() for cell in row]
        header = list(options.names) or cells
        if find_column(header, path_column, PATH_NAMES) is not None:
            # With `--names`, this row may be data.
            last_line = splitting.last_line((line, row), dialect) if header == cells else line - 1
            return _CsvHeader(header, dialect._replace(skip_lines=last_line))
        if any(map(is_image, cells)):
            # The data has begun with no header. That is clear only for `path` or `path,label`.
            is_bare_list = index == 0 and is_image(cells[0]) and len(cells) <= 2
            if is_bare_list and not path_column and not options.names:
                return _CsvHeader(["path", "label"][: len(cells)], dialect)
            break
    first_line = dialect.delimiter.join(head[0][1]) if head else ""
    raise UserError(
        f"{source} has no header with a column named {path_column or 'path'!r}. It starts with "
        f"{first_line[:200]!r}. Name the column with --path-column, or if there "
        "is no header, all columns with --names."
    )


def _cell(row: list[str], index: int | None) -> str:
    """Return a row's value, or "" if the row is too short or there is no such column."""
    return row[index] if index is not None and index < len(row) else ""
