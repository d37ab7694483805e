"""Delta's deletion vectors: which rows of a file are gone, as a 64-bit Roaring bitmap."""

import base64
import io
import struct
import uuid
import zlib
from typing import Any

import numpy as np

from ndspark.spark_ext import files

_Z85 = bytes.maketrans(
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
)
_MAGIC, _NO_RUNS, _RUNS = 1681511377, 12346, 12347


def path_of(vector: dict[str, Any]) -> str | None:
    """Return a vector's file as the log would spell it, or None if the log holds the vector."""
    text = vector["pathOrInlineDv"]
    if vector["storageType"] != "u":
        return {"i": None, "p": text}[vector["storageType"]]
    name = f"deletion_vector_{uuid.UUID(bytes=_decoded(text[-20:]))}.bin"
    return f"{text[:-20]}/{name}" if text[:-20] else name


def deleted_rows(vector: dict[str, Any], uri: str | None, rows: int) -> np.ndarray:
    """Return the deleted rows of a file of `rows`, ascending. Damage gives a ValueError."""
    size, count = vector["sizeInBytes"], vector["cardinality"]
    if uri is None:
        data = _decoded(vector["pathOrInlineDv"])[:size]
    else:
        with files.open_file(uri) as file:
            framed = file.read_at(min(size + 8, file.size()), vector.get("offset") or 0)
        data = framed[4:-4]
        if len(data) != size or zlib.crc32(data) != int.from_bytes(framed[-4:], "big"):
            raise ValueError(f"{uri} fails its checksum")
    if not 0 <= count <= rows:
        raise ValueError(f"a deletion vector removes {count} of {rows} rows")
    source, found, seen = io.BytesIO(data), [np.empty(0, np.int64)], 0
    magic, bitmaps = struct.unpack("<IQ", source.read(12))
    for _ in range(bitmaps if magic == _MAGIC else 0):
        high = int(_take(source, "<u4", 1)[0]) << 32
        for key, members, has_runs in _containers(source):
            found.append(_members(source, members, has_runs) + (high | key << 16))
            if (seen := seen + len(found[-1])) > count:
                raise ValueError(f"a deletion vector holds more than its {count} rows")
    deleted = np.concatenate(found)
    if seen != count or (np.diff(deleted, prepend=-1, append=rows) <= 0).any():
        raise ValueError(f"a deletion vector does not hold {count} of its file's rows")
    return deleted


def _containers(source: io.BytesIO) -> list[tuple[int, int, bool]]:
    """Read a 32-bit bitmap's header: the key, size and form of each block of 65,536 rows."""
    cookie = int(_take(source, "<u4", 1)[0])
    if cookie & 0xFFFF not in (_RUNS, _NO_RUNS):
        raise ValueError("a deletion vector is no Roaring bitmap")
    plain = cookie == _NO_RUNS
    count = int(_take(source, "<u4", 1)[0]) if plain else (cookie >> 16) + 1
    flags = b"" if plain else source.read((count + 7) // 8)
    runs = int.from_bytes(flags, "little")
    pairs = _take(source, "<u2", 2 * count).reshape(count, 2).tolist()
    if plain or count >= 4:
        _take(source, "<u4", count)  # offsets, which reading in order does not need
    return [(key, size + 1, bool(runs >> n & 1)) for n, (key, size) in enumerate(pairs)]


def _members(source: io.BytesIO, count: int, has_runs: bool) -> np.ndarray:
    if has_runs:
        present = np.zeros(2**16, bool)
        runs = _take(source, "<u2", 2 * int(_take(source, "<u2", 1)[0]))
        for start, more in runs.reshape(-1, 2).tolist():
            present[start : start + more + 1] = True
        return np.flatnonzero(present)
    if count <= 4096:
        return _take(source, "<u2", count).astype(np.int64)
    return np.flatnonzero(np.unpackbits(_take(source, "u1", 8192), bitorder="little"))


def _take(source: io.BytesIO, dtype: str, count: int) -> np.ndarray:
    return np.frombuffer(source.read(count * np.dtype(dtype).itemsize), dtype, count)


def _decoded(text: str) -> bytes:
    return base64.b85decode(text.encode().translate(_Z85))
