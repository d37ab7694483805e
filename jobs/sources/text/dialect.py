"""Try each dialect on a CSV or TSV file, and refuse the file if two read it equally well."""

import itertools
import re
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from ndspark.jobs.sources.text import reading, splitting
from ndspark.jobs.sources.text.header import title_length
from ndspark.jobs.sources.text.splitting import BACKSLASH, DOUBLED, NO_QUOTING, QUOTED, Dialect
from ndspark.spark_ext.errors import UserError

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
    default = "," if reading.split_suffix(source)[0] == "csv" else "\t"
    lines = sample.splitlines()[bool(sep_line) :] or [""]
    if not delimiter and len(options.names) != 1 and (default == "," or "\t" not in sample):
        may_have_title = default == "," and options.skip_rows is None
        delimiter = _best_delimiter(source, sample, len(options.names), may_have_title, is_list)
    delimiter = delimiter or default
    first_row = next((row for row in lines if delimiter in row), "")
    is_spaced = 0 < first_row.count(delimiter) == first_row.count(delimiter + " ")
    spaced = is_list or (is_spaced and delimiter != "\t")
    return Dialect(delimiter, spaced=spaced, skip_lines=skip_lines)


def _best_delimiter(
    source: str, sample: str, name_count: int, may_have_title: bool, is_list: bool
) -> str | None:
    """Return the delimiter that gives the most rows one same width, or is beside most quotes."""
    scores = {}
    for delimiter in (mark for mark in ",;\t|" if mark in sample):
        records = splitting.split_rows((1, sample), Dialect(delimiter, spaced=True))
        head = list(itertools.islice(records, 200))
        rows = [cells for _, cells in head if cells] or [[]]
        count, width = max((count, width) for width, count in Counter(map(len, rows)).items())
        # One word right above more rows is the header of a single column, unless it is a title.
        is_one_word = len("".join(rows[0]).split()) == 1 and all(cells for _, cells in head[:5])
        is_titled = may_have_title and (not is_one_word or title_length(head))
        if len(rows[0]) > 1 or (width > 1 and (is_titled or is_list)):
            quotes = sample.count(delimiter + '"') + sample.count('"' + delimiter)
            share = count / len(rows) if width > 1 else 0
            scores[delimiter] = (width == name_count, share, quotes, delimiter == "\t")
    best = [delimiter for delimiter in scores if scores[delimiter] == max(scores.values())]
    # The commas may be those of a name, as in `price, EUR`, and of the decimals below it.
    header, _, below = sample.partition("\n")
    if best == [",", ";"] and not re.search(r",\S", header) and not re.search(r"\D,|,\D", below):
        return ";"
    if len(best) > 1:
        raise UserError(f"{source} splits at {best[0]!r} as well as {best[1]!r}. Pass --delimiter.")
    return best[0] if best else None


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
