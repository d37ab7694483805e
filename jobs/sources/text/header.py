"""Tell a title, a header and data apart in a file's first rows, and refuse those in doubt."""

import re
from collections.abc import Sequence

from ndspark.jobs.sources.text.reading import MAX_COLUMNS
from ndspark.jobs.sources.text.splitting import Record, has_content
from ndspark.jobs.sources.text.values import MISSING, is_number
from ndspark.spark_ext.errors import UserError

# This matches a short phrase that starts with a letter, other than a float's special values.
_NAME = re.compile(r"(?!(?i:nan|inf|infinity)$)[^\W\d][\w ]{0,30}")
_DATA = re.compile(r"\d{4}-\d\d-\d\d|(?i:true|false)$")  # Above its like, this is no name.


def title_length(rows: list[Record], *, has_header: bool = True, spaced: bool = False) -> int:
    """Count the rows at the top that fill only the first column, if they must be a title."""
    length = next((i for i, (_, cells) in enumerate(rows) if has_content(cells[1:])), 0)
    if not length:
        return 0
    first, *padding = rows[0][1] or [""]  # A spreadsheet fills the row with delimiters.
    is_clear = not has_content(rows[length - 1][1])  # An empty row sets a title apart.
    if has_header:  # With no header, anything else could be a row of data.
        is_clear = is_clear or len(first.split()) > 2 or (bool(padding) and length == 1)
        if starts_with_names(rows[length:]):
            is_clear = is_clear or length == 1 or " " in first
        elif spaced and not padding:  # This may be one column of sentences with commas.
            is_clear = False
    return length if is_clear else 0


def starts_with_names(rows: list[Record], min_rows: int = 1) -> bool:
    """Tell whether the first row has no number, and has a name above a column of numbers."""
    table = [rows[0][1], *(cells for _, cells in rows[1:] if has_content(cells))]
    if len(table) <= min_rows or any(map(is_number, table[0])):
        return False
    names = ((cell.strip(), below) for cell, *below in zip(*table, strict=False))
    return any(
        _NAME.fullmatch(name) and name not in MISSING and all(map(is_number, below))
        for name, below in names
    )


def checked_names(path: str, line: int, cells: list[str], first_row: list[str]) -> list[str]:
    """Return the names in a row, or refuse it if it looks like data."""
    if len(cells) > MAX_COLUMNS:
        raise UserError(
            f"{path} has {len(cells):,} columns; the limit is {MAX_COLUMNS:,}. "
            "Save a matrix as .npy."
        )
    header = [" ".join(cell.split()) for cell in cells]
    numbers = list(filter(is_number, header))
    # Eight or more numbers that count up, like indices or years, are the header of a matrix.
    start = int(numbers[0]) if len(numbers) >= 8 and re.fullmatch(r"\d{1,4}", numbers[0]) else None
    if start is not None and numbers == [str(start + step) for step in range(len(numbers))]:
        numbers = []
    pairs = zip(header, first_row, strict=False)
    if data := numbers or [name for name, cell in pairs if _DATA.match(name) and _DATA.match(cell)]:
        raise UserError(
            f"{path} seems to have no header: line {line} holds the value {data[0]}. Name its "
            f"{len(header)} columns with --names A,B,... If that line is the header, give its own "
            "names. If it is a title, pass --skip-rows."
        )
    return header


def repeats_names(cells: list[str], names: Sequence[str]) -> bool:
    """Tell whether a row is a header with the names of `--names`, or with blanks for some."""
    pairs = zip(cells, names, strict=False)
    is_same = all(cell.strip().lower() in ("", name.lower()) for cell, name in pairs)
    return is_same and len(cells) == len(names) and has_content(cells)
