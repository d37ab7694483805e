"""Put shredded variants together again, by Parquet's specification of the variant type.

A variant is a value of any type in a binary encoding, with `metadata` that lists the keys of its
objects. A writer may *shred* it: move the parts that most rows share out of the bytes `value`, and
into ordinary columns under `typed_value`. Each file chooses its own parts, and pyarrow reads them
as they lie.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import pyarrow as pa

WHOLE_TYPE = pa.struct([("value", pa.binary()), ("metadata", pa.binary())])

# The low two bits of a value's first byte say what it is. The other six depend on that.
_PRIMITIVE, _OBJECT, _ARRAY = 0, 2, 3
# These are the numbers of primitive types.
_NULL, _TRUE, _FALSE, _BINARY, _STRING, _UUID = 0, 1, 2, 15, 16, 20
# Each decimal type has its number and its bytes, and is listed under the digits that it holds.
_DECIMALS = {9: (8, 4), 18: (9, 8), 38: (10, 16)}
# Each other type of a fixed width has its number, and its format for the module `struct`.
_FIXED_WIDTH = {
    pa.int8(): (3, "b"),
    pa.int16(): (4, "h"),
    pa.int32(): (5, "i"),
    pa.int64(): (6, "q"),
    pa.float64(): (7, "d"),
    pa.date32(): (11, "i"),
    pa.timestamp("us", "UTC"): (12, "q"),
    pa.timestamp("us"): (13, "q"),
    pa.float32(): (14, "f"),
    pa.time64("us"): (17, "q"),
    pa.timestamp("ns", "UTC"): (18, "q"),
    pa.timestamp("ns"): (19, "q"),
}
_ENCODED_NULL = bytes([_NULL])

# Takes the number of a row and the keys of its metadata, and returns the row's encoded value. It
# returns None where a value is missing, as an object's field may be.
_Encoder = Callable[[int, list[bytes]], bytes | None]


def has_shredded_fields(names: list[str]) -> bool:
    """Tell whether a struct's fields are those that the specification gives a shredded variant."""
    return set(names) - {"value"} == {"metadata", "typed_value"}


def unshred(variants: pa.StructArray) -> pa.Array:
    """Return shredded variants as `WHOLE_TYPE`."""
    encode = _shredded_encoder(variants)
    keys_of = functools.cache(_metadata_keys)
    rows: list[tuple[bytes, bytes] | None] = []
    # Unlike `field`, `flatten` passes the struct's nulls on to its children.
    all_metadata = variants.flatten()[variants.type.get_field_index("metadata")]
    for row, metadata in enumerate(all_metadata.to_pylist()):
        try:
            if metadata is None:
                rows.append(None)
            else:
                rows.append((encode(row, keys_of(metadata)) or _ENCODED_NULL, metadata))
        except (IndexError, TypeError, ValueError):
            raise OSError("a shredded variant is damaged: it does not fit its metadata") from None
    return pa.array(rows, WHOLE_TYPE)


def _shredded_encoder(pairs: pa.StructArray) -> _Encoder:
    """Return the encoder of a struct of `value` and `typed_value`, which may lack either."""
    parts = dict(zip(pairs.type.names, pairs.flatten(), strict=True))
    values = parts.get("value", pa.nulls(len(pairs))).to_pylist()
    if "typed_value" not in parts:
        return lambda row, _: values[row]
    typed = parts["typed_value"]
    is_typed = typed.is_valid().to_pylist()
    if pa.types.is_struct(typed.type):
        encode = _object_encoder(typed, values)
    elif isinstance(typed, pa.ListArray | pa.LargeListArray):
        encode = _array_encoder(typed)
    else:
        encode = _primitive_encoder(typed)
    return lambda row, keys: encode(row, keys) if is_typed[row] else values[row]


def _object_encoder(objects: pa.StructArray, unshredded: list[bytes | None]) -> _Encoder:
    """`unshredded` has, for each row, an encoded object of the fields that have no column."""
    encoders = {
        name.encode(): _shredded_encoder(child)
        for name, child in zip(objects.type.names, objects.flatten(), strict=True)
    }

    def encode(row: int, keys: list[bytes]) -> bytes:
        others = unshredded[row]
        fields = _split_object(others) if others else {}
        for name, encode_field in encoders.items():
            if (value := encode_field(row, keys)) is not None:
                fields[keys.index(name)] = value
        return _join_object(fields, keys)

    return encode


def _array_encoder(lists: pa.Array) -> _Encoder:
    offsets = lists.offsets.to_pylist()
    encode_item = _shredded_encoder(lists.values)

    def encode(row: int, keys: list[bytes]) -> bytes:
        places = range(offsets[row], offsets[row + 1])
        items = [encode_item(place, keys) or _ENCODED_NULL for place in places]
        # The header says that the count and the offsets take four bytes each.
        return bytes([0b111 << 2 | _ARRAY]) + _uint32s(len(items)) + _with_offsets(items)

    return encode


def _primitive_encoder(array: pa.Array) -> _Encoder:
    arrow_type = array.type
    if pa.types.is_temporal(arrow_type):
        array = array.view(pa.int32() if arrow_type.bit_width == 32 else pa.int64())
    values = array.to_pylist()

    def encode(row: int, _: list[bytes]) -> bytes:
        type_number, data = _encode_primitive(values[row], arrow_type)
        return bytes([type_number << 2 | _PRIMITIVE]) + data

    return encode


def _encode_primitive(value: Any, arrow_type: pa.DataType) -> tuple[int, bytes]:
    """Return the number of a value's type, and its bytes."""
    if arrow_type in _FIXED_WIDTH:
        type_number, code = _FIXED_WIDTH[arrow_type]
        return type_number, struct.pack(f"<{code}", value)
    if isinstance(value, bool):
        return (_TRUE if value else _FALSE), b""
    if isinstance(value, Decimal):
        type_number, width = _DECIMALS[min(n for n in _DECIMALS if n >= arrow_type.precision)]
        numerator, denominator = value.as_integer_ratio()
        unscaled = numerator * 10**arrow_type.scale // denominator
        return type_number, bytes([arrow_type.scale]) + unscaled.to_bytes(
            width, "little", signed=True
        )
    if arrow_type == pa.uuid():
        return _UUID, value.bytes
    if isinstance(value, str):
        data = value.encode()
        return _STRING, _uint32s(len(data)) + data
    if isinstance(value, bytes):
        return _BINARY, _uint32s(len(value)) + value
    raise OSError(f"a variant is shredded as {arrow_type}, which Parquet does not allow")


def _metadata_keys(metadata: bytes) -> list[bytes]:
    """Return the keys that a variant's objects refer to by number."""
    width = (metadata[0] >> 6) + 1
    (count,) = _read_integers(metadata, 1, 1, width)
    offsets = _read_integers(metadata, 1 + width, count + 1, width)
    texts = metadata[1 + (count + 2) * width :]
    return [texts[start:stop] for start, stop in itertools.pairwise(offsets)]


def _split_object(encoded: bytes) -> dict[int, bytes]:
    """Return an object's encoded fields, by the numbers of their keys."""
    if encoded[0] & 0b11 != _OBJECT:
        raise ValueError("the rest of a shredded object is no object")
    header = encoded[0] >> 2
    offset_width, key_width = (header & 0b11) + 1, (header >> 2 & 0b11) + 1
    count_width = 4 if header & 0b10000 else 1
    (count,) = _read_integers(encoded, 1, 1, count_width)
    key_numbers = _read_integers(encoded, 1 + count_width, count, key_width)
    offsets_start = 1 + count_width + count * key_width
    offsets = _read_integers(encoded, offsets_start, count + 1, offset_width)
    values = encoded[offsets_start + (count + 1) * offset_width :]
    # The values may lie in any order, so each ends where the nearest one after it starts.
    ends = dict(itertools.pairwise(sorted(offsets)))
    return {
        number: values[start : ends.get(start)]
        for number, start in zip(key_numbers, offsets[:-1], strict=True)
    }


def _join_object(fields: Mapping[int, bytes], keys: list[bytes]) -> bytes:
    numbers = sorted(fields, key=keys.__getitem__)  # Readers search for a key by bisection.
    # The header says that the count, the keys' numbers and the offsets take four bytes each.
    head = bytes([0b11111 << 2 | _OBJECT]) + _uint32s(len(numbers), *numbers)
    return head + _with_offsets([fields[number] for number in numbers])


def _with_offsets(values: list[bytes]) -> bytes:
    return _uint32s(0, *itertools.accumulate(map(len, values))) + b"".join(values)


def _uint32s(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}I", *numbers)


def _read_integers(data: bytes, start: int, count: int, width: int) -> list[int]:
    stop = start + count * width
    if stop > len(data):
        raise ValueError("a variant ends early")
    return [int.from_bytes(data[at : at + width], "little") for at in range(start, stop, width)]
