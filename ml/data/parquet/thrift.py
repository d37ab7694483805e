"""Parse the part of Thrift's compact protocol that Parquet's footers and page headers use.

The bytes may be damaged. Internally every failure is an `IndexError`, as running off the end is.
"""

from typing import Any

_MAX_DEPTH = 8  # Parquet's own structs nest less deeply.
# The protocol's codes for types. A boolean field has its value in its code.
_BOOLEANS = (1, 2)
_INTEGERS = (4, 5, 6)
_BINARY = 8
_LIST = 9
_STRUCT = 12


def parse_struct(
    data: bytes, offset: int, previous_field: int = 0
) -> tuple[dict[int, Any], int] | None:
    """Return a struct's fields by number, and where it ends, or None if it cannot be parsed.

    Booleans are left out. To start in the middle of a struct, give the number of the field before.
    """
    try:
        return _read_struct(data, offset, previous_field, _MAX_DEPTH)
    except IndexError:
        return None


def parse_integer(data: bytes) -> int:
    """Decode bytes that are exactly one signed integer, as a zigzag varint."""
    value = 0
    for byte in reversed(data):
        value = value << 7 | byte & 0x7F
    return (value >> 1) ^ -(value & 1)


def _read_struct(
    data: bytes, offset: int, field: int, depth_left: int
) -> tuple[dict[int, Any], int]:
    fields: dict[int, Any] = {}
    # A field starts with one byte: how far its number is past the last one's, and then its type.
    while header := data[offset]:
        if header < 0x10:
            raise IndexError("a field's number is in the long form")
        field += header >> 4
        type_code = header & 0x0F
        if type_code in _BOOLEANS:
            offset += 1
        else:
            fields[field], offset = _read_value(data, offset + 1, type_code, depth_left)
    return fields, offset + 1


def _read_value(data: bytes, offset: int, type_code: int, depth_left: int) -> tuple[Any, int]:
    if type_code in _INTEGERS:
        zigzag, offset = _read_varint(data, offset)
        return (zigzag >> 1) ^ -(zigzag & 1), offset
    if type_code == _BINARY:
        size, offset = _read_varint(data, offset)
        return data[offset : offset + size], offset + size
    if type_code == _STRUCT and depth_left:
        return _read_struct(data, offset, 0, depth_left - 1)
    if type_code == _LIST and depth_left:
        return _read_list(data, offset, depth_left - 1)
    raise IndexError(f"unexpected type {type_code}")


def _read_list(data: bytes, offset: int, depth_left: int) -> tuple[list, int]:
    count, item_type = divmod(data[offset], 0x10)
    offset += 1
    if count == 15:  # The real count does not fit in four bits, and follows.
        count, offset = _read_varint(data, offset)
    items = []
    # Each item takes at least one byte, so a damaged count soon runs off the end.
    for _ in range(count):
        item, offset = _read_value(data, offset, item_type, depth_left)
        items.append(item)
    return items, offset


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[offset]) & 0x80:
        value |= (byte & 0x7F) << shift
        offset += 1
        shift += 7
        if shift > 63:
            raise IndexError("a number is too long")
    return value | byte << shift, offset + 1
