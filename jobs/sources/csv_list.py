"""A CSV file of image paths and labels."""

import csv
import functools
import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence

from pyspark.sql import types as T

from ndspark.jobs.sources import delimited, labels, text
from ndspark.jobs.sources.images import Entry, Listing, is_image
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types import pixels

_PATH_NAMES = "path filepath imagepath imgpath filename file imagefile imagename image img uri"
_LABEL_NAMES = "label labels class classname category target"
_HEADER_LINES = 30  # a title or notes may stand above the header


class ImageCsv:
    """Columns are found by their usual names, unless given. The others are kept as text."""

    def __init__(
        self,
        source: str,
        images: str | None = None,
        *,
        names: Sequence[str] = (),
        path_column: str | None = None,
        label_column: str | None = None,
        as_names: bool = False,
        needs_label: bool = True,
    ) -> None:
        self._as_names = as_names
        self._source = files.normalize(source)
        self._root = files.normalize(images or posixpath.dirname(self._source))
        self._first, self._delimiter, header = _find_header(self._source, path_column, names)
        self._width = len(header)
        self._path = _find(header, path_column or _PATH_NAMES, exact=bool(path_column))
        self._label = _find(header, label_column or _LABEL_NAMES, exact=bool(label_column))
        named = {i: name for i, name in enumerate(header) if name and i != self._path}
        if self._label is None and (label_column or (named and needs_label)):
            raise UserError(
                f"{source} has no column named {label_column or 'label'!r}. There are: "
                f"{', '.join(header)}. Name the one with the labels with --label-column."
                + ("" if label_column else " If there is none, pass --as images or --as table.")
            )
        self._others = {i: name for i, name in named.items() if i != self._label}
        self._texts = {_cell(row, self._label) for row in self._rows()}
        if not self._texts:
            raise UserError(f"{source} has no rows.")

    def listing(self, known: labels.Known, columns: dict[str, T.DataType]) -> Listing:
        meaning = labels.Meaning(T.StructType(), {}, {})
        if self._label is not None:
            meaning = labels.interpret(self._texts, known, self._as_names, self._delimiter)
        fields = meaning.fields
        fields.add("path", "string")
        others = {}
        for index, name in self._others.items():
            while name.lower() in map(str.lower, ["image", *fields.names]):
                name += "_"
            fields.add(name, "string")
            others[index] = name

        def entries() -> Iterator[Entry]:
            for row in self._rows():
                path = _cell(row, self._path).replace("\\", "/")
                rest = {name: _cell(row, index) or None for index, name in others.items()}
                label = meaning.values.get(_cell(row, self._label), {})
                yield {"image": _uri(self._root, path), "path": path} | label | rest

        advice = " If the paths start elsewhere, pass --images. If they are only text, --as table."
        return Listing(entries(), fields, {"classes": meaning.classes}, advice=advice)

    def _rows(self) -> Iterator[list[str]]:
        lines = text.lines(self._source, any_ending=True)
        for line, cells in self._records(itertools.islice(lines, self._first, None)):
            row = [cell.strip() for cell in cells]
            if not any(row):
                continue
            if not _cell(row, self._path) or "\0" in _cell(row, self._path):
                raise UserError(f"{self._source}, line {line}: the path is empty or damaged.")
            if any(row[self._width :]) or "\n" in _cell(row, self._label):
                raise UserError(
                    f"{self._source}, line {line}: the values do not fit the header's "
                    f"{self._width} columns. Check its quotes and {self._delimiter!r}."
                )
            yield row

    def _records(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        """Yield each record with the number of its first line.

        A quote that is never closed would swallow the rows after it, so a record of several lines
        must be strict CSV. Any other may have a space after a quote, as typed ones do.
        """
        parse = functools.partial(delimited.parse, delimiter=self._delimiter)
        lines, copy = itertools.tee(lines)
        reader, done = parse(lines), 0
        try:
            for cells in reader:
                if len(own := list(itertools.islice(copy, reader.line_num - done))) > 1:
                    list(parse(own, strict=True))
                yield self._first + done + 1, cells
                done = reader.line_num
        except csv.Error as error:
            raise UserError(
                f"{self._source}, line {self._first + done + 1}: {error}. Check its quotes."
            ) from None


def lists_images(source: str, names: Sequence[str]) -> bool:
    """Tell whether a file has a column of paths by a usual name, and its first rows name images."""
    try:
        first, delimiter, header = _find_header(source, None, names)
    except UserError:
        return False
    column, root = (
        _find(header, _PATH_NAMES, exact=False),
        posixpath.dirname(files.normalize(source)),
    )
    rows = delimited.parse(_head(source, first), delimiter)
    paths = [path for row in rows if (path := _cell(row, column).strip().replace("\\", "/"))]
    if paths and all(path.startswith(("http://", "https://")) for path in paths):
        return False
    return any(map(is_image, paths)) or any(_is_picture(root, path) for path in paths[:5])


def _is_picture(root: str, path: str) -> bool:
    """Look into a local file whose name does not tell. A text that is no path just is not there."""
    try:
        if files.is_remote(uri := _uri(root, path)) and not files.is_remote(root):
            return not posixpath.splitext(path)[1]
        with files.open_file(uri) as file, pixels.open_header(file.read(2**24), path):
            return True
    except (ValueError, OSError):
        return False


def _uri(root: str, path: str) -> str:
    absolute = path.startswith(("/", "~/", "file:/")) or "://" in path
    return files.normalize(path if absolute else files.join(root, path))


def _head(source: str, first: int = 0) -> list[str]:
    lines = itertools.islice(text.lines(source, any_ending=True), first, None)
    return next(text.chunks(lines, len, _HEADER_LINES), [])


def _find_header(
    source: str, path_column: str | None, names: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Return the number of lines before the data, the delimiter, and the column names."""
    lines = _head(source)
    for number, line in enumerate(lines):
        splits = {d: next(delimited.parse([line], d)) for d in delimited.DELIMITERS}
        delimiter = max(splits, key=lambda d: len(splits[d]))
        cells = [cell.strip() for cell in splits[delimiter]]
        header = list(names) or cells
        if _find(header, path_column or _PATH_NAMES, exact=bool(path_column)) is not None:
            return number + (header == cells), delimiter, header
        if any(map(is_image, cells)):  # data already: that is fine if no header came first
            if (
                number == 0
                and is_image(cells[0])
                and len(cells) <= 2
                and not (path_column or names)
            ):
                return 0, delimiter, ["path", "label"][: len(cells)]
            break
    raise UserError(
        f"{source} has no header with a column named {path_column or 'path'!r}. It starts with "
        f"{''.join(lines[:1]).strip()[:200]!r}. Name the column with --path-column, or if there "
        "is no header, all columns with --names."
    )


def _cell(row: list[str], index: int | None) -> str:
    return row[index] if index is not None and index < len(row) else ""


def _find(header: list[str], names: str, *, exact: bool) -> int | None:
    """Return the index of the first of `names` in the header, whatever its case and spacing."""
    keys = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    for name in [names] if exact else names.split():
        if (key := re.sub(r"[\W_]", "", name).lower()) in keys:
            return keys.index(key)
    return None
