"""Read a text file in blocks or lines, within limits that bound the driver's memory."""

import io
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

MAX_LINE_LENGTH = 2**24  # This counts characters.
MAX_COLUMNS = 10_000
BLOCK_LENGTH = 2**21
SAMPLE_LENGTH = 2**18  # A file's dialect and header are found in so many first characters.
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}

Block = tuple[int, str]  # It has the number of its first line, and whole lines with their endings.


def split_suffix(source: str) -> tuple[str, str | None]:
    """Return the suffix that tells a file's format, and its codec: `csv` and `gzip`, say."""
    stem, ending = posixpath.splitext(source.lower())
    name = stem if ending in CODECS else source.lower()
    return name.rpartition(".")[2], CODECS.get(ending)


def read_blocks(
    source: str, skip_lines: int = 0, length: int = BLOCK_LENGTH, *, any_ending: bool = False
) -> Iterator[Block]:
    """Yield a UTF-8 file in blocks of about `length` characters.

    With `any_ending`, a lone carriage return ends a line. Otherwise it is part of the text, unless
    the file has no line feeds, and then it becomes one.
    """
    with _open(source) as buffered:
        start = buffered.peek()
        newline = "" if any_ending else None if b"\r" in start and b"\n" not in start else "\n"
        # Invalid bytes become lone surrogates, so that the error can name their line.
        file = io.TextIOWrapper(buffered, "utf-8-sig", "surrogateescape", newline)
        line = 1
        while line <= skip_lines and (text := file.readline(MAX_LINE_LENGTH + 1)):
            _check_block(source, line, text)
            line += 1
        while text := file.read(length) + file.readline(MAX_LINE_LENGTH + 1):
            _check_block(source, line, text)
            has_ending = text.endswith("\n") or (any_ending and text.endswith("\r"))
            yield line, text if has_ending else text + "\n"
            line += count_lines(text)


def find_marks(source: str, marks: str) -> set[str]:
    """Return those of some ASCII characters that a file holds."""
    with _open(source) as file:
        blocks = iter(lambda: file.read(BLOCK_LENGTH), b"")
        return {mark for block in blocks for mark in marks if mark.encode() in block}


def read_sample(source: str, skip_lines: int = 0) -> str:
    """Return the first lines of a file."""
    return next(read_blocks(source, skip_lines, SAMPLE_LENGTH, any_ending=True), (1, ""))[1]


def read_lines(source: str, skip_lines: int = 0) -> Iterator[str]:
    """Yield each line of a UTF-8 file, without its ending."""
    for _, text in read_blocks(source, skip_lines):
        yield from split_lines(text)


def split_lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").split("\n")[:-1]


def count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


def is_valid_unicode(text: str) -> bool:
    """Tell whether a text is free of lone surrogates, which no column can hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


@contextmanager
def _open(source: str) -> Iterator[io.BufferedReader]:
    try:
        with pa.input_stream(files.open_file(source), split_suffix(source)[1]) as stream:
            yield io.BufferedReader(stream, 2**16)
    except OSError as error:  # This is also how a compressed file shows that it is damaged.
        raise UserError(f"cannot read {source}: {error}") from None


def _check_block(source: str, line: int, text: str) -> None:
    # UTF-16 with no byte order mark is valid UTF-8, in which every other character is a zero.
    if (line == 1 and "\0" in text[:2]) or not (text.isascii() or is_valid_unicode(text)):
        bad_lines = (n for n, row in enumerate(text.split("\n"), line) if not is_valid_unicode(row))
        raise UserError(
            f"{source} is not UTF-8, from line {next(bad_lines, line)}. Save it as UTF-8: in a "
            "spreadsheet, as 'CSV UTF-8'."
        )
    if len(text) > MAX_LINE_LENGTH:
        above = text[: len(text) - MAX_LINE_LENGTH]  # Only the last line can be so long.
        if not count_lines(text[len(above) - 1 : -2]):
            raise UserError(
                f"{source}, line {line + count_lines(above)}: past the limit of "
                f"{MAX_LINE_LENGTH:,} characters. Split it."
            )
