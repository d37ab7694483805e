"""Fuzz the loaders' page and footer readers: no crash, no hang and no short epoch.

    python -m tests.ml.data.fuzz -max_total_time=120

Any of libFuzzer's flags may follow. An input chooses a sample file, and edits a few of the bytes
that no checksum covers: its footer and its pages' headers. The edits are few because a footer
that is rewritten consistently is simply another table.
"""

import functools
import struct
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ndspark.ml.data"] if __name__ == "__main__" else ["-"]):
    from ndspark.ml.data import Reader
    from ndspark.ml.data.parquet import page_headers, sources, thrift

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ndspark.ml.data.parquet.scan import byte_range
from ndspark.spark_ext import UserError
from ndspark.spark_ext.storage.table import DataFile
from tests.ml.data.tables import pictures, write

ROWS = 6
LAYOUTS = [
    ((3, 2), {}),
    ((3, 2), {"data_page_version": "2.0", "data_page_size": 1, "write_batch_size": 2}),
    ((3, 2), {"compression": "snappy", "use_dictionary": True}),
    ((130, 130), {"write_statistics": ["id"]}),  # large cells, which stay on disk
]
FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def sample(number):
    """Return a file's bytes, and the places of those that are in its footer or a page's header."""
    shape, options = LAYOUTS[number]
    columns = {
        "id": np.arange(ROWS),
        "x": pictures(range(ROWS), shape),
        "words": pa.array([["a", "b"][: n % 3] for n in range(ROWS)]),
    }
    path = Path(FOLDER.name, "sample")
    data = write(path, columns, row_group_size=4, write_page_checksum=True, **options).read_bytes()
    footer, places = pq.read_metadata(path), []
    with sources.open_source(DataFile(str(path), len(data))) as source:
        for group in map(footer.row_group, range(footer.num_row_groups)):
            for chunk in map(byte_range, map(group.column, range(group.num_columns))):
                start = chunk.start
                for page in page_headers.walk(source, chunk):
                    places += range(start, page.body.start)
                    start = page.body.stop
    return data, [*places, *range(len(data) - footer.serialized_size - 8, len(data))]


def one(data):
    """The damaged file comes second, so that the table's columns and their types are sound."""
    thrift.parse_struct(data, 0)
    if len(data) < 4:
        return
    good, places = sample(data[0] % len(LAYOUTS))
    damaged = bytearray(good)
    for place, bits in struct.iter_unpack("<HB", data[1 : 1 + min((len(data) - 1) // 3, 3) * 3]):
        damaged[places[place % len(places)]] ^= bits
    table = Path(FOLDER.name, "table")
    table.mkdir(exist_ok=True)
    (table / "a.parquet").write_bytes(good)
    (table / "b.parquet").write_bytes(damaged)
    try:
        reader = Reader(table, filter=pc.field("id") >= 0 if data[0] & 128 else None)
        rows = sum(len(batch["id"]) for batch in reader)
    except UserError:
        return
    assert rows == 2 * ROWS, f"an epoch of {rows} rows"


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-timeout=20", "-max_len=64", "-len_control=0", *sys.argv[1:]], one)
    atheris.Fuzz()
