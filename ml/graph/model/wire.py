"""Parse a serialised model without touching its weights, by stepping over them in the bytes.

protobuf can only parse a whole message, which copies every weight. For a model of 270 MB that takes
about a second, where this takes a hundredth.
"""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from ndspark.ml.graph.model.describe import tensor_bytes

Buffer = bytes | mmap.mmap

# These are protobuf's wire types, apart from the obsolete groups.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10


class _Field(NamedTuple):
    """Where one field of a message lies in the bytes."""

    number: int
    start: int
    content: int | None  # Where a nested message or a string begins. It is None for a number.
    end: int


def parse_without_weights(data: Buffer) -> tuple[onnx.ModelProto, dict[int, int]]:
    """Return the model without the raw data of its main graph's initialisers, and where that is.

    The second result maps the index of each such initialiser to the offset of its data. Anything
    that is damaged or unusual raises `DecodeError`, and is best left to protobuf's own parser.
    """
    model = onnx.ModelProto()
    offsets = {}
    for graph in _merge_others(model, data, 0, len(data), onnx.ModelProto.GRAPH_FIELD_NUMBER):
        number = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
        for initialiser in _merge_others(model.graph, data, *graph, number):
            tensor = model.graph.initializer.add()
            raw = _merge_others(tensor, data, *initialiser, TensorProto.RAW_DATA_FIELD_NUMBER)
            if raw:
                start, end = raw[-1]  # Of a repeated value, protobuf keeps the last.
                _check_size(tensor, end - start)
                offsets[len(model.graph.initializer) - 1] = start
    return model, offsets


def _merge_others(
    message: onnx.ModelProto | onnx.GraphProto | TensorProto,
    data: Buffer,
    start: int,
    end: int,
    number: int,
) -> list[tuple[int, int]]:
    """Parse all but one field into `message`, and return the spans of that field's contents."""
    spans = []
    others = []
    for field in _fields(data, start, end):
        if field.number == number and field.content is not None:
            spans.append((field.content, field.end))
        else:
            others.append(data[field.start : field.end])
    message.MergeFromString(b"".join(others))
    return spans


def _check_size(tensor: TensorProto, size: int) -> None:
    has_raw_form = tensor.data_type not in (TensorProto.UNDEFINED, TensorProto.STRING)
    is_known = has_raw_form and tensor.data_type in TensorProto.DataType.values()
    if not is_known or tensor.data_location or size != tensor_bytes(tensor):
        raise DecodeError


def _fields(data: Buffer, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        start = position
        content = None
        tag, position = _read_varint(data, position, end)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            length, content = _read_varint(data, position, end)
            position = content + length
        elif wire_type == _VARINT:
            _, position = _read_varint(data, position, end)
        elif wire_type in _FIXED_BYTES:
            position += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        if not number or position > end:
            raise DecodeError
        yield _Field(number, start, content, position)


def _read_varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    """Return a number and the position after it. It has 7 bits a byte, the lowest first."""
    number = 0
    for index, byte in enumerate(data[position : min(position + _MAX_VARINT_BYTES, end)]):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, position + index + 1
    raise DecodeError
