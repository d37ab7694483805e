"""A CSV or TSV file as a source of a plain table."""

import itertools
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.jobs.sources.chunking import chunks
from ndspark.jobs.sources.image_names import is_image
from ndspark.jobs.sources.spill import SpillFile
from ndspark.jobs.sources.text import delimited, values
from ndspark.jobs.sources.text.delimited import Record
from ndspark.jobs.sources.text.reading import MAX_COLUMNS
from ndspark.jobs.sources.text.source import Conversion, TextSource
from ndspark.spark_ext.errors import UserError

_HEAD_RECORDS = 30  # The header is looked for among so many first records.
# This matches a short phrase that starts with a letter, other than a float's special values.
_LOOKS_LIKE_A_NAME = re.compile(r"(?!(?i:nan|inf|infinity)$)[^\W\d][\w ]{0,30}")
_MIN_NUMBERED_COLUMNS = 8  # So many consecutive numbers are a header, as pandas writes a matrix.


class CsvTable(TextSource):
    """A delimited file whose columns get the types that their values allow.

    The driver parses the whole file as a stream, because a quoted value can span lines, so no task
    could tell where a record begins. The executors convert the values to their types.
    """

    def __init__(
        self, source: str, names: Sequence[str] = (), *, expect_tabs: bool = False
    ) -> None:
        self._source = source
        self._notes: list[str] = []
        self._dialect = delimited.guess_dialect(
            source, expect_tabs=expect_tabs, column_count=len(names)
        )
        if expect_tabs and self._dialect.quoted:
            self._notes.append("Its quotes enclose values as in CSV, and are no part of the text.")
        header, records = self._split_header(delimited.read_records(source, self._dialect), names)
        if len(header) > MAX_COLUMNS:
            raise UserError(
                f"{source} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}. "
                "Save a matrix as .npy."
            )
        # Semicolons are the usual delimiter in countries that write decimal commas.
        decimal_commas = self._dialect.delimiter == ";"
        self._profiles = [
            values.ColumnProfile(name, decimal_commas=decimal_commas) for name in header
        ]
        rows = self._checked_rows(records, header)
        self._spill = SpillFile(self._profiled_batches(rows), len(header))
        if not self._spill.row_count:
            raise UserError(f"{source} has no rows below its header.")

    def conversion(self, table_types: dict[str, T.DataType]) -> Conversion:
        notes = list(self._notes)
        fields = []
        formats = {}  # These are keyed by the column's position in the file.
        for position, profile in enumerate(self._profiles):
            if not profile.name and profile.is_empty:  # Spreadsheets leave such columns behind.
                continue
            name = profile.name or f"_c{position}"
            value_format = profile.choose_format(table_types.get(name))
            formats[position] = value_format
            fields.append(T.StructField(name, value_format.type))
            if note := profile.note(name, value_format):
                notes.append(note)

        def convert(columns: list[pa.Array]) -> list[pa.Array]:
            return [formats[position].parse(columns[position]) for position in formats]

        return Conversion(fields, convert, notes)

    def _split_header(
        self, records: Iterator[Record], names: Sequence[str]
    ) -> tuple[list[str], Iterator[Record]]:
        """Return the column names, and the records of data. `names` is the value of `--names`."""
        head = list(itertools.islice(records, _HEAD_RECORDS))
        if not any(_has_content(cells) for _, cells in head):
            raise UserError(f"{self._source} has no rows.")
        head = self._skip_title(head, has_header=not names)
        if not names:
            return self._read_header(head), itertools.chain(head[1:], records)
        _, first_cells = head[0]
        if _repeats_names(first_cells, names):
            return list(names), itertools.chain(head[1:], records)
        self._check_no_header(head)
        return list(names), itertools.chain(head, records)

    def _skip_title(self, head: list[Record], *, has_header: bool) -> list[Record]:
        """Drop the empty records at the top, and a title, which fills only the first column."""
        rows = [cells for _, cells in head]
        first = next(index for index, cells in enumerate(rows) if _has_content(cells))
        first_wide = next((i for i, cells in enumerate(rows) if _has_content(cells[1:])), first)
        if first_wide == first:
            return head[first:]
        title = rows[first]
        has_gap_below = not _has_content(rows[first_wide - 1])
        # Above a header, several words or trailing delimiters are enough to mark a title. With no
        # header it could be a row of data, so only an empty row below it marks one.
        reads_as_title = has_header and (len(title) > 1 or " " in title[0])
        if not (has_gap_below or reads_as_title):
            return head[first:]
        line, _ = head[first_wide]
        self._notes.append(f"Passed over the title above line {line}: {title[0]!r:.80}")
        return head[first_wide:]

    def _read_header(self, head: list[Record]) -> list[str]:
        """Return the names in the first record, or refuse it if it looks like data."""
        line, cells = head[0]
        header = [" ".join(cell.split()) for cell in cells]
        numbers = [name for name in header if values.is_number(name)]
        if numbers and not _are_column_numbers(numbers):
            raise UserError(
                f"{self._source} seems to have no header: line {line} holds the number "
                f"{numbers[0]}. Name its {len(header)} columns with --names A,B,... If that line "
                "is the header, give its own names."
            )
        first_row = head[1][1] if len(head) > 1 else []
        for name, cell in zip(header, first_row, strict=False):
            if is_image(cell.strip()):
                self._notes.append(f"Column {name!r} is text. For pictures, pass --path-column.")
        return header

    def _check_no_header(self, head: list[Record]) -> None:
        """Refuse `--names` for a file whose first record has a name above a column of numbers."""
        line, first_row = head[0]
        later_rows = [cells for _, cells in head[1:] if _has_content(cells)]
        if len(later_rows) < 2 or any(map(values.is_number, first_row)):
            return
        for cell, *below in zip(first_row, *later_rows, strict=False):
            name = cell.strip()
            is_name = _LOOKS_LIKE_A_NAME.fullmatch(name) and name not in values.MISSING
            if is_name and all(map(values.is_number, below)):
                raise UserError(
                    f"--names is for a file with no header, but line {line} of {self._source} "
                    f"has {cell!r:.60} above numbers. Leave --names out, and if that line is "
                    "data, put a header above it."
                )

    def _checked_rows(self, records: Iterator[Record], header: list[str]) -> Iterator[list[str]]:
        """Yield the rows that are not empty, each with exactly one value for each column."""
        width = len(header)
        # A row may lack the unnamed columns at the end, and may have extra values that are empty.
        min_width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        empty_rows = 0
        last_row_start = ""
        for line, cells in records:
            if not cells or (width > 1 and not _has_content(cells)):
                empty_rows += 1
                continue
            if len(cells) != width:
                if len(cells) < min_width or _has_content(cells[width:]):
                    raise self._wrong_width_error(line, cells, width)
                cells = (cells + [""] * width)[:width]
            last_row_start = cells[0]
            yield cells
        if last_row_start.strip(" :").lower() in ("total", "grand total", "sum"):
            self._notes.append(
                f"The last row starts with {last_row_start!r}. If it is a footer, remove it."
            )
        if empty_rows:
            self._notes.append(f"Passed over empty rows: {empty_rows:,}")

    def _wrong_width_error(self, line: int, cells: list[str], width: int) -> UserError:
        if self._dialect.quoted:
            delimiter = self._dialect.delimiter
            advice = f"Give each row all its values, and quote those that hold {delimiter!r}."
        else:
            advice = "Give each row all its values. If quotes enclose some, name the file .csv."
        return UserError(
            f"{self._source}, line {line}: {len(cells)} values for {width} columns, starting with "
            f"{cells[0]!r:.60}. {advice} Remove any title or footer."
        )

    def _profiled_batches(self, rows: Iterator[list[str]]) -> Iterator[list[pa.Array]]:
        """Yield the rows as batches of text columns, after adding each to its column's profile."""
        for chunk in chunks(rows, _row_length):
            arrays = [pa.array(cells, pa.string()) for cells in zip(*chunk, strict=True)]
            for profile, array in zip(self._profiles, arrays, strict=True):
                profile.observe(array)
            yield arrays


def _has_content(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _row_length(cells: list[str]) -> int:
    """Return the characters in a row, with one for each delimiter."""
    return sum(map(len, cells)) + len(cells)


def _repeats_names(cells: list[str], names: Sequence[str]) -> bool:
    """Tell whether a record is a header with the names of `--names`, or with blanks for some."""
    if len(cells) != len(names):
        return False
    pairs = zip(cells, names, strict=True)
    return all(cell.strip().lower() in ("", name.lower()) for cell, name in pairs)


def _are_column_numbers(numbers: list[str]) -> bool:
    """Tell whether a header's numbers count up by one from a small start, like indices or years."""
    if len(numbers) < _MIN_NUMBERED_COLUMNS or not numbers[0].isdecimal() or len(numbers[0]) > 4:
        return False
    return numbers == [str(int(numbers[0]) + step) for step in range(len(numbers))]
