"""A CSV file of image paths and labels."""

import csv
import functools
import io
import itertools
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import types as T

from jobs.sources import labels
from jobs.sources.images import Entry, Listing, is_image
from spark_ext import files
from spark_ext.errors import UserError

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
        path_column: str | None = None,
        label_column: str | None = None,
        as_names: bool = False,
    ) -> None:
        self._as_names = as_names
        self._source = files.normalize(source)
        self._root = files.normalize(images or posixpath.dirname(self._source))
        self._first, self._delimiter, header = self._find_header(path_column)
        self._width = len(header)
        self._path = _find(header, path_column or _PATH_NAMES, exact=bool(path_column))
        self._label = _find(header, label_column or _LABEL_NAMES, exact=bool(label_column))
        named = {i: name for i, name in enumerate(header) if name and i != self._path}
        if self._label is None and (label_column or named):
            raise UserError(
                f"{source} has no column named {label_column or 'label'!r}. There are: "
                f"{', '.join(header)}. Name the one with the labels with --label-column."
            )
        self._others = {i: name for i, name in named.items() if i != self._label}
        self._texts = {_cell(row, self._label) for row in self._rows()}
        if not self._texts:
            raise UserError(f"{source} has no rows.")

    def listing(self, known: dict[str, int]) -> Listing:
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
                absolute = path.startswith(("/", "~/", "file:/")) or "://" in path
                uri = files.normalize(path if absolute else files.join(self._root, path))
                rest = {name: _cell(row, index) or None for index, name in others.items()}
                label = meaning.values.get(_cell(row, self._label), {})
                yield {"image": uri, "path": path} | label | rest

        return Listing(entries(), fields, facts={"classes": meaning.classes})

    @contextmanager
    def _text(self) -> Iterator[io.TextIOWrapper]:
        with io.TextIOWrapper(files.open_file(self._source), "utf-8-sig", newline="") as text:
            try:
                yield text
            except UnicodeDecodeError:
                raise UserError(f"{self._source} is not UTF-8. Save it as 'CSV UTF-8'.") from None
            except csv.Error as error:
                raise UserError(
                    f"{self._source} is not valid CSV: {error}. Check its quotes."
                ) from None

    def _find_header(self, path_column: str | None) -> tuple[int, str, list[str]]:
        """Return the number of lines before the data, the delimiter, and the column names."""
        with self._text() as text:
            lines = list(itertools.islice(text, _HEADER_LINES))
        for number, line in enumerate(lines):
            splits = {
                d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in ",;\t|"
            }
            delimiter = max(splits, key=lambda d: len(splits[d]))
            cells = [cell.strip() for cell in splits[delimiter]]
            if _find(cells, path_column or _PATH_NAMES, exact=bool(path_column)) is not None:
                return number + 1, delimiter, cells
            if any(map(is_image, cells)):  # data already: that is fine if no header came first
                if number == 0 and is_image(cells[0]) and len(cells) <= 2 and not path_column:
                    return 0, delimiter, ["path", "label"][: len(cells)]
                break
        raise UserError(
            f"{self._source} has no header with a column named {path_column or 'path'!r}. It "
            f"starts with {''.join(lines[:1]).strip()[:200]!r}. Name the column with --path-column."
        )

    def _rows(self) -> Iterator[list[str]]:
        with self._text() as text:
            for line, cells in self._records(itertools.islice(text, self._first, None)):
                row = [cell.strip() for cell in cells]
                if not any(row):
                    continue
                if not _cell(row, self._path):
                    raise UserError(f"{self._source}, line {line}: the path is empty.")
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
        parse = functools.partial(csv.reader, delimiter=self._delimiter, skipinitialspace=True)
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


def _cell(row: list[str], index: int | None) -> str:
    return row[index] if index is not None and index < len(row) else ""


def _find(header: list[str], names: str, *, exact: bool) -> int | None:
    """Return the index of the first of `names` in the header, whatever its case and spacing."""
    keys = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    for name in [names] if exact else names.split():
        if (key := re.sub(r"[\W_]", "", name).lower()) in keys:
            return keys.index(key)
    return None
