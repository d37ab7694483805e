"""Have DuckDB find a file's delimiter, check its quoting, and refuse what can be read two ways."""

import glob
import itertools
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

from ndspark.jobs.sources.text import reading, splitting
from ndspark.jobs.sources.text.header import title_length
from ndspark.jobs.sources.text.reading import SAMPLE_LENGTH
from ndspark.jobs.sources.text.splitting import (
    BACKSLASH,
    DOUBLED,
    NO_QUOTING,
    QUOTED,
    Dialect,
    Record,
)
from ndspark.spark_ext.errors import UserError

_DUCKDB_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
}
# With `ignore_errors` the first row sets the width. With `null_padding`, a title may be narrower.
_SNIFF = "SELECT Delimiter, len(Columns) FROM sniff_csv(?, comment='', all_varchar=true, {}=true)"
_SEP_LINE = re.compile(r'"?sep=([,;\t|])"?[,;\t]*[\r\n]')  # A spreadsheet may start with `sep=;`.
_QUOTED_IN_LINE = re.compile(rf"(^|\t){QUOTED[DOUBLED]}(\t|$)")
_TSV_TITLE = re.compile(r'([^\t"\r\n]*\t*\r?\n)+(?=.*\t)')  # People add it, and do not quote it.
_BARE = r'[^"SEP\r\n]*'
# Within quotes, Spark puts a backslash before each quote and each backslash.
_SPARK_WRITER = rf'{_BARE}|"(?:[^"\\]|\\["\\])*"'
_NO_BACKSLASH = rf'{_BARE}|"[^"\\]*"'
# Each of these matches any value as one kind of program writes it to a TSV file. Python quotes only
# what it must, a spreadsheet also quotes commas or semicolons, and R quotes all text.
_TSV_WRITERS = (
    *(
        rf'[^"\t\r\n{more}]*|""|"(?:[^"]|"")*(?:[\t\r\n{more}]|"")(?:[^"]|"")*"'
        for more in ("", ",", ";")
    ),
    rf"{QUOTED[DOUBLED]}|(?i:NA|NaN|-?Inf|true|false)|[-+.,: \deE]*",
)


class CsvOptions(NamedTuple):
    """What the user has said about a CSV or TSV file. The fields are flags of `ndspark ingest`."""

    names: tuple[str, ...] = ()
    delimiter: str | None = None
    escape: str | None = None
    decimal: str | None = None
    skip_rows: int | None = None


def find_delimiter(source: str, options: CsvOptions, *, is_list: bool = False) -> Dialect:
    """Return a file's dialect but for its escapes. `is_list` says that it lists images."""
    skip_lines = options.skip_rows or 0
    sample = reading.read_sample(source, skip_lines)
    delimiter = options.delimiter
    if sep_line := _SEP_LINE.match(sample):
        delimiter, skip_lines = delimiter or sep_line[1], skip_lines + 1
    is_csv = reading.split_suffix(source)[0] == "csv"
    lines = sample.splitlines()[bool(sep_line) :] or [""]
    # There is a choice only if the file holds another delimiter than the one its suffix suggests.
    has_choice = re.search(r"[;\t|]", sample) if is_csv else "\t" not in sample
    default = "," if is_csv else "\t"
    if not delimiter and len(options.names) != 1 and has_choice:
        may_have_title = is_csv and options.skip_rows is None
        delimiter = _sniff(source, sample, may_have_title, is_list) or default
        _check_unambiguous(source, sample, delimiter, len(options.names))
    delimiter = delimiter or default
    first_row = next((row for row in lines if delimiter in row), "")
    is_spaced = 0 < first_row.count(delimiter) == first_row.count(delimiter + " ")
    spaced = is_list or (is_spaced and delimiter != "\t")
    return Dialect(delimiter, spaced=spaced, skip_lines=skip_lines)


def _sniff(source: str, sample: str, may_have_title: bool, is_list: bool) -> str | None:
    """Return the delimiter that DuckDB finds, or None if the file has a single column."""
    import duckdb  # This takes 0.15 s, which a file with only commas need not spend.

    # DuckDB takes only one kind of line ending, and would count the commas of `4,5` and `so, too`.
    text = re.sub(r"\r\n?", "\n", re.sub(r", |(?<=\d),(?=\d)", ".", sample[:SAMPLE_LENGTH]))
    with duckdb.connect(config=_DUCKDB_SETTINGS) as db, NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        path = glob.escape(file.name)
        try:
            [(delimiter, width)] = db.execute(_SNIFF.format("ignore_errors"), [path]).fetchall()
            if width > 1:
                return str(delimiter)
            [(delimiter, _)] = db.execute(_SNIFF.format("null_padding"), [path]).fetchall()
        except duckdb.Error:
            raise UserError(
                f"cannot tell what separates the values of {source}. Pass --delimiter."
            ) from None
    # In one column of sentences, DuckDB would take all rows above a stray semicolon for a title.
    rows = _first_rows(sample, delimiter) or [(1, [])]
    is_table = 2 * sum(len(cells) > 1 for _, cells in rows) >= sum(bool(cells) for _, cells in rows)
    is_one_word = len("".join(rows[0][1]).split()) == 1 and all(cells for _, cells in rows[:5])
    is_titled = may_have_title and (not is_one_word or title_length(rows))
    return delimiter if is_table and (is_titled or is_list) else None


def _check_unambiguous(source: str, sample: str, delimiter: str, name_count: int) -> None:
    """Refuse a file if another delimiter gives all rows one width, beside as many quotes."""
    # Beside semicolons, commas may be those of a name, as in `price, EUR`, and of decimals.
    header, _, below = sample.partition("\n")
    has_decimal_commas = not re.search(r",\S", header) and not re.search(r"\D,|,\D", below)
    quotes = {mark: sample.count(mark + '"') + sample.count('"' + mark) for mark in ",;\t|"}
    for other in ",;\t|".replace(delimiter, ""):
        widths = {len(cells) for _, cells in _first_rows(sample, other) if cells}
        is_even = len(widths) == 1 and widths != {1} and name_count in (0, *widths)
        is_excused = delimiter == ";" and other == "," and has_decimal_commas
        if is_even and not is_excused and quotes[other] >= quotes[delimiter]:
            raise UserError(f"{source} may split at {delimiter!r} or {other!r}. Pass --delimiter.")


def _first_rows(sample: str, delimiter: str) -> list[Record]:
    rows = splitting.split_rows((1, sample), Dialect(delimiter, spaced=True))
    return list(itertools.islice(rows, 200))


def find_escape(sources: Sequence[str], dialect: Dialect, *, is_tsv: bool) -> str:
    """Tell how files write a quote within a value. All of their rows have a say."""

    def all_match(value: str) -> bool:
        try:
            for source in sources:
                deque(splitting.checked_blocks(source, dialect, value=value), maxlen=0)
        except UserError:
            return False
        return True

    found = {mark for source in sources for mark in reading.find_marks(source, '"\\')}
    if '"' not in found:
        return NO_QUOTING if is_tsv else DOUBLED
    if is_tsv and (title := _TSV_TITLE.match(reading.read_sample(sources[0], dialect.skip_lines))):
        dialect = dialect._replace(skip_lines=dialect.skip_lines + title[0].count("\n"))
    if BACKSLASH in found and all_match(_SPARK_WRITER) and not all_match(_NO_BACKSLASH):
        if all_match(f"{_BARE}|{QUOTED[DOUBLED]}"):
            raise UserError(
                f"{sources[0]}: the backslashes in quoted values may be escapes or text. If they "
                "are escapes, as Spark writes them, pass --escape '\\'. If not, --escape '\"'."
            )
        return BACKSLASH
    if not is_tsv:
        return DOUBLED
    # Most TSV files have no quoting, and their sentences may start or end with a quote.
    has_quoted_value = any(_has_quoted_value(source, dialect.skip_lines) for source in sources)
    return DOUBLED if has_quoted_value and any(map(all_match, _TSV_WRITERS)) else NO_QUOTING


def _has_quoted_value(source: str, skip_lines: int) -> bool:
    """Tell whether a TSV file has a quote that is more than a stray one in a complete row."""
    tabs = 0
    for line in reading.read_lines(source, skip_lines):
        tabs = tabs or line.count("\t")
        if '"' in line and (not 0 < tabs == line.count("\t") or _QUOTED_IN_LINE.search(line)):
            return True
    return False
