"""Deletion vectors in files of their own. Those that Delta writes are in test_differential.py."""

import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from pyroaring import BitMap

from ndspark.spark_ext.storage import deletions

ROWS = 4 * 2**16


def serialized(bitmap):
    """Return Delta's magic number, and a 64-bit bitmap that has this one as its only bucket."""
    bitmap.run_optimize()
    return struct.pack("<IQI", 1681511377, 1, 0) + bitmap.serialize()


def read(folder, data, count):
    path = folder / "vector.bin"
    path.write_bytes(struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data)))
    return deletions.deleted_rows({"sizeInBytes": len(data), "cardinality": count}, str(path), ROWS)


def test_no_rows_are_deleted(tmp_path):
    assert read(tmp_path, serialized(BitMap()), 0).tolist() == []


def test_a_damaged_bitmap_is_refused_or_is_still_a_set_of_the_files_rows(tmp_path):
    sparse, dense, run = [3, 70], range(2**16, 2**17, 3), range(2**17, 2**17 + 999)
    rows = [*sparse, *dense, *run]
    sound, rng, refused = serialized(BitMap(rows)), random.Random(0), 0
    assert read(tmp_path, sound, len(rows)).tolist() == rows
    for _ in range(500):
        data = bytearray(sound)
        data[rng.randrange(-8, 56)] ^= 1 << rng.randrange(8)  # in the headers, or the last run
        try:
            deleted = read(tmp_path, bytes(data), len(rows))
        except ValueError:
            refused += 1
        else:
            assert len(deleted) == len(rows)
            assert (np.diff(deleted, prepend=-1, append=ROWS) > 0).all()
    assert refused > 200
    for size in range(56):
        with pytest.raises(ValueError, match="no Roaring bitmap"):
            read(tmp_path, sound[:size], len(rows))


def test_a_small_vector_of_very_many_rows_is_refused_before_it_is_expanded(tmp_path):
    data = serialized(BitMap(range(2**26)))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="does not hold 5"):
            read(tmp_path, data, 5)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
