"""Have pyarrow split a CSV or TSV file, and Python's `csv` module where its rows are irregular."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from ndspark.jobs.sources.text import reading
from ndspark.jobs.sources.text.reading import BLOCK_LENGTH, MAX_LINE_LENGTH, Block
from ndspark.spark_ext.errors import UserError

# These are the values of `--escape`. With the last one, a quote is a character like any other.
DOUBLED, BACKSLASH, NO_QUOTING = '"', "\\", "none"
QUOTED = {DOUBLED: r'"[^"]*(?:""[^"]*)*"', BACKSLASH: r'"(?:[^"\\]|\\[\s\S])*"'}

Record = tuple[int, list[str]]  # It has the number of its first line, and its values.


class Dialect(NamedTuple):
    delimiter: str
    escape: str = DOUBLED
    spaced: bool = False  # If true, spaces follow each delimiter and are no part of the value.
    skip_lines: int = 0


def checked_blocks(
    source: str, dialect: Dialect, length: int = BLOCK_LENGTH, value: str = ""
) -> Iterator[Block]:
    """Yield blocks of whole rows, and refuse the file at a value that is not well quoted.

    The parsers would take the rows below an unclosed quote for a part of its value. `value` is a
    stricter pattern for the values, in which SEP stands for the delimiter.
    """
    if dialect.escape == NO_QUOTING:
        yield from reading.read_blocks(source, dialect.skip_lines, length)
        return
    if not value and dialect.spaced:
        value = rf' *(?:{QUOTED[dialect.escape]} *|[^ "SEP\r\n][^SEP\r\n]*|)'
    value = value or rf'{QUOTED[dialect.escape]}|[^"SEP\r\n][^SEP\r\n]*|'
    row = rf"(?:{value})(?:SEP(?:{value}))*[\r\n]".replace("SEP", re.escape(dialect.delimiter))
    drop_rows = partial(pc.replace_substring_regex, pattern=f"^(?:{row})*", replacement="")
    rest = ""
    for line, block in reading.read_blocks(source, dialect.skip_lines, length, any_ending=True):
        line -= reading.count_lines(rest)
        text = rest + block
        rest = drop_rows(text).as_py()
        if rows := text.removesuffix(rest):
            yield line, rows
        # A row goes on in the next block only if a closing quote would complete it.
        if rest and (len(rest) > MAX_LINE_LENGTH or drop_rows(rest + '"\n').as_py()):
            break
    if rest:
        line += reading.count_lines(rows)
        raise UserError(
            f"{source}, line {line}: a quoted value is not closed where it ends, or within "
            f'{MAX_LINE_LENGTH:,} characters. Check its quotes: one inside a value is written "". '
            "If it is written \\\", pass --escape '\\'. If quotes are plain text, --escape none."
        )


def split_rows(block: Block, dialect: Dialect) -> Iterator[Record]:
    """Yield a block's rows, however many values each has. An empty line has none."""
    first_line, text = block
    if dialect.escape == NO_QUOTING:  # The parsers would end a row at a lone carriage return.
        separator = re.compile(re.escape(dialect.delimiter) + " *" * dialect.spaced)
        for line, row in enumerate(reading.split_lines(text), first_line):
            yield line, separator.split(row) if row else []
        return
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_LENGTH))
    lines = io.StringIO(_with_doubled_quotes(text, dialect), newline="")
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced)
    line = first_line
    for cells in reader:
        yield line, cells
        line = first_line + reader.line_num


def has_content(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def last_line(record: Record, dialect: Dialect) -> int:
    """Return the number of the line on which a row ends."""
    endings = re.findall(r"\r\n?|\n", " ".join(record[1]))
    return record[0] + (0 if dialect.escape == NO_QUOTING else len(endings))


def split_columns(text: str, dialect: Dialect, width: int) -> list[pa.Array] | None:
    """Split a block into columns at once, or return None if it has irregular or empty rows."""
    quote = False if dialect.escape == NO_QUOTING else '"'
    has_stray_return = not quote and "\r" in text and re.search(r"\r(?!\n)", text)
    # pyarrow would give each empty line a value in each column, which could take gigabytes.
    is_sparse = width > 16 and len(text) < width * reading.count_lines(text)
    if dialect.spaced or has_stray_return or is_sparse:
        return None
    # The first line is a dummy, as pyarrow would take a U+FEFF at the start for a byte order mark.
    data = b"\n" + _with_doubled_quotes(text, dialect).encode()
    names = list(map(str, range(width)))
    try:
        table = read_csv(
            pa.BufferReader(data),
            ReadOptions(column_names=names, skip_rows=1, block_size=len(data), use_threads=False),
            ParseOptions(delimiter=dialect.delimiter, quote_char=quote, ignore_empty_lines=False),
            ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:  # A row has another number of values.
        return None
    is_empty = True
    for column in table.columns:
        is_empty = pc.and_(is_empty, pc.equal(pc.utf8_trim_whitespace(column), ""))
        if not pc.any(is_empty).as_py():
            return [column.combine_chunks() for column in table.columns]
    return None


def _with_doubled_quotes(text: str, dialect: Dialect) -> str:
    """Undo backslashes within quotes. The parsers would also drop those outside, as in C:\\x."""
    if dialect.escape != BACKSLASH or BACKSLASH not in text:
        return text

    def unescape(value: re.Match[str]) -> str:
        return "\\".join(part.replace('\\"', '""') for part in value[0].split("\\\\"))

    value_start = rf"(?<![^{re.escape(dialect.delimiter)}\r\n])" + " *" * dialect.spaced
    return re.sub(value_start + r'"(?:[^"\\]++|\\[\s\S])*"', unescape, text)
