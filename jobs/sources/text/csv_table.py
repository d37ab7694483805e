"""A CSV or TSV file, or a folder of them, as a source of a plain table."""

import itertools
import posixpath
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.jobs.sources.image_names import is_image
from ndspark.jobs.sources.text import header, reading, splitting, values
from ndspark.jobs.sources.text.dialect import CsvOptions, find_delimiter, find_escape
from ndspark.jobs.sources.text.parts import Part
from ndspark.jobs.sources.text.source import Conversion, TextSource
from ndspark.jobs.sources.text.splitting import Record, has_content
from ndspark.spark_ext.errors import UserError

_HEAD_ROWS = 30  # The header is looked for among so many first rows.


class CsvTable(TextSource):
    """Delimited files whose columns get the types that their values allow.

    The driver parses each file as a stream, because a quoted value can span lines, so no task could
    tell where a row begins. A column of ambiguous numbers is refused if it is `wanted`, as all are
    by default.
    """

    def __init__(
        self,
        source: str,
        parts: Sequence[Part],
        options: CsvOptions,
        wanted: Collection[str] | None = None,
    ) -> None:
        self._options = options
        self._wanted = wanted
        self._notes: list[str] = []
        self._empty_rows = 0
        paths = [part.path for part in parts]
        fullest = max(paths, key=lambda path: len(reading.read_sample(path)))
        dialect = find_delimiter(fullest, options)
        is_tsv = dialect.delimiter == "\t" and reading.split_suffix(fullest)[0] != "csv"
        escape = options.escape or find_escape(paths, dialect, is_tsv=is_tsv)
        if is_tsv and not options.escape and escape != splitting.NO_QUOTING:
            self._notes.append("Its quotes enclose values as in CSV, and are no part of the text.")
        self._dialect = dialect._replace(escape=escape)
        self._header: list[str] = []
        self._skip_lines = {path: self._read_head(path) for path in paths}
        self._profiles = [values.ColumnProfile(name) for name in self._header]
        super().__init__(source, parts, len(self._header))
        if self._empty_rows:
            self._notes.append(f"Passed over empty rows: {self._empty_rows:,}")

    def _conversion(self, table_types: dict[str, T.DataType]) -> Conversion:
        notes = list(dict.fromkeys(self._notes))  # Each part may have added the same note.
        fields = []
        formats = {}  # These are keyed by the column's position in the file.
        shown = {"".join(profile.decimal_marks) for profile in self._profiles} & {".", ","}
        for position, profile in enumerate(self._profiles):
            if not profile.name and profile.is_empty:  # Spreadsheets leave such columns behind.
                continue
            name = profile.name or f"_c{position}"
            mark = self._options.decimal or self._decimal_mark(profile, shown)
            is_wanted = self._wanted is None or name in self._wanted
            if not mark and is_wanted and table_types.get(name) != T.StringType():
                raise UserError(
                    f"column {name!r} holds {profile.marked_example!r}, which may be thousands or "
                    "a fraction. Give the file's decimal mark: --decimal . or --decimal ,"
                )
            formats[position] = profile.choose_format(table_types.get(name), mark)
            fields.append(T.StructField(name, formats[position].type))
            if note := profile.note(name, formats[position]):
                notes.append(note)

        def convert(columns: list[pa.Array]) -> list[pa.Array]:
            return [formats[position].parse(columns[position]) for position in formats]

        return Conversion(fields, convert, notes)

    def _decimal_mark(self, profile: values.ColumnProfile, shown: set[str]) -> str:
        """Return a column's decimal mark, or "" if in doubt. Other columns have those `shown`."""
        # Semicolons go with decimal commas. In other files, 4,5 may as well be a list.
        usual = {".", ","} if self._dialect.delimiter == ";" else {"."}
        if len(profile.decimal_marks) < 2:
            return min(profile.decimal_marks & usual, default=".")
        if not shown and "." in profile.marked_example:
            shown = usual
        return min(shown) if len(shown) == 1 and shown <= usual else ""

    def _read_head(self, path: str) -> int:
        """Find a file's header, which all parts must share. Return the lines above its data."""
        options = self._options._replace(delimiter=self._dialect.delimiter)
        dialect = self._dialect._replace(skip_lines=find_delimiter(path, options).skip_lines)
        block = next(splitting.checked_blocks(path, dialect, reading.SAMPLE_LENGTH), (1, ""))
        head = list(itertools.islice(splitting.split_rows(block, self._dialect), _HEAD_ROWS))
        names = list(self._options.names)
        if not _is_spark_part(path):
            head = list(itertools.dropwhile(lambda row: not has_content(row[1]), head))
            length = header.title_length(head, has_header=not names, spaced=self._dialect.spaced)
            if length and self._options.skip_rows is None:
                title, head = head[0][1][0], head[length:]
                self._notes.append(f"Passed over the title above line {head[0][0]}: {title!r:.80}")
        if not head:
            return dialect.skip_lines
        line, cells = head[0]
        has_header = not names or header.repeats_names(cells, names)
        may_guess = self._options.skip_rows is None
        if may_guess and not has_header and header.starts_with_names(head, min_rows=2):
            raise UserError(
                f"--names is for a file with no header, but line {line} of {path} has names above "
                "numbers. Leave --names out. If that line is data, pass --skip-rows 0."
            )
        below = [row for row in head[1:] if has_content(row[1])]
        is_set_apart = below and (not all(cells) or below[0] != head[1] or self._dialect.spaced)
        if may_guess and not names and is_set_apart and header.starts_with_names(below, 2):
            raise UserError(
                f"the header of {path} may be line {line} or line {below[0][0]}. Give the number "
                "of lines above it with --skip-rows."
            )
        first_row = below[0][1] if below and not names else []
        names = names or header.checked_names(path, line, cells, first_row)
        if self._header and names != self._header:
            raise UserError(
                f"{path} starts with {', '.join(names):.200}, but an earlier part with "
                f"{', '.join(self._header):.200}. If the parts have no header, pass --names A,B,..."
            )
        self._header = names
        for name, cell in zip(names, first_row, strict=False):
            if is_image(cell.strip()):
                self._notes.append(f"Column {name!r} is text. For pictures, pass --path-column.")
        return splitting.last_line(head[0], dialect) if has_header else line - 1

    def _batches(self, path: str) -> Iterator[list[pa.Array]]:
        dialect = self._dialect._replace(skip_lines=self._skip_lines[path])
        last_start = ""
        for block in splitting.checked_blocks(path, dialect):
            columns = splitting.split_columns(block[1], dialect, len(self._header))
            if columns is None:
                rows = self._checked_rows(path, splitting.split_rows(block, dialect))
                columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
            if columns:
                for profile, column in zip(self._profiles, columns, strict=True):
                    profile.observe(column)
                last_start = columns[0][-1].as_py()
                yield columns
        if last_start.strip(" :").lower() in ("total", "grand total", "sum"):
            self._notes.append(
                f"The last row starts with {last_start!r}. If it is a footer, remove it."
            )

    def _checked_rows(self, path: str, records: Iterator[Record]) -> Iterator[list[str]]:
        """Yield the rows that are not empty, each with exactly one value for each column."""
        width = len(self._header)
        # A row may lack the unnamed columns at the end, and may have extra values that are empty.
        min_width = max((index + 1 for index, name in enumerate(self._header) if name), default=0)
        keeps_nulls = width == 1 or _is_spark_part(path)
        for line, cells in records:
            if not cells or not (keeps_nulls or has_content(cells)):
                self._empty_rows += 1
            elif len(cells) == width:
                yield cells
            elif len(cells) >= min_width and not has_content(cells[width:]):
                yield (cells + [""] * width)[:width]
            else:
                advice = f"and quote those that hold {self._dialect.delimiter!r}."
                if self._dialect.escape == splitting.NO_QUOTING:
                    advice = "and if quotes enclose some, pass --escape '\"'."
                raise UserError(
                    f"{path}, line {line}: {len(cells)} values for {width} columns, starting with "
                    f"{cells[0]!r:.60}. Give each row all its values, {advice} Remove any footer, "
                    "and pass over a title with --skip-rows."
                )


def _is_spark_part(path: str) -> bool:
    """Tell whether Spark wrote a file, which then has no title, and whose empty rows are data."""
    return posixpath.basename(path).startswith("part-")
