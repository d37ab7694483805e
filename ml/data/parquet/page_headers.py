"""Walk the pages of a column chunk, and check them against their checksums.

Arrow can check them too, but its CRC-32 runs at a tenth of the speed of zlib-ng's.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from ndspark.ml.data.parquet import thrift
from ndspark.ml.data.parquet.sources import FileSource

# The codes of page types and encodings, and the numbers of fields, are those of parquet.thrift.
DATA_PAGE = 0
DICTIONARY_PAGE = 2
DATA_PAGE_V2 = 3
PLAIN_ENCODING = 0
_TYPE, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE, _CRC = 1, 2, 3, 4
# Each type of page has a struct of details within its header. These are that struct's field, and
# the field of the encoding within it.
_DETAILS_AND_ENCODING = {DATA_PAGE: (5, 2), DICTIONARY_PAGE: (7, 2), DATA_PAGE_V2: (8, 4)}
_NUM_VALUES = 1  # within the details
_LEVEL_SIZES_V2 = (5, 6)  # within the details: the bytes of definition and of repetition levels

# Nearly every data page's header has this form, in which V stands for a varint.
_COMMON_HEADER = re.compile(
    (
        rb"\x15\x00"  # the type, which is a data page
        rb"\x15(V)\x15(V)"  # the uncompressed and compressed sizes
        rb"(?:\x15(V)\x1c|\x2c)"  # perhaps a checksum, and then the start of the details
        rb"\x15(V)\x15(V)"  # the number of values, and their encoding
        rb"\x15V\x15V\x00\x00"  # the encodings of the levels, and the ends of both structs
    ).replace(b"V", rb"[\x80-\xff]{0,4}[\x00-\x7f]")
)
_HEADER_SIZE_GUESSES = (256, 2**14)  # Statistics can make a header long.
_CRC_STEP = 2**18  # So many bytes are read at once for a checksum. They stay in the CPU's cache.

ReadBytes = Callable[[int, int], Any]  # takes an offset and a size


class UnreadableHeader(OSError):
    """A page's header is damaged, or has a form that only Arrow knows."""


class PageHeader(NamedTuple):
    """What a page's header says, and where the page's body lies."""

    page_type: int
    body: range  # the page's bytes in the file, which the checksum covers
    uncompressed_size: int
    checksum: int | None
    value_count: int
    encoding: int
    # The bytes of definition levels before the values. For a version 1 page, this is only right if
    # the page is uncompressed, and has definition levels but no repetition levels.
    level_bytes: int


def walk(source: FileSource, chunk: range) -> Iterator[PageHeader]:
    """Yield the header of each page within a column chunk's bytes."""
    offset = chunk.start
    while offset < chunk.stop:
        header = _read_header(source, offset, chunk.stop)
        yield header
        offset = header.body.stop


def mean_dictionary_entry(source: FileSource, chunk: range) -> int:
    """Return the mean size of the values in a chunk's dictionary page, or 0 if it is unreadable."""
    try:
        first = _read_header(source, chunk.start, chunk.stop)
    except UnreadableHeader:
        return 0
    entries = first.value_count if first.page_type == DICTIONARY_PAGE else 1
    return first.uncompressed_size // max(1, entries)


def verify_chunk(source: FileSource, chunk: range) -> None:
    """Check every page of a chunk, unless its writer gave them no checksums."""
    for header in walk(source, chunk):
        if header.checksum is not None:
            check_crc(header, crc_of_range(source.read, header.body))
        elif header.page_type != DICTIONARY_PAGE:  # Some writers omit only the dictionary's.
            return


def crc_of_range(read: ReadBytes, span: range, crc: int = 0, step: int = _CRC_STEP) -> int:
    """Return the CRC-32 of a file's bytes in `span`, continuing from `crc`."""
    for start in span[::step]:
        crc = crc32(read(start, min(step, span.stop - start)), crc)
    return crc


def check_crc(header: PageHeader, crc: int) -> None:
    if crc != header.checksum:
        raise OSError(f"the page at byte {header.body.start:,} fails its checksum")


def _read_header(source: FileSource, offset: int, chunk_end: int) -> PageHeader:
    for guess in _HEADER_SIZE_GUESSES:
        data = bytes(source.read(offset, min(guess, chunk_end - offset)))
        parsed = _parse_common_header(data) or thrift.parse_struct(data, 0)
        if parsed is None:
            continue
        fields, length = parsed
        # The body's first four bytes are needed too, unless the chunk ends before them.
        if length + 4 > len(data) and len(data) == guess:
            continue
        if header := _to_header(fields, offset + length, data[length : length + 4], chunk_end):
            return header
    raise UnreadableHeader(f"the page at byte {offset:,} has a damaged header")


def _parse_common_header(data: bytes) -> tuple[dict[int, Any], int] | None:
    """Parse a header of the common form, in a third of the time of `thrift.parse_struct`."""
    match = _COMMON_HEADER.match(data)
    if not match:
        return None
    uncompressed_size, compressed_size, crc, value_count, encoding = (
        None if varint is None else thrift.parse_integer(varint) for varint in match.groups()
    )
    details_field, encoding_field = _DETAILS_AND_ENCODING[DATA_PAGE]
    fields = {
        _TYPE: DATA_PAGE,
        _UNCOMPRESSED_SIZE: uncompressed_size,
        _COMPRESSED_SIZE: compressed_size,
        _CRC: crc,
        details_field: {_NUM_VALUES: value_count, encoding_field: encoding},
    }
    return fields, match.end()


def _to_header(
    fields: dict[int, Any], body_start: int, first_bytes: bytes, chunk_end: int
) -> PageHeader | None:
    """Check a header's parsed fields, which may hold anything. Return None if any is wrong."""
    page_type, crc = fields.get(_TYPE), fields.get(_CRC)
    if type(page_type) is not int or page_type not in _DETAILS_AND_ENCODING:
        return None
    details_field, encoding_field = _DETAILS_AND_ENCODING[page_type]
    details = fields.get(details_field)
    if not isinstance(details, dict) or not isinstance(crc, int | None):
        return None
    numbers: list[Any] = [
        fields.get(_UNCOMPRESSED_SIZE),
        fields.get(_COMPRESSED_SIZE),
        details.get(_NUM_VALUES),
        details.get(encoding_field),
    ]
    if page_type == DATA_PAGE_V2:
        numbers += map(details.get, _LEVEL_SIZES_V2)
    if not all(type(number) is int and 0 <= number < 2**31 for number in numbers):
        return None
    uncompressed_size, compressed_size, value_count, encoding, *level_sizes = numbers
    body = range(body_start, body_start + compressed_size)
    if body.stop > chunk_end:
        return None
    # In a version 1 page, the levels follow four bytes that give their length.
    level_bytes = sum(level_sizes) if level_sizes else 4 + int.from_bytes(first_bytes, "little")
    checksum = None if crc is None else crc & 0xFFFFFFFF  # Thrift's integers are signed.
    return PageHeader(
        page_type, body, uncompressed_size, checksum, value_count, encoding, level_bytes
    )
