"""Read Delta's deletion vectors, which list the deleted rows of a file as a Roaring bitmap.

A vector's descriptor in the log either holds the bitmap, or names a file and an offset in it.
"""

import base64
import uuid
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
from pyroaring import BitMap64

from ndspark.spark_ext import files

# Delta writes bytes as Z85 text. That is Python's Base85 with another alphabet.
_Z85_TO_BASE85 = bytes.maketrans(
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
)
_UUID_CHARACTERS = 20  # as Z85
_MAGIC = (1681511377).to_bytes(4, "little")  # comes before the bitmap


def path_of(vector: dict[str, Any]) -> str | None:
    """Return a vector's file as the log would spell it, or None if the log holds the vector."""
    text, storage_type = vector["pathOrInlineDv"], vector["storageType"]
    if storage_type == "i":  # The vector is inline.
        return None
    if storage_type == "p":  # The text is a path.
        return text
    if storage_type != "u":
        raise ValueError(f"a deletion vector has the storage type {storage_type!r}")
    # The text is an optional folder, followed by the UUID in the file's name.
    folder, encoded = text[:-_UUID_CHARACTERS], text[-_UUID_CHARACTERS:]
    name = f"deletion_vector_{uuid.UUID(bytes=_decode_z85(encoded))}.bin"
    return f"{folder}/{name}" if folder else name


def deleted_rows(vector: dict[str, Any], uri: str | None, rows: int) -> np.ndarray:
    """Return the positions that a vector deletes from a file of so many rows, ascending.

    `uri` is the vector's own file, if it has one. Damage raises a `ValueError`.
    """
    data = _read_bytes(vector, uri)
    count = vector["cardinality"]
    if not 0 <= count <= rows:
        raise ValueError(f"a deletion vector removes {count} of {rows} rows")
    bitmap = _parse_bitmap(data)
    # A few bytes can describe billions of rows, so check the bitmap before expanding it.
    if len(bitmap) != count or (count and bitmap.max() >= rows):
        raise ValueError(f"a deletion vector does not hold {count} of its file's rows")
    return np.frombuffer(bitmap.to_array(), np.int64)


def _read_bytes(vector: dict[str, Any], uri: str | None) -> bytes:
    size = vector["sizeInBytes"]
    if uri is None:
        return _decode_z85(vector["pathOrInlineDv"])[:size]
    # In a file, a vector has four bytes of length before it, and four of checksum after it.
    with files.open_file(uri) as file:
        framed = file.read_at(min(size + 8, file.size()), vector.get("offset") or 0)
    data = framed[4:-4]
    if len(data) != size or zlib.crc32(data) != int.from_bytes(framed[-4:], "big"):
        raise ValueError(f"{uri} fails its checksum")
    return data


def _parse_bitmap(data: bytes) -> BitMap64:
    if data.startswith(_MAGIC):
        # pyroaring validates the bitmap. For empty input it raises an IndexError.
        with suppress(ValueError, IndexError):
            return BitMap64.deserialize(data[len(_MAGIC) :])
    raise ValueError("a deletion vector is no Roaring bitmap")


def _decode_z85(text: str) -> bytes:
    return base64.b85decode(text.encode().translate(_Z85_TO_BASE85))
