"""Split a CSV or TSV file into records, after guessing its delimiter and what its quotes mean."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ndspark.jobs.sources.chunking import chunks
from ndspark.jobs.sources.text.reading import MAX_LINE_LENGTH, read_lines, strip_ending
from ndspark.spark_ext.errors import UserError

DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200  # The delimiter is guessed from so many first lines.
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*')  # A spreadsheet may start a file with `sep=;`.


class _QuotingRule(NamedTuple):
    """When one kind of program puts quotes around a value that it writes to a TSV file."""

    needs_quotes: re.Pattern[str]
    may_quote_others: bool = False

    def explains(self, value: str, is_quoted: bool) -> bool:
        if self.needs_quotes.search(value):
            return is_quoted
        return not is_quoted or not value or self.may_quote_others


_QUOTING_RULES = (
    _QuotingRule(re.compile(r'["\t\r\n]')),  # Python's csv module quotes only what it must.
    _QuotingRule(re.compile(r'["\t\r\n,]')),  # A spreadsheet also quotes commas.
    _QuotingRule(re.compile(r'["\t\r\n;]')),  # A European spreadsheet also quotes semicolons.
    # Some programs, such as R, quote all text: whatever is not a number, a boolean or NA.
    _QuotingRule(
        re.compile(r"^(?!(NA|TRUE|FALSE|True|False|[-+.,\deE]*)\Z)"), may_quote_others=True
    ),
)

Record = tuple[int, list[str]]  # It has the number of its first line, and its values.


@dataclass(frozen=True)
class CsvDialect:
    """How a file's records are written."""

    delimiter: str
    quoted: bool = True  # If false, a quote is a character like any other.
    space_after_delimiter: bool = False
    skip_lines: int = 0  # It is 1 if the file starts with a `sep=` line.


def guess_dialect(source: str, *, expect_tabs: bool, column_count: int = 0) -> CsvDialect:
    """Guess a file's dialect.

    `expect_tabs` says that its name suggests a TSV file. A `column_count` of 0 means unknown.
    """
    lines = read_lines(source, any_ending=True)
    sample = next(chunks(lines, len, max_items=_SAMPLE_LINES), [""])
    sep_line = _SEP_LINE.fullmatch(strip_ending(sample[0]))
    skip_lines = 1 if sep_line else 0
    if sep_line and sep_line[1] in DELIMITERS:
        delimiter = sep_line[1]
    else:
        delimiter = _guess_delimiter(sample, expect_tabs, column_count)
    if expect_tabs and delimiter == "\t":
        return CsvDialect(delimiter, quoted=_tsv_uses_quoting(source), skip_lines=skip_lines)
    first_row = next((line for line in sample[skip_lines:] if delimiter in line), "")
    spaced = bool(first_row) and first_row.count(delimiter) == first_row.count(delimiter + " ")
    return CsvDialect(delimiter, space_after_delimiter=spaced, skip_lines=skip_lines)


def read_records(source: str, dialect: CsvDialect) -> Iterator[Record]:
    """Yield every record of a file. An empty line is a record with no values."""
    all_lines = read_lines(source, any_ending=dialect.quoted)
    lines = itertools.islice(all_lines, dialect.skip_lines, None)
    first_line = dialect.skip_lines + 1
    if not dialect.quoted:
        for number, line in enumerate(map(strip_ending, lines), first_line):
            yield number, line.split(dialect.delimiter) if line else []
        return
    reader = csv_reader(
        lines, dialect.delimiter, strict=True, skip_spaces=dialect.space_after_delimiter
    )
    number = first_line
    try:
        for cells in reader:
            yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{source}, line {number}: a quoted value is not closed where it ends ({error}). "
            'Check its quotes: one inside a quoted value is written "".'
        ) from None


def csv_reader(
    lines: Iterable[str], delimiter: str, *, strict: bool = False, skip_spaces: bool = True
) -> Any:
    """Return a `csv.reader` that accepts a value as long as the longest line that we allow."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    return csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=skip_spaces)


def records_with_lines(
    lines: Iterable[str], delimiter: str, *, strict: bool = False, skip_spaces: bool = True
) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each record's values, and the lines that they were parsed from."""
    to_parse, to_return = itertools.tee(lines)
    reader = csv_reader(to_parse, delimiter, strict=strict, skip_spaces=skip_spaces)
    lines_read = 0
    for cells in reader:
        yield cells, list(itertools.islice(to_return, reader.line_num - lines_read))
        lines_read = reader.line_num


def _guess_delimiter(sample: list[str], expect_tabs: bool, column_count: int) -> str:
    default = "\t" if expect_tabs else ","
    if column_count == 1 or (expect_tabs and any("\t" in line for line in sample)):
        return default
    best = _most_consistent_delimiter(sample, column_count)
    # A TSV file with no tabs has one column, unless its header too holds the other delimiter.
    if best is None or (expect_tabs and best not in sample[0]):
        return default
    return best


def _most_consistent_delimiter(sample: list[str], column_count: int) -> str | None:
    """Return the delimiter that splits the most lines into one same number of values, if any."""
    # A first line of one word is the header of a single column, whatever punctuation the rows below
    # it hold. Several words, or a blank line soon after, suggest a title above the real header.
    has_blank_line = any(not line.strip() for line in sample[:5])
    may_have_title = len(sample[0].split()) != 1 or has_blank_line
    scores = {}
    for delimiter in DELIMITERS:
        widths = [len(cells) for cells in csv_reader(sample, delimiter) if cells]
        if not widths:
            continue
        counts = Counter(widths)
        count, usual_width = max((count, width) for width, count in counts.items())
        if widths[0] > 1 or (usual_width > 1 and may_have_title):
            consistency = count / len(widths) if usual_width > 1 else 0
            # On a tie the comma loses, as text and numbers hold it more often than the others.
            scores[delimiter] = (usual_width == column_count, consistency, delimiter != ",")
    return max(scores, key=lambda delimiter: scores[delimiter], default=None)


def _tsv_uses_quoting(source: str) -> bool:
    """Tell whether a TSV file's quotes enclose values, as in CSV, or are part of the text.

    Most TSV files have no quoting, and their sentences may start or end with a quote. So quotes
    count as syntax only if one of `_QUOTING_RULES` explains every value in the file.
    """
    if not any('"' in line for line in read_lines(source)):
        return False
    rules = list(_QUOTING_RULES)
    has_quoted_value = False
    width = 0
    all_lines = read_lines(source, any_ending=True)
    try:
        for cells, lines in records_with_lines(all_lines, "\t", strict=True, skip_spaces=False):
            width = max(width, len(cells))
            is_evidence = not _spans_whole_rows(lines, width)
            for value, is_quoted in _with_quoting(cells, "".join(lines)):
                if is_quoted and is_evidence:
                    has_quoted_value = True
                rules = [rule for rule in rules if rule.explains(value, is_quoted)]
            if not rules:
                return False
    except csv.Error:
        return False
    return has_quoted_value


def _spans_whole_rows(lines: list[str], width: int) -> bool:
    """Tell whether a record's lines each look like a full row, joined only by two stray quotes."""
    return len(lines) > 1 and width > 1 and all(line.count("\t") == width - 1 for line in lines)


def _with_quoting(cells: list[str], record: str) -> Iterator[tuple[str, bool]]:
    """Yield each value of a record, and whether it is quoted in the record's text."""
    position = 0
    for cell in cells:
        is_quoted = record.startswith('"', position)
        position += len(cell) + 1  # This passes the value and its delimiter.
        if is_quoted:
            position += 2 + cell.count('"')  # Quotes enclose it, and those inside are doubled.
        yield cell, is_quoted
