"""Read a text file line by line, within limits that bound the driver's memory."""

import io
import itertools
from collections.abc import Iterator

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

MAX_LINE_LENGTH = 2**24  # This counts characters.
MAX_COLUMNS = 10_000
_SNIFF_BYTES = 2**16  # The kind of line ending is judged from this much of a file.


def read_lines(source: str, *, any_ending: bool = False) -> Iterator[str]:
    """Yield each line of a UTF-8 file, with its ending.

    A lone carriage return ends a line only if `any_ending` is set or the file has no line feeds.
    Otherwise it is part of the text.
    """
    with files.open_file(source) as file:
        start = file.read(_SNIFF_BYTES)
        file.seek(0)
        only_carriage_returns = b"\r" in start and b"\n" not in start
        newline = "" if any_ending or only_carriage_returns else "\n"
        # Invalid bytes become lone surrogates, so that the error below can name their line.
        text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape", newline=newline)
        for number in itertools.count(1):
            line = text.readline(MAX_LINE_LENGTH + 1)
            if not line:
                return
            looks_like_utf16 = number == 1 and "\0" in line[:2]
            if looks_like_utf16 or not is_valid_unicode(line):
                raise UserError(
                    f"{source} is not UTF-8, from line {number}. Save it as UTF-8: in a "
                    "spreadsheet, as 'CSV UTF-8'."
                )
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(
                    f"{source}, line {number}: past the limit of {MAX_LINE_LENGTH:,} characters. "
                    "Split it."
                )
            yield line


def strip_ending(line: str) -> str:
    return line.removesuffix("\n").removesuffix("\r")


def is_valid_unicode(text: str) -> bool:
    """Tell whether a text is free of lone surrogates, which no column can hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
